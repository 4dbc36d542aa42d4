"""What is learnt about the data once, and shared by all outputs.

Column scales are the preconditioner's job. Here columns are centred, before products
with them cancel, and the empty columns of a wide sparse matrix are set aside.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from fastsgd._design.blocks import Block
from fastsgd._design.column_design import ColumnDesign
from fastsgd._design.column_matrix import ColumnMatrix
from fastsgd._design.design import DenseDesign, Design, RowSet, SparseDesign
from fastsgd._design.sources import MemorySource, Source, StreamSource
from fastsgd._design.table import Table
from fastsgd._design.target_summary import TargetSummary
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import as_matrix, column_label, entries_per_row

# Squares and products of values in this range neither overflow nor vanish.
LARGEST, SMALLEST = 1e100, 1e-100
_CENTRE_ROWS = 63  # The median of this many rows lies well inside a column's spread.
_SIZE_ROWS = 512  # Enough to tell the sizes of dense columns to a tenth.
# Centring copies a sparse matrix, so it waits for an offset that would cost over two digits.
_OFFSET_IN_SPREADS = 16
_SUMMING_ERROR = 1e-12  # A variance below this share of the mean square is rounding.
# A spread below this power of the machine epsilon, times a column's size, is the rounding of
# whatever made the column: 90 units in the last place of a float64, and 7 of a float32.
_ROUNDING_POWER = 7 / 8
_ENTRIES_PER_COLUMN = 64  # With more, looking for empty columns costs more than carrying them.


@dataclass(frozen=True)
class _Statistics:
    """Totals over blocks, from a few of their rows and from y."""

    n_rows: int
    n_entries: float
    targets: TargetSummary
    sparse: bool
    median: Array  # of each column, or zero if it is sparse
    relative_range: Array  # over the median; infinite if that is zero
    rounding: float
    occupied: Array
    names: Any

    @classmethod
    def of(cls, block: Block, n_outputs: int) -> Self:
        (n_rows, d), sparse = block.X.shape, sp.issparse(block.X)
        is_wide = sparse and d * _ENTRIES_PER_COLUMN > block.X.nnz
        occupied = np.full(d, not is_wide)
        if is_wide:
            occupied[block.X.indices] = True
        n_entries, targets = n_rows * entries_per_row(block.X), TargetSummary.of(block, n_outputs)
        columns = *_centres(block), float(np.finfo(block.X.dtype).eps) ** _ROUNDING_POWER, occupied
        return cls(n_rows, n_entries, targets, sparse, *columns, block.names)

    def __add__(self, other: Self) -> "_Statistics":
        weighted = [part for part in (self, other) if part.targets.weight] or [self]
        return _Statistics(
            self.n_rows + other.n_rows,
            self.n_entries + other.n_entries,
            self.targets + other.targets,
            self.sparse or other.sparse,
            weighted[0].median,
            np.maximum(weighted[0].relative_range, weighted[-1].relative_range),
            max(self.rounding, other.rounding),
            self.occupied | other.occupied,
            self.names,
        )


def _centres(block: Block) -> tuple[Array, Array]:
    """Return the median of each column over a few rows, and their range over that median."""
    median, relative_range = np.zeros(block.X.shape[1]), np.full(block.X.shape[1], np.inf)
    if block.is_weightless:
        return median, relative_range
    rows = np.flatnonzero(block.weights) if len(block.weights) else range(len(block.y))
    few = block.X[np.asarray(rows[:: -(-len(rows) // _CENTRE_ROWS)])]
    columns: Any = slice(None)
    if sp.issparse(few):
        columns, counts = np.unique(few.indices, return_counts=True)
        columns = columns[counts == few.shape[0]]
        few = few[:, columns].toarray()
    few.sort(axis=0)
    median[columns] = middle = few[len(few) // 2]
    with np.errstate(all="ignore"):
        relative_range[columns] = np.where(middle, (few[-1] - few[0]) / np.abs(middle), np.inf)
    return median, relative_range


class Dataset:
    """A source of tables in the solver's coordinates, and its statistics.

    A model in those coordinates has a row for each output, and ends in the intercept.
    """

    def __init__(self, blocks: Source, n_outputs: int, fit_intercept: bool) -> None:
        blocks = blocks.coalesced() if isinstance(blocks, StreamSource) else blocks
        statistics = blocks.total(_Statistics.of, n_outputs)
        self.targets, self.n_outputs = statistics.targets, n_outputs
        self._check_targets()
        self.n_rows, self.sparse = statistics.n_rows, statistics.sparse
        self.row_entries = max(statistics.n_entries / self.n_rows, 1.0)
        self.blocks, self.in_memory = blocks, blocks.in_memory
        self._names, self.n_features = statistics.names, len(statistics.median)

        # Renumbering the columns copies the indices, which pays once it halves every vector.
        n_occupied = np.count_nonzero(statistics.occupied)
        compact = 0 < n_occupied < self.n_features / 2
        self.columns = np.flatnonzero(statistics.occupied) if compact else None
        has_offset = statistics.relative_range < 2 / _OFFSET_IN_SPREADS
        self.origin = offsets = np.where(has_offset | (not self.sparse), statistics.median, 0.0)
        self.rounding = statistics.rounding
        self.n_full = int(np.count_nonzero(statistics.median))  # sparse columns that all rows have
        # Only a pass can tell for sure. A sample's range is well within ten standard deviations.
        self.may_have_constants = bool(np.any(statistics.relative_range < 10 * self.rounding))
        self._offsets, self._whole_centre = self.kept(offsets), offsets * fit_intercept
        self.centre = self.kept(self._whole_centre)
        self.width = len(self.centre) + 1
        self.source = blocks.transformed(_as_table, self.centre, self.columns)

    def _check_targets(self) -> None:
        if not self.targets.weight:
            raise ValueError("The weights of all rows are zero. Give some row a positive weight.")
        for largest in self.targets.largest:
            if largest and not SMALLEST < largest < LARGEST:
                raise ValueError(
                    f"The values in y reach {largest:.3g}. Rescale y so that "
                    f"its largest magnitude lies between {SMALLEST:g} and {LARGEST:g}."
                )

    @property
    def table(self) -> Table:
        """All rows, if they are in memory."""
        assert isinstance(self.source, MemorySource)
        return self.source.block

    @cached_property
    def column_sizes(self) -> Array:
        """The mean square of each column in memory."""
        return self._column_averages(n_linear=0)

    @property
    def column_variances(self) -> Array:
        return self.exact_moments[1]

    @cached_property
    def exact_moments(self) -> tuple[Array, Array]:
        """The weighted mean and variance of each column over all rows, at the cost of a pass."""
        tables = self.source
        if np.any(self._offsets != self.centre):
            tables = self.blocks.transformed(_as_table, self._offsets, self.columns)
        mean, variance = self.moments_from(tables.total(_column_moments))
        return mean + (self._offsets - self.centre), variance

    def moments_from(self, sums: Array) -> tuple[Array, Array]:
        """Return means and variances, given weighted sums of the columns and of their squares."""
        mean, square = sums[:, :-1] / self.targets.weight
        return mean, self.variances_from(mean, square, self._offsets)

    def variances_from(self, mean: Array, square: Array, origin: Array) -> Array:
        """Return variances from moments about an origin: zero if constant but for rounding."""
        variance, noise = square - mean**2, _SUMMING_ERROR * square + (self.rounding * origin) ** 2
        return np.where(variance < noise, 0.0, variance)

    def column_means(self) -> Array:
        is_binary = self.table.design.is_binary
        return self.column_sizes if is_binary else self._column_averages(n_linear=1)

    def _column_averages(self, n_linear: int) -> Array:
        """Dense columns are judged by a few rows."""
        table = self.table
        rows = np.flatnonzero(table.weights) if len(table.weights) else np.arange(self.n_rows)
        rows = rows if self.sparse else rows[:: len(rows) // _SIZE_ROWS + 1].copy()
        shares, sums = (
            table.shares(rows, 1 / self.targets.weight),
            table.design.column_sums(1, n_linear),
        )
        sums.add(rows, shares[None])
        return sums.total()[0] / shares.sum()

    def kept(self, values: Array) -> Array:
        """Return the values of the columns that the solver works on."""
        return values if self.columns is None else values[..., self.columns]

    def to_solver(self, model: Array) -> Array:
        coef, intercept = model[:, :-1], model[:, -1]
        return np.column_stack([self.kept(coef), intercept + coef @ self._whole_centre])

    def write_for_caller(self, model: Array, out: Array) -> None:
        """Write a model in the caller's units to ``out``, whose empty columns must be zero."""
        for own, row in zip(model, out, strict=True):
            row[slice(-1) if self.columns is None else self.columns] = own[:-1]
            row[-1] = own[-1] - own[:-1] @ self.centre

    def to_caller(self, parts: list[Array]) -> Array:
        """Join the models of all problems, in the caller's units."""
        result = np.zeros((self.n_outputs, self.n_features + 1))
        self.write_for_caller(np.concatenate(parts), result)
        return result

    def refuse_non_finite(self) -> None:
        self.blocks.total(Block.refuse_non_finite)

    def refuse_columns(self, faulty: Array, fault: str) -> None:
        if faulty.any():
            column = self.kept(np.arange(self.n_features))[np.argmax(faulty)]
            raise ValueError(
                f"The values in {column_label(column, self._names)} of X are {fault}. Rescale "
                f"the column so that its spread lies between {SMALLEST:g} and {LARGEST:g}."
            )

    def subset(self, rows: Array) -> "Dataset":
        """Return a copy of some rows in memory, in the same coordinates."""
        assert isinstance(self.blocks, MemorySource)
        subset, block = object.__new__(Dataset), self.blocks.block.subset(rows)
        vars(subset).update(vars(self), n_rows=len(rows), blocks=MemorySource(block))
        subset.targets = TargetSummary.of(block, self.n_outputs)
        subset.source = subset.blocks.transformed(_as_table, self.centre, self.columns)
        return subset

    def reweighted(self, weights: Array) -> "Dataset":
        """Return the same rows in memory and the same coordinates, under other weights."""
        assert isinstance(self.blocks, MemorySource)
        other, block = object.__new__(Dataset), replace(self.blocks.block, weights=weights)
        # What the class itself names are cached properties, which depend on the weights.
        vars(other).update({k: v for k, v in vars(self).items() if k not in vars(Dataset)})
        other.blocks, other.targets = MemorySource(block), TargetSummary.of(block, self.n_outputs)
        other.source = MemorySource(replace(self.table, weights=weights))
        return other


def _column_moments(table: Table) -> Array:
    def read(slices: Iterator[RowSet]) -> Array:
        sums = table.design.column_sums(2, 1)
        for rows in slices:
            sums.add(rows, np.tile(table.shares(rows, 1.0), (2, 1)))
        return sums.total()

    return table.total(read)


def _as_table(block: Block, centre: Array, columns: Array | None) -> Table:
    return Table(
        _design(block.X, centre, columns), block.y, block.weights, block.index, block.n_threads
    )


def _design(X: Any, centre: Array, columns: Array | None) -> Design:
    if isinstance(X, ColumnMatrix):
        return ColumnDesign(X, centre)
    if not sp.issparse(X):
        return DenseDesign(X, centre)
    if columns is not None:
        position = np.zeros(X.shape[1], X.indices.dtype)
        position[columns] = np.arange(len(columns))
        X = sp.csr_array((X.data, position[X.indices], X.indptr), (X.shape[0], len(columns)))
    if centre.any():
        X = as_matrix(X - sp.csr_array(np.ones((X.shape[0], 1))) @ sp.csr_array(centre[None]))
    return SparseDesign(X)
