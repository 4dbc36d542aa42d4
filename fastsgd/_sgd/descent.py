"""The one loop of textbook SGD, for every loss, layout, batch size and update rule."""

from typing import NamedTuple

from fastsgd._jit.compilation import Array, Kernel, helper
from fastsgd._jit.lanes import fence
from fastsgd._jit.rows import Rows, lookahead
from fastsgd._sgd.averaging import Average, count_iterate, settle_average
from fastsgd._sgd.gradients import Gradient, accumulate_gradient, add_gradient, batch_at
from fastsgd._sgd.layouts import Model
from fastsgd._sgd.optimizers import SGD, Moments, optimizer_update
from fastsgd._sgd.slopes import Data, RowLoss
from fastsgd._sgd.truncation import Lasso, catch_up_all, catch_up_batch, truncate

# The scale is folded into the weights before it can cost the running average its precision.
SMALLEST_SCALE = 1e-4
# Stands for zero where eta * l2 >= 1: far below rounding, yet safe to divide by.
_FULL_SHRINK = 2.0**-100


class Rule(NamedTuple):
    """How gradients become updates."""

    batch_size: int = 1
    l1: float = 0.0
    l2: float = 0.0
    fit_intercept: bool = True
    optimizer: int = SGD
    momentum: float = 0.9
    passive_aggressive: int = 0  # 1 or 2 for PA-I or PA-II
    average_from: int = -1  # the first step that counts towards the average; -1 for none
    weight_scale: float = 1.0  # multiplies every sample weight


@Kernel
def descend(
    data: Data,
    order: Array,
    rates: Array,
    loss: RowLoss,
    rule: Rule,
    model: Model,
    gradient: Gradient,
    lasso: Lasso | None,
    moments: Moments | None,
    average: Average | None,
    scale: float,
) -> tuple[float, bool]:
    """One update per batch: w <- (1 - eta * l2) * w - eta * mean(s * loss'(y, x . w + b) * x).

    w is ``scale`` times what ``model`` holds, so that the L2 penalty costs one
    multiplication (Bottou, 2012). State that is None compiles away. Returns the
    new scale, and whether a flush has rewritten the columns that no row touched.
    """
    X, flushed = data[0], False
    n_steps, ahead = -(-len(order) // rule.batch_size), lookahead(X)
    for step in range(n_steps):
        batch, eta = batch_at(gradient, order, step, ahead), rates[step if len(rates) > 1 else 0]
        mean, shrink = 1 / (batch.stop - batch.start), max(1 - eta * rule.l2, _FULL_SHRINK)
        if scale * shrink < SMALLEST_SCALE:
            scale, flushed = _flush(X, step, model, scale, lasso, average), True
        if lasso is not None:
            n_listed = catch_up_batch(lasso, X, batch, step, model, average)
        accumulate_gradient(gradient, data, batch, loss, eta, model, scale)

        if moments is None:
            scale *= shrink
            # The fence keeps the division out of the chain from one update to the next.
            factors = fence(-eta * mean / scale), fence(-eta * mean * rule.fit_intercept)
            add_gradient(gradient, X, batch, factors, model, model.values)
            if average is not None:  # Earlier iterates did not have this change.
                factors = -average.weight[0] * factors[0], 0.0
                add_gradient(gradient, X, batch, factors, model, average.total)
            if lasso is not None:
                truncate(lasso, X, n_listed, step, eta * rule.l1, model, scale, average)
        else:
            add_gradient(gradient, X, batch, (mean, mean), model, moments.gradient)
            optimizer_update(moments, rule, step, eta, model, average)

        if average is not None:
            count_iterate(average, step, model, scale)
    if lasso is None and average is None:
        return scale, flushed
    return _flush(X, n_steps, model, scale, lasso, average), True


@helper
def _flush(
    X: Rows, step: int, model: Model, scale: float, lasso: Lasso | None, average: Average | None
) -> float:
    """Carry out everything that was put off, and return the new scale: one."""
    if lasso is not None:
        catch_up_all(lasso, X, step, model, average)
    if average is not None:
        settle_average(average, model)
    for j in range(model.size):
        model.values[j] *= scale
    return 1.0
