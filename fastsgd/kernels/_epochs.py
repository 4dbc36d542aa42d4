"""Running `descend` over a whole epoch: its state, its slices and its threads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self, TypeAlias

import numpy as np

from fastsgd._compilation import Array
from fastsgd.kernels._descent import Rule, descend
from fastsgd.kernels._lanes import padded, padded_zeros
from fastsgd.kernels._matrices import Matrix, as_rows, entries_per_row
from fastsgd.kernels._optimizers import SGD
from fastsgd.kernels._quads import QUAD
from fastsgd.kernels._threads import map_in_threads, rows_per_call, waves
from fastsgd.kernels._truncation import LEDGER_WIDTH, OWED
from fastsgd.losses import CompiledLoss

Span: TypeAlias = Callable[[int, int], Array]  # (start, stop) to the rows or rates between them


@dataclass(frozen=True)
class Progress:
    """All that textbook SGD carries from one update to the next. Never changed in place."""

    model: Array  # the coefficients, then the intercept
    steps: int = 0
    paid: Array | None = None  # L1 penalty paid by each weight, then the total owed
    moments: Array | None = None
    average: Array | None = None
    n_averaged: int = 0

    def saved(self) -> dict[str, Any]:
        """Return plain data for a pickle. Its keys are part of the format."""
        return {
            "model": self.model,
            "steps": self.steps,
            "paid": self.paid,
            "moments": self.moments,
            "average": self.average,
            "n_averaged": self.n_averaged,
        }

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> Self:
        keys = "model", "steps", "paid", "moments", "average", "n_averaged"
        return cls(*(saved[key] for key in keys))

    def merged_with(self, branches: Sequence[Self], shares: Sequence[float]) -> "Progress":
        """Average runs that each started from here on rows of their own (local SGD)."""
        if len(branches) == 1:
            return branches[0]

        def mean(name: str, weights: Sequence[float]) -> Array | None:
            parts = [(getattr(run, name), w) for run, w in zip(branches, weights, strict=True)]
            parts = [(part, weight) for part, weight in parts if part is not None and weight]
            total = sum(weight for _, weight in parts)
            return reduce(np.add, (part * (w / total) for part, w in parts)) if parts else None

        model = mean("model", shares)
        assert model is not None
        n_averaged = sum(run.n_averaged for run in branches) - (len(branches) - 1) * self.n_averaged
        average = mean("average", [run.n_averaged for run in branches])
        if average is not None and self.average is not None:
            # Every branch counts the iterates from before the split; keep them once.
            repeated = (len(branches) - 1) * self.n_averaged
            average = average + (average - self.average) * (repeated / n_averaged)
        steps = self.steps + sum(run.steps - self.steps for run in branches)
        paid, moments = mean("paid", shares), mean("moments", shares)
        return Progress(model, steps, paid, moments, average, n_averaged)


def run_epoch(
    X: Matrix,
    y: Array,
    weights: Array,
    progress: Progress,
    loss: CompiledLoss,
    rule: Rule,
    rows: Span,
    n_rows: int,
    rates: Span,
    n_threads: int,
) -> tuple[Progress, float, float]:
    """Visit ``n_rows`` rows; return the new state and the sums of the losses and weights seen.

    Threads descend from the same model on slices of their own, and their models
    are averaged after each slice. Nothing is shared, so the result is repeatable.
    """
    size, first_step = rule.batch_size, progress.steps
    share = max(1, rows_per_call(X.shape[1], entries_per_row(X)) // size)

    def run(span: tuple[int, int]) -> tuple[Progress, float, float]:
        order = rows(span[0] * size, min(span[1] * size, n_rows))
        steps = range(first_step + span[0], first_step + span[1])
        etas = rates(steps.start, steps.stop)
        return _run_slice(X, y, weights, progress, loss, rule, order, etas, steps)

    loss_sum = weight_sum = 0.0
    for spans in waves(-(-n_rows // size), share, n_threads):
        branches, losses, seen = zip(*map_in_threads(run, spans), strict=True)
        with np.errstate(all="ignore"):
            progress = progress.merged_with(branches, [stop - start for start, stop in spans])
        loss_sum, weight_sum = loss_sum + sum(losses), weight_sum + sum(seen)
        if not np.isfinite(loss_sum):
            break
    return progress, loss_sum, weight_sum


def _run_slice(
    X: Matrix,
    y: Array,
    weights: Array,
    start: Progress,
    loss: CompiledLoss,
    rule: Rule,
    order: Array,
    rates: Array,
    steps: range,
) -> tuple[Progress, float, float]:
    d = X.shape[1]
    model = padded(start.model)
    batch = lasso = moments = iterate_sum = paid = None
    if rule.optimizer != SGD:
        moments = np.zeros((2, d + 1)) if start.moments is None else np.array(start.moments)
    elif rule.l1:
        paid = np.zeros(d + 1) if start.paid is None else np.array(start.paid)
        ledger = np.zeros((len(steps) + 1, LEDGER_WIDTH))
        ledger[0, OWED] = paid[d]
        lasso = paid, np.zeros(d, np.int64), ledger
    if rule.average_from >= 0:
        iterate_sum = np.zeros(d + 1)
    extras = lasso, moments, iterate_sum
    if rule.batch_size > 1 or rule.passive_aggressive or any(part is not None for part in extras):
        batch = padded_zeros(1, d + 1)[0], np.empty(d, np.int64)
    in_quads = rule.batch_size > 1 and lasso is None and isinstance(X, np.ndarray)
    state = model, batch, *extras, padded_zeros(1, QUAD)[0] if in_quads else None

    loss_sum, weight_sum = descend(
        as_rows(X), y, weights, order, rates, loss, rule, steps.start, d, *state
    )

    if lasso is not None:
        lasso[0][d] = lasso[2][-1, OWED]
    average, n_averaged = start.average, start.n_averaged
    if iterate_sum is not None and steps.stop > rule.average_from:
        n_averaged += steps.stop - max(steps.start, rule.average_from)
        with np.errstate(all="ignore"):
            earlier = 0.0 if average is None else start.n_averaged * average
            average = (earlier + iterate_sum) / n_averaged
    end = Progress(model[: d + 1], start.steps + len(steps), paid, moments, average, n_averaged)
    return end, loss_sum, weight_sum
