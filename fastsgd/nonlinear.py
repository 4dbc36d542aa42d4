"""Stochastic gradient descent on any model, given the loss of one example."""

from collections.abc import Callable, Iterator
from itertools import islice, repeat
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.optimize import OptimizeResult

from fastsgd._estimator.history import History
from fastsgd._estimator.settings import check_parameter, draw_seed
from fastsgd._input.inputs import read_numbers
from fastsgd._jit.compilation import Array
from fastsgd._sgd.blow_up import BLOW_UP
from fastsgd._sgd.epochs import Span
from fastsgd._sgd.examples import ExampleDescent
from fastsgd._sgd.optimizers import OPTIMIZERS
from fastsgd._sgd.plateau import Pace
from fastsgd._sgd.shuffle import Shuffle
from fastsgd.exceptions import DivergenceError
from fastsgd.schedules import Constant, InverseScaling, Schedule

__all__ = ["minimize"]

_RATE_NAMES = ("auto", "constant", "invscaling", "adaptive")
_RATE = (
    lambda value: callable(value) or (isinstance(value, str) and value in _RATE_NAMES),
    f"a schedule or one of {_RATE_NAMES} (a fixed rate is 'constant' with eta0)",
)
_TEXTBOOK_ETA0, _ADAM_ETA0 = 0.01, 0.03
# "auto" takes the largest batch, up to this size, that leaves this many updates in an epoch.
_LARGEST_BATCH, _UPDATES_PER_EPOCH = 32, 10
# Progress takes updates, not epochs, so "auto" gives a small table more epochs.
_PATIENT_EPOCHS, _PATIENT_UPDATES = 5, 2000
_MAX_EPOCHS, _MAX_PATIENCES = 1000, 100
_PROBE_ROWS = 1024
_DEALT_ROWS, _HAND = range(1 << 12, (1 << 18) + 1), 16


def minimize(
    example_loss: Callable[..., float],
    params: Any,
    X: Any,
    y: Any,
    *,
    learning_rate: str | Schedule = "auto",
    eta0: float | None = None,
    power_t: float | None = None,
    optimizer: str | None = None,
    momentum: float = 0.9,
    batch_size: int | str | None = "auto",
    max_iter: int | None = None,
    tol: float | None = 1e-4,
    n_iter_no_change: int | None = None,
    shuffle: bool = True,
    verbose: int = 0,
    random_state: Any = None,
) -> OptimizeResult:
    """Minimise ``mean(example_loss(params, X[i], y[i]))`` over ``params``.

    Each batch makes the update ``params <- params - eta * optimizer(mean gradient)``.
    The defaults suit parameters of size about 0.1 to 10. The minimum found is a local one.

    Parameters
    ----------
    example_loss : callable
        ``example_loss(params, x, y, gradient)`` adds one row's gradient into ``gradient``
        and returns that row's loss. A function that Numba can compile, jitted or not.
    params : array of shape (n_params,)
        Where to start. It is not changed.
    X, y : array of shape (n_samples,) or (n_samples, k)
        The function gets a number from a 1-D array, and a row from a 2-D one.
    learning_rate : {"auto", "constant", "invscaling", "adaptive"} or callable, default="auto"
        "auto" is Adam on minibatches, with the rate divided by 5 at each plateau.
        Any other name, or a schedule, is textbook SGD as in the estimators.
    eta0 : float, default=None
        The first rate of a named schedule: 0.03 for Adam under "auto", else 0.01.
    power_t : float, default=None
        The exponent of "invscaling"; None is 0.25.
    optimizer : {"sgd", "momentum", "nesterov", "adagrad", "adam"}, default=None
        None is "adam" under "auto", else "sgd".
    momentum : float, default=0.9
        The decay of the velocity, or of Adam's first moment.
    batch_size : int, "auto" or None, default="auto"
        Rows per update; None is all. "auto" is 1 with a schedule, else up to 32.
    max_iter : int, default=None
        The most epochs to run. None is 1,000, or 100 times ``n_iter_no_change`` if more.
    tol : float or None, default=1e-4
        An epoch helps if it lowers the objective by this share. None runs ``max_iter`` epochs.
    n_iter_no_change : int, default=None
        This many epochs in a row that do not help are a plateau. None is 5; under
        "auto" it is raised until it spans 2,000 updates.
    shuffle : bool, default=True
        Whether each epoch takes the rows in a new random order.
    verbose : int, default=0
        1 shows a progress bar.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the shuffling.

    Returns
    -------
    scipy.optimize.OptimizeResult
        ``x``, the parameters; ``fun``, their mean loss on all rows; ``nit``, the
        epochs run; ``history``, as the estimators' ``history_``; ``message``; and
        ``success``, false if the run stopped short of ``tol`` or ended well above its start.

    Raises
    ------
    fastsgd.DivergenceError
        If the loss blows up.

    Examples
    --------
    >>> def decay(params, t, y, gradient):
    ...     curve = np.exp(-params[0] * t)
    ...     gradient[0] += (y - curve) * t * curve
    ...     return (y - curve) ** 2 / 2
    >>> t = np.linspace(0, 2, 500)
    >>> minimize(decay, [1.0], t, np.exp(-3 * t), random_state=0).x.round(2)
    array([3.])
    """
    _check_parameters(locals())
    start, X, y = read_examples(params, X, y)
    method = _method(learning_rate, optimizer, eta0, power_t, batch_size, len(X))
    patience = n_iter_no_change or method.patience
    max_iter = max_iter or max(_MAX_EPOCHS, _MAX_PATIENCES * patience)
    adaptive = learning_rate == "auto" or (learning_rate == "adaptive" and tol is not None)
    pace = Pace(method.schedule, adaptive, patience)

    descent = ExampleDescent(
        example_loss, start, X, y, method.batch_size, method.optimizer, float(momentum)
    )
    probe = np.arange(0, len(X), len(X) // _PROBE_ROWS + 1)
    reference = reference_loss(descent, probe)
    generator = np.random.default_rng(draw_seed(random_state))
    shuffled = shuffle and method.batch_size < len(X)
    orders = _orders(len(X), X[0].size, generator) if shuffled else repeat(np.arange)
    with History(max_iter, verbose) as history:
        converged = _run_epochs(descent, islice(orders, int(max_iter)), len(X), pace, tol, history)

    fun = descent.mean_loss(descent.params, np.arange(len(X)))
    check_finite(fun, descent.params)
    success, message = _verdict(descent.mean_loss(descent.params, probe), reference, converged, tol)
    outcome = {"nit": len(history), "success": success, "message": message}
    return OptimizeResult(x=descent.params, fun=fun, history=history.as_array(), **outcome)


def _check_parameters(given: dict[str, Any]) -> None:
    check_parameter("minimize", "learning_rate", given["learning_rate"], _RATE)
    for name in ("eta0", "power_t", "optimizer", "max_iter", "tol", "n_iter_no_change"):
        if given[name] is not None:
            check_parameter("minimize", name, given[name])
    for name in ("momentum", "batch_size", "shuffle", "verbose", "random_state"):
        check_parameter("minimize", name, given[name])


class _Method(NamedTuple):
    schedule: Schedule
    optimizer: int
    batch_size: int
    patience: int


def _method(
    learning_rate: str | Schedule,
    optimizer: str | None,
    eta0: float | None,
    power_t: float | None,
    batch_size: int | str | None,
    n_rows: int,
) -> _Method:
    """Fill in what the caller left open: Adam on minibatches for "auto", else textbook SGD."""
    automatic = learning_rate == "auto"
    optimizer = optimizer or ("adam" if automatic else "sgd")
    eta0 = eta0 or (_ADAM_ETA0 if automatic and optimizer == "adam" else _TEXTBOOK_ETA0)
    if batch_size == "auto":
        batch_size = min(n_rows // _UPDATES_PER_EPOCH + 1, _LARGEST_BATCH) if automatic else 1
    size = min(int(batch_size or n_rows), n_rows)
    patience = max(_PATIENT_EPOCHS, _PATIENT_UPDATES * size // n_rows if automatic else 0)
    schedule = _schedule(learning_rate, eta0, power_t)
    return _Method(schedule, OPTIMIZERS.index(optimizer), size, patience)


def _run_epochs(
    descent: ExampleDescent,
    orders: Iterator[Span],
    n_rows: int,
    pace: Pace,
    tol: float | None,
    history: History,
) -> bool:
    """Descend in each order until the objective settles. Return whether it did."""
    for rows in orders:
        objective = descent.advance(rows, n_rows, pace.rates)
        check_finite(objective, descent.params)
        rate = pace.last_rate(descent.steps)
        history.add(objective, rate)
        # Even without a tolerance, a plateau slows "auto" down.
        if pace.has_settled(objective, (tol or 0) * abs(objective), rate) and tol is not None:
            return True
    return False


def read_examples(params: Any, X: Any, y: Any) -> tuple[Array, Array, Array]:
    """Return the three as finite float64 arrays whose shapes agree."""
    if sp.issparse(X) or sp.issparse(y):
        raise TypeError("example_loss reads dense rows. Convert sparse data with toarray().")
    if y is None:
        raise ValueError("y is None. For a loss without targets, pass np.zeros(len(X)).")
    if np.ndim(params) != 1 or not np.size(params):
        raise ValueError(
            f"params must be a 1-D array of starting values; got shape {np.shape(params)}."
        )
    params, X, y = read_numbers(params, "params"), read_numbers(X, "X"), read_numbers(y, "y")
    if len(X) != len(y) or not (X.size and y.size):
        raise ValueError(
            f"X and y need the same number of rows, and at least one; got {X.shape} and {y.shape}."
        )
    return params, X, y


def span_of(rows: Array) -> Span:
    return lambda start, stop: rows[start:stop]


def _orders(n_rows: int, width: int, generator: np.random.Generator) -> Iterator[Span]:
    """Yield a random order for each epoch.

    On a middling table a new permutation costs as much as a small model's epoch. So the
    last one is cut at random and split into hands, which are shuffled and read across.
    Each order is still uniform, and every row gets new neighbours.
    """
    while n_rows not in _DEALT_ROWS:
        yield Shuffle(n_rows, width, generator).rows
    order, n_hands = generator.permutation(n_rows), n_rows // _HAND
    while True:
        yield span_of(order)
        order = np.roll(order, generator.integers(n_rows))
        dealt = order[: n_hands * _HAND]
        hands = dealt.reshape(n_hands, _HAND).take(generator.permutation(n_hands), axis=0)
        dealt.reshape(_HAND, n_hands)[:] = hands.T


def _schedule(learning_rate: str | Schedule, eta0: float, power_t: float | None) -> Schedule:
    if callable(learning_rate):
        return learning_rate
    if learning_rate == "invscaling":
        return InverseScaling(eta0) if power_t is None else InverseScaling(eta0, power_t)
    return Constant(eta0)


def reference_loss(descent: ExampleDescent, rows: Array) -> float:
    """Return the size of the loss around the start, which may itself be a perfect fit."""
    start = descent.params
    at_start = descent.mean_loss(start, rows)
    if not np.isfinite(at_start):
        raise ValueError(
            f"example_loss is {at_start} at the starting params. Start where it is finite."
        )
    nearby = descent.mean_loss(1.1 * start + np.copysign(0.1, start), rows)
    return max(abs(at_start), abs(nearby) if np.isfinite(nearby) else 0.0)


def check_finite(objective: float, params: Array) -> None:
    if not (np.isfinite(objective) and np.isfinite(params).all()):
        raise _diverged("is no longer finite")


def check_growth(loss: float, reference: float) -> None:
    if loss > BLOW_UP * reference > 0:
        raise _diverged(f"grew to {loss:.3g}, from about {reference:.3g}")


def _verdict(loss: float, reference: float, converged: bool, tol: float | None) -> tuple[bool, str]:
    check_growth(loss, reference)
    if loss > 2 * reference:
        return False, "The loss ended above its start. Lower the rate, or check the gradient."
    if converged:
        return True, "The objective stopped falling."
    if tol is None:
        return True, "Ran max_iter epochs, as tol is None."
    return False, "Reached max_iter before the objective settled. Raise max_iter or tol."


def _diverged(symptom: str) -> DivergenceError:
    return DivergenceError(
        f"The descent diverged: the loss {symptom}. Lower the learning rate, scale the "
        "data so that the parameters are near 1, and check the gradient in example_loss."
    )
