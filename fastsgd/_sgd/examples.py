"""Descent on a caller's own per-example loss.

The loop is compiled together with that function, in memory only. So the function
is inlined, its exceptions reach the caller, and nothing stale is read from disk.
"""

import hashlib
import inspect
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.errors import NumbaError, UnsupportedBytecodeError

from fastsgd._jit.compilation import FLAGS, Array
from fastsgd._jit.lanes import prefetch
from fastsgd._sgd.epochs import Span
from fastsgd._sgd.optimizers import SGD, adam_fill, formula_of, optimizer_step

_LOOKAHEAD = 8
_FIRST_SLICE, _LONGEST_SLICE, _BRIEF_SECONDS = 64, 1 << 17, 0.01
_NEVER = 1 << 62  # A batch of this size never fills, so the loop only reads the loss.
_CONTRACT = (
    "example_loss(params, x, y, gradient) must add one row's gradient into gradient and return "
    "that row's loss as a number"
)


def _build_loop(example_loss: Callable[..., float]) -> Callable[..., float]:
    def descend_examples(
        X: Array,
        y: Array,
        order: Array,
        rates: Array,
        rule: tuple[int, int, float],
        place: tuple[int, int, int],
        params: Array,
        gradient: Array,
        moments: Array,
        loss_sum: float,
    ) -> float:
        """One update per batch: params <- params - eta * optimizer(mean gradient).

        A slice may end inside a batch. ``place`` holds the step, the rows that
        are already in ``gradient``, and the rows left in the epoch.
        """
        batch_size, optimizer, momentum = rule
        step, filled, rows_left = place
        update, x_width, y_width = 0, X.size // len(X), y.size // len(y)
        for position in range(len(order)):
            row, upcoming = order[position], order[min(position + _LOOKAHEAD, len(order) - 1)]
            prefetch(X, upcoming * x_width)
            prefetch(y, upcoming * y_width)
            loss_sum += example_loss(params, X[row], y[row], gradient)
            filled += 1
            if filled == batch_size or position + 1 == rows_left:
                eta, mean = rates[min(update, len(rates) - 1)], 1 / filled
                formula = formula_of(optimizer, momentum, adam_fill(momentum, step + update + 1.0))
                for j in range(len(params)):
                    slope, gradient[j] = mean * gradient[j], 0.0
                    moments[0, j], moments[1, j], move, _ = optimizer_step(
                        formula, moments[0, j], moments[1, j], slope
                    )
                    params[j] -= eta * move
                update, filled = update + 1, 0
        return loss_sum

    # Sums are not reordered, so the result does not depend on where the slices are cut.
    return numba.njit(nogil=True, error_model="numpy", _nrt=False)(descend_examples)


@dataclass(frozen=True)
class _Definition:
    """A function, equal to another if Numba would compile both to the same code."""

    function: Any = field(compare=False)
    identity: tuple[Any, ...]

    @classmethod
    def of(cls, function: Any) -> "_Definition":
        # Numba freezes the globals and closure variables that it reads, so they count too.
        names = sorted(set(_names_in(function.__code__)))
        values = [function.__globals__.get(name) for name in names]
        values += [cell.cell_contents for cell in function.__closure__ or ()]
        values.append(function.__defaults__)
        return cls(function, (function.__code__, _frozen(tuple(values), names)))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _frozen(value: Any, names: list[str], parents: tuple[ModuleType, ...] = ()) -> Any:
    """Return a hashable stand-in that changes when ``value`` does."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, tuple):
        return type(value), *(_frozen(part, names, parents) for part in value)
    if isinstance(value, ModuleType) and value not in parents:
        return value, _frozen(tuple(map(vars(value).get, names)), names, (*parents, value))
    try:
        hash(value)
    except TypeError:
        return type(value)  # Numba cannot read a list or a dict, so the name means something else.
    return type(value), value


@lru_cache(maxsize=64)
def _compile(definition: _Definition, dimensions: tuple[int, int]) -> tuple[Any, Any]:
    """Return the function and its loop. Each pair gets one signature, so it is frozen once."""
    # Bounds are checked: too few params must be an error, not a write to foreign memory.
    jit = numba.njit(**FLAGS, boundscheck=True, forceinline=True, _nrt=True)
    example_loss = jit(definition.function)
    return example_loss, _build_loop(example_loss)


class ExampleDescent:
    """A descent in progress. X and y are C-ordered float64 arrays of equal length."""

    def __init__(
        self,
        example_loss: Any,
        params: Array,
        X: Array,
        y: Array,
        batch_size: int = 1,
        optimizer: int = SGD,
        momentum: float = 0.0,
    ) -> None:
        function = getattr(example_loss, "py_func", example_loss)
        if not inspect.isfunction(function):
            raise TypeError(
                f"example_loss must be a plain or @njit function; got {example_loss!r}. "
                "To give it settings, define it inside a function that takes them."
            )
        self._example_loss, self._loop = _compile(_Definition.of(function), (X.ndim, y.ndim))
        self._X, self._y = X.view(), y.view()
        self._X.flags.writeable = self._y.flags.writeable = False
        self._rule = batch_size, optimizer, momentum
        self._gradient, self._moments = np.zeros(len(params)), np.zeros((2, len(params)))
        self._slice = _FIRST_SLICE
        self.params, self.steps, self.batch_size = params.copy(), 0, batch_size
        self._check_function()

    def advance(self, rows: Span, n_rows: int, rates: Span) -> float:
        """Descend through ``n_rows`` rows; return the mean loss seen on the way."""
        size, loss_sum = self.batch_size, 0.0
        for start, stop in self._slices(n_rows):
            step = self.steps + start // size
            etas = rates(step, self.steps + -(-stop // size))
            place = step, start % size, n_rows - start
            state = self.params, self._gradient, self._moments
            loss_sum = self._run(rows(start, stop), etas, self._rule, place, *state, loss_sum)
            if not np.isfinite(loss_sum):
                break
        self.steps += -(-n_rows // size)
        return loss_sum / n_rows

    def mean_loss(self, params: Array, rows: Array) -> float:
        """Return the mean loss of ``rows`` at ``params``, without moving."""
        state = np.array(params, np.float64), np.zeros(len(params)), self._moments
        rule, place, loss_sum = (_NEVER, SGD, 0.0), (0, 0, _NEVER), 0.0
        for start, stop in self._slices(len(rows)):
            loss_sum = self._run(rows[start:stop], np.zeros(1), rule, place, *state, loss_sum)
        return loss_sum / len(rows)

    def _slices(self, n_rows: int) -> Iterator[tuple[int, int]]:
        """Cut rows into calls brief enough for Ctrl-C. Only the clock knows what a row costs."""
        start = 0
        while start < n_rows:
            stop, began = min(start + self._slice, n_rows), time.perf_counter()
            yield start, stop
            if stop - start == self._slice and time.perf_counter() - began < _BRIEF_SECONDS:
                self._slice = min(4 * self._slice, _LONGEST_SLICE)
            start = stop

    def _run(self, order: Array, rates: Array, *arguments: Any) -> float:
        rates = np.require(rates, requirements=["C", "W"])  # Else it would compile once more.
        return self._explained(self._loop, self._X, self._y, order, rates, *arguments)

    def _check_function(self) -> None:
        gradient = np.full(len(self.params), np.nan)  # Adding leaves NaN; assigning does not.
        row = self._X[0], self._y[0]
        try:
            loss = self._explained(self._example_loss, self.params.copy(), *row, gradient)
        except (NumbaError, UnsupportedBytecodeError, TypeError) as error:
            x, y = ("a number" if part.ndim == 0 else "a read-only 1-D array" for part in row)
            raise ValueError(
                f"Numba could not compile example_loss (its report is above). {_CONTRACT}, using "
                f"only arithmetic, math, NumPy and @njit functions. Here x is {x} and y is {y}."
            ) from error
        if not isinstance(loss, float | int):
            raise ValueError(f"{_CONTRACT}; it returned {loss!r}.")
        if self.batch_size > 1 and not np.isnan(gradient).all():
            raise ValueError(
                "example_loss overwrites gradient, which holds the sum over a batch. "
                "Write gradient[j] += ..., not gradient[j] = ..."
            )

    def _explained(self, function: Callable[..., float], *arguments: Any) -> float:
        try:
            return function(*arguments)
        except IndexError as error:
            raise IndexError(
                f"example_loss used an index out of range. params and gradient have length "
                f"{len(self.params)}, X has shape {self._X.shape} and y has shape {self._y.shape}."
            ) from error
