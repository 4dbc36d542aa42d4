"""Epochs through the estimator, side by side with scikit-learn and with the speed of memory.

An epoch is a fifth of a whole ``fit`` of five, so the shuffle and the input checks count.
"""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from statistics import geometric_mean
from typing import Any

import numpy as np
from sklearn import linear_model

from benchmarks.support import generated
from benchmarks.support.clock import best_seconds
from benchmarks.support.figures import Figure, Target, ratio, tracker
from benchmarks.support.fitting import stable_rate
from benchmarks.support.objective import Problem
from benchmarks.support.sizes import label, rows
from fastsgd import SGDRegressor

_N_EPOCHS = 5
_SHAPES = {
    label(rows(n), d): (rows(n), d) for n, d in [(4 * 10**6, 10), (10**6, 100), (10**5, 1000)]
}
_NARROW, _MIDDLE, _WIDE = _SHAPES
_SPARSE_SHAPE = rows(10**6), 10**5


@lru_cache(maxsize=1)
def _dense(shape: str) -> Problem:
    return generated.well_conditioned(*_SHAPES[shape])


def _epochs(problem: Problem, kind: Any = SGDRegressor, **options: Any) -> Callable[[], Any]:
    schedule = {"learning_rate": "constant", "eta0": stable_rate(problem)}
    estimator = kind(max_iter=_N_EPOCHS, tol=None, random_state=0, **schedule, **options)
    return partial(estimator.fit, problem.X, problem.y)


def _epoch_ratio(*runs: Callable[[], Any], repeats: int = 3) -> Figure:
    return ratio(*(seconds / _N_EPOCHS for seconds in best_seconds(*runs, repeats=repeats)))


def _against_scikit_learn(problem: Problem) -> Figure:
    return _epoch_ratio(_epochs(problem, linear_model.SGDRegressor), _epochs(problem), repeats=2)


@cache
def _dense_speed_up(shape: str) -> Figure:
    return _against_scikit_learn(_dense(shape))


@tracker("ratio", {**dict.fromkeys(_SHAPES, Target(3)), "geometric mean": Target(8)})
def track_sample_epoch(case: str) -> Figure:
    """Per-sample epoch: scikit-learn's time / ours"""
    if case in _SHAPES:
        return _dense_speed_up(case)
    return Figure(geometric_mean(map(_dense_speed_up, _SHAPES)))


@tracker("ratio", {label(*_SPARSE_SHAPE): Target(4)})
def track_csr_epoch(case: str) -> Figure:
    """CSR epoch, 40 non-zeros a row: scikit-learn's time / ours"""
    return _against_scikit_learn(generated.one_hot(*_SPARSE_SHAPE))


@tracker("ratio", {shape: Target(at_most=2 if shape == _NARROW else 1.5) for shape in _SHAPES})
def track_minibatch_epoch(case: str) -> Figure:
    """Minibatch epoch, 64 rows: our time / that of `X @ w`"""
    problem = _dense(case)
    coef = np.ones(problem.X.shape[1])
    return _epoch_ratio(
        _epochs(problem, batch_size=64), lambda: [problem.X @ coef for _ in range(_N_EPOCHS)]
    )


@tracker("ratio", dict.fromkeys((_WIDE, _MIDDLE), Target(1.4)))
def track_float32_epoch(case: str) -> Figure:
    """Minibatch epoch, 64 rows: float64 time / float32 time"""
    double = _dense(case)
    single = Problem(double.X.astype(np.float32), double.y.astype(np.float32))
    return _epoch_ratio(_epochs(double, batch_size=64), _epochs(single, batch_size=64))


@tracker("ratio", {_NARROW: Target(1.6)})
def track_threads_epoch(case: str) -> Figure:
    """Per-sample epoch: time on one thread / on two"""
    return _epoch_ratio(_epochs(_dense(case)), _epochs(_dense(case), n_jobs=2))
