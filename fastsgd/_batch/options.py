"""What a batch method is told, and what it says after an epoch."""

from enum import Enum, StrEnum, auto
from typing import NamedTuple


class Method(StrEnum):
    """The values of ``solver_``."""

    NEWTON = "newton"
    SVRG = "svrg"
    NEWTON_CG = "newton-cg"
    PROXIMAL_NEWTON = "proximal newton"
    INTERIOR_POINT = "interior point"
    SDCA = "sdca"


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
