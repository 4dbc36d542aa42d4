"""Online Newton steps, for few columns: the state around `online_newton`."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg import cho_solve

from fastsgd._batch.newton.active_factors import RootMetric
from fastsgd._batch.newton.active_set import MetricProx
from fastsgd._design.blocks import Block
from fastsgd._jit.blas import one_blas_thread
from fastsgd._jit.compilation import Array
from fastsgd._jit.loss_calls import CompiledLoss
from fastsgd._jit.matrices import Matrix, as_rows
from fastsgd._jit.threads import rows_per_call
from fastsgd._objective.penalty import Penalty
from fastsgd._online.method import (
    NO_OFFSETS,
    ROUNDING,
    Method,
    Overflow,
    State,
    fitted_columns,
    least_shares,
)
from fastsgd._online.newton.evidence import choose_penalty
from fastsgd._online.newton.factor import empty_states, root_of, set_root
from fastsgd._online.newton.kernel import (
    EXTENT,
    KINK,
    LASSO,
    LEVEL,
    LEVEL_PIVOT,
    MEAN,
    MINIMUM,
    MODEL,
    NEXT_CHOICE,
    NON_ZEROS,
    PIVOTS,
    PRIOR_ROWS,
    RIDGE,
    RIDGE_WEIGHT,
    SQUARES,
    STATS,
    online_newton,
)
from fastsgd._online.terms import (
    CURVATURE,
    LOSS,
    MEMORY,
    N_STATS,
    RESIDUAL,
    ROWS,
    SQUARED_SLOPE,
    WEIGHT,
    OnlineRule,
)

# As a share of the variances, enough of a prior for the Cholesky factor of collinear columns.
_LEAST_PRIOR = 1e-10
# Choosing a penalty takes as long as this many rows of few columns. However short a half-life
# is, a long stream does so no more often.
_CHOICE_ROWS = 500
_FIRST_CHOICE = 8  # Fewer rows do not tell the columns' scales.


@dataclass(eq=False)
class OnlineNewton(Method):
    """The states leave out the L1 penalty, which is applied when the model is read."""

    name = "online_newton"

    states: Array
    smooth_model: Array  # without the L1 penalty

    @classmethod
    def started(
        cls, rule: OnlineRule, penalty: Penalty, block: Block, stats: Array, fit: State | None
    ) -> Self:
        n_outputs, d = len(stats), block.X.shape[1]
        method = cls(rule, penalty, empty_states(n_outputs, d), np.zeros((n_outputs, d + 1)))
        method.stats[:, :N_STATS], method.stats[:, KINK] = stats, stats[:, CURVATURE]
        if fit is not None:
            for output in range(n_outputs):
                method._absorb_fit(fit, output)
        method.stats[:, NEXT_CHOICE] = method._next_choice()
        return method

    @classmethod
    def restored(cls, rule: OnlineRule, penalty: Penalty, saved: State) -> Self:
        return cls(rule, penalty, np.asarray(saved["states"]), np.asarray(saved["smooth_model"]))

    def saved(self) -> State:
        return {"states": self.states, "smooth_model": self.smooth_model}

    @property
    def stats(self) -> Array:
        return self.states[:, STATS]

    @property
    def width(self) -> int:
        return self.smooth_model.shape[1] - 1

    def learn(
        self, block: Block, order: Array, loss: CompiledLoss, offsets: Array = NO_OFFSETS
    ) -> tuple[Self, float]:
        X, rule, d = block.X, self.rule, block.X.shape[1]
        states = self.states.copy() if d == self.width else self._widened_states(d)
        model, rows, loss_sum = np.empty((len(states), d + 1)), as_rows(X), 0.0
        learnt, rounding = type(self)(rule, self.penalty, states, model), ROUNDING[X.dtype.itemsize]
        l2, first = 0.0 if rule.auto_alpha else self.penalty.l2, 0
        brief = rows_per_call(0, states.size) if len(order) > 1 else 1
        while first < len(order):
            due = int(states.item(NEXT_CHOICE) - states.item(ROWS)) if rule.auto_alpha else math.inf
            span = order[first : first + min(brief, due)]
            loss_sum += online_newton(
                rows, block.y, block.weights, offsets, span, rounding, loss, rule, l2, states, model
            )
            if math.isnan(loss_sum):
                raise Overflow
            if len(span) == due:
                learnt._choose_penalties()
            first += len(span)
        return learnt, loss_sum

    @cached_property
    def model(self) -> Array:
        if self.penalty.l1:
            coef = np.array(list(map(_lasso, self.states, self._lassos())))
            return np.column_stack([coef, self._intercepts(coef)])
        if self.rule.softmax:  # What all classes share changes no probability, only the penalty.
            shared = self.smooth_model.mean(axis=0)
            shared[-1] *= self.rule.fit_intercept
            return self.smooth_model - shared
        return self.smooth_model

    def placed(self, coef: Matrix, intercept: Array) -> Self:
        states, coef, d = self.states.copy(), coef.toarray(), self.width
        states[:, MODEL, :d] = coef
        states[:, STATS, LEVEL] = intercept + np.vecdot(states[:, MEAN, :d], coef)
        if self.penalty.l1 and self.stats[0, ROWS]:
            # Start where the L1 penalty leads back to this model.
            for state, gradient in zip(states, self._lassos() * np.sign(coef), strict=True):
                root, scale = _standardised_root(state)
                state[MODEL, :d] += cho_solve((root, False), gradient * scale) * scale
        if self.rule.quadratic:
            losses = self.stats[:, WEIGHT] * self.stats[:, SQUARED_SLOPE]
            states[:, STATS, MINIMUM] = losses + np.vecdot(states[:, RIDGE, :d] * coef, coef)
        return replace(self, states=states, smooth_model=np.column_stack([coef, intercept]))

    def discounted(self, rule: OnlineRule, penalty: Penalty, share: float) -> Self:
        states = self.states.copy()
        states[:, STATS, [MEMORY, WEIGHT, LEVEL_PIVOT]] *= share
        states[:, STATS, RIDGE_WEIGHT] *= share * self.penalty.l2 / penalty.l2 if penalty.l2 else 0
        states[:, [NON_ZEROS, SQUARES, RIDGE, LASSO, PIVOTS]] *= share
        states[:, EXTENT] *= math.sqrt(share)
        method = type(self)(rule, penalty, states, self.smooth_model)
        method.stats[:, NEXT_CHOICE] = method._next_choice()
        return method

    def chosen_penalty(self) -> Penalty:
        totals = self.states[:, [LASSO, RIDGE], : self.width].swapaxes(0, 1)
        return Penalty(*totals / self.stats[:, [WEIGHT]])

    def as_fit(self) -> State:
        """Describe the rows so far as a fit would, for another method to go on from."""
        stats, n_rows = self.stats, self.stats[0, MEMORY]
        ridges = self.states[:, RIDGE, : self.width] + self._stated_ridges()
        covariance = np.array([root.T @ root for root in map(root_of, self.states)])
        diagonal = np.einsum("kjj->kj", covariance)
        diagonal[...] = np.maximum(diagonal - ridges, _LEAST_PRIOR * diagonal)
        totals = stats[:, WEIGHT] * stats[:, CURVATURE]
        covariance /= np.where(totals > 0, totals, np.inf)[:, None, None]
        return {
            "n_rows": n_rows,
            "row_entries": self.states[0, NON_ZEROS].sum() / n_rows,
            "weight": stats[0, WEIGHT] / (1.0 if self.rule.quadratic else _mean_emphasis(n_rows)),
            "columns": None,
            "loss": stats[:, LOSS],
            "squared_slope": stats[:, SQUARED_SLOPE],
            "curvature": stats[:, CURVATURE],
            "residual": stats[:, RESIDUAL],
            "mean": self.states[:, MEAN, : self.width],
            "variance": diagonal,
            "covariance": covariance,
        }

    def _intercepts(self, coef: Array) -> Array:
        return self.stats[:, LEVEL] - np.vecdot(self.states[:, MEAN, : self.width], coef)

    def _lassos(self) -> Array:
        if self.rule.auto_alpha:
            return self.states[:, LASSO, : self.width]
        return self.penalty.l1 * self.stats[:, [WEIGHT]]

    def _stated_ridges(self) -> Array:
        return (not self.rule.auto_alpha) * self.penalty.l2 * self.stats[:, [RIDGE_WEIGHT]]

    def _widened_states(self, d: int) -> Array:
        """Return the states as if the new columns had been there all along, and zero."""
        states = empty_states(len(self.states), d)
        states[:, : self.states.shape[1], : self.states.shape[2]] = self.states
        states[:, PIVOTS, self.width : d] = self._stated_ridges()
        return states

    def _next_choice(self) -> float:
        """The penalty is chosen whenever the rows have grown by half."""
        n_rows, memory = self.stats[0, [ROWS, MEMORY]]
        if n_rows < _FIRST_CHOICE:
            return _FIRST_CHOICE
        # A choice costs about as much as d / 2 rows. Zeros are wanted early; other losses can wait.
        least = 0 if self.penalty.l1 else self.width // (2 if self.rule.quadratic else 1)
        return n_rows + max(min(n_rows // 2, max(memory // 2, _CHOICE_ROWS)), least)

    @np.errstate(all="ignore")
    def _choose_penalties(self) -> None:
        with one_blas_thread():
            for state in self.states:
                choose_penalty(state, self.rule, self.penalty)
        coef = self.states[:, MODEL, : self.width]
        self.smooth_model[...] = np.column_stack([coef, self._intercepts(coef)])
        self.stats[:, NEXT_CHOICE] = self._next_choice()
        if not np.isfinite(self.smooth_model).all():
            raise Overflow

    def _absorb_fit(self, fit: State, output: int) -> None:
        """Factor the curvature of the rows that a fit saw into an empty state."""
        state, rule, d, columns = self.states[output], self.rule, self.width, fitted_columns(fit)
        group, curvature = output % len(fit["mean"]), fit["curvature"][output]
        variance = fit["variance"][group]
        covariance = fit["covariance"][group] if "covariance" in fit else np.diag(variance)
        hessian, floor = np.zeros((d, d)), np.zeros(d)
        hessian[np.ix_(columns, columns)] = curvature * covariance
        floor[columns] = curvature * np.maximum(variance, np.diag(covariance))
        # The kernel weighs row t by sqrt(t), unless the loss is quadratic.
        weight = fit["weight"] * (1.0 if rule.quadratic else math.sqrt(fit["n_rows"]))
        l2 = self.penalty.l2
        if rule.auto_alpha:
            l1, l2 = np.zeros((2, d))
            for own, key in (l1, "l1"), (l2, "l2"):
                if key in fit:
                    own[columns] = fit[key][output] * (floor[columns] > 0)
            state[LASSO, :d], state[RIDGE, :d] = weight * l1, weight * l2
        ridge = l2 + floor * (_LEAST_PRIOR if rule.quadratic else PRIOR_ROWS / fit["n_rows"])
        used = np.flatnonzero(ridge >= 1e-300)
        lower = np.linalg.cholesky((hessian + np.diag(ridge))[np.ix_(used, used)])
        set_root(state, used, math.sqrt(weight) * lower.T)
        state[STATS, [WEIGHT, RIDGE_WEIGHT, LEVEL_PIVOT]] = weight, weight, weight * curvature
        state[MEAN, columns] = fit["mean"][group] * rule.fit_intercept
        state[EXTENT, :d] = np.sqrt(floor / (curvature or 1.0))
        state[NON_ZEROS, columns] = fit["n_rows"] * least_shares(fit["mean"][group], variance)
        state[SQUARES, :d] = weight * state[EXTENT, :d] ** 2


def _mean_emphasis(n_rows: float) -> float:
    """Return the mean of sqrt(t) over some rows."""
    return 2 / 3 * math.sqrt(n_rows)


def _standardised_root(state: Array) -> tuple[Array, Array]:
    """Return a root of the curvature matrix in standardised columns, and their scales."""
    root = root_of(state)
    empty = np.flatnonzero(state[PIVOTS, : len(root)] <= 1e-300)
    root[empty, empty] = 1.0
    scale = 1 / np.linalg.norm(root, axis=0)
    return root * scale, scale


def _lasso(state: Array, lasso: Array) -> Array:
    """Minimise the quadratic that a state describes, plus the L1 penalty."""
    root, scale = _standardised_root(state)
    start, zeros = state[MODEL, : len(scale)] / scale, np.zeros(len(scale))
    return MetricProx(RootMetric(root.T), zeros)(start, zeros, lasso * scale) * scale
