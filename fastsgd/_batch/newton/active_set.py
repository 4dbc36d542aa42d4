"""The proximal step of the L1 penalty in a metric, by an active-set method.

It is that of Osborne, Presnell and Turlach (2000), with many weights admitted or dropped at once.
Coordinate descent would crawl on collinear columns.
"""

import numpy as np

from fastsgd._batch.newton.active_factors import (
    Metric,
    UpdatedCholesky,
    UpdatedWoodbury,
    empty_factor,
)
from fastsgd._jit.compilation import Array

_FIRST_ADMISSION = 8
_TIE = 1e-10  # A slope within this share of its threshold is taken to equal it.
_ROUNDING = 16 * np.finfo(float).eps  # The error of a slope, as a share of the largest.
_REFINED, _MOST_REFINEMENTS = 1e3, 3  # A solve is repeated if it misses by so many such errors.
_ROUNDS_PER_COORDINATE = 10  # Only rounding could make the method go round in circles.


class MetricProx:
    """Minimises g . (v - w) + (v - w)' P (v - w) / 2 + sum(thresholds * |v|) over v.

    P is ``metric + diag(ridge)``. Where ``positive`` says so, v may not be negative. If P is
    singular, the weights with a kink that are not zero have independent columns, and those
    without one move as little as they can. Each call starts from the last answer.
    """

    is_solved = True  # False if the last call ran out of rounds.
    _factor: UpdatedCholesky | UpdatedWoodbury
    _signs: Array  # Those that the active weights must keep; zero if they have no kink.
    _null_moves: Array  # An orthonormal basis of the moves of such weights that P does not feel.

    def __init__(
        self,
        metric: Metric,
        guess: Array,
        ridge: Array | None = None,
        positive: Array | bool = False,
    ) -> None:
        self._metric, self._point, self._positive = metric, guess.copy(), positive
        self._ridge = np.zeros(len(guess)) if ridge is None else ridge
        self._is_free = np.empty(0, bool)  # Whether a weight has no kink.

    def __call__(self, start: Array, gradient: Array, thresholds: Array) -> Array:
        """Settle the active weights, admit the steepest others, and repeat until none is left."""
        is_free = (thresholds == 0) & ~np.asarray(self._positive)
        if not np.array_equal(is_free, self._is_free):
            self._factor_support(is_free)
        point, self._thresholds = self._point, thresholds
        rounding = _ROUNDING * np.abs(gradient).max(initial=0.0)
        least_slopes = thresholds * (1 + _TIE) + rounding
        admitted, room, is_barred = np.empty(0, np.intp), len(point), is_free
        slopes = gradient + self._times(point - start)
        for _ in range(_ROUNDS_PER_COORDINATE * len(point)):
            self._settle(slopes, rounding)
            if len(admitted):
                # Where few of the last newcomers stayed, more of them would be wasted work.
                room = 2 * int(np.count_nonzero(point[admitted]))
                # If none did, their slopes were rounding, until the point moves again.
                is_barred = is_free if room else is_barred | np.isin(range(len(point)), admitted)
            room = max(_FIRST_ADMISSION, min(room, len(self._factor.active) // 2))
            excess = np.where(self._positive, -slopes, np.abs(slopes)) - least_slopes
            excess[self._factor.active] = 0.0
            violated = np.flatnonzero((excess > 0) & ~is_barred)
            self.is_solved = not len(violated)
            if self.is_solved:
                break
            admitted = self._admit(violated[np.argsort(-excess[violated])[:room]], slopes)
        return point - self._null_moves @ ((point - start) @ self._null_moves)

    def adopt_factor(self, other: "MetricProx", places: Array) -> None:
        """Save factoring the guess, if it is the other's answer and neither has a ridge.

        ``places`` says where the other's coordinates are here. Those at zero may be absent.
        """
        factor = other._factor
        is_plain = not (self._ridge.any() or other._ridge.any() or other._null_moves.size)
        if is_plain and isinstance(factor, UpdatedCholesky) and other._point[factor.active].all():
            factor.renumber(self._metric, places)
            self._factor, self._null_moves = factor, np.zeros((len(self._point), 0))
            self._is_free = np.isin(range(len(self._point)), places[other._is_free])
            self._signs = np.sign(self._point) * ~self._is_free

    def _factor_support(self, is_free: Array) -> None:
        """Factor the free weights, then the others of the guess. Dependent ones go to zero."""
        point, self._is_free = self._point, is_free
        self._factor = empty_factor(self._metric, self._ridge)
        self._null_moves = np.zeros((len(point), 0))
        if len(dependent := self._factor.append_all(np.flatnonzero(is_free))):
            directions = self._cholesky.null_directions(dependent)[0]
            self._null_moves = np.linalg.qr(directions)[0] * is_free[:, None]
            point -= directions @ (point[dependent] / directions[dependent].diagonal())
        point[self._factor.append_all(np.flatnonzero(point * ~is_free))] = 0.0
        self._signs = np.sign(point) * ~is_free

    @property
    def _cholesky(self) -> UpdatedCholesky:
        """The factor, once it has refused a coordinate. The other kind takes them all."""
        assert isinstance(self._factor, UpdatedCholesky)
        return self._factor

    def _times(self, move: Array) -> Array:
        return self._metric.times(move) + self._ridge * move

    def _admit(self, candidates: Array, slopes: Array) -> Array:
        """Make some of the candidates active. Return those that have had their chance."""
        self._signs[candidates] = -np.sign(slopes[candidates])
        size = len(self._factor.active)
        if len(self._factor.append(candidates)) < len(candidates):
            return self._factor.active[size:]
        self._exchange(candidates, slopes)
        return candidates

    def _settle(self, slopes: Array, rounding: float) -> None:
        """Descend, again if a nearly singular factor has left errors, and update the slopes.

        Slopes made afresh would show the point's own rounding, which the next round would chase.
        """
        residual = (slopes + self._thresholds * self._signs)[self._factor.active]
        for _ in range(_MOST_REFINEMENTS):
            slopes += self._times(self._descend(residual))
            residual = (slopes + self._thresholds * self._signs)[self._factor.active]
            if not np.any(np.abs(residual) > _REFINED * rounding):
                return

    def _descend(self, residual: Array) -> Array:
        """Go to the minimum for the present signs, dropping what reaches zero. Return the move."""
        factor, point, move = self._factor, self._point, np.zeros(len(self._point))
        while len(active := factor.active):
            here, step = point[active], -factor.solve(residual)
            crossing = (here + step) * self._signs[active] < 0
            if not crossing.any():
                point[active] += step
                move[active] += step
                break
            leaving = crossing & (here == 0)  # Newcomers that head the wrong way.
            if not leaving.any():
                step, change = self._best_clipped(here, step, crossing, residual)
                point[active] += step
                move[active] += step
                leaving, residual = crossing & (point[active] == 0), residual + change
            factor.drop(np.flatnonzero(leaving))
            residual = residual[~leaving]
        return move

    def _best_clipped(
        self, here: Array, step: Array, crossing: Array, residual: Array
    ) -> tuple[Array, Array]:
        """Try stopping at the first zero and at later ones, holding weights that got to zero.

        Returns the best of those moves, and how it changes the residual. The step's own change is
        minus the residual, so only what is held back takes products.
        """
        places = np.flatnonzero(crossing)
        reach = -here[places] / step[places]
        lengths = np.append(np.sort(reach)[2 ** np.arange(len(places).bit_length()) - 1], 1.0)
        held = np.minimum(reach - lengths[:, None], 0.0) * step[places]
        values = (lengths - lengths**2 / 2) * (residual @ step)
        values += (1 - lengths) * (held @ residual[places]) + self._factor.bends(places, held) / 2
        best = np.argmin(values)
        move, change = lengths[best] * step, -lengths[best] * residual
        stopped = places[reach <= lengths[best]]
        move[stopped] = -here[stopped]
        if held[best].any():
            change += self._factor.times(places, held[best])
        return move, change

    def _exchange(self, candidates: Array, slopes: Array) -> None:
        """Admit a weight whose column the active ones all but span, for the first to reach zero.

        If they do span it, the move changes the L1 term alone. Any other slope is then rounding.
        """
        factor, point, active = self._cholesky, self._point, self._factor.active
        directions, remainders = factor.null_directions(candidates)
        directions *= self._signs[candidates]
        curvatures = np.sum(remainders**2, axis=0)
        is_null, savings = (
            curvatures <= self._metric.root.null_curvature,
            -(self._thresholds * self._signs) @ directions,
        )
        tie = _TIE * self._thresholds[active].max(initial=0.0)
        savings = np.where(is_null, savings - tie, savings - slopes @ directions)
        best = int(np.argmax(savings))
        if not savings[best] > 0:
            return
        direction = directions[:, best]
        shrinking, reach = (self._signs * direction)[active] < 0, np.full(len(active), np.inf)
        reach[shrinking] = -point[active[shrinking]] / direction[active[shrinking]]
        if not is_null[best] and savings[best] / curvatures[best] < reach.min(initial=np.inf):
            factor.append_all(candidates)  # The minimum comes first, so they need not exchange.
            return
        leaving = np.argmin(reach, keepdims=True)
        factor.drop(leaving)
        if len(factor.append_all(candidates[[best]])):  # The pivot was rounding, so undo it.
            lost = np.isin(range(len(point)), factor.append_all(active[leaving]))
            slopes -= self._times(point * lost)
            point[lost] = 0.0
            return
        point += reach[leaving] * direction
        slopes += self._times(reach[leaving] * direction)
        point[active[leaving]] = 0.0
