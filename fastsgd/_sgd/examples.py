"""Descent on a caller's own per-example loss.

The loop is compiled together with that function, in memory only. So the function
is inlined, its exceptions reach the caller, and nothing stale is read from disk.
"""

import math
import time
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numba
import numpy as np

from fastsgd._jit.compilation import Array, helper
from fastsgd._jit.lanes import WIDTH, prefetch, prefetch_near
from fastsgd._jit.user_code import COMPILE_ERRORS, Definition
from fastsgd._sgd.epochs import Span, span_of
from fastsgd._sgd.optimizers import SGD, Formula, formula_of, next_fill, optimizer_step

_LOOKAHEAD = 8  # rows
_PREFETCHED = 4 * WIDTH  # values of an active entry; the processor follows a longer one itself
_FIRST_SLICE, _LONGEST_SLICE, _BRIEF_SECONDS = 64, 1 << 17, 0.01
_NEVER = 1 << 62  # A batch of this size never fills, so the loop only reads the loss.
_MEASURE = -1  # in place of an optimizer: add up the rows' gradients, and do not move
_LOSS, _N_FILLED, _N_LISTED, _FILL = range(4)  # what the loop keeps count of; Adam's fill is a pair
_CONTRACT = (
    "example_loss(params, x, y, gradient) must add one row's gradient into gradient and return "
    "that row's loss as a number"
)
OUTSIDE_ACTIVE = (
    "example_loss uses an entry of params that active does not list for its row. "
    "active[i] must hold every index along the first axis of params that row i touches."
)


class _Vectors(NamedTuple):
    """All are flat, and as long as the parameters unless noted."""

    params: Array
    gradient: Array
    moments: Array  # three rows: an optimizer's two moments, or the sums that `measure` returns
    reach: Array  # empty, or two rows: each parameter's start, and the unit of its steps
    listed: Array  # the active entries of a batch
    is_listed: Array  # for each entry


@helper
def _update(
    vectors: _Vectors, start: int, stop: int, optimizer: int, formula: Formula, eta: float, n: int
) -> None:
    """Use up the gradient of some parameters, which is the sum over ``n`` rows."""
    params, gradient, moments, reach, _, _ = vectors
    span, mean = range(np.uint64(start), np.uint64(stop)), 1 / n
    if optimizer == _MEASURE:
        for j in span:
            slope, gradient[j] = gradient[j], 0.0
            moments[0, j] += slope
            moments[1, j] += slope * slope
            moments[2, j] += abs(slope)
    elif optimizer == SGD:
        for j in span:
            params[j], gradient[j] = params[j] - eta * mean * gradient[j], 0.0
    else:
        for j in span:
            slope, gradient[j] = mean * gradient[j], 0.0
            first, second, step, _ = optimizer_step(formula, moments[0, j], moments[1, j], slope)
            moments[0, j], moments[1, j] = first, second
            if len(reach):  # as by Ivgi, Hinder and Carmon (2023), but for each parameter
                reach[1, j] = max(reach[1, j], abs(params[j] - reach[0, j]))
                step *= reach[1, j]
            params[j] -= eta * step


def _build_loop(example_loss: Callable[..., float]) -> Callable[..., None]:
    def descend_examples(
        data: tuple[Array, Array, Array],
        order: Array,
        rates: Array,
        method: tuple[int, int, float],
        rows_left: int,
        shaped: tuple[Array, Array],
        vectors: _Vectors,
        tally: Array,
    ) -> None:
        """One update per batch: params <- params - eta * optimizer(mean gradient).

        A slice may end inside a batch. ``shaped`` is params and gradient as the caller has them.
        """
        (X, y, active), (batch_size, optimizer, momentum), (params, gradient) = data, method, shaped
        listed, is_listed, flat = vectors.listed, vectors.is_listed, vectors.gradient
        loss_sum, n_filled, n_listed = tally[_LOSS], int(tally[_N_FILLED]), int(tally[_N_LISTED])
        fill, update, width = (tally[_FILL], tally[_FILL + 1]), 0, params.size // len(params)
        x_width, y_width, n_active = X.size // len(X), y.size // len(y), active.shape[1]
        formula = formula_of(SGD, 0.0, fill)
        for position in range(len(order)):
            row, upcoming = order[position], order[min(position + _LOOKAHEAD, len(order) - 1)]
            prefetch(X, upcoming * x_width)
            prefetch(y, upcoming * y_width)
            prefetch(active, upcoming * n_active)
            soon = order[min(position + _LOOKAHEAD // 4, len(order) - 1)]
            for k in range(n_active):
                for j in range(0, min(width, _PREFETCHED), WIDTH):
                    prefetch_near(params, active[soon, k] * width + j)
                    prefetch_near(flat, active[soon, k] * width + j)
                entry = listed[n_listed] = active[row, k]
                n_listed, is_listed[entry] = n_listed + (not is_listed[entry]), True
                for j in range(width if optimizer == _MEASURE else 0):
                    if flat[entry * width + j] != 0:  # An earlier row has left it there.
                        raise ValueError(OUTSIDE_ACTIVE)
            loss_sum += example_loss(params, X[row], y[row], gradient)
            n_filled += 1
            if n_filled < batch_size and position + 1 < rows_left:
                continue
            eta = rates[min(update, len(rates) - 1)]
            if optimizer > SGD:
                fill = next_fill(momentum, fill)
                formula = formula_of(optimizer, momentum, fill)
            for k in range(n_listed if n_active else 1):
                start, stop = 0, len(flat)
                if n_active:
                    start, stop, is_listed[listed[k]] = (
                        listed[k] * width,
                        (listed[k] + 1) * width,
                        False,
                    )
                _update(vectors, start, stop, optimizer, formula, eta, n_filled)
            update, n_filled, n_listed = update + 1, 0, 0
        tally[_LOSS], tally[_N_FILLED], tally[_N_LISTED] = loss_sum, n_filled, n_listed
        tally[_FILL], tally[_FILL + 1] = fill

    # Sums are not reordered, so the result does not depend on where the slices are cut.
    return numba.njit(nogil=True, error_model="numpy", _nrt=False)(descend_examples)


@lru_cache(maxsize=64)
def _compile(definition: Definition, types: tuple[Any, ...]) -> tuple[Any, Any]:
    """Return the function and its loop. Each pair gets one signature, so it is frozen once."""
    example_loss = definition.compile()
    return example_loss, _build_loop(example_loss)


class Measurement(NamedTuple):
    """Means over all rows."""

    loss: float
    gradient: Array  # flat, as are the next
    squares: Array  # of the rows' gradients
    sizes: Array  # their absolute values


class Examples:
    """A loss and its rows. X and y are C-ordered arrays of equal length."""

    def __init__(
        self, example_loss: Any, start: Array, X: Array, y: Array, active: Array | None = None
    ) -> None:
        types = start.ndim, X.ndim, X.dtype, y.ndim
        self._example_loss, self._loop = _compile(Definition.of(example_loss), types)
        self.active = np.empty((len(X), 0), np.int64) if active is None else active.view()
        self._X, self._y, self.shape, self.n_rows = X.view(), y.view(), start.shape, len(X)
        self._X.flags.writeable = self._y.flags.writeable = self.active.flags.writeable = False
        self.row_width, self._slice = X[0].size, _FIRST_SLICE
        self.overwrites_gradient = self._check_function(start)

    def loss_of(self, row: int, params: Array, gradient: Array) -> float:
        """Call the function, on arrays of the caller's shape."""
        return self._explained(self._example_loss, params, self._X[row], self._y[row], gradient)

    def mean_loss(self, params: Array, rows: Array) -> float:
        vectors, tally = self.vectors(params), np.zeros(_FILL + 2)
        self.run(span_of(rows), len(rows), None, (_NEVER, SGD, 0.0), vectors, tally)
        return tally.item(_LOSS) / len(rows)

    def measure(self, params: Array) -> Measurement:
        vectors, tally = self.vectors(params), np.zeros(_FILL + 2)
        self.run(np.arange, self.n_rows, None, (1, _MEASURE, 0.0), vectors, tally)
        if vectors.gradient.any():
            raise ValueError(OUTSIDE_ACTIVE)
        sums = vectors.moments
        sums /= self.n_rows
        return Measurement(tally.item(_LOSS) / self.n_rows, *sums)

    def vectors(self, params: Array) -> _Vectors:
        flat, n_entries = np.array(params, np.float64, order="C").ravel(), self.shape[0]
        lists = np.empty(n_entries + 1, np.int64), np.zeros(n_entries, bool)
        return _Vectors(
            flat, np.zeros(flat.size), np.zeros((3, flat.size)), np.empty((0, 0)), *lists
        )

    def run(
        self,
        rows: Span,
        n_rows: int,
        rates: Span | None,
        method: tuple[int, int, float],
        vectors: _Vectors,
        tally: Array,
    ) -> None:
        """Visit rows until the loss is not finite. ``rates`` counts updates from here."""
        shaped = vectors.params.reshape(self.shape), vectors.gradient.reshape(self.shape)
        data, size = (self._X, self._y, self.active), method[0]
        for start, stop in self._slices(n_rows):
            etas = np.zeros(1) if rates is None else rates(start // size, -(-stop // size))
            # Else a read-only array would compile once more.
            visit = rows(start, stop), np.require(etas, requirements=["C", "W"]), method
            left = _NEVER if size == _NEVER else n_rows - start
            self._explained(self._loop, data, *visit, left, shaped, vectors, tally)
            if not math.isfinite(tally[_LOSS]):
                break

    def _slices(self, n_rows: int) -> Iterator[tuple[int, int]]:
        """Cut rows into calls brief enough for Ctrl-C. Only the clock knows what a row costs."""
        start = 0
        while start < n_rows:
            stop, began = min(start + self._slice, n_rows), time.perf_counter()
            yield start, stop
            if stop - start == self._slice and time.perf_counter() - began < _BRIEF_SECONDS:
                self._slice = min(4 * self._slice, _LONGEST_SLICE)
            start = stop

    def _check_function(self, params: Array) -> bool:
        """Return whether it assigns to the gradient, where it should add."""
        gradient = np.full(self.shape, np.nan)  # Adding leaves NaN; assigning does not.
        try:
            loss = self.loss_of(0, params.copy(), gradient)
        except COMPILE_ERRORS as error:
            x, y = (
                "a read-only 1-D array" if a.ndim > 1 else "a number" for a in (self._X, self._y)
            )
            raise ValueError(
                f"Numba could not compile example_loss (its report is above). {_CONTRACT}, using "
                f"only arithmetic, math, NumPy and @njit functions. Here x is {x} and y is {y}."
            ) from error
        if not isinstance(loss, float | int):
            raise ValueError(f"{_CONTRACT}; it returned {loss!r}.")
        return not np.isnan(gradient).all()

    def _explained(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except IndexError as error:
            raise IndexError(
                f"example_loss used an index out of range. params and gradient have shape "
                f"{self.shape}, X has shape {self._X.shape} and y has shape {self._y.shape}."
            ) from error


class ExampleDescent:
    """A descent in progress.

    With ``units``, a parameter's rate is a share of its unit, or of the furthest that it has
    been from its start if that is more. So the steps grow until they suit any size.
    """

    def __init__(
        self,
        examples: Examples,
        start: Array,
        batch_size: int = 1,
        optimizer: int = SGD,
        momentum: float = 0.0,
        units: Array | None = None,
    ) -> None:
        if batch_size > 1 and examples.overwrites_gradient:
            raise ValueError(
                "example_loss overwrites gradient, which holds the sum over a batch. "
                "Write gradient[j] += ..., not gradient[j] = ..."
            )
        self._examples, self._method = examples, (batch_size, optimizer, momentum)
        self._vectors, self._tally = examples.vectors(start), np.zeros(_FILL + 2)
        if units is not None:
            self._vectors = self._vectors._replace(reach=np.array([start.ravel(), units]))
        self.params = self._vectors.params.reshape(start.shape)
        self.steps, self.batch_size = 0, batch_size

    def advance(self, rows: Span, n_rows: int, rates: Span) -> float:
        """Descend through ``n_rows`` rows; return the mean loss seen on the way."""
        first, self._tally[_LOSS] = self.steps, 0.0
        visit = rows, n_rows, lambda start, stop: rates(first + start, first + stop)
        self._examples.run(*visit, self._method, self._vectors, self._tally)
        self.steps += -(-n_rows // self.batch_size)
        return self._tally.item(_LOSS) / n_rows
