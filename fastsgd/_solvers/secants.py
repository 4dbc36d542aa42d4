"""Correcting an approximate inverse Hessian with what earlier rounds measured exactly."""

from collections import deque
from collections.abc import Callable

from fastsgd._compilation import Array

_MOST_PAIRS = 20
_MEMORY_VALUES = 1 << 24


class Secants:
    """The two-loop recursion of L-BFGS (Nocedal, 1980), around a stochastic solve."""

    def __init__(self, length: int) -> None:
        n_pairs = max(3, min(_MOST_PAIRS, _MEMORY_VALUES // length))
        self._pairs: deque[tuple[Array, Array, float]] = deque(maxlen=n_pairs)

    def forget(self) -> None:
        self._pairs.clear()

    def add(self, move: Array, gradient_change: Array) -> None:
        bend = float(move @ gradient_change)
        if bend > 0:
            self._pairs.append((move, gradient_change, bend))

    def move(self, gradient: Array, approximate_move: Callable[[Array], Array]) -> Array:
        """Return about -H^-1 gradient, given a function that does so more roughly."""
        shares = []
        for earlier, change, bend in reversed(self._pairs):
            shares.append(earlier @ gradient / bend)
            gradient = gradient - shares[-1] * change
        move = approximate_move(gradient)
        for earlier, change, bend in self._pairs:
            move = move - (shares.pop() + change @ move / bend) * earlier
        return move
