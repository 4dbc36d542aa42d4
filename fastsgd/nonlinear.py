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
from fastsgd._sgd.epochs import Span, span_of
from fastsgd._sgd.examples import ExampleDescent, Examples, Measurement
from fastsgd._sgd.finishing import (
    MOST_CORRELATED,
    QuasiNewton,
    least_statistic_nearby,
    natural_units,
    score_statistic,
    with_linear_parts_solved,
)
from fastsgd._sgd.gradient_check import check_gradient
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
_DEFAULT_TOL = 1e-4
# Under "auto", the stochastic steps hand over once they gain less than this share of the loss.
_ROUGH_TOL = 1e-2
_DEALT_ROWS, _HAND = range(1 << 12, (1 << 18) + 1), 16


def minimize(
    example_loss: Callable[..., float],
    params: Any,
    X: Any,
    y: Any,
    *,
    active: Any = None,
    learning_rate: str | Schedule = "auto",
    eta0: float | None = None,
    power_t: float | None = None,
    optimizer: str | None = None,
    momentum: float = 0.9,
    batch_size: int | str | None = "auto",
    max_iter: int | None = None,
    tol: float | None = _DEFAULT_TOL,
    n_iter_no_change: int | None = None,
    shuffle: bool = True,
    verbose: int = 0,
    random_state: Any = None,
) -> OptimizeResult:
    """Minimise ``mean(example_loss(params, X[i], y[i]))`` over ``params``.

    Each batch makes the update ``params <- params - eta * optimizer(mean gradient)``.
    The defaults need no scaling of the data or the parameters. The minimum found is a local one.

    Parameters
    ----------
    example_loss : callable
        ``example_loss(params, x, y, gradient)`` adds one row's gradient into ``gradient``
        and returns that row's loss. A function that Numba can compile, jitted or not.
        Its gradient is first checked against finite differences of its loss.
    params : array of any shape
        Where to start. It is not changed. ``gradient`` and the result have the same shape.
    X, y : array of shape (n_samples,) or (n_samples, k)
        The function gets a number from a 1-D array, and a row from a 2-D one.
        They are float64, except that an integer X stays integer if ``active`` is given.
    active : integer array of shape (n_samples, k), default=None
        The entries of ``params``, along its first axis, that each row can touch. An update
        then costs those alone, and an optimizer's moments of the others rest.
    learning_rate : {"auto", "constant", "invscaling", "adaptive"} or callable, default="auto"
        "auto" is Adam on minibatches until a plateau, then L-BFGS on all rows.
        Any other name, or a schedule, is textbook SGD as in the estimators.
    eta0 : float, default=None
        The first rate of a named schedule. None is 0.01, but for Adam under "auto" it is
        3% of a length that grows with the distance that each parameter has come.
    power_t : float, default=None
        The exponent of "invscaling"; None is 0.25.
    optimizer : {"sgd", "momentum", "nesterov", "adagrad", "adam"}, default=None
        None is "adam" under "auto", else "sgd".
    momentum : float, default=0.9
        The decay of the velocity, or of Adam's first moment.
    batch_size : int, "auto" or None, default="auto"
        Rows per update; None is all. "auto" is 1 with a schedule, else up to 32.
    max_iter : int, default=None
        The most passes over the rows. None is 1,000, or 100 times ``n_iter_no_change`` if more.
    tol : float or None, default=1e-4
        The largest ``statistic`` that is a success. Under a schedule, also the share by which
        an epoch must lower the objective to help. None runs ``max_iter`` stochastic epochs.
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
        passes made; ``history``, as the estimators' ``history_``; ``message``; ``statistic``,
        ``g' C^-1 g`` for the mean gradient ``g`` and the mean outer product ``C`` of the rows'
        gradients, which is free of units; and ``success``, whether that is within ``tol``
        (or 1e-4 if ``tol`` is None).

    Raises
    ------
    ValueError
        If the gradient or ``active`` is wrong; `fastsgd.DivergenceError` if the loss blows up.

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
    examples, start = _read_problem(example_loss, params, X, y, active)
    n_rows, finishes = examples.n_rows, learning_rate == "auto" and tol is not None
    method = _method(learning_rate, optimizer, eta0, power_t, batch_size, n_rows)
    patience = n_iter_no_change or method.patience
    max_iter = int(max_iter or max(_MAX_EPOCHS, _MAX_PATIENCES * patience))

    reference = reference_loss(examples, start, np.arange(0, n_rows, n_rows // _PROBE_ROWS + 1))
    start, units = _checked_start(examples, start, method.is_scaled)
    steps = method.batch_size, method.optimizer, float(momentum)
    descent = ExampleDescent(examples, start, *steps, units)
    generator = np.random.default_rng(draw_seed(random_state))
    shuffled = shuffle and method.batch_size < n_rows
    orders = _orders(n_rows, examples.row_width, generator) if shuffled else repeat(np.arange)
    adaptive = learning_rate == "auto" or (learning_rate == "adaptive" and tol is not None)
    n_epochs, epoch_tol = max_iter, tol
    if finishes and start.size <= MOST_CORRELATED:  # L-BFGS is then quick, and takes over early.
        adaptive, n_epochs, epoch_tol = False, -(-max_iter // 2), _ROUGH_TOL

    with History(max_iter, verbose) as history:
        pace = Pace(method.schedule, adaptive, patience)
        epochs = _epochs(descent, islice(orders, n_epochs), n_rows, pace, epoch_tol, history)
        if finishes:
            best = _best_passed(examples, start, descent, epochs)
            end, measured = _finish(examples, best, tol or 0.0, history, max_iter)
        else:
            for objective in epochs:
                check_finite(objective, descent.params)
            end, measured = descent.params, examples.measure(descent.params)
    check_finite(measured.loss, end)
    check_growth(measured.loss, reference)
    verdict = _verdict(examples, end, measured, tol or _DEFAULT_TOL, len(history) >= max_iter)
    outcome = {"nit": len(history), "history": history.as_array(), **verdict}
    return OptimizeResult(x=end.reshape(start.shape), fun=measured.loss, **outcome)


def _read_problem(
    example_loss: Any, params: Any, X: Any, y: Any, active: Any
) -> tuple[Examples, Array]:
    start, rows, targets = read_examples(params, X, y)
    if active is not None:
        active = _read_active(active, len(rows), len(start))
        if np.asarray(X).dtype.kind in "iu":
            rows = np.ascontiguousarray(X, np.int64)
    return Examples(example_loss, start, rows, targets, active), start


def _checked_start(examples: Examples, start: Array, is_scaled: bool) -> tuple[Array, Array | None]:
    """Check the gradient. Return where to begin, and for scaled steps their units."""
    measured = examples.measure(start)
    if not np.isfinite(measured.loss + measured.gradient.sum()):
        raise _not_finite_at_start()
    check_gradient(examples, start, natural_units(start, measured))
    if not is_scaled:
        return start, None
    solved = with_linear_parts_solved(examples, start, measured)
    if (
        not np.array_equal(solved, start)
        and (there := examples.measure(solved)).loss < measured.loss
    ):
        start, measured = solved, there
    return start, natural_units(start, measured)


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
    is_scaled: bool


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
    is_scaled = automatic and optimizer == "adam" and eta0 is None
    eta0 = eta0 or (_ADAM_ETA0 if is_scaled else _TEXTBOOK_ETA0)
    if batch_size == "auto":
        batch_size = min(n_rows // _UPDATES_PER_EPOCH + 1, _LARGEST_BATCH) if automatic else 1
    size = min(int(batch_size or n_rows), n_rows)
    patience = max(_PATIENT_EPOCHS, _PATIENT_UPDATES * size // n_rows if automatic else 0)
    schedule = _schedule(learning_rate, eta0, power_t)
    return _Method(schedule, OPTIMIZERS.index(optimizer), size, patience, is_scaled)


def _epochs(
    descent: ExampleDescent,
    orders: Iterator[Span],
    n_rows: int,
    pace: Pace,
    tol: float | None,
    history: History,
) -> Iterator[float]:
    """Descend in each order, and yield the mean loss seen, until that settles."""
    for rows in orders:
        objective = descent.advance(rows, n_rows, pace.rates)
        yield objective
        rate = pace.last_rate(descent.steps)
        history.add(objective, rate)
        # Even without a tolerance, a plateau slows "auto" down.
        if pace.has_settled(objective, (tol or 0) * abs(objective), rate) and tol is not None:
            return


def _best_passed(
    examples: Examples, start: Array, descent: ExampleDescent, epochs: Iterator[float]
) -> Array:
    """Run the epochs. Return the end of the best one, or the start if that is better still."""
    best, least, rows = start, np.inf, np.arange(examples.n_rows)
    for objective in epochs:
        if not np.isfinite(objective):  # A step has left the loss's domain. L-BFGS backs away.
            break
        if objective < least:
            best, least = descent.params.copy(), objective
    return best if examples.mean_loss(best, rows) <= examples.mean_loss(start, rows) else start


def _finish(
    examples: Examples, start: Array, tol: float, history: History, max_iter: int
) -> tuple[Array, Measurement]:
    def on_pass(loss: float) -> bool:
        history.add(loss, np.nan)
        return len(history) < max_iter

    method = QuasiNewton(examples, start, on_pass)
    if len(history) < max_iter:
        method.run(tol)
    return method.params, method.measured


def _verdict(
    examples: Examples, params: Array, measured: Measurement, tol: float, ran_out: bool
) -> dict[str, Any]:
    statistic = score_statistic(examples, params, measured)
    if statistic > tol and not ran_out:
        statistic = min(statistic, least_statistic_nearby(examples, params, measured, tol))
    if statistic <= tol:
        message = "The gradient is small."
    elif ran_out:
        message = "Reached max_iter before the gradient was small. Raise max_iter."
    else:
        message = (
            "The loss stopped falling before the gradient was small. Under a schedule, let the "
            "rate decay; else start elsewhere, and check that the loss has a minimum."
        )
    return {"success": statistic <= tol, "statistic": statistic, "message": message}


def _read_active(active: Any, n_rows: int, n_entries: int) -> Array:
    active = np.asarray(active)
    if (
        active.dtype.kind not in "iu"
        or active.ndim not in (1, 2)
        or active.shape[:1] != (n_rows,)
        or not active.size
    ):
        raise ValueError(
            f"active must hold integers, in shape ({n_rows}, k); "
            f"got dtype {active.dtype} and shape {active.shape}."
        )
    if active.min() < 0 or active.max() >= n_entries:
        raise ValueError(f"active holds an index out of range; use 0 to {n_entries - 1}.")
    return np.array(active, np.int64, order="C").reshape(n_rows, -1)


def read_examples(params: Any, X: Any, y: Any) -> tuple[Array, Array, Array]:
    """Return the three as finite float64 arrays whose shapes agree."""
    if sp.issparse(X) or sp.issparse(y):
        raise TypeError("example_loss reads dense rows. Convert sparse data with toarray().")
    if y is None:
        raise ValueError("y is None. For a loss without targets, pass np.zeros(len(X)).")
    if not (shape := np.shape(params)) or 0 in shape:
        raise ValueError(f"params must be an array of starting values; got shape {shape}.")
    params = read_numbers(np.ravel(params), "params").reshape(shape)
    X, y = read_numbers(X, "X"), read_numbers(y, "y")
    if len(X) != len(y) or not (X.size and y.size):
        raise ValueError(
            f"X and y need the same number of rows, and at least one; got {X.shape} and {y.shape}."
        )
    return params, X, y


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


def reference_loss(examples: Examples, start: Array, rows: Array) -> float:
    """Return the size of the loss around the start, which may itself be a perfect fit."""
    at_start = examples.mean_loss(start, rows)
    if not np.isfinite(at_start):
        raise _not_finite_at_start()
    nearby = examples.mean_loss(1.1 * start + np.copysign(0.1, start), rows)
    return max(abs(at_start), abs(nearby) if np.isfinite(nearby) else 0.0)


def _not_finite_at_start() -> ValueError:
    return ValueError(
        "example_loss or its gradient is not finite at the starting params. Start where they are."
    )


def check_finite(objective: float, params: Array) -> None:
    if not (np.isfinite(objective) and np.isfinite(params).all()):
        raise _diverged("is no longer finite")


def check_growth(loss: float, reference: float) -> None:
    if loss > BLOW_UP * reference > 0:
        raise _diverged(f"grew to {loss:.3g}, from about {reference:.3g}")


def _diverged(symptom: str) -> DivergenceError:
    return DivergenceError(
        f"The descent diverged: the loss {symptom}. Lower the learning rate, or use "
        "learning_rate='auto', which needs no scaling."
    )
