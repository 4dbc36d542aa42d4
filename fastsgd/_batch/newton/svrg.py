"""Preconditioned SVRG (Johnson and Zhang, 2013): minibatch steps with a reduced variance.

The gradient at ``snapshot + move`` is estimated as the exact gradient at the snapshot, plus
the change that a minibatch sees. That change is taken to first order, H_batch move, so no
step can overflow a loss.
"""

import numpy as np

from fastsgd._batch.newton.preconditioners.base import Preconditioner
from fastsgd._design.dataset import Dataset
from fastsgd._jit.compilation import Array
from fastsgd._objective.objective import Iterate, Objective
from fastsgd._objective.passes import Minibatch, Task
from fastsgd._sgd.shuffle import Shuffle

_RATE_GROWTH = 1.5  # A rate that one far-out batch has cut recovers within a few steps.
_BATCH_ENTRIES = 1 << 17  # A batch this large outweighs the Python around it.
_LEAST_BATCHES = 8
# k rows cut the excess by about k / (2.5 d). A round visits at least the first share of the rows,
# and the second only to finish the job: more would cost as much as another round and its pass.
_ROWS_PER_CUT, _USUAL_CUT, _LEAST_SHARE, _MOST_SHARE = 2.5, 50, 1 / 16, 1 / 2


def batch_rows(dataset: Dataset, preconditioner: Preconditioner) -> int:
    """Return rows enough to outweigh the solve that follows them."""
    entries = max(_BATCH_ENTRIES, 2 * preconditioner.n_entries)
    return min(int(entries / dataset.row_entries), dataset.n_rows // 4) + 1


def minibatches(
    dataset: Dataset, size: int, wanted_cut: float, seeds: tuple[int, ...]
) -> list[Minibatch]:
    """Return batches enough to divide the excess by ``wanted_cut``. All outputs get the same."""
    n_rows, rows_per_cut = dataset.n_rows, _ROWS_PER_CUT * dataset.width
    cut = wanted_cut if wanted_cut * rows_per_cut < _MOST_SHARE * n_rows else _USUAL_CUT
    n_visits = min(max(cut * rows_per_cut, _LEAST_SHARE * n_rows, _LEAST_BATCHES * size), n_rows)
    shuffle, size = (
        Shuffle(n_rows, dataset.width - 1, dataset.table.generator(*seeds)),
        min(size, n_rows),
    )
    rows = shuffle.rows(0, int(n_visits) // size * size).reshape(-1, size)
    return [Minibatch((seeds, size, k), batch) for k, batch in enumerate(rows)]


def svrg(
    objective: Objective,
    point: Iterate,
    preconditioner: Preconditioner,
    first_move: Array,
    batches: list[Minibatch],
) -> Task[tuple[Array, float]]:
    """move <- move - rate * P^-1 (g + H_batch move). Return the average move and the last rate."""
    move = average = first_move
    rate = 1.0
    for step, batch in enumerate(batches):
        change = yield from objective.hessian_product(point.snapshot, move, batch)
        correction = preconditioner.solve(change)
        bend, roughness = float(np.vdot(move, change)), float(np.vdot(change, correction))
        # Up to this rate the batch's own term shortens the move in the metric of P, however far
        # out its rows are (a Polyak step). So it needs no estimate of the largest eigenvalue.
        rate = min(1.0, _RATE_GROWTH * rate, bend / roughness if min(bend, roughness) > 0 else 1.0)
        if not step and bend > (decrement := -float(np.vdot(point.gradient, move))) > 0:
            # P is too small by a common factor, which the first batch reveals.
            move, correction = move * (decrement / bend), correction * (decrement / bend)
        move = move + rate * (first_move - correction)
        average = average + (move - average) * (2 / (step + 2))  # Later steps weigh more.
    return average, rate
