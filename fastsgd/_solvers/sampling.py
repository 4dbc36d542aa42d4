"""Samples of rows from which preconditioners estimate the curvature."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastsgd._compilation import Array
from fastsgd._data.blocks import Block
from fastsgd._solvers.objective import Anchor, Curvature, in_slices
from fastsgd.kernels._gram import add_outer_products
from fastsgd.kernels._lanes import padded
from fastsgd.kernels._matrices import Matrix, as_rows, entries_per_row
from fastsgd.kernels._threads import map_in_threads, waves

_GATHER_ENTRIES = 1 << 18  # Rows are copied out this many entries at a time.
_SPARSE_PRODUCT_DENSITY = 0.2  # Above it, BLAS on a few dense rows beats a sparse product.
_MOST_PRODUCTS = 1 << 26  # in one call, which should outweigh its d^2 sums yet heed Ctrl-C


@dataclass(frozen=True)
class Sampling:
    """Look at a random share of the rows, and keep each in proportion to its weight in H.

    A uniform sample misses rare categories and far-out rows, which can hold all
    the curvature in some direction. So half of a row's chance comes from its
    squared length in standardised columns, the other half from its curvature alone.
    """

    anchor: Anchor
    curvature: Curvature
    columns: Array | slice
    share: float
    size: float  # the number of rows to keep; infinite for all
    seeds: tuple[int, ...]

    def draw(self, block: Block) -> Iterator[tuple[Array, Array]]:
        """Yield rows and weights c such that sum(c * x x') estimates the Hessian without bias."""
        n_rows, rows = len(block.y), None
        if self.size == np.inf:
            yield from in_slices(
                block, None, lambda rows: (rows, self.anchor.describe(block, rows)[1])
            )
            return
        generator = block.generator(*self.seeds)
        if self.share < 1:
            rows = np.sort(generator.choice(n_rows, generator.binomial(n_rows, self.share), False))
        second, metric = self.curvature.second[self.columns], np.zeros(block.X.shape[1])
        metric[self.columns] = np.where(second > 1e-300, 1 / second, 0) / np.count_nonzero(second)
        metric = padded(metric)
        for chosen, (_, weights, lengths) in in_slices(
            block, rows, lambda rows: (rows, self.anchor.describe(block, rows, metric))
        ):
            weights = weights / self.share
            chances = np.minimum(self.size * weights * (1 / self.curvature.total + lengths) / 2, 1)
            kept = generator.random(len(chosen)) < chances
            yield chosen[kept], weights[kept] / chances[kept]


def sample_gram(block: Block, sampling: Sampling, basis: Array | None = None) -> Array:
    """Return the centred Hessian of the chosen columns, or of their combinations in ``basis``."""
    mean = sampling.curvature.mean[sampling.columns]
    row_entries = max(entries_per_row(block.X), 1)
    step = max(1024, int(_GATHER_ENTRIES / row_entries))
    size = len(mean) if basis is None else basis.shape[1]
    gram = np.zeros((size, size))
    entry_by_entry = basis is None and row_entries < _SPARSE_PRODUCT_DENSITY * size
    if entry_by_entry:
        step = max(step, min(size**2, _MOST_PRODUCTS // int(row_entries) ** 2))

    def gram_of(rows: Array, weights: Array, span: tuple[int, int]) -> Array:
        with np.errstate(all="ignore"):
            rows, weights = rows[slice(*span)], weights[slice(*span)]
            if entry_by_entry:
                return _sparse_gram(block.X, rows, weights, sampling.columns, mean)
            return _centred_gram(gather(block, rows, sampling.columns), weights, mean, basis)

    for rows, weights in sampling.draw(block):
        n_threads = min(block.n_threads, -(-len(rows) // step))
        for spans in waves(len(rows), step, n_threads) if len(rows) else ():
            for part in map_in_threads(partial(gram_of, rows, weights), spans):
                gram += part
    return gram


def sample_rows(block: Block, sampling: Sampling) -> list[tuple[Matrix, Array]]:
    """Return copies of the drawn rows, with their weights."""
    drawn = sampling.draw(block)
    return [(gather(block, rows, sampling.columns), weights) for rows, weights in drawn]


def gather(block: Block, rows: Array, columns: Any) -> Matrix:
    """Return a float64 copy of some rows and columns, in the solver's coordinates."""
    if sp.issparse(block.X):
        X = block.X[rows] if isinstance(columns, slice) else block.X[rows][:, columns]
        return X.astype(np.float64, copy=False)
    X = block.X.take(rows, axis=0) if isinstance(columns, slice) else block.X[np.ix_(rows, columns)]
    X = X.astype(np.float64, copy=False)
    X -= block.centre[: block.X.shape[1]][columns]
    return X


def _sparse_gram(X: Matrix, rows: Array, weights: Array, columns: Any, mean: Array) -> Array:
    places = np.full(X.shape[1], -1, np.int32)
    places[columns] = np.arange(len(mean))
    half, sums = np.zeros((len(mean), len(mean))), np.zeros(len(mean))
    kept = np.empty(len(mean) + 1, np.uint64)
    add_outer_products(as_rows(X), rows, weights, places, kept, half, sums)
    half[np.diag_indices_from(half)] /= 2
    half -= np.outer(sums - weights.sum() * mean / 2, mean)
    return half + half.T


def _centred_gram(X: Matrix, weights: Array, mean: Array, basis: Array | None) -> Array:
    if basis is not None:
        X, mean = X @ basis, mean @ basis
    elif sp.issparse(X):
        X = X.toarray()
    X -= mean
    X *= np.sqrt(weights)[:, None]
    return X.T @ X
