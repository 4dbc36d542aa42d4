"""Epochs of textbook SGD over a source. Outputs that are in step share one pass over X."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastsgd._design.blocks import Block
from fastsgd._design.sources import Source
from fastsgd._jit.matrices import as_contiguous, entries_per_row
from fastsgd._sgd.block_momentum import threads_that_pay
from fastsgd._sgd.descent import Rule
from fastsgd._sgd.epochs import Span, run_epoch
from fastsgd._sgd.plateau import Pace
from fastsgd._sgd.progress import Progress
from fastsgd._sgd.shuffle import Shuffle
from fastsgd._sgd.slopes import row_loss
from fastsgd.losses import Loss


@dataclass
class Run:
    """The descent on one objective: that of an output, or the multinomial of all."""

    progress: Progress
    rule: Rule
    pace: Pace
    n_epochs: int
    finished: bool = False
    mean_loss: float = np.nan  # in the last epoch

    @property
    def position(self) -> tuple[Any, ...]:
        """Runs that agree in this take the same rows at the same rates."""
        progress = self.progress
        counts = self.n_epochs, progress.steps, progress.n_averaged
        return (
            self.rule,
            self.pace.slowdown,
            counts,
            progress.paid is None,
            progress.moments is None,
        )


class Epochs:
    """Advances ``runs``: one for each output of the source, or one for all."""

    def __init__(self, source: Source, loss: Loss, seed: int | None, runs: Sequence[Run]) -> None:
        self._source, self._loss, self._seed, self._runs = source, loss, seed, runs
        self._n_done = 0

    def reach(self, n_epochs: int) -> None:
        """Make one more epoch of all unfinished runs, unless another output has asked for it."""
        if self._n_done == n_epochs:
            return
        groups = defaultdict(list)
        for output, run in enumerate(self._runs):
            if not run.finished:
                groups[run.position].append(output)
        for outputs in groups.values():
            self._advance(outputs)
        self._n_done += 1

    def _advance(self, outputs: list[int]) -> None:
        runs, source = [self._runs[output] for output in outputs], self._source
        if len(runs) < len(self._runs):
            source = source.transformed(_with_outputs, outputs, len(self._runs))
        first, together = runs[0], len(runs) > 1
        start = Progress.stacked([run.progress for run in runs]) if together else first.progress
        seeds = None if self._seed is None else (self._seed, first.n_epochs)
        loss = self._loss, first.progress.model.shape
        sweep = source.sweep(
            _descend_block, _Sweep(start), *loss, first.rule, first.pace.rates, seeds
        )
        ends = sweep.progress.split() if together else [sweep.progress]
        losses = sweep.loss if together else [np.sum(sweep.loss)]
        for run, end, loss_sum in zip(runs, ends, losses, strict=True):
            run.progress, run.mean_loss = end, float(loss_sum / sweep.weight)
            run.n_epochs += 1


@dataclass(frozen=True)
class _Sweep:
    """The state of an epoch as it passes through the blocks."""

    progress: Progress
    loss: Any = 0.0  # a sum for each output
    weight: float = 0.0

    def merged_with(self, branches: Sequence[Self], shares: Sequence[float]) -> "_Sweep":
        progress = self.progress.merged_with([branch.progress for branch in branches], shares)
        return _Sweep(progress, sum(b.loss for b in branches), sum(b.weight for b in branches))


def _with_outputs(block: Block, outputs: list[int], n_outputs: int) -> Block:
    """Return the block with the targets of some outputs only."""
    if block.y.ndim == 2:
        y = as_contiguous(block.y[:, outputs if len(outputs) > 1 else outputs[0]], np.float64)
    elif len(outputs) == 1:
        y = np.where(block.y == outputs[0], 1.0, -1.0)
    else:
        numbers = np.full(n_outputs, -1)
        numbers[outputs] = range(len(outputs))
        y = numbers[block.y]
    return replace(block, y=y)


def _descend_block(
    block: Block,
    sweep: _Sweep,
    loss: Loss,
    model_shape: tuple[int, ...],
    rule: Rule,
    rates: Span,
    seeds: tuple[int, int] | None,
) -> _Sweep:
    n_rows, n_features = block.X.shape
    rows: Any = np.arange
    if seeds is not None and rule.batch_size < n_rows:
        rows = Shuffle(n_rows, n_features, block.generator(*seeds)).rows
    n_threads = threads_that_pay(n_rows * entries_per_row(block.X), n_features, block.n_threads)
    data, compiled = (block.X, block.y, block.weights), row_loss(loss, model_shape, block.y)
    progress, loss_sum, weight_sum = run_epoch(
        *data, sweep.progress, compiled, rule, rows, n_rows, rates, n_threads, "momentum"
    )
    return _Sweep(progress, sweep.loss + loss_sum, sweep.weight + weight_sum)
