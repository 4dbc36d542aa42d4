"""A whole epoch of `descend`, cut into slices for Ctrl-C and for threads."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from fastsgd._compilation import Array
from fastsgd.kernels._descent import Rule
from fastsgd.kernels._matrices import Matrix, entries_per_row
from fastsgd.kernels._progress import Progress
from fastsgd.kernels._slices import run_slice
from fastsgd.kernels._slopes import RowLoss
from fastsgd.kernels._threads import map_in_threads, rows_per_call, waves

Span: TypeAlias = Callable[[int, int], Array]  # (start, stop) to the rows or rates between them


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
) -> tuple[Progress, Any, float]:
    """Visit ``n_rows`` rows; return the new state and the sums of the losses and weights seen.

    A model of several outputs gets a sum of losses for each.
    Threads descend from the same model on slices of their own, and their models
    are averaged after each slice. Nothing is shared, so the result is repeatable.
    """
    size, first_step = rule.batch_size, progress.steps
    n_outputs = len(np.atleast_2d(progress.model))
    share = max(1, rows_per_call(X.shape[1] * n_outputs, entries_per_row(X) * n_outputs) // size)

    def run(span: tuple[int, int]) -> tuple[Progress, Any, float]:
        order = rows(span[0] * size, min(span[1] * size, n_rows))
        steps = range(first_step + span[0], first_step + span[1])
        etas = rates(steps.start, steps.stop)
        return run_slice(X, y, weights, progress, loss, rule, order, etas, steps)

    loss_sum = weight_sum = 0.0
    for spans in waves(-(-n_rows // size), share, n_threads):
        branches, losses, seen = zip(*map_in_threads(run, spans), strict=True)
        with np.errstate(all="ignore"):
            progress = progress.merged_with(branches, [stop - start for start, stop in spans])
        loss_sum, weight_sum = loss_sum + sum(losses), weight_sum + sum(seen)
        if not np.isfinite(loss_sum).all():
            break
    return progress, loss_sum, weight_sum


def summed_loss(
    X: Matrix, y: Array, weights: Array, model: Array, loss: RowLoss, rows: Array
) -> float:
    """Return the weighted loss of some rows. At a rate of zero, an epoch only reads it."""
    visit = lambda start, stop: rows[start:stop], len(rows), lambda *_: np.zeros(1)
    return float(np.sum(run_epoch(X, y, weights, Progress(model), loss, Rule(), *visit, 1)[1]))
