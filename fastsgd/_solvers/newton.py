"""Newton's method with a line search. The methods in `select` differ in how they find its step."""

from collections import deque
from dataclasses import replace

import numpy as np

from fastsgd._compilation import Array
from fastsgd._objective.datafit import Barrier, Datafit
from fastsgd._objective.objective import Iterate, Moments, Objective
from fastsgd._objective.requests import Snapshot
from fastsgd._objective.scheduling import Task
from fastsgd._objective.tolerance import EPSILON, Tolerance
from fastsgd._solvers.line_search import Line, line_search
from fastsgd._solvers.smoothing import Unsmoothed
from fastsgd._solvers.solver import Verdict
from fastsgd._solvers.steps import Step, StepFinder

# Steps without any progress before the gradient is taken for rounding noise, and before giving up.
_STUCK, _STALLED = 4, 16
_NOISE_MARGIN = 30  # The estimate of the rounding noise may be this much too low.
# An exact step on a matrix with a condition below 1e9 gains what it predicts to this precision.
_PREDICTION_ERROR = 1e-6


class Newton:
    """One problem. An epoch takes a step, then finds the next, whose size bounds the excess."""

    _step: Step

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
        self._n_idle = 0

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
    def moments(self) -> Moments:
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
        while is_warm and self._smoothing.is_primal_dual and self._gap > self._allowed():
            point, step = self.point, self._step
            lower = self._smoothing.sharper(point.snapshot, self._gap, 0.0, self._allowed())
            assert isinstance(lower, Barrier)
            yield from self._restart(replace(lower, lagging_height=None))
            if not self._gap + self._step.decrement < point.smoothing_gap + step.decrement:
                self.point, self._step = point, step
                return

    def epoch(self) -> Task[None]:
        step, moments, noise = self._step, self.point.moments, self._noise()
        if self._step_ends_the_fit():
            return
        length, gain = yield from self._take_step(noise)
        yield from self._find_step(length)
        self._gains_per_decrement.append(
            gain / step.decrement if gain > noise and step.decrement else 1.0
        )
        progressed = gain > noise or self._step.decrement < step.decrement / 2
        self._n_idle = 0 if progressed else self._n_idle + 1

        if self._is_within_tol() and (undamped := self._smoothing.undamped(self.point)):
            yield from self._restart(undamped)  # Damping makes the decrement too small.
        settled = self._is_within_tol() and (
            self._n_idle >= _STUCK
            or self._step.is_proved
            or (
                yield from self._smoothing.is_settled(
                    self.point, self._step, (moments, step.decrement), self._allowed()
                )
            )
        )
        is_zero = 0 <= self.objective <= EPSILON**2 * self._tolerance.constant_loss
        self.verdict = (
            Verdict.CONVERGED if settled or is_zero
            else Verdict.STALLED if self._n_idle >= _STALLED
            else Verdict.GO_ON
        )  # fmt: skip
        if settled:
            yield from self._drop_leftovers()

    @property
    def _gap(self) -> float:
        return max(self.point.smoothing_gap, 0.0)

    def _noise(self) -> float:
        return self._tolerance.resolution(self.point)

    def _allowed(self, gain: float = 0.0) -> float:
        return self._tolerance.allowed(self.objective - gain) + self._noise()

    @property
    def _caution(self) -> float:
        """A decrement is twice the excess: margin enough for a sample, not for a bending loss."""
        loss = self.point.datafit.loss
        return max(1.0, *self._gains_per_decrement) * (
            1.0 if loss.constant_hessian or loss.ramps else 2.0
        )

    def _excess_bound(self) -> float:
        step = self._step
        is_noise = (
            self._n_idle >= _STUCK
            and step.decrement_bound <= _NOISE_MARGIN * self._noise() + 1e-9 * abs(self.objective)
        )
        return self._gap + (0.0 if is_noise else self._caution * step.decrement_bound)

    def _is_within_tol(self) -> bool:
        return self._excess_bound() <= self._allowed()

    def _find_step(self, last_length: float = 1.0) -> Task[None]:
        noise, gap, caution, objective = self._noise(), self._gap, self._caution, self.objective

        def small_enough(gain: float) -> float:
            return max(self._tolerance.allowed(objective - gain) + noise - gap, 0.0) / caution

        self._step = yield from self._steps.find(self.point, small_enough, last_length)

    def _restart(self, datafit: Datafit) -> Task[None]:
        self.point = yield from self._objective.at(replace(self.point.snapshot, datafit=datafit))
        yield from self._find_step()

    def _step_ends_the_fit(self) -> bool:
        """Take an exact step on a quadratic without a pass, if rounding cannot matter to tol."""
        step, point = self._step, self.point
        end = point.objective - step.decrement / 2
        is_safe = _PREDICTION_ERROR * step.decrement < self._tolerance.allowed(end) and end > 0
        if not (point.datafit.loss.constant_hessian and step.is_exact and is_safe):
            return False
        snapshot = Snapshot(point.datafit, point.model + step.move)
        self.point = Iterate(
            snapshot, end, end, 2 * end, 0.0, np.zeros_like(step.move), point.moments
        )
        self.verdict = Verdict.CONVERGED
        return True

    def _take_step(self, noise: float) -> Task[tuple[float, float]]:
        """Move along the step, and sharpen the smoothing if it is due. Return length and gain."""
        move, changes = self._step.move, None
        if self.point.snapshot.margins is not None:
            changes = yield from self._objective.margins(move)
        line = Line(self._objective, self.point, move, changes)
        trial = yield from line_search(line, noise)
        snapshot = trial.point.snapshot if trial.point else line.snapshot_at(trial.length)
        snapshot = replace(snapshot, datafit=self._smoothing.after_step(line, trial))
        length, gain, point, gap = (
            trial.length,
            line.first.value - trial.value,
            trial.point,
            trial.smoothing_gap,
        )
        if gap > (allowed := self._allowed()) / 2:
            decrement = 0.0 if self._n_idle >= _STUCK else self._step.decrement
            if sharper := self._smoothing.sharper(snapshot, gap, decrement, allowed):
                snapshot, point, self._n_idle = replace(snapshot, datafit=sharper), None, 0
        if point and not self._smoothing.is_primal_dual:
            self.point = replace(point, snapshot=snapshot)
            return length, gain
        del line, trial, changes, point  # While other outputs catch up, hold no more than needed.
        self.point = replace(self.point, snapshot=snapshot)
        self.point = yield from self._objective.at(snapshot)
        return length, gain

    def _drop_leftovers(self) -> Task[None]:
        """A shortened step leaves small weights where the next one has exact zeros."""
        model, target = self.model, self.model + self._step.move
        if self._objective.penalty.l1 is not None and np.any((target == 0) != (model == 0)):
            slack = self._allowed() - self._excess_bound()
            point = yield from self._objective.at(
                Snapshot(self.point.datafit, target), self.point.moments
            )
            if point.objective <= self.objective + slack:
                self.point = point
