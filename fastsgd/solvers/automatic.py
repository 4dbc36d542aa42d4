"""``learning_rate="auto"``: the choice between the primal and the dual solver."""

import numpy as np

from fastsgd.compilation import Array
from fastsgd.solvers.dual import DualSolver
from fastsgd.solvers.ground import AutomaticOptions, Ground
from fastsgd.solvers.online import NEWTON_LIMIT
from fastsgd.solvers.preconditioning import FULL_LIMIT
from fastsgd.solvers.primal import PrimalSolver
from fastsgd.solvers.problem import Problem, Solver, Source


def automatic_solver(
    source: Source, problem: Problem, options: AutomaticOptions, start: Array | None
) -> Solver:
    ground = Ground(source, problem, start)
    dual = source.in_memory and problem.l2 > 0 and not problem.l1 and _suits_dual(ground)
    return DualSolver(ground, options) if dual else PrimalSolver(ground, options)


def _suits_dual(ground: Ground) -> bool:
    """With many columns, rows end on or near a kink, so the curvature says little about a step."""
    n_rows, loss = ground.summary.n_rows, ground.problem.loss
    n_columns = int(np.count_nonzero(ground.first.curvature.second))
    if loss._piecewise:
        return n_columns > min(max(n_rows, NEWTON_LIMIT), FULL_LIMIT)
    # Here the primal solver would build a costly preconditioner anew in every round.
    return not (loss._quadratic or ground.sparse) and n_columns > max(4 * n_rows, FULL_LIMIT)
