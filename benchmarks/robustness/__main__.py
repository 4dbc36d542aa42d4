"""Fit generated problems. Print each that warns or ends above tol, then a summary."""

import argparse
import signal
import sys
from typing import NoReturn

from threadpoolctl import threadpool_limits

from .families import FAMILIES, family_of
from .runner import TOL, attempt, attempt_generated, summary, worst_silent_excess


def _give_up(*_: object) -> NoReturn:
    raise TimeoutError("unfinished")


def main() -> int:
    """Return 1 if a fit raised, or ended above tol without a warning."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.robustness", description=__doc__)
    parser.add_argument("first", nargs="?", type=int, default=0, help="the first seed")
    parser.add_argument("last", nargs="?", type=int, default=499, help="the last seed, included")
    parser.add_argument("--family", choices=FAMILIES, help="only the seeds of this family")
    parser.add_argument("--size", type=float, default=1.0, help="a factor on rows and columns")
    parser.add_argument("--awkward", action="store_true", help="the small awkward problems instead")
    parser.add_argument("--verbose", action="store_true", help="print every problem")
    parser.add_argument("--limit", type=float, help="seconds of CPU for each problem, on Unix")
    arguments = parser.parse_args()
    outcomes, n_raised = [], 0
    for seed in range(arguments.first, arguments.last + 1):
        if arguments.family not in (None, family_of(seed)):
            continue
        if arguments.limit:
            signal.signal(signal.SIGPROF, _give_up)
            signal.setitimer(signal.ITIMER_PROF, arguments.limit)
        try:
            with threadpool_limits(1):
                outcome = (
                    attempt(seed) if arguments.awkward else attempt_generated(seed, arguments.size)
                )
        except Exception as error:  # One crash should not hide the rest of a long run.
            print(f"seed {seed} RAISED {error!r}", flush=True)
            n_raised += 1
            continue
        outcomes.append(outcome)
        if arguments.verbose or not outcome.is_fine:
            print(outcome, flush=True)
    if arguments.limit:
        signal.setitimer(signal.ITIMER_PROF, 0)
    if outcomes:
        print(f"\n{summary(outcomes)}")
    print(f"\n{n_raised} raised an error or were unfinished.")
    return int(n_raised > 0 or not worst_silent_excess(outcomes) <= TOL)


if __name__ == "__main__":
    sys.exit(main())
