"""Online Newton steps, for few columns: the state around `online_newton`."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg import cho_solve

from fastsgd._batch.newton.active_factors import RootMetric
from fastsgd._batch.newton.active_set import MetricProx
from fastsgd._design.blocks import Block
from fastsgd._jit.compilation import Array
from fastsgd._jit.lanes import WIDTH
from fastsgd._jit.loss_calls import CompiledLoss
from fastsgd._jit.matrices import Matrix, as_rows
from fastsgd._online.learner import (
    Learner,
    Overflow,
    State,
    brief_spans,
    fitted_columns,
    stats_after_fit,
)
from fastsgd._online.newton.kernel import (
    EXTENT,
    FACTOR,
    MODEL,
    ORIGIN,
    PIVOTS,
    PRIOR_ROWS,
    RIDGE_WEIGHT,
    STATS,
    online_newton,
)
from fastsgd._online.terms import MEMORY, N_STATS, ROWS, WEIGHT, OnlineRule

# As a share of the variances, enough of a prior for the Cholesky factor of collinear columns.
_LEAST_PRIOR = 1e-10


@dataclass(eq=False)
class Newton(Learner):
    """The states leave out the L1 penalty, which is applied when the model is read."""

    name = "online_newton"

    rule: OnlineRule
    states: Array
    smooth_model: Array  # without the L1 penalty

    @classmethod
    def started(cls, rule: OnlineRule, block: Block, n_outputs: int, fit: State | None) -> Self:
        d = block.X.shape[1]
        states = np.zeros((n_outputs, FACTOR + d + 1, (d + WIDTH) & -WIDTH))
        if fit is not None:
            states[:, STATS, :N_STATS] = stats_after_fit(fit, rule)
            for output, state in enumerate(states):
                _absorb_fit(state, rule, fit, output)
        return cls(rule, states, np.zeros((n_outputs, d + 1)))

    @classmethod
    def restored(cls, rule: OnlineRule, saved: State) -> Self:
        return cls(rule, np.asarray(saved["states"]), np.asarray(saved["smooth_model"]))

    def saved(self) -> State:
        return {"states": self.states, "smooth_model": self.smooth_model}

    @property
    def stats(self) -> Array:
        return self.states[0, STATS]

    def learn(self, block: Block, order: Array, loss: CompiledLoss) -> tuple[Self, float]:
        states, model = self.states.copy(), np.empty(self.smooth_model.shape)
        rows, loss_sum = as_rows(block.X), 0.0
        for span in brief_spans(order, states.size) if len(order) > 1 else (order,):
            loss_sum += online_newton(
                rows, block.y, block.weights, span, loss, self.rule, states, model
            )
            if math.isnan(loss_sum):
                raise Overflow
        return type(self)(self.rule, states, model), loss_sum

    @property
    def model(self) -> Array:  # type: ignore[override]
        if self.rule.l1:
            return self._lasso_model
        if self.rule.softmax:  # What all classes share changes no probability, only the penalty.
            shared = self.smooth_model.mean(axis=0)
            shared[-1] *= self.rule.fit_intercept
            return self.smooth_model - shared
        return self.smooth_model

    @cached_property
    def _lasso_model(self) -> Array:
        return np.array([_lasso(state, self.rule.l1) for state in self.states])

    def placed(self, coef: Matrix, intercept: Array) -> Self:
        states, coef, d = self.states.copy(), coef.toarray(), coef.shape[1]
        origins = states[:, ORIGIN, :d]
        states[:, MODEL, :d], states[:, MODEL, d] = coef, intercept + np.vecdot(origins, coef)
        if self.rule.l1 and self.stats[ROWS]:
            # Start where the L1 penalty leads back to this model.
            for state, signs in zip(states, np.sign(coef), strict=True):
                force = np.append(state[STATS, WEIGHT] * self.rule.l1 * signs, 0.0)
                root, scale = _standardised_root(state)
                state[MODEL, : d + 1] += cho_solve((root, False), force * scale) * scale
        return type(self)(self.rule, states, np.column_stack([coef, intercept]))

    def discounted(self, rule: OnlineRule, share: float) -> Self:
        states = self.states.copy()
        states[:, STATS, [MEMORY, WEIGHT]] *= share
        states[:, STATS, RIDGE_WEIGHT] *= share * self.rule.l2 / rule.l2 if rule.l2 else 0.0
        states[:, PIVOTS] *= share
        states[:, EXTENT] *= math.sqrt(share)
        return type(self)(rule, states, self.smooth_model)


def _absorb_fit(state: Array, rule: OnlineRule, fit: State, output: int) -> None:
    """Factor the curvature of the rows that a fit saw into an empty state."""
    d, columns = len(state) - FACTOR - 1, fitted_columns(fit)
    group, curvature = output % len(fit["mean"]), fit["curvature"][output]
    variance = fit["variance"][group]
    covariance = fit["covariance"][group] if "covariance" in fit else np.diag(variance)
    hessian, floor = np.zeros((d, d)), np.zeros(d)
    hessian[np.ix_(columns, columns)] = curvature * covariance
    floor[columns] = curvature * np.maximum(variance, np.diag(covariance))
    # The kernel weighs row t by sqrt(t), unless the loss is quadratic.
    weight = fit["weight"] * (1.0 if rule.quadratic else math.sqrt(fit["n_rows"]))
    ridge = rule.l2 + floor * (_LEAST_PRIOR if rule.quadratic else PRIOR_ROWS / fit["n_rows"])
    empty = ridge < 1e-300
    lower = np.linalg.cholesky(hessian + np.diag(np.where(empty, 1.0, ridge)))
    roots = np.diag(lower)
    state[STATS, [WEIGHT, RIDGE_WEIGHT]] = weight
    state[FACTOR:][:d, :d] = np.triu((lower / roots).T, 1)
    state[PIVOTS, :d] = np.where(empty, 0.0, weight * roots**2)
    state[PIVOTS, d], state[EXTENT, d] = weight * curvature, curvature > 0
    state[ORIGIN, columns] = fit["mean"][group]
    state[EXTENT, :d] = np.sqrt(floor / (curvature or 1.0))


def _standardised_root(state: Array) -> tuple[Array, Array]:
    """Return a root of the curvature matrix in standardised columns, and their scales."""
    size = len(state) - FACTOR
    pivots, factor = state[PIVOTS, :size], state[FACTOR:, :size] + np.eye(size)
    root = factor * np.sqrt(np.where(pivots > 1e-300, pivots, 1.0))[:, None]
    scale = 1 / np.linalg.norm(root, axis=0)
    return root * scale, scale


def _lasso(state: Array, l1: float) -> Array:
    """Minimise the quadratic that a state describes, plus the L1 penalty."""
    root, scale = _standardised_root(state)
    d, zeros = len(scale) - 1, np.zeros(len(scale))
    thresholds = np.append(state[STATS, WEIGHT] * l1 * scale[:d], 0.0)
    model = (
        MetricProx(RootMetric(root.T), zeros)(state[MODEL, : d + 1] / scale, zeros, thresholds)
        * scale
    )
    model[d] -= state[ORIGIN, :d] @ model[:d]
    return model
