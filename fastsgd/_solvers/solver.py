"""What the epoch loop asks of a way to descend."""

from typing import Any, NamedTuple, Protocol

from fastsgd._compilation import Array


class AutomaticOptions(NamedTuple):
    tol: float | None
    patience: int
    batch_size: int | str | None
    shuffle: bool
    seed: int


class Solver(Protocol):
    """The models of some outputs on their way to the optimum, an epoch at a time."""

    name: str  # of the method, for solver_
    rate: float
    finished: bool
    converged: bool
    n_rows: int
    shortfall: str  # What to tell the user if it has not converged.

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
