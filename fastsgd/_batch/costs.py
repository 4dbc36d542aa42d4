"""Estimates of what the parts of a fit cost, in nanoseconds, from the shape of the problem."""

import math
from dataclasses import dataclass
from functools import cached_property

from fastsgd._batch import tuning
from fastsgd._batch.interior_point.saddle import has_bounded_slopes
from fastsgd._batch.sdca.group_kernel import LANES
from fastsgd._design.design import BLOCK_COLUMNS
from fastsgd._jit.lanes import WIDTH
from fastsgd._objective.penalty import Problem


@dataclass(frozen=True)
class Costs:
    """Each is the share of one Hessian. Under the squared loss all outputs have the same one."""

    problem: Problem
    n_rows: int
    width: int
    row_entries: float
    n_outputs: int
    sparse: bool
    in_memory: bool
    n_full_columns: int = 0  # of a sparse table: numbers beside its levels or words

    @property
    def n_coupled(self) -> int:
        """The outputs in one problem."""
        return self.n_outputs if self.problem.loss.is_multiclass else 1

    @property
    def n_hessians(self) -> int:
        return 1 if self.problem.loss.constant_hessian else self.n_outputs // self.n_coupled

    @property
    def suits_svrg(self) -> bool:
        """Uniform minibatches need rows at hand, and curvature that is spread over many of them."""
        simple = self.n_coupled == 1 and not (
            self.problem.loss.is_piecewise or not self.problem.penalty.is_smooth
        )
        return simple and self.in_memory

    @property
    def suits_minibatches(self) -> bool:
        """They miss rare columns, and a loss that bends would have to cut their moves short."""
        return self.suits_svrg and (self.problem.loss.constant_hessian or not self.sparse)

    @property
    def is_small_ridge(self) -> bool:
        """Whether the normal equations take less than the Python of Newton's loop."""
        is_ridge = self.problem.loss.constant_hessian and self.problem.penalty.is_smooth
        products = self.n_rows * self.gram_row(self.width, self.width + self.n_outputs)
        is_small = products + _factor(self.width) < tuning.STEP_PASSES * tuning.ROUND
        return is_ridge and is_small and self.in_memory and not self.sparse

    @property
    def suits_interior_point(self) -> bool:
        is_wide = self.n_rows < min(self.width, tuning.MOST_FACTORED // 2) and self.in_memory
        return is_wide and self.problem.penalty.has_l1 and has_bounded_slopes(self.problem)

    @property
    def suits_groups(self) -> bool:
        """Whether SDCA can give each output a lane of its vector instructions."""
        loss, is_many = self.problem.loss, self.n_outputs >= tuning.LEAST_GROUP
        is_binary = loss.targets == "sign" and self.n_coupled == 1
        return self.sparse and is_many and is_binary and not self.problem.penalty.has_l1

    @property
    def group_share(self) -> float:
        """What an output's sweep costs in a group, as a share of one on its own."""
        return tuning.GROUP_VISIT / min(self.n_outputs, LANES) if self.suits_groups else 1.0

    def fits_in_one_wave(self, n_problems: int) -> bool:
        """A stream is read for all at once. On dense rows, least squares keeps nothing of a row."""
        values = tuning.VALUES_PER_ROW * self.n_rows + tuning.VALUES_PER_COLUMN * self.width
        shares_hessian = self.problem.loss.constant_hessian and not self.sparse
        return not self.in_memory or shares_hessian or n_problems * values <= tuning.WAVE_VALUES

    @cached_property
    def read(self) -> float:
        """One pass for one output."""
        entry = tuning.SPARSE_ENTRY if self.sparse else tuning.DENSE_ENTRY
        return self.n_rows * (self.row_entries * entry + tuning.ROW)

    @property
    def sdca_pass(self) -> float:
        """One sweep for one problem, in random order, with its share of the checks."""
        if self.n_coupled > 1:
            per_class = self.row_entries * tuning.CLASS_ENTRY + tuning.CLASS_STEP
            return self.read + self.n_rows * (self.n_coupled * per_class + 4 * tuning.DUAL_STEP)
        alone = self.read + self.n_rows * tuning.DUAL_STEP + tuning.ROUND / 4
        return alone * self.group_share

    @cached_property
    def one_pass(self) -> float:
        total = self.read * (1 + tuning.FURTHER_OUTPUT * (self.n_outputs - 1))
        total += (
            self.n_rows
            * tuning.ROW
            * (self.n_outputs - 1)
            * (not self.problem.loss.constant_hessian)
        )
        total += self.n_rows * self.row_entries * tuning.STREAMED_ENTRY * (not self.in_memory)
        total += self.n_outputs * (tuning.ROUND + self.width * tuning.VECTOR_ENTRY)
        return total / self.n_hessians

    @property
    def first_budget(self) -> float:
        """What one Newton step costs under a cheap preconditioner."""
        loss = self.problem.loss
        passes = tuning.BARRIER_PASSES if loss.is_piecewise else tuning.SMOOTH_PASSES
        return self.one_pass * (tuning.QUADRATIC_PASSES if loss.constant_hessian else passes)

    def gram_row(self, n_columns: int, n_others: float) -> float:
        """One row's part in the products of some columns with others."""
        dense = (
            n_columns * n_others * tuning.MULTIPLY_ADD
            + min(self.width, 4 * n_columns + n_others) * tuning.COPIED_ENTRY
        )
        scattered = max(self.row_entries - self.n_full_columns, 0.0)
        pairs = self.row_entries * (1 + self.n_full_columns // WIDTH)
        pairs += scattered * min(scattered / 2, n_columns)
        entrywise = self.sparse and n_columns <= self.width
        return tuning.ROW + (min(dense, pairs * tuning.COPIED_ENTRY) if entrywise else dense)

    def least_sample(self, n_columns: int) -> float:
        dearness = tuning.SPARSE_ENTRY / tuning.DENSE_ENTRY if self.sparse else 1.0
        cheap_rows = tuning.SAMPLE_ENTRIES / max(min(self.row_entries, n_columns), 1) / dearness
        return max(tuning.SAMPLE_ROWS_PER_COLUMN * n_columns, cheap_rows)

    def sample_rows(self, n_columns: int, growth: float = 1.0) -> float:
        """Return how many rows a factor is built from; infinity for all."""
        per_row, size = self.gram_row(n_columns, n_columns / 2), self.least_sample(n_columns)
        if not (self.suits_svrg or (self.problem.loss.is_piecewise and self.in_memory)):
            # Only passes make up for a poor sample.
            size = max(size, self.one_pass / self.n_coupled / per_row)
        size *= growth
        is_dear = self.sparse and (self.suits_svrg or self.problem.loss.constant_hessian)
        extra_passes = tuning.SPARSE_SAMPLE_PASSES if is_dear else 1
        pays = (self.n_rows - size) * per_row > extra_passes * self.one_pass / self.n_coupled
        return size if self.n_rows > 2 * size and pays else math.inf

    def cholesky(self, n_columns: int) -> float:
        if n_columns > tuning.MOST_FACTORED:
            return math.inf
        return min(self._grams(n_columns)) + _factor(n_columns)

    def pair_rows(self, n_columns: int, growth: float) -> float:
        """Return how many rows each pair of classes gets, if that is the cheaper way. Else inf."""
        at_once, by_pairs = self._grams(n_columns, growth)
        return (
            tuning.SAMPLE_ROWS_PER_COLUMN * self.width * growth if by_pairs < at_once else math.inf
        )

    def _grams(self, n_columns: int, growth: float = 1.0) -> tuple[float, float]:
        """A Hessian as one product, and that of all classes as a product for each pair."""
        rows, width = min(self.sample_rows(n_columns, growth), self.n_rows), self.width
        at_once = rows * self.gram_row(n_columns, n_columns / 2)
        is_whole = n_columns >= self.n_coupled * (width - 1) > width
        size = tuning.SAMPLE_ROWS_PER_COLUMN * width * growth
        if self.sparse or not (is_whole and self.in_memory and self.n_rows > 2 * size):
            return at_once, math.inf
        pair = size * self.gram_row(width, width / 2) + 2 * self.n_rows * tuning.ROW + tuning.ROUND
        return at_once, self.n_coupled * (self.read + pair * (self.n_coupled - 1) / 2)

    def partial_cholesky(self, n_columns: int) -> float:
        entries = n_columns * self.width
        if entries * self.n_hessians * self.n_coupled > tuning.MOST_PARTIAL_ENTRIES:
            return math.inf
        products = self.n_rows * self.gram_row(n_columns, self.width)
        if self.sparse and n_columns > BLOCK_COLUMNS:  # A second kernel reads each row twice more.
            products += 2 * self.read
        # Every iteration reads the factor three times, and a step takes ten or so.
        use = 30 * tuning.DENSE_ENTRY + 2 * (tuning.MATRIX_ENTRY + n_columns * tuning.MULTIPLY_ADD)
        return products + entries * use + _factor(n_columns)

    def woodbury(self) -> float:
        wide = self.n_rows < self.width and self.n_rows <= tuning.MOST_FACTORED
        if not (wide and self.in_memory and self.problem.penalty.has_l2):
            return math.inf
        pair = self.row_entries * tuning.MULTIPLY_ADD / 2
        if self.sparse:
            pair = (1 + self.row_entries**2 / self.width) * tuning.ROW
        # The products of the rows serve all Hessians, and all steps.
        n_uses = 1 if self.problem.loss.constant_hessian else self.n_outputs * tuning.SMOOTH_STEPS
        return self.n_rows**2 * pair / n_uses + _factor(self.n_rows)


def _factor(size: int) -> float:
    return size**2 * (tuning.MATRIX_ENTRY + size * tuning.MULTIPLY_ADD / 3)
