"""The metric M in which SDCA steps: the L2 penalty, plus a proximal term where that is too weak.

A row's step is short if the row is long in M^-1, and the centre's is short if M is stiff. The
intercept has no penalty, and a raw numeric column beside sparse ones has next to none. Those
form the head, which is whitened. Under L1, the other columns get a proximal term too, and the
slope of the head's L1 term is one more dual variable.
"""

import numpy as np

from fastsgd._batch.newton.active_factors import RootMetric
from fastsgd._batch.newton.active_set import MetricProx
from fastsgd._batch.newton.preconditioners.base import NULL_CURVATURE, inverse_or_zero
from fastsgd._batch.sdca.kernel import HEAD, LENGTH, SHARE
from fastsgd._batch.tuning import LARGE_SIZE, MOST_DOMINANT_COLUMNS
from fastsgd._jit.compilation import Array
from fastsgd._jit.lanes import padded
from fastsgd._objective.objective import Objective

# What the head's proximal term adds to a row's length at first, as a share of the rest of the row.
HEAD_SHARE = 0.25
# In units of SDCA's condition: the least that the head's term adds, and what that of L1 adds.
_LEAST_HEAD_CONDITION, _LASSO_CONDITION = 0.01, 1.0
_WEAKENING = 3.0  # from one level to the next
_FAR_OUT = 100.0  # A cell counts in the whitening as at most so many times a typical non-zero one.


class ProximalMetric:
    """All outputs at one ``level`` share it. ``row_data`` holds what the kernels need of a row."""

    def __init__(
        self, objective: Objective, dominant: Array, natural_width: float, level: int
    ) -> None:
        dataset, penalty = objective.dataset, objective.penalty
        table, rows = dataset.table, np.arange(dataset.n_rows)
        unit_length = natural_width * dataset.n_rows
        in_head = unpenalised_columns(objective)
        in_head[_large_under_l1(objective) if penalty.has_l1 else dominant] = True
        self._width, self._head = dataset.width, np.flatnonzero(in_head)
        self.in_tail = penalty.free & ~in_head
        self._set_tail(objective, _LASSO_CONDITION * unit_length * _WEAKENING**level)

        shares = table.shares(rows, 1 / dataset.targets.weight)
        self.tail_lengths = lengths = table.lengths(rows, self.tail_steps)
        head_length = HEAD_SHARE * max(shares @ lengths, _LEAST_HEAD_CONDITION * unit_length)
        head_length *= _WEAKENING**level if penalty.is_smooth else 1.0
        head, stiffness = np.ones((len(rows), len(self._head))), len(self._head) / head_length
        weights = stiffness * shares
        if in_head[:-1].any():
            head = table.design.take(rows, self._head)
            weights *= _far_out_discounts(head)
        self.is_finite = bool(np.isfinite(head_length + np.vdot(head, head)))
        if not self.is_finite:
            return
        self._whiten(head * np.sqrt(weights)[:, None], penalty.l2[self._head])
        self.head_l1 = penalty.l1[self._head]
        self.head_per_margin, self.has_columns_in_head = stiffness**0.5, in_head[:-1].any()
        self.intercept_step = head_length * penalty.free[-1]  # if that is all the head

        head = head @ self._basis
        self.row_data = np.empty((len(rows), HEAD + head.shape[1]))
        self.row_data[:, SHARE], self.row_data[:, HEAD:] = shares, head
        self.row_data[:, LENGTH] = lengths + np.einsum("ij,ij->i", head, head)

    def _set_tail(self, objective: Objective, length: float) -> None:
        penalty, proximal = objective.penalty, np.zeros(self._width)
        if penalty.has_l1:
            # Weights in proportion to the root of a column's size are the least for this length,
            # in the units that give all columns the same L1 strength.
            roots = np.sqrt(objective.dataset.column_sizes) * self.in_tail
            units = np.where(penalty.l1 > 0, penalty.l1, penalty.l1.max())
            proximal = roots * units * np.sum(roots / units) / length
        self.tail_steps = inverse_or_zero(penalty.l2 + proximal) * self.in_tail
        self.steps, self.thresholds = padded(self.tail_steps), None
        if penalty.has_l1:
            self.thresholds = padded(penalty.l1 * self.tail_steps)
            self.tail_proximal = padded(proximal)
            self.tail_proximal_share = padded(proximal * self.tail_steps)
        elif np.all(self.tail_steps[:-1] == self.tail_steps[0]):
            self.steps = self.tail_steps[:1]

    def _whiten(self, head: Array, l2: Array) -> None:
        """Find a basis in which M = head' head + diag(l2) is the identity, and l2 is diagonal.

        It leaves out directions that hold only rounding, as among all levels of a category.
        """
        root = np.vstack([np.linalg.qr(head, mode="r"), np.diag(np.sqrt(l2))])
        scale = inverse_or_zero(np.linalg.norm(root, axis=0))
        _, values, directions = np.linalg.svd(root * scale, full_matrices=False)
        kept = values**2 > NULL_CURVATURE
        basis = (directions[kept] * scale).T / values[kept]
        _, ridge_roots, rotation = np.linalg.svd(np.sqrt(l2)[:, None] * basis, full_matrices=False)
        self._basis = basis @ rotation.T
        self._inverse_basis = (root @ self._basis).T @ root
        self.head_l2 = np.minimum(ridge_roots**2, 1.0)

    def head_of(self, model: Array) -> Array:
        return self._inverse_basis @ model[self._head]

    def head_weights(self, head: Array) -> Array:
        """Return the weights of a whitened head, after the proximal step of their L1 term."""
        weights = self._basis @ head
        if not self.head_l1.any():
            return weights
        scale = inverse_or_zero(np.linalg.norm(self._inverse_basis, axis=0))
        start = weights * inverse_or_zero(scale)
        prox = MetricProx(RootMetric((self._inverse_basis * scale).T), start)
        return prox(start, np.zeros(len(start)), self.head_l1 * scale) * scale

    def model(self, coef: Array, head: Array) -> Array:
        model = coef[: self._width].copy()
        model[self._head] = self.head_weights(head)
        return model[None]


def unpenalised_columns(objective: Objective) -> Array:
    """Return which columns need the head. Only a sparse table is known to have empty ones."""
    dataset, penalty = objective.dataset, objective.penalty
    are_bare = penalty.free & (penalty.l1 + penalty.l2 == 0)
    return are_bare & (dataset.column_sizes != 0) if dataset.sparse else are_bare


def _large_under_l1(objective: Objective) -> Array:
    """Return the columns that dwarf the common ones, each in units of its L1 strength."""
    sizes = objective.dataset.column_sizes * inverse_or_zero(objective.penalty.l1) ** 2
    most = MOST_DOMINANT_COLUMNS
    common = np.partition(np.append(sizes, np.zeros(most)), -most - 1)[-most - 1]
    return np.flatnonzero(sizes > LARGE_SIZE * common)


def _far_out_discounts(head: Array) -> Array:
    """Return a factor for each row's weight. One sentinel would else freeze its column."""
    sizes = np.abs(head)
    typical = [np.median(column[column > 0]) if column.any() else 1.0 for column in sizes.T]
    return np.maximum((sizes / typical).max(axis=1) / _FAR_OUT, 1.0) ** -2
