"""The kernels as Python calls them."""

import operator
from typing import Any

import numpy as np

from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import NO_VALUES, as_contiguous, as_matrix, refuse_non_finite
from fastsgd._jit.threads import MAX_THREADS
from fastsgd._sgd.descent import Rule
from fastsgd._sgd.epochs import MERGES, Span, run_epoch
from fastsgd._sgd.progress import Progress
from fastsgd.exceptions import DivergenceError
from fastsgd.kernels import _arguments as arguments
from fastsgd.losses import Loss, get_loss
from fastsgd.schedules import rates_between


def sgd_epoch(
    X: Any,
    y: Any,
    coef: Array,
    intercept: Array,
    order: Any,
    eta: Any,
    loss: str | Loss | None = None,
    l1: float = 0.0,
    l2: float = 0.0,
    sample_weight: Any = None,
) -> float:
    """Make one update for each row in ``order``.

    ``coef <- (1 - eta * l2) * coef - eta * s * loss'(y, x . coef + intercept) * x``

    This is `minibatch_epoch` with a batch of one row; the parameters are described there.

    Returns
    -------
    float
        The mean loss, each row taken just before its update.
    """
    return minibatch_epoch(X, y, coef, intercept, order, eta, 1, loss, l1, l2, sample_weight)


def minibatch_epoch(
    X: Any,
    y: Any,
    coef: Array,
    intercept: Array,
    order: Any,
    eta: Any,
    batch_size: int,
    loss: str | Loss | None = None,
    l1: float = 0.0,
    l2: float = 0.0,
    sample_weight: Any = None,
) -> float:
    """Make one update for each ``batch_size`` rows in ``order``.

    ``coef <- (1 - eta * l2) * coef - eta * mean(s * loss'(y, x . coef + intercept) * x)``

    Parameters
    ----------
    X : array or sparse matrix of shape (n_rows, n_features)
        C-ordered or CSR float32 and float64 are read in place; anything else is copied.
    y : array of shape (n_rows,)
        Targets; -1 or 1 for the classification losses.
    coef : float64 array of shape (n_features,)
        Updated in place.
    intercept : float64 array of shape (1,)
        Updated in place, and never penalised.
    order : integer array
        The rows to visit, for example from `shuffled_order`. Rows may repeat.
    eta : float, array or callable
        One rate, one for each update, or a schedule, which starts at step 0.
    batch_size : int
        Rows per update. A last, shorter batch counts too.
    loss : str or Loss, default="squared_error"
        See `fastsgd.losses.get_loss`.
    l1, l2 : float, default=0.0
        The penalty ``l1 * |coef|_1 + l2 * |coef|^2 / 2``. The L1 part is
        applied by cumulative truncation, which starts afresh in each call.
    sample_weight : array of shape (n_rows,), default=None
        The factors ``s``, used as given. Give them a mean of one to follow the estimators.

    Returns
    -------
    float
        The weighted mean loss without the penalty, each row taken just before its update.

    Raises
    ------
    ValueError
        For bad input; `fastsgd.DivergenceError` if the run overflows. Either
        leaves ``coef`` and ``intercept`` as they were.
    """
    return parallel_epoch(
        X, y, coef, intercept, order, eta, batch_size, 1, loss, l1, l2, sample_weight
    )


def full_batch_step(
    X: Any,
    y: Any,
    coef: Array,
    intercept: Array,
    eta: Any,
    loss: str | Loss | None = None,
    l1: float = 0.0,
    l2: float = 0.0,
    sample_weight: Any = None,
) -> float:
    """Make one step of gradient descent on all rows.

    ``coef <- (1 - eta * l2) * coef - eta * mean(s * loss'(y, x . coef + intercept) * x)``

    This is `minibatch_epoch` with a single batch; the parameters are described there.

    Returns
    -------
    float
        The mean loss before the step.
    """
    rows = np.arange(np.size(y))
    size = max(len(rows), 1)
    return minibatch_epoch(X, y, coef, intercept, rows, eta, size, loss, l1, l2, sample_weight)


def parallel_epoch(
    X: Any,
    y: Any,
    coef: Array,
    intercept: Array,
    order: Any,
    eta: Any,
    batch_size: int,
    n_threads: int,
    loss: str | Loss | None = None,
    l1: float = 0.0,
    l2: float = 0.0,
    sample_weight: Any = None,
    *,
    merge: str = "average",
) -> float:
    """Run `minibatch_epoch` on several threads, by local SGD.

    ``order`` is cut between batches into even slices of a few milliseconds of
    work at most. Each thread takes one and descends from the same model; then
    their models are merged, and the next slices follow.
    The same arguments always give the same bits.

    Parameters
    ----------
    n_threads : int
        From 1, which equals `minibatch_epoch`, to 256. The other parameters are described there.
    merge : {"average", "momentum"}, default="average"
        "average" is ``coef <- mean(coef of each thread)``, weighted by updates, so ``k``
        threads go ``1 / k`` as far in an epoch as one. "momentum" adds Nesterov's momentum
        of ``1 - 1 / k`` to the mean move (Chen and Huo, 2016), so they go about as far.
        It merges about ``6 * k`` times, and takes fewer threads if the updates are too few.

    Returns
    -------
    float
        The weighted mean loss that the threads saw.
    """
    X, y, order = as_matrix(X), as_contiguous(y, np.float64), _as_order(order)
    loss = get_loss("squared_error" if loss is None else loss)
    weights = NO_VALUES if sample_weight is None else as_contiguous(sample_weight, np.float64)
    rule = Rule(operator.index(batch_size), float(l1), float(l2))
    _check_in_place(coef=coef, intercept=intercept)
    arguments.check_shapes(*X.shape, y, coef, intercept, y if sample_weight is None else weights)
    arguments.check_steps(len(y), order, rule.batch_size, rule.l1, rule.l2)
    arguments.check_weights(weights)
    if not arguments.all_finite(y):
        raise ValueError("y contains NaN or infinity. Drop or correct those rows.")
    loss.check_targets(y)
    if not 1 <= operator.index(n_threads) <= MAX_THREADS:
        raise ValueError(f"n_threads must be from 1 to {MAX_THREADS}; got {n_threads}.")
    if merge not in MERGES:
        raise ValueError(f"merge must be 'average' or 'momentum'; got {merge!r}.")
    rates = _as_rates(eta, -(-len(order) // rule.batch_size))

    start = Progress(np.concatenate([coef, intercept]))
    if not arguments.all_finite(start.model):
        raise ValueError("coef or intercept contains NaN or infinity. Start from finite values.")
    end, loss_sum, weight_sum = run_epoch(
        X,
        y,
        weights,
        start,
        loss.compiled,
        rule,
        lambda first, last: order[first:last],
        len(order),
        rates,
        n_threads,
        merge,
    )
    if not (np.isfinite(loss_sum) and arguments.all_finite(end.model)):
        refuse_non_finite(X)
        raise DivergenceError(arguments.DIVERGED)
    coef[:], intercept[0] = end.model[:-1], end.model[-1]
    return loss_sum / weight_sum if weight_sum else 0.0


def _as_order(order: Any) -> Array:
    order = np.asarray(order)
    if order.size and order.dtype.kind not in "iu":
        raise ValueError(f"order must hold integer row numbers; got dtype {order.dtype}.")
    return as_contiguous(order, np.int64)


def _as_rates(eta: Any, n_updates: int) -> Span:
    if callable(eta):
        return lambda start, stop: rates_between(eta, start, stop)
    one_each = np.ndim(eta) > 0
    rates = as_contiguous(np.atleast_1d(eta), np.float64)
    arguments.check_rates(rates, one_each, n_updates)
    return lambda start, stop: rates[start:stop] if one_each else rates


def _check_in_place(**arrays: Any) -> None:
    for name, array in arrays.items():
        if not (isinstance(array, np.ndarray) and array.dtype == "f8" and array.flags.writeable):
            raise ValueError(
                f"{name} is updated in place, so it must be a writable float64 array. "
                f"Pass np.array({name}, dtype=np.float64, ndmin=1)."
            )
