"""The Hessian of few rows and many columns, inverted in the space of the rows."""

import numpy as np
import scipy.sparse as sp
from scipy.linalg import cho_factor, cho_solve

from fastsgd._batch.newton.preconditioners.base import Preconditioner, inverse_or_zero
from fastsgd._design.dataset import Dataset
from fastsgd._jit.compilation import Array
from fastsgd._objective.objective import CurvatureMoments
from fastsgd._objective.penalty import Penalty

# A column this many times larger than all small ones together is as good as unpenalised.
_DOMINANT = 1e4
# Relative to the trace, the least diagonal that leaves the Woodbury identity four digits.
_LEAST_DIAGONAL = 1e-12
_PART_ENTRIES = 1 << 21


class RowProducts:
    """X diag(metric) X', which serves all outputs and all steps.

    With more columns than rows the optimum is a combination of rows, and rescaling columns
    would lead off their span. So the metric is the penalty's, but for dominant columns.
    """

    def __init__(self, dataset: Dataset, penalty: Penalty) -> None:
        self.design = design = dataset.table.design
        sizes, n_small = dataset.column_sizes, max(dataset.width - 1 - dataset.n_rows // 2, 1)
        strongest = penalty.l2.max() or 1.0
        factors = penalty.l2 / strongest
        small = np.partition(sizes[:-1] * inverse_or_zero(factors[:-1]), n_small - 1)[:n_small]
        limit = _DOMINANT * (small.sum() + strongest)
        self.metric = penalty.free * inverse_or_zero(np.maximum(factors, sizes / limit))
        self.strongest_penalty = strongest
        rows, roots = np.arange(dataset.n_rows), np.sqrt(self.metric)
        if dataset.sparse:
            scaled = design.X @ sp.diags_array(roots[:-1])
            self.matrix = (scaled @ scaled.T).toarray() + self.metric[-1]
            return
        self.matrix = np.zeros((len(rows), len(rows)))
        n_parts = len(rows) * dataset.width // max(_PART_ENTRIES, len(rows) ** 2) + 1
        for columns in np.array_split(np.arange(dataset.width), n_parts):
            scaled = design.take(rows, columns) * roots[columns]
            self.matrix += scaled @ scaled.T


class Woodbury(Preconditioner):
    """(D + A' A)^-1 = D^-1 - D^-1 A' (I + A D^-1 A')^-1 A D^-1, for A = sqrt(h) * X."""

    def __init__(
        self, moments: CurvatureMoments, penalty: Penalty, products: RowProducts, curvatures: Array
    ) -> None:
        super().__init__(moments, penalty)
        self._design, self._roots = products.design, np.sqrt(curvatures)
        inner = products.matrix * self._roots
        inner *= self._roots[:, None]
        strength = products.strongest_penalty + _LEAST_DIAGONAL * np.trace(inner)
        inner.flat[:: len(inner) + 1] += strength
        self._factor = cho_factor(inner.T, overwrite_a=True, check_finite=False)
        self._metric, self._strength, self.n_entries = products.metric, strength, inner.size

    def solve(self, gradient: Array) -> Array:
        design, rows = self._design, slice(0, self._design.n_rows)
        seen = self._roots * design.multiplier(gradient * self._metric)(rows)[0]
        explained = design.column_sums(1, 1)
        explained.add(rows, self._roots * cho_solve(self._factor, seen, check_finite=False)[None])
        return (gradient - explained.total()) * (self._metric / self._strength)
