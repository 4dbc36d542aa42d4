"""Preconditioned conjugate gradients for H move = -g (Hestenes and Stiefel, 1952).

They multiply by the true Hessian, so they find whatever the preconditioner has missed.
"""

import numpy as np

from fastsgd._batch.newton.preconditioners.base import Preconditioner
from fastsgd._jit.compilation import Array
from fastsgd._objective.objective import Objective
from fastsgd._objective.passes import Task
from fastsgd._objective.requests import Snapshot


class ConjugateGradients:
    """At every iteration, g' H^-1 g = ``decrement`` + r' H^-1 r for the residual r."""

    def __init__(
        self,
        objective: Objective,
        snapshot: Snapshot,
        preconditioner: Preconditioner,
        gradient: Array,
    ) -> None:
        self._objective, self._snapshot, self._preconditioner = objective, snapshot, preconditioner
        self.move, self.residual = np.zeros_like(gradient), -gradient
        self.direction = preconditioner.solve(self.residual)
        self.residual_size = float(np.vdot(self.residual, self.direction))  # r' P^-1 r
        self.decrement = self.last_gain = 0.0
        self.n_iterations = 0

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
        solved = self._preconditioner.solve(self.residual)
        size = float(np.vdot(self.residual, solved))
        self.direction *= size / self.residual_size
        self.direction += solved
        self.residual_size = size
