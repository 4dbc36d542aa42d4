"""An automatic penalty for online Newton steps: that with the highest evidence (MacKay, 1992).

The running quadratic stands for the rows. The ridge is a number of rows at each column's scale:
its standard deviation, over the root of its share of non-zeros.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, cholesky

from fastsgd._jit.compilation import Array
from fastsgd._objective.penalty import Penalty
from fastsgd._online.newton.factor import root_of, set_root
from fastsgd._online.newton.kernel import (
    FACTOR,
    KINK,
    LASSO,
    MINIMUM,
    MODEL,
    NON_ZEROS,
    RIDGE,
    SQUARES,
    STATS,
)
from fastsgd._online.terms import (
    CURVATURE,
    MEMORY,
    SQUARED_SLOPE,
    WEIGHT,
    OnlineRule,
)

# Rows of prior for each column. At this many, the signal is a tenth of the noise.
_STRONGEST = 10.0
_RESOLUTION = 1e-14  # What rounding leaves of an eigenvalue or a sum, as a share of the largest.
_STEP = 10**0.25  # between the ridges that are tried
_LASSO_ERRORS = 2.0  # A weight within this many standard errors of zero is dropped.
_FIRST_RIDGE = 0.3  # rows for each non-zero of a row, while there is little evidence
# For other losses than the squared, the quadratic holds only near the model. So a choice keeps
# this share of the last ridge. And as separable classes have wide standard errors, the lasso may
# cost only this share of what the model gains.
_KEPT_RIDGE, _LASSO_COST = 2 / 3, 0.1


class _Quadratic(NamedTuple):
    """In scaled columns. ``model`` is its minimum under ``old_ridge``; ``gram`` lacks that."""

    gram: Array
    model: Array
    old_ridge: Array
    noise: float | None  # None if it is to be estimated along with the ridge


def choose_penalty(state: Array, rule: OnlineRule, mix: Penalty) -> None:
    """Replace the penalty in a state, and move its model to the new minimum."""
    stats, used = state[STATS], np.flatnonzero(state[SQUARES, : len(state) - FACTOR])
    curvature = stats[KINK if rule.kinked else CURVATURE]
    if not (len(used) and stats[SQUARED_SLOPE] * curvature > 0):
        return
    diagonal, counts = curvature * state[SQUARES, used], state[NON_ZEROS, used]
    scale = np.sqrt(diagonal / np.maximum(counts, 1.0))
    root, model = root_of(state)[:, used] / scale, state[MODEL, used] * scale
    gram, old_ridge = root.T @ root, state[RIDGE, used] / scale**2
    rounding = _RESOLUTION * np.trace(gram)
    gram[np.diag_indices(len(used))] += rounding - old_ridge

    ridge = _FIRST_RIDGE * counts.sum() / stats[MEMORY]
    if mix.l1 or stats[MEMORY] > len(used) / 2:
        noise = stats[WEIGHT] / stats[MEMORY] * stats[SQUARED_SLOPE] / curvature
        quadratic = _Quadratic(gram, model, old_ridge, None if rule.quadratic else noise)
        weakest = rounding if rule.quadratic else _KEPT_RIDGE * np.median(old_ridge) or ridge
        ridge, noise, best = _by_evidence(quadratic, weakest, stats, rule)
    if mix.l1:  # A weight that is far from zero loses little: the adaptive lasso (Zou, 2006).
        error = _LASSO_ERRORS * np.sqrt(noise)
        if not rule.quadratic:
            error = min(error, np.sqrt(_LASSO_COST * (model @ gram @ model) / len(used)))
        state[LASSO, used] = mix.l1 * error * np.fmin(np.sqrt(diagonal), error * scale / abs(best))

    ridge *= mix.l2
    gram[np.diag_indices(len(used))] += ridge
    upper, gradient = cholesky(gram, check_finite=False), (ridge - old_ridge) * model
    model -= cho_solve((upper, False), gradient, check_finite=False)
    state[MODEL, used], state[RIDGE, used] = model / scale, ridge * scale**2
    stats[MINIMUM] = max(stats[MINIMUM] + model @ gradient, _RESOLUTION * stats[MINIMUM])
    set_root(state, used, upper * scale)


def _by_evidence(
    quadratic: _Quadratic, weakest: float, stats: Array, rule: OnlineRule
) -> tuple[float, float, Array]:
    """Return the best ridge, with its noise and its model."""
    gram, model, old_ridge, noise = quadratic
    steps = np.log(_STRONGEST * len(model) / weakest) / np.log(_STEP)
    ridges = weakest * _STEP ** np.arange(max(steps, 1))[:, None]
    values, vectors = np.linalg.eigh(gram)
    gradients = ridges * (model @ vectors) - (old_ridge * model) @ vectors
    models = model @ vectors - gradients / (values + ridges)
    changes = np.vecdot(models, gradients)  # in twice the minimum
    if noise is None:
        freedom = max(stats[MEMORY] - rule.fit_intercept, 1.0)
        noises = np.maximum(stats[MINIMUM] + changes, _RESOLUTION * stats[MINIMUM]) / freedom
        misfits = freedom * np.log(noises)
    else:
        noises, misfits = np.full(len(ridges), noise), changes / noise
    best = np.argmin(misfits + np.log1p(values / ridges).sum(axis=1))
    return ridges[best, 0], noises[best], vectors @ models[best]
