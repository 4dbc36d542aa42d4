"""The race as a Markdown table and as a plot of excess against time."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.race.entrants import ENTRANTS
from benchmarks.race.heats import Result, Run
from benchmarks.support.figures import duration, table_head, table_row

OURS = "fastsgd"
_FLOOR, _CEILING = 1e-7, 10  # Of the plotted excess. Exact solvers are drawn on the floor.


class Standing(NamedTuple):
    title: str
    target: float
    results: dict[str, Result]


def table(standing: Standing) -> str:
    ours = standing.results[OURS]
    lines = [f"### {standing.title}, to an excess of {standing.target:.0e}\n"]
    lines.append(table_head("Solver", "Time", "Time / fastsgd's", "Excess", "Note"))
    ranked = sorted(standing.results.items(), key=lambda item: item[1].rank)
    for name, result in ranked:
        if math.isnan(result.seconds):
            lines.append(table_row(name, "skipped", "", "", result.note))
            continue
        if math.isinf(result.seconds):
            lines.append(table_row(name, "never", "", f"{result.runs[0].excess:.0e}", result.note))
            continue
        above = "" if result.reached else "> "
        times = f"{above}{result.seconds / ours.seconds:.1f}" if ours.reached else ""
        shown = [run.excess for run in result.runs if run.seconds == result.seconds or above]
        least = f"{max(min(shown), 0):.0e}" if shown else "no run finished"
        lines.append(table_row(name, above + duration(result.seconds), times, least, result.note))
    return "\n".join(lines) + "\n"


def plot(standings: list[Standing], path: Path) -> None:
    from matplotlib.figure import Figure

    n_columns = min(len(standings) + 1, 5)
    n_rows = math.ceil((len(standings) + 1) / n_columns)
    figure = Figure(figsize=(3.6 * n_columns, 3.5 * n_rows), layout="constrained")
    panels, handles = list(figure.subplots(n_rows, n_columns, squeeze=False).flat), {}
    for panel, standing in zip(panels, standings, strict=False):
        handles |= _draw(panel, standing)
    for panel in panels[len(standings) :]:
        panel.set_axis_off()
    legend = {"loc": "center", "frameon": False, "labelspacing": 0.2}
    panels[len(standings)].legend(handles.values(), handles, **legend)
    figure.savefig(path, dpi=110)


def _draw(panel: Any, standing: Standing) -> dict[str, Any]:
    from matplotlib.ticker import NullFormatter

    handles = {"target": panel.axhline(standing.target, color="grey", linestyle=":")}
    for name, result in standing.results.items():
        if result.runs:
            (handles[name],) = panel.loglog(*_clipped(sorted(result.runs)), **_style(name))
    panel.plot(*_clipped([standing.results[OURS].runs[0]]), "k*", markersize=15, zorder=4)
    panel.set(title=standing.title, xlabel="seconds", ylabel="excess")
    panel.set_ylim(_FLOOR / 2, 2 * _CEILING)
    low, high = panel.get_xlim()
    panel.set_xlim(10 ** math.floor(math.log10(low)), max(high, 10 * low))
    panel.xaxis.set_minor_formatter(NullFormatter())
    return handles


def _clipped(runs: list[Run]) -> tuple[list[float], list[float]]:
    return [run.seconds for run in runs], [min(max(run.excess, _FLOOR), _CEILING) for run in runs]


def _style(name: str) -> dict[str, Any]:
    from matplotlib import colormaps

    if name == OURS:
        return {"color": "black", "marker": "o", "markersize": 4, "linewidth": 2.5, "zorder": 3}
    index = [entrant.name for entrant in ENTRANTS.values()].index(name)
    pairs = colormaps["tab20"].colors
    colour = (pairs[::2] + pairs[1::2])[index]  # The strong shades first.
    return {"color": colour, "marker": "osD^v"[index % 5], "markersize": 4.5, "linewidth": 1.3}
