"""Telling whether a caller's own model is at a minimum, and taking it the last of the way.

Both rest on C, the mean outer product of the rows' gradients (Berndt, Hall, Hall and Hausman,
1974). The score statistic g' C^-1 g of the mean gradient g does not depend on the units of the
parameters or of the loss. For least squares it is about the share of the loss still to be gained.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from scipy import optimize

from fastsgd._jit.compilation import Array
from fastsgd._sgd.examples import Examples, Measurement

MOST_CORRELATED = 512  # For more parameters, C is taken as diagonal.
_MOST_PROBED = 32  # For more, a few evaluations for each parameter would outweigh the descent.
_SWEEPS = 3  # enough for amplitudes and offsets to come to their sizes
_SAMPLE_ROWS = 2048  # They show the correlations, and the typical loss.
_RIDGE = 1e-12  # Weaker directions of the correlation matrix are rounding.
_ROUND_PASSES = 100  # After so many, C has changed enough to be worth measuring again.


def _sample(examples: Examples) -> Array:
    if examples.n_rows <= _SAMPLE_ROWS:
        return np.arange(examples.n_rows)
    return np.random.default_rng(0).integers(examples.n_rows, size=_SAMPLE_ROWS)


@np.errstate(all="ignore")
def natural_units(start: Array, measured: Measurement) -> Array:
    """Return, for each parameter, a move that is unlikely to be too long.

    That is the move that would use up the loss of a typical row (Polyak, 1969), or the
    parameter's own size if less. At zero there is no such limit, so it takes a thousandth.
    """
    polyak, sizes = _polyak_moves(measured), np.abs(start.ravel())
    units = np.where(sizes > 0, np.fmin(sizes, polyak), 1e-3 * polyak)
    return np.where(np.isfinite(units), units, 1e-3)


def _polyak_moves(measured: Measurement) -> Array:
    moves = abs(measured.loss) * measured.sizes / measured.squares
    return np.where(moves > 0, moves, np.nan)


@np.errstate(all="ignore")
def with_linear_parts_solved(examples: Examples, start: Array, measured: Measurement) -> Array:
    """Move each parameter in which the loss is a parabola to its lowest point, on a sample.

    While an amplitude is far off, descent drives the other parameters astray to make up for it.
    """
    params, rows, moves = start.flatten(), _sample(examples), _polyak_moves(measured)

    def loss_with(j: int, change: float) -> float:
        moved = params.copy()
        moved[j] += change
        with suppress(Exception):  # The function may refuse what no descent would reach.
            return examples.mean_loss(moved, rows)
        return math.nan

    for j in [*np.flatnonzero(np.isfinite(moves))] * _SWEEPS if len(params) <= _MOST_PROBED else []:
        low, middle, high = np.array([loss_with(j, side * moves[j]) for side in (-1, 0, 1)])
        slope, curvature = (high - low) / 2, high - 2 * middle + low
        change, gain = -moves[j] * slope / curvature, slope**2 / (2 * curvature)
        # Half way there, a parabola has made three quarters of its gain.
        gains = [middle - loss_with(j, share * change) for share in (0.5, 1)]
        if gain > 0 and np.allclose(gains, [0.75 * gain, gain], rtol=1e-3, atol=0):
            params[j] += change
    return params.reshape(start.shape)


class _Whitener:
    """A matrix W with W W' = C^-1, or with the inverse of C's diagonal."""

    def __init__(self, examples: Examples, params: Array, squares: Array, is_full: bool) -> None:
        self._scales = np.divide(1, np.sqrt(squares), np.zeros(len(squares)), where=squares > 0)
        self._rotation = None
        if is_full:
            rows = _sample(examples)
            gradients = np.zeros((len(rows), *examples.shape))
            for row, gradient in zip(rows, gradients, strict=True):
                examples.loss_of(row, params.reshape(examples.shape), gradient)
            columns = gradients.reshape(len(rows), -1)
            columns /= np.where(columns.any(axis=0), np.linalg.norm(columns, axis=0), 1.0)
            correlations = np.nan_to_num(columns.T @ columns)
            np.fill_diagonal(correlations, 1.0)
            values, vectors = np.linalg.eigh(correlations)
            self._rotation = vectors / np.sqrt(np.maximum(values, _RIDGE))

    def move(self, step: Array) -> Array:
        return self._scales * (step if self._rotation is None else self._rotation @ step)

    def slope(self, gradient: Array) -> Array:
        scaled = self._scales * gradient
        return scaled if self._rotation is None else scaled @ self._rotation


@np.errstate(all="ignore")
def score_statistic(examples: Examples, params: Array, measured: Measurement) -> float:
    whitener = _Whitener(examples, params, measured.squares, params.size <= MOST_CORRELATED)
    return float(np.sum(whitener.slope(measured.gradient) ** 2))


@np.errstate(all="ignore")
def least_statistic_nearby(
    examples: Examples, params: Array, measured: Measurement, tol: float
) -> float:
    """Return the least statistic of a mixture of the gradients around ``params``.

    At a kink, or where all rows fit exactly, the statistic stays large however near the minimum
    is. But the gradients around it cancel (Burke, Lewis and Overton, 2005).
    """
    if params.size > _MOST_PROBED:
        return math.inf
    # Such a move changes a smooth loss by well under tol, or is in the last digits that count.
    radius = math.sqrt(tol) / 10 * natural_units(params, measured) + 1e-7 * np.abs(params.ravel())
    # Whitened directions also find the thin wedges between kinks that are nearly parallel.
    directions = np.random.default_rng(0).normal(size=(4 * params.size + 8, params.size))
    shifts = np.array([*map(_Whitener(examples, params, measured.squares, True).move, directions)])
    shifts /= np.abs(shifts / radius).max(axis=1, keepdims=True)
    points = params.ravel() + np.vstack([shifts, -shifts])
    nearby = [examples.measure(point) for point in points]
    whitener = _Whitener(examples, points[0], np.mean([m.squares for m in nearby], axis=0), True)
    slopes = np.array([whitener.slope(m.gradient) for m in nearby]).T
    if not np.isfinite(slopes).all():
        return math.inf
    mixture, _ = optimize.nnls(
        np.vstack([slopes, np.ones(len(nearby))]), np.eye(len(slopes) + 1)[-1]
    )
    return float(np.sum((slopes @ mixture / mixture.sum()) ** 2))


class _RoundEnded(Exception):
    pass


class QuasiNewton:
    """L-BFGS on all rows (Liu and Nocedal, 1989), in coordinates in which C is the identity.

    ``on_pass`` gets the best loss after each pass, and returns whether another is allowed.
    """

    def __init__(self, examples: Examples, start: Array, on_pass: Callable[[float], bool]) -> None:
        self._examples, self._on_pass, self._may_go_on = examples, on_pass, True
        self.params, self.measured = start.flatten(), examples.measure(start)

    @np.errstate(all="ignore")
    def run(self, tol: float) -> None:
        """Descend until the statistic is small, or neither form of C leads further down."""
        is_small = self.params.size <= MOST_CORRELATED
        # With the full C, the last digits of a smooth loss take only a pass or two.
        goal, forms = (tol**2, [True, False]) if is_small else (tol, [False])
        n_stalled = 0
        while self._may_go_on and n_stalled < len(forms):
            if (statistic := score_statistic(self._examples, self.params, self.measured)) <= goal:
                break
            before = self.measured.loss
            with suppress(_RoundEnded):
                self._round(forms[0], goal)
            least_gain = tol * abs(before) if statistic <= tol else 0.0
            n_stalled = 0 if self.measured.loss < before - least_gain else n_stalled + 1
            forms.reverse()  # Far from a minimum, the full C can mislead.

    def _round(self, is_full: bool, goal: float) -> None:
        origin, first = self.params, self.measured
        whitener = _Whitener(self._examples, origin, first.squares, is_full)
        slope = whitener.slope(first.gradient)
        # L-BFGS begins with a step of length one: Newton's, if the Hessian is C over the loss.
        unit = (abs(first.loss) or 1.0) * float(np.linalg.norm(slope))
        gain = unit * float(np.linalg.norm(slope))
        if not 0 < gain < math.inf:
            return

        def objective(step: Array) -> tuple[float, Array]:
            if not step.any():
                return 0.0, slope * (unit / gain)
            params = origin + unit * whitener.move(step)
            measured = self._examples.measure(params)
            is_finite = math.isfinite(measured.loss + measured.squares.sum())
            if is_best := is_finite and measured.loss < self.measured.loss:
                self.params, self.measured = params, measured
            self._may_go_on, whitened = (
                self._on_pass(self.measured.loss),
                whitener.slope(measured.gradient),
            )
            if not self._may_go_on or (is_best and whitened @ whitened <= goal / 2):
                raise _RoundEnded
            rise = (measured.loss - first.loss) / gain
            # The line search backs away from a modest rise, but not from a huge or infinite one.
            if not (is_finite and rise < 1):
                return 1.0, np.zeros(len(step))
            return rise, whitened * (unit / gain)

        options = {"maxfun": _ROUND_PASSES, "ftol": 0, "gtol": 0, "maxls": 40}
        optimize.minimize(
            objective, np.zeros(len(origin)), jac=True, method="L-BFGS-B", options=options
        )
