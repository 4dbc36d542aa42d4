"""The loss and the penalty of each output. docs/choosing-alpha.md gives the rules."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastsgd._auto import evidence, spreads
from fastsgd._auto.columns import FEW_NUMBERS, Columns
from fastsgd._auto.quadratic import ROUNDING, LeastSquares, Quadratic
from fastsgd._auto.ridge import Solution
from fastsgd._design.dataset import Dataset
from fastsgd._jit.compilation import Array
from fastsgd._objective.datafit import Envelope
from fastsgd._objective.penalty import Auto, Penalty, Problem
from fastsgd.losses import Loss, get_loss

_NEGLIGIBLE = 0.005  # Overfitting adds columns / rows to the loss. Less is not worth a bias.
_SLIGHT = 0.1  # A coefficient that the evidence would shrink by more is too unsure to leave alone.
_QUICK_ROWS = 10_000  # On fewer, a search takes a few milliseconds.
# In standard deviations of the residuals. Under normal noise they keep 95% of the efficiency of
# least squares (Huber, 1964), the most that the loss can (Smola et al., 1998), and nearly all.
EPSILON_SHARES = {"huber": 1.345, "epsilon_insensitive": 0.612, "squared_epsilon_insensitive": 0.1}
_FENCE = 3.0  # Residuals are clipped at this many standard deviations of their bulk.
_CONTAMINATED = 1.25  # Noise this many times the bulk's deviation comes from far-out residuals.
_MOST_CLIPPINGS = 6  # Each takes about three quarters off the pull of far-out targets.
_LEAST_SPREAD = 1e-6  # of the residuals, as a share of the targets'. A perfect fit has none.
# Of the commonest classes, the few that the columns explain best stand for all.
_RANKED_CLASSES, _SEARCHED_CLASSES = 32, 3
_LEAST_LOG_ODDS = 0.1  # Any group of columns may add this much variance to the log odds.
# On words, pixels and embeddings these predict best. A loss that is flat beyond its margin
# needs less, since it does not push rows that are already right.
_USUAL_LOG_ODDS, _USUAL_WITH_MARGIN = 24.0, 10.0


class _Choice(NamedTuple):
    """The strengths are those of the columns that vary."""

    loss: Loss
    l1: Any
    l2: Any


def chosen_problems(
    dataset: Dataset,
    problem: Problem,
    auto: Auto,
    groups: Array,
    is_level: Array,
    is_classifier: bool,
) -> list[Problem]:
    """Return a problem for each output, with what ``auto`` leaves open chosen from the data."""
    mix, n_rows = problem.penalty, dataset.targets.effective_rows
    unpenalised = not (is_classifier or mix.has_l1) and _is_tall(n_rows, groups)
    if not auto.epsilon and (not auto.alpha or (unpenalised and not dataset.may_have_constants)):
        return [problem._replace(penalty=Penalty()) if auto.alpha else problem] * dataset.n_outputs

    spread = spreads.of_columns(dataset)
    columns = Columns.of(dataset, spread, groups, is_level, problem.fit_intercept)
    kept = dataset.kept(np.arange(dataset.n_features))
    distinct: dict[tuple[Loss, bytes], Problem] = {}  # Outputs with one problem share their work.

    def of_all_columns(values: Any, power: int) -> Array:
        """An empty column gets a typical strength, and a constant one enough to keep it at zero."""
        typical = np.mean(values) if np.size(values) else 1.0
        strengths = np.full(dataset.n_features, typical)
        strengths[kept] = np.where(spread.share > 0, np.abs(spread.mean) ** power, typical)
        strengths[kept[columns.places]] = values
        return strengths

    def as_problem(choice: _Choice) -> Problem:
        if not auto.alpha:
            return problem._replace(loss=choice.loss)
        l1 = mix.l1 and mix.l1 * of_all_columns(choice.l1, 1)
        l2 = mix.l2 and mix.l2 * of_all_columns(0.0 if unpenalised else choice.l2, 2)
        own = Problem(choice.loss, Penalty(l1, l2), problem.fit_intercept)
        return distinct.setdefault((choice.loss, np.append(l1, l2).tobytes()), own)

    if is_classifier:
        return [as_problem(_for_classes(dataset, problem, columns, spread))] * dataset.n_outputs
    if problem.loss.link == "log" and not problem.loss.is_piecewise:
        return [
            as_problem(_for_means(dataset, problem, columns, k)) for k in range(dataset.n_outputs)
        ]
    return [as_problem(choice) for choice in _for_values(dataset, problem, columns, auto.epsilon)]


def _is_tall(n_rows: float, groups: Array) -> bool:
    """Whether all columns are plain numbers, with so many rows that no search could gain."""
    return n_rows >= max(len(groups) / _NEGLIGIBLE, _QUICK_ROWS) and not groups.any()


def _strengths(quadratic: Quadratic, solution: Solution) -> Array:
    """Return L1 and L2 strengths. Numbers that the rows determine get no L2."""
    is_number = quadratic.columns.groups == 0
    shrinkage = 1 - solution.freedom[is_number]
    is_determined = shrinkage.sum() < _NEGLIGIBLE * quadratic.n_rows and np.all(shrinkage < _SLIGHT)
    l2 = np.where(is_number & is_determined, 0.0, solution.l2)
    return np.array([evidence.adaptive_lasso(quadratic, solution), l2])


def _for_means(dataset: Dataset, problem: Problem, columns: Columns, output: int) -> _Choice:
    loss, targets = problem.loss, dataset.targets
    intercept = loss.constant_margin(targets.mean[output]) if problem.fit_intercept else None
    datafit = Envelope(loss, output, 1 / targets.weight)
    return _Choice(loss, *_strengths(*evidence.of_likelihood(dataset, datafit, columns, intercept)))


def _for_values(
    dataset: Dataset, problem: Problem, columns: Columns, chooses_epsilon: bool
) -> list[_Choice]:
    """Find the strengths for least squares, and carry them over to the problem's loss.

    For a robust loss the residuals are clipped, ever closer while far-out ones make the noise.
    """
    loss, centre, outputs = problem.loss, dataset.targets.mean, list(range(dataset.n_outputs))
    response = LeastSquares(outputs, centre * problem.fit_intercept)
    if loss.link == "log":
        response = LeastSquares(outputs, centre, np.where(centre > 0, centre, 1.0))
    elif loss.has_bounded_slope:
        models = np.zeros((len(outputs), dataset.width))
        models[:, -1] = np.median(dataset.targets.sample, axis=0)
        models, deviations = _bulk(dataset, models)
        centre = models[:, -1]
        response = LeastSquares(
            outputs, centre * problem.fit_intercept, 1.0, models, _FENCE * deviations
        )
    for _ in range(_MOST_CLIPPINGS):
        quadratic = Quadratic(dataset, response, columns, problem.fit_intercept)
        solutions = evidence.of_least_squares(quadratic, problem.penalty.has_l1)
        noise = np.sqrt([solution.dispersion for solution in solutions])
        if not (chooses_epsilon or loss.has_bounded_slope):
            break
        models = quadratic.models([solution.coef for solution in solutions])
        models[:, -1] += response.centre
        models, deviations = _bulk(dataset, models)
        least = _LEAST_SPREAD * np.sqrt([quadratic.variance(k) for k in outputs])
        deviations = np.maximum(deviations, least)
        if not (loss.has_bounded_slope and np.any(noise > _CONTAMINATED * deviations)):
            break
        response = response._replace(models=models, reach=_FENCE * deviations)
    losses = [loss] * len(outputs)
    if chooses_epsilon:
        name = loss.value.formula  # type: ignore[attr-defined]
        losses = [get_loss(name, epsilon=EPSILON_SHARES[name] * float(d)) for d in deviations]
    return [
        _Choice(own, *_curvature(own, y, deviation) * _strengths(quadratic, solution))
        for own, y, deviation, solution in zip(losses, centre, noise, solutions, strict=True)
    ]


def _bulk(dataset: Dataset, models: Array) -> tuple[Array, Array]:
    """Return the models moved to the middle of their residuals' bulk, and its deviations."""
    bulk = spreads.of_residuals(dataset, models)
    return np.column_stack([models[:, :-1], models[:, -1] + bulk.mean]), np.sqrt(bulk.variance)


def _curvature(loss: Loss, y: float, deviation: float) -> float:
    """Return the loss's second difference over a typical residual: 1 for least squares."""
    if loss.constant_hessian:
        return 1.0
    z = loss.constant_margin(y)
    step = max(min(deviation, 1.0) if loss.link == "log" else deviation, _LEAST_SPREAD * abs(z))
    below, at, above = (loss.value(y, z + side * step) for side in (-1, 0, 1))
    curvature = (below - 2 * at + above) / step**2
    return curvature if 0 < curvature < math.inf else 1.0


def _for_classes(
    dataset: Dataset, problem: Problem, columns: Columns, spread: spreads.Spread
) -> _Choice:
    """Find the strengths for the log loss, and carry them over to the problem's."""
    n_rows, is_number = dataset.targets.effective_rows, columns.groups == 0
    is_bulk = (is_number | columns.is_level) & (np.count_nonzero(is_number) > FEW_NUMBERS)
    log_odds = _USUAL_WITH_MARGIN if problem.loss.is_piecewise else _USUAL_LOG_ODDS
    l2 = columns.sizes @ is_bulk / log_odds / n_rows * columns.squared_unit
    l1 = np.sqrt(2 * l2 / n_rows)  # A Laplace distribution of the same variance.
    if not is_bulk.all():
        l1[~is_bulk], l2[~is_bulk] = _for_log_loss(dataset, problem, columns.only(~is_bulk), spread)
    # How the loss compares at a margin of zero, where the log loss is log(2) with a slope of 1/2.
    slope = 2 * abs(problem.loss.derivative(1.0, 0.0)) or 1.0
    height = problem.loss.value(1.0, 0.0) / math.log(2) or 1.0
    return _Choice(problem.loss, l1 * slope, l2 * slope**2 / height)


def _for_log_loss(dataset: Dataset, problem: Problem, raw: Columns, spread: spreads.Spread) -> Any:
    """Return L1 and L2 strengths for all classes. Separable ones need some, however tall."""
    targets, n_rows = dataset.targets, dataset.targets.effective_rows
    variances, columns = (1 - targets.mean**2) / 4, raw.without_sentinels(dataset, spread)
    if _is_tall(n_rows * variances.min(), columns.groups) and not problem.penalty.has_l1:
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
