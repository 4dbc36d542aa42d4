"""Which preconditioner a problem gets, and from how many rows."""

from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from fastsgd._solvers.ground import Ground
from fastsgd._solvers.objective import Objective, Point
from fastsgd._solvers.preconditioners import (
    ColumnBlock,
    Preconditioner,
    RowSample,
    inverse_or_zero,
    row_products,
)
from fastsgd._solvers.sampling import Sampling, sample_gram, sample_rows

FULL_LIMIT = 2048  # Up to this many columns, P is a full matrix.
# A somewhat wider table gets one too, once the cheaper kinds have failed it for this many rounds.
_LAST_RESORT_LIMIT, _FAILURES_BEFORE_FULL = 4096, 30
_SPARSE_HEAD = 512
_EARLY_BUILDS, _HEAD_ROWS_PER_COLUMN = 4, 64
_ROWS_PER_COLUMN = 6
_SAMPLE_ENTRIES = 1 << 19  # A sample this small costs next to nothing.
ROW_SAMPLE_ENTRIES = 1 << 24
# When a pass means reading a disk or a cluster, a Hessian this narrow is cheaper than another.
_NARROW = 300
# The most that a small penalty may raise the caution of the stopping test when n > d.
_TALL_BLINDNESS = 1e3


def sample_size(n_columns: int, row_entries: float) -> float:
    """Return how many rows a full preconditioner for this many columns is first built from."""
    return max(_ROWS_PER_COLUMN * n_columns, _SAMPLE_ENTRIES / min(row_entries, n_columns))


class Preconditioning:
    """Builds preconditioners, and remembers how large a sample this table has needed."""

    def __init__(self, ground: Ground, seed: int) -> None:
        summary, d = ground.summary, len(ground.centre)
        self._n_rows, self._centre, self._sparse = summary.n_rows, ground.centre, ground.sparse
        self._row_entries = max(summary.n_entries / summary.n_rows, 1.0)
        self._seed, self._n_built = seed, 0
        self._growth, self._look_at_all = 1.0, False
        self._by_rows: bool | None = None
        self._n_failures = 0
        # Few rows span a space that is cheaper to work in than that of the columns.
        few_rows = d > max(4 * self._n_rows, _NARROW) and ground.problem.penalty.l2 > 0
        self.is_full = d <= (_NARROW if few_rows else FULL_LIMIT)
        self._has_l1 = ground.problem.penalty.l1 > 0
        # Only so many columns can be in a sixth of the rows. At first the head holds no more.
        self._first_head = int(np.clip(6 * self._row_entries, 32, _SPARSE_HEAD))
        self._has_small_head = False

    @property
    def follows_support(self) -> bool:
        return self._has_l1 and not self.is_full

    def enlarge(self, factor: float) -> bool:
        """Note a round that P failed. Return whether the next P will be a better one."""
        self._n_failures += 1
        if self.is_full:
            self._growth *= factor
            self._look_at_all = True
        elif self._n_failures >= _FAILURES_BEFORE_FULL and len(self._centre) <= _LAST_RESORT_LIMIT:
            self.is_full = True
        return self.is_full or self._has_small_head

    def build(self, objective: Objective, point: Point) -> Preconditioner:
        self._n_built += 1
        variance, problem = point.curvature.variance, objective.problem
        anchor, seeds = objective.anchor(point.model), (self._seed, self._n_built)
        sampling = Sampling(anchor, point.curvature, slice(None), 1.0, np.inf, seeds)
        if self.is_full:
            return self._column_block(objective, sampling)
        if problem.penalty.l1:
            return self._working_set(objective, point, sampling)

        head_size = min(_SPARSE_HEAD, len(variance) - 1)
        ranked = np.argpartition(-variance, head_size)
        tail_blindness = 1 + variance[ranked[head_size]] / max(problem.penalty.l2, 1e-300)
        wide = problem.penalty.l2 > 0 and np.count_nonzero(variance) > self._n_rows
        if self._by_rows is None:
            few_rows = self._n_rows <= self._row_budget
            slow_null_space = wide and tail_blindness > _TALL_BLINDNESS
            self._by_rows = not self._sparse or few_rows or slow_null_space
        if self._by_rows:
            return self._row_sample(objective, sampling, wide)
        early = self._n_built <= _EARLY_BUILDS and not self._n_failures
        self._has_small_head = early and objective.source.in_memory
        head = ranked[:head_size]
        if self._has_small_head:
            head = head[np.argsort(-variance[head])[: self._first_head]]
        block = self._column_block(objective, replace(sampling, columns=np.sort(head)))
        block.exact, block.blindness = False, min(tail_blindness, _TALL_BLINDNESS)
        return block

    def _column_block(self, objective: Objective, all_rows: Sampling) -> ColumnBlock:
        source, l2, head = objective.source, objective.problem.penalty.l2, all_rows.columns
        variance = all_rows.curvature.variance[head]
        size = self._growth * sample_size(len(variance), self._row_entries)
        if self._has_small_head and not self.is_full:
            size = _HEAD_ROWS_PER_COLUMN * len(variance)
        exact = self._n_rows <= 2 * size or (not source.in_memory and len(variance) <= _NARROW)
        sampling = all_rows if exact else self._of_size(all_rows, size)
        gram = source.total(sample_gram, sampling)
        ratios = np.where(variance > 0, (np.diag(gram) + l2) / (variance + l2), 1.0)
        if sampling.share < 1 and not 0.5 < ratios.min() <= ratios.max() < 2:
            self._look_at_all = True  # Some column lives in rows that the sample never saw.
            gram = source.total(sample_gram, self._of_size(all_rows, size))
        remeasure = partial(source.total, sample_gram, all_rows)
        block = ColumnBlock(all_rows.curvature, l2, head, gram, self._centre[head], remeasure)
        block.exact = exact
        return block

    def _of_size(self, all_rows: Sampling, size: float) -> Sampling:
        share = 1.0 if self._look_at_all else min(1.0, 2 * size / self._n_rows)
        return replace(all_rows, share=share, size=size)

    def _working_set(self, objective: Objective, point: Point, sampling: Sampling) -> ColumnBlock:
        """Free the non-zero weights and those most pulled to join them; hold the rest at zero."""
        problem, curvature, coef = objective.problem, point.curvature, point.model[:-1]
        spread = np.sqrt(curvature.variance + problem.penalty.l2)
        slopes = point.gradient[:-1] - point.gradient[-1] * curvature.mean
        pull = np.where(
            coef == 0, (np.abs(slopes) - problem.penalty.l1) * inverse_or_zero(spread), np.inf
        )
        n_free = min(max(2 * int(np.count_nonzero(coef)), _SPARSE_HEAD // 2), len(coef))
        free = np.argpartition(-pull, n_free - 1)[:n_free]
        head_size = FULL_LIMIT if n_free <= FULL_LIMIT or not self._sparse else _SPARSE_HEAD
        ranked = free[np.lexsort((-spread[free], coef[free] == 0))]
        block = self._column_block(
            objective, replace(sampling, columns=np.sort(ranked[:head_size]))
        )
        block.is_working_set = True
        held = np.ones(len(coef), bool)
        held[free] = False
        block.inverse_diagonal[held] = 0.0
        if n_free > head_size:
            block.exact, block.blindness = False, _TALL_BLINDNESS
        elif np.any(pull[held] > 0):
            block.blindness = _TALL_BLINDNESS
        return block

    @property
    def _row_budget(self) -> float:
        return float(np.clip(ROW_SAMPLE_ENTRIES / self._row_entries, 32, FULL_LIMIT))

    def _row_sample(self, objective: Objective, all_rows: Sampling, wide: bool) -> RowSample:
        curvature, l2 = all_rows.curvature, objective.problem.penalty.l2
        complete = self._n_rows <= self._row_budget
        size = min(self._row_budget, FULL_LIMIT / 2)
        sampling = all_rows if complete else replace(all_rows, size=size)
        parts, part_weights = zip(*objective.source.total(sample_rows, sampling), strict=True)
        sparse = any(map(sp.issparse, parts))
        rows = sp.vstack([*map(sp.csr_array, parts)], "csr") if sparse else np.concatenate(parts)
        weights = np.concatenate(part_weights)

        shape = curvature.variance
        if wide:
            # With more columns than rows the optimum is a combination of rows. Rescaling columns
            # would lead off their span, to where only the penalty leads back. Only columns so large
            # that the penalty is nothing to them may be rescaled.
            n_small = len(shape) - min(self._n_rows // 4, 64)
            bulk = np.partition(shape, n_small - 1)[:n_small].sum()
            shape = np.maximum(1.0, shape / (1e4 * bulk + l2))
        # The damping stands in for the rows left out: it is what a typical row adds to P.
        few = slice(None, None, len(weights) // 128 + 1)
        spectrum = np.linalg.eigvalsh(
            row_products(rows[few], weights[few], curvature.mean, inverse_or_zero(shape))
        )
        typical = np.median(spectrum) if len(spectrum) else 1.0
        trace = curvature.variance @ inverse_or_zero(shape)
        damping = max(0.0 if complete else typical, 1e-12 * trace)

        preconditioner = RowSample(curvature, rows, weights, l2 + damping * shape)
        preconditioner.exact = complete
        preconditioner.blindness = 1 + damping / l2 if wide else 1 if complete else _TALL_BLINDNESS
        return preconditioner
