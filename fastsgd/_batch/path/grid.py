"""Where a path starts and ends, in the units of the data.

Nothing here depends on the number of rows, so a row of weight two equals two rows.
"""

from collections.abc import Sequence

import numpy as np

from fastsgd._design.dataset import LARGEST, Dataset
from fastsgd._jit.compilation import Array
from fastsgd._objective.baseline import Baseline, MultinomialBaseline
from fastsgd._objective.datafit import Envelope, Multinomial
from fastsgd._objective.objective import Iterate, Objective
from fastsgd._objective.passes import run
from fastsgd._objective.penalty import Penalty, Problem
from fastsgd._objective.requests import Snapshot

_FIRST_GAIN = 0.01  # The first L2 model removes at most this share of the loss.
_FIRST_RIDGE = 10.0  # Its penalty is at least this many times the largest curvature of a column.
# The last L2 penalty is at most these shares of the curvature of the largest and a small column.
_LAST_RIDGE_OF_LARGEST, _LAST_RIDGE_OF_SMALL = 1e-5, 1e-2
_LAST_LASSO = 1e-3  # The last L1 penalty is this share of a slope (Friedman et al., 2010).
_SMALL_COLUMNS = 0.1  # This quantile stands for small columns, since the least can be a freak.


def constant_model(dataset: Dataset, problems: Sequence[Problem]) -> Array:
    model = np.zeros((dataset.n_outputs, dataset.width))
    if _is_coupled(problems):
        model[:, -1] = MultinomialBaseline(dataset, problems[0]).intercepts
    else:
        model[:, -1] = [Baseline(dataset, own, k).intercepts[0] for k, own in enumerate(problems)]
    return model


def _is_coupled(problems: Sequence[Problem]) -> bool:
    return problems[0].loss.is_multiclass and len(problems) > 1


def measured(dataset: Dataset, problems: Sequence[Problem], model: Array) -> list[Iterate]:
    """Return each problem's loss and gradient, without penalty. The pass also checks X."""
    objective = Objective(dataset, Penalty().over(dataset, problems[0].fit_intercept))
    kind, count = (Multinomial, 1) if _is_coupled(problems) else (Envelope, len(problems))
    datafits = [kind(problems[k].loss, k, 1 / dataset.targets.weight) for k in range(count)]
    snapshots = map(Snapshot, datafits, np.split(model, count))
    points = run(dataset.source, map(objective.at, snapshots))
    if not all(point.is_finite for point in points):
        dataset.refuse_non_finite()
    dataset.refuse_columns(~(dataset.column_variances < LARGEST**2), "too large")
    return points


def alpha_range(dataset: Dataset, problems: Sequence[Problem], model: Array) -> tuple[float, float]:
    """Return an alpha that keeps the penalised weights near zero, and one that hardly acts.

    ``problems`` have an alpha of one, and ``model`` is the best without penalised weights.
    """
    points, (means, variances) = measured(dataset, problems, model), dataset.exact_moments
    problem = problems[0]
    penalty = problem.penalty.over(dataset, problem.fit_intercept)
    gradient = np.vstack([point.gradient for point in points])
    if problem.fit_intercept:  # A kink or a sample can leave the intercept a slope.
        gradient[:, :-1] -= gradient[:, -1:] * means
    else:
        variances = variances + means**2
    steepness = np.maximum(penalty.slope_off_zero(gradient), 0.0)[:, :-1]
    loss = np.float64(sum(abs(point.objective) for point in points))
    squared_slope = sum(point.squared_slope for point in points)
    curvature = squared_slope / loss / 2  # exact for the squared loss, and defined for all

    ranges = []
    if (used := (penalty.l2[:-1] > 0) & (variances > 0)).any():
        l2 = penalty.l2[:-1][used]
        bends, gain = curvature * variances[used] / l2, np.sum(steepness[:, used] ** 2 / l2)
        first = max(_FIRST_RIDGE * bends.max(), gain / (_FIRST_GAIN * loss))
        last = min(_LAST_RIDGE_OF_LARGEST * bends.max(), _LAST_RIDGE_OF_SMALL * _small(bends))
        ranges.append((first, last))
    if not penalty.is_smooth and (used := (penalty.l1[:-1] > 0) & (variances > 0)).any():
        l1 = penalty.l1[:-1][used]
        slopes = np.sqrt(squared_slope / len(points) * variances[used]) / l1
        first = np.max(steepness[:, used] / l1) or slopes.max()
        ranges.append((first, _LAST_LASSO * min(first, _small(slopes))))
    first, last = np.min(ranges, axis=0) if ranges else (0.0, 0.0)
    # Where y or X is constant, all alphas give one model.
    return (float(first), float(last)) if 0 < last < first < np.inf else (1.0, _LAST_LASSO)


def _small(values: Array) -> float:
    return float(np.quantile(values, _SMALL_COLUMNS, method="lower"))
