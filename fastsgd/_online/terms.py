"""What one row asks of one output: the part that all online methods share."""

import math
from typing import NamedTuple

from fastsgd._jit.compilation import Array, helper
from fastsgd._jit.formulas import Terms
from fastsgd._jit.loss_calls import CompiledLoss, loss_terms

# A quadratic describes exp(margin) only nearby. So under a log link a step may move the margins
# of earlier rows by this much, as a root mean square: a trust region.
TRUST_RADIUS = 0.3
# Values this many times the norm of all earlier ones mean that a column has a new scale.
JUMP = 4.0
# A target that jumps within the first rows shows that the start was wrong. Later it is an outlier.
_SETTLING_ROWS = 100
_LARGEST_MARGIN = 230.0  # log(1e100), beyond any target
_EXACT_FIT = 1e-13  # A residual below this share of its target is rounding.


class OnlineRule(NamedTuple):
    """How rows are to be learnt, as plain numbers. Pickles hold its fields."""

    decay: float  # what each row leaves of the weight of those before it
    fit_intercept: bool
    quadratic: bool
    kinked: bool
    log_link: bool
    classifies: bool
    softmax: bool
    auto_alpha: bool
    epsilon_share: float  # of the median residual; zero if the loss is used as it is


@helper
def target_of(y: Array, row: int, output: int, n_outputs: int) -> float:
    """``y`` has a column for each output, or else one column of class numbers."""
    if y.shape[1] == n_outputs:
        return 1.0 * y[row, output]  # Labels are bytes.
    return 1.0 if y[row, 0] == output else -1.0


@helper
def loss_share(rule: OnlineRule, target: float, value: float) -> float:
    """Return an output's part of a row's loss. Under softmax the true class has it all."""
    return 0.0 if rule.softmax and target < 0 else value


@helper
def to_log_odds(margins: Array) -> None:
    """Replace each margin by the log odds of its class under softmax.

    With the other margins held, the multinomial loss is the log loss of these odds.
    """
    top = 0
    for k in range(len(margins)):
        top = k if margins[k] > margins[top] else top
    highest, second, others = margins[top], -math.inf, 0.0
    for k in range(len(margins)):
        second = second if k == top else max(second, margins[k])
    for k in range(len(margins)):
        others += 0.0 if k == top else math.exp(margins[k] - second)
    total = 1 + others * math.exp(second - highest)
    for k in range(len(margins)):
        if k != top:
            margins[k] -= highest + math.log(total - math.exp(margins[k] - highest))
    margins[top] = highest - second - math.log(others)


@helper
def trusted_share(rule: OnlineRule, slope: float, spread: float) -> float:
    """Return how much of a step to take. A unit slope moves earlier margins by sqrt(spread)."""
    return min(1.0, TRUST_RADIUS / (abs(slope) * math.sqrt(spread))) if rule.log_link else 1.0


@helper
def level_shift(rule: OnlineRule, y: float, margin: float, n_rows: float) -> float:
    """Return a move of the intercept to the mean target, if the first targets were far too low."""
    if rule.log_link and rule.fit_intercept and n_rows <= _SETTLING_ROWS and y > 0:
        shift = math.log(y / n_rows) - margin
        return shift if shift > math.log(JUMP) else 0.0
    return 0.0


@helper
def scoring_terms(loss: CompiledLoss, rule: OnlineRule, y: float, margin: float) -> Terms:
    """Return the terms, under a log link with the curvature for a target at the mean.

    That is Fisher scoring. The observed curvature grows without limit with the error, and
    would freeze a model that is wrong. An error that is only rounding must set no scale.
    """
    if not rule.log_link:
        return loss_terms(loss, y, y if abs(y - margin) <= _EXACT_FIT * abs(y) else margin)
    bounded = min(max(margin, -_LARGEST_MARGIN), _LARGEST_MARGIN)
    mean, (value, slope, _) = math.exp(bounded), loss_terms(loss, y, margin)
    is_off = abs(y - mean) > _EXACT_FIT * y
    return is_off * value, is_off * slope, loss_terms(loss, mean, bounded)[2]


# Positions in an array of statistics, which pickles hold. MEMORY and WEIGHT are the number and
# the weight of the rows not yet forgotten. The next three are means that favour recent rows, and
# RESIDUAL is such a median of the sizes of a regression's residuals.
ROWS, MEMORY, WEIGHT, LOSS, SQUARED_SLOPE, CURVATURE, RESIDUAL = range(7)
N_STATS = 7

# One wild row must not set the scale for thousands, so it counts as at most this many times the
# mean, and a curvature as at least this share of it.
_LARGEST_RATIO, _SMALLEST_RATIO = 100.0, 1e-3


@helper
def count_row(stats: Array, rule: OnlineRule, weight: float) -> None:
    stats[ROWS] += 1
    stats[MEMORY] = rule.decay * stats[MEMORY] + 1
    stats[WEIGHT] = rule.decay * stats[WEIGHT] + weight


@helper
def _followed(mean: float, value: float, memory: float) -> float:
    """Return a mean in which row t counts as t^3 (Shamir and Zhang, 2013)."""
    if mean > 0:
        return mean + (min(value, _LARGEST_RATIO * mean) - mean) * 4 / (memory + 3)
    return value


@helper
def observe_residual(stats: Array, rule: OnlineRule, y: float, margin: float) -> None:
    """Move the median up or down by a share of itself (Robbins and Monro, 1951)."""
    size, median, factor = abs(y - margin), stats[RESIDUAL], 1 + 4 / (stats[MEMORY] + 3)
    if size > _EXACT_FIT * abs(y) and not (rule.classifies | rule.log_link):
        moved = min(size, median * factor) if size > median else max(size, median / factor)
        stats[RESIDUAL] = moved if median else size


@helper
def loss_in_force(loss: CompiledLoss, stats: Array, rule: OnlineRule) -> CompiledLoss:
    parameter = rule.epsilon_share * stats[RESIDUAL] if rule.epsilon_share else loss.parameter
    return CompiledLoss(loss.address, parameter, loss.smooths_itself, loss.is_multiclass)


@helper
def observe_loss(
    stats: Array, rule: OnlineRule, value: float, squared_slope: float, curvature: float
) -> None:
    """Note a row before its step. The typical curvature stays zero while it is unknown."""
    size = abs(value)
    if rule.kinked and stats[RESIDUAL] > 0:  # Else wild targets would set the length of the steps.
        size = min(size, _LARGEST_RATIO * stats[RESIDUAL] * math.sqrt(squared_slope))
    stats[LOSS] = _followed(stats[LOSS], size, stats[MEMORY])
    stats[SQUARED_SLOPE] = _followed(stats[SQUARED_SLOPE], squared_slope, stats[MEMORY])
    if rule.kinked:  # A kink has no curvature, so that of a parabola with this slope stands in.
        if stats[LOSS] > 0:
            stats[CURVATURE] = stats[SQUARED_SLOPE] / stats[LOSS]
    elif stats[CURVATURE] == 0:
        stats[CURVATURE] = curvature if curvature > 0 or value == 0 else squared_slope / value


@helper
def observe_curvature(stats: Array, rule: OnlineRule, curvature: float) -> None:
    if not rule.kinked:
        counted = max(curvature, _SMALLEST_RATIO * stats[CURVATURE])
        stats[CURVATURE] = _followed(stats[CURVATURE], counted, stats[MEMORY])
