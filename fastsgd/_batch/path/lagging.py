"""One sampled Hessian of the loss for several folds and alphas, which all have much the same."""

from dataclasses import dataclass

import numpy as np

from fastsgd._batch import tuning
from fastsgd._batch.assembly import Assembly
from fastsgd._batch.newton.preconditioners.base import Preconditioner
from fastsgd._batch.newton.preconditioners.building import Builder
from fastsgd._jit.compilation import Array
from fastsgd._objective.objective import Moments
from fastsgd._objective.passes import Task
from fastsgd._objective.requests import Snapshot

_MOST_KEPT_ENTRIES = 1 << 22  # Every output may hold a sample.
_MOST_LOANS = 6  # A fit that needs more steps is better off with samples of its own.


@dataclass
class SharedSample:
    """The latest sample for one output, and the diagonal of the Hessian that it stands for."""

    gram: Array | None = None
    diagonal: Array | None = None

    def rescaled_to(self, diagonal: Array) -> Array | None:
        """Return a copy that stands for this diagonal, if the two are alike."""
        if self.gram is None or self.diagonal is None or np.any(diagonal[self.diagonal == 0]):
            return None
        if not tuning.mostly_agree(diagonal, self.diagonal):
            return None
        ratios = np.where(self.diagonal > 0, diagonal / self.diagonal, 1.0)
        return self.gram * np.sqrt(ratios) * np.sqrt(ratios)[:, None]


class _BorrowingBuilder(Builder):
    def __init__(self, assembly: Assembly, seed: int, sample: SharedSample) -> None:
        super().__init__(assembly.objective, assembly.costs, seed, assembly.shared)
        self._sample, self._loans_left = sample, _MOST_LOANS

    def improve(self, failed: Preconditioner) -> None:
        self._loans_left = 0
        super().improve(failed)

    def _grams(
        self, snapshot: Snapshot, moments: Moments, heads: Array
    ) -> Task[tuple[Array, bool]]:
        diagonal = moments.second[0, heads[0]]
        if self._loans_left and (gram := self._sample.rescaled_to(diagonal)) is not None:
            self._loans_left -= 1
            return gram[None], False
        grams, exact = yield from super()._grams(snapshot, moments, heads)
        if not exact and grams.size <= _MOST_KEPT_ENTRIES:
            self._sample.gram, self._sample.diagonal = grams[0].copy(), diagonal
        return grams, exact


def share_samples(assembly: Assembly, samples: list[SharedSample], seed: int) -> None:
    """Let an assembly borrow samples, if SVRG will correct its steps with the true Hessian."""
    if assembly.costs.suits_svrg and not assembly.costs.problem.loss.constant_hessian:
        assembly.builders = [_BorrowingBuilder(assembly, seed, sample) for sample in samples]
