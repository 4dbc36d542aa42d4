"""Newton's method with a line search. Its variants differ only in how they find a step."""

from collections import deque
from copy import copy
from dataclasses import replace

import numpy as np

from fastsgd._batch.newton.line_search import Line, Trial, line_search
from fastsgd._batch.newton.smoothing import Unsmoothed
from fastsgd._batch.newton.steps import Step, StepFinder
from fastsgd._batch.options import Verdict
from fastsgd._jit.compilation import Array
from fastsgd._objective.datafit import Barrier, Datafit
from fastsgd._objective.objective import CurvatureMoments, Iterate, Objective
from fastsgd._objective.passes import Task
from fastsgd._objective.requests import Snapshot
from fastsgd._objective.tolerance import SUM_ERROR, Tolerance

# Steps without any progress before the gradient is taken for rounding noise, and before giving up.
_STUCK, _STALLED = 4, 16
_UNMEASURABLE = 1e-9  # of the objective: a gain that idle steps on a poor factor may fail to find
_NOISE_MARGIN = 30  # The estimate of the rounding noise may be this much too low.
# A step on a matrix with a condition below 1e9 gains what it predicts to this precision.
_PREDICTION_ERROR = 1e-6


class Newton:
    """One problem. An epoch takes a step, then finds the next, whose size bounds the excess."""

    _step: Step
    duals = None

    def __init__(
        self,
        objective: Objective,
        point: Iterate,
        steps: StepFinder,
        smoothing: Unsmoothed,
        tolerance: Tolerance,
    ) -> None:
        self._objective, self._steps = objective, steps
        self._smoothing, self._tolerance = smoothing, tolerance
        self.point, self.verdict = point, Verdict.GO_ON
        self._gains_per_decrement: deque[float] = deque([1.0], maxlen=3)
        self._n_idle, self._epochs_since_leap = 0, 2

    @property
    def model(self) -> Array:
        return self.point.model

    @property
    def objective(self) -> float:
        return self.point.objective

    @property
    def method(self) -> str:
        return self._step.method

    @property
    def rate(self) -> float:
        return self._step.rate

    @property
    def moments(self) -> CurvatureMoments:
        return self.point.moments

    @property
    def squared_slope(self) -> float:
        return self.point.squared_slope

    @property
    def curvature(self) -> Array:
        return self.moments.total[:, 0]

    def start(self, is_warm: bool) -> Task[None]:
        yield from self._find_step()
        # A given start may be worth a lower barrier: it is, while that tightens its bound.
        is_on_path = is_warm and self._smoothing.is_primal_dual and not self._is_zero
        while is_on_path and self._gap > self._allowed():
            point, step = self.point, self._step
            lower = self._smoothing.sharper(point.snapshot, self._gap, 0.0, self._allowed())
            assert isinstance(lower, Barrier)
            yield from self._restart(replace(lower, curvature_height=None))
            if not self._gap + self._step.decrement < point.smoothing_gap + step.decrement:
                self.point, self._step = point, step
                return

    def epoch(self) -> Task[None]:
        if self._is_zero or self._step_ends_the_fit():
            self.verdict = Verdict.CONVERGED
            return
        self._epochs_since_leap += 1
        before, decrement, noise = self.moments, self._step.decrement, self._noise()
        length, gain = yield from self._take_step(noise)
        yield from self._find_step(length)
        has_gained = gain > noise and decrement > 0
        self._gains_per_decrement.append(gain / decrement if has_gained else 1.0)
        was_leap = self._epochs_since_leap == 1  # Its decrement is not that of this problem.
        has_progressed = gain > noise or (self._step.decrement < decrement / 2 and not was_leap)
        has_progressed = has_progressed or self._smoothing.has_lost_curvature(self.point, before)
        self._n_idle = 0 if has_progressed else self._n_idle + 1
        self._smoothing.note_step(self.point, before, length)
        if self._is_within_tol() and (undamped := self._smoothing.undamped(self.point)):
            yield from self._restart(undamped)  # Damping makes the decrement too small.
        self.verdict = yield from self._judge()
        if self.verdict is Verdict.CONVERGED:
            yield from self._drop_leftovers()

    def _judge(self) -> Task[Verdict]:
        """The first row that applies decides.

        =========================================  =========
        the objective is zero                      converged
        the bound exceeds tol, and steps are idle  stalled
        the bound exceeds tol                      go on
        the bound needs no steady curvature        converged
        the curvature is steady                    converged
        the bound holds without fleeting rows      converged
        otherwise                                  go on
        =========================================  =========
        """
        if self._is_zero:
            return Verdict.CONVERGED
        if not self._is_within_tol():
            return Verdict.STALLED if self._n_idle >= _STALLED else Verdict.GO_ON
        if self._step.is_proved or self._n_idle >= _STUCK:
            return Verdict.CONVERGED
        is_steady = yield from self._smoothing.is_steady(self.point, self._step, self._allowed())
        if not (is_steady or self._smoothing.is_primal_dual):
            is_steady = yield from self._look_past_fleeting_rows()
        return Verdict.CONVERGED if is_steady else Verdict.GO_ON

    def _look_past_fleeting_rows(self) -> Task[bool]:
        """Whether the step ends within tol of the optimum without the rows that lose curvature.

        Their losses are at least their tangents far ahead, so that bounds the excess however the
        columns cancel. If more is to gain, every other step tries to go there at once.
        """
        point, step, objective = self.point, self._step, self._objective
        end, margins = point.model + step.move, None
        if point.snapshot.margins is not None:
            margins = yield from objective.margins(end)
        ahead = yield from objective.at(Snapshot(point.datafit, end, margins, None, step.move))
        room = self._allowed() - step.decrement / 2
        # On a copy, since what this problem teaches about steps does not hold for the real one.
        beyond = yield from copy(self._steps).find(ahead, lambda _: room, 1.0)
        move = self._without_drift(step.move + beyond.move)
        is_downhill = objective.penalty.linear_gain(point.model, point.gradient, move) > 0
        if beyond.decrement > room and is_downhill and self._epochs_since_leap > 1:
            self._step, self._epochs_since_leap = beyond._replace(move=move), 0
        return beyond.decrement_bound <= room

    @property
    def _is_zero(self) -> bool:
        """No loss is below zero, so this also ends a chase that no finite model could."""
        return 0 <= self.objective <= self._tolerance.negligible_loss

    def _is_within_tol(self) -> bool:
        return self._excess_bound() <= self._allowed()

    def _excess_bound(self) -> float:
        bound = self._step.decrement_bound
        floor = _NOISE_MARGIN * self._noise() + _UNMEASURABLE * abs(self.objective)
        is_noise = self._n_idle >= _STUCK and bound <= floor
        return self._gap + (0.0 if is_noise else self._caution * bound)

    @property
    def _gap(self) -> float:
        return max(self.point.smoothing_gap, 0.0) + self._smoothing_error

    @property
    def _smoothing_error(self) -> float:
        """The rounding of a barrier's own value. It can hide gains, until the barrier is lower."""
        return SUM_ERROR * abs(self.point.value - self.objective)

    @property
    def _caution(self) -> float:
        """A decrement is twice the excess: margin enough for a sample, not for a bending loss."""
        loss = self.point.datafit.loss
        bending = 1.0 if loss.constant_hessian or loss.ramps else 2.0
        return bending * max(1.0, *self._gains_per_decrement)

    def _allowed(self) -> float:
        return self._tolerance.allowed(self.objective) + self._tolerance.resolution(self.point)

    def _noise(self) -> float:
        return self._tolerance.resolution(self.point) + self._smoothing_error

    def _find_step(self, last_length: float = 1.0) -> Task[None]:
        room = self._tolerance.resolution(self.point) - self._gap
        caution, objective = self._caution, self.objective

        def small_enough(gain: float) -> float:
            return max(self._tolerance.allowed(objective - gain) + room, 0.0) / caution

        step = yield from self._steps.find(self.point, small_enough, last_length)
        self._step = step._replace(move=self._without_drift(step.move))

    def _without_drift(self, move: Array) -> Array:
        """Steps are stiff against moving all classes alike, so none would undo such a drift."""
        if len(move) > 1:
            target = self.model + move
            shifts = self._objective.penalty.common_shifts(target)
            move -= shifts
            np.negative(self.model, out=move, where=target == shifts)  # Zeros stay exact.
        return move

    def _restart(self, datafit: Datafit) -> Task[None]:
        self.point = yield from self._objective.at(self.point.snapshot.under(datafit))
        yield from self._find_step()

    def _step_ends_the_fit(self) -> bool:
        """Take the last step on a quadratic without a pass, if rounding cannot matter to tol."""
        step, point = self._step, self.point
        end = point.objective - step.decrement / 2
        excess = (step.decrement_bound - step.decrement) / 2 + _PREDICTION_ERROR * step.decrement
        is_safe = excess < self._tolerance.allowed(end - excess) and end > 0
        if not (point.datafit.loss.constant_hessian and step.is_precise and is_safe):
            return False
        snapshot = Snapshot(point.datafit, point.model + step.move)
        self.point = Iterate(
            snapshot, end, end, 2 * end, 0.0, np.zeros_like(step.move), point.moments
        )
        return True

    def _take_step(self, noise: float) -> Task[tuple[float, float]]:
        """Move along the step, and sharpen the smoothing if it is due. Return length and gain."""
        trial, snapshot = yield from self._search(noise)
        gain, allowed = self.point.value - trial.value, self._allowed()
        gap = trial.smoothing_gap + self._smoothing_error
        decrement = 0.0 if self._n_idle >= _STUCK else self._step.decrement
        sharper = gap > allowed / 2 and self._smoothing.sharper(snapshot, gap, decrement, allowed)
        if sharper:
            snapshot, self._n_idle = snapshot.under(sharper), 0
        self.point = replace(trial.point or self.point, snapshot=snapshot)
        lacks_curvatures = snapshot.margins is not None and snapshot.curvatures is None
        if sharper or not trial.point or self._smoothing.is_primal_dual or lacks_curvatures:
            self.point = yield from self._objective.at(snapshot)
        return trial.length, gain

    def _search(self, noise: float) -> Task[tuple[Trial, Snapshot]]:
        move, changes = self._step.move, None
        if self.point.snapshot.margins is not None:
            unneeded = replace(self.point.snapshot, curvatures=None)  # This frees their memory.
            self.point = replace(self.point, snapshot=unneeded)
            changes = yield from self._objective.margins(move)
        line = Line(self._objective, self.point, move, changes)
        trial = yield from line_search(line, noise)
        snapshot = trial.point.snapshot if trial.point else line.snapshot_at(trial.length)
        return trial, snapshot.under(self._smoothing.after_step(line, trial))

    def _drop_leftovers(self) -> Task[None]:
        """A shortened step leaves small weights where the next one has exact zeros."""
        model, target = self.model, self.model + self._step.move
        if not self._objective.penalty.is_smooth and np.any((target == 0) != (model == 0)):
            slack = self._allowed() - self._excess_bound()
            point = yield from self._objective.at(
                Snapshot(self.point.datafit, target), self.point.moments
            )
            if point.objective <= self.objective + slack:
                self.point = point
