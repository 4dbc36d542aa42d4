"""The proximal step of the L1 penalty, in the metric of a preconditioner."""

import numpy as np
from scipy.linalg import cho_solve, lapack

from fastsgd._batch.newton.proximal_kernels import drop_columns
from fastsgd._jit.compilation import Array

_FIRST_ADMISSION = 8
_MOST_DELETIONS = 32  # Each takes O(d^2) scalar steps; more cost as much as factoring anew.
_LEAST_PIVOT = 1e-4  # Below it a Cholesky factor has lost half of its digits.


class MetricProx:
    """Minimises g . (v - w) + (v - w)' P (v - w) / 2 + sum(thresholds * |v|) over v.

    Where ``positive`` says so, v may not be negative.

    An active-set method: coordinate descent would crawl on collinear columns.
    ``P = root' root`` is definite, with a diagonal of about one. If it is nearly
    singular, only the root holds enough digits. Each call starts from the last answer.
    """

    def __init__(self, root: Array, nearly_singular: bool, guess: Array | None = None) -> None:
        self._root, self._metric, self._nearly_singular = root, root.T @ root, nearly_singular
        self._last = guess
        self._factored, self._factor = np.empty(0, np.intp), np.empty((0, 0))

    def __call__(
        self, start: Array, gradient: Array, thresholds: Array, positive: Array | bool = False
    ) -> Array:
        point = start.copy() if self._last is None else self._last.copy()
        signs, admitted, room = np.sign(point), np.empty(0, np.intp), len(point)
        for attempt in range(50 + len(point)):
            before = point.copy()
            slopes = self._settle(point, signs, gradient + self._times(point - start), thresholds)
            pull = np.where(positive, -slopes, np.abs(slopes)) - thresholds * (1 + 1e-10)
            pull[signs != 0] = 0.0
            # Admitting few keeps the active columns independent when rows are few. If most of
            # the last were dropped again, the active columns are about as many as can be.
            if attempt:
                room = 2 * int(np.count_nonzero(signs[admitted]))
            room = max(_FIRST_ADMISSION, min(room, int(np.count_nonzero(signs)) // 2))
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
                step = self._best_clipped(here, step, crossing, residual)
            move = np.zeros(len(point))
            move[active] = step
            point += move
            slopes = slopes + self._times(move)
            if not crossing.any():
                break
            signs[point == 0] = 0
        return slopes

    def _best_clipped(self, here: Array, step: Array, crossing: Array, residual: Array) -> Array:
        """Try stopping at the first zero and at later ones, holding weights that got to zero."""
        reach = np.full(len(step), np.inf)
        reach[crossing] = -here[crossing] / step[crossing]
        ranks = 2 ** np.arange(int(crossing.sum()).bit_length()) - 1
        lengths = np.append(np.sort(reach)[ranks], 1.0)[:, None]
        moves = np.where(reach <= lengths, -here, lengths * step)
        bends = np.sum((self._factor @ moves.T) ** 2, axis=0)
        return moves[np.argmin(moves @ residual + bends / 2)]

    def _times(self, vector: Array) -> Array:
        return (
            (self._root @ vector) @ self._root if self._nearly_singular else self._metric @ vector
        )

    def _solve(self, active: Array, residual: Array) -> Array:
        gone = np.flatnonzero(~np.isin(self._factored, active))
        if len(self._factored) - len(gone) == len(active) and len(gone) <= _MOST_DELETIONS:
            drop_columns(self._factor, gone)
            self._factor = np.ascontiguousarray(self._factor[: len(active), : len(active)])
        else:
            self._factor = np.ascontiguousarray(self._factor_of(active))
        self._factored = active
        return cho_solve((self._factor.T, True), residual, check_finite=False)

    def _factor_of(self, active: Array) -> Array:
        lower, failed = lapack.dpotrf(
            self._metric[active][:, active].T, lower=True, overwrite_a=True
        )
        if failed or (self._nearly_singular and lower.diagonal().min() < _LEAST_PIVOT):
            return np.asarray(np.linalg.qr(self._root[:, active], mode="r"))
        return lower.T
