"""A loss as a quadratic function of the coefficients, from one pass over the rows."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastsgd._auto.columns import Columns
from fastsgd._design.dataset import Dataset
from fastsgd._design.table import Table
from fastsgd._jit.compilation import Array
from fastsgd._objective.datafit import Envelope, Terms
from fastsgd._objective.passes import Each

_EXACT_COLUMNS = 256  # Inverting a matrix of this size takes a few milliseconds.
ROUNDING = 1e-14  # Sums over the rows may be wrong by this share of their size.
_KEPT_INVERSES = 32  # They take up to 16 MB.
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly over the unit interval.


class Rows(NamedTuple):
    """Weighted terms of some rows. The last two have a row for each output."""

    curvatures: Array
    targets: Array  # the margin at the foot of the parabola, times its curvature
    squared_slopes: Array


class LeastSquares(NamedTuple):
    """Regressions on ``margin + clip(y - margin, -reach, reach)``, less a centre, over a unit.

    Each field has a value for each output, and ``models`` a row. They give the margins.
    """

    outputs: Sequence[int] | Array
    centre: Array
    unit: Array | float = 1.0
    models: Array | None = None
    reach: Array | float = np.inf
    fitted: Array | None = None  # If given, their residuals take the place of the targets.

    @property
    def n_outputs(self) -> int:
        return len(self.outputs)

    def rows(self, table: Table, rows: slice, shares: Array) -> Rows:
        y = np.array([table.targets(output, rows) for output in self.outputs]).T
        if self.models is not None:
            margins = table.design.multiplier(self.models)(rows).T
            y = np.clip(y, margins - self.reach, margins + self.reach)
        y = ((y - self.centre) / self.unit).T
        if self.fitted is not None:
            y = y - table.design.multiplier(self.fitted)(rows)
        return Rows(shares, shares * y, shares * y * y)


class Likelihood(NamedTuple):
    """One output's smooth loss near a model, as iteratively reweighted least squares sees it."""

    datafit: Envelope
    model: Array
    n_outputs: int = 1

    def rows(self, table: Table, rows: slice, shares: Array) -> Rows:
        margins, (_, slopes, curvatures) = self._terms(table, rows)
        squared_slopes = np.where(shares > 0, slopes * (slopes / shares), 0.0)
        return Rows(curvatures[0], curvatures * margins - slopes, squared_slopes)

    def loss(self, table: Table) -> float:
        return table.total(lambda slices: sum(self._terms(table, s)[1].totals[0] for s in slices))

    def _terms(self, table: Table, rows: slice) -> tuple[Array, Terms]:
        margins = table.design.multiplier(self.model)(rows)
        return margins, self.datafit.terms(table, rows, margins)


class Quadratic:
    """``curvature * (w @ H @ w / 2 - cross @ w)`` for ``w = coef * deviations``.

    H is the correlation matrix, with rows weighted by their curvature. For a few columns it is
    known exactly. For many it is near ``root.T @ root + diag(rest)``: the Nystrom approximation
    from a core of the columns with the fewest zeros.
    """

    def __init__(
        self, dataset: Dataset, loss: LeastSquares | Likelihood, columns: Columns, centred: bool
    ) -> None:
        self.columns, self.n_rows = columns, dataset.targets.effective_rows
        self.n_free, self.is_exact = self.n_rows - centred, len(columns.places) <= _EXACT_COLUMNS
        self._dataset, self._given = dataset, (loss, 1 / dataset.targets.weight)
        places, core = columns.places, slice(None) if self.is_exact else _core(columns.counts)
        gram, sums = dataset.source.total(_sums, *self._given, places[core], not self.is_exact)
        self.curvature = float(sums[loss.n_outputs, -1])
        targets, linear, squared = self._parts(sums)
        self._means, self._target_means = linear[0, places] * centred, targets[:, -1] * centred
        floor = ROUNDING**0.5 * squared[0, places] + ROUNDING * columns.squared_unit * columns.sizes
        self.deviations = np.sqrt(np.maximum(self._spreads(linear, squared)[0], floor))
        self.cross, self.squared_slopes = self._standardised(targets), linear[1:, -1]
        self.unevenness = self._unevenness(sums)

        gram = (gram if self.is_exact else gram[:, places]) / self.curvature
        gram -= np.outer(self._means[core], self._means)
        gram /= np.outer(self.deviations[core], self.deviations)
        self._inverse = lru_cache(_KEPT_INVERSES)(
            lambda ridge: np.linalg.inv(gram + np.diag(np.frombuffer(ridge)))
        )
        if not self.is_exact:
            values, vectors = np.linalg.eigh(gram[:, core])
            is_real = values > ROUNDING * values[-1]
            self.core = core
            self.root = (vectors[:, is_real] / values[is_real] ** 0.5).T @ gram
            self.rest = np.maximum(1 - np.square(self.root).sum(axis=0), 0.0)
            self.rest[core] = 0.0

    def inverse(self, ridge: Array) -> Array:
        """Return that of ``H + diag(ridge)``. Outputs often ask for the same."""
        return self._inverse(ridge.tobytes())

    def variance(self, output: int) -> float:
        """Return that of a least-squares target. Any will do for a constant one."""
        square = self.squared_slopes[output]
        variance = float(square - self._target_means[output] ** 2)
        return variance if variance > ROUNDING * square else 1.0

    def models(self, coefs: Sequence[Array], with_intercepts: bool = True) -> Array:
        """Return them in the solver's coordinates: with the best intercepts, or just centred."""
        models = np.zeros((len(coefs), self._dataset.width))
        models[:, self.columns.places] = coefs
        offsets = models[:, self.columns.places] @ self._means
        models[:, -1] = self._target_means - offsets if with_intercepts else -offsets
        return models

    def times(self, w: Array) -> Array:
        """Return H @ w exactly, at the cost of a pass."""
        model = self.models([w / self.deviations], with_intercepts=False)
        sums = self._dataset.source.total(_product, *self._given, model)
        return self._standardised(sums / self.curvature)[0]

    def unevenness_at(self, models: Array) -> Array:
        """Return that of the residuals of least squares, at the cost of a pass."""
        (loss, scale), no_core = self._given, np.empty(0, int)
        assert isinstance(loss, LeastSquares)
        given = loss._replace(fitted=models), scale, no_core, False
        return self._unevenness(self._dataset.source.total(_sums, *given)[1])

    def _unevenness(self, sums: Array) -> Array:
        """Return how many times larger the errors' variance is where each column is large."""
        _, linear, squared = self._parts(sums)
        return np.fmax(self._spreads(linear, squared)[1:] / linear[1:, -1:] / self.deviations**2, 0)

    def _parts(self, sums: Array) -> list[Array]:
        count = self._given[0].n_outputs
        return np.split(sums / self.curvature, [count, -1 - count])

    def _spreads(self, linear: Array, squared: Array) -> Array:
        """Return the columns' squares about their means: by curvature, then by squared slopes."""
        places, means = self.columns.places, self._means
        return squared[:, places] - means * (2 * linear[:, places] - means * linear[:, -1:])

    def _standardised(self, sums: Array) -> Array:
        return (sums[:, self.columns.places] - sums[:, -1:] * self._means) / self.deviations


def _core(counts: Array) -> Array:
    """Return as many columns as cost what the exact method does. Ties are spread evenly."""
    size = int((_EXACT_COLUMNS**3 / len(counts)) ** 0.5) + 1
    tie_breaks = np.arange(len(counts)) * _GOLDEN % 1
    return np.sort(np.lexsort((tie_breaks, -counts))[:size])


def _sums(
    table: Table, loss: LeastSquares | Likelihood, scale: float, core: Array, against_all: bool
) -> Each:
    """Return the core's products, and column sums: of all the terms, and squared of two."""
    design, count = table.design, loss.n_outputs

    def read(slices: Iterator[slice]) -> Each:
        gram = np.zeros((len(core), design.width if against_all else len(core)))
        sums = design.column_sums(3 * count + 2, 2 * count + 1)
        for rows in slices:
            curvatures, targets, slopes = loss.rows(table, rows, table.shares(rows, scale))
            factors = np.vstack([targets, curvatures, slopes, curvatures, slopes])
            sums.add(rows, np.ascontiguousarray(factors))
            if len(core):
                gram += design.gram(np.arange(rows.start, rows.stop), curvatures, core, against_all)
        return Each([gram, sums.total()])

    return table.total(read)


def _product(table: Table, loss: LeastSquares | Likelihood, scale: float, model: Array) -> Array:
    def read(slices: Iterator[slice]) -> Array:
        sums, changes = table.design.column_sums(1, 1), table.design.multiplier(model)
        for rows in slices:
            weights = table.shares(rows, scale)
            if isinstance(loss, Likelihood):
                weights = loss.rows(table, rows, weights).curvatures
            sums.add(rows, changes(rows) * weights)
        return sums.total()

    return table.total(read)
