"""The Newton step without L1: solving H move = -g exactly, by SVRG or by conjugate gradients."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from fastsgd._batch import tuning
from fastsgd._batch.costs import Costs
from fastsgd._batch.newton import svrg
from fastsgd._batch.newton.conjugate_gradients import ConjugateGradients
from fastsgd._batch.newton.preconditioners.base import Preconditioner
from fastsgd._batch.newton.preconditioners.building import Builder
from fastsgd._batch.newton.preconditioners.roots import WEAK
from fastsgd._batch.options import AutomaticOptions, Method
from fastsgd._jit.compilation import Array
from fastsgd._objective.objective import Iterate, Objective
from fastsgd._objective.passes import Task

# Away from the optimum, conjugate gradients stop with about this share of a step's gain left.
_FORCING = 0.1
_PATIENCE_GROWTH = 1.4  # from step to step. It binds only in fits longer than usual.
_SAMPLED_ITERATIONS = 8  # A sample that needs more than these is too small.
_SHORT_STEP = 0.5  # A shorter one casts doubt on the sample.
_ITERATIONS_PER_COORDINATE = 4  # One would do but for rounding.


class Step(NamedTuple):
    move: Array
    decrement: float  # what the move gains to first order: about twice the excess
    decrement_bound: float  # how large g' H^-1 g may be
    method: Method
    rate: float = 1.0
    is_proved: bool = False  # The bound rests on the penalty, so it holds however the loss bends.
    is_precise: bool = False  # Both decrements hold for the quadratic model, to many digits.


class StepFinder(Protocol):
    def find(
        self, point: Iterate, small_enough: Callable[[float], float], last_length: float
    ) -> Task[Step]:
        """Return a step from this point.

        ``small_enough(gain)`` is the decrement at which the fit could stop, after that gain.
        """


class LinearSteps:
    def __init__(
        self,
        objective: Objective,
        costs: Costs,
        builder: Builder,
        options: AutomaticOptions,
        keep: bool = False,
    ) -> None:
        self._objective, self._costs = objective, costs
        self._builder, self._options = builder, options
        self._keep, self._n_steps = keep, 0
        self._last_decrement, self._uses_minibatches = math.inf, costs.suits_minibatches

    def find(
        self, point: Iterate, small_enough: Callable[[float], float], last_length: float
    ) -> Task[Step]:
        self._n_steps += 1
        quadratic = point.datafit.loss.constant_hessian
        if last_length < _SHORT_STEP and self._last_decrement < math.inf and not quadratic:
            # The sample may be at fault, or the loss may bend. Conjugate gradients can tell.
            self._uses_minibatches = False
        preconditioner = yield from self._builder.at(point, self._keep)
        if not (preconditioner.exact or (preconditioner.sampled and self._uses_minibatches)):
            return (yield from self._by_conjugate_gradients(point, preconditioner, small_enough))
        move = -preconditioner.solve(point.gradient)
        decrement = max(-float(np.vdot(point.gradient, move)), 0.0)
        if preconditioner.exact:
            return Step(
                move, decrement, decrement, Method.NEWTON, is_precise=preconditioner.is_precise
            )
        step = Step(move, decrement, decrement, Method.SVRG)
        last, self._last_decrement = self._last_decrement, decrement
        if quadratic and decrement > max(last / tuning.GROWTH, small_enough(0.0)):
            self._builder.improve(preconditioner)
            self._last_decrement = math.inf
            return (yield from self.find(point, small_enough, 1.0))
        return (yield from self._by_svrg(point, preconditioner, step, small_enough(decrement / 2)))

    def _by_svrg(
        self, point: Iterate, preconditioner: Preconditioner, plain: Step, target: float
    ) -> Task[Step]:
        dataset, size = self._objective.dataset, self._options.batch_size
        if size is None or plain.decrement <= target:
            return plain
        if isinstance(size, str):
            size = svrg.batch_rows(dataset, preconditioner)
        seeds = self._options.seed, 0, self._n_steps
        batches = svrg.minibatches(dataset, size, plain.decrement / max(target, 1e-300), seeds)
        move, rate = yield from svrg.svrg(
            self._objective, point, preconditioner, plain.move, batches
        )
        return plain._replace(move=move, rate=rate) if np.vdot(point.gradient, move) < 0 else plain

    def _by_conjugate_gradients(
        self, point: Iterate, preconditioner: Preconditioner, small_enough: Callable[[float], float]
    ) -> Task[Step]:
        """Iterate until the fit is shown to be done, the step is good, or the budget is spent."""
        solver = ConjugateGradients(self._objective, point, preconditioner)
        # A quadratic's next gradient is the residual, and its excess is half the decrement. The
        # fit may end on that unless rounding could matter. Any other loss needs some room.
        is_precise = self._is_well_conditioned_quadratic(point) and not preconditioner.sampled
        share = 1.0 + is_precise if point.datafit.loss.constant_hessian else 0.5
        while True:
            found, left = solver.decrement, solver.bound_on_the_rest()
            shows_done = found + left <= small_enough(0.0)
            is_needed, is_last = found > small_enough(0.0), left <= share * small_enough(found / 2)
            if shows_done or not left:
                break
            if is_needed and (is_last or self._is_good_step(point, solver, preconditioner, left)):
                break
            if solver.n_iterations >= self._most_iterations(point, preconditioner):
                self._builder.improve(preconditioner)
                likely = max(found, min(found + left, point.objective))  # The rest may be real.
                return Step(solver.move, likely, found + left, Method.NEWTON_CG)
            yield from solver.iterate()
        if not found:  # Before any iteration, the preconditioner's own step is the best known.
            return Step(solver.direction, solver.residual_size, left, Method.NEWTON_CG)
        return Step(solver.move, found, found + left, Method.NEWTON_CG, is_precise=is_precise)

    def _is_well_conditioned_quadratic(self, point: Iterate) -> bool:
        """To judge by the penalty, which is the least curvature along any weights."""
        l2, sizes = self._objective.penalty.l2[:-1], point.moments.second[0, :-1]
        return point.datafit.loss.constant_hessian and WEAK * np.sum(sizes / l2) < 1

    def _is_good_step(
        self,
        point: Iterate,
        solver: ConjugateGradients,
        preconditioner: Preconditioner,
        left: float,
    ) -> bool:
        """Whether to stop short of the solution, because the Hessian will change anyway."""
        if point.datafit.loss.constant_hessian:
            return False
        if preconditioner.sampled:
            return left <= _FORCING * solver.decrement
        if point.datafit.loss.is_piecewise:  # Smoothing sharpened too early takes long to mend.
            return left <= max(solver.decrement, point.smoothing_gap)
        # The test of Nash and Sofer (1990). A plateau can fool it, so each step waits longer.
        has_waited = solver.n_iterations >= _PATIENCE_GROWTH ** min(self._n_steps, 99)
        return has_waited and solver.n_iterations * solver.last_gain <= _FORCING * solver.decrement

    def _most_iterations(self, point: Iterate, preconditioner: Preconditioner) -> float:
        if preconditioner.sampled:
            return _SAMPLED_ITERATIONS
        return min(
            self._builder.budget / self._costs.one_pass,
            _ITERATIONS_PER_COORDINATE * point.gradient.size,
        )
