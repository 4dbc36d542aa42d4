"""Preconditioned, variance-reduced minibatch SGD that steers itself."""

from collections import deque
from typing import Any

import numpy as np

from fastsgd._compilation import Array
from fastsgd._solvers.ground import Ground, GroundedSolver
from fastsgd._solvers.line_search import line_search
from fastsgd._solvers.objective import Objective, Point
from fastsgd._solvers.online import NEWTON_LIMIT
from fastsgd._solvers.preconditioners import ColumnBlock, Preconditioner
from fastsgd._solvers.preconditioning import Preconditioning
from fastsgd._solvers.secants import Secants
from fastsgd._solvers.smoothing import Barrier, Envelope, smoothing_for
from fastsgd._solvers.solver import AutomaticOptions
from fastsgd._solvers.svrg import Chain, Round, descend_block, round_size

_PATIENCE = 4  # Rounds without any progress before the gradient is taken for rounding noise.


class PrimalSolver(GroundedSolver):
    """Each epoch is one round: minibatch steps from an anchor, then a pass that checks the result.

    That pass gives the exact gradient g at the next anchor. The promise g' P^-1 g
    estimates twice the distance to the optimal value, and decides when to stop.
    """

    def __init__(
        self, ground: Ground, options: AutomaticOptions, offered: ColumnBlock | None = None
    ) -> None:
        super().__init__(ground, options)
        self._objective, self._smoothing = ground.objective, smoothing_for(ground)
        self._has_barrier = isinstance(self._smoothing, Barrier)
        self._on_kinks &= not self._has_barrier
        if not self._problem.loss.constant_hessian:
            self._objective = self._smoothing.first(self._objective)
            flat = self.point.curvature.total < self._objective.reading.floor
            if self._objective.reading.width or flat:
                self.point = self._objective.at(self.point.model)
        self._preconditioning = Preconditioning(ground, options.seed)
        self._secants = Secants(len(self.point.model))
        self._gains_per_promise: deque[float] = deque([1.0], maxlen=3)
        self._n_rounds = self._n_idle = 0
        if lent := offered and offered.lent_to(self.point.curvature):
            self.preconditioner: Preconditioner = lent
            self._look_ahead()
        else:
            self._rebuild()
        if self._has_barrier and ground.is_warm:
            self._join_path()

    def _join_path(self) -> None:
        """Lower the barrier while that tightens the bound on the excess of a given start."""
        while (height := self.point.smoothing_gap) > (allowed := self._allowed_gap()):
            higher, bound = self._objective, height + self._promise
            self._restart(self._smoothing.sharper(higher, self.point, allowed))
            if not self.point.smoothing_gap + self._promise < bound:
                self._restart(higher)
                return

    def run_epoch(self) -> None:
        self._n_rounds += 1
        before, promised, noise = self.point, self._promise, self._noise()
        length, point, _ = line_search(self._objective, before, self._proposal(), noise)
        if length:
            self._secants.add(point.model - before.model, point.gradient - before.gradient)
        else:
            self._secants.forget()
        self.point, gain = point, before.value - point.value
        self._look_ahead()
        self._gains_per_promise.append(gain / promised if gain > noise and promised else 1.0)
        self._n_idle = 0 if gain > noise or self._promise < promised / 2 else self._n_idle + 1
        self._adapt(length, poor=self._promise > promised / 4)
        self._judge(gain, self._is_settled(before, promised))

    def _proposal(self) -> Array:
        self.rate, gradient = 1.0, self.point.gradient
        if self.preconditioner.exact:
            return self._plain_move  # Minibatches could only add noise to it.
        if self._problem.penalty.l1:
            move = self._stochastic_move(gradient, self._plain_move)
        else:
            solve = self.preconditioner.solve
            move = self._secants.move(gradient, lambda g: self._stochastic_move(g, -solve(g)))
        return move if self._linear_gain(move) > 0 else self._plain_move

    def _stochastic_move(self, gradient: Array, first_move: Array) -> Array:
        options, preconditioner = self._options, self.preconditioner
        if options.batch_size is None:
            return first_move
        wanted_cut = self._caution * self._promise / max(self._allowed_gap(), 1e-300)
        round_ = Round(
            self._objective.anchor(self.point.model),
            self._problem,
            preconditioner,
            gradient,
            first_move,
            self.n_rows,
            *round_size(self._ground.summary, preconditioner, options.batch_size, wanted_cut),
            (options.seed, 0, self._n_rounds),
        )
        chain = self._objective.source.sweep(descend_block, Chain(first_move, first_move), round_)
        self.rate = chain.rate
        return chain.average

    def _linear_gain(self, move: Array) -> float:
        """Return how much the objective would fall if the loss were linear."""
        coef = self.point.model[:-1]
        lasso = np.sum(np.abs(coef + move[:-1]) - np.abs(coef)) if self._problem.penalty.l1 else 0.0
        return -float(self.point.gradient @ move + self._problem.penalty.l1 * lasso)

    def _look_ahead(self) -> None:
        point, l1 = self.point, self._problem.penalty.l1
        if l1:
            move = self.preconditioner.proximal_move(point.model, point.gradient, 1.0, l1)
        else:
            move = -self.preconditioner.solve(point.gradient)
        self._plain_move, self._promise = move, max(self._linear_gain(move), 0.0)

    def _rebuild(self) -> None:
        self.preconditioner = self._preconditioning.build(self._objective, self.point)
        self._look_ahead()

    def _restart(self, objective: Objective, rebuild: bool = True) -> None:
        self._objective, self.point = objective, objective.at(self.point.model)
        self._secants.forget()
        if rebuild:
            self._rebuild()
        else:
            self._look_ahead()

    def _adapt(self, length: float, poor: bool) -> None:
        """Renew the preconditioner if the curvature has moved or the sample proved too small."""
        quadratic, preconditioning = self._problem.loss.constant_hessian, self._preconditioning
        # With other losses a poor round may be the fault of the loss, unless the step was short.
        failed = poor and not self.preconditioner.exact and (quadratic or length < 0.5)
        enlarged = failed and preconditioning.enlarge(4 if quadratic else 2)
        if enlarged or not quadratic or preconditioning.follows_support:
            self._rebuild()
        if not quadratic:
            self._objective = self._smoothing.after_step(self._objective, self.point, length)
            if preconditioning.is_full:  # A fresh P knows more than old secants do.
                self._secants.forget()

    def _is_settled(self, before: Point, promised: float) -> bool:
        """Whether the curvature behind the promise will still be there after the next steps.

        It can belong to a row that is about to leave the curved part of its loss.
        """
        loss, allowed, l2 = self._problem.loss, self._allowed_gap(), self._problem.penalty.l2
        if loss.constant_hessian or self._n_idle >= _PATIENCE:
            return True
        if self._has_barrier:
            # A row stuck too near its kink promises its own share of the barrier, step after step.
            summary = self._ground.summary
            share = self.point.smoothing_gap * max(summary.least_weight / summary.weight, 1e-9)
            return not self.preconditioner.exact or self._promise <= share / 4 + self._noise()
        if loss.is_piecewise:
            return promised <= 4 * allowed
        steady = np.all(before.curvature.variance + l2 <= 2 * (self.point.curvature.variance + l2))
        return bool(steady) or promised <= 1e-6 * allowed

    @property
    def _caution(self) -> float:
        """A promise is twice the excess: margin enough for a sample, not for a loss that bends."""
        return 1.0 if self._problem.loss.constant_hessian and self._preconditioning.is_full else 2.0

    def _judge(self, gain: float, settled: bool) -> None:
        """Stop if the excess is within tol; sharpen a smoothed loss if that is what is left."""
        allowed, gap = self._allowed_gap(), max(self.point.smoothing_gap, 0.0)
        likely = self._promise * max(self._gains_per_promise)
        doubt = self.preconditioner.doubt(self.point.gradient, self._promise)
        cautious = max(self._caution * max(likely, self._promise), doubt)
        stuck = self._n_idle >= _PATIENCE
        unsolved = likely / 2 if self._has_barrier else max(likely, gain)
        floor = max(1e-9 * abs(self.objective), 30 * self._noise(), allowed)
        if stuck and likely <= floor:
            cautious = 0.0
        if gap + cautious <= allowed:
            # Damping makes the promise too small.
            if isinstance(self._smoothing, Envelope) and self._smoothing.is_damped:
                self._restart(self._smoothing.undamped(self._objective, self.point))
                self._judge(gain, settled)
            elif settled:
                self.converged = True
                self._drop_leftovers(allowed - gap - cautious)
        elif gap > allowed / 2 and (unsolved <= gap / 10 or stuck):
            self._n_idle = 0
            sharper = self._smoothing.sharper(self._objective, self.point, allowed)
            # With the curvature under the higher barrier, the next step follows the path.
            self._restart(sharper, rebuild=not self._has_barrier)
        elif self._n_idle >= 4 * _PATIENCE:
            self.finished = True
            self.shortfall = (
                "The solver stalled before it could confirm an excess within tol. Raise tol or "
                "alpha; with a loss of your own, check that it is convex and its derivative right."
            )

    def _drop_leftovers(self, slack: float) -> None:
        """Averaged or shortened steps leave small weights where the L1 step has exact zeros."""
        model = self.point.model
        target = model + self._plain_move
        if self._problem.penalty.l1 and np.any((target[:-1] == 0) != (model[:-1] == 0)):
            point = self._objective.at(target)
            if point.objective <= self.objective + slack:
                self.point = point
                self._look_ahead()

    def conclude(self) -> dict[str, Any]:
        state, preconditioner = super().conclude(), self.preconditioner
        narrow = self._ground.summary.n_features <= NEWTON_LIMIT
        if narrow and isinstance(preconditioner, ColumnBlock):
            state["gram"] = preconditioner.gram
        return state
