"""An epoch of `ScheduledSolver` on one dense row, with the same bits and far less Python."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastsgd._jit.compilation import Array
from fastsgd._jit.lanes import padded_zeros
from fastsgd._jit.matrices import NO_VALUES
from fastsgd._objective.penalty import Problem
from fastsgd._sgd.descent import descend
from fastsgd._sgd.epochs import summed_loss
from fastsgd._sgd.gradients import OneRow
from fastsgd._sgd.layouts import Packing
from fastsgd._sgd.optimizers import SGD
from fastsgd._sgd.plateau import Pace, Plateau
from fastsgd._sgd.progress import Progress
from fastsgd._sgd.scheduled import BLOW_UP, ScheduledOptions
from fastsgd._sgd.slices import Descent
from fastsgd.schedules import rates_between

_FIRST_ROW = np.zeros(1, np.int64)
_RATES_AHEAD = 256


class Step(NamedTuple):
    state: dict[str, Any]  # as `ScheduledSolver.conclude` gives it
    model: Array
    objective: float
    rate: float
    converged: bool


class ScheduledRow:
    """For one output, a batch size of one, and a schedule that depends on the step alone."""

    _descend: Any = None

    def __init__(self, problem: Problem, options: ScheduledOptions, n_features: int) -> None:
        self._problem, self._options, self._loss = problem, options, problem.loss.compiled
        self._rule = rule = options.rule_for(1, 1.0)
        extras = rule.l1, rule.optimizer != SGD, options.average_after, rule.passive_aggressive
        self._is_plain = not any(extras)
        self._can_blow_up = not problem.loss.has_bounded_slope
        self._is_squared = problem.loss.constant_hessian
        self._rates, self._first_rate = NO_VALUES, 0
        packing = Packing((n_features + 1,), sparse=False)
        self._model = packing.model(packing.pack(None))
        self._gradient = OneRow(padded_zeros(1, 1), padded_zeros(1, 2)[0])

    def step(self, state: dict[str, Any], X: Array, y: Array) -> Step | None:
        """Return None for anything out of the ordinary."""
        n_rows, weight, slowdown = state["n_rows"] + 1, state["weight"] + 1.0, state["slowdown"]
        rates, rule = self._rate_of(state["progress"]["steps"]), self._rule
        if slowdown != 1:
            rates = rates / slowdown
        if n_rows != weight:
            rule = rule._replace(weight_scale=n_rows / weight)
        update = self._plain_update if self._is_plain else self._any_update
        progress, loss = update(state["progress"], X, y, rates, rule)
        model = last = progress.model
        if progress.average is not None and self._options.average_after:
            model = np.where(last == 0, 0.0, progress.average) if rule.l1 else progress.average
        objective, rate = loss + self._problem.penalty.of_model(last), rates.item()
        after = self._loss_at(model, X, y) if self._can_blow_up else 0.0
        is_finite = math.isfinite(objective + (last.item(-1) if rule.l2 else np.vdot(last, last)))
        if not (is_finite and after <= BLOW_UP * state["reference_loss"]):
            return None

        options, plateau = self._options, Plateau.restored(state["plateau"])
        pace = Pace(options.schedule, options.adaptive, options.patience, plateau, slowdown)
        settled = options.tol is not None and pace.has_settled(
            objective, options.tol * abs(objective), rate
        )
        state = state | {
            "progress": progress.saved(),
            "plateau": plateau.saved(),
            "slowdown": pace.slowdown,
            "n_epochs": state["n_epochs"] + 1,
            "n_rows": n_rows,
            "weight": weight,
        }
        return Step(state, model, objective, rate, settled)

    def _rate_of(self, step: int) -> Array:
        position = step - self._first_rate
        if not 0 <= position < len(self._rates):
            rates = rates_between(self._options.schedule, step, step + _RATES_AHEAD)
            self._rates, self._first_rate, position = np.resize(rates, _RATES_AHEAD), step, 0
        return self._rates[position : position + 1]

    def _plain_update(
        self, saved: dict[str, Any], X: Array, y: Array, rates: Array, rule: Any
    ) -> tuple[Progress, float]:
        values, seen = self._model.values, self._gradient.seen
        d, size = X.size, self._model.size
        values[:d], values[size], seen[0], seen[1] = saved["model"][:d], saved["model"][d], 0.0, 0.0
        data, state = (X, y, NO_VALUES, rule.weight_scale), (self._model, self._gradient)
        arguments = data, _FIRST_ROW, rates, self._loss, rule, *state, None, None, None, 1.0
        if self._descend is None:  # The types never change, and testing them is slow.
            compiled: Any = descend.compile_for(*arguments)
            ScheduledRow._descend = compiled.get_overload(compiled.signatures[0])
        scale, _ = self._descend(*arguments)
        model = values[: d + 1] * scale
        model[d] = values[size]
        rest = None, None, saved["average"], saved["n_averaged"]
        return Progress(model, saved["steps"] + 1, *rest), seen.item(1) / seen.item(0)

    def _any_update(
        self, saved: dict[str, Any], X: Array, y: Array, rates: Array, rule: Any
    ) -> tuple[Progress, float]:
        descent = Descent((X, y, NO_VALUES), Progress.restored(saved), self._loss, rule)
        scale, _ = descent.run(_FIRST_ROW, rates, range(saved["steps"], saved["steps"] + 1), 1.0)
        loss, weight = descent.seen()
        return descent.progress(scale), loss / weight

    def _loss_at(self, model: Array, X: Array, y: Array) -> float:
        if not self._is_squared:
            return summed_loss(X, y, NO_VALUES, model, self._loss, _FIRST_ROW)
        residual = float(np.vdot(X, model[:-1])) + model.item(-1) - y.item()
        return residual * residual / 2
