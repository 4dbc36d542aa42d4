"""Steering the smoothing of a loss from one Newton step to the next."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fastsgd._batch.newton.line_search import Line, Trial
from fastsgd._batch.newton.steps import Step
from fastsgd._design.design import RowSet
from fastsgd._jit.compilation import Array
from fastsgd._objective.baseline import Baseline
from fastsgd._objective.datafit import Barrier, Datafit, Envelope
from fastsgd._objective.loss_kernels import Smoothing
from fastsgd._objective.objective import CurvatureMoments, Iterate, Objective, over_margins
from fastsgd._objective.passes import Task
from fastsgd._objective.requests import AfterStep, Snapshot
from fastsgd._objective.tolerance import EPSILON, SUM_ERROR

_FIRST_HEIGHT, _LOWERING = 0.3, 8.0  # in typical losses; from one barrier to the next
_PRIMAL_CENTRING = 0.2  # Without duals, a step must end this much nearer to the central path.
_TILT = 1e-3  # Without a penalty, separable rows then settle a thousand margins from the kink.
_NARROWING = 3.0  # from one envelope to the next
# In typical curvatures. Damping is multiplied by x^2, so the least must spare far-out rows.
_LEAST_DAMPING, _FIRST_DAMPING, _DAMPING_FACTOR = 1e-100, 1e-5, 10.0
_SHORT_STEP, _FULL_STEP = 0.2, 0.8
_CONSTANT = 1e-12  # A variance below this share of the mean square is rounding.
_STEADY = 2.0  # Curvature that fell by less than this in a step is not about to vanish.


class Unsmoothed:
    """For the squared and the multinomial loss, and what the others share."""

    is_primal_dual = False

    def __init__(self, objective: Objective, baseline: Baseline) -> None:
        self._objective, self._baseline = objective, baseline
        self._is_led_by_sample = False

    def trust_sample(self) -> None:
        """The start is a sample's optimum, so far-out rows have no curvature unless steps fail."""
        self._is_led_by_sample = True

    def first(self, datafit: Datafit) -> Datafit:
        return datafit

    def after_step(self, line: Line, trial: Trial) -> Datafit:
        """Return the datafit for the end of a step. Its values must be those of the last."""
        return line.start.datafit

    def sharper(
        self, snapshot: Snapshot, gap: float, decrement: float, allowed: float
    ) -> Datafit | None:
        """Return a closer approximation of the loss, if its gap is what now holds the fit back."""
        return None

    def undamped(self, point: Iterate) -> Datafit | None:
        """Return the datafit with its true curvature, if it has more than that."""
        return None

    def is_steady(self, point: Iterate, step: Step, allowed: float) -> Task[bool]:
        """Whether the curvature behind a small decrement will still be there after the next steps.

        It can belong to a far-out row that is about to leave the curved part of its loss. It cannot
        if such rows hold less than the penalty does in every direction.
        """
        if point.datafit.loss.constant_hessian or self._is_led_by_sample:
            return True
        (*_, n_fleeting), _, lasting = yield from self._after_step(point, step)
        penalty, whole = self._objective.penalty, point.moments.second
        fleeting = np.abs(whole - lasting.second) + SUM_ERROR * whole
        centred = (fleeting + fleeting[:, -1:] * lasting.means(penalty.free[-1]) ** 2)[:, :-1]
        share = np.sum(centred / penalty.l2[:-1], where=centred > 0)
        return not n_fleeting or share + np.sum(fleeting[:, -1:] / lasting.total) < 1 / _STEADY

    def note_step(self, point: Iterate, before: CurvatureMoments, length: float) -> None:
        if length < _SHORT_STEP or self.has_lost_curvature(point, before):
            self._is_led_by_sample = False

    def has_lost_curvature(self, point: Iterate, before: CurvatureMoments) -> bool:
        """Whether the last step halved the curvature of some column."""
        now, then = self._diagonal(point.moments), self._diagonal(before)
        return not np.all(then <= _STEADY * now)

    def _diagonal(self, moments: CurvatureMoments) -> Array:
        penalty = self._objective.penalty
        return moments.variances(penalty.free[-1])[:, :-1] + penalty.l2[:-1]

    def _after_step(
        self, point: Iterate, step: Step
    ) -> Task[tuple[Array, float, CurvatureMoments]]:
        """Return the totals of `AfterStep`, the decrement that is hidden, and the lasting moments.

        That decrement is sum(g^2 / h), for the gradient g after the step and the curvature h that
        lasts, over the columns that lose most of theirs. Where none lasts, as for a level that
        holds only one class, no other row has anything to gain from the column.
        """
        penalty, end = self._objective.penalty, point.model + step.move
        answer = yield AfterStep(point.snapshot, step.move)
        gradient, *moments = answer.sums.reshape(3, *end.shape)
        gradient, lasting = penalty.with_ridge(gradient, end), CurvatureMoments(*moments)
        gradient -= gradient[:, -1:] * lasting.means(penalty.free[-1])
        at_zero = np.maximum(penalty.slope_off_zero(gradient) - penalty.l1, 0.0)
        slopes = np.where(end == 0, at_zero, gradient + penalty.l1 * np.sign(end))[:, :-1]
        kept = self._diagonal(lasting)
        has_some = (penalty.l2[:-1] > 0) | (kept > _CONSTANT * lasting.second[:, :-1])
        counts = has_some & (self._diagonal(point.moments) > _STEADY * kept)
        return answer.totals, float(np.sum(slopes[counts] ** 2 / kept[counts])), lasting


class Damped(Unsmoothed):
    """For smooth losses: Levenberg-Marquardt damping, which rises when a step overshoots."""

    _damping = _LEAST_DAMPING

    def first(self, datafit: Datafit) -> Datafit:
        assert isinstance(datafit, Envelope)
        return replace(
            datafit, smoothing=Smoothing(0.0, self._damping / self._baseline.natural_width)
        )

    def after_step(self, line: Line, trial: Trial) -> Datafit:
        if self._damping == _LEAST_DAMPING and trial.length >= _SHORT_STEP:
            return line.start.datafit
        if trial.length < _SHORT_STEP:
            self._damping = min(max(_DAMPING_FACTOR * self._damping, _FIRST_DAMPING), 1.0)
        elif trial.length >= _FULL_STEP:
            self._damping = self._damping / _DAMPING_FACTOR
            self._damping = self._damping if self._damping > EPSILON else _LEAST_DAMPING
        return self._with_damping(line.start)

    def undamped(self, point: Iterate) -> Datafit | None:
        if self._damping == _LEAST_DAMPING:
            return None
        self._damping = _LEAST_DAMPING
        return self._with_damping(point)

    def _with_damping(self, point: Iterate) -> Datafit:
        datafit, baseline = point.datafit, self._baseline
        assert isinstance(datafit, Envelope)
        if not (point.value > 0 and baseline.typical_loss > 0):
            return datafit
        # Once all rows are fitted there are no slopes to go by, but there is still the penalty.
        by_value = min(point.value / baseline.typical_loss, 1.0) / baseline.natural_width
        curvature = max(point.squared_slope / point.value, by_value)
        return replace(
            datafit, smoothing=datafit.smoothing._replace(damping=self._damping * curvature)
        )


class Multipliers(Damped):
    """For a user's loss, whose kinks are unknown: its Moreau envelope, with multipliers.

    Once that problem is nearly solved, each row's margin is shifted by its slope times the width,
    which removes the bias. Where that is slow, or rows are not in memory, the width shrinks.
    """

    _last_gap = np.inf

    def first(self, datafit: Datafit) -> Datafit:
        damped = super().first(datafit)
        assert isinstance(damped, Envelope)
        return replace(
            damped, smoothing=damped.smoothing._replace(width=self._baseline.natural_width)
        )

    def sharper(
        self, snapshot: Snapshot, gap: float, decrement: float, allowed: float
    ) -> Datafit | None:
        datafit, margins = snapshot.datafit, snapshot.margins
        assert isinstance(datafit, Envelope)
        if decrement > gap / 10:
            return None
        width, shifts = datafit.smoothing.width, None
        if margins is None or gap > self._last_gap / 2:
            width /= _NARROWING
        self._last_gap = gap
        if margins is not None:
            table, rows = self._objective.dataset.table, slice(0, margins.shape[1])
            slopes, shares = (
                datafit.terms(table, rows, margins).slopes[0],
                table.shares(rows, datafit.weight_scale),
            )
            shifts = width * slopes / np.where(shares > 0, shares, 1.0)
        return replace(datafit, smoothing=datafit.smoothing._replace(width=width), shifts=shifts)


class CentralPath(Unsmoothed):
    """For piecewise losses: a primal-dual interior-point method (Waechter and Biegler, 2006).

    The barrier's height falls whenever the Newton decrement is below it.
    """

    is_primal_dual = True

    def first(self, datafit: Datafit) -> Datafit:
        penalty, loss = self._objective.penalty, datafit.loss
        unbounded = loss.targets == "sign" and not penalty.covers_all
        height = _FIRST_HEIGHT * (self._baseline.typical_loss or 1.0) / len(loss.ramps)
        return Barrier(loss, datafit.output, datafit.weight_scale, height, _TILT * unbounded)

    def after_step(self, line: Line, trial: Trial) -> Datafit:
        barrier, margins, changes = line.start.datafit, line.start.snapshot.margins, line.changes
        assert isinstance(barrier, Barrier)
        if margins is None or changes is None:
            return replace(barrier, curvature_height=None)
        table = self._objective.dataset.table
        duals = tuple(np.empty(margins.shape[1]) for _ in barrier.loss.ramps)

        def step(slices: Iterator[RowSet]) -> int:
            for rows in slices:
                stepped, _ = barrier.stepped_duals(table, rows, margins[:, rows], changes[:, rows])
                for whole, part in zip(duals, stepped, strict=True):
                    whole[rows] = part
            return 0

        over_margins(table, 1, step)
        return replace(barrier, duals=duals)

    def sharper(
        self, snapshot: Snapshot, gap: float, decrement: float, allowed: float
    ) -> Datafit | None:
        barrier = snapshot.datafit
        assert isinstance(barrier, Barrier)
        if decrement > barrier.height * (1.0 if barrier.duals else _PRIMAL_CENTRING):
            return None
        return barrier.lowered_to(barrier.height * max(1 / _LOWERING, allowed / gap / 3))

    def is_steady(self, point: Iterate, step: Step, allowed: float) -> Task[bool]:
        """The slopes that a Newton step implies solve the dual problem, if they are in bounds."""
        (gap, overshoot, _), hidden, _ = yield from self._after_step(point, step)
        # However little a slope is out of bounds, a far-out cell can multiply that into anything.
        return bool(not overshoot and gap + hidden + step.decrement_bound <= allowed)


def smoothing_for(objective: Objective, baseline: Baseline, datafit: Datafit) -> Unsmoothed:
    loss, given = datafit.loss, (objective, baseline)
    if loss.ramps:
        return CentralPath(*given)
    if loss.constant_hessian or not isinstance(datafit, Envelope):
        return Unsmoothed(*given)
    return (Multipliers if loss.has_kinks else Damped)(*given)
