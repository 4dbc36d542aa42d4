"""A first model for a long table, found before the first pass over all its rows.

Variance reduction is noisy in proportion to the distance from its snapshot, plain SGD in
proportion to the residuals. So from afar plain SGD is much the better: k rows bring the
excess to about d / k. The result is only a start, and is checked.
"""

import math

import numpy as np

from fastsgd._batch.newton.preconditioners.base import Preconditioner, inverse_or_zero
from fastsgd._batch.newton.preconditioners.sampling import drawn
from fastsgd._batch.newton.svrg import batch_rows
from fastsgd._design.dataset import Dataset
from fastsgd._jit.compilation import Array
from fastsgd._objective.objective import Objective
from fastsgd._objective.passes import Minibatch, Task
from fastsgd._objective.requests import Gradient, Snapshot
from fastsgd._sgd.shuffle import Shuffle

_ROWS_PER_COLUMN, _LEAST_SHARE = 500, 1 / 16  # visited; cheap beside the pass that follows
_LEAST_BATCHES = 16
_RATE = 1.5  # of the largest stable one, which is 2


def sampled_rows(dataset: Dataset, size: int, seed: int) -> Dataset:
    """Return about so many rows. Of a sparse table, those in rare columns are the likeliest."""
    table = dataset.table
    generator, rows = table.generator(seed, 1), np.arange(dataset.n_rows)
    if not dataset.sparse:
        return dataset.subset(np.sort(generator.choice(dataset.n_rows, size, False)))
    weights = table.shares(rows, 1.0)
    lengths = table.lengths(rows, inverse_or_zero(dataset.column_sizes))
    rows, boosts = drawn(weights * (lengths + dataset.width), size, generator)
    return dataset.subset(rows).reweighted(weights[rows] * boosts)


def averaged_sgd(
    objective: Objective, start: Snapshot, preconditioner: Preconditioner, n_sampled: int, seed: int
) -> Task[Array]:
    """Return the average of preconditioned minibatch steps at a constant rate (Polyak, 1992).

    ``start`` and the preconditioner come from a sample of ``n_sampled`` rows.
    """
    dataset, penalty = objective.dataset, objective.penalty
    n_rows, d = dataset.n_rows, dataset.width - 1
    n_visits = min(n_rows, max(_ROWS_PER_COLUMN * d, int(_LEAST_SHARE * n_rows)))
    n_batches = max(_LEAST_BATCHES, n_visits // (2 * batch_rows(dataset, preconditioner)))
    # A sample understates the curvature by at most this factor (Marchenko and Pastur, 1967).
    stretch = (1 - math.sqrt(d / n_sampled)) ** -2
    rate = _RATE / (stretch + d * n_batches / n_visits)
    seen = preconditioner.moments.second > 0
    shuffle = Shuffle(n_rows, d, dataset.table.generator(seed, 2))
    model = average = start.model
    for k in range(n_batches):
        rows = shuffle.rows(k * n_visits // n_batches, (k + 1) * n_visits // n_batches)
        answer = yield Gradient(
            Snapshot(start.datafit, model), False, Minibatch(("warm start", k), rows)
        )
        gradient = seen * penalty.with_ridge(answer.sums * (n_rows / len(rows)), model)
        step = preconditioner.solve(gradient)
        # No true Newton step promises more than twice the objective; far-out rows would.
        value = answer.totals[0] * n_rows / len(rows) + penalty.value(model)
        model = model - rate / max(np.vdot(gradient, step) / (2 * value), 1.0) * step
        # The average leaves out the first steps, which still remember the sample.
        average = average + (model - average) / max(k + 1 - 1 / rate, 1)
    return average
