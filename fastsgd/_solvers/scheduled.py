"""Textbook SGD: the caller's rates, on X as given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from fastsgd._compilation import Array
from fastsgd._data.blocks import Block, Summary
from fastsgd._data.sources import Source
from fastsgd._objective.problem import Problem
from fastsgd._solvers.plateau import Pace, Plateau
from fastsgd._solvers.solver import Solver
from fastsgd.exceptions import DivergenceError
from fastsgd.kernels._descent import Rule
from fastsgd.kernels._epochs import Progress, Span, run_epoch
from fastsgd.kernels._matrices import entries_per_row
from fastsgd.kernels._shuffle import Shuffle
from fastsgd.kernels._threads import useful_threads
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


@dataclass(frozen=True)
class _Sweep:
    """The state of an epoch as it passes through the blocks."""

    progress: Progress
    loss: float = 0.0
    weight: float = 0.0

    def merged_with(self, branches: Sequence[Self], shares: Sequence[float]) -> "_Sweep":
        progress = self.progress.merged_with([branch.progress for branch in branches], shares)
        return _Sweep(progress, sum(b.loss for b in branches), sum(b.weight for b in branches))


class ScheduledSolver:
    """Runs epochs until the objective has not fallen by ``tol``, relatively, for a while."""

    name = "sgd"

    def __init__(
        self,
        source: Source,
        problem: Problem,
        options: ScheduledOptions,
        start: Array | None,
        state: dict[str, Any] | None = None,
    ) -> None:
        self._source, self._problem, self._options = source, problem, options
        self._summary = summary = source.total(Summary.of)
        if options.full_batch and not source.in_memory:
            raise ValueError("batch_size=None needs all rows in memory. Give a batch size.")
        summary.check_weight()
        self.finished = self.converged = False
        self.objective, self.rate, self.n_rows = np.nan, np.nan, summary.n_rows
        self.shortfall = (
            "Maximum number of iteration reached before convergence. "
            "Raise max_iter or tol, or use learning_rate='auto'."
        )
        self._start = np.zeros(summary.n_features + 1) if start is None else start
        state = state or {}
        self._progress = Progress.restored(state["progress"]) if state else Progress(self._start)
        if start is not None:
            self._progress = replace(self._progress, model=start)
        plateau = Plateau.restored(state["plateau"]) if state else Plateau()
        slowdown = state.get("slowdown", 1.0)
        self._pace = Pace(options.schedule, options.adaptive, options.patience, plateau, slowdown)
        self._n_epochs = state.get("n_epochs", 0)
        self._n_rows = state.get("n_rows", 0) + summary.n_rows
        self._weight = state.get("weight", 0.0) + summary.weight
        self._reference_loss = state.get("reference_loss", 0.0)
        self._resumed = bool(state)

        size = summary.n_rows if options.full_batch else options.rule.batch_size
        self._rule = options.rule._replace(
            batch_size=size,
            average_from=(options.average_after - 1) // size if options.average_after else -1,
            weight_scale=self._n_rows / self._weight,
        )

    @property
    def model(self) -> Array:
        last, average = self._progress.model, self._progress.average
        if average is None or not self._options.average_after:
            return last
        # An average is never exactly zero, so under L1 it keeps the zeros of the last iterate.
        return np.where(last == 0, 0.0, average) if self._problem.penalty.l1 else average

    def run_epoch(self) -> None:
        options = self._options
        seeds = (options.seed, self._n_epochs) if options.shuffle else None
        sweep = self._source.sweep(
            _descend_block,
            _Sweep(self._progress),
            self._problem.loss,
            self._rule,
            self._pace.rates,
            seeds,
        )
        self._progress = sweep.progress
        self._n_epochs += 1
        self.objective = sweep.loss / sweep.weight + self._problem.penalty.of_model(
            self._progress.model
        )
        if not np.isfinite(self.objective + self._progress.model.sum()):
            self._source.total(Block.refuse_non_finite)
            raise _diverged("is no longer finite")
        self.rate = self._pace.last_rate(self._progress.steps)

    def review(self, validation_score: float | None) -> None:
        tol = self._options.tol
        if tol is None:
            return
        if validation_score is None:
            value, tolerance = self.objective, tol * abs(self.objective)
        else:
            value, tolerance = -validation_score, tol
        self.finished = self.converged = self._pace.has_settled(value, tolerance, self.rate)

    def conclude(self) -> dict[str, Any]:
        self._check_result()
        return {
            "kind": "scheduled",
            "progress": self._progress.saved(),
            "plateau": self._pace.plateau.saved(),
            "slowdown": self._pace.slowdown,
            "n_epochs": self._n_epochs,
            "n_rows": self._n_rows,
            "weight": self._weight,
            "reference_loss": self._reference_loss,
        }

    def _check_result(self) -> None:
        """Compare the model with trivial ones on a few rows: a run can blow up yet stay finite."""
        problem, summary = self._problem, self._summary
        # A slope that is bounded cannot feed on itself; such a run is only noisy.
        can_blow_up = not problem.loss.has_bounded_slope
        if self._resumed:  # No warning is due, so a model within the known limit needs no more.
            if not can_blow_up:
                return
            weight, loss = self._source.total(_probe, problem.loss, [self.model], summary)
            if loss <= BLOW_UP * self._reference_loss * weight:
                return
        zero = np.zeros(summary.n_features + 1)
        constant = zero.copy()
        constant[-1] = problem.fit_intercept * problem.loss.constant_margin(summary.mean_target)
        models = [self.model, constant, zero] + ([] if self._resumed else [self._start])
        sums = self._source.total(_probe, problem.loss, models, summary)
        final, at_constant, *trivial = sums[1:] / sums[0]
        self._reference_loss = max(self._reference_loss, *np.abs(trivial))
        if can_blow_up and self._reference_loss > 0 and not final <= BLOW_UP * self._reference_loss:
            raise _diverged(f"grew to {final:.3g}, from {self._reference_loss:.3g} without a model")
        if at_constant > 0 and final > 2 * at_constant:
            self.converged = False
            self.shortfall = (
                "The fitted model is worse than predicting a constant, so the learning rate does "
                "not suit this data. Use learning_rate='auto', or change eta0, or standardise X."
            )


def scheduled_solvers(
    source: Source,
    targets: Any,
    problem: Problem,
    options: ScheduledOptions,
    starts: Sequence[Array | None],
    states: Sequence[dict[str, Any]] | None = None,
) -> list[Solver]:
    """Return the solvers of all outputs. ``states`` is what they concluded with last time."""
    return [
        ScheduledSolver(
            source.transformed(targets.select, k, problem.loss),
            problem,
            options,
            start,
            states[k] if states else None,
        )
        for k, start in enumerate(starts)
    ]


def _descend_block(
    block: Block,
    sweep: _Sweep,
    loss: Loss,
    rule: Rule,
    rates: Span,
    seeds: tuple[int, int] | None,
) -> _Sweep:
    n_rows, n_features = block.X.shape
    rows: Any = np.arange
    if seeds is not None and rule.batch_size < n_rows:
        rows = Shuffle(n_rows, n_features, block.generator(*seeds)).rows
    n_threads = useful_threads(n_rows * entries_per_row(block.X), block.n_threads)
    progress, loss_sum, weight_sum = run_epoch(
        block.X,
        block.y,
        block.weights,
        sweep.progress,
        loss.compiled,
        rule,
        rows,
        n_rows,
        rates,
        n_threads,
    )
    return _Sweep(progress, sweep.loss + loss_sum, sweep.weight + weight_sum)


def _probe(block: Block, loss: Loss, models: list[Array], summary: Summary) -> Array:
    """Return the weight of evenly spaced rows, then each model's weighted loss on them."""
    stride = int(min(summary.n_entries / _PROBE_ENTRIES, summary.n_rows / _PROBE_ROWS)) + 1
    weighted = len(block.weights) > 0
    rows = (
        np.flatnonzero(block.weights)[::stride].copy()
        if weighted
        else np.arange(0, len(block.y), stride)
    )
    sums = [block.weights[rows].sum() if weighted else len(rows)]
    for model in models:
        # At a rate of zero, an epoch only reads the loss.
        sums.append(
            run_epoch(
                block.X,
                block.y,
                block.weights,
                Progress(model),
                loss.compiled,
                Rule(),
                lambda start, stop: rows[start:stop],
                len(rows),
                lambda *_: np.zeros(1),
                1,
            )[1]
        )
    return np.array(sums)


def _diverged(symptom: str) -> DivergenceError:
    return DivergenceError(
        f"The descent diverged: the loss {symptom}. The learning rate is too high for this data. "
        "Use learning_rate='auto' without eta0 and power_t, which needs no scaling; or lower eta0 "
        "(fastsgd.lr_range_test suggests one), or standardise the columns of X."
    )
