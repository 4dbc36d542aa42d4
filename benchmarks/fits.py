"""Whole default fits: on two threads, on a small table, and on ten times the rows."""

from functools import partial

from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_limits

from benchmarks.support import generated
from benchmarks.support.clock import best_seconds
from benchmarks.support.courses import COURSES, load
from benchmarks.support.figures import Figure, Target, duration, ratio, tracker
from benchmarks.support.fitting import fit, model_of
from benchmarks.support.objective import Problem
from benchmarks.support.optimum import excess
from benchmarks.support.sizes import label, rows

_SMALL = 500, 10
_LARGE = rows(10**6), 100


def _two_thread_speed_up(problem: Problem, tol: float, repeats: int) -> Figure:
    seconds = []
    for n_jobs in (1, 2):
        run = partial(fit, problem, tol=tol, n_jobs=n_jobs)
        with threadpool_limits(n_jobs):
            if (reached := excess(problem, model_of(run()))) > tol:
                return Figure(0, f"n_jobs={n_jobs} stopped at an excess of {reached:.1e}")
            seconds += best_seconds(run, repeats=repeats)
    return ratio(*seconds)


# A small input is "not slowed" if it is within the noise of timing it.
@tracker("ratio", {"tall": Target(1), "sparse": Target(1), label(*_SMALL): Target(0.95)})
def track_threads_fit(case: str) -> Figure:
    """Default `fit` to the same excess: time on one thread / on two"""
    if case in COURSES:
        return _two_thread_speed_up(load(case), COURSES[case].excess, repeats=2)
    return _two_thread_speed_up(generated.correlated(*_SMALL), 1e-4, repeats=200)


@tracker("ms", {label(*_SMALL): Target(at_most=3)})
def track_small_fit(case: str) -> Figure:
    """Default `fit` on a small table"""
    problem = generated.correlated(*_SMALL)
    ridge = partial(Ridge(problem.alpha * len(problem.y)).fit, problem.X, problem.y)
    ours, theirs = best_seconds(partial(fit, problem), ridge, repeats=100)
    return Figure(1000 * ours, f"Ridge takes {duration(theirs)}")


@tracker("ratio", {label(*_LARGE): Target(at_most=12)})
def track_row_scaling(case: str) -> Figure:
    """Default `fit`: time / time on a tenth of the rows"""
    large = generated.correlated(*_LARGE)
    small = Problem(large.X[: len(large.y) // 10], large.y[: len(large.y) // 10])
    return ratio(*best_seconds(partial(fit, large), partial(fit, small)))
