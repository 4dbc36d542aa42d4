"""The one loop of textbook SGD, for every loss, layout, batch size and optimizer."""

from fastsgd._jit.compilation import Array, Kernel, Output, helper
from fastsgd._jit.lanes import fence
from fastsgd._jit.rows import Rows, is_sparse, lookahead
from fastsgd._sgd.averaging import Average, count_iterate, settle_average
from fastsgd._sgd.coasting import (
    IDENTITY,
    Coasting,
    next_product,
    push_batch,
    reach_batch,
    start_coasting,
    stop_coasting,
)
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
    prefetch_weights,
    update_coefficients,
    update_intercepts,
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
    coasts, product, era = False, IDENTITY, 0
    if lasso is not None:
        open_ledger(lasso, model)
    if moments is not None:
        fill = adam_fill(moments.momentum, before)
    if coasting is not None and len(coasting.eras):
        coasts = True
        start_coasting(coasting, model, moments)

    for step in range(n_steps):
        batch, eta = batch_at(gradient, order, step, ahead), rates[step if len(rates) > 1 else 0]
        mean, shrink = 1 / (batch.stop - batch.start), max(1 - eta * l2, _FULL_SHRINK)
        if moments is None and scale * shrink < _SMALLEST_SCALE:
            scale = _flush(X, step, model, scale, lasso, None, average)
        prefetch_weights(X, batch, model, moments)
        if lasso is not None:
            n_listed = catch_up_batch(lasso, X, batch, step, model, moments, average)
        if coasting is not None and coasts:
            if era == len(coasting.eras) - 1:
                stop_coasting(coasting, product, 0.0, model, moments, average)
                start_coasting(coasting, model, moments)
                product, era = IDENTITY, 0
            reach_batch(coasting, product, era, X, batch, model, moments, average)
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
            update = Update(formula, eta, l1, l2, before + step + 1)
            if fit_intercept:
                update_intercepts(update, gradient, X, batch, model, moments)
            if coasting is not None and coasts:
                summed, old_era = 1.0 if step >= average_from else 0.0, era
                product, era = next_product(coasting, product, era, update, summed)
                if era != old_era:
                    reach_batch(coasting, product, era, X, batch, model, moments, average)
                slopes = gradient.slopes
                push_batch(product, update, summed, slopes, X, batch, model, moments, average)
            else:
                update_coefficients(gradient, X, batch, update, model, moments, average)
            if lasso is not None:
                enter_penalty(lasso, step, eta * l1, 1.0, average)
                settle_batch(X, lasso, batch, step)

        if average is not None and step >= average_from:
            count_iterate(average, model, 0.0 if coasts else scale)  # Coasting sums its own.

    if coasting is not None and coasts:
        stop_coasting(coasting, product, before + n_steps, model, moments, average)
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
