"""The proximal step of the L1 penalty, in the metric of a preconditioner."""

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from fastsgd.compilation import Array

_JITTER = 1e-12
_FIRST_ADMISSION = 8


def soft_threshold(values: Array, thresholds: Array | float) -> Array:
    return values - np.clip(values, -thresholds, thresholds)


class MetricProx:
    """Minimises g . (v - w) + (v - w)' P (v - w) / 2 + sum(thresholds * |v|) over v.

    An active-set method: coordinate descent would crawl on collinear columns.
    ``P`` has a diagonal of about one. Each call starts from the last answer.
    """

    def __init__(self, metric: Array, guess: Array | None = None) -> None:
        jitter = _JITTER * max(1.0, len(metric) / 100)
        self._metric = metric + jitter * np.eye(len(metric))
        self._last = guess
        self._factored: tuple[bytes, tuple[Array, bool]] | None = None

    def __call__(self, start: Array, gradient: Array, thresholds: Array) -> Array:
        point = start.copy() if self._last is None else self._last.copy()
        signs = np.sign(point)
        for attempt in range(50 + len(point)):
            before = point.copy()
            slopes = self._settle(
                point, signs, gradient + self._metric @ (point - start), thresholds
            )
            pull = np.where(signs == 0, np.abs(slopes) - thresholds * (1 + 1e-10), 0.0)
            # Admitting few at a time keeps the active columns independent when rows are few.
            room = max(_FIRST_ADMISSION, np.count_nonzero(signs) // 2)
            admitted = np.argsort(-pull)[: min(room, np.count_nonzero(pull > 0))]
            if not len(admitted) or (attempt and np.array_equal(point, before)):
                break
            signs[admitted] = -np.sign(slopes[admitted])
        self._last = point
        return point

    def _settle(self, point: Array, signs: Array, slopes: Array, thresholds: Array) -> Array:
        """Move to the minimum among points of these signs, dropping what reaches zero."""
        while (active := np.flatnonzero(signs)).size:
            residual = (slopes + thresholds * signs)[active]
            step = -self._solve(active, residual)
            here = point[active]
            crossing = (here + step) * signs[active] < 0
            if np.any(refused := crossing & (here == 0)):
                signs[active[refused]] = 0
                continue
            if crossing.any():
                step = self._best_clipped(active, here, step, crossing, residual)
            point[active] += step
            slopes = slopes + step @ self._metric[active]
            if not crossing.any():
                break
            signs[point == 0] = 0
        return slopes

    def _best_clipped(
        self, active: Array, here: Array, step: Array, crossing: Array, residual: Array
    ) -> Array:
        """Try stopping at the first zero and at later ones, holding weights that got to zero."""
        reach = np.full(len(step), np.inf)
        reach[crossing] = -here[crossing] / step[crossing]
        ranks = 2 ** np.arange(int(crossing.sum()).bit_length()) - 1
        lengths = np.append(np.sort(reach)[ranks], 1.0)[:, None]
        moves = np.where(reach <= lengths, -here, lengths * step)
        bends = np.sum(moves @ self._metric[np.ix_(active, active)] * moves, axis=1)
        return moves[np.argmin(moves @ residual + bends / 2)]

    def _solve(self, active: Array, residual: Array) -> Array:
        if self._factored is None or self._factored[0] != active.tobytes():
            factor = cho_factor(self._metric[np.ix_(active, active)], check_finite=False)
            self._factored = active.tobytes(), factor
        return cho_solve(self._factored[1], residual, check_finite=False)
