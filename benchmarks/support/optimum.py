"""The optimum against which every excess is measured, found without fastsgd."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from scipy.optimize import Bounds, minimize
from scipy.sparse.linalg import cg

from benchmarks.support.objective import LOSSES, Array, Kink, Loss, Problem, Standardised

_PRECISION = 1e-9  # Relative; five orders below any excess that is raced to.
_KINK_PRECISION = 1e-6  # Of the duality gap. The last digits would take minutes.
_MAX_STEPS = 300
_NO_OPTIMUM = "The reference solver did not converge, so there is no optimum to compare with."


@dataclass(frozen=True)
class Optimum:
    value: float
    point: Array  # For Newton's method, in standardised coordinates like the Hessian.
    hessian: Array | None = None  # Only dense X with a smooth loss has one.


_KNOWN: WeakKeyDictionary[Problem, Optimum] = WeakKeyDictionary()


def optimum(problem: Problem) -> Optimum:
    if problem not in _KNOWN:
        if problem.kink:
            _KNOWN[problem] = _method_of_multipliers(problem, problem.kink)
        elif problem.loss == "multinomial" or problem.penalty == "l1":
            _KNOWN[problem] = _lbfgs(problem)
        else:
            space = Standardised(problem)
            _KNOWN[problem] = _newton(space, space.start)
    return _KNOWN[problem]


def excess(problem: Problem, model: Array) -> float:
    return problem.objective(model) / optimum(problem).value - 1


def _newton(space: Standardised, point: Array) -> Optimum:
    hessian, value = None, space.value(point)
    for _ in range(_MAX_STEPS):
        if hessian is None or space.problem.loss != "squared_error":
            hessian = space.hessian(point)
        gradient = space.gradient(point)
        step = _solve(hessian, gradient)
        if gradient @ step <= _PRECISION * abs(value):
            value = min(value, space.value(point - step))
            return Optimum(value, point - step, None if space.problem.is_sparse else hessian)
        while (lower := space.value(point - step)) > value:
            step /= 2
        point, value = point - step, lower
    raise RuntimeError(_NO_OPTIMUM)


def _solve(hessian: Any, gradient: Array) -> Array:
    if isinstance(hessian, np.ndarray):
        return np.linalg.solve(hessian, gradient)
    return cg(hessian, gradient, rtol=0.02)[0]


def _method_of_multipliers(problem: Problem, kink: Kink) -> Optimum:
    """Minimise ever narrower envelopes of the kink, each centred on the slopes of the last."""
    slopes, point = np.zeros(len(problem.y)), np.zeros(problem.X.shape[1] + 1)
    for width in 100 * problem.y.std() / np.arange(1, _MAX_STEPS) ** 3:
        space = Standardised(problem, _envelope(kink, slopes, width))
        point = _newton(space, point).point
        margins = problem.margins(space.model(point))
        slopes, value = space.loss.slope(problem.y, margins), problem.objective(space.model(point))
        gap = np.mean(kink.value(problem.y, margins) - slopes * (margins - problem.y))
        if gap <= _KINK_PRECISION * value:
            return Optimum(value - gap, point)
    raise RuntimeError(_NO_OPTIMUM)


def _envelope(kink: Kink, centres: Array, width: float) -> Loss:
    """Return the maximum of ``u * r - width * (u - centre)^2 / 2`` over the kink's slopes u."""

    def slope(y: Array, margins: Array) -> Array:
        return np.clip(centres + (margins - y) / width, kink.low, kink.high)

    def value(y: Array, margins: Array) -> Array:
        slopes = slope(y, margins)
        return slopes * (margins - y) - width * (slopes - centres) ** 2 / 2

    def curvature(y: Array, margins: Array) -> Array:
        slopes = slope(y, margins)
        return ((kink.low < slopes) & (slopes < kink.high)) / width

    return Loss(value, slope, curvature)


def _lbfgs(problem: Problem) -> Optimum:
    """For columns of about one size. Under L1 a model is split by sign, which makes it linear."""
    X, y, loss = problem.X, problem.y, LOSSES[problem.loss]
    l1, l2 = (problem.alpha, 0.0) if problem.penalty == "l1" else (0.0, problem.alpha)
    signs, bounds = ([1.0, -1.0], Bounds(0)) if l1 else ([1.0], None)
    shape = len(signs), X.shape[1] + 1, *([y.max() + 1] if problem.loss == "multinomial" else [])

    def value_and_gradient(flat: Array) -> tuple[float, Array]:
        parts = flat.reshape(shape)
        model = np.tensordot(signs, parts, 1)
        coef, margins = model[:-1], problem.margins(model)
        slopes = loss.slope(y, margins) / len(y)
        gradient = np.concatenate([X.T @ slopes + l2 * coef, slopes.sum(axis=0, keepdims=True)])
        gradients = np.multiply.outer(signs, gradient)
        gradients[:, :-1] += l1
        penalty = l1 * parts[:, :-1].sum() + l2 * np.vdot(coef, coef) / 2
        return loss.value(y, margins).mean() + penalty, gradients.ravel()

    options = {"ftol": _PRECISION**1.5, "gtol": 0}  # One step gains far less than what is left.
    start = np.zeros(np.prod(shape))
    found = minimize(
        value_and_gradient, start, method="L-BFGS-B", jac=True, bounds=bounds, options=options
    )
    if not found.success:
        raise RuntimeError(_NO_OPTIMUM)
    return Optimum(found.fun, np.tensordot(signs, found.x.reshape(shape), 1))
