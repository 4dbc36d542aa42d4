"""Textbook SGD as the estimators see it: a whole fit, a chunk, a single row, a saved state."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from fastsgd._design.blocks import Block
from fastsgd._design.sources import MemorySource, Source
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import NO_VALUES, Matrix
from fastsgd._objective.penalty import Penalty, Problem
from fastsgd._sgd.blow_up import (
    BLOW_UP,
    Totals,
    constant_margins,
    diverged,
    mean_losses,
)
from fastsgd._sgd.epochs import summed_losses
from fastsgd._sgd.one_call import descend_at_once
from fastsgd._sgd.plateau import Pace, Plateau
from fastsgd._sgd.scheduled import Descent, ScheduledOptions, descend_block, with_outputs
from fastsgd._sgd.state import STEPS, State, carry_over, state_from_format_2
from fastsgd.schedules import rates_between

_FIRST_ROW = np.zeros(1, np.int64)
_RATES_AHEAD = 256  # A schedule costs as much for one step as for this many.


class Record(NamedTuple):
    """How far one objective has come: that of an output, or the multinomial of all."""

    n_epochs: int = 0
    best: float = math.inf
    n_stale: int = 0
    slowdown: float = 1.0
    reference_loss: float = 0.0  # the largest of a trivial model


@dataclass(eq=False, slots=True)
class ScheduledLearner:
    """Never changed in place."""

    descent: Descent
    records: list[Record]
    n_rows: int  # in all calls; with their weight, it scales the sample weights to a mean of one
    weight: float
    penalty: Penalty
    epsilon: float | None
    converged: bool
    last_objective: float = np.nan
    rate: float = np.nan
    name = "sgd"
    warning = None

    def objective(self) -> float:
        return self.last_objective

    def coef(self) -> Array:
        return self.descent.model(self.penalty.has_l1)[0] + 0.0

    def sparse_coef(self) -> Matrix:
        return sp.csr_matrix(self.coef())

    def intercept(self) -> Array:
        return self.descent.model(self.penalty.has_l1)[1] + 0.0

    def products(self, X: Matrix) -> Array:
        return X @ self.descent.model(self.penalty.has_l1)[0].T

    def undo(self) -> None:
        pass

    def saved(self) -> dict[str, Any]:
        return {
            "coef": self.descent.coef,
            "intercept": self.descent.intercept,
            "state": self.descent.state._asdict(),
            "records": [record._asdict() for record in self.records],
            "penalty": [self.penalty.l1, self.penalty.l2],
        } | {name: getattr(self, name) for name in ("n_rows", "weight", "epsilon", "converged")}

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> Self:
        state = State._make(saved["state"][name] for name in State._fields)
        descent = Descent(saved["coef"], saved["intercept"], state)
        records = [Record(**record) for record in saved["records"]]
        known = Penalty(*saved["penalty"]), saved["epsilon"], saved["converged"]
        return cls(descent, records, saved["n_rows"], saved["weight"], *known)

    @classmethod
    def from_format_2(
        cls, states: list[dict[str, Any]], averages: bool, *known: Any
    ) -> "ScheduledLearner":
        """Read what release 0.1 or 0.2 saved. ``known`` is the penalty, epsilon and convergence."""
        model = np.vstack([state["progress"]["model"] for state in states])
        state = state_from_format_2([state["progress"] for state in states], averages)
        records = [
            Record(s["n_epochs"], **s["plateau"], **{key: s[key] for key in Record._fields[-2:]})
            for s in states
        ]
        descent = Descent(model[:, :-1].copy(), model[:, -1].copy(), state)
        return cls(descent, records, states[0]["n_rows"], states[0]["weight"], *known)


def _pace(options: ScheduledOptions, record: Record) -> Pace:
    return Pace(options.schedule, options.adaptive, options.patience, slowdown=record.slowdown)


def _reviewed(
    options: ScheduledOptions, record: Record, objective: float, rate: float, score: float | None
) -> tuple[Record, bool]:
    """Return the record after an epoch, and whether its objective, or the score, has settled."""
    n_epochs, best, n_stale, slowdown, reference_loss = record
    plateau, settled = Plateau(best, n_stale), False
    if options.tol is not None:
        value, unit = (objective, abs(objective)) if score is None else (-score, 1.0)
        if plateau.reached(value, options.tol * unit, options.patience):
            pace = _pace(options, record)
            settled, slowdown = not pace.slow_down(rate), pace.slowdown
    return Record(n_epochs + 1, plateau.best, plateau.n_stale, slowdown, reference_loss), settled


def _objectives(problem: Problem, coef: Array, seen: Array) -> list[float]:
    """Return the mean loss that a pass saw, plus the penalty."""
    (weight, *values), l1, l2 = seen.tolist(), problem.penalty.l1, problem.penalty.l2
    for k, loss in enumerate(values):
        row = coef[k]
        values[k] = loss / weight + (l2 / 2 * float(row.dot(row)) if l2 else 0.0)
        if l1:
            values[k] += l1 * float(np.abs(row).sum())
    return [sum(values)] if len(values) > 1 and problem.loss.is_multiclass else values


class ScheduledFit:
    """Runs epochs until each objective has not fallen by ``tol``, relatively, for a while.

    Outputs that are in step share one pass over X. ``source`` holds targets as they were read.
    ``start`` has a row for each output, which ends in its intercept.
    """

    name = "sgd"

    def __init__(
        self,
        source: Source,
        targets: Any,
        problem: Problem,
        options: ScheduledOptions,
        start: Array | None,
        previous: ScheduledLearner | None = None,
    ) -> None:
        self._source = source.transformed(targets.encode, problem.loss)
        self._problem, self._options, self._is_resumed = problem, options, previous is not None
        self._totals = totals = self._source.total(Totals.of)
        if options.batch_size is None and not source.in_memory:
            raise ValueError("batch_size=None needs all rows in memory. Give a batch size.")
        if not totals.weight:
            raise ValueError("The weights of all rows are zero. Give some row a positive weight.")
        self._all_rows = totals.n_rows + (previous.n_rows if previous else 0)
        self._all_weight = totals.weight + (previous.weight if previous else 0.0)
        self.n_rows, self.rate, self.objective = totals.n_rows, np.nan, np.nan
        self.shortfall = (
            "Maximum number of iteration reached before convergence. "
            "Raise max_iter or tol, or use learning_rate='auto'."
        )

        shape = targets.n_outputs, totals.n_features
        state = options.blank_state(problem, shape, totals.n_rows)
        self._descent, self._start = Descent(np.zeros(shape), np.zeros(shape[0]), state), start
        self._records = [Record()] * (1 if problem.loss.is_multiclass else shape[0])
        if previous is not None:
            self._resume(previous)
        if start is not None:
            self._descent.coef[:], self._descent.intercept[:] = start[:, :-1], start[:, -1]
        self._objectives, self._rates = np.full((2, len(self._records)), np.nan)
        self._running, self._is_poor = list(range(len(self._records))), False

    def _resume(self, previous: ScheduledLearner) -> None:
        """Go on from a copy, perhaps with more columns or with other parameters."""
        old, new = previous.descent, self._descent
        new.coef[:, : old.coef.shape[1]], new.intercept[:] = old.coef, old.intercept
        steps = old.state.counts[:, STEPS]
        if len(previous.records) == len(self._records):
            self._records = list(previous.records)
        else:  # The loss has changed to or from the multinomial: the latest clock goes on.
            latest = previous.records[steps.argmax()]
            self._records = [latest._replace(best=math.inf, n_stale=0)] * len(self._records)
        if len(self._records) > 1 or (steps == steps[0]).all():
            carry_over(old.state, new.state)
        else:
            new.state.counts[:, STEPS] = steps.max()

    @property
    def finished(self) -> bool:
        return not self._running

    @property
    def converged(self) -> bool:
        return self.finished and not self._is_poor

    @property
    def model(self) -> Array:
        return np.column_stack(self._descent.model(self._problem.penalty.has_l1))

    def run_epoch(self) -> None:
        in_step = defaultdict(list)
        for k in self._running:
            record, counts = self._records[k], self._descent.state.counts[k].tolist()
            in_step[record.n_epochs, record.slowdown, *counts].append(k)
        for group in in_step.values():
            self._advance(group)
        self.rate = self._rates.item(self._running[0])
        self.objective = sum(self._objectives.tolist())  # NumPy's sum would round unlike a row's.

    def _advance(self, group: list[int]) -> None:
        source, descent, record = self._source, self._descent, self._records[group[0]]
        is_part, pace = len(group) < len(self._records), _pace(self._options, record)
        if is_part:
            source = source.transformed(with_outputs, group, len(self._records))
            descent = descent.of_outputs(group)
        # Blocks on a cluster all start from the same descent, so each needs its own copy.
        given = source.in_memory, self._problem, self._options, self._all_rows / self._all_weight
        descent = replace(descent, seen=0.0)
        descent = source.sweep(descend_block, descent, *given, pace.rates, record.n_epochs)
        objectives = _objectives(self._problem, descent.coef, descent.seen)
        if not np.isfinite(objectives).all():
            source.total(Block.refuse_non_finite)
            raise diverged("is no longer finite")
        self._objectives[group] = objectives
        self._rates[group] = pace.last_rate(descent.state.steps)
        if is_part:
            self._descent.set_outputs(group, descent)
        else:
            self._descent = descent

    def review(self, validation_score: float | None) -> None:
        for k in list(self._running):
            outcome = self._objectives.item(k), self._rates.item(k), validation_score
            self._records[k], settled = _reviewed(self._options, self._records[k], *outcome)
            if settled:
                self._running.remove(k)

    def conclude(self) -> ScheduledLearner:
        """Raise if the model is garbage."""
        self._check_result()
        problem = self._problem
        outcome = problem.penalty, problem.epsilon, self.converged, self.objective, self.rate
        return ScheduledLearner(
            self._descent, self._records, self._all_rows, self._all_weight, *outcome
        )

    def _check_result(self) -> None:
        problem, start = self._problem, self._start
        # A slope that is bounded cannot feed on itself; such a run is only noisy.
        can_blow_up = not problem.loss.has_bounded_slope
        if self._is_resumed and not can_blow_up:
            return
        losses_of = partial(mean_losses, self._source, self._totals, problem.loss)
        coef, intercept = self._descent.model(problem.penalty.has_l1)
        known = np.array([record.reference_loss for record in self._records])
        # No warning is due on a later chunk, so a model within the known limit needs no more.
        if self._is_resumed and (losses_of((coef, intercept)) <= BLOW_UP * known).all():
            return
        zeros, margins = np.zeros(coef.shape), constant_margins(self._source, problem, len(coef))
        trivial = [(zeros, np.zeros(len(coef)))] if can_blow_up else []
        if can_blow_up and start is not None and not self._is_resumed:
            trivial.append((start[:, :-1].copy(), start[:, -1]))
        final, at_constant, *others = losses_of((coef, intercept), (zeros, margins), *trivial)
        known = np.abs([known, *others]).max(axis=0)
        for k, limit in enumerate(known.tolist()):
            if can_blow_up and limit > 0 and not final[k] <= BLOW_UP * limit:
                raise diverged(f"grew to {final[k]:.3g}, from {limit:.3g} without a model")
            self._records[k] = self._records[k]._replace(reference_loss=limit)
        if np.any((at_constant > 0) & (final > 2 * at_constant)):
            self._is_poor = True
            self.shortfall = (
                "The fitted model is worse than predicting a constant, so the learning rate does "
                "not suit this data. Use learning_rate='auto', or change eta0, or standardise X."
            )


class ScheduledTrainer:
    """Serves `partial_fit` for as long as the parameters stay the same."""

    def __init__(self, problem: Problem, options: ScheduledOptions) -> None:
        self._problem, self._options = problem, options
        # A schedule of the user's own may depend on more than the step, so it is not read ahead.
        is_named = getattr(options.schedule, "__module__", "") == "fastsgd.schedules"
        self._serves_rows = is_named and options.batch_size is not None
        self._first_rate, self._rates = 0, NO_VALUES
        self._row_loss = cache(partial(options.row_loss, problem.loss))
        self._is_bounded, self._is_squared = (
            problem.loss.has_bounded_slope,
            problem.loss.constant_hessian,
        )

    def learn(self, previous: Any, start: Any, block: Block, targets: Any) -> ScheduledLearner:
        """Make an epoch. ``start`` is None to go on from the weights of ``previous``, if any.

        Else it is a CSR matrix of coefficients and the intercepts. Either may be None.
        """
        if not isinstance(previous, ScheduledLearner):
            start = start or (previous and (previous.sparse_coef(), previous.intercept()))
            previous = None
        weights = None
        if start:
            weights = np.zeros((targets.n_outputs, block.X.shape[1] + 1))
            if start[0] is not None:
                weights[:, : start[0].shape[1]] = start[0].toarray()
            if start[1] is not None:
                weights[:, -1] = start[1]
        given = MemorySource(block), targets, self._problem, self._options
        fit = ScheduledFit(*given, weights, previous)
        fit.run_epoch()
        fit.review(None)
        return fit.conclude()

    def learn_row(self, learner: Any, X: Matrix, y: Array) -> ScheduledLearner | None:
        """Learn one clean row with the bits of `learn` and less Python. None leaves it to that."""
        problem, options, records = self._problem, self._options, learner.records
        if not (self._serves_rows and isinstance(X, np.ndarray) and _are_in_step(learner)):
            return None
        descent, n_rows, weight = learner.descent.copy(), learner.n_rows + 1, learner.weight + 1.0
        coef, state, penalty = descent.coef, descent.state, problem.penalty
        rates, several = self._rate_at(state.steps), len(coef) if len(coef) > 1 else None
        if records[0].slowdown != 1:
            rates = rates / records[0].slowdown
        data = X, y[0].astype(np.int64) if several else y[0], NO_VALUES, n_rows / weight
        visit = data, _FIRST_ROW, rates, self._row_loss(len(coef))
        model = coef, descent.intercept, problem.fit_intercept, state
        seen = descend_at_once(*visit, *model, several, None, penalty.l1 or None, penalty.l2)
        if not (len(seen) and (self._is_bounded or self._is_tame(descent, X, data[1], records))):
            return None
        objectives, rate = _objectives(problem, coef, seen), rates.item()
        records, converged = records.copy(), True
        for k, objective in enumerate(objectives):
            records[k], settled = _reviewed(options, records[k], objective, rate, None)
            converged &= settled
        outcome = penalty, learner.epsilon, converged, sum(objectives), rate
        return ScheduledLearner(descent, records, n_rows, weight, *outcome)

    def _rate_at(self, step: int) -> Array:
        if not 0 <= step - self._first_rate < len(self._rates):
            rates = rates_between(self._options.schedule, step, step + _RATES_AHEAD)
            self._first_rate, self._rates = step, np.resize(rates, (_RATES_AHEAD, 1))
        return self._rates[step - self._first_rate]

    def _is_tame(self, descent: Descent, X: Array, y: Array, records: list[Record]) -> bool:
        """Whether the new model's loss on its row is within the limit that is known."""
        coef, intercept = descent.model(self._problem.penalty.has_l1)
        if self._is_squared and len(coef) == 1:
            residual = float(np.vdot(X, coef)) + intercept.item() - y.item()
            return residual * residual / 2 <= BLOW_UP * records[0].reference_loss
        data, loss = (X, y, NO_VALUES, 1.0), self._problem.loss.compiled
        limits = [BLOW_UP * record.reference_loss for record in records]
        return bool((summed_losses(data, loss, _FIRST_ROW, coef, intercept) <= limits).all())


def _are_in_step(learner: ScheduledLearner) -> bool:
    counts, first = learner.descent.state.counts, learner.records[0]
    return len(counts) == 1 or (
        (counts == counts[0]).all() and all(r.slowdown == first.slowdown for r in learner.records)
    )
