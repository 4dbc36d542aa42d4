"""Textbook SGD: the caller's rates, on X as given."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastsgd._design.blocks import Block, Summary
from fastsgd._design.sources import Source
from fastsgd._jit.compilation import Array
from fastsgd._objective.penalty import Problem
from fastsgd._sgd.descent import Rule
from fastsgd._sgd.epochs import summed_loss
from fastsgd._sgd.plateau import Pace, Plateau
from fastsgd._sgd.progress import Progress
from fastsgd._sgd.slopes import row_loss
from fastsgd._sgd.sweeps import Epochs, Run
from fastsgd.exceptions import DivergenceError
from fastsgd.losses import Loss
from fastsgd.schedules import Schedule

# A loss this many times that of the zero model and of the first model has blown up.
BLOW_UP = 1e3
_PROBE_ENTRIES, _PROBE_ROWS = 1 << 17, 64


class ScheduledOptions(NamedTuple):
    tol: float | None
    patience: int
    schedule: Schedule
    adaptive: bool
    rule: Rule
    full_batch: bool
    average_after: int  # rows; zero for no averaging
    shuffle: bool
    seed: int

    def rule_for(self, batch_size: int, weight_scale: float) -> Rule:
        """Return the rule once the data has settled what depends on it."""
        average_from = (self.average_after - 1) // batch_size if self.average_after else -1
        return self.rule._replace(
            batch_size=batch_size, average_from=average_from, weight_scale=weight_scale
        )


def scheduled_solvers(
    source: Source,
    targets: Any,
    problem: Problem,
    options: ScheduledOptions,
    starts: Sequence[Array | None],
    states: Sequence[dict[str, Any]] | None = None,
) -> list["ScheduledSolver"]:
    """Return a solver for each output, or one for all classes of a multinomial.

    ``states`` is what the solvers concluded with last time.
    """
    loss, n_outputs = problem.loss, len(starts)
    if loss.is_multiclass and n_outputs > 1:
        source, state = source.transformed(targets.encode, loss), _joined(states)
        return [ScheduledSolver(source, problem, options, starts, state, n_classes=n_outputs)]
    solvers = [
        ScheduledSolver(source.transformed(targets.select, k, loss), problem, options, start, state)
        for k, (start, state) in enumerate(zip(starts, _separate(states, n_outputs), strict=True))
    ]
    summary = solvers[0].summary
    # Joining the models costs their width, which a few sparse rows in memory do not repay.
    if n_outputs > 1 and (summary.n_entries > summary.n_features or not source.in_memory):
        seed, runs = options.seed if options.shuffle else None, [solver.run for solver in solvers]
        shared = Epochs(source.transformed(targets.encode, loss), loss, seed, runs)
        for solver in solvers:
            solver.epochs = shared
    return solvers


def _joined(states: Sequence[dict[str, Any]] | None) -> dict[str, Any]:
    """Return the state of a multinomial. From another loss, it takes the models and the clock."""
    if not states or len(states) == 1 or not states[0]:
        return states[0] if states else {}
    latest = max(states, key=lambda state: state["progress"]["steps"])
    models = np.array([state["progress"]["model"] for state in states])
    progress = Progress(models, latest["progress"]["steps"])
    return latest | {"progress": progress.saved(), "plateau": Plateau().saved()}


def _separate(states: Sequence[dict[str, Any]] | None, n_outputs: int) -> Sequence[dict[str, Any]]:
    """Return a state for each output, even if the last loss was the multinomial."""
    if not states or not states[0]:
        return [{}] * n_outputs
    if len(states) == n_outputs:
        return states
    outputs, plateau = Progress.restored(states[0]["progress"]).split(), Plateau().saved()
    return [states[0] | {"progress": output.saved(), "plateau": plateau} for output in outputs]


class ScheduledSolver:
    """Runs epochs until the objective has not fallen by ``tol``, relatively, for a while.

    With ``n_classes`` it fits a multinomial, and ``start`` has a row or None for each class.
    """

    name = "sgd"

    def __init__(
        self,
        source: Source,
        problem: Problem,
        options: ScheduledOptions,
        start: Any,
        state: dict[str, Any] | None = None,
        n_classes: int | None = None,
    ) -> None:
        self._source, self._problem, self._options = source, problem, options
        self.summary = summary = source.total(Summary.of)
        if options.full_batch and not source.in_memory:
            raise ValueError("batch_size=None needs all rows in memory. Give a batch size.")
        summary.check_weight()
        self.finished = self.converged = False
        self.objective, self.rate, self.n_rows = np.nan, np.nan, summary.n_rows
        self.shortfall = (
            "Maximum number of iteration reached before convergence. "
            "Raise max_iter or tol, or use learning_rate='auto'."
        )
        state = state or {}
        self._n_rows = state.get("n_rows", 0) + summary.n_rows
        self._weight = state.get("weight", 0.0) + summary.weight
        self._reference_loss = state.get("reference_loss", 0.0)
        self._resumed, self._n_asked = bool(state), 0

        progress = _first_progress(state, start, summary.n_features, n_classes)
        self._start = progress.model
        batch_size = summary.n_rows if options.full_batch else options.rule.batch_size
        rule = options.rule_for(batch_size, self._n_rows / self._weight)
        plateau = Plateau.restored(state["plateau"]) if state else Plateau()
        slowdown = state.get("slowdown", 1.0)
        pace = Pace(options.schedule, options.adaptive, options.patience, plateau, slowdown)
        self.run = Run(progress, rule, pace, state.get("n_epochs", 0))
        seed = options.seed if options.shuffle else None
        self.epochs = Epochs(source, problem.loss, seed, [self.run])

    @property
    def model(self) -> Array:
        last, average = self.run.progress.model, self.run.progress.average
        if average is None or not self._options.average_after:
            return last
        # An average is never exactly zero, so under L1 it keeps the zeros of the last iterate.
        return np.where(last == 0, 0.0, average) if self._problem.penalty.l1 else average

    def run_epoch(self) -> None:
        self._n_asked += 1
        self.epochs.reach(self._n_asked)
        progress = self.run.progress
        self.objective = self.run.mean_loss + self._problem.penalty.of_model(progress.model)
        if not np.isfinite(self.objective + progress.model.sum()):
            self._source.total(Block.refuse_non_finite)
            raise _diverged("is no longer finite")
        self.rate = self.run.pace.last_rate(progress.steps)

    def review(self, validation_score: float | None) -> None:
        tol = self._options.tol
        if tol is None:
            return
        if validation_score is None:
            value, tolerance = self.objective, tol * abs(self.objective)
        else:
            value, tolerance = -validation_score, tol
        settled = self.run.pace.has_settled(value, tolerance, self.rate)
        self.finished = self.converged = self.run.finished = settled

    def conclude(self) -> dict[str, Any]:
        self._check_result()
        return {
            "kind": "scheduled",
            "progress": self.run.progress.saved(),
            "plateau": self.run.pace.plateau.saved(),
            "slowdown": self.run.pace.slowdown,
            "n_epochs": self.run.n_epochs,
            "n_rows": self._n_rows,
            "weight": self._weight,
            "reference_loss": self._reference_loss,
        }

    def _check_result(self) -> None:
        """Compare the model with trivial ones on a few rows: a run can blow up yet stay finite."""
        problem, summary = self._problem, self.summary
        # A slope that is bounded cannot feed on itself; such a run is only noisy.
        can_blow_up = not problem.loss.has_bounded_slope
        if self._resumed:  # No warning is due, so a model within the known limit needs no more.
            if not can_blow_up:
                return
            weight, loss = self._source.total(_probe, problem.loss, [self.model], summary)
            if loss <= BLOW_UP * self._reference_loss * weight:
                return
        zero = np.zeros(self._start.shape)
        constant = zero.copy()
        constant[..., -1] = self._constant_margin() if problem.fit_intercept else 0.0
        models = [self.model, constant]
        if can_blow_up:
            models += [zero] if self._resumed or not self._start.any() else [zero, self._start]
        sums = self._source.total(_probe, problem.loss, models, summary)
        final, at_constant, *trivial = sums[1:] / sums[0]
        self._reference_loss = max([self._reference_loss, *np.abs(trivial)])
        if can_blow_up and self._reference_loss > 0 and not final <= BLOW_UP * self._reference_loss:
            raise _diverged(f"grew to {final:.3g}, from {self._reference_loss:.3g} without a model")
        if at_constant > 0 and final > 2 * at_constant:
            self.converged = False
            self.shortfall = (
                "The fitted model is worse than predicting a constant, so the learning rate does "
                "not suit this data. Use learning_rate='auto', or change eta0, or standardise X."
            )

    def _constant_margin(self) -> Array | float:
        if self._start.ndim == 1:
            return self._problem.loss.constant_margin(self.summary.mean_target)
        shares = self._source.total(_class_weights, len(self._start)) / self.summary.weight
        return np.log(np.maximum(shares, np.finfo(float).tiny))


def _first_progress(
    state: dict[str, Any], start: Any, n_features: int, n_classes: int | None
) -> Progress:
    """Return the saved progress, or none, with the model replaced where a start is given."""
    shape = (n_features + 1,) if n_classes is None else (n_classes, n_features + 1)
    progress = Progress.restored(state["progress"]) if state else Progress(np.zeros(shape))
    if n_classes is not None and any(row is not None for row in start):
        pairs = zip(start, progress.model, strict=True)
        return replace(
            progress, model=np.array([old if new is None else new for new, old in pairs])
        )
    return progress if n_classes is not None or start is None else replace(progress, model=start)


def _class_weights(block: Block, n_classes: int) -> Array:
    return np.bincount(block.y, block.weights if len(block.weights) else None, n_classes)


def _probe(block: Block, loss: Loss, models: list[Array], summary: Summary) -> Array:
    """Return the weight of evenly spaced rows, then each model's weighted loss on them."""
    stride = int(min(summary.n_entries / _PROBE_ENTRIES, summary.n_rows / _PROBE_ROWS)) + 1
    weighted = len(block.weights) > 0
    rows = (
        np.flatnonzero(block.weights)[::stride].copy()
        if weighted
        else np.arange(0, len(block.y), stride)
    )
    weight = block.weights[rows].sum() if weighted else len(rows)
    data, compiled = (block.X, block.y, block.weights), row_loss(loss, models[0].shape, block.y)
    return np.array([weight, *(summed_loss(*data, model, compiled, rows) for model in models)])


def _diverged(symptom: str) -> DivergenceError:
    return DivergenceError(
        f"The descent diverged: the loss {symptom}. The learning rate is too high for this data. "
        "Use learning_rate='auto' without eta0 and power_t, which needs no scaling; or lower eta0 "
        "(fastsgd.lr_range_test suggests one), or standardise the columns of X."
    )
