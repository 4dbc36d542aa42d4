"""The automatic solver for rows that are seen once: `partial_fit`.

A state is a dictionary of plain data, which is never changed in place.
"""

import math
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp
from scipy.linalg import cho_solve

from fastsgd._compilation import Array
from fastsgd._data.blocks import Block
from fastsgd._objective.penalty import soft_threshold
from fastsgd._objective.problem import Problem
from fastsgd._solvers.lasso import MetricProx
from fastsgd._solvers.preconditioners import inverse_or_zero
from fastsgd.kernels import _online_diagonal as diagonal
from fastsgd.kernels import _online_newton as newton
from fastsgd.kernels._gauge import GAUGE_LENGTH, LARGEST_TARGET, ROWS, WEIGHT, OnlineRule
from fastsgd.kernels._lanes import padded_zeros
from fastsgd.kernels._matrices import as_rows, entries_per_row
from fastsgd.kernels._shuffle import Shuffle
from fastsgd.kernels._threads import rows_per_call

State: TypeAlias = dict[str, Any]

NEWTON_LIMIT = 300  # A row costs d^2 up to this many columns, and its non-zeros above.


def online_rule(problem: Problem) -> OnlineRule:
    return OnlineRule(
        problem.penalty.l1, problem.penalty.l2, problem.fit_intercept, problem.loss.has_kinks
    )


class OnlineSolver:
    """One pass over one block, carrying on from ``state`` or from the end of a fit."""

    name = "online"
    rate = math.nan
    finished = converged = False
    shortfall = "One pass makes no claim to convergence."

    def __init__(
        self, block: Block, problem: Problem, seed: int | None, start: Array | None, state: State
    ) -> None:
        self._block, self._problem, self._seed = block, problem, seed
        self.objective, self.n_rows = math.nan, len(block.y)
        n_features = block.X.shape[1]
        self._method = _Newton if n_features <= NEWTON_LIMIT else _Diagonal
        if start is None and not state:
            start, first = np.zeros(n_features + 1), _first_weighted_row(block)
            if problem.fit_intercept and problem.loss.targets != "sign":
                start[-1] = problem.loss.constant_margin(block.y[first])
        if state.get("kind") == "fitted":
            self._state = self._method.after_fit(state, problem, n_features)
        elif state:
            self._state = {key: np.array(value) for key, value in state.items() if key != "kind"}
        else:
            self._state = self._method.empty(block, problem)
        if start is not None:
            self._method.place(self._state, start, problem)
        self.model = np.empty(n_features + 1)

    def run_epoch(self) -> None:
        block, problem = self._block, self._problem
        n_rows, n_features = block.X.shape
        rows: Any = np.arange
        # Recursive least squares ends on the same model in any order.
        if (
            n_rows > 1
            and self._seed is not None
            and not (self._method is _Newton and problem.loss.constant_hessian)
        ):
            generator = block.generator(self._seed, int(self._method.gauge(self._state)[ROWS]))
            rows = Shuffle(n_rows, n_features, generator).rows
        cost = n_features**2 if self._method is _Newton else entries_per_row(block.X)
        loss_sum = weight_sum = 0.0
        step = rows_per_call(n_features, cost) if n_rows > 1 else 1
        for start in range(0, n_rows, step):
            order = rows(start, min(start + step, n_rows))
            given = as_rows(block.X), block.y, block.weights, order, problem.loss.compiled
            mean = self._method.run(given, online_rule(problem), self._state, self.model)
            if math.isnan(mean):
                block.refuse_non_finite()
                raise ValueError(
                    "These rows overflow the model, which is left as it was. Rescale X and y "
                    f"so that their values stay below {LARGEST_TARGET:g}, or drop the rows."
                )
            weight = block.weights[order].sum() if len(block.weights) else len(order)
            loss_sum, weight_sum = loss_sum + weight * mean, weight_sum + weight
        self._method.finish(self._state, problem, self.model)
        self.objective = loss_sum / weight_sum + problem.penalty.of_model(self.model)

    def review(self, validation_score: float | None) -> None:
        """One pass is all there is."""

    def conclude(self) -> State:
        return {"kind": "online", **self._state}


def _first_weighted_row(block: Block) -> int:
    return int(np.argmax(block.weights > 0)) if len(block.weights) else 0


def _fitted_gauge(fit: State, problem: Problem, weight: float) -> list[float]:
    curvature = fit["curvature"]
    if problem.loss.has_kinks and fit["loss"] > 0:
        curvature = fit["squared_slope"] / fit["loss"]
    return [fit["n_rows"], weight, fit["loss"], fit["squared_slope"], curvature]


class _Newton:
    @staticmethod
    def gauge(state: State) -> Array:
        return state["newton"][newton.GAUGE]

    @staticmethod
    def _zeros(d: int) -> Array:
        return padded_zeros(newton.FACTOR + d + 1, d + 1)

    @classmethod
    def empty(cls, block: Block, problem: Problem) -> State:
        return {"newton": cls._zeros(block.X.shape[1])}

    @classmethod
    def after_fit(cls, fit: State, problem: Problem, d: int) -> State:
        state = cls._zeros(d)
        weight = fit["weight"] * (
            1.0 if problem.loss.constant_hessian else math.sqrt(fit["n_rows"])
        )
        state[newton.GAUGE, : GAUGE_LENGTH + 1] = [*_fitted_gauge(fit, problem, weight), weight]
        prior = 1e-10 if problem.loss.constant_hessian else newton.PRIOR_ROWS / fit["n_rows"]
        ridge = problem.penalty.l2 + prior * np.maximum(fit["variance"], np.diag(fit["gram"]))
        empty = ridge < 1e-300
        lower = np.linalg.cholesky(fit["gram"] + np.diag(np.where(empty, 1.0, ridge)))
        roots = np.diag(lower)
        state[newton.FACTOR :][:d, :d] = np.triu((lower / roots).T, 1)
        state[newton.PIVOTS, :d] = np.where(empty, 0.0, weight * roots**2)
        state[newton.PIVOTS, d], state[newton.REACH, d] = weight * fit["curvature"], 1.0
        state[newton.ORIGIN, :d] = fit["mean"]
        state[newton.REACH, :d] = np.sqrt(fit["variance"] / fit["curvature"])
        return {"newton": state}

    @staticmethod
    def place(state: State, model: Array, problem: Problem) -> None:
        rows, d = state["newton"], len(model) - 1
        rows[newton.MODEL, : d + 1] = model
        rows[newton.MODEL, d] += rows[newton.ORIGIN, :d] @ model[:d]
        if problem.penalty.l1 and rows[newton.GAUGE, ROWS]:
            # The state leaves out the L1 term, so put it where that term leads back to this model.
            force = np.append(
                rows[newton.GAUGE, WEIGHT] * problem.penalty.l1 * np.sign(model[:d]), 0.0
            )
            root, scale = _Newton._root(rows, d)
            step = cho_solve((root, False), force * scale) * scale
            rows[newton.MODEL, : d + 1] += step

    @staticmethod
    def run(given: tuple[Any, ...], rule: OnlineRule, state: State, model: Array) -> float:
        return newton.online_newton(*given, rule, state["newton"], model)

    @staticmethod
    def _root(rows: Array, d: int) -> tuple[Array, Array]:
        """Return a root of the curvature matrix in standardised columns, and their scales."""
        pivots = rows[newton.PIVOTS, : d + 1]
        factor = rows[newton.FACTOR :, : d + 1] + np.eye(d + 1)
        root = factor * np.sqrt(np.where(pivots > 0, pivots, 1.0))[:, None]
        scale = 1 / np.linalg.norm(root, axis=0)
        return root * scale, scale

    @staticmethod
    def finish(state: State, problem: Problem, model: Array) -> None:
        """Apply the L1 penalty to the quadratic that the state describes."""
        if not problem.penalty.l1:
            return
        rows, d = state["newton"], len(model) - 1
        root, scale = _Newton._root(rows, d)
        thresholds = np.append(rows[newton.GAUGE, WEIGHT] * problem.penalty.l1 * scale[:d], 0.0)
        centre = rows[newton.MODEL, : d + 1] / scale
        model[:] = (
            MetricProx(root, True, np.zeros(d + 1))(centre, np.zeros(d + 1), thresholds) * scale
        )
        model[d] -= rows[newton.ORIGIN, :d] @ model[:d]


class _Diagonal:
    @staticmethod
    def gauge(state: State) -> Array:
        return state["diagonal"][-1]

    @staticmethod
    def empty(block: Block, problem: Problem) -> State:
        first = sp.csr_array(block.X[[_first_weighted_row(block)]])
        centred = first.indices[(first.data != 0) & problem.fit_intercept].astype(np.int64)
        return {
            "diagonal": np.zeros((block.X.shape[1] + 2, diagonal.STATE_WIDTH)),
            "centred": centred,
        }

    @staticmethod
    def after_fit(fit: State, problem: Problem, d: int) -> State:
        state = np.zeros((d + 2, diagonal.STATE_WIDTH))
        columns = np.arange(d) if fit["columns"] is None else fit["columns"]
        n_rows, weight, mean = fit["n_rows"], fit["weight"], fit["mean"]
        gauge = _fitted_gauge(fit, problem, weight)
        state[-1, : diagonal.MEAN_INTERCEPT] = [*gauge, fit["row_entries"], n_rows**2 / 2]
        variance = fit["variance"] / fit["curvature"]
        centred = mean**2 > variance
        state[columns, diagonal.CENTRE] = np.where(centred, mean, 0.0)
        state[columns, diagonal.SQUARES] = weight * (variance + np.where(centred, 0.0, mean**2))
        typical_count = n_rows * fit["row_entries"] / len(columns)
        state[columns, diagonal.COUNT] = np.where(centred, n_rows, typical_count)
        state[d, [diagonal.SQUARES, diagonal.COUNT]] = weight, n_rows
        state[:-1, diagonal.PULL] = gauge[-1] * state[:-1, diagonal.SQUARES]
        return {"diagonal": state, "centred": columns[centred]}

    @staticmethod
    def place(state: State, model: Array, problem: Problem) -> None:
        rows, gauge = state["diagonal"][:-1], state["diagonal"][-1]
        gauge[diagonal.MEAN_INTERCEPT], rows[:, diagonal.LAG] = model[-1], 0.0
        rows[:, diagonal.COEF] = model
        rows[-1, diagonal.COEF] += rows[:-1, diagonal.CENTRE] @ model[:-1]
        rows[:, diagonal.DRIVE] = rows[:, diagonal.PULL] * rows[:, diagonal.COEF]
        penalty_slope = problem.penalty.l2 * model[:-1] + problem.penalty.l1 * np.sign(model[:-1])
        rows[:-1, diagonal.DRIVE] += gauge[WEIGHT] * penalty_slope

    @staticmethod
    def run(given: tuple[Any, ...], rule: OnlineRule, state: State, model: Array) -> float:
        d = len(model) - 1
        scratch = padded_zeros(1, d + 1)[0], np.empty(d, np.int64), np.empty(d + 1, np.int64)
        mean = diagonal.online_diagonal(*given, rule, state["diagonal"], state["centred"], *scratch)
        state["centred"] = state["centred"][state["centred"] >= 0]
        return mean

    @staticmethod
    def finish(state: State, problem: Problem, model: Array) -> None:
        """Bring each weight up to date with the penalty, and average."""
        rows, gauge = state["diagonal"][:-2], state["diagonal"][-1]
        seen = np.flatnonzero(rows[:, diagonal.PULL])
        model[:-1], model[-1] = rows[:, diagonal.COEF], gauge[diagonal.MEAN_INTERCEPT]
        rows, weight = rows[seen], gauge[WEIGHT]
        latest = soft_threshold(rows[:, diagonal.DRIVE], problem.penalty.l1 * weight)
        latest *= inverse_or_zero(rows[:, diagonal.PULL] + problem.penalty.l2 * weight)
        average = latest + rows[:, diagonal.LAG] / gauge[diagonal.AVERAGING_WEIGHT]
        model[seen] = np.where(latest == 0, 0.0, average)
        model[-1] += rows[:, diagonal.CENTRE] @ (
            rows[:, diagonal.COEF] + average - latest - model[seen]
        )
