"""Noticing that a model is far worse than a constant on the rows that it has just seen."""

import numpy as np
from scipy.special import logsumexp

from fastsgd._design.blocks import Block
from fastsgd._jit.compilation import Array, Kernel
from fastsgd._jit.loss_calls import CompiledLoss, loss_terms
from fastsgd._online.ftrl.table import row_of
from fastsgd._online.method import Method, State, horizon
from fastsgd._online.terms import OnlineRule, loss_in_force
from fastsgd.losses import Loss

# Fewer rows say too little, and more would cost a second pass.
_LEAST_ROWS, _MOST_ROWS = 32, 128
_FAR_WORSE = 2.0
# What ruins a model shows in the losses on the way. If those are low, few calls are checked.
_CHECK_EVERY = 16
_PATIENCE = 2  # Horizons in which a model that forgets may catch up with a change.


def new_baseline(fitted_loss: float = 0.0) -> State:
    return {"n_calls": 0, "n_chunks": 0, "mean": 0.0, "loss": fitted_loss, "n_bad_rows": 0}


def compare_with_constant(
    method: Method, block: Block, order: Array, loss: Loss, loss_on_the_way: float, baseline: State
) -> tuple[float | None, State]:
    """Return the model's loss over that of a constant if it is far worse, and the new baseline.

    The constant is the mean target of the stream, and its loss counts as no less than usual:
    a chunk of a sorted stream may be all but constant itself.
    """
    baseline, rule = {**baseline, "n_calls": baseline["n_calls"] + 1}, method.rule
    is_routine = baseline["n_calls"] % _CHECK_EVERY == 0
    if loss_on_the_way < baseline["loss"] and not is_routine:
        return None, {**baseline, "n_bad_rows": 0}
    rows = order[-int(min(len(order), horizon(rule))) :]
    if len(rows) < _LEAST_ROWS:
        return None, baseline
    rows = rows[:: -(-len(rows) // _MOST_ROWS)]
    weights = block.weights[rows] if len(block.weights) else np.ones(len(rows))
    y, shares, n_outputs = block.y[rows], weights / weights.sum(), method.n_outputs
    y = np.asarray(y if y.shape[1] == n_outputs else 2 * (y == np.arange(n_outputs)) - 1, float)

    def mean_loss(margins: Array) -> float:
        if rule.softmax:
            return float(shares @ (logsumexp(margins, axis=1) - margins[y > 0]))
        return _mean_loss(y, margins.copy(), shares, loss.compiled, method.stats.copy(), rule)

    count = baseline["n_chunks"] + 1
    mean = baseline["mean"] + (shares @ y - baseline["mean"]) / count
    constant = [rule.fit_intercept * loss.constant_margin(value) for value in mean]
    now = mean_loss(np.tile(constant, (len(y), 1)))
    reference, ratio = max(now, baseline["loss"]), 0.0
    may_be_ruined = is_routine or loss_on_the_way > _FAR_WORSE * reference or count > 1
    if may_be_ruined and reference > 0 and np.ptp(y, axis=0).any():
        ratio = mean_loss(method.products(block.X[rows]) + method.intercept()) / reference
    usual = baseline["loss"] + (now - baseline["loss"]) / count
    n_bad_rows = baseline["n_bad_rows"] + len(order) if ratio > _FAR_WORSE else 0
    is_due = n_bad_rows > (0 if rule.decay == 1 else _PATIENCE * horizon(rule))
    baseline |= {"n_chunks": count, "mean": mean, "loss": usual, "n_bad_rows": n_bad_rows}
    return ratio if is_due else None, baseline


@Kernel
def _mean_loss(
    y: Array, margins: Array, shares: Array, loss: CompiledLoss, stats: Array, rule: OnlineRule
) -> float:
    total = 0.0
    for k in range(y.shape[1]):
        own_loss = loss_in_force(loss, row_of(stats, k % len(stats)), rule)
        for row in range(len(y)):
            total += shares[row] * loss_terms(own_loss, y[row, k], margins[row, k])[0]
    return total
