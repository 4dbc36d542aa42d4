"""The one epoch loop. Stopping, callbacks and Ctrl-C happen here, between kernel calls."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from fastsgd._estimator.history import History
from fastsgd._jit.compilation import Array


class Solver(Protocol):
    """The models of some outputs on their way to the optimum, an epoch at a time."""

    finished: bool
    n_rows: int

    @property
    def name(self) -> str:
        """Of the method, for ``solver_``."""

    @property
    def rate(self) -> float: ...

    @property
    def converged(self) -> bool: ...

    @property
    def shortfall(self) -> str:
        """What to tell the user if it has not converged."""

    @property
    def objective(self) -> float:
        """The sum over its outputs."""

    @property
    def model(self) -> Array:
        """The coefficients, then the intercept, in the caller's units; a row for each output."""

    def run_epoch(self) -> None: ...

    def review(self, validation_score: float | None) -> None:
        """Decide, after an epoch, whether to go on."""

    def conclude(self) -> dict[str, Any]:
        """Raise if the model is garbage; else return the plain data that resuming needs."""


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
