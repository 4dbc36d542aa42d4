"""The strengths of a classification. All classes share them."""

import math
from typing import Any

import numpy as np

from fastsgd._auto import evidence, spreads
from fastsgd._auto.columns import FEW_NUMBERS, Columns
from fastsgd._auto.quadratic import ROUNDING, LeastSquares, Quadratic
from fastsgd._design.dataset import Dataset
from fastsgd._jit.compilation import Array
from fastsgd._objective.datafit import Envelope
from fastsgd._objective.penalty import Problem
from fastsgd.losses import get_loss

# Of the commonest classes, the few that the columns explain best stand for all.
_RANKED_CLASSES, _SEARCHED_CLASSES = 32, 3
_LEAST_LOG_ODDS = 0.1  # Any group of columns may add this much variance to the log odds.
_USUAL_LOG_ODDS = 20.0  # Words, pixels and embeddings predict best with this much.
# A loss that is flat beyond its margin predicts best under this many times the penalty.
_WITH_MARGIN = 3.0


def for_all_classes(
    dataset: Dataset, problem: Problem, columns: Columns, spread: spreads.Spread
) -> Array:
    """Return L1 and L2 strengths: those of the log loss, carried over to the problem's."""
    n_rows, is_number = dataset.targets.effective_rows, columns.groups == 0
    is_bulk = (is_number | columns.is_level) & (np.count_nonzero(is_number) > FEW_NUMBERS)
    # A rare word tells more where it occurs: the inverse document frequency (Sparck Jones, 1972).
    effects = (1 + np.log(np.maximum(n_rows / columns.counts, 1.0))) ** 2
    recurring = columns.counts / (columns.counts + 1)  # New rows hold fewer of the rarest words.
    strength = (columns.sizes * effects * recurring) @ is_bulk / _USUAL_LOG_ODDS / n_rows
    l2 = strength / effects * columns.squared_unit
    l1 = np.sqrt(2 * l2 / n_rows)  # A Laplace distribution of the same variance.
    if not is_bulk.all():
        l1[~is_bulk], l2[~is_bulk] = _for_log_loss(dataset, problem, columns.only(~is_bulk), spread)
    # How the loss compares at a margin of zero, where the log loss is log(2) with a slope of 1/2.
    slope = 2 * abs(problem.loss.derivative(1.0, 0.0)) or 1.0
    height = problem.loss.value(1.0, 0.0) / math.log(2) or 1.0
    l2 *= _WITH_MARGIN if problem.loss.is_piecewise else 1.0
    return np.array([l1 * slope, l2 * slope**2 / height])


def _for_log_loss(dataset: Dataset, problem: Problem, raw: Columns, spread: spreads.Spread) -> Any:
    """Return L1 and L2 strengths for all classes. Separable ones need some, however tall."""
    targets, n_rows = dataset.targets, dataset.targets.effective_rows
    variances, columns = (1 - targets.mean**2) / 4, raw.without_sentinels(dataset, spread)
    if evidence.is_tall(n_rows * variances.min(), columns.groups) and not problem.penalty.has_l1:
        return 0.0, evidence.weak_penalty(columns, n_rows, ROUNDING)
    # A few Newton steps cannot get past a sentinel, so the evidence would miss its column.
    has_sentinel = columns.group_sums(columns.squared_unit < raw.squared_unit) > 0
    log_odds = np.where(has_sentinel, _USUAL_LOG_ODDS, _LEAST_LOG_ODDS)
    most = columns.group_sums(columns.sizes) / log_odds / n_rows * columns.squared_unit
    found = []
    for output in _telling_classes(dataset, columns, variances):
        datafit = Envelope(get_loss("log_loss"), output, 1 / targets.weight)
        intercept = 2 * math.atanh(targets.mean[output]) if problem.fit_intercept else None
        quadratic, solution = evidence.of_likelihood(dataset, datafit, columns, intercept, most)
        found.append([evidence.adaptive_lasso(quadratic, solution), solution.l2])
    return 1 / np.mean(np.reciprocal(found), axis=0) if found else (np.sqrt(most / n_rows), most)


def _telling_classes(dataset: Dataset, columns: Columns, variances: Array) -> list[int]:
    """A class that lies between others cannot be told from the rest, and says little."""
    outputs = np.argsort(-variances.round(9), kind="stable")[:_RANKED_CLASSES]
    outputs = outputs[variances[outputs] > np.finfo(float).eps]
    if len(outputs) > _SEARCHED_CLASSES:
        response = LeastSquares(outputs, dataset.targets.mean[outputs], np.sqrt(variances[outputs]))
        scores = np.square(Quadratic(dataset, response, columns, True).cross).sum(axis=1)
        outputs = outputs[np.argsort(-scores.round(9), kind="stable")[:_SEARCHED_CLASSES]]
    return outputs.tolist()
