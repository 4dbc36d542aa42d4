"""The constants that decide how much work goes where. None of them decides what is converged."""

import numpy as np

from fastsgd._jit.compilation import Array

# What things cost on one core, in nanoseconds. Only their ratios matter, and only roughly.
DENSE_ENTRY = 0.7  # read from memory and used twice
SPARSE_ENTRY = 3.0
STREAMED_ENTRY = 10.0  # fetched, checked and copied, on top of that
ROW = 10.0  # its loss, and the work around it
DUAL_STEP = 40.0  # what a row costs on top of that when it is drawn at random and changes the model
GROUP_VISIT = 2.0  # Sixteen outputs in SDCA's lanes cost as much as so many on their own.
CLASS_ENTRY, CLASS_STEP = 0.4, 12.0  # what each class adds to a multinomial dual step
MULTIPLY_ADD = 0.045  # in a large matrix product
COPIED_ENTRY = 1.5  # of a row that is copied out for such a product, or of a scattered sum
MATRIX_ENTRY = 5.0  # of a Hessian that is allocated, scaled and packed
VECTOR_ENTRY = 20.0  # of the model, in one iteration of conjugate gradients
ROUND = 150_000.0  # the Python around one pass
FURTHER_OUTPUT = 0.25  # what each further output adds to a pass, as a share of the first

# Passes that conjugate gradients take for one Newton step under a cheap preconditioner.
# A better one is built at once if it costs less than that.
QUADRATIC_PASSES, SMOOTH_PASSES, BARRIER_PASSES = 20, 12, 60
PARTIAL_SHARE = 1 / 3  # of that goes to a partial factor, which only shortens them.
STEP_PASSES = 5  # that a Newton step takes besides: gradient, moments, margins and line search
# What it takes to find a sample of sparse rows, and to make up for it. Of dense rows it takes one.
SPARSE_SAMPLE_PASSES = 4
WOODBURY_PASSES = 2  # that it adds to a step: one to apply it, and one to check the result
FACTORINGS_PER_STEP = 4  # that the active-set method takes under L1, as its active set changes
SMOOTH_STEPS, BARRIER_STEPS = 8, 25  # Newton steps in a typical fit
GROWTH = 4  # of a budget or a sample that has failed; the failures then cost a third of the last

MOST_FACTORED = 8192  # coordinates in one dense factor, which takes half a gigabyte to build
MOST_PARTIAL_ENTRIES = 1 << 25  # in the partial factors of all outputs
VALUES_PER_ROW, VALUES_PER_COLUMN = 5, 10  # that the solver of one problem holds
WAVE_VALUES = 1 << 24  # that all solvers may hold together: 128 MB
LEAST_GROUP = 3  # Fewer outputs leave too many of SDCA's lanes idle.
HANDED_OVER_COLUMNS = 300  # `partial_fit` can use a Gram matrix up to this width.

SAMPLE_ROWS_PER_COLUMN = 6  # A step then cuts the excess sixfold (Marchenko and Pastur, 1967).
SAMPLE_ENTRIES = 1 << 19  # A sample this small costs next to nothing.
LEAST_SUBSAMPLES, SUBSAMPLE_ROWS_PER_COLUMN = 12, 20  # A shorter table is quick enough without.
# By what factor the diagonal of H may differ from that of a sample, or of a lent preconditioner.
SAMPLE_MISMATCH, LENT_MISMATCH = 2.0, 1.5
ALIKE_COLUMNS = 0.9  # The rest live in a few rows, so no two steps or folds agree on them.

# SDCA takes this many passes, plus so many times its condition, mean(|x|^2) * curvature / (l2 * n).
SDCA_PASSES, SDCA_PASSES_PER_CONDITION = 10, 2
SDCA_TRIAL_SHARE = 1 / 4  # of the cost of Newton's method, where SDCA may be lucky
SDCA_LASSO_PASSES = 300  # under L1, where it solves a series of proximal problems
# Newton's steps are exact and need no seed, so SDCA must save so much on each of a few problems.
LEAST_SAVING, FEW_PROBLEMS = 2e7, 8
WHITENING_GAIN = 2  # that it must promise, since a larger head takes more proximal steps
MOST_DOMINANT_COLUMNS = 32  # that SDCA whitens; each is as costly as one more non-zero in every row
LARGE_SIZE = 1e6  # Under L1, a column with so many times a common mean square is treated apart.


def agree(values: Array, others: Array, factor: float) -> bool:
    return bool(np.all((values <= factor * others) & (others <= factor * values)))


def mostly_agree(diagonal: Array, other: Array, factor: float = LENT_MISMATCH) -> bool:
    """Whether one Hessian makes a good preconditioner for another, to judge by their diagonals."""
    are_alike = (diagonal <= factor * other) & (other <= factor * diagonal)
    return bool(np.mean(are_alike) >= ALIKE_COLUMNS)
