"""The choice of method and of preconditioner: pure functions of estimated costs."""

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from fastsgd._batch import tuning
from fastsgd._batch.costs import Costs
from fastsgd._batch.options import Method
from fastsgd._jit.compilation import Array


class Kind(Enum):
    CHOLESKY = auto()  # of the whole Hessian
    WOODBURY = auto()
    BLOCKS = auto()  # a full or partial factor for each output


class Plan(NamedTuple):
    method: Method
    dominant: Array = np.empty(0, int)  # the penalised columns that SDCA whitens
    most_passes: float = math.inf  # of SDCA, before Newton's method takes over


def select(costs: Costs, scales: Callable[[], tuple[Array, float]]) -> Plan:
    """Return the method that should be quickest.

    ``scales`` gives each column's mean square over its L2 penalty, and the natural width of
    the loss. It is called only if that matters.
    """
    n_problems = costs.n_outputs // costs.n_coupled
    least_saving = tuning.LEAST_SAVING * min(1, tuning.FEW_PROBLEMS / n_problems)
    affordable_passes = (newton_cost(costs) - least_saving) / costs.sdca_pass
    if _allows_sdca(costs) and affordable_passes > tuning.SDCA_PASSES:
        passes, dominant = _sdca_passes(costs, *scales())
        if passes < affordable_passes:
            return Plan(Method.SDCA, dominant, 2 * newton_cost(costs) / costs.sdca_pass)
        trial_passes = _trial_share(costs) * affordable_passes
        if passes < math.inf and trial_passes > tuning.SDCA_PASSES:
            return Plan(Method.SDCA, dominant, trial_passes)
    return Plan(second_order_method(costs))


def second_order_method(costs: Costs) -> Method:
    if not costs.problem.penalty.is_smooth:
        return Method.INTERIOR_POINT if costs.suits_interior_point else Method.PROXIMAL_NEWTON
    if preconditioner_for(costs, costs.first_budget)[0] is not Kind.CHOLESKY:
        return Method.NEWTON_CG
    if costs.sample_rows(costs.n_coupled * costs.width) > costs.n_rows:
        return Method.NEWTON
    return Method.SVRG if costs.suits_minibatches else Method.NEWTON_CG


def _trial_share(costs: Costs) -> float:
    """Return the share of Newton's cost to spend on SDCA although its condition speaks against it.

    Where classes can be separated, as they often can on wide sparse rows, few rows keep any
    curvature, and a weak penalty hardly slows SDCA. Only a trial can tell. It may be longer for a
    barrier, which conjugate gradients then find much harder than estimated.
    """
    loss, penalty = costs.problem.loss, costs.problem.penalty
    is_wide = costs.sparse and costs.cholesky(costs.width) > costs.first_budget
    if not (is_wide and loss.targets == "sign" and penalty.is_smooth):
        return 0.0
    return 1.0 if loss.is_piecewise else tuning.SDCA_TRIAL_SHARE


def _allows_sdca(costs: Costs) -> bool:
    """It keeps a number for each row, and needs a penalty and a loss whose minimum is zero."""
    loss, penalty = costs.problem.loss, costs.problem.penalty
    is_built_in = bool(loss.ramps) or not loss.is_piecewise
    suits_penalty = costs.sparse and loss.is_piecewise if penalty.has_l1 else penalty.has_l2
    return costs.in_memory and is_built_in and suits_penalty and not penalty.has_signs


def _sdca_passes(costs: Costs, sizes: Array, natural_width: float) -> tuple[float, Array]:
    """Return the cost of SDCA in passes, with the best number of large columns whitened."""
    n_unpenalised = int(np.count_nonzero(sizes == np.inf))
    room = (tuning.MOST_DOMINANT_COLUMNS if costs.n_coupled == 1 else 0) - n_unpenalised
    if room < 0:
        return math.inf, np.empty(0, int)
    if costs.problem.penalty.has_l1:
        return tuning.SDCA_LASSO_PASSES, np.empty(0, int)
    sizes, count = np.where(sizes == np.inf, 0.0, sizes), min(room, len(sizes) - 1)
    order = np.argpartition(-sizes, count)
    largest = order[:count][np.argsort(-sizes[order[:count]])]
    # The squared length of a row without none, one, two... of the largest columns.
    lengths = sizes[order[count:]].sum() + np.append(np.cumsum(sizes[largest][::-1])[::-1], 0.0)
    unit = natural_width * costs.n_rows
    head_sizes = n_unpenalised + np.arange(count + 1)
    slowdowns = 1 + head_sizes * tuning.SPARSE_ENTRY * costs.n_rows / costs.read
    if costs.suits_groups:  # A group has no head but the intercept.
        slowdowns[0 if n_unpenalised else 1 :] /= costs.group_share
    # Whitening is chosen for the worst case, since the implicit ridge fails on repeated rows.
    worst_cases = _passes_at(lengths / unit) * slowdowns
    worst_cases[1:] *= tuning.WHITENING_GAIN
    best = int(np.argmin(worst_cases))
    condition = lengths[best] / (unit + _implicit_ridge(costs, sizes))
    return float(_passes_at(condition) * slowdowns[best]), np.sort(largest[:best])


def _passes_at(condition: Array) -> Array:
    return tuning.SDCA_PASSES + tuning.SDCA_PASSES_PER_CONDITION * condition


def _implicit_ridge(costs: Costs, sizes: Array) -> float:
    """Estimate the curvature that many small columns add to the dual (Kobak et al., 2020).

    Rare words make rows nearly independent; dense rows often lie near a few directions. Only
    the rows on a classifier's margin count, and that is about half of them.
    """
    n_small = len(sizes) - costs.n_rows // 2
    if not (costs.sparse and costs.problem.loss.targets == "sign" and n_small > 0):
        return 0.0
    return float(np.partition(sizes, n_small - 1)[:n_small].sum())


def subsample_rows(costs: Costs) -> int:
    """Return the size of a sample worth solving first; zero unless the table is tall."""
    size = costs.least_sample(costs.width) if costs.sparse else costs.sample_rows(costs.width)
    is_tall = costs.n_rows >= tuning.LEAST_SUBSAMPLES * size
    if costs.sparse and costs.problem.loss.constant_hessian:  # Its exact step is cheaper.
        return 0
    # A loss that bends needs more rows, or the sample's curvature is that of an overfitted model.
    is_enough = (
        costs.problem.loss.constant_hessian or size > tuning.SUBSAMPLE_ROWS_PER_COLUMN * costs.width
    )
    is_factored = costs.cholesky(costs.width) <= costs.first_budget
    return int(size) if costs.suits_svrg and is_tall and is_enough and is_factored else 0


def newton_cost(costs: Costs, working_set: float = math.inf) -> float:
    """Return what a whole fit of one output costs by any of the Newton methods."""
    loss = costs.problem.loss
    solve = min(costs.first_budget, costs.cholesky(costs.width), costs.woodbury())
    if not costs.problem.penalty.is_smooth:  # The working set may grow as large as the table.
        size = int(min(working_set, costs.width, costs.n_rows, tuning.MOST_FACTORED))
        solve = tuning.FACTORINGS_PER_STEP * costs.cholesky(size)
    step = solve + tuning.STEP_PASSES * costs.one_pass
    if loss.constant_hessian or subsample_rows(costs):
        return step * costs.n_hessians / costs.n_outputs
    return step * (tuning.BARRIER_STEPS if loss.is_piecewise else tuning.SMOOTH_STEPS)


def preconditioner_for(costs: Costs, budget: float) -> tuple[Kind, int]:
    """Return the best kind that a budget buys, and how many columns of each output it factors."""
    whole = costs.cholesky(costs.n_coupled * costs.width)
    # Woodbury's identity is as good unless rounding spoils it, and then the budget will grow.
    is_undercut = (
        costs.n_coupled == 1
        and costs.problem.penalty.is_smooth
        and budget <= costs.first_budget
        and costs.woodbury() + tuning.WOODBURY_PASSES * costs.one_pass < whole
    )
    if whole <= budget and not is_undercut:
        return Kind.CHOLESKY, costs.width
    budget /= costs.n_coupled
    if costs.n_coupled > 1 and costs.cholesky(costs.width) <= budget:
        return Kind.BLOCKS, costs.width
    if costs.woodbury() <= budget:
        return Kind.WOODBURY, 0
    n_columns = 1
    while (
        2 * n_columns < costs.width
        and costs.partial_cholesky(2 * n_columns) <= budget * tuning.PARTIAL_SHARE
    ):
        n_columns *= 2
    return Kind.BLOCKS, n_columns
