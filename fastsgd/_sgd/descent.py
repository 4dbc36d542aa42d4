"""The one loop of textbook SGD, for every loss, layout, batch size and optimizer."""

from fastsgd._jit.compilation import Array, Kernel, Output, helper
from fastsgd._jit.lanes import fence
from fastsgd._jit.rows import Rows, is_sparse, lookahead
from fastsgd._sgd.averaging import Average, count_iterate, settle_average
from fastsgd._sgd.coasting import Coasting, coast_all, coast_batch, record_step, start_eras
from fastsgd._sgd.gradients import (
    Gradient,
    accumulate_gradient,
    add_gradient,
    batch_at,
    batch_size_of,
)
from fastsgd._sgd.layouts import Model
from fastsgd._sgd.optimizers import (
    N_MOMENTS,
    Moments,
    Update,
    adam_fill,
    formula_of,
    next_fill,
    update_weights,
)
from fastsgd._sgd.slopes import Data, RowLoss
from fastsgd._sgd.truncation import (
    Lasso,
    catch_up_all,
    catch_up_batch,
    enter_penalty,
    open_ledger,
    settle_batch,
    truncate,
)

# What `descend` keeps count of. The steps are those of this descent, without other threads'.
SCALE, STEPS_MADE, STEPS_AVERAGED = range(3)
# The scale is folded into the weights before it can cost the running average its precision.
_SMALLEST_SCALE = 1e-4
# Stands for zero where eta * l2 >= 1: far below rounding, yet safe to divide by.
_FULL_SHRINK = 2.0**-100


@Kernel
def descend(
    data: Data,
    order: Array,
    rates: Array,
    loss: RowLoss,
    l1: float,
    l2: float,
    fit_intercept: bool,
    average_from: int,
    tally: Output,
    model: Model,
    gradient: Gradient,
    lasso: Lasso | None,
    moments: Moments | None,
    coasting: Coasting | None,
    average: Average | None,
) -> None:
    """One update per batch: w <- (1 - eta * l2) * w - eta * mean(s * loss'(y, x . w + b) * x).

    w is a scale times what ``model`` holds, so that the L2 penalty costs one multiplication
    (Bottou, 2012). With ``moments``, an optimizer makes the update instead. The steps of this
    call from ``average_from`` on are averaged. State that is None compiles away.
    """
    X, scale, before = data[0], tally[SCALE], tally[STEPS_MADE]
    n_steps, ahead = -(-len(order) // batch_size_of(gradient)), lookahead(X)
    coasts = False
    if lasso is not None:
        open_ledger(lasso, model)
    if moments is not None:
        fill = adam_fill(moments.momentum, before)
    if coasting is not None and len(coasting.eras):
        coasts = True
        start_eras(coasting, 0)

    for step in range(n_steps):
        batch, eta = batch_at(gradient, order, step, ahead), rates[step if len(rates) > 1 else 0]
        mean, shrink = 1 / (batch.stop - batch.start), max(1 - eta * l2, _FULL_SHRINK)
        if moments is None and scale * shrink < _SMALLEST_SCALE:
            scale = _flush(X, step, model, scale, lasso, None, average)
        if lasso is not None:
            n_listed = catch_up_batch(lasso, X, batch, step, model, moments, average)
        if coasting is not None and coasts:
            coast_batch(coasting, X, batch, (before, step), model, moments, average)
        accumulate_gradient(gradient, data, batch, loss, eta, model, scale)

        if moments is None:
            scale *= shrink
            # The fence keeps the division out of the chain from one update to the next.
            factors = fence(-eta * mean / scale), fence(-eta * mean * fit_intercept)
            add_gradient(gradient, X, batch, factors, model, model.values)
            if average is not None:  # Earlier iterates did not have this change.
                factors = -average.weight[0] * factors[0], 0.0
                add_gradient(gradient, X, batch, factors, model, average.total)
            if lasso is not None:
                enter_penalty(lasso, step, eta * l1, scale, average)
                truncate(lasso, X, n_listed, step, model, scale, average)
        else:
            fill = next_fill(moments.momentum, fill)
            formula = formula_of(moments.optimizer, moments.momentum, fill)
            summed = 1.0 if coasts and step >= average_from else 0.0
            update = Update(formula, eta, l1, l2, before + step + 1, summed)
            update_weights(update, gradient, X, batch, fit_intercept, model, moments, average)
            if lasso is not None:
                enter_penalty(lasso, step, eta * l1, 1.0, average)
                settle_batch(X, lasso, batch, step)
            if coasting is not None and coasts and record_step(coasting, step, update):
                coast_all(coasting, (before, step + 1), model, moments, average)

        if average is not None and step >= average_from:
            count_iterate(average, model, 0.0 if coasts else scale)  # Coasting sums its own.

    if coasting is not None and coasts:
        coast_all(coasting, (before, n_steps), model, moments, average)
    if lasso is not None or average is not None:
        scale = _flush(X, n_steps, model, scale, lasso, moments, average)
    if moments is not None and not is_sparse(X):  # Every weight has moved in the last step.
        for j in range(len(moments.values) // N_MOMENTS * (N_MOMENTS - 1), len(moments.values)):
            moments.values[j] = before + n_steps
    tally[SCALE], tally[STEPS_MADE] = scale, before + n_steps
    tally[STEPS_AVERAGED] += max(n_steps - max(average_from, 0), 0)


@helper
def _flush(
    X: Rows,
    step: int,
    model: Model,
    scale: float,
    lasso: Lasso | None,
    moments: Moments | None,
    average: Average | None,
) -> float:
    """Carry out everything that was put off, and return the new scale: one."""
    if lasso is not None:
        catch_up_all(lasso, X, step, model, moments, average)
    if average is not None:
        settle_average(average, model)
    for j in range(model.size):
        model.values[j] *= scale
    return 1.0
