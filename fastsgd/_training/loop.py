"""The one epoch loop. Stopping, callbacks and Ctrl-C happen here, between kernel calls."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fastsgd._compilation import Array
from fastsgd._solvers.solver import Solver
from fastsgd._training.history import History


def run_epochs(
    solvers: Sequence[Solver],
    max_epochs: int,
    history: History,
    validate: Callable[[Array], float] | None,
) -> Iterator[bool]:
    """Advance all outputs together. After each epoch, yield whether it is the last."""
    for epoch in range(max_epochs):
        finished = run_epoch(solvers, history, validate)
        yield finished or epoch + 1 == max_epochs
        if finished:
            return


def run_epoch(
    solvers: Sequence[Solver], history: History, validate: Callable[[Array], float] | None
) -> bool:
    """Run one epoch of each unfinished solver. Return whether all are finished now."""
    running = [solver for solver in solvers if not solver.finished]
    for solver in running:
        solver.run_epoch()
    score = None if validate is None else validate(models_of(solvers))
    finished = True
    for solver in running:
        solver.review(score)
        finished &= solver.finished
    history.add(sum([solver.objective for solver in solvers]), running[0].rate, score)
    return finished


def models_of(solvers: Sequence[Solver]) -> Array:
    return np.vstack([solver.model for solver in solvers])
