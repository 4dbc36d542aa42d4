"""The online methods as the estimators see them: a chunk, a single row, a saved state."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from fastsgd._design.blocks import Block
from fastsgd._jit.blas import one_blas_thread
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import NO_VALUES, Matrix
from fastsgd._objective.penalty import Auto, Penalty, Problem
from fastsgd._online.baseline import compare_with_constant, new_baseline
from fastsgd._online.ftrl.learner import Ftrl
from fastsgd._online.learner import (
    LARGEST_VALUE,
    Learner,
    Overflow,
    State,
    first_weighted_row,
    horizon,
    online_rule,
)
from fastsgd._online.newton.learner import Newton
from fastsgd._online.select import method_for, restored, saved
from fastsgd._online.summary import FitSummary, describe_objective, share_kept
from fastsgd._online.terms import MEMORY, ROWS
from fastsgd._online.whitened.learner import WhitenedSGD
from fastsgd._sgd.shuffle import Shuffle
from fastsgd.losses import get_loss

_FIRST_ROW = np.zeros(1, np.int64)


class OnlineOptions(NamedTuple):
    auto: Auto
    half_life: float | None
    classifies: bool
    shuffle: bool
    seed: int


@dataclass(eq=False, slots=True)
class OnlineLearner:
    method: Learner
    description: State | None  # of the objective
    baseline: State
    epsilon: Any
    loss: float  # the mean of those seen in the last call
    warning: str | None = None  # about the last call
    converged = False
    rate = math.nan

    @property
    def name(self) -> str:
        return self.method.name

    @property
    def penalty(self) -> Penalty:
        return Penalty(self.method.rule.l1, self.method.rule.l2)

    def objective(self) -> float:
        return self.loss + self.method.penalty()

    def coef(self) -> Array:
        return self.method.coef()

    def sparse_coef(self) -> Matrix:
        return self.method.sparse_coef()

    def intercept(self) -> Array:
        return self.method.intercept()

    def products(self, X: Matrix) -> Array:
        return self.method.products(X)

    def undo(self) -> None:
        self.method.undo()

    def saved(self) -> State:
        known = {
            "description": self.description,
            "baseline": self.baseline,
            "epsilon": self.epsilon,
        }
        return {"method": saved(self.method), "loss": self.loss, **known}

    @classmethod
    def restored(cls, state: State) -> Self:
        known = (state[name] for name in ("description", "baseline", "epsilon", "loss"))
        return cls(restored(state["method"]), *known)


class OnlineTrainer:
    """Serves `partial_fit` for as long as the parameters stay the same."""

    def __init__(self, problem: Problem, options: OnlineOptions) -> None:
        self._stated = problem
        if options.auto.alpha:  # The methods' own priors are free of units.
            problem = problem._replace(penalty=Penalty())
        self._problem, self._options, self._loss = problem, options, problem.loss.compiled

    def learn(self, previous: Any, start: Any, block: Block, targets: Any) -> OnlineLearner:
        """Make a pass. ``start`` is None to go on from the weights of ``previous``, if any.

        Else it is a CSR matrix of coefficients and the intercepts. Either may be None.
        """
        problem, n_rows = self._problem, len(block.y)
        block = targets.encode(block, problem.loss)
        block = replace(block, y=np.ascontiguousarray(block.y, np.float64).reshape(n_rows, -1))
        counted = block.y[block.weights > 0] if len(block.weights) else block.y
        if not np.abs(counted).max() < LARGEST_VALUE:
            raise _overflow()
        description = describe_objective(self._stated, self._options.auto, targets)
        if self._options.auto.epsilon:
            known = getattr(previous, "epsilon", None)
            spread = np.median(np.abs(counted - np.median(counted)))
            epsilon = float(np.mean(known) if np.any(known) else 0.1 * spread)
            loss = get_loss(problem.loss.value.formula, epsilon=epsilon)  # type: ignore[attr-defined]
            problem, self._loss = problem._replace(loss=loss), loss.compiled
        method, baseline = self._resumed(previous, start, block, targets.n_outputs, description)
        order = self._order_of_rows(block, method)
        with one_blas_thread() if isinstance(method, WhitenedSGD) else nullcontext():
            try:
                method, loss_sum = method.learn(block, order, self._loss)
            except Overflow:
                block.refuse_non_finite()
                raise _overflow() from None
            loss = loss_sum / (block.weights.sum() if len(block.weights) else n_rows)
            ratio, baseline = compare_with_constant(
                method, block, order, problem.loss, loss, baseline
            )
        warning = ratio and (
            f"On the rows just seen, the model's loss is {ratio:.3g} times that of a constant. "
            "Look for extreme values in X and y. If the relation has changed, set half_life; "
            "if the rows are sorted, shuffle them or use fit_stream."
        )
        return OnlineLearner(method, description, baseline, problem.epsilon, loss, warning or None)

    def learn_row(self, learner: Any, X: Matrix, y: Array) -> OnlineLearner | None:
        """Learn one clean row with one encoded target, as `learn` would. None leaves it to that."""
        if type(learner.method) is not (Newton if type(X) is np.ndarray else Ftrl):
            return None
        try:
            method, loss = learner.method.learn(Block(X, y, NO_VALUES), _FIRST_ROW, self._loss)
        except Overflow:
            learner.undo()
            return None
        return OnlineLearner(method, learner.description, learner.baseline, learner.epsilon, loss)

    def _resumed(
        self, previous: Any, start: Any, block: Block, n_outputs: int, description: State
    ) -> tuple[Learner, State]:
        """Return the method to carry on with, at the right weights, and its baseline."""
        options = self._options
        rule = online_rule(self._problem, options.half_life, options.classifies, n_outputs)
        is_resumable = isinstance(previous, OnlineLearner | FitSummary)
        share = share_kept(previous.description, description) if is_resumable else 0.0
        if share and isinstance(previous, OnlineLearner):
            method, baseline = previous.method, previous.baseline
            if share == 1 and method.rule == rule and start is None:
                return method, baseline
        else:
            fit = previous.state if share else None
            method = method_for(rule, block, n_outputs).started(rule, block, n_outputs, fit)
            baseline, share = new_baseline(float(np.sum(fit["loss"])) if fit else 0.0), share or 1.0
        if share < 1 or method.rule != rule or isinstance(previous, FitSummary):
            share = min(share, horizon(rule) / max(method.stats[MEMORY], 1.0))
        if share < 1 or method.rule != rule:
            method = method.discounted(rule, share)
        coef, intercept = start or (
            (previous.sparse_coef(), previous.intercept()) if previous else (None, None)
        )
        if intercept is None:
            intercept = self._first_intercepts(block, n_outputs) * (coef is None)
        coef = sp.csr_matrix((n_outputs, block.X.shape[1])) if coef is None else coef
        return method.placed(coef, intercept), baseline

    def _first_intercepts(self, block: Block, n_outputs: int) -> Array:
        """Return the constant model of the first row."""
        loss, first = self._problem.loss, block.y[first_weighted_row(block)]
        if not self._problem.fit_intercept or loss.targets == "sign":
            return np.zeros(n_outputs)
        if len(first) < n_outputs:
            first = np.where(np.arange(n_outputs) == first, 1.0, -1.0)
        return np.array([loss.constant_margin(target) for target in first])

    def _order_of_rows(self, block: Block, method: Learner) -> Array:
        (n_rows, n_features), options = block.X.shape, self._options
        # Under a half-life the order is time. Recursive least squares ends the same in any order.
        in_order = options.half_life or (isinstance(method, Newton) and method.rule.quadratic)
        if n_rows == 1 or in_order or not options.shuffle:
            return np.arange(n_rows)
        generator = block.generator(options.seed, int(method.stats[ROWS]))
        return Shuffle(n_rows, n_features, generator).rows(0, n_rows)


def _overflow() -> ValueError:
    return ValueError(
        "These rows overflow the model, which is left as it was. Rescale X and y "
        f"so that their values stay below {LARGEST_VALUE:g}, or drop the rows."
    )
