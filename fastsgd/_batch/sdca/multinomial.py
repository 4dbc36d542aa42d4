"""SDCA for all classes of the multinomial loss (Shalev-Shwartz and Zhang, 2016).

It keeps one number for each row and class, and one copy of the weights. As for one output, the
intercepts are held near a centre that follows them, and cut slopes prove the gap.
"""

import math
from dataclasses import replace

import numpy as np
import scipy.sparse as sp
from scipy.special import entr

from fastsgd._batch.newton.preconditioners.base import inverse_or_zero
from fastsgd._batch.options import Method, Verdict
from fastsgd._batch.sdca.group import LOGISTIC_INTERCEPT_STEP
from fastsgd._batch.sdca.metric import HEAD_SHARE
from fastsgd._batch.sdca.multinomial_kernel import ABSENT, CONJUGATE, LOSS, multinomial_sweep
from fastsgd._batch.sdca.solver import CUT_PER_EPOCH, MOST_PASSES_PER_EPOCH, SKIPPED_SHARE
from fastsgd._jit.compilation import Array
from fastsgd._jit.lanes import padded, padded_zeros
from fastsgd._jit.matrices import NO_VALUES
from fastsgd._jit.threads import rows_in_cache, rows_per_call
from fastsgd._objective.datafit import Multinomial
from fastsgd._objective.objective import Objective
from fastsgd._objective.passes import Task
from fastsgd._objective.tolerance import EPSILON, Tolerance
from fastsgd.losses import MULTINOMIAL


class MultinomialSDCA:
    """An epoch is some sweeps over all rows, and one that only measures."""

    method, rate, moments, duals = Method.SDCA, 1.0, None, None

    def __init__(self, objective: Objective, tolerance: Tolerance, seed: int) -> None:
        dataset, penalty = objective.dataset, objective.penalty
        self._table = table = dataset.table
        self._objective, self._tolerance = objective, tolerance
        self._generator, count = table.generator(seed), dataset.n_outputs
        shares = table.shares(slice(0, dataset.n_rows), 1 / dataset.targets.weight)
        self._shares, self._rows = shares, np.flatnonzero(shares)
        steps = inverse_or_zero(penalty.l2)
        self._steps, self._lengths = padded(steps), table.lengths(np.arange(len(shares)), steps)
        step = max(HEAD_SHARE * shares @ self._lengths, LOGISTIC_INTERCEPT_STEP * len(shares))
        self._intercept_step = float(step * penalty.free[-1])
        shape = (dataset.width, count) if dataset.sparse else (count, dataset.width)
        self._coef = padded_zeros(*shape)
        self._weights = self._coef[:, : shape[1]].T if dataset.sparse else self._coef[:, : shape[1]]
        self._padded_duals, self._losses = (
            padded_zeros(len(shares), count),
            np.zeros((len(shares), 2)),
        )
        self._padded_intercepts = np.full(self._padded_duals.shape[1], ABSENT)
        self._duals, self._intercepts = (
            self._padded_duals[:, :count],
            self._padded_intercepts[:count],
        )
        self._intercepts[:] = tolerance.baseline.intercepts
        self._centre = self._intercepts.copy()
        self.objective = self.constant_loss = self.gap = tolerance.constant_loss
        self.verdict, self.n_passes = Verdict.GO_ON, 0.0

    def start(self, model: Array | None) -> None:
        """Begin at the slopes of a model, which imply that model if it is the optimum."""
        if model is None:
            return
        self._intercepts[:] = self._centre[:] = model[:, -1]
        design, datafit = self._table.design, Multinomial(MULTINOMIAL, 0, 1.0)
        multiply, count = design.multiplier(model), len(model)
        sums, step = design.column_sums(count, count), rows_in_cache(count)
        for rows in np.split(self._rows, range(step, len(self._rows), step)):
            slopes = datafit.terms(
                replace(self._table, weights=NO_VALUES), rows, multiply(rows)
            ).slopes
            self._duals[rows] = slopes.T
            sums.add(rows, slopes * self._shares[rows])
            slopes[self._table.y[rows], np.arange(len(rows))] += 1
            self._losses[rows, CONJUGATE] = -entr(np.maximum(slopes, 0.0)).sum(axis=0)
        self._weights[:] = sums.total() * -self._steps[: design.width]
        # Slopes that are far off imply a wild model. The dual is then higher at a share of them.
        rise, bend = -self._shares @ self._losses[:, CONJUGATE], 2 * self._penalty()
        kept = 1.0 if rise >= bend else rise / bend if rise > 0 else 0.0
        for values in (self._duals, self._losses, self._coef):
            values *= kept
        if self._intercept_step:
            self._intercepts -= self._intercept_step * (self._shares @ self._duals)

    def _penalty(self) -> float:
        return np.einsum("kj,kj->j", self._weights, self._weights) @ self._objective.penalty.l2 / 2

    @property
    def model(self) -> Array:
        model = self._weights.copy()
        model[:, -1] = self._intercepts
        return model

    @property
    def curvature(self) -> Array:
        """mean(q * (1 - q)) for each class, which is mean(|u| - u^2)."""
        own = self._duals[np.arange(len(self._duals)), self._table.y]
        sizes = self._shares @ self._duals - 2 * self._by_class(self._shares) @ own
        return sizes - np.einsum("i,ik,ik->k", self._shares, self._duals, self._duals)

    def epoch(self) -> Task[None]:
        yield from ()
        allowed = self._tolerance.allowed_gap(self.objective)
        aim = max(allowed / 2, self.gap / CUT_PER_EPOCH)
        if self.gap <= allowed and self.n_passes:  # Only the balance is missing: step on all rows.
            aim = -math.inf
        for _ in range(MOST_PASSES_PER_EPOCH):
            move, self._centre = self._intercepts - self._centre, self._intercepts.copy()
            self._intercepts += move
            negligible = SKIPPED_SHARE * aim / len(self._rows)
            if self._sweep(self._generator.permutation(self._rows), negligible)[2] <= aim:
                break
        loss, self.squared_slope, self.gap = self._sweep(self._rows, math.inf).tolist()
        self.objective = loss + self._penalty()
        allowed = self._tolerance.allowed_gap(self.objective)
        if not math.isfinite(self.gap):
            self.verdict = Verdict.STALLED
        elif abs(self.gap) <= allowed and abs(self.gap) + self._price_of_balance() <= allowed:
            self.verdict = Verdict.CONVERGED

    def _sweep(self, rows: Array, negligible: float) -> Array:
        design, count = self._table.design, len(self._intercepts)
        given = self._table.y, self._shares, self._lengths, self._steps, self._intercept_step
        state = self._coef, self._padded_intercepts, self._padded_duals, self._losses
        scratch = padded_zeros(4, count)
        self.n_passes += 1
        n_calls = len(rows) // rows_per_call(0, count * design.row_entries) + 1
        totals = [
            multinomial_sweep(*design.kernel_view()[:2], part, *given, negligible, *state, scratch)
            for part in np.array_split(rows, n_calls)
        ]
        return np.sum(totals, axis=0)

    def _by_class(self, weights: Array) -> sp.csc_array:
        """Return the matrix that takes the weighted sum over the rows of each class."""
        shape = len(self._intercepts), len(weights)
        return sp.csc_array((weights, self._table.y, np.arange(len(weights) + 1)), shape)

    def _price_of_balance(self) -> float:
        """Return what it adds to the gap to cut each class's slopes until they all sum to zero."""
        if not self._objective.penalty.free[-1]:
            return 0.0
        by_class = self._by_class(self._shares)
        flows = (by_class @ self._padded_duals)[:, : len(self._intercepts)]
        sizes, imbalance = np.abs(flows).sum(axis=1), flows.sum(axis=0)
        scale, present = inverse_or_zero(sizes), sizes > 0
        cuts = np.linalg.lstsq(flows.T * scale, imbalance, rcond=1e-12)[0] * scale
        # Cutting all alike keeps the balance, and no slope may grow.
        cuts = present * (1 - (1 - cuts) / np.max(1 - cuts, where=present, initial=EPSILON))
        if cuts.max() > 1 or np.abs(imbalance - cuts @ flows).max() > 256 * EPSILON:
            return math.inf
        lengths = np.sqrt(self._lengths * np.einsum("ik,ik->i", self._duals, self._duals))
        price, reach = cuts @ by_class @ np.column_stack([self._losses[:, LOSS], lengths])
        return float(price + reach**2 / 2)
