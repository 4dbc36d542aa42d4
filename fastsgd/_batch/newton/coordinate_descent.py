"""Coordinate descent on the quadratic model of a sparse table (Yuan, Ho and Lin, 2012)."""

import math

import numpy as np

from fastsgd._batch import tuning
from fastsgd._batch.newton.active_factors import RootMetric
from fastsgd._batch.newton.active_set import MetricProx
from fastsgd._batch.newton.proximal_kernels import coordinate_sweep
from fastsgd._design.design import SparseDesign
from fastsgd._jit.compilation import Array
from fastsgd._objective.datafit import Multinomial
from fastsgd._objective.objective import Iterate, Objective
from fastsgd._objective.passes import Task
from fastsgd._objective.penalty import Penalty, soft_threshold
from fastsgd._objective.requests import Snapshot
from fastsgd._objective.tolerance import SUM_ERROR

_FORCING = 0.1  # Sweeps end with about this share of a step's gain left.
# The curvature of a log or logit link says little about margins further away than this, so no
# one weight may move them further (Genkin, Lewis and Madigan, 2007), unless it only doubles.
_TRUSTED_MARGIN = 3.0
_REVISITS = 1.0  # So many sweeps' worth of entries go to the columns that gain most.
_DENSE_SHARE = 0.75  # Even the commonest words are in a smaller share of the rows.
_COLUMN_ENTRIES, _SWEEP_ENTRIES = 10, 10_000  # What the start of each costs, in entries.


def suits_descent(point: Iterate, penalty: Penalty) -> bool:
    """Whether the columns without a penalty, which no duality gap covers, are few enough."""
    is_free = (penalty.l1 + penalty.l2 == 0) & point.moments.second.any(axis=0)
    return bool(np.count_nonzero(is_free[:-1]) <= tuning.MOST_DOMINANT_COLUMNS)


class CoordinateDescent:
    """The quadratic model at a point, over the weights where ``working`` is true.

    The intercept is eliminated: slopes and curvatures are those of columns centred by the
    curvature's weights. ``_slope_changes`` holds how far each row's slope has moved.
    """

    def __init__(
        self, objective: Objective, point: Iterate, snapshot: Snapshot, working: Array
    ) -> None:
        table, self._penalty = objective.dataset.table, objective.penalty
        assert isinstance(table.design, SparseDesign)
        self._objective, self._point, self._snapshot = objective, point, snapshot
        self._design, self._rows = table.design, slice(0, objective.dataset.n_rows)
        curvatures = snapshot.curvatures_of(table, self._rows)
        self._diagonal = point.datafit.diagonal(curvatures)
        self._slope_changes = np.zeros_like(curvatures)
        self._coupling = _Coupling(curvatures) if isinstance(point.datafit, Multinomial) else None
        self._sizes = np.diff(self._design.by_column[2]) + float(_COLUMN_ENTRIES)
        self._means = point.moments.means(self._penalty.free[-1])
        self._variances = point.moments.variances(self._penalty.free[-1])
        self._slopes = point.gradient - point.gradient[:, -1:] * self._means
        self._blocks = [self._block(k) for k in range(len(working))]
        self._columns = [np.flatnonzero(row[:-1]) for row in working]
        self.model = point.model.copy()

    @property
    def is_gap_proved(self) -> bool:
        """The step of the raw columns trusts the curvature, which a far-out row may take away."""
        return self._point.datafit.loss.constant_hessian or not any(self._blocks)

    def duality_gap(self) -> Task[float]:
        """Return a bound on the point's excess, which no collinearity hides.

        The rows' slopes give the dual point, once the intercept and the raw columns have taken
        their exact step. Rounding would otherwise keep large columns out of their bounds.
        """
        point, penalty = self._point, self._penalty
        model, slopes, slope = point.model.copy(), self._slopes, point.gradient[:, -1:]
        gain, is_exact = np.sum(slope**2 / point.moments.total), np.zeros(model.shape, bool)
        for k, block in enumerate(self._blocks):
            if block:
                gain += block.step(model[k], np.zeros(self._design.n_rows))
                is_exact[k, block.columns] = True
        if is_exact.any():
            move = model - point.model
            move[:, -1] = -np.sum(move * self._means, axis=1)
            slopes = slopes + (yield from self._objective.hessian_product(self._snapshot, move))
        sizes = np.sqrt(point.squared_slope * point.moments.second / point.moments.total)
        noise = np.where(is_exact, np.inf, SUM_ERROR * sizes)
        return float(gain) + _gap(point, penalty, model, slopes, noise)

    def solve(self, most_sweeps: float, generator: np.random.Generator) -> int:
        """Move ``model`` towards the minimum. Return the number of sweeps."""
        total, terms = 0.0, list(map(self._column_terms, range(len(self.model))))
        for n_sweeps in range(1, math.ceil(most_sweeps) + 1):
            gain = sum(self._advance(k, own, generator) for k, own in enumerate(terms))
            total += gain
            if n_sweeps * gain <= _FORCING * total:
                break
        return n_sweeps

    def _advance(self, output: int, terms: Array, generator: np.random.Generator) -> float:
        """Improve one output's weights and then its intercept. Return the gain."""
        point, model, changes = self._point, self.model[output], self._slope_changes[output]
        shift = 0.0
        if self._coupling:
            changes[:] = self._coupling.slope_changes(output)
            shift = model[-1] - point.model[output, -1]
        gain = self._sweep(output, terms, generator)
        if block := self._blocks[output]:
            gain += block.step(model, changes)
        if self._penalty.free[-1]:
            shift -= (point.gradient[output, -1] + changes.sum()) / point.moments.total[output, 0]
        model[-1] = point.model[output, -1] + shift
        if self._coupling:
            move = (model - point.model[output])[None]
            self._coupling.note(output, self._design.multiplier(move)(self._rows)[0])
        return gain

    def _sweep(self, output: int, terms: Array, generator: np.random.Generator) -> float:
        """Visit each working column, then again those that gain more than the mean per entry.

        A few short columns that nearly coincide hold most of what is left to gain.
        """
        columns, changes = self._columns[output], self._slope_changes[output]
        given = self._design.by_column, columns, terms, self._diagonal[output]
        sizes, gains, total = self._sizes[columns], np.zeros(len(columns)), 0.0
        chosen, change_sum = np.arange(len(columns)), float(changes.sum())
        entries_left, mean_gain = (1 + _REVISITS) * sizes.sum(), None
        while entries_left > 0 and len(chosen):
            order = generator.permutation(chosen)
            change_sum = coordinate_sweep(
                *given, order, self.model[output], changes, gains, change_sum
            )
            total += float(gains[chosen].sum())
            entries_left -= sizes[chosen].sum() + _SWEEP_ENTRIES
            mean_gain = mean_gain or total / sizes.sum()
            chosen = chosen[gains[chosen] > mean_gain * sizes[chosen]]
        return total

    def _column_terms(self, output: int) -> Array:
        """Return a row for each working column, as `coordinate_sweep` takes it."""
        point, penalty, columns = self._point, self._penalty, self._columns[output]
        coef, l2, radius = point.model[output, columns], penalty.l2[columns], np.inf
        if not point.datafit.loss.constant_hessian:
            radius = np.maximum(_TRUSTED_MARGIN / self._design.largest_entries[columns], abs(coef))
        least = np.maximum(coef - radius, np.where(penalty.positive[columns], 0.0, -np.inf))
        moments = [m[output, columns] for m in (self._variances, self._means, point.moments.first)]
        slopes = self._slopes[output, columns] - l2 * coef
        return np.column_stack([slopes, *moments, penalty.l1[columns], l2, least, coef + radius])

    def _block(self, output: int) -> "_RawColumns | None":
        variances, most = self._variances[output, :-1], tuning.MOST_DOMINANT_COLUMNS
        common = np.partition(np.append(variances, np.zeros(most)), -most - 1)[-most - 1]
        is_dense = self._sizes > _DENSE_SHARE * self._design.n_rows
        is_free = (self._penalty.l1 + self._penalty.l2)[:-1] == 0
        raw = np.flatnonzero(variances > ~(is_dense | is_free) * tuning.LARGE_SIZE * common)
        if not len(raw):
            return None
        columns = np.sort(raw[np.lexsort((variances[raw], is_free[raw]))[-most:]])
        values = self._design.take(np.arange(self._design.n_rows), columns)
        given = self._point.model[output], self._slopes[output], self._means[output]
        return _RawColumns(self._penalty, columns, values, self._diagonal[output], *given)


def _gap(point: Iterate, penalty: Penalty, model: Array, slopes: Array, noise: Array) -> float:
    """Return the duality gap of a model whose smooth part f has these slopes, up to their noise.

    Under L1 they are scaled by s <= 1 to be a dual point. As f is convex and not negative, that
    costs at most (1 - s) f, and (1 - s)^2 f if it is quadratic.
    """
    l1, l2, coef, slopes = penalty.l1[:-1], penalty.l2[:-1], model[:, :-1], slopes[:, :-1]
    at_zero = np.clip(slopes, -l1, np.where(penalty.positive[:-1], np.inf, l1))
    optimal = np.where(coef == 0, at_zero, -l1 * np.sign(coef))
    errors = soft_threshold(slopes - optimal, noise[:, :-1])
    slopes, lasso = optimal + errors, np.sum(l1 * np.abs(coef))
    steepest = np.where(penalty.positive[:-1], -slopes, np.abs(slopes))
    scale = np.min(l1 / steepest, initial=1.0, where=steepest > l1)
    loss = (1 - scale) ** (1 + point.datafit.loss.constant_hessian) * abs(point.objective - lasso)
    gap = loss + (1 - scale) * lasso + scale * np.vdot(errors, coef)
    return float(min(gap, np.sum(errors**2 / (2 * l2), where=errors != 0)))


class _RawColumns:
    """Dense, large or unpenalised columns. They may nearly coincide, so they step together."""

    def __init__(
        self,
        penalty: Penalty,
        columns: Array,
        values: Array,
        curvatures: Array,
        model: Array,
        slopes: Array,
        means: Array,
    ) -> None:
        self.columns, self._values, self._curvatures = columns, values, curvatures
        self._l1, self._l2, self._means = penalty.l1[columns], penalty.l2[columns], means[columns]
        self._slopes = slopes[columns] - self._l2 * model[columns]
        self._root = np.linalg.qr((values - self._means) * np.sqrt(curvatures)[:, None], "r")
        self._scale = scale = 1 / np.sqrt(curvatures @ values**2 + self._l2)
        metric, guess = RootMetric((self._root * scale).T), model[columns] / scale
        self._prox = MetricProx(metric, guess, self._l2 * scale**2, penalty.positive[columns])

    def step(self, model: Array, slope_changes: Array) -> float:
        """Update the model and the rows' slopes. Return the gain."""
        old, scale = model[self.columns], self._scale
        slopes = self._slopes + self._l2 * old
        slopes += slope_changes @ self._values - self._means * slope_changes.sum()
        new = self._prox(old / scale, slopes * scale, self._l1 * scale) * scale
        model[self.columns], change = new, new - old
        slope_changes += self._curvatures * (self._values @ change)
        bend = np.sum((self._root @ change) ** 2) + self._l2 @ change**2
        return -float(slopes @ change + bend / 2 + self._l1 @ (np.abs(new) - np.abs(old)))


class _Coupling:
    """Under the multinomial loss, a move of one class changes the slopes of all."""

    def __init__(self, weighted_probabilities: Array) -> None:
        self._weighted, self._changes = (
            weighted_probabilities,
            np.zeros_like(weighted_probabilities),
        )
        self._inverse_weights = 1 / np.maximum(self._weighted.sum(axis=0), np.finfo(float).tiny)
        self._mean_change = np.zeros(self._weighted.shape[1])

    def note(self, output: int, changes: Array) -> None:
        probabilities = self._weighted[output] * self._inverse_weights
        self._mean_change += probabilities * (changes - self._changes[output])
        self._changes[output] = changes

    def slope_changes(self, output: int) -> Array:
        return self._weighted[output] * (self._changes[output] - self._mean_change)
