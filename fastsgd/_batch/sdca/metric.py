"""The metric M in which SDCA steps: the L2 penalty, plus a proximal term where that is too weak.

A row's step is short if the row is long in M^-1, and the centre's is short if M is stiff. The
intercept has no penalty, and a raw numeric column beside sparse ones has next to none. Those
form the head, which is whitened. Under L1, the other columns get a proximal term too.
"""

import numpy as np
from scipy.linalg import eigh

from fastsgd._batch.sdca.kernel import HEAD, LENGTH, SHARE
from fastsgd._jit.compilation import Array
from fastsgd._jit.lanes import padded
from fastsgd._objective.objective import Objective

# What the proximal terms add to a row's length at first: the head as a share of the rest of the
# row, but no less than the second number; under L1, the other columns. Both in SDCA's condition.
_HEAD_SHARE, _LEAST_HEAD_CONDITION, _LASSO_CONDITION = 0.25, 0.01, 1.0
_WEAKENING = 3.0  # from one level to the next
_ROUNDING = 1e-12  # of the eigenvalues of a correlation matrix


class ProximalMetric:
    """All outputs at one ``level`` share it. ``facts`` holds what the kernel needs of each row."""

    def __init__(
        self, objective: Objective, dominant: Array, natural_width: float, level: int
    ) -> None:
        dataset, penalty = objective.dataset, objective.penalty
        table, rows, unit_length = (
            dataset.table,
            np.arange(dataset.n_rows),
            natural_width * dataset.n_rows,
        )
        in_head = np.zeros(dataset.width, bool)
        in_head[dominant], in_head[-1] = True, penalty.free[-1]
        self._width, self._head = dataset.width, np.flatnonzero(in_head)
        self._set_tail(
            objective, penalty.free & ~in_head, _LASSO_CONDITION * unit_length * _WEAKENING**level
        )

        shares = table.shares(rows, 1 / dataset.targets.weight)
        parts = table.total(
            lambda slices: [table.design.lengths(part, self.tail_steps) for part in slices], rows
        )
        lengths = np.concatenate(parts)
        head_length = _HEAD_SHARE * max(shares @ lengths, _LEAST_HEAD_CONDITION * unit_length)
        head_length *= _WEAKENING**level if penalty.is_smooth else 1.0
        head = (
            table.design.take(rows, self._head)
            if len(dominant)
            else np.ones((len(rows), len(self._head)))
        )
        firmness = len(self._head) / head_length
        self._whiten(firmness * (head.T * shares) @ head, penalty.l2[self._head])
        self.head_per_margin = firmness**0.5

        self.facts = np.empty((len(rows), HEAD + len(self._head)))
        self.facts[:, HEAD:] = head = head @ self._basis
        self.facts[:, SHARE], self.facts[:, LENGTH] = (
            shares,
            lengths + np.einsum("ij,ij->i", head, head),
        )

    def _set_tail(self, objective: Objective, in_tail: Array, length: float) -> None:
        penalty, proximal = objective.penalty, np.zeros(len(in_tail))
        if not penalty.is_smooth:
            # Weights in proportion to the root of a column's size are the least for this length.
            roots = np.sqrt(objective.dataset.column_sizes) * in_tail
            proximal = roots * roots.sum() / length
        diagonal = penalty.l2 + proximal
        self.tail_steps = np.where(in_tail & (diagonal > 0), 1 / diagonal, 0.0)
        self.step, self.steps, self.thresholds = float(self.tail_steps[0]), None, None
        if not penalty.is_smooth:
            self.thresholds, self.proximal_weights = (
                padded(penalty.l1 * self.tail_steps),
                padded(proximal),
            )
            self.pull = padded(proximal * self.tail_steps)
        if not penalty.is_smooth or np.any(self.tail_steps[:-1] != self.step):
            self.steps = padded(self.tail_steps)

    def _whiten(self, proximal: Array, ridge: Array) -> None:
        """Find a basis in which M is the identity, and its proximal part is diagonal."""
        scale = 1 / np.sqrt(np.diag(proximal) + ridge)
        proximal = proximal * scale * scale[:, None] + _ROUNDING * np.eye(len(scale))
        whole = proximal + np.diag(ridge * scale**2)
        is_usable = whole.size and np.isfinite(whole).all()
        self.head_pull, basis = eigh(proximal, whole) if is_usable else (scale, whole)
        self._basis, self._inverse_basis = basis * scale[:, None], basis.T @ whole / scale
        self.head_of_intercept = self._inverse_basis @ (self._head == self._width - 1)

    def head_of(self, model: Array) -> Array:
        return self._inverse_basis @ model[self._head]

    def model(self, coef: Array, head: Array) -> Array:
        model = coef[: self._width].copy()
        model[self._head] = self._basis @ head
        return model[None]
