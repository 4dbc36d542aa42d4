"""Preconditioned conjugate gradients for H move = -g (Hestenes and Stiefel, 1952).

They multiply by the true Hessian, so they find whatever the preconditioner has missed.
"""

import numpy as np

from fastsgd._batch.newton.preconditioners.base import Preconditioner
from fastsgd._objective.objective import Iterate, Objective
from fastsgd._objective.passes import Task
from fastsgd._objective.tolerance import EPSILON

_GRADIENT_ERROR = 16 * EPSILON  # relative to the terms that it sums


class ConjugateGradients:
    """At every iteration, g' H^-1 g = ``decrement`` + r' H^-1 r for the residual r."""

    def __init__(
        self, objective: Objective, point: Iterate, preconditioner: Preconditioner
    ) -> None:
        self._objective, self._snapshot = objective, point.snapshot
        self._preconditioner = preconditioner
        # The rounding error of a gradient, in the same measure as a residual.
        rounding = _GRADIENT_ERROR**2 * point.gradient.size * point.squared_slope
        self._rounding = 0.0 if preconditioner.is_stale else rounding / point.moments.total.max()
        self.move, self.residual = np.zeros_like(point.gradient), -point.gradient
        self.direction, self._bound = preconditioner.solve_and_bound(self.residual)
        self.residual_size = float(np.vdot(self.residual, self.direction))  # r' P^-1 r
        self.decrement = self.last_gain = 0.0
        self.n_iterations = 0

    def bound_on_the_rest(self) -> float:
        """Return how large r' H^-1 r may be; zero once the residual is rounding."""
        return 0.0 if self.residual_size <= self._rounding else self._bound

    def iterate(self) -> Task[None]:
        product = yield from self._objective.hessian_product(self._snapshot, self.direction)
        self.n_iterations += 1
        curvature = float(np.vdot(self.direction, product))
        if not curvature > 0:  # What is left of the residual is rounding.
            self.residual_size = 0.0
            return
        length = self.residual_size / curvature
        self.move += length * self.direction
        self.residual -= length * product
        self.last_gain = length * self.residual_size
        self.decrement += self.last_gain
        solved, self._bound = self._preconditioner.solve_and_bound(self.residual)
        size = float(np.vdot(self.residual, solved))
        self.direction *= size / self.residual_size
        self.direction += solved
        self.residual_size = size
