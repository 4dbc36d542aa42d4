"""Where a path starts and ends, in the units of the data.

Nothing here depends on the number of rows, so a row of weight two equals two rows.
"""

import numpy as np

from fastsgd._batch.path.folds import datafits_of
from fastsgd._design.dataset import LARGEST, Dataset
from fastsgd._jit.compilation import Array
from fastsgd._objective.baseline import Baseline, MultinomialBaseline
from fastsgd._objective.objective import Iterate, Objective
from fastsgd._objective.passes import run
from fastsgd._objective.penalty import Penalty, Problem
from fastsgd._objective.requests import Snapshot

_FIRST_GAIN = 0.01  # The first L2 model removes at most this share of the loss,
_FIRST_RIDGE = 10.0  # and its penalty is this many times the largest curvature of a column.
_LAST_RIDGE_OF_LARGEST, _LAST_RIDGE_OF_SMALL = 1e-5, 1e-2  # in curvatures of such columns
_LAST_LASSO = 1e-3  # of the slope along a column, as in Friedman, Hastie and Tibshirani (2010)
_SMALL_COLUMNS = 0.1  # This quantile stands for them, since the very least can be a freak.


def constant_model(dataset: Dataset, problem: Problem) -> Array:
    model = np.zeros((dataset.n_outputs, dataset.width))
    if problem.loss.is_multiclass and dataset.n_outputs > 1:
        model[:, -1] = MultinomialBaseline(dataset, problem).intercepts
    else:
        model[:, -1] = [Baseline(dataset, problem, k).intercepts[0] for k in range(len(model))]
    return model


def measured(dataset: Dataset, problem: Problem, model: Array) -> list[Iterate]:
    """Return each problem's loss and gradient, without penalty. The pass also checks X."""
    objective = Objective(dataset, Penalty(0.0, 0.0).over(dataset, problem.fit_intercept))
    datafits = datafits_of(problem.loss, len(model), dataset.targets.weight)
    snapshots = map(Snapshot, datafits, np.split(model, len(datafits)))
    points = run(dataset.source, map(objective.at, snapshots))
    if not all(point.is_finite for point in points):
        dataset.refuse_non_finite()
    dataset.refuse_columns(~(dataset.column_variances < LARGEST**2), "too large")
    return points


def alpha_range(dataset: Dataset, problem: Problem, model: Array) -> tuple[float, float]:
    """Return an alpha that keeps the penalised weights near zero, and one that hardly acts.

    ``problem`` has an alpha of one, and ``model`` is the best without penalised weights.
    """
    points, (means, variances) = measured(dataset, problem, model), dataset.exact_moments
    penalty = problem.penalty.over(dataset, problem.fit_intercept)
    gradient = np.vstack([point.gradient for point in points])
    if problem.fit_intercept:  # A kink or a sample can leave the intercept a slope.
        gradient[:, :-1] -= gradient[:, -1:] * means
    else:
        variances = variances + means**2
    pulls = np.maximum(penalty.slope_off_zero(gradient), 0.0)[:, :-1]
    loss = np.float64(sum(abs(point.objective) for point in points))
    squared_slope = sum(point.squared_slope for point in points)
    curvature = squared_slope / loss / 2  # exact for the squared loss, and defined for all

    ranges = []
    if (used := (penalty.l2[:-1] > 0) & (variances > 0)).any():
        l2 = penalty.l2[:-1][used]
        bends, gain = curvature * variances[used] / l2, np.sum(pulls[:, used] ** 2 / l2)
        first = max(_FIRST_RIDGE * bends.max(), gain / (_FIRST_GAIN * loss))
        last = min(_LAST_RIDGE_OF_LARGEST * bends.max(), _LAST_RIDGE_OF_SMALL * _small(bends))
        ranges.append((first, last))
    if not penalty.is_smooth and (used := (penalty.l1[:-1] > 0) & (variances > 0)).any():
        l1 = penalty.l1[:-1][used]
        slopes = np.sqrt(squared_slope / len(points) * variances[used]) / l1
        first = np.max(pulls[:, used] / l1) or slopes.max()
        ranges.append((first, _LAST_LASSO * min(first, _small(slopes))))
    first, last = np.min(ranges, axis=0) if ranges else (0.0, 0.0)
    # Where y or X is constant, all alphas give one model.
    return (float(first), float(last)) if 0 < last < first < np.inf else (1.0, _LAST_LASSO)


def _small(values: Array) -> float:
    return float(np.quantile(values, _SMALL_COLUMNS, method="lower"))
