"""Noticing that epochs no longer help, and what a schedule does then."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

from fastsgd._jit.compilation import Array
from fastsgd.schedules import Schedule, rates_between

# "adaptive" follows scikit-learn: divide the rate by five at each plateau, down to this.
_SLOWDOWN, _SLOWEST_RATE = 5.0, 1e-6


@dataclass
class Plateau:
    """Counts the epochs since a quantity last fell by more than a tolerance."""

    best: float = math.inf
    n_stale: int = 0

    def saved(self) -> dict[str, Any]:
        """Return plain data for a pickle. Its keys are part of the format."""
        return {"best": self.best, "n_stale": self.n_stale}

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> Self:
        return cls(saved["best"], saved["n_stale"])

    def reached(self, value: float, tolerance: float, patience: int) -> bool:
        self.n_stale = self.n_stale + 1 if value >= self.best - tolerance else 0
        self.best = min(self.best, value)
        if self.n_stale < patience:
            return False
        self.n_stale = 0
        return True


@dataclass
class Pace:
    """A schedule. If it is adaptive, each plateau slows it down."""

    schedule: Schedule
    adaptive: bool
    patience: int
    plateau: Plateau = field(default_factory=Plateau)
    slowdown: float = 1.0

    def rates(self, start: int, stop: int, stride: int = 1) -> Array:
        scheduled = rates_between(self.schedule, start, stop, stride)
        return scheduled if self.slowdown == 1 else scheduled / self.slowdown

    def last_rate(self, n_steps: int) -> float:
        return float(self.rates(n_steps - 1, n_steps)[0])

    def has_settled(self, value: float, tolerance: float, rate: float) -> bool:
        """Note an epoch's value. Return whether it is on a plateau, with no slowing down left."""
        if not self.plateau.reached(value, tolerance, self.patience):
            return False
        if self.adaptive and rate > _SLOWEST_RATE:
            self.slowdown *= _SLOWDOWN
            return False
        return True
