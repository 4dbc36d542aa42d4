"""Race fastsgd against other libraries, to the same excess of the same objective.

Install the peers with: pip install ".[peers]". The race forks, so it needs Linux or macOS.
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
from benchmarks.support.sizes import is_quick, label, use_quick_sizes

_CAP_RATIO, _SHORTEST_CAP, _LONGEST_CAP = 15, 3.0, 12.0


def _race(course: str, peers: list[str], threads: int, cap: float | None) -> output.Standing:
    problem, target = load(course), COURSES[course].excess
    ours = run_fastsgd(problem, target, threads)
    if cap is None:
        cap = min(max(_CAP_RATIO * ours.seconds, _SHORTEST_CAP), _LONGEST_CAP)
        cap /= 5 if is_quick() else 1
    results = {output.OURS: ours}
    for entrant in (ENTRANTS[peer] for peer in peers):
        if entrant.enters(problem):
            result = results[entrant.name] = run_peer(entrant, problem, target, cap, threads)
            said = f"skipped: {result.note}" if math.isnan(result.seconds) else "done"
            print(f"{course}, cap {duration(cap)}: {entrant.name} {said}", file=sys.stderr)
    return output.Standing(f"{COURSES[course].title}, {label(*problem.X.shape)}", target, results)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=COURSES, default=list(COURSES))
    parser.add_argument("--peers", nargs="+", choices=ENTRANTS, default=list(ENTRANTS))
    parser.add_argument("--threads", type=int, default=1, help="for every entrant (default: 1)")
    parser.add_argument(
        "--cap",
        type=float,
        help=f"seconds allowed for one run of a peer (default: {_CAP_RATIO} times fastsgd's, "
        f"but from {_SHORTEST_CAP:g} to {_LONGEST_CAP:g})",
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
        standings.append(_race(course, arguments.peers, arguments.threads, arguments.cap))
        print(output.table(standings[-1]), flush=True)
    (folder / "race.md").write_text("\n".join(map(output.table, standings)), encoding="utf-8")
    output.plot(standings, folder / "race.png")
    print(f"Wrote race.md and race.png in {folder}", file=sys.stderr)


if __name__ == "__main__":
    main()
