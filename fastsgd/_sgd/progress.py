"""What textbook SGD carries from one kernel call to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

import numpy as np

from fastsgd._jit.compilation import Array

_ARRAYS = "model", "paid", "moments", "average"


@dataclass(frozen=True)
class Progress:
    """All that textbook SGD carries from one update to the next. Never changed in place."""

    model: Array  # the coefficients, then the intercept; for several outputs, a row each
    steps: int = 0
    paid: Array | None = None  # L1 penalty paid by each weight, then the total owed
    moments: Array | None = None
    average: Array | None = None
    n_averaged: int = 0
    # Where threads go on from, and what is due to them. It is not saved: a fit ends without it.
    block_momentum: tuple[Array, Array] | None = None

    def saved(self) -> dict[str, Any]:
        """Return plain data for a pickle. Its keys are part of the format."""
        return {
            "model": self.model,
            "steps": self.steps,
            "paid": self.paid,
            "moments": self.moments,
            "average": self.average,
            "n_averaged": self.n_averaged,
        }

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> Self:
        keys = "model", "steps", "paid", "moments", "average", "n_averaged"
        return cls(*(saved[key] for key in keys))

    @classmethod
    def stacked(cls, outputs: Sequence[Self]) -> Self:
        """Join the progress of single outputs that have made the same steps."""
        parts = {name: [getattr(output, name) for output in outputs] for name in _ARRAYS}
        arrays: dict[str, Any] = {
            name: np.stack(part, axis=-2) for name, part in parts.items() if part[0] is not None
        }
        pairs: list[Any] = [output.block_momentum for output in outputs]
        arrays["block_momentum"] = tuple(np.stack(pairs, axis=1)) if all(pairs) else None
        return replace(outputs[0], **arrays)

    def split(self) -> list[Self]:
        """Return the progress of each output."""
        return [self._of_output(k) for k in range(len(self.model))]

    def _of_output(self, k: int) -> Self:
        arrays = {name: getattr(self, name) for name in _ARRAYS if getattr(self, name) is not None}
        arrays = {name: array[..., k, :] for name, array in arrays.items()}
        pair = self.block_momentum
        return replace(self, **arrays, block_momentum=pair and (pair[0][k], pair[1][k]))

    def merged_with(
        self, branches: Sequence[Self], shares: Sequence[float], model: Array | None = None
    ) -> "Progress":
        """Average runs that each started from here on rows of their own (local SGD).

        A ``model`` that is given takes the place of the mean of theirs.
        """
        if len(branches) == 1:
            return branches[0]

        def mean(name: str, weights: Sequence[float]) -> Array | None:
            parts = [(getattr(run, name), w) for run, w in zip(branches, weights, strict=True)]
            parts = [(part, weight) for part, weight in parts if part is not None and weight]
            total = sum(weight for _, weight in parts)
            return reduce(np.add, (part * (w / total) for part, w in parts)) if parts else None

        model = mean("model", shares) if model is None else model
        assert model is not None
        n_averaged = sum(run.n_averaged for run in branches) - (len(branches) - 1) * self.n_averaged
        average = mean("average", [run.n_averaged for run in branches])
        if average is not None and self.average is not None:
            # Every branch counts the iterates from before the split; keep them once.
            repeated = (len(branches) - 1) * self.n_averaged
            average = average + (average - self.average) * (repeated / n_averaged)
        steps = self.steps + sum(run.steps - self.steps for run in branches)
        paid, moments = mean("paid", shares), mean("moments", shares)
        return Progress(model, steps, paid, moments, average, n_averaged)
