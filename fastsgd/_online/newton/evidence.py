"""An automatic penalty for online Newton steps: that with the highest evidence (MacKay, 1992).

The running quadratic stands for the rows. The ridge is a number of rows at each column's scale:
its standard deviation, over the root of its share of non-zeros.
"""

import numpy as np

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
# For other losses than the squared, the quadratic holds only near the model. So the ridge starts
# from these rows for each non-zero of a row, and a choice keeps this share of it. The lasso may
# cost this share of what the model gains, since separable classes have wide standard errors.
_FIRST_RIDGE, _KEPT_RIDGE, _LASSO_COST = 0.3, 2 / 3, 0.1


def choose_penalty(state: Array, rule: OnlineRule, mix: Penalty) -> None:
    """Replace the penalty in a state, and move its model to the new minimum."""
    stats, used = state[STATS], np.flatnonzero(state[SQUARES, : len(state) - FACTOR])
    curvature = stats[KINK if rule.kinked else CURVATURE]
    if not (len(used) and stats[SQUARED_SLOPE] * curvature > 0):
        return
    diagonal, counts = curvature * state[SQUARES, used], state[NON_ZEROS, used]
    scale = np.sqrt(diagonal / np.maximum(counts, 1.0))
    root, model = root_of(state)[:, used] / scale, state[MODEL, used] * scale
    old_ridge = state[RIDGE, used] / scale**2
    values, vectors = np.linalg.eigh(root.T @ root - np.diag(old_ridge))
    values = np.maximum(values, _RESOLUTION * max(values[-1], old_ridge.max()))
    along, old_gradient = model @ vectors, (old_ridge * model) @ vectors

    def solved(ridge: Array | float) -> tuple[Array, Array]:
        """Return the model along the eigenvectors, and the change in twice the minimum."""
        gradient = ridge * along - old_gradient
        moved = along - gradient / (values + ridge)
        return moved, np.vecdot(moved, gradient)

    weakest = _RESOLUTION * values[-1]
    if not rule.quadratic:
        weakest = _KEPT_RIDGE * np.median(old_ridge) or _FIRST_RIDGE * counts.sum() / stats[MEMORY]
    steps = np.log(_STRONGEST * len(used) / weakest) / np.log(_STEP)
    ridges = weakest * _STEP ** np.arange(max(steps, 1))[:, None]
    models, changes = solved(ridges)
    if rule.quadratic:  # The noise is estimated along with the ridge.
        freedom = max(stats[MEMORY] - rule.fit_intercept, 1.0)
        noises = np.maximum(stats[MINIMUM] + changes, _RESOLUTION * stats[MINIMUM]) / freedom
        misfits = freedom * np.log(noises)
    else:
        noise = stats[WEIGHT] / stats[MEMORY] * stats[SQUARED_SLOPE] / curvature
        noises, misfits = np.full(len(ridges), noise), changes / noise
    best = np.argmin(misfits + np.log1p(values / ridges).sum(axis=1))

    if mix.l1:  # A weight that is far from zero loses little: the adaptive lasso (Zou, 2006).
        error = _LASSO_ERRORS * np.sqrt(noises[best])
        if not rule.quadratic:
            error = min(error, np.sqrt(_LASSO_COST * np.mean(values * along**2)))
        sizes = np.abs(vectors @ models[best]) / scale
        state[LASSO, used] = mix.l1 * error * np.fmin(np.sqrt(diagonal), error / sizes)
    ridge = mix.l2 * ridges[best, 0]
    moved, change = solved(ridge)
    state[MODEL, used], state[RIDGE, used] = vectors @ moved / scale, ridge * scale**2
    stats[MINIMUM] = max(stats[MINIMUM] + change, _RESOLUTION * stats[MINIMUM])
    set_root(state, used, np.linalg.qr(np.sqrt(values + ridge)[:, None] * vectors.T, "r") * scale)
