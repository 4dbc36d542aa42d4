"""The batch-size trade-off, the cost of the range test, and `minimize` against its baselines."""

import math
from functools import partial

import numpy as np
from scipy.optimize import curve_fit

from benchmarks.support import generated
from benchmarks.support.clock import best_seconds
from benchmarks.support.figures import Figure, Target, ratio, tracker
from benchmarks.support.sizes import label, rows
from fastsgd import SGDRegressor, lr_range_test, minimize
from fastsgd._jit.compilation import Array
from fastsgd.kernels import minibatch_epoch

_N_ROWS, _N_COLUMNS, _SMALL_BATCH = 10_000, 100, 100
_BATCHES = f"{_SMALL_BATCH} vs {_N_ROWS}"
_SHAPES = {label(rows(10**6), d): (rows(10**6), d) for d in (10, 100)}
_START, _TRUTH = (1.0, 1.0, 0.0), (2.5, 1.3, 0.5)
_N_EPOCHS = 5


@tracker("ratio", {_BATCHES: Target(at_least=9, at_most=11)})
def track_gradient_error(case: str) -> Figure:
    """Standard error of the gradient, small batch over large, drawn with replacement"""
    problem, rng = generated.well_conditioned(_N_ROWS, _N_COLUMNS), np.random.default_rng(0)

    def gradient(size: int) -> Array:
        coef = np.zeros(_N_COLUMNS)  # A step from zero at a rate of one is minus the gradient.
        batch = rng.integers(_N_ROWS, size=size)
        minibatch_epoch(problem.X, problem.y, coef, np.zeros(1), batch, 1.0, size)
        return -coef

    small, large = (
        math.sqrt(np.var([gradient(size) for _ in range(200)], axis=0, ddof=1).sum())
        for size in (_SMALL_BATCH, _N_ROWS)
    )
    return Figure(small / large, f"{small:.3g} / {large:.3g}")


@tracker("ratio", {"within an epoch": None, "one step a call": None})
def track_step_cost(case: str) -> Figure:
    """Time of a step on 100 rows over a step on 10,000"""
    problem, rng = generated.well_conditioned(_N_ROWS, _N_COLUMNS), np.random.default_rng(0)
    sizes = _SMALL_BATCH, _N_ROWS
    steps = [20 * _N_ROWS // size if case == "within an epoch" else 1 for size in sizes]
    descend = partial(minibatch_epoch, problem.X, problem.y, np.zeros(_N_COLUMNS), np.zeros(1))
    runs = (
        partial(descend, rng.integers(_N_ROWS, size=size * count), 0.01, size)
        for size, count in zip(sizes, steps, strict=True)
    )
    return ratio(*np.divide(best_seconds(*runs, repeats=20), steps))


@tracker("ratio", dict.fromkeys(_SHAPES, Target(at_most=2)))
def track_range_test_cost(case: str) -> Figure:
    """Time of the range test over one epoch of per-sample SGD"""
    problem = generated.well_conditioned(*_SHAPES[case])
    estimator = SGDRegressor(learning_rate="constant", eta0=1e-4, max_iter=_N_EPOCHS, tol=None)
    test = partial(lr_range_test, estimator, problem.X, problem.y, random_state=0)
    testing, fitting = best_seconds(test, partial(estimator.fit, problem.X, problem.y), repeats=5)
    return ratio(testing, fitting / _N_EPOCHS)


def _curve(t: Array, a: float, b: float, c: float) -> Array:
    return a * np.exp(-b * t) + c


def _decay(params: Array, t: float, y: float, gradient: Array) -> float:
    fall = math.exp(-params[1] * t)
    residual = params[0] * fall + params[2] - y
    gradient[0] += residual * fall
    gradient[1] -= residual * params[0] * t * fall
    gradient[2] += residual
    return residual * residual / 2


def _noisy_decay() -> tuple[Array, Array]:
    rng = np.random.default_rng(0)
    t = rng.uniform(0, 4, rows(50_000))
    return t, _curve(t, *_TRUTH) + 0.1 * rng.standard_normal(len(t))


def _python_epoch(t: Array, y: Array, batch_size: int, adam: bool) -> None:
    params, (gradient, mean, squares) = np.array(_START), np.zeros((3, 3))
    order = np.random.default_rng(0).permutation(len(t)).tolist()
    for step, first in enumerate(range(0, len(t), batch_size), start=1):
        batch = order[first : first + batch_size]
        for row in batch:
            _decay(params, t[row], y[row], gradient)
        for j in range(3):  # On three numbers, a loop is quicker than NumPy's array operations.
            move, gradient[j] = gradient[j] / len(batch), 0.0
            if adam:
                mean[j] = 0.9 * mean[j] + 0.1 * move
                squares[j] = 0.999 * squares[j] + 0.001 * move * move
                spread = math.sqrt(squares[j] / (1 - 0.999**step)) + 1e-8
                move = mean[j] / (1 - 0.9**step) / spread
            params[j] -= 0.01 * move


@tracker("ratio", {"defaults": Target(at_most=0.01)})
def track_minimize_excess(case: str) -> Figure:
    """Excess of `minimize` over SciPy's `curve_fit`, on a * exp(-b * t) + c"""
    t, y = _noisy_decay()
    best = np.mean((_curve(t, *curve_fit(_curve, t, y, _START)[0]) - y) ** 2) / 2
    result = minimize(_decay, _START, t, y, random_state=0)
    return Figure(result.fun / best - 1, f"{result.nit} epochs")


@tracker("ratio", dict.fromkeys(["Adam, 32 rows", "per-sample SGD"], Target(at_least=50)))
def track_minimize_speed_up(case: str) -> Figure:
    """Time of an epoch in Python over one of `minimize`"""
    t, y = _noisy_decay()
    optimizer, size = ("sgd", 1) if case == "per-sample SGD" else ("adam", 32)
    options = {"optimizer": optimizer, "batch_size": size, "max_iter": 20, "tol": None}
    python, compiled = best_seconds(
        partial(_python_epoch, t, y, size, optimizer == "adam"),
        partial(minimize, _decay, _START, t, y, learning_rate="constant", **options),
        repeats=5,
    )
    return ratio(python, compiled / options["max_iter"])
