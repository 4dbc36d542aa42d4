"""Blocks of the Hessian of the loss, from all rows or from an importance sample of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from fastsgd._batch.newton.preconditioners.base import inverse_or_zero
from fastsgd._design.design import listed
from fastsgd._design.table import Table
from fastsgd._jit.compilation import Array
from fastsgd._jit.threads import map_in_threads, useful_threads
from fastsgd._objective.objective import CurvatureMoments
from fastsgd._objective.requests import Snapshot

_CANDIDATES = 2  # Rows whose length is measured, for each that is kept.
_SLICE_MARGINS = 1 << 19
_SLICE_PRODUCTS = 1 << 30  # A slice takes a few hundredths of a second, so that Ctrl-C is seen.


@dataclass(frozen=True)
class Sampling:
    """Keep each row in proportion to its weight in H, and scale it up to make H unbiased.

    A uniform sample misses rare categories and far-out rows, which can hold all the curvature
    in some direction. So half of a row's chance comes from its squared length in standardised
    columns, and the other half from its curvature alone (Drineas and Mahoney, 2016).
    """

    size: float  # of the sample; infinite for all rows
    n_rows: int
    measures_all: bool  # whether every row's length is measured, or only those of candidates
    seeds: tuple[int, ...]

    def offered(
        self, table: Table, snapshot: Snapshot, generator: np.random.Generator
    ) -> Iterator[tuple[Array, Array, float]]:
        """Yield rows, their curvatures, and the share of the whole that they stand for."""
        n_rows, share = table.design.n_rows, _CANDIDATES * self.size / self.n_rows
        if share < 1 and snapshot.margins is None and not self.measures_all:
            rows = np.sort(generator.choice(n_rows, generator.binomial(n_rows, share), False))
            yield rows, snapshot.curvatures_of(table, rows) / share, n_rows / self.n_rows
            return
        step = _SLICE_MARGINS // len(snapshot.model) + 1
        for start in range(0, n_rows, step):
            span = slice(start, min(start + step, n_rows))
            yield (
                listed(span),
                snapshot.curvatures_of(table, span),
                (span.stop - start) / self.n_rows,
            )

    def thinned(
        self,
        table: Table,
        rows: Array,
        weights: Array,
        share: float,
        second: Array,
        generator: np.random.Generator,
    ) -> tuple[Array, Array]:
        """Return places in ``rows``, and what their weights must be multiplied by."""
        places = np.flatnonzero(weights)
        boosts = np.ones(len(places))
        if self.size == np.inf:
            return places, boosts
        size = self.size * max(share, weights.sum() / (second[-1] or 1.0))
        if not self.measures_all and len(places) > 2 * _CANDIDATES * size:
            kept, boosts = drawn(weights[places], _CANDIDATES * size, generator)
            places = places[kept]
        if len(places) <= size:
            return places, boosts
        metric = inverse_or_zero(second) / np.count_nonzero(second)
        lengths = table.lengths(rows[places], metric) + 1 / second[-1]
        kept, further = drawn(weights[places] * boosts * lengths, size, generator)
        return places[kept], boosts[kept] * further


def drawn(scores: Array, size: float, generator: np.random.Generator) -> tuple[Array, Array]:
    """Keep about ``size`` places, by chances in proportion to the scores but at most one."""
    chances = scores * (size / scores.sum())
    for _ in range(3):  # What the certain places cannot use goes to the others.
        n_certain = np.count_nonzero(chances >= 1)
        others = np.minimum(chances, 1.0, out=chances).sum() - n_certain
        if not (n_certain and others > 0):
            break
        chances *= max((size - n_certain) / others, 1.0)
    kept = np.flatnonzero(generator.random(len(scores)) < chances)
    return kept, np.maximum(1 / chances[kept], 1.0)


def output_blocks(
    snapshot: Snapshot,
    moments: CurvatureMoments,
    sampling: Sampling,
    heads: Array,
    against_all: bool,
    table: Table,
) -> Array:
    """Return, for each output, its block of H: its ``heads`` against themselves or all columns."""
    design, generator = table.design, table.generator(*sampling.seeds)
    blocks = np.zeros((*heads.shape, design.width if against_all else heads.shape[1]))
    # One output's part of a slice is too little work to share, so threads take whole outputs.
    work = len(heads) * design.n_rows * design.row_entries
    n_threads = useful_threads(work, table.n_threads) if len(heads) >= table.n_threads else 1
    reader = table.on_one_thread() if n_threads > 1 else table

    def add(samples: list[tuple[int, Array, Array]]) -> None:
        for k, rows, weights in samples:
            _add_gram(reader, rows, weights, heads[k], against_all, blocks[k])

    for rows, curvatures, share in sampling.offered(table, snapshot, generator):
        samples = []
        for k, weights in enumerate(snapshot.datafit.diagonal(curvatures)):
            places, boosts = sampling.thinned(
                table, rows, weights, share, moments.second[k], generator
            )
            samples.append((k, rows[places], weights[places] * boosts))
        map_in_threads(add, [samples[first::n_threads] for first in range(n_threads)])
    return blocks


def _add_gram(
    table: Table, rows: Array, weights: Array, head: Array, against_all: bool, block: Array
) -> None:
    design = table.design
    products = design.row_entries * min(design.row_entries, len(head))

    def read(slices: Iterator[Array]) -> Array:
        grams = (design.gram(rows[part], weights[part], head, against_all) for part in slices)
        return reduce(lambda total, gram: np.add(total, gram, out=total), grams)

    if len(rows):
        block += table.total(
            read, np.arange(len(rows)), int(_SLICE_PRODUCTS * 4 / products) + 1, 1 + len(head) / 32
        )


def hessian_in_basis(
    snapshot: Snapshot, basis: Array, table: Table, negligible: float = 0.0
) -> Array:
    """Return B H B' on all rows, for moves B. It keeps twice the digits of a Gram matrix.

    Rows whose margins change by no more than ``negligible`` are left out. One random mix of the
    moves finds the others (Freivalds, 1977). If the moves only trade the levels of a category for
    the intercept, there are none.
    """
    count, n_outputs, width = basis.shape
    multiply, hessian = table.design.multiplier(basis.reshape(-1, width)), np.zeros((count, count))
    mix = table.design.multiplier(np.tensordot(table.generator().normal(size=count), basis, 1))
    step, n_rows = _SLICE_MARGINS // (count * n_outputs) + 1, table.design.n_rows
    for start in range(0, n_rows, step):
        moved = np.abs(mix(slice(start, min(start + step, n_rows)))).max(axis=0) > negligible
        if len(rows := start + np.flatnonzero(moved)):
            changes = multiply(rows).reshape(count, n_outputs, -1)
            slopes = snapshot.datafit.times(snapshot.curvatures_of(table, rows), changes)
            hessian += slopes.reshape(count, -1) @ changes.reshape(count, -1).T
    return hessian
