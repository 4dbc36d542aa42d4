"""Noticing that epochs no longer help."""

import math
from dataclasses import dataclass
from typing import Any, Self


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
