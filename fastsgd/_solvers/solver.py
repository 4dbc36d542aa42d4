"""What the epoch loop asks of a way to descend."""

from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from fastsgd._compilation import Array


class Verdict(Enum):
    GO_ON = auto()
    CONVERGED = auto()
    STALLED = auto()


class AutomaticOptions(NamedTuple):
    tol: float | None
    patience: int
    batch_size: int | str | None
    shuffle: bool
    seed: int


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
