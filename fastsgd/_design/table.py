"""Rows as the automatic solvers read them, a slice at a time and on several threads."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from fastsgd._design.design import Design, RowSet
from fastsgd._design.label_matrix import LabelMatrix
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import work_per_row
from fastsgd._jit.threads import map_in_threads, rows_per_call, useful_threads, waves


def targets_of(y: Any, output: int, rows: RowSet = slice(None)) -> Array:
    """Return one output's targets, from a vector, a column for each, class numbers or labels."""
    if isinstance(y, LabelMatrix):
        having = y.rows_with(output)
        if not isinstance(rows, slice):
            return np.where(
                np.searchsorted(having, rows) < np.searchsorted(having, rows + 1), 1.0, -1.0
            )
        start, stop, _ = rows.indices(len(y))
        signs = np.full(stop - start, -1.0)
        signs[having[slice(*np.searchsorted(having, [start, stop]))] - start] = 1.0
        return signs
    if y.dtype.kind == "i":
        return np.where(y[rows] == output, 1.0, -1.0)
    return y[rows] if y.ndim == 1 else np.ascontiguousarray(y[rows, output])


@dataclass(frozen=True)
class Table:
    """A block in the solver's coordinates, with the targets of all outputs."""

    design: Design
    y: Array
    weights: Array  # empty if all are one
    index: int  # its place in the source, which seeds its random choices
    n_threads: int

    def targets(self, output: int, rows: RowSet) -> Array:
        return targets_of(self.y, output, rows)

    def weights_of(self, rows: RowSet) -> Array:
        """Return the weights of some rows, or an empty array if all are one."""
        return self.weights[rows] if len(self.weights) else self.weights

    def shares(self, rows: RowSet, weight_scale: float) -> Array:
        """Return the scaled weights of some rows, one for each."""
        if len(self.weights):
            return self.weights[rows] * weight_scale
        return np.full(
            rows.stop - rows.start if isinstance(rows, slice) else len(rows), weight_scale
        )

    def lengths(self, rows: Array, metric: Array) -> Array:
        """Return ``X[rows] ** 2 @ metric``."""
        parts = self.total(lambda slices: [self.design.lengths(s, metric) for s in slices], rows)
        return np.concatenate(parts)

    def weighted_sum(self, rows: Array, factors: Array) -> Array:
        """Return ``factors @ X[rows]``, with the same bits on any number of threads."""
        sums, step = self.design.column_sums(1, 1), rows_per_call(0, self.design.row_entries)
        for start in range(0, len(rows), step):
            sums.add(rows[start : start + step], factors[None, start : start + step])
        return sums.total()[0]

    def on_one_thread(self) -> "Table":
        return replace(self, n_threads=1)

    def generator(self, *seeds: int) -> np.random.Generator:
        return np.random.default_rng([*seeds, self.index])

    def total(
        self,
        function: Callable[[Iterator[Any]], Any],
        rows: Array | None = None,
        most_rows: int | None = None,
        n_reads: float = 1,
    ) -> Any:
        """Return the sum over threads of ``function`` on that thread's slices of the rows.

        A slice takes a few milliseconds, so that Ctrl-C is seen soon. ``n_reads``
        is the work for a row, in reads of it.
        """
        design = self.design
        count = design.n_rows if rows is None else len(rows)
        step = most_rows or rows_per_call(design.n_features, design.row_entries)
        step = min(step, design.longest_slice)

        def run(share: tuple[int, int]) -> Any:
            first, last = share
            spans = (slice(start, min(start + step, last)) for start in range(first, last, step))
            with np.errstate(all="ignore"):
                return function(spans if rows is None else (rows[span] for span in spans))

        if self.n_threads == 1 or not count:
            return run((0, count))
        n_threads = useful_threads(count * n_reads * work_per_row(design.X), self.n_threads)
        return reduce(operator.add, map_in_threads(run, next(waves(count, count, n_threads))))
