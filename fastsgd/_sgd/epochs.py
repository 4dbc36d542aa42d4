"""A whole epoch of `descend`, cut into slices for Ctrl-C and for threads."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import Matrix, entries_per_row
from fastsgd._jit.threads import map_in_threads, rows_per_call, waves
from fastsgd._sgd.block_momentum import BlockMomentum, merges_per_epoch, shortest_slice
from fastsgd._sgd.descent import Rule
from fastsgd._sgd.progress import Progress
from fastsgd._sgd.slices import Descent
from fastsgd._sgd.slopes import RowLoss

Span: TypeAlias = Callable[[int, int], Array]  # (start, stop) to the rows or rates between them
# The new state, the sum of the losses seen (for several outputs, one each) and of the weights.
Outcome: TypeAlias = tuple[Progress, Any, float]

MERGES = "average", "momentum"


class _Epoch(NamedTuple):
    data: tuple[Matrix, Array, Array]
    loss: RowLoss
    rule: Rule
    rows: Span
    n_rows: int
    rates: Span
    first_step: int
    n_updates: int
    longest_slice: int  # in updates

    def cut(self, start: int, stop: int, n_before: int) -> tuple[Array, Array, range]:
        """Return the rows of some batches, and their rates and steps after ``n_before`` others."""
        size, first = self.rule.batch_size, self.first_step + n_before
        order, steps = (
            self.rows(start * size, min(stop * size, self.n_rows)),
            range(first, first + stop - start),
        )
        return order, self.rates(steps.start, steps.stop), steps


def run_epoch(
    X: Matrix,
    y: Array,
    weights: Array,
    progress: Progress,
    loss: RowLoss,
    rule: Rule,
    rows: Span,
    n_rows: int,
    rates: Span,
    n_threads: int,
    merge: str = "average",
) -> Outcome:
    """Visit ``n_rows`` rows.

    Threads descend from the same model on slices of their own, and their models
    are merged after each slice. Nothing is shared, so the result is repeatable.
    """
    if rule.batch_size > n_rows > 0:  # The batch size sets the room for slopes.
        rule = rule._replace(batch_size=n_rows)
    n_outputs, size = progress.model.size // (X.shape[1] + 1), rule.batch_size
    brief = rows_per_call(X.shape[1] * n_outputs, entries_per_row(X) * n_outputs)
    counts = progress.steps, -(-n_rows // size), max(1, brief // size)
    epoch = _Epoch((X, y, weights), loss, rule, rows, n_rows, rates, *counts)
    if merge == "momentum":
        n_slices = epoch.n_updates // shortest_slice(rule)
        while n_threads > 1 and n_threads * merges_per_epoch(n_threads) > n_slices:
            n_threads -= 1  # Too few updates to make up for the delay of the momentum.
        if n_threads > 1:
            return _merge_with_momentum(epoch, progress, n_threads)
    return _merge_by_average(epoch, progress, n_threads)


def _merge_by_average(epoch: _Epoch, progress: Progress, n_threads: int) -> Outcome:
    def run(span: tuple[int, int]) -> Outcome:
        descent = Descent(epoch.data, progress, epoch.loss, epoch.rule)
        scale, _ = descent.run(*epoch.cut(*span, span[0]), 1.0)
        return descent.progress(scale), *descent.seen()

    loss_sum = weight_sum = 0.0
    for spans in waves(epoch.n_updates, epoch.longest_slice, n_threads):
        branches, losses, seen = zip(*map_in_threads(run, spans), strict=True)
        with np.errstate(all="ignore"):
            progress = progress.merged_with(branches, [stop - start for start, stop in spans])
            loss_sum, weight_sum = loss_sum + sum(losses), weight_sum + sum(seen)
        if not np.isfinite(loss_sum).all():
            break
    return progress, loss_sum, weight_sum


@np.errstate(all="ignore")
def _merge_with_momentum(epoch: _Epoch, start: Progress, n_threads: int) -> Outcome:
    block = BlockMomentum(epoch.data[0], start, epoch.rule, n_threads)
    descents = [Descent(epoch.data, start, epoch.loss, epoch.rule, copy) for copy in block.copies]

    def run(task: tuple[Descent, list[int]]) -> tuple[Array, float, bool]:
        order, rates, steps = epoch.cut(*task[1])
        return order, *task[0].run(order, rates, steps, block.scale)

    n_merges = merges_per_epoch(n_threads, carried_on=start.block_momentum is not None)
    plan = _slices_far_apart(epoch, n_threads, n_merges)
    for wave in plan:
        ends = map_in_threads(run, [*zip(descents, wave, strict=True)])
        orders, scales, flushed = zip(*ends, strict=True)
        block.merge(orders, scales, any(flushed), last=wave is plan[-1])
    model, momentum = block.result()
    branches = [descent.progress(1.0) for descent in descents]
    end = replace(start.merged_with(branches, [1] * n_threads, model), block_momentum=momentum)
    losses, seen = zip(*(descent.seen() for descent in descents), strict=True)
    return end, sum(losses), sum(seen)


def _slices_far_apart(epoch: _Epoch, n_threads: int, n_merges: int) -> list[list[list[int]]]:
    """Return the arguments of `_Epoch.cut` for each merge and thread.

    Each thread works through its own part of the order. Neighbouring slices can be much alike,
    and then the curvature swings from merge to merge, which momentum amplifies without bound.
    """
    unit = shortest_slice(epoch.rule)
    n_units, n_brief = epoch.n_updates // unit, -(-epoch.n_updates // epoch.longest_slice)
    n_merges = min(max(n_merges, -(-n_brief // n_threads)), n_units // n_threads)
    cuts = np.arange(n_merges * n_threads + 1) * n_units // (n_merges * n_threads) * unit
    cuts[-1] = epoch.n_updates
    starts, stops = (ends.reshape(n_threads, n_merges).T for ends in (cuts[:-1], cuts[1:]))
    n_before = (stops - starts).cumsum().reshape(starts.shape) - (stops - starts)
    return np.stack([starts, stops, n_before], axis=-1).tolist()


def summed_loss(
    X: Matrix, y: Array, weights: Array, model: Array, loss: RowLoss, rows: Array
) -> float:
    """Return the weighted loss of some rows. At a rate of zero, an epoch only reads it."""
    visit = lambda start, stop: rows[start:stop], len(rows), lambda *_: np.zeros(1)
    return float(np.sum(run_epoch(X, y, weights, Progress(model), loss, Rule(), *visit, 1)[1]))
