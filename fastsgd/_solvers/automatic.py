"""``learning_rate="auto"``: the choice between the primal and the dual solver."""

import numpy as np

from fastsgd._compilation import Array
from fastsgd._data.sources import MemorySource, Source
from fastsgd._objective.problem import Problem
from fastsgd._solvers.dual import DualSolver
from fastsgd._solvers.dual_metric import typical_entry
from fastsgd._solvers.ground import Ground
from fastsgd._solvers.online import NEWTON_LIMIT
from fastsgd._solvers.pilot import fly_pilot
from fastsgd._solvers.preconditioning import FULL_LIMIT, ROW_SAMPLE_ENTRIES
from fastsgd._solvers.primal import PrimalSolver
from fastsgd._solvers.solver import AutomaticOptions, Solver

_EVEN_COLUMNS = 100.0


def automatic_solver(
    source: Source, problem: Problem, options: AutomaticOptions, start: Array | None
) -> Solver:
    if start is None and isinstance(source, MemorySource) and options.batch_size == "auto":
        pilot = fly_pilot(source.block, problem, options)
        if pilot is not None:
            ground = Ground(source, problem, pilot.model)
            if ground.first.objective <= 2 * pilot.constant_objective:
                return PrimalSolver(ground, options, pilot.preconditioner)
    ground = Ground(source, problem, start)
    dual = source.in_memory and (problem.penalty.l1 or problem.penalty.l2) and _suits_dual(ground)
    return DualSolver(ground, options) if dual else PrimalSolver(ground, options)


def _suits_dual(ground: Ground) -> bool:
    """With many columns, rows end on or near a kink, so the curvature says little about a step."""
    n_rows, loss = ground.summary.n_rows, ground.problem.loss
    n_columns = int(np.count_nonzero(ground.first.curvature.second))
    if ground.problem.penalty.l1:
        if not (loss.is_piecewise and ground.sparse and n_columns > FULL_LIMIT):
            return False
        # Its steps for L1 are slow along columns far larger than the rest.
        curvature, typical = ground.first.curvature, ground.objective.source.total(typical_entry)
        return curvature.second.max() <= _EVEN_COLUMNS * curvature.total * typical**2
    if loss.is_piecewise:
        return n_columns > min(max(n_rows, NEWTON_LIMIT), FULL_LIMIT)
    # The primal solver needs all rows in its preconditioner here, and a new one if the loss bends.
    cheap = loss.constant_hessian and ground.summary.n_entries <= ROW_SAMPLE_ENTRIES
    return not (cheap or ground.sparse) and n_columns > max(4 * n_rows, FULL_LIMIT)
