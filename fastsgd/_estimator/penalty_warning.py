"""Noticing when the default penalty, which suits columns and targets of unit size, does harm.

A score test (Rao, 1948) on what the fit has measured anyway raises the suspicion. Only then is
the model fitted again, with the penalty eased to what it would be in units of that size.
"""

import warnings
from collections import deque
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from fastsgd._batch.driver import AutomaticSolver
from fastsgd._batch.options import AutomaticOptions
from fastsgd._batch.path.grid import constant_model, measured
from fastsgd._design.blocks import Block
from fastsgd._design.dataset import Dataset
from fastsgd._design.sources import Source
from fastsgd._estimator.history import History
from fastsgd._estimator.loop import run_epochs
from fastsgd._estimator.settings import Settings
from fastsgd._input.columns import levels_of
from fastsgd._input.levels import SourceNames, widths
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import column_label
from fastsgd._objective.penalty import Penalty, Problem
from fastsgd.exceptions import PenaltyWarning

_ALPHA = 1e-4
_FELT = 1e-3  # A column whose curvature dwarfs the penalty by more than this is not held back.
_HARM = 0.02  # of what the eased model explains
# Freeing k columns gains k rows' worth of loss by chance; these many times, and more, is not that.
_BEYOND_CHANCE, _FLUKE = 3.0, 15.0
_COLLINEARITY = 50.0  # A test of one column at a time may see this much too little harm.
_ROUGH_TOL, _MOST_EPOCHS = _HARM / 4, 30  # of the second fit
_MANY_COLUMNS = 32  # Rows of so many do not have a mean squared length of one by accident.


def warn_if_held_back(estimator: Any, source: Source, targets: Any, settings: Settings) -> None:
    """Check an estimator that has just been fitted on this source."""
    is_default = estimator.penalty == "l2" and estimator.alpha == _ALPHA
    if not (is_default and estimator.converged_ and isinstance(settings.options, AutomaticOptions)):
        return
    if estimator.standardize or estimator.penalty_factor is not None or estimator.early_stopping:
        return
    (state,) = estimator._resume["states"]
    curvature = _curvature(state, settings.problem)
    # The margins of a classifier have no unit, and those of the squared loss a curvature of one.
    has_unit = not (is_classifier(estimator) or settings.problem.loss.constant_hessian)
    easing = min(curvature, 1.0) if has_unit else 1.0
    if not (n_held := _count_if_suspect(estimator, state, curvature, easing)):
        return
    blocks = source.transformed(targets.encode, settings.problem.loss)
    dataset = Dataset(blocks, targets.n_outputs, settings.problem.fit_intercept)
    model = np.column_stack([np.atleast_2d(estimator.coef_), estimator.intercept_])
    if not _is_still_suspect(dataset, settings.problem, dataset.to_solver(model), n_held):
        return
    small = np.zeros(dataset.n_features, bool)
    small[dataset.kept(np.arange(len(small)))] = dataset.column_variances < 1
    small &= _is_numeric(estimator)
    eased = Penalty(0.0, _ALPHA * easing, None, small, settings.problem.penalty.positive)
    better = _fitted(dataset, settings.problem._replace(penalty=eased), settings.options, model)
    held, better = dataset.to_solver(model), dataset.to_solver(better)
    if _gain_is_real(dataset, settings.problem, held, better, n_held):
        message = _message(estimator, dataset, better - held, easing)
        warnings.warn(message, PenaltyWarning, stacklevel=5)


def _curvature(state: dict[str, Any], problem: Problem) -> float:
    """Return the least of any output. At a kink, slope and value must stand in for it."""
    if problem.loss.is_piecewise:
        return float(np.fmin.reduce(state["squared_slope"] / state["loss"] / 2))
    return float(state["curvature"].min())


def _is_numeric(estimator: Any) -> Array:
    levels, numeric = levels_of(estimator), np.ones(estimator.n_features_in_, bool)
    numeric[list(levels)] = False
    return np.repeat(numeric, widths(levels, len(numeric)))


def _count_if_suspect(
    estimator: Any, state: dict[str, Any], curvature: float, easing: float
) -> int:
    """Return how many columns feel the penalty, or zero if it plainly does no harm."""
    variances, n_rows = state["variance"][0], state["n_rows"]
    held = (variances > 0) & (variances * (curvature * _FELT) < _ALPHA)
    if not held.any():
        return 0
    kept = slice(None) if state["columns"] is None else state["columns"]
    if easing == 1:
        held &= (variances < 1) & _is_numeric(estimator)[kept]
        if _has_unit_rows(state):
            return 0
    n_held = int(np.count_nonzero(held))
    if not 0 < n_held * _BEYOND_CHANCE < n_rows:
        return 0
    squares = np.atleast_2d(estimator.coef_)[:, kept] ** 2
    # At the optimum the slope of the loss along a column is -alpha times its coefficient.
    pulls = _ALPHA**2 * squares[:, held] @ (1 / variances[held])
    is_significant = n_rows * pulls > _BEYOND_CHANCE * n_held * state["squared_slope"]
    is_large = _COLLINEARITY * pulls / curvature**2 > _HARM * squares @ variances
    return n_held if np.any(is_significant & is_large) else 0


def _is_still_suspect(dataset: Dataset, problem: Problem, model: Array, n_held: int) -> bool:
    """Repeat the score test with exact slopes and variances. Rare values mislead the first."""
    (means, variances), points = dataset.exact_moments, measured(dataset, problem, model)
    inverses = np.where(variances > 0, 1 / variances, 0.0)
    for point in points:
        slopes = point.gradient[:, :-1] - point.gradient[:, -1:] * means
        pull = np.sum(slopes**2 @ inverses)
        if dataset.n_rows * pull > _BEYOND_CHANCE * n_held * point.squared_slope:
            return True
    return False


def _has_unit_rows(state: dict[str, Any]) -> bool:
    """Such rows, as of TF-IDF, are scaled as the default expects. A few may be empty."""
    squared_length = state["variance"].sum() + np.vdot(state["mean"], state["mean"])
    return state["mean"].size >= _MANY_COLUMNS and bool(0.8 < squared_length < 1.1)


def _fitted(dataset: Dataset, problem: Problem, options: AutomaticOptions, start: Array) -> Array:
    solver = AutomaticSolver(dataset, problem, options._replace(tol=_ROUGH_TOL), start)
    deque(run_epochs([solver], _MOST_EPOCHS, History(_MOST_EPOCHS, 0), None), maxlen=0)
    return solver.model


def _gain_is_real(
    dataset: Dataset, problem: Problem, held: Array, better: Array, n_held: int
) -> bool:
    """Whether it is large, and far more than an F test or Wilks's theorem puts down to chance."""
    constant, before, after = (
        np.array([point.objective for point in measured(dataset, problem, model)])
        for model in (constant_model(dataset, problem), held, better)
    )
    weight, squared_weight = dataset.blocks.total(_weight_sums)
    spare_rows = weight**2 / squared_weight - n_held  # Kish's effective number of rows
    chance = np.maximum(after, 0.5) if problem.loss.targets == "sign" else after
    n_freed = n_held * len(held) / len(after)
    is_significant = (before - after) * spare_rows > (_BEYOND_CHANCE * n_freed + _FLUKE) * chance
    shares = np.where(is_significant, (before - after) / (constant - after), 0.0)
    return bool(shares.mean() > _HARM)


def _weight_sums(block: Block) -> Array:
    weights = block.weights if len(block.weights) else np.ones(len(block.y))
    return np.array([weights.sum(), weights @ weights])


def _message(estimator: Any, dataset: Dataset, change: Array, easing: float) -> str:
    """It holds no figures, so that Python shows it once however many fits give it."""
    opening = "The default penalty (alpha=1e-4) holds this model far back, because"
    variances, columns = dataset.column_variances, dataset.kept(np.arange(dataset.n_features))
    is_small = (variances < 1) & _is_numeric(estimator)[columns]
    worst = np.argmax(np.sum(change[:, :-1] ** 2, axis=0) * variances * is_small)
    if not is_small[worst] or _HARM * easing < _ALPHA:  # Standardising would not be enough.
        return (
            f"{opening} it is too strong for this loss in the units of the target y. "
            "Set penalty=None, or choose alpha with SGDRegressorCV."
        )
    names = vars(estimator).get("_X_columns")
    label = column_label(int(columns[worst]), names and SourceNames(names, levels_of(estimator)))
    return (
        f"{opening} {label} of X varies little in its units and needs a large coefficient. "
        "Set standardize=True, or penalty=None."
    )
