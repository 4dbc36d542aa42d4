"""The online methods as the estimators see them: a chunk, a single row, a saved state."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from fastsgd._design.blocks import Block
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import NO_VALUES, Matrix
from fastsgd._objective.penalty import EPSILON_SHARES, Auto, Penalty, Problem
from fastsgd._online.baseline import compare_with_constant, new_baseline
from fastsgd._online.ftrl.learner import Ftrl
from fastsgd._online.method import LARGEST_VALUE, Method, Overflow, State, horizon
from fastsgd._online.newton.learner import OnlineNewton
from fastsgd._online.select import for_new_columns, restored, saved, started
from fastsgd._online.summary import FitSummary, describe_objective, share_kept, stats_after
from fastsgd._online.terms import MEMORY, N_STATS, RESIDUAL, ROWS, OnlineRule
from fastsgd._sgd.shuffle import Shuffle

_DEVIATION_PER_MEDIAN = 1.4826  # of the sizes of normal residuals
_FIRST_ROW = np.zeros(1, np.int64)


class OnlineOptions(NamedTuple):
    auto: Auto
    half_life: float | None
    classifies: bool
    shuffle: bool
    seed: int


def online_rule(problem: Problem, options: OnlineOptions, n_outputs: int) -> OnlineRule:
    loss: Any = problem.loss
    share = EPSILON_SHARES[loss.value.formula] if options.auto.epsilon else 0.0
    return OnlineRule(
        decay=1.0 if options.half_life is None else 0.5 ** (1 / float(options.half_life)),
        fit_intercept=problem.fit_intercept,
        quadratic=loss.constant_hessian,
        kinked=loss.has_kinks,
        log_link=loss.link == "log",
        classifies=options.classifies,
        softmax=loss.is_multiclass and n_outputs > 1,
        auto_alpha=options.auto.alpha,
        epsilon_share=share * _DEVIATION_PER_MEDIAN,
    )


@dataclass(eq=False, slots=True)
class OnlineLearner:
    method: Method
    description: State | None  # of the objective
    baseline: State
    stated_epsilon: float | None
    loss: float  # the mean of those seen in the last call
    warning: str | None = None  # about the last call
    converged = False
    rate = math.nan

    @property
    def name(self) -> str:
        return self.method.name

    @property
    def penalty(self) -> Penalty:
        penalty = self.method.penalty_in_force()
        if self.method.n_outputs > 1:
            return penalty
        return Penalty(np.squeeze(penalty.l1), np.squeeze(penalty.l2))  # coef_ may be a vector.

    @property
    def epsilon(self) -> Any:
        if not self.method.rule.epsilon_share:
            return self.stated_epsilon
        epsilons = self.method.rule.epsilon_share * self.method.stats[:, RESIDUAL]
        return epsilons if len(epsilons) > 1 else float(epsilons[0])

    def objective(self) -> float:
        return self.loss + self.method.penalty_value()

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
        return {"method": saved(self.method), **{name: getattr(self, name) for name in _PLAIN}}

    @classmethod
    def restored(cls, state: State) -> Self:
        return cls(restored(state["method"]), *(state[name] for name in _PLAIN))


_PLAIN = "description", "baseline", "stated_epsilon", "loss"


class OnlineTrainer:
    """Serves `partial_fit` for as long as the parameters stay the same."""

    def __init__(self, problem: Problem, options: OnlineOptions) -> None:
        self._problem, self._options, self._loss = problem, options, problem.loss.compiled

    def learn(self, previous: Any, start: Any, block: Block, targets: Any) -> OnlineLearner:
        """Make a pass. ``start`` is None to go on from the weights of ``previous``, if any.

        Else it is a CSR matrix of coefficients and the intercepts. Either may be None.
        """
        problem = self._problem
        block = _as_methods_take_it(targets.encode(block, problem.loss))
        description = describe_objective(problem, self._options.auto, targets)
        method, baseline = self._resumed(previous, start, block, targets.n_outputs, description)
        order = self._order_of_rows(block, method)
        try:
            method, loss_sum = method.learn(block, order, self._loss)
        except Overflow:
            block.refuse_non_finite()
            raise _overflow() from None
        loss = loss_sum / (block.weights.sum() if len(block.weights) else len(order))
        ratio, baseline = compare_with_constant(method, block, order, problem.loss, loss, baseline)
        warning = ratio and (
            f"On the rows just seen, the model's loss is {ratio:.3g} times that of a constant. "
            "Look for extreme values in X and y. If the relation has changed, set half_life; "
            "if the rows are sorted, shuffle them or use fit_stream."
        )
        return OnlineLearner(method, description, baseline, problem.epsilon, loss, warning or None)

    def learn_row(self, learner: Any, X: Matrix, y: Array) -> OnlineLearner | None:
        """Learn one clean row with one encoded target, as `learn` would. None leaves it to that."""
        if type(learner.method) is not (OnlineNewton if type(X) is np.ndarray else Ftrl):
            return None
        try:
            method, loss = learner.method.learn(Block(X, y, NO_VALUES), _FIRST_ROW, self._loss)
        except Overflow:
            learner.undo()
            return None
        known = learner.description, learner.baseline, learner.stated_epsilon
        return OnlineLearner(method, *known, loss)

    def _resumed(
        self, previous: Any, start: Any, block: Block, n_outputs: int, description: State
    ) -> tuple[Method, State]:
        """Return the method to carry on with, at the right weights, and its baseline."""
        rule, penalty = online_rule(self._problem, self._options, n_outputs), self._problem.penalty
        is_resumable = isinstance(previous, OnlineLearner | FitSummary)
        share = share_kept(previous.description, description) if is_resumable else 0.0
        if not share:
            return self._placed(
                self._fresh(rule, block, n_outputs), previous, start, block
            ), new_baseline()
        if isinstance(previous, FitSummary):
            fit = previous.for_stream(rule)
            method = started(rule, penalty, block, stats_after(fit, rule), fit)
            baseline = new_baseline(float(np.sum(fit["loss"])))
        else:
            method, baseline = for_new_columns(previous.method, block), previous.baseline
            settings = share, method.rule, method.penalty.l1, method.penalty.l2
            if method is previous.method and settings == (1, rule, penalty.l1, penalty.l2):
                return self._placed(method, previous, start, block) if start else method, baseline
        share = min(share, horizon(rule) / max(method.stats[0, MEMORY], 1.0))
        return self._placed(
            method.discounted(rule, penalty, share), previous, start, block
        ), baseline

    def _fresh(self, rule: OnlineRule, block: Block, n_outputs: int) -> Method:
        stats = np.zeros((n_outputs, N_STATS))
        if rule.epsilon_share:  # Until there are residuals, the targets stand in for them.
            for k, sizes in enumerate(np.abs(block.y - np.median(block.y, axis=0)).T):
                stats[k, RESIDUAL] = np.median(sizes[sizes > 0]) if sizes.any() else 0.0
        return started(rule, self._problem.penalty, block, stats, None)

    def _placed(self, method: Method, previous: Any, start: Any, block: Block) -> Method:
        coef, intercept = start or (
            (previous.sparse_coef(), previous.intercept()) if previous else (None, None)
        )
        if intercept is None:
            intercept = self._first_intercepts(block, method.n_outputs) * (coef is None)
        coef = sp.csr_matrix((method.n_outputs, 0)) if coef is None else coef
        parts, shape = (coef.data, coef.indices, coef.indptr), (method.n_outputs, method.width)
        return method.placed(sp.csr_matrix(parts, shape), intercept)

    def _first_intercepts(self, block: Block, n_outputs: int) -> Array:
        """Return the constant model of the first row, or of the chunk that set epsilon."""
        loss = self._problem.loss
        if not self._problem.fit_intercept or loss.targets == "sign":
            return np.zeros(n_outputs)
        first = np.median(block.y, axis=0) if self._options.auto.epsilon else block.y[0]
        if len(first) < n_outputs:
            first = np.where(np.arange(n_outputs) == first, 1.0, -1.0)
        return np.array([loss.constant_margin(float(target)) for target in first])

    def _order_of_rows(self, block: Block, method: Method) -> Array:
        (n_rows, n_features), options = block.X.shape, self._options
        # Under a half-life the order is time. Recursive least squares ends the same in any order.
        in_order = options.half_life or (isinstance(method, OnlineNewton) and method.rule.quadratic)
        if n_rows == 1 or in_order or not options.shuffle:
            return np.arange(n_rows)
        generator = block.generator(options.seed, int(method.stats[0, ROWS]))
        return Shuffle(n_rows, n_features, generator).rows(0, n_rows)


def _as_methods_take_it(block: Block) -> Block:
    """Return the rows that have weight, with their targets as a matrix."""
    if len(block.weights) and not block.weights.all():
        block.refuse_non_finite()
        block = block.subset(np.flatnonzero(block.weights))
    if sp.issparse(block.y):  # Labels, a byte each.
        return replace(block, y=np.where(block.y.toarray(), np.int8(1), np.int8(-1)))
    y = np.ascontiguousarray(block.y, np.float64).reshape(len(block.y), -1)
    if not np.abs(y).max() < LARGEST_VALUE:
        raise _overflow()
    return replace(block, y=y)


def _overflow() -> ValueError:
    return ValueError(
        "These rows overflow the model, which is left as it was. Rescale X and y "
        f"so that their values stay below {LARGEST_VALUE:g}, or drop the rows."
    )
