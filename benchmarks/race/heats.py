"""The time that one entrant needs to reach an excess.

fastsgd is told the excess as ``tol`` and must stop by itself. A peer is stopped with
hindsight: it trains from scratch for more and more iterations, and its shortest run
that gets there counts, with its scaling.
"""

import math
import multiprocessing
import signal
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from threadpoolctl import threadpool_limits

from benchmarks.race.entrants import Entrant
from benchmarks.race.scaling import Scaled
from benchmarks.support.clock import timed
from benchmarks.support.figures import duration
from benchmarks.support.fitting import fit, model_of
from benchmarks.support.objective import Problem
from benchmarks.support.optimum import excess, optimum

_GROWTH = 4  # Of the iterations, until a run gets there.
_RESOLUTION = 1.1  # The search then narrows to this ratio of times.
_BRIEF = 0.5  # Seconds. A run this short is repeated, since noise could be much of it.


class Run(NamedTuple):
    seconds: float
    excess: float


@dataclass(frozen=True)
class Result:
    """``seconds`` is a lower bound unless ``reached``: infinite for never, NaN if it cannot run."""

    seconds: float
    reached: bool
    runs: tuple[Run, ...] = ()
    note: str = ""

    @property
    def rank(self) -> tuple[bool, bool, float]:
        """First those that got there; then the least lower bound, which holds for all the rest."""
        return math.isnan(self.seconds), not self.reached, self.seconds


def run_fastsgd(
    problem: Problem, target: float, threads: int = 1, other_tols: Iterable[float] = ()
) -> Result:
    """Return the result of a fit with ``tol=target``, which is the first run. The rest trace it."""

    def run(tol: float, repeats: int) -> Run:
        train = partial(fit, problem, tol=tol, n_jobs=threads)
        seconds, model = timed(train)
        seconds = min([seconds, *(timed(train)[0] for _ in range(repeats))])
        return Run(seconds, excess(problem, model_of(model)))

    with threadpool_limits(threads):
        runs = run(target, repeats=2), *(run(tol, repeats=1) for tol in other_tols)
    return Result(runs[0].seconds, runs[0].excess <= target, runs)


def run_peer(
    entrant: Entrant, problem: Problem, target: float, cap: float, threads: int = 1
) -> Result:
    """Return the result of the entrant's best setting. Runs that outlast ``cap`` are cut off."""
    optimum(problem)  # Once, here, instead of in every child.
    results = []
    for setting in entrant.settings:
        search = partial(_search, entrant, setting, problem, target, cap, threads)
        runs, failure = _in_child(search)
        named = ", ".join(f"{option}={value}" for option, value in setting.items())
        results.append(_judge(runs, target, cap, named, failure))
        if entrant.stops_itself and runs and not results[-1].reached:
            note = f"stops after {duration(min(run.seconds for run in runs))}"
            results[-1] = Result(math.inf, False, tuple(runs), note)
        if results[-1].reached:
            cap = results[-1].seconds
    return min(results, key=lambda result: result.rank)


def _judge(runs: list[Run], target: float, cap: float, setting: str, failure: str) -> Result:
    if hits := [run.seconds for run in runs if run.excess <= target]:
        return Result(min(hits), True, tuple(runs), setting)
    if failure:
        return Result(math.nan, False, note=failure)
    # A run stopped by the cap proves nothing about slightly shorter ones, unless it was the first.
    bound = cap if not runs or _is_stuck(runs) else max(run.seconds for run in runs)
    return Result(bound, False, tuple(runs), setting)


def _is_stuck(runs: list[Run]) -> bool:
    """Whether more iterations are of no use: it has diverged, or stopped by itself."""
    return math.isinf(runs[-1].excess) or (len(runs) > 2 and runs[-1].excess == runs[-3].excess)


def _search(
    entrant: Entrant,
    setting: dict[str, Any],
    problem: Problem,
    target: float,
    cap: float,
    threads: int,
) -> Iterator[Run]:
    import_module(entrant.module)  # First, so that the limit reaches its thread pools.
    threadpool_limits(threads)
    scaling_seconds, scaled = timed(Scaled, problem) if entrant.scaled else (0.0, None)
    train = entrant.prepare(scaled.problem if scaled else problem, threads, **setting)

    def run(effort: int) -> Run:
        # Left unhandled, the alarm ends this process even in the middle of compiled code.
        # It comes a little late, since a first run also pays for lazy imports.
        signal.setitimer(signal.ITIMER_REAL, max(cap - scaling_seconds, 0) + _BRIEF)
        seconds, model = timed(train, effort)
        signal.setitimer(signal.ITIMER_REAL, 0)
        model = model() if callable(model) else model
        model = scaled.in_raw_units(model) if scaled else model
        return Run(scaling_seconds + seconds, excess(problem, model))

    if entrant.stops_itself:
        yield run(1)
    else:
        yield from shortest_run(run, target, cap, scaling_seconds)


def shortest_run(
    run: Callable[[int], Run], target: float, cap: float, fixed_seconds: float = 0.0
) -> Iterator[Run]:
    """Yield the runs of a search for the least effort that reaches the target."""
    runs, too_little, effort, miss = [], 0, 1, Run(fixed_seconds, math.inf)
    while True:
        runs.append(hit := run(effort))
        yield hit
        if hit.excess <= target:
            break
        # At least a tenth of the mean pace, in case noise made the longer run the faster.
        pace = max((hit.seconds - miss.seconds) / (effort - too_little), hit.seconds / effort / 10)
        affordable = effort + int((0.8 * cap - hit.seconds) / pace)
        too_little, effort, miss = effort, min(_GROWTH * effort, affordable), hit
        if effort < _RESOLUTION * too_little or _is_stuck(runs):
            return
    deadline = time.perf_counter() + 2 * cap
    while effort - too_little > 1 and hit.seconds > _RESOLUTION * miss.seconds:
        if time.perf_counter() > deadline:
            break
        middle = (too_little + effort) // 2
        yield (tried := run(middle))
        if tried.excess <= target:
            effort, hit = middle, tried
        else:
            too_little, miss = middle, tried
    if effort == 1 or hit.seconds < _BRIEF:  # The first run also pays for lazy imports.
        yield run(effort)


def _in_child(search: Callable[[], Iterator[Run]]) -> tuple[list[Run], str]:
    """Return the runs of a forked child, and what went wrong. It shares X, and may be cut off."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def work(folder: str) -> None:
        tempfile.tempdir = folder
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        warnings.simplefilter("ignore")  # Stopping early is the point.
        try:
            for run in search():
                sender.send(run)
        except Exception as error:
            sender.send(" ".join(f"{type(error).__name__}: {error}".split())[:200])

    messages = []
    with tempfile.TemporaryDirectory() as folder, receiver:
        child = context.Process(target=work, args=(folder,))
        child.start()
        sender.close()
        try:
            while True:
                messages.append(receiver.recv())
        except EOFError:
            child.join()
    if messages and isinstance(messages[-1], str):
        return messages[:-1], messages[-1]
    crashed = child.exitcode not in (0, -signal.SIGALRM)
    return messages, f"ended with exit code {child.exitcode}" if crashed else ""
