"""Race fastsgd against other libraries, to the same excess of the same objective.

Install the peers with: pip install ".[peers]". Text and images come from the Debian packages
wordnet-base and dataset-fashion-mnist. The race forks, so it needs Linux or macOS.
"""

import argparse
import math
import sys
from pathlib import Path

from benchmarks.race import output
from benchmarks.race.entrants import ENTRANTS
from benchmarks.race.heats import run_fastsgd, run_peer
from benchmarks.support.courses import COURSES, load
from benchmarks.support.figures import duration
from benchmarks.support.sizes import label, use_quick_sizes

_FAVOURITE_CAP = 300.0  # Seconds; only so that a race ends.
# The others get twice the best peer's time, so none that would have beaten it is cut off.
_CAP_RATIO, _SHORTEST_CAP = 2, 3.0
_CURVE_TOLS = 1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6


def _race(name: str, peers: list[str], threads: int, cap: float | None) -> output.Standing:
    course, problem = COURSES[name], load(name)
    other_tols = [tol for tol in _CURVE_TOLS if tol != course.excess]
    results = {output.OURS: run_fastsgd(problem, course.excess, threads, other_tols)}
    best = math.inf
    for peer in sorted(peers, key=lambda peer: peer != course.favourite):
        if not (entrant := ENTRANTS[peer]).enters(problem):
            continue
        allowed = cap or min(max(_CAP_RATIO * best, _SHORTEST_CAP), _FAVOURITE_CAP)
        result = results[entrant.name] = run_peer(entrant, problem, course.excess, allowed, threads)
        best = min(best, result.seconds) if result.reached else best
        said = f"skipped: {result.note}" if math.isnan(result.seconds) else "done"
        print(f"{name}, cap {duration(allowed)}: {entrant.name} {said}", file=sys.stderr)
    return output.Standing(f"{course.title}, {label(*problem.X.shape)}", course.excess, results)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=COURSES, default=list(COURSES))
    parser.add_argument("--peers", nargs="+", choices=ENTRANTS, default=list(ENTRANTS))
    parser.add_argument("--threads", type=int, default=1, help="for every entrant (default: 1)")
    parser.add_argument(
        "--cap",
        type=float,
        help=f"seconds allowed for one run of a peer (default: {_CAP_RATIO} times the best "
        f"peer's, but at least {_SHORTEST_CAP:g})",
    )
    parser.add_argument("--quick", action="store_true", help="a twentieth of the rows")
    parser.add_argument(
        "--output",
        type=Path,
        help="folder for race.md and race.png (default: docs/figures; with --quick, build)",
    )
    arguments = parser.parse_args()
    if arguments.quick:
        use_quick_sizes()
    folder = arguments.output or Path("build" if arguments.quick else "docs/figures")
    folder.mkdir(parents=True, exist_ok=True)
    standings = []
    for course in arguments.problems:
        try:
            standings.append(_race(course, arguments.peers, arguments.threads, arguments.cap))
        except FileNotFoundError as error:
            print(f"{course} skipped: {error}. See --help for the data.", file=sys.stderr)
            continue
        print(output.table(standings[-1]), flush=True)
    (folder / "race.md").write_text("\n".join(map(output.table, standings)), encoding="utf-8")
    output.plot(standings, folder / "race.png")
    print(f"Wrote race.md and race.png in {folder}", file=sys.stderr)


if __name__ == "__main__":
    main()
