"""The L2 penalty under which the data are likeliest (MacKay, 1992).

The coefficients of a group are drawn from one normal distribution, as in a mixed model.
"""

import numpy as np

from fastsgd._auto.columns import Columns
from fastsgd._auto.quadratic import ROUNDING, Likelihood, Quadratic
from fastsgd._auto.ridge import Ridge, Solution
from fastsgd._design.dataset import Dataset
from fastsgd._jit.compilation import Array
from fastsgd._objective.datafit import Envelope

NEGLIGIBLE = 0.005  # Overfitting adds columns / rows to the loss. Less is not worth a bias.
_QUICK_ROWS = 10_000  # On fewer, a search takes a few milliseconds.
_MOST_ROUNDS = 30  # Separable classes take the most: their log odds grow by a third in each.
_SETTLED = 3e-4  # A round that changes the expected loss by a smaller share is the last.
_NEWTON_SETTLED = 0.005  # Likewise a Newton step: the penalty needs only the size of the model.
# Under a weaker penalty, rounding errors in collinear columns would pass for large coefficients.
_WEAKEST_START = 1e3 * ROUNDING
_LEAST_OF_WEAK = 1e-5  # Repeated rows of a wide table seem free of noise, but need some penalty.
_MOST_SPLITS = 4  # Each finds the columns that the noise of the last one hid.
_MOST_RIDGE = 1e4  # This many times the curvature leaves a coefficient as good as none.


def is_tall(n_rows: float, groups: Array) -> bool:
    """Whether all columns are plain numbers, with so many rows that no search could gain."""
    return n_rows >= max(len(groups) / NEGLIGIBLE, _QUICK_ROWS) and not groups.any()


def weak_penalty(columns: Columns, n_rows: float, least: float = _WEAKEST_START) -> Array:
    """Return a penalty, for a curvature of one, that leaves alone whatever the rows determine.

    Under it a group with as many columns as rows explains as much as the noise. With fewer
    columns it falls steeply, most of all for numbers, two of which may be nearly equal.
    """
    crowding = np.minimum(np.bincount(columns.groups)[columns.groups] / n_rows, 1.0)
    rows = columns.group_sums(columns.sizes) * crowding ** np.where(columns.is_level, 2, 8)
    return np.maximum(rows / n_rows, least * columns.sizes) * columns.squared_unit


def of_least_squares(quadratic: Quadratic, is_sparse: bool) -> list[Solution]:
    """``is_sparse`` expects a few columns to matter far more than the rest of their group."""
    columns, n_rows = quadratic.columns, quadratic.n_rows
    ridges = [Ridge(quadratic, output) for output in range(len(quadratic.cross))]
    # A strong start could hide the difference of two nearly equal columns.
    first = [_settled(ridge, columns, 1.0, weak_penalty(columns, n_rows)) for ridge in ridges]
    unevenness = quadratic.unevenness_at(quadratic.models([each.coef for each in first]))
    is_crowded = 2 * len(columns.places) > n_rows  # With more rows, each column is seen alone.
    settle = _with_leaders_apart if is_sparse and is_crowded else _settled
    return [
        settle(ridge, columns, uneven, solution.l2)
        for ridge, uneven, solution in zip(ridges, unevenness, first, strict=True)
    ]


def _settled(ridge: Ridge, columns: Columns, unevenness: Array | float, l2: Array) -> Solution:
    """Strengths are rounded to half octaves, so that outputs often share one and its work."""

    def solved(l2: Array) -> Solution:
        octaves = np.log2(_bounded(l2, ridge.quadratic) / columns.squared_unit)
        return ridge.solve(2 ** (np.round(2 * octaves) / 2) * columns.squared_unit)

    solution, n_rows = solved(l2), ridge.quadratic.n_rows
    for _ in range(_MOST_ROUNDS):
        last, solution = solution, solved(_next_penalty(solution, columns, unevenness, n_rows))
        change = np.log(solution.l2 / last.l2) ** 2 @ np.minimum(solution.freedom, last.freedom)
        if change < _SETTLED * n_rows:
            break
    return solution


def _with_leaders_apart(ridge: Ridge, columns: Columns, unevenness: Array, l2: Array) -> Solution:
    """Give a group of their own to columns that chance cannot explain (Foster and George, 1994)."""
    solution, n_rows = _settled(ridge, columns, unevenness, l2), ridge.quadratic.n_rows
    leads = np.zeros(len(l2), bool)
    for _ in range(_MOST_SPLITS):
        l2, coef, freedom, dispersion, _ = solution
        squared_z_scores = coef**2 * l2 * n_rows / dispersion / (freedom * (1 - freedom))
        led, leads = leads, squared_z_scores > 2 * np.log(len(coef))
        if np.array_equal(leads, led):
            break
        split = columns._replace(groups=2 * columns.groups + leads)
        solution = _settled(ridge, split, unevenness, weak_penalty(split, n_rows))
    return solution


def _next_penalty(
    last: Solution, columns: Columns, unevenness: Array | float, n_rows: float
) -> Array:
    """Return ``dispersion * freedom / (n * |coef|^2)`` for each group, in its units."""
    sums = columns.group_sums
    # A few rows with large errors lend more to their columns by chance (White, 1980).
    by_chance = np.maximum(sums(last.freedom), sums(last.freedom * unevenness))
    signal = n_rows * sums(last.coef**2 * columns.squared_unit)
    return last.dispersion * by_chance / signal * columns.squared_unit


def _bounded(l2: Array, quadratic: Quadratic) -> Array:
    columns, unit = quadratic.columns, quadratic.curvature * quadratic.columns.squared_unit
    weak = weak_penalty(columns, quadratic.n_rows, ROUNDING / _LEAST_OF_WEAK) * quadratic.curvature
    least = np.maximum(_odds_of_new_level(columns) / quadratic.n_rows * unit, _LEAST_OF_WEAK * weak)
    return np.clip(l2, least, _MOST_RIDGE * unit)


def _odds_of_new_level(columns: Columns) -> Array:
    """Return the least strength of a group of levels, in rows.

    The evidence cannot tell the effect of a level with one row from noise, and may leave no noise
    to penalise by. The share of such rows is the chance that a level is new (Good, 1953).
    """
    singles = columns.counts * (columns.is_level & (columns.counts <= 1))
    return columns.group_sums(singles) / columns.group_sums(columns.counts - singles)


def of_likelihood(
    dataset: Dataset,
    datafit: Envelope,
    columns: Columns,
    intercept: float | None,
    most: Array | float = np.inf,
) -> tuple[Quadratic, Solution]:
    """Alternate a step of the evidence with a damped Newton step (Breslow and Clayton, 1993).

    They start from the constant model. ``intercept`` is None if there is none.
    """
    model = np.zeros((1, dataset.width))
    model[0, -1] = intercept or 0.0
    loss, l2, used = dataset.source.total(Likelihood(datafit, model).loss), None, 0.0
    for _ in range(_MOST_ROUNDS):
        quadratic = Quadratic(dataset, Likelihood(datafit, model), columns, intercept is not None)
        inflation = quadratic.n_rows / max(quadratic.n_free - used, 1.0)
        dispersion = max(quadratic.squared_slopes[0] * inflation, ROUNDING * quadratic.curvature)
        if datafit.loss.targets == "sign":
            # In theory it is one. That penalises separable classes too much, where the mode lies
            # far inside the posterior, and the measured one too little: take their geometric mean.
            dispersion = min(dispersion, 1.0) ** 0.5
        coef = model[0, columns.places]
        if l2 is None:
            l2 = _bounded(quadratic.curvature * weak_penalty(columns, quadratic.n_rows), quadratic)
        ridge = Ridge(quadratic, 0, dispersion, coef)
        l2 = _bounded(
            _next_penalty(ridge.solve(l2), columns, quadratic.unevenness[0], quadratic.n_rows),
            quadratic,
        )
        solution = ridge.solve(np.minimum(l2, most))
        l2, used = solution.l2, solution.freedom.sum()
        before, step = loss + l2 @ coef**2 / 2, quadratic.models([solution.coef]) - model
        for _ in range(_MOST_ROUNDS):
            loss = dataset.source.total(Likelihood(datafit, model + step).loss)
            after = loss + l2 @ (model + step)[0, columns.places] ** 2 / 2
            if after <= before * (1 + ROUNDING):
                break
            step /= 2
        if not before - after > _NEWTON_SETTLED * after:
            break
        model = model + step
    return quadratic, solution


def adaptive_lasso(quadratic: Quadratic, solution: Solution) -> Array:
    """Return L1 strengths that fall as a coefficient grows (Zou, 2006).

    They drop one whose squared z-score is under Akaike's 2, or under more if the evidence finds
    little in its group. They take next to nothing from one that is sure.
    """
    columns, per_row = quadratic.columns, solution.dispersion / quadratic.n_rows
    information = quadratic.curvature * columns.sizes * columns.squared_unit
    gradient_noise = np.sqrt(per_row * information / (1 - solution.crowding))
    over_z_score = np.fmin(solution.freedom * per_row / np.abs(solution.coef), gradient_noise)
    return (2 - 2 * np.log(solution.freedom)) * over_z_score
