"""The exact L1 path for the squared loss on a wide dense table, by working sets of columns.

Each alpha is solved on the columns whose slopes are nearest to their thresholds, as under the
sequential strong rule (Tibshirani et al., 2012). One product with X then checks all other columns,
for all folds at once.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from fastsgd._batch.newton.active_factors import RootMetric
from fastsgd._batch.newton.active_set import MetricProx
from fastsgd._batch.newton.proximal import LEAST_NEWCOMERS, smallest
from fastsgd._batch.newton.proximal_kernels import unit_roots
from fastsgd._batch.path.folds import Fold
from fastsgd._batch.path.iterative import ProblemOf
from fastsgd._design.dataset import Dataset
from fastsgd._jit.compilation import Array
from fastsgd._objective.penalty import Penalty, Problem

_MOST_ROWS_PER_COLUMN = 2  # On a longer table, a sample of the rows serves better than a copy.
_TRANSPOSED_ROWS = 64  # So many at a time fill whole cache lines of the transposed copy.
_LONGEST_STEP = 0.5  # A smaller ratio between two alphas is bridged by others.
_LEAST_MOVE = 1e-10  # A move below this share of the targets' spread is rounding.
_MOST_BRIDGES = 40  # So many take any alpha to next to nothing.


def suits_working_sets(dataset: Dataset, problem: Problem) -> bool:
    is_wide = not dataset.sparse and dataset.n_rows <= _MOST_ROWS_PER_COLUMN * dataset.width
    return is_wide and problem.loss.constant_hessian and problem.penalty.has_l1


class WideLassoPath:
    converged = True

    def __init__(self, folds: Sequence[Fold], problem_of: ProblemOf) -> None:
        self._datasets = [fold.training for fold in folds]
        self._problems = list(map(problem_of, self._datasets))
        design = self._datasets[0].table.design
        self._by_column = np.empty((design.width, design.n_rows))
        for rows in np.array_split(np.arange(design.n_rows), design.n_rows // _TRANSPOSED_ROWS + 1):
            self._by_column[:, rows[0] : rows[-1] + 1] = design.take(rows).T

    def models(self, alphas: Array) -> Iterator[Array]:
        """Yield, for each alpha, the model of each fold."""
        fits = []
        for dataset, problem in zip(self._datasets, self._problems, strict=True):
            penalty = problem.penalty.over(dataset, problem.fit_intercept)
            fits += [_Fit(dataset, penalty, k, self._by_column) for k in range(dataset.n_outputs)]
        self._measure(fits)
        for alpha in alphas:
            pending = fits
            while pending:
                for fit in pending:
                    fit.solve(alpha)
                self._measure(pending)
                pending = [fit for fit in pending if not fit.is_optimal(alpha)]
            models = np.array([fit.model for fit in fits])
            yield models.reshape(len(self._datasets), -1, models.shape[1])

    def _measure(self, fits: list["_Fit"]) -> None:
        row_slopes = np.array([fit.row_slopes for fit in fits]).T
        for fit, slopes in zip(fits, (self._by_column @ row_slopes).T, strict=True):
            fit.slopes = slopes.copy()


class _Fit:
    """One output on one fold. ``penalty`` is that at an alpha of one."""

    _prox: MetricProx | None = None
    _working: Array
    slopes: Array  # The gradient of the loss, which the path measures.

    def __init__(self, dataset: Dataset, penalty: Penalty, output: int, by_column: Array) -> None:
        table, rows = dataset.table, slice(0, dataset.n_rows)
        shares = table.shares(rows, 1 / dataset.targets.weight)
        self._penalty, self._by_column, self._rows = penalty, by_column, np.flatnonzero(shares)
        self._roots = np.sqrt(shares[self._rows])
        self.model, self._alpha, self._n_bridges = np.zeros(dataset.width), np.inf, 0
        self.model[-1] = dataset.targets.mean[output] * penalty.free[-1]
        errors = np.where(shares > 0, self.model[-1] - table.targets(output, rows), 0.0)
        self.row_slopes = shares * errors
        self._least_move = _LEAST_MOVE * np.sqrt(self.row_slopes @ errors)

    def _entry_alphas(self) -> Array:
        """Return the alpha below which the present slopes would take each weight off zero."""
        penalty = self._penalty
        steepness = penalty.slope_off_zero(self.slopes)
        entries = np.where(steepness > 0, steepness / penalty.l1, 0.0)
        entries[(self.model != 0) | ~penalty.has_kink] = np.inf
        return np.where(penalty.free, entries, -np.inf)

    def solve(self, alpha: float) -> None:
        """Move to the optimum on a new working set, at this alpha or at one on the way."""
        penalty, entries = self._penalty, self._entry_alphas()
        is_held = entries == np.inf
        reached = min(self._alpha, entries.max(where=~is_held, initial=0.0))
        is_bridge = alpha < _LONGEST_STEP * reached and self._n_bridges < _MOST_BRIDGES
        self._alpha = _LONGEST_STEP * reached if is_bridge else alpha
        self._n_bridges += is_bridge
        support = int(np.count_nonzero(is_held))
        n_strong = int(np.count_nonzero(entries > 2 * self._alpha - reached)) - support
        working = smallest(-entries, support + max(min(n_strong, support), LEAST_NEWCOMERS))

        ridge, start = self._alpha * penalty.l2[working], self.model[working]
        vectors, scale = np.empty((len(working), len(self._rows))), np.empty(len(working))
        unit_roots(self._by_column, working, self._rows, self._roots, ridge, vectors, scale)
        prox = MetricProx(
            RootMetric(vectors), start / scale, ridge * scale**2, penalty.positive[working]
        )
        if self._prox:
            prox.adopt_factor(self._prox, np.searchsorted(working, self._working))
        self._prox, self._working = prox, working
        gradient, thresholds = self.slopes[working] + ridge * start, penalty.l1[working]
        target = prox(start / scale, gradient * scale, self._alpha * thresholds * scale)
        self.model[working] = target * scale
        # The steepest columns were there. If they changed nothing, their slopes were rounding.
        self._has_moved = bool(np.linalg.norm(target - start / scale) > self._least_move)
        self.row_slopes[self._rows] += self._roots * ((target - start / scale) @ vectors)

    def is_optimal(self, alpha: float) -> bool:
        outsiders = np.delete(self._entry_alphas(), self._working)
        return self._alpha == alpha and not (self._has_moved and np.any(outsiders > alpha))
