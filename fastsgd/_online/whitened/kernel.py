"""The row-by-row parts of a step on a batch. Margins have a column for each output."""

import math

from fastsgd._jit.compilation import Array, Kernel, Output, helper
from fastsgd._jit.loss_calls import CompiledLoss, loss_terms
from fastsgd._online.terms import (
    TRUST_RADIUS,
    OnlineRule,
    count_row,
    loss_in_force,
    loss_share,
    observe_curvature,
    observe_loss,
    observe_residual,
    scoring_terms,
    target_of,
    to_log_odds,
)

_MAX_HALVINGS = 1000  # By then a step is below the smallest number.


@Kernel
def batch_terms(
    y: Array,
    weights: Array,
    loss: CompiledLoss,
    rule: OnlineRule,
    stats: Output,
    margins: Output,
    slopes: Output,
    losses: Output,
) -> None:
    """Write each row's weighted slopes and loss, and note it in the ``stats`` of each output.

    Under softmax the margins become log odds.
    """
    n_outputs = margins.shape[1]
    for row, weight in enumerate(weights):
        if rule.softmax:
            to_log_odds(margins[row])
        losses[row] = 0.0
        for k in range(n_outputs):
            target, margin = target_of(y, row, k, n_outputs), margins[row, k]
            count_row(stats[k], rule, weight)
            observe_residual(stats[k], rule, target, margin)
            own_loss = loss_in_force(loss, stats[k], rule)
            value, slope, curvature = scoring_terms(own_loss, rule, target, margin)
            observe_loss(stats[k], rule, value, slope * slope, curvature)
            observe_curvature(stats[k], rule, curvature)
            slopes[row, k] = weight * slope
            losses[row] += weight * loss_share(rule, target, value)


@Kernel
def search_lines(
    y: Array,
    weights: Array,
    loss: CompiledLoss,
    rule: OnlineRule,
    stats: Array,
    margins: Array,
    moves: Array,
    linear: Array,
    quadratic: Array,
    lengths: Output,
) -> None:
    """For each output, find roughly the t from 0 to 1 that minimises

    sum(weights * loss(y, margins + t * moves)) + linear * t + quadratic * t^2 / 2.
    """
    for k in range(len(lengths)):
        length, beyond, own_loss = 1.0, math.nan, loss_in_force(loss, stats[k], rule)
        if rule.log_link:
            length = min(length, TRUST_RADIUS / _root_mean_square(moves[:, k]))
        for _ in range(_MAX_HALVINGS):
            slope = linear[k] + length * quadratic[k]
            for row, weight in enumerate(weights):
                target = target_of(y, row, k, len(lengths))
                margin = margins[row, k] + length * moves[row, k]
                slope += weight * moves[row, k] * loss_terms(own_loss, target, margin)[1]
            if slope <= 0:
                break
            length, beyond = length / 2, slope
        lengths[k] = length * (1 + slope / (slope - beyond)) if beyond > 0 >= slope else length


@helper
def _root_mean_square(values: Array) -> float:
    total = 0.0
    for value in values:
        total += value * value
    return math.sqrt(total / len(values))
