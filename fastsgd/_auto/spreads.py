"""How far columns, targets and residuals spread, with or without their far-out values."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fastsgd._auto.spread_kernel import add_spreads
from fastsgd._design.blocks import Block
from fastsgd._design.column_matrix import ColumnMatrix
from fastsgd._design.dataset import LARGEST, SMALLEST, Dataset
from fastsgd._design.table import Table
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import as_rows, entries_per_row
from fastsgd._jit.threads import rows_per_call

_TRIMMED_NORMAL = 0.2911  # The variance of a standard normal variable between -1 and 1.
_BULK = 2.5  # So many standard deviations hold 99% of a normal variable.
_SUMMING_ERROR = 1e-10  # A smaller share of zeros is the rounding of a sum of weights.


class Spread(NamedTuple):
    mean: Array
    variance: Array
    share: Array  # of the rows that are not zero


Measure: TypeAlias = Callable[[Array, Array], Spread]  # of the values between two limits


def of_columns(dataset: Dataset, low: Any = -np.inf, high: Any = np.inf) -> Spread:
    """Measure the columns that the solver works on, in the caller's coordinates."""
    limits = np.zeros((3, dataset.n_features))
    kept = slice(None) if dataset.columns is None else dataset.columns
    limits[0], limits[1, kept], limits[2, kept] = dataset.origin, low, high
    sums = dataset.kept(dataset.blocks.total(_column_sums, limits, dataset.targets.weight))
    if not np.isfinite(sums).all():
        dataset.refuse_non_finite()
    spread = _from_sums(sums, dataset.kept(limits), dataset)
    if np.ndim(low) == 0:
        sizes = np.abs(spread.mean) + np.sqrt(spread.variance)
        dataset.refuse_columns(~(sizes < LARGEST), "too large")
        dataset.refuse_columns((sizes < SMALLEST) & (spread.share > 0), "too small")
    return spread


def of_residuals(dataset: Dataset, model: Array) -> Spread:
    """Measure the bulk of each output's residuals. ``model`` is in the solver's coordinates."""

    def measure(low: Any, high: Any) -> Spread:
        limits = np.zeros((3, len(model)))
        limits[1], limits[2] = low, high
        sums = dataset.source.total(_residual_sums, model, limits, dataset.targets.weight)
        return _from_sums(sums, limits, dataset)

    return trimmed(measure, measure(-np.inf, np.inf), least_fall=1.25)


def trimmed(measure: Measure, spread: Spread, least_fall: Any) -> Spread:
    """Drop the values beyond a standard deviation, while it then falls by the given factor.

    A normal variable stays as it is. Far-out values go, however large, if they are under half.
    """
    whole = spread
    while True:
        inner = measure(*_window(spread, 1.0))
        variance = inner.variance / _TRIMMED_NORMAL
        falls = (variance > 0) & (variance * least_fall**2 < spread.variance)
        if not falls.any():
            break
        spread = Spread(*np.where(falls, inner._replace(variance=variance), spread))
    if spread is whole:
        return whole
    bulk = measure(*_window(spread, _BULK))
    is_refined = (spread.variance < whole.variance) & (bulk.variance > 0)
    return Spread(*np.where(is_refined, bulk, spread))


def _window(spread: Spread, deviations: float) -> tuple[Array, Array]:
    radius = deviations * np.sqrt(spread.variance)
    return spread.mean - radius, spread.mean + radius


def _from_sums(sums: Array, limits: Array, dataset: Dataset) -> Spread:
    (origin, low, high), share = limits, sums[3]
    zeros = np.where((low <= 0) & (high >= 0) & (share < 1 - _SUMMING_ERROR), 1 - share, 0.0)
    inside = np.maximum(sums[0] + zeros, np.finfo(float).tiny)
    mean, square = (sums[1] - zeros * origin) / inside, (sums[2] + zeros * origin**2) / inside
    return Spread(origin + mean, dataset.variances_from(mean, square, origin), share)


def _column_sums(block: Block, limits: Array, total_weight: float) -> Array:
    X, sums = block.X, np.zeros((4, block.X.shape[1]))
    n_rows, step = X.shape[0], rows_per_call(X.shape[1], entries_per_row(X))
    for first in range(0, n_rows, step):
        rows = np.arange(first, min(first + step, n_rows))
        shares = (block.weights[rows] if len(block.weights) else np.ones(len(rows))) / total_weight
        where = (X[rows], 0) if isinstance(X, ColumnMatrix) else (as_rows(X), first)
        add_spreads(*where, shares, limits, sums)
    return sums


def _residual_sums(table: Table, model: Array, limits: Array, total_weight: float) -> Array:
    margins = table.design.multiplier(model)

    def read(slices: Iterator[slice]) -> Array:
        sums = np.zeros((4, len(model)))
        for rows in slices:
            residuals = np.subtract(
                table.y[rows].reshape(-1, len(model)), margins(rows).T, order="C"
            )
            add_spreads(residuals, 0, table.shares(rows, 1 / total_weight), limits, sums)
        return sums

    return table.total(read)
