"""Building the best preconditioner that a budget buys, and a better one when that fails."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fastsgd._batch import tuning
from fastsgd._batch.costs import Costs
from fastsgd._batch.newton.preconditioners.base import Preconditioner
from fastsgd._batch.newton.preconditioners.cholesky import AllClasses, Cholesky, PartialCholesky
from fastsgd._batch.newton.preconditioners.coupled import coupled_block
from fastsgd._batch.newton.preconditioners.roots import Root, gram_error, root_of
from fastsgd._batch.newton.preconditioners.sampling import Sampling, hessian_in_basis, output_blocks
from fastsgd._batch.newton.preconditioners.woodbury import RowProducts, Woodbury
from fastsgd._batch.plan import Kind, preconditioner_for, subsample_rows
from fastsgd._design.dataset import SMALLEST
from fastsgd._jit.compilation import Array
from fastsgd._objective.objective import CurvatureMoments, Iterate, Objective
from fastsgd._objective.passes import Task
from fastsgd._objective.requests import Snapshot


@dataclass
class Shared:
    """What the builders of all outputs keep only once."""

    row_products: RowProducts | None = None
    gram: Array | None = None  # the last full one, per unit of curvature, for `partial_fit`


class Builder:
    """Serves one problem, or all outputs if they have the same Hessian."""

    def __init__(self, objective: Objective, costs: Costs, seed: int, shared: Shared) -> None:
        self._objective, self._costs, self._seed, self._shared = objective, costs, seed, shared
        self.budget = costs.first_budget
        self._sample_growth, self._measures_all, self._n_drawn = 1.0, False, 0
        self.kept: Preconditioner | None = None
        self._is_building = False

    def adopt(self, lender: "Builder") -> None:
        """Take over the preconditioner of a subset of the rows, if it turns out to suit all."""
        if (
            self.kept is None
            and isinstance(lent := lender.kept, Cholesky)
            and not lent.root.nearly_singular
        ):
            self.kept = lent.as_estimate()
            self._shared.gram = lender._shared.gram

    def improve(self, failed: Preconditioner) -> None:
        """Spend more on the next one. Its cost then stays in proportion to the time lost."""
        if self.kept not in (None, failed):
            return  # Another output has seen to it.
        self.kept = None
        if failed.sampled:
            self._sample_growth *= tuning.GROWTH if self._measures_all else 2
            self._measures_all = True
        else:
            self.budget *= tuning.GROWTH

    def at(self, point: Iterate, keep: bool = False) -> Task[Preconditioner]:
        """Return a preconditioner for this point: the one that was kept, if it still suits."""
        while self._is_building:
            yield None
        built, self.kept = self.kept, None
        if built and built.sampled and point.snapshot.last_move is not None:
            built = None  # Its bound may rest on the rows that no longer count.
        if built is None or not built.carries_over(point.moments):
            built, self._is_building = None, True  # Two at once would double the memory.
            built = yield from self._build(point.snapshot, point.moments)
            self._is_building = False
        costs = self._costs
        if keep or built.outlasts_a_step or point.datafit.loss.constant_hessian:
            self.kept = built
        elif costs.sparse and costs.suits_svrg and isinstance(built, Cholesky):
            # It cost several passes. It is an estimate anyway, or the model is near already.
            self.kept = built.as_estimate() if built.sampled or subsample_rows(costs) else None
        return built

    def _build(self, snapshot: Snapshot, moments: CurvatureMoments) -> Task[Preconditioner]:
        objective, penalty = self._objective, self._objective.penalty
        kind, n_columns = preconditioner_for(self._costs, self.budget)
        if kind is Kind.CHOLESKY:
            coordinates = np.flatnonzero(np.broadcast_to(penalty.free, snapshot.model.shape))
            factor = yield from self.cholesky(snapshot, moments, coordinates)
            lasts = self._should_last(len(coordinates))
            return AllClasses(moments, penalty, [factor]) if lasts else factor
        if kind is Kind.WOODBURY:
            if self._shared.row_products is None:
                self._shared.row_products = RowProducts(objective.dataset, penalty)
            rows = slice(0, objective.dataset.n_rows)
            weights = snapshot.datafit.diagonal(
                snapshot.curvatures_of(objective.dataset.table, rows)
            )
            blocks: list[Preconditioner] = [
                Woodbury(moments.of_output(k), penalty, self._shared.row_products, row)
                for k, row in enumerate(weights)
            ]
        else:
            blocks = yield from self._blocks(snapshot, moments, n_columns)
        return blocks[0] if len(blocks) == 1 else AllClasses(moments, penalty, blocks)

    def _should_last(self, size: int) -> bool:
        """Whether a factor for all classes serves several steps, with the penalty as its bound.

        On raw columns that bound is weak. Once steps cost many factors, each gets its own.
        """
        costs, penalty = self._costs, self._objective.penalty
        is_dear = self.budget < tuning.GROWTH**2 * costs.cholesky(size)
        has_bound = penalty.is_smooth and penalty.covers_all
        return is_dear and has_bound and costs.pair_rows(size, 1.0) < np.inf

    def cholesky(
        self, snapshot: Snapshot, moments: CurvatureMoments, coordinates: Array
    ) -> Task[Cholesky]:
        """Return the factor of H among some coordinates of the flattened model, in order."""
        penalty, (n_outputs, width) = self._objective.penalty, snapshot.model.shape
        (gram,), exact = yield from self._grams(snapshot, moments, coordinates[None])
        is_whole = n_outputs == 1 and len(coordinates) == penalty.free.sum()
        # Late in a fit with kinks, a few rows hold all the curvature.
        is_typical = self._shared.gram is None or not snapshot.datafit.loss.is_piecewise
        if is_whole and is_typical and width - 1 <= tuning.HANDED_OVER_COLUMNS:
            self._shared.gram = gram / moments.total
        gauge = self._gauge(moments, coordinates) if n_outputs > 1 else None
        root = yield from self._root(snapshot, moments, coordinates, gram, gauge)
        return Cholesky(moments, penalty, coordinates, root, exact)

    def _gauge(self, moments: CurvatureMoments, coordinates: Array) -> Array:
        """Return curvature against moving all classes alike, which changes no probability.

        The optimum has no such part, except in columns with L1 or a sign.
        """
        columns = coordinates % moments.second.shape[1]
        strengths = moments.second.min(axis=0) * ~self._objective.penalty.has_kink
        return (columns == columns[:, None]) * strengths[columns]

    def _blocks(
        self, snapshot: Snapshot, moments: CurvatureMoments, n_columns: int
    ) -> Task[list[Preconditioner]]:
        """Return a full or partial factor for each output, on its largest columns."""
        penalty, width = self._objective.penalty, snapshot.model.shape[1]
        fit_intercept, blocks = bool(penalty.free[-1]), list[Preconditioner]()
        is_full, exact = n_columns >= width, True
        n_columns = min(n_columns, int(penalty.free.sum()))
        # The head goes to the columns that the penalty holds least; with none, to the largest.
        sizes = moments.variances(fit_intercept) / np.maximum(penalty.l2, SMALLEST)
        sizes[:, -1] = np.inf if fit_intercept else -1.0
        heads = np.sort(np.argpartition(-sizes, n_columns - 1)[:, :n_columns])
        if is_full:
            grams, exact = yield from self._grams(snapshot, moments, heads)
        elif n_columns == 1 and fit_intercept:
            grams = moments.first[:, None]
        else:
            grams = yield from self._objective.total(
                partial(output_blocks, snapshot, moments, self._all_rows(), heads, True)
            )
        for k, (head, gram) in enumerate(zip(heads, grams, strict=True)):
            own = gram if is_full else np.ascontiguousarray(gram[:, head])
            root = yield from self._root(snapshot, moments, head + k * width, own)
            part = moments.of_output(k)
            blocks.append(
                Cholesky(part, penalty, head, root, exact)
                if is_full
                else PartialCholesky(part, penalty, head, root, gram)
            )
        return blocks

    def _all_rows(self) -> Sampling:
        return Sampling(np.inf, self._objective.dataset.n_rows, True, ())

    def _grams(
        self, snapshot: Snapshot, moments: CurvatureMoments, heads: Array
    ) -> Task[tuple[Array, bool]]:
        """Return H among each row of ``heads``, and whether it is from all rows."""
        self._n_drawn += 1
        size = self._costs.sample_rows(heads.shape[1], self._sample_growth)
        seeds = self._seed, snapshot.datafit.output, self._n_drawn
        sampling = replace(
            self._all_rows(), size=size, measures_all=self._measures_all, seeds=seeds
        )
        if len(heads) < len(snapshot.model):
            pair_rows = self._costs.pair_rows(heads.shape[1], self._sample_growth)
            if pair_rows < np.inf:  # A first sample for all pairs would lose their rare rows.
                sampling = replace(sampling, size=np.inf)
            block = partial(coupled_block, snapshot, moments, sampling, pair_rows, heads[0])
            grams, size = (yield from self._objective.total(block))[None], min(size, pair_rows)
            diagonals = moments.second.ravel()[heads]
        else:
            grams = yield from self._objective.total(
                partial(output_blocks, snapshot, moments, sampling, heads, False)
            )
            diagonals = np.take_along_axis(moments.second, heads, axis=1)
        if size == np.inf or self._measures_all:
            return grams, size == np.inf
        ridge = self._objective.penalty.l2[heads % snapshot.model.shape[1]]
        if tuning.agree(
            grams.diagonal(axis1=1, axis2=2) + ridge, diagonals + ridge, tuning.SAMPLE_MISMATCH
        ):
            return grams, False
        del grams
        self._measures_all = True  # Some column lives in rows that were no candidates.
        return (yield from self._grams(snapshot, moments, heads))

    def _root(
        self,
        snapshot: Snapshot,
        moments: CurvatureMoments,
        coordinates: Array,
        gram: Array,
        gauge: Array | None = None,
    ) -> Task[Root]:
        outputs, columns = np.divmod(coordinates, snapshot.model.shape[1])

        error = gram_error(self._objective.dataset.n_rows)

        def remeasure(weak: Array) -> Task[Array]:
            basis = np.zeros((len(weak), snapshot.model.size))
            basis[:, coordinates] = weak
            basis = basis.reshape(-1, *snapshot.model.shape)
            negligible = np.sqrt(error / moments.total.sum()) / len(weak) / 10
            measure = partial(hessian_in_basis, snapshot, basis, negligible=negligible)
            hessian = yield from self._objective.total(measure)
            return hessian if gauge is None else hessian + weak @ gauge @ weak.T

        if gauge is not None:
            gram += gauge
        offsets = np.append(self._objective.dataset.centre, 0.0)[columns] * np.sqrt(
            moments.total[outputs, 0]
        )
        diagonal = moments.second[outputs, columns]
        return (
            yield from root_of(
                gram, self._objective.penalty.l2[columns], diagonal, offsets, remeasure, error
            )
        )
