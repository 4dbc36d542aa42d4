"""Noticing that epochs no longer help, and what a schedule does then."""

import math
from dataclasses import dataclass, field

from fastsgd._jit.compilation import Array
from fastsgd.schedules import Schedule, rates_between

# "adaptive" follows scikit-learn: divide the rate by five at each plateau, down to this.
_SLOWDOWN, _SLOWEST_RATE = 5.0, 1e-6


@dataclass
class Plateau:
    """Counts the epochs since a quantity last fell by more than a tolerance."""

    best: float = math.inf
    n_stale: int = 0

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
        return self.plateau.reached(value, tolerance, self.patience) and not self.slow_down(rate)

    def slow_down(self, rate: float) -> bool:
        """Answer a plateau at this rate. Return whether the rate could still fall."""
        if can_fall := self.adaptive and rate > _SLOWEST_RATE:
            self.slowdown *= _SLOWDOWN
        return can_fall
