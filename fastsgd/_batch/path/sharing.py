"""Preconditioners that the folds of a path share, since their Hessians are much the same."""

from dataclasses import dataclass

import numpy as np

from fastsgd._batch import tuning
from fastsgd._batch.assembly import Assembly
from fastsgd._batch.newton.preconditioners.base import Preconditioner
from fastsgd._batch.newton.preconditioners.building import Builder
from fastsgd._batch.plan import Kind, preconditioner_for
from fastsgd._jit.compilation import Array
from fastsgd._objective.objective import CurvatureMoments
from fastsgd._objective.passes import Task
from fastsgd._objective.requests import Snapshot

_MOST_KEPT_ENTRIES = 1 << 22  # Every output may hold a sample of this size.
_SHARED_GROWTH = 6.0  # A sample that serves five folds and the whole can be so much larger.
_STALE = 1.15  # It is drawn again once the Hessian's diagonal has changed by this factor.
_MOST_LOANS = 6  # A fit that needs more steps is better off with samples of its own.


@dataclass
class SharedSample:
    """One problem's latest sampled Hessians, and the diagonals that they stand for.

    Neighbouring folds and alphas have much the same.
    """

    grams: Array | None = None
    diagonals: Array | None = None
    growth: float = 1.0  # of the budget, from the failures under stronger penalties

    def rescaled_to(self, diagonals: Array, mismatch: float) -> Array | None:
        """Return a copy that stands for these diagonals, if they are like its own."""
        own = self.diagonals
        if self.grams is None or own is None or own.shape != diagonals.shape:
            return None
        if np.any(diagonals[own == 0]) or not tuning.mostly_agree(diagonals, own, mismatch):
            return None
        roots = np.sqrt(np.where(own > 0, diagonals / own, 1.0))
        return self.grams * roots[:, None] * roots[..., None]


class _SharingBuilder(Builder):
    """The first fold's keeps a large sample up to date, and all folds borrow that."""

    def __init__(self, assembly: Assembly, seed: int, sample: SharedSample, lends: bool) -> None:
        super().__init__(assembly.objective, assembly.costs, seed, assembly.shared)
        self._sample, self._lends, self._loans_left = sample, lends, _MOST_LOANS
        self.budget *= sample.growth
        is_whole = preconditioner_for(self._costs, self.budget)[0] is Kind.CHOLESKY
        if lends and not (is_whole and self._costs.n_coupled > 1):
            self._sample_growth = _SHARED_GROWTH

    def improve(self, failed: Preconditioner) -> None:
        self._loans_left = 0
        super().improve(failed)
        self._sample.growth = max(self._sample.growth, self.budget / self._costs.first_budget)

    def _grams(
        self, snapshot: Snapshot, moments: CurvatureMoments, heads: Array
    ) -> Task[tuple[Array, bool]]:
        # The folds differ too much in their hard rows, and a loan may rest on fleeting ones.
        if len(heads) < len(snapshot.model) or snapshot.last_move is not None:
            return (yield from super()._grams(snapshot, moments, heads))
        diagonals = np.take_along_axis(moments.second, heads, axis=1)
        mismatch = _STALE if self._lends else tuning.LENT_MISMATCH
        if self._loans_left and (lent := self._sample.rescaled_to(diagonals, mismatch)) is not None:
            self._loans_left -= 1
            return lent, False
        grams, exact = yield from super()._grams(snapshot, moments, heads)
        if self._lends and grams.size <= _MOST_KEPT_ENTRIES:
            self._sample.grams, self._sample.diagonals = grams.copy(), diagonals
        return grams, exact


def share(assembly: Assembly, samples: list[SharedSample], seed: int, lends: bool) -> None:
    """Let an assembly borrow, if its own Hessians would only be approximate too."""
    costs = assembly.costs
    is_sampled = costs.suits_svrg and costs.sample_rows(costs.width) < np.inf
    by_blocks = costs.n_coupled > 1 and costs.problem.penalty.is_smooth
    if (is_sampled or by_blocks) and not costs.problem.loss.constant_hessian:
        outputs = assembly.outputs[: assembly.n_problems]
        assembly.builders = [_SharingBuilder(assembly, seed, samples[k], lends) for k in outputs]
