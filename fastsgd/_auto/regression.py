"""The strengths and the epsilon of a regression."""

import math
from typing import NamedTuple

import numpy as np

from fastsgd._auto import evidence, spreads
from fastsgd._auto.columns import Columns
from fastsgd._auto.quadratic import LeastSquares, Quadratic
from fastsgd._auto.ridge import Solution
from fastsgd._design.dataset import Dataset
from fastsgd._jit.compilation import Array
from fastsgd._objective.datafit import Envelope
from fastsgd._objective.penalty import EPSILON_SHARES, Problem
from fastsgd.losses import Loss, get_loss

_SLIGHT = 0.1  # A coefficient that the evidence would shrink by more is too unsure to leave alone.
_FENCE = 3.0  # Residuals are clipped at this many standard deviations of their bulk.
_CONTAMINATED = 1.25  # Noise this many times the bulk's deviation comes from far-out residuals.
_MOST_CLIPPINGS = 6  # Each takes about three quarters off the pull of far-out targets.
_MOST_LEVERAGE = 0.25  # With more, a fit hides its far-out rows and makes others look so.
_LEAST_SPREAD = 1e-6  # of the residuals, as a share of the targets'. A perfect fit has none.


def for_each_output(
    dataset: Dataset, problem: Problem, columns: Columns, chooses_epsilon: bool
) -> list[tuple[Loss, Array]]:
    """Return its loss, and its L1 and L2 strengths."""
    loss, outputs = problem.loss, range(dataset.n_outputs)
    if loss.link == "log" and not loss.is_piecewise:
        return [(loss, _by_likelihood(dataset, problem, columns, output)) for output in outputs]
    means = dataset.targets.mean
    response = LeastSquares(outputs, means * problem.fit_intercept)
    if loss.link == "log":
        response = LeastSquares(outputs, means, np.where(means > 0, means, 1.0))
    first = last = _Pilot.of(dataset, problem, columns, response)
    losses = [loss] * len(outputs)
    if chooses_epsilon or loss.has_bounded_slope:
        last, deviations = _robust_pilot(dataset, problem, columns, first)
    if chooses_epsilon:
        name = loss.value.formula  # type: ignore[attr-defined]
        losses = [get_loss(name, epsilon=EPSILON_SHARES[name] * float(d)) for d in deviations]

    chosen = []
    for k, own in enumerate(losses):
        strengths = last.strengths(k, own, means[k])
        if last is not first:  # Clipping hides a large effect on a few rows, which the first shows.
            weaker = np.minimum(strengths, first.strengths(k, own, means[k]))
            sure = first.solutions[k].freedom
            strengths = weaker**sure * strengths ** (1 - sure)
        chosen.append((own, strengths))
    return chosen


def _by_likelihood(dataset: Dataset, problem: Problem, columns: Columns, output: int) -> Array:
    loss, targets = problem.loss, dataset.targets
    intercept = loss.constant_margin(targets.mean[output]) if problem.fit_intercept else None
    datafit = Envelope(loss, output, 1 / targets.weight)
    return _strengths(*evidence.of_likelihood(dataset, datafit, columns, intercept))


def _strengths(quadratic: Quadratic, solution: Solution) -> Array:
    """Numbers that the rows determine get no L2."""
    is_number = quadratic.columns.groups == 0
    shrinkage = 1 - solution.freedom[is_number]
    gains_little = shrinkage.sum() < evidence.NEGLIGIBLE * quadratic.n_rows
    l2 = np.where(is_number & (gains_little and np.all(shrinkage < _SLIGHT)), 0.0, solution.l2)
    return np.array([evidence.adaptive_lasso(quadratic, solution), l2])


class _Pilot(NamedTuple):
    """Least squares under the evidence's penalty, which stands in for another loss."""

    response: LeastSquares
    quadratic: Quadratic
    solutions: list[Solution]
    least_noise: Array
    noise: Array  # its standard deviation

    @classmethod
    def of(
        cls, dataset: Dataset, problem: Problem, columns: Columns, response: LeastSquares
    ) -> "_Pilot":
        quadratic = Quadratic(dataset, response, columns, problem.fit_intercept)
        solutions = evidence.of_least_squares(quadratic, problem.penalty.has_l1)
        least = _LEAST_SPREAD * np.sqrt([quadratic.variance(k) for k in response.outputs])
        noise = np.maximum(np.sqrt([solution.dispersion for solution in solutions]), least)
        return cls(response, quadratic, solutions, least, noise)

    @property
    def models(self) -> Array:
        models = self.quadratic.models([solution.coef for solution in self.solutions])
        models[:, -1] += self.response.centre
        return models

    def strengths(self, output: int, loss: Loss, mean: float) -> Array:
        curvature = _curvature(loss, mean, self.noise[output])
        return curvature * _strengths(self.quadratic, self.solutions[output])


def _robust_pilot(
    dataset: Dataset, problem: Problem, columns: Columns, pilot: _Pilot
) -> tuple[_Pilot, Array]:
    """Clip the residuals for as long as far-out ones make the noise. Also return their spread."""
    for count in range(_MOST_CLIPPINGS):
        leverage = (
            np.array([each.freedom.sum() for each in pilot.solutions]) / pilot.quadratic.n_rows
        )
        if leverage.max() > _MOST_LEVERAGE:
            return pilot, pilot.noise
        models, deviations = _bulk(dataset, pilot.models)
        deviations = np.maximum(deviations / np.sqrt(1 - leverage), pilot.least_noise)
        if not (problem.loss.has_bounded_slope and any(pilot.noise > _CONTAMINATED * deviations)):
            break
        if count == 0:  # Absurd targets leave least squares worse than no model.
            flat = np.zeros_like(models)
            flat[:, -1] = np.median(dataset.targets.sample, axis=0)
            flat, spread = _bulk(dataset, flat)
            is_better = (spread > 0) & (spread < deviations)
            models[is_better], deviations[is_better] = flat[is_better], spread[is_better]
        centre = models[:, -1] * problem.fit_intercept
        response = pilot.response._replace(centre=centre, models=models, reach=_FENCE * deviations)
        pilot = _Pilot.of(dataset, problem, columns, response)
    return pilot, deviations


def _bulk(dataset: Dataset, models: Array) -> tuple[Array, Array]:
    """Return the models moved to the middle of their residuals' bulk, and its deviations."""
    bulk = spreads.of_residuals(dataset, models)
    return np.column_stack([models[:, :-1], models[:, -1] + bulk.mean]), np.sqrt(bulk.variance)


def _curvature(loss: Loss, y: float, deviation: float) -> float:
    """Return the loss's second difference over a typical residual: 1 for least squares."""
    if loss.constant_hessian:
        return 1.0
    if loss.ramps:  # Only the residual counts, and it must reach past a flat middle.
        y, deviation = 0.0, max(deviation, -1.5 * loss.ramps[0].shift)
    z = loss.constant_margin(y)
    step = max(min(deviation, 1.0) if loss.link == "log" else deviation, _LEAST_SPREAD * abs(z))
    below, at, above = (loss.value(y, z + side * step) for side in (-1, 0, 1))
    curvature = (below - 2 * at + above) / step**2
    return curvature if 0 < curvature < math.inf else 1.0
