"""The kernels as Python calls them."""

import operator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numba.extending import overload

from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import NO_VALUES, as_contiguous, as_matrix, as_rows, refuse_non_finite
from fastsgd._jit.rows import Rows
from fastsgd._jit.threads import MAX_THREADS, rows_per_call
from fastsgd._sgd.epochs import Epoch, Span, no_state, run_epoch, span_of
from fastsgd._sgd.merging import MERGES
from fastsgd._sgd.optimizers import RepeatedColumnError
from fastsgd._sgd.slopes import Data, Softmax
from fastsgd._sgd.state import State
from fastsgd.kernels import _arguments as arguments
from fastsgd.kernels import _compiled
from fastsgd.losses import Loss, get_loss
from fastsgd.schedules import rates_between

# For a call on more rows, or on a table of fewer, compiling the checks would never pay.
_SHORT_CALL = 1 << 12


def sgd_epoch(
    X: Any,
    y: Any,
    coef: Array,
    intercept: Array | None,
    order: Any,
    eta: Any,
    loss: str | Loss | None = None,
    l1: float = 0.0,
    l2: float = 0.0,
    sample_weight: Any = None,
    *,
    state: State | None = None,
) -> float:
    """Make one update for each row in ``order``.

    ``coef <- (1 - eta * l2) * coef - eta * s * loss'(y, x . coef + intercept) * x``

    This is `minibatch_epoch` with a batch of one row; the parameters are described there.

    Returns
    -------
    float
        The mean loss, each row taken just before its update.
    """
    given = X, y, coef, intercept, order, eta, 1, 1, loss, l1, l2, sample_weight
    return parallel_epoch(*given, state=state)


def minibatch_epoch(
    X: Any,
    y: Any,
    coef: Array,
    intercept: Array | None,
    order: Any,
    eta: Any,
    batch_size: int,
    loss: str | Loss | None = None,
    l1: float = 0.0,
    l2: float = 0.0,
    sample_weight: Any = None,
    *,
    state: State | None = None,
) -> float:
    """Make one update for each ``batch_size`` rows in ``order``.

    ``coef <- (1 - eta * l2) * coef - eta * mean(s * loss'(y, x . coef + intercept) * x)``

    Parameters
    ----------
    X : array or sparse matrix of shape (n_rows, n_features)
        C-ordered or CSR float32 and float64 are read in place; anything else is copied.
        The result of `prepare` saves checking and copying in each call.
    y : array of shape (n_rows,) or (n_rows, n_outputs)
        Targets; -1 or 1 for the classification losses, and class numbers for "multinomial".
    coef : float64 array of shape (n_features,) or (n_outputs, n_features)
        Updated in place. For "multinomial" it has a row for each class.
    intercept : float64 array of shape (n_outputs,), or None
        Updated in place, and never penalised. None is a model without one.
    order : integer array
        The rows to visit, for example from `shuffled_order`. Rows may repeat.
    eta : float, array or callable
        One rate, one for each update, or a schedule, which starts at ``state.steps`` or 0.
    batch_size : int
        Rows per update. A last, shorter batch counts too.
    loss : str or Loss, default="squared_error"
        See `fastsgd.losses.get_loss`.
    l1, l2 : float, default=0.0
        The penalty ``l1 * |coef|_1 + l2 * |coef|^2 / 2``. The L1 part is
        applied by cumulative truncation, whose debt lasts only in a ``state``.
    sample_weight : array of shape (n_rows,), default=None
        The factors ``s``, used as given. Give them a mean of one to follow the estimators.
    state : State, default=None
        The optimizer, and all that lasts from one call to the next. Updated in place.

    Returns
    -------
    float
        The weighted mean loss without the penalty, each row taken just before its update.
        For several outputs, it is the sum of theirs.

    Raises
    ------
    ValueError
        For bad input; `fastsgd.DivergenceError` if the run overflows. Either
        leaves ``coef``, ``intercept`` and ``state`` as they were.
    """
    given = X, y, coef, intercept, order, eta, batch_size, 1, loss, l1, l2, sample_weight
    return parallel_epoch(*given, state=state)


def full_batch_step(
    X: Any,
    y: Any,
    coef: Array,
    intercept: Array | None,
    eta: Any,
    loss: str | Loss | None = None,
    l1: float = 0.0,
    l2: float = 0.0,
    sample_weight: Any = None,
    *,
    state: State | None = None,
) -> float:
    """Make one step of gradient descent on all rows.

    ``coef <- (1 - eta * l2) * coef - eta * mean(s * loss'(y, x . coef + intercept) * x)``

    This is `minibatch_epoch` with a single batch; the parameters are described there.

    Returns
    -------
    float
        The mean loss before the step.
    """
    rows = np.arange(len(np.atleast_1d(y)))
    given = X, y, coef, intercept, rows, eta, max(len(rows), 1), loss, l1, l2, sample_weight
    return minibatch_epoch(*given, state=state)


def parallel_epoch(
    X: Any,
    y: Any,
    coef: Array,
    intercept: Array | None,
    order: Any,
    eta: Any,
    batch_size: int,
    n_threads: int,
    loss: str | Loss | None = None,
    l1: float = 0.0,
    l2: float = 0.0,
    sample_weight: Any = None,
    *,
    merge: str = "momentum",
    state: State | None = None,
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
    merge : {"momentum", "average"}, default="momentum"
        "average" is ``coef <- mean(coef of each thread)``, weighted by updates, so ``k``
        threads go ``1 / k`` as far in an epoch as one. "momentum" adds Nesterov's momentum
        to the mean move (Chen and Huo, 2016), so that they go as far. It merges at least
        ``3 * k - 4`` times, and takes fewer threads if the updates are too few.

    Returns
    -------
    float
        The weighted mean loss that the threads saw.
    """
    if not 1 <= operator.index(n_threads) <= MAX_THREADS:
        raise ValueError(f"n_threads must be from 1 to {MAX_THREADS}; got {n_threads}.")
    if merge not in MERGES:
        raise ValueError(f"merge must be 'momentum' or 'average'; got {merge!r}.")
    loss, size = get_loss("squared_error" if loss is None else loss), operator.index(batch_size)
    _check_in_place("coef", coef)
    if intercept is not None:
        _check_in_place("intercept", intercept)
    if state is not None:
        _check_state(state, coef)
    y, order = _as_numbers("y", y), _as_order(order)
    weights = None if sample_weight is None else _as_numbers("sample_weight", sample_weight)
    if not (callable(eta) or type(eta) is float):
        eta = as_contiguous(eta, np.float64) if np.ndim(eta) else float(eta)
    call = _Call(y, coef, intercept, order, eta, size, loss, float(l1), float(l2), weights, state)
    if n_threads == 1 and _is_short(X, call):
        return _short_epoch(X, call)
    try:  # Sorting the rows of CSR costs as much as an epoch, and only this case needs it.
        return _long_epoch(X, call, n_threads, merge)
    except RepeatedColumnError:
        return _long_epoch(as_matrix(X), call, n_threads, merge)


class _Call(NamedTuple):
    y: Array
    coef: Array
    intercept: Array | None
    order: Array
    eta: Any
    batch_size: int
    loss: Loss
    l1: float
    l2: float
    weights: Array | None
    state: State | None


def _is_short(X: Any, call: _Call) -> bool:
    """Whether a well-formed call visits a few rows of a large table that is ready to be read."""
    y, coef, intercept, order, eta, _, _, _, _, weights, _ = call
    if not (order.ndim == 1 and 0 < y.ndim < 3 and 0 < coef.ndim < 3):
        return False
    for vector in intercept, weights, eta:
        if isinstance(vector, np.ndarray) and vector.ndim != 1:
            return False
    if not (len(order) <= _SHORT_CALL <= len(y) and arguments.visits_few(order, len(y))):
        return False
    rows = X.rows if type(X) is arguments.Prepared else X
    if type(rows) is not np.ndarray:
        return rows is not X
    return rows.ndim == 2 and _is_ready(rows) and len(order) <= rows_per_call(0, coef.size)


def _short_epoch(X: Any, call: _Call) -> float:
    """Leave the checks too to the code that serves ``@njit`` callers."""
    y, coef, intercept, order, eta, size, loss, l1, l2, weights, state = call
    if _checks_targets(loss):
        arguments.check_steps(len(y), order, size, l1, l2)
        loss.check_targets(y[order])
    if callable(eta):
        first = 0 if state is None else state.steps
        rates = rates_between(eta, first, first - (-len(order) // max(size, 1)))
        eta = rates.item() if len(rates) == 1 else rates
    given = X, y, coef, intercept, order, eta, None if size == 1 else size, loss.compiled
    return _compiled.short_epoch(*given, l1 or None, l2, weights, state)


def _long_epoch(X: Any, call: _Call, n_threads: int, merge: str) -> float:
    y, coef, intercept, order, eta, size, loss, l1, l2, weights, state = call
    n_outputs, (rows, shape) = len(coef) if coef.ndim == 2 else 1, _as_rows(X)
    offsets = np.zeros(n_outputs) if intercept is None else intercept
    start = no_state(n_outputs) if state is None else state
    arguments.check_shapes(shape, y, coef, offsets, loss.is_multiclass)
    arguments.check_steps(shape[0], order, size, l1, l2)
    rates = _as_rates(eta, -(-len(order) // size), start.steps)
    data, order = _as_data(rows, y, weights, order, loss)

    row_loss = Softmax(n_outputs) if loss.is_multiclass else loss.compiled
    visit = span_of(order), len(order), rates, size
    epoch = Epoch(data, row_loss, *visit, l1, l2, intercept is not None)
    model = np.ascontiguousarray(coef)
    seen = run_epoch(epoch, model.reshape(n_outputs, -1), offsets, start, n_threads, merge)
    if seen is None:
        if not isinstance(X, arguments.Prepared):
            refuse_non_finite(as_matrix(X))
        arguments.explain_failure(True, y.astype(np.float64), coef, offsets)
    if model is not coef:
        coef[:] = model
    weight, *losses = seen.tolist()  # type: ignore[union-attr]
    return sum(losses) / weight if weight else 0.0


def _as_rows(X: Any) -> tuple[Rows, tuple[int, int]]:
    """An array is left as it is, until the rows to visit are known."""
    if isinstance(X, arguments.Prepared):
        return X
    if type(X) is not np.ndarray or X.ndim != 2:
        arguments.refuse_masked("X", X)
        X = as_matrix(X, sort=False)
    return as_rows(X), X.shape


def _as_data(X: Rows, y: Array, weights: Any, order: Array, loss: Loss) -> tuple[Data, Array]:
    """Check and convert the rows that are visited. Return them with the order to read them in."""
    n_rows = len(y)
    if weights is not None:
        arguments.check_weights(weights, n_rows, order)
    is_short = arguments.visits_few(order, n_rows)
    if _checks_targets(loss):
        loss.check_targets(y[order] if is_short else y)
    if isinstance(X, np.ndarray) and not _is_ready(X):
        if is_short and len(order):
            X, y, weights = X[order], y[order], None if weights is None else weights[order]
            order = np.arange(len(order))
        X = as_matrix(X)
    y = y.reshape(-1) if y.shape[1:] == (1,) else y
    weights = NO_VALUES if weights is None else as_contiguous(weights, np.float64)
    return (X, as_contiguous(y, np.float64), weights, 1.0), order


def _checks_targets(loss: Loss) -> bool:
    """The squared loss takes any, and the loop itself checks class numbers."""
    return not (loss.constant_hessian or loss.is_multiclass)


def _is_ready(array: Array) -> bool:
    dtype, flags = array.dtype, array.flags
    return dtype.char in "fd" and dtype.isnative and flags.c_contiguous and flags.aligned


def _as_numbers(name: str, values: Any) -> Array:
    if type(values) is not np.ndarray:
        if sp.issparse(values):
            raise ValueError(f"{name} must be a dense array. Convert it with toarray().")
        arguments.refuse_masked(name, values)
        values = np.asarray(values)
    dtype = values.dtype
    if dtype.kind not in "biufO":
        raise ValueError(f"{name} must hold real numbers; got dtype {dtype}.")
    is_compilable = dtype.char not in "egO" and dtype.isnative and values.flags.aligned
    return values if is_compilable else values.astype(np.float64)


def _as_order(order: Any) -> Array:
    order = np.asarray(order)
    if order.size and order.dtype.kind not in "iu":
        raise ValueError(f"order must hold integer row numbers; got dtype {order.dtype}.")
    return as_contiguous(order, np.int64)


def _as_rates(eta: Any, n_updates: int, first: int) -> Span:
    if callable(eta):
        return partial(rates_between, eta)
    rates = np.array(eta, np.float64, order="C")
    one_each = rates.ndim > 0
    rates = rates if one_each else rates.reshape(1)
    arguments.check_rates(rates, one_each, n_updates)
    if not one_each:
        return lambda *_: rates
    return lambda start, stop, stride=1: rates[start - first : stop - first : stride]


def _check_state(state: Any, coef: Array) -> None:
    if not isinstance(state, State):
        raise TypeError(f"state must be a fastsgd.kernels.State or None; got {state!r}.")
    arguments.check_state(state.shape, coef.shape)
    arrays = state.counts, state.paid, state.moments, state.total
    if not all(array is None or array.flags.writeable for array in arrays):
        raise ValueError("state is updated in place, but is read-only. Pass state.copy().")


def _check_in_place(name: str, array: Any) -> None:
    if not (isinstance(array, np.ndarray) and array.dtype == np.float64 and array.flags.writeable):
        raise ValueError(
            f"{name} is updated in place, so it must be a writable float64 array. "
            f"Pass np.array({name}, dtype=np.float64, ndmin=1)."
        )


for _public in sgd_epoch, minibatch_epoch, full_batch_step:
    _body = getattr(_compiled, _public.__name__)
    overload(_public, strict=False)(lambda *_, body=_body, **__: body)
