"""Run the asv trackers that have targets in one process, and print a Markdown table."""

import argparse
import math
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from benchmarks.support.figures import Figure, Target, table_head, table_row
from benchmarks.support.sizes import use_quick_sizes

_MODULES = (
    "epochs",
    "loops",
    "fits",
    "defaults",
    "shapes",
    "classification",
    "classes",
    "rivals",
    "paths",
    "rows",
    "online",
    "memory",
    "frames",
    "cluster",
    "startup",
    "workbench",
)


def _cases() -> Iterator[tuple[str, Any, str]]:
    """Yield each case's full name, such as "epochs.csr_epoch:1Mx100k", its tracker and itself."""
    for module in _MODULES:
        for name, track in vars(import_module(f"benchmarks.{module}")).items():
            if name.startswith("track_"):
                for case in track.targets:
                    yield f"{module}.{name.removeprefix('track_')}:{case}", track, case


def _row(track: Any, case: str) -> str:
    target: Target | None = track.targets[case]
    figure: Figure = track.measure(case)
    unit = "" if track.figure_unit == "ratio" else f" {track.figure_unit}"
    if math.isnan(figure):
        value, verdict = "", "skipped"
    else:
        value = f"{'> ' * figure.is_lower_bound}{float(f'{figure:.3g}'):g}{unit}"
        verdict = target.verdict(figure) if target else ""
    title = track.__doc__.splitlines()[0]
    return table_row(title, case, value, target or "", verdict, figure.note)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("names", nargs="*", help="run the figures whose name contains one of these")
    parser.add_argument("--list", action="store_true", help="print the names and run nothing")
    parser.add_argument("--quick", action="store_true", help="a twentieth of the rows; no proof")
    arguments = parser.parse_args()
    if arguments.quick:
        use_quick_sizes()
    cases = list(_cases())
    for part in arguments.names:
        if not any(part in name for name, _, _ in cases):
            parser.error(f"no figure's name contains {part!r}; --list shows them")
    cases = [case for case in cases if any(part in case[0] for part in arguments.names or [""])]
    if arguments.list:
        print("\n".join(name for name, _, _ in cases))
        return
    if arguments.quick:
        print("Quick sizes: the targets are meant for twenty times the rows.\n")
    print(table_head("Figure", "Case", "Measured", "Target", "Result", "Detail"))
    for _, track, case in cases:
        print(_row(track, case), flush=True)


if __name__ == "__main__":
    main()
