"""A first model for a long table, found before the first pass over all its rows.

Variance reduction is noisy in proportion to the distance from its anchor, plain
SGD in proportion to the residuals. So from afar plain SGD is much the better:
k rows bring the excess to about d / k. The result is only a start, and is checked.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastsgd._compilation import Array
from fastsgd._data.blocks import Block
from fastsgd._data.sources import MemorySource
from fastsgd._objective.problem import Problem
from fastsgd._solvers.ground import Ground
from fastsgd._solvers.objective import Anchor, measure_block, ridge_gradient
from fastsgd._solvers.preconditioners import ColumnBlock
from fastsgd._solvers.preconditioning import FULL_LIMIT, sample_size
from fastsgd._solvers.primal import PrimalSolver
from fastsgd._solvers.solver import AutomaticOptions
from fastsgd._solvers.svrg import batch_rows
from fastsgd.kernels._lanes import padded
from fastsgd.kernels._shuffle import Shuffle

_LEAST_SAMPLES = 12  # A table shorter than this many samples is quick enough without.
_ROWS_PER_COLUMN = 500
_MOST_SAMPLE_EPOCHS = 10


class Pilot(NamedTuple):
    model: Array
    preconditioner: ColumnBlock
    constant_objective: float  # on the sample


def fly_pilot(block: Block, problem: Problem, options: AutomaticOptions) -> Pilot | None:
    """Solve a sample, then descend on more rows with its preconditioner. None if that is no use."""
    (n_rows, d), loss = block.X.shape, problem.loss
    if (
        not isinstance(block.X, np.ndarray)
        or d > FULL_LIMIT
        or loss.is_piecewise
        or problem.penalty.l1
    ):
        return None
    size = int(sample_size(d, d))
    # A loss that bends needs more rows, or the sample's curvature is that of an overfitted model.
    if n_rows < _LEAST_SAMPLES * size or not (loss.constant_hessian or size > 20 * d):
        return None
    generator = block.generator(options.seed, 1)
    sample = block.subset(np.sort(generator.choice(n_rows, size, replace=False)))
    try:
        ground = Ground(MemorySource(sample), problem, None)
    except ValueError:
        return None  # If it is the table's fault, the first pass will say so.
    solver = PrimalSolver(ground, options._replace(tol=d / size / 4))
    for _ in range(_MOST_SAMPLE_EPOCHS):
        solver.run_epoch()
        if solver.converged:
            break
    preconditioner = solver.preconditioner
    if not (solver.converged and isinstance(preconditioner, ColumnBlock)):
        return None
    block = replace(block, centre=padded(ground.centre))
    anchor = ground.objective.anchor(solver.point.model)
    model = _descend(block, problem, anchor, preconditioner, size, generator)
    return Pilot(ground.to_caller(model), preconditioner, ground.first.objective)


def _descend(
    block: Block,
    problem: Problem,
    anchor: Anchor,
    preconditioner: ColumnBlock,
    n_sampled: int,
    generator: np.random.Generator,
) -> Array:
    """Return the average of plain preconditioned minibatch steps at a constant rate."""
    n_rows, d = block.X.shape
    n_visits = min(n_rows, max(_ROWS_PER_COLUMN * d, n_rows // 16))
    n_batches = max(16, n_visits // (2 * batch_rows(d, d, preconditioner)))
    # A sample understates the curvature by at most this factor (Marchenko and Pastur, 1967).
    stretch = (1 - math.sqrt(d / n_sampled)) ** -2
    rate = 1.5 / (stretch + d * n_batches / n_visits)
    seen = np.append(preconditioner.curvature.variance > 0, True)
    shuffle = Shuffle(n_rows, d, generator)
    model = average = anchor.model[: d + 1]
    for k in range(n_batches):
        rows = shuffle.rows(k * n_visits // n_batches, (k + 1) * n_visits // n_batches)
        sums = measure_block(block, anchor._replace(model=padded(model)), False, rows)
        sums *= n_sampled / len(rows)
        gradient = seen * ridge_gradient(problem, sums[4:], model)
        step = preconditioner.solve(gradient)
        # No true Newton step promises more than twice the objective; far-out rows would.
        excess = gradient @ step / (2 * (sums[0] + problem.penalty.of_model(model)))
        model = model - rate / max(excess, 1.0) * step
        # The average leaves out the first steps, which still remember the sample.
        average = average + (model - average) / max(k + 1 - 1 / rate, 1)
    return average
