"""Noticing that a model is far worse than a constant on the rows that it has just seen."""

import numpy as np

from fastsgd._design.blocks import Block
from fastsgd._jit.compilation import Array
from fastsgd._online.learner import Learner, State, horizon
from fastsgd._online.terms import N_STATS
from fastsgd._online.whitened.kernel import batch_terms
from fastsgd.losses import Loss

# Fewer rows say too little, and more would cost a second pass.
_LEAST_ROWS, _MOST_ROWS = 32, 128
_FAR_WORSE = 2.0
# What ruins a model shows in the losses on the way. If those are low, few calls are checked.
_CHECK_EVERY = 16
_PATIENCE = 2  # Horizons in which a model that forgets may catch up with a change.


def compare_with_constant(
    learner: Learner,
    block: Block,
    order: Array,
    loss: Loss,
    loss_on_the_way: float,
    baseline: State,
) -> tuple[float | None, State]:
    """Return the model's loss over that of a constant if it is far worse, and the new baseline.

    The constant is the mean target of the stream, and its loss counts as no less than usual:
    a chunk of a sorted stream may be all but constant itself.
    """
    baseline = {**baseline, "n_calls": baseline["n_calls"] + 1}
    if loss_on_the_way < baseline["loss"] and baseline["n_calls"] % _CHECK_EVERY:
        return None, {**baseline, "n_bad_rows": 0}
    rows = order[block.weights[order] > 0] if len(block.weights) else order
    memory = horizon(learner.rule)
    rows = rows[-int(min(len(rows), memory)) :]
    if len(rows) < _LEAST_ROWS:
        return None, baseline
    rows = rows[:: -(-len(rows) // _MOST_ROWS)]
    weights = block.weights[rows] if len(block.weights) else np.ones(len(rows))
    y, shares = block.y[rows], weights / weights.sum()
    margins = learner.products(block.X[rows]) + learner.intercept()

    def mean_loss(margins: Array) -> float:
        stats, losses = np.zeros((margins.shape[1], N_STATS)), np.empty(len(rows))
        outputs = np.array(margins, order="C"), np.empty(margins.shape), losses
        batch_terms(y, shares, loss.compiled, learner.rule, stats, *outputs)
        return float(losses.sum())

    n_outputs, count = margins.shape[1], baseline["n_chunks"] + 1
    targets = y if y.shape[1] == n_outputs else np.where(y == np.arange(n_outputs), 1.0, -1.0)
    mean = baseline["mean"] + (shares @ targets - baseline["mean"]) / count
    constant = [learner.rule.fit_intercept * loss.constant_margin(value) for value in mean]
    now = mean_loss(np.broadcast_to(np.array(constant, np.float64), margins.shape))
    reference = max(now, baseline["loss"])
    ratio = mean_loss(margins) / reference if reference > 0 and np.ptp(y, axis=0).any() else 0.0
    usual = baseline["loss"] + (now - baseline["loss"]) / count
    n_bad_rows = baseline["n_bad_rows"] + len(order) if ratio > _FAR_WORSE else 0
    is_due = n_bad_rows > (0 if learner.rule.decay == 1 else _PATIENCE * memory)
    baseline |= {"n_chunks": count, "mean": mean, "loss": usual, "n_bad_rows": n_bad_rows}
    return ratio if is_due else None, baseline


def new_baseline(fitted_loss: float = 0.0) -> State:
    return {"n_calls": 0, "n_chunks": 0, "mean": 0.0, "loss": fitted_loss, "n_bad_rows": 0}
