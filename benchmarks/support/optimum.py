"""The exact optimum by Newton's method, against which every excess is measured."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from scipy.sparse.linalg import cg

from benchmarks.support.objective import Array, Problem, Standardised

_PRECISION = 1e-9  # Relative; five orders below any excess that is raced to.


@dataclass(frozen=True)
class Optimum:
    value: float
    point: Array  # In standardised coordinates, as is the Hessian, which only dense X has.
    hessian: Array | None


_KNOWN: WeakKeyDictionary[Problem, Optimum] = WeakKeyDictionary()


def optimum(problem: Problem) -> Optimum:
    if problem not in _KNOWN:
        _KNOWN[problem] = _newton(problem)
    return _KNOWN[problem]


def excess(problem: Problem, model: Array) -> float:
    return problem.objective(model) / optimum(problem).value - 1


def _newton(problem: Problem) -> Optimum:
    space = Standardised(problem)
    point, hessian = space.start, None
    value = problem.objective(space.model(point))
    for _ in range(100):
        if hessian is None or problem.loss != "squared_error":
            hessian = space.hessian(point)
        gradient = space.gradient(point)
        step = _solve(hessian, gradient)
        if gradient @ step <= _PRECISION * value:
            value = min(value, problem.objective(space.model(point - step)))
            return Optimum(value, point - step, None if problem.is_sparse else hessian)
        while (lower := problem.objective(space.model(point - step))) > value:
            step /= 2
        point, value = point - step, lower
    raise RuntimeError("Newton's method did not converge, so there is no optimum to compare with.")


def _solve(hessian: Any, gradient: Array) -> Array:
    if isinstance(hessian, np.ndarray):
        return np.linalg.solve(hessian, gradient)
    return cg(hessian, gradient, rtol=0.02)[0]
