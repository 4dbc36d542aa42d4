"""The duality gap of the true problem, at slopes that solve one with proximal terms.

Those slopes leave a gradient in the columns without L2 penalty, so the true dual objective is
minus infinity there. A slope u can always be cut to (1 - t) u: a loss whose minimum is zero has a
conjugate of zero at zero, so the row's gap grows by at most t times its loss. Cuts that cancel
that gradient give a feasible dual point, and so a bound that assumes nothing about the optimum.
"""

import math

import numpy as np

from fastsgd._batch.newton.preconditioners.base import inverse_or_zero
from fastsgd._batch.sdca.kernel import SHARE, SLOPE, shrink_slopes
from fastsgd._batch.sdca.metric import ProximalMetric
from fastsgd._jit.compilation import Array
from fastsgd._objective.objective import Objective
from fastsgd._objective.penalty import Penalty
from fastsgd._objective.tolerance import EPSILON

_MOST_CUT_STEPS = 12  # Newton steps on a piecewise linear equation; two or three are usual.
_SUM_ROUNDING = 256 * EPSILON  # relative to the terms of a long sum


class FeasibleSlopes:
    """The cuts of least weighted squares that balance the head. ``price`` is their gap."""

    def __init__(
        self, metric: ProximalMetric, duals: Array, head_slope: Array, margin: float
    ) -> None:
        """``head_slope`` is that of the head's penalty.

        ``margin`` is a typical one. It only decides how much is left to that penalty.
        """
        self._metric, self._duals = metric, duals
        self._rows = rows = np.flatnonzero(duals[:, SLOPE] != 0)
        self._cuts, size, l2 = np.empty(len(rows)), len(head_slope), metric.head_l2
        normal = np.zeros(size)
        for step in range(_MOST_CUT_STEPS):
            sums = np.zeros((size + 2, size))
            price, self.reach = shrink_slopes(
                metric.row_data, duals, rows, normal, self._cuts, sums
            )
            gradient, rounding = sums[size] + head_slope, _SUM_ROUNDING * sums[size + 1]
            left = np.maximum(np.abs(gradient) - rounding.max(initial=0.0), 0.0)
            remainder = np.sum(left**2 / (2 * l2), where=left > 0)
            self.price = price + remainder
            if remainder <= price:
                return
            # At first every row counts as cut, though only those on one side will be.
            jacobian = (sums[:size] + np.tril(sums[:size], -1).T) / (1 if step else 2)
            residual = gradient - margin * l2 * normal
            normal += np.linalg.lstsq(jacobian + np.diag(margin * l2), residual, rcond=None)[0]

    def gap(self, objective: Objective, model: Array, loss: float, row_gap: float) -> float:
        """Return the whole gap, at the cost of a pass over the rows that have a slope."""
        penalty, rows, in_tail = objective.penalty, self._rows, self._metric.in_tail
        slopes = self._metric.row_data[rows, SHARE] * self._duals[rows, SLOPE] - self._cuts
        gradient = objective.dataset.table.weighted_sum(rows, slopes)[in_tail]
        tail = Penalty(penalty.l1[in_tail], penalty.l2[in_tail])
        weights, gap = model[0, in_tail], row_gap + self.price
        as_they_are = gap + _penalty_gap(tail, weights, gradient)
        if not penalty.has_l1:
            return as_they_are
        # Cutting all slopes alike keeps an unpenalised head balanced, and brings them under l1.
        kept = np.min(tail.l1 / np.abs(gradient), where=gradient != 0, initial=1.0) * (1 - EPSILON)
        unexplained = loss + penalty.value(model) - tail.value(weights)
        scaled = kept * gap + (1 - kept) * unexplained
        return min(as_they_are, scaled + _penalty_gap(tail, weights, kept * gradient))


def _penalty_gap(penalty: Penalty, weights: Array, gradient: Array) -> float:
    """Return penalty(w) + conjugate(-g) + g . w."""
    beyond = np.maximum(np.abs(gradient) - penalty.l1, 0.0)
    if np.any(beyond[penalty.l2 == 0]):
        return math.inf
    conjugate = beyond**2 @ inverse_or_zero(penalty.l2) / 2
    return float(penalty.value(weights) + conjugate + gradient @ weights)
