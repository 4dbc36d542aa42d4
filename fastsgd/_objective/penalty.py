"""The elastic net."""

from typing import NamedTuple

import numpy as np

from fastsgd._compilation import Array


class Penalty(NamedTuple):
    """l1 * |w|_1 + l2 * |w|^2 / 2, as an estimator's parameters state it."""

    l1: float
    l2: float

    def of_model(self, model: Array) -> float:
        """Return the penalty of models that end in their intercept, summed over the outputs."""
        coef = model[..., :-1]
        lasso = self.l1 * np.abs(coef).sum() if self.l1 else 0.0
        return float(lasso + (self.l2 * float(np.vdot(coef, coef)) / 2 if self.l2 else 0.0))


def soft_threshold(values: Array, thresholds: Array | float) -> Array:
    return values - np.clip(values, -thresholds, thresholds)
