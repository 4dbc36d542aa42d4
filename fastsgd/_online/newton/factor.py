"""The state of one output under `online_newton`, as NumPy reads and writes it."""

import numpy as np

from fastsgd._jit.compilation import Array
from fastsgd._jit.lanes import WIDTH
from fastsgd._online.newton.kernel import FACTOR, NEXT_CHOICE, PIVOTS


def empty_states(n_outputs: int, d: int) -> Array:
    return np.zeros((n_outputs, FACTOR + d, (max(d, NEXT_CHOICE + 1) + WIDTH - 1) & -WIDTH))


def root_of(state: Array) -> Array:
    """Return the upper triangle R for which R' R is the curvature matrix."""
    d = len(state) - FACTOR
    return (state[FACTOR:, :d] + np.eye(d)) * np.sqrt(state[PIVOTS, :d, None])


def set_root(state: Array, columns: Array, root: Array) -> None:
    """Take an upper triangle as the root for some columns. The others then stand apart."""
    state[FACTOR:] = 0.0
    state[np.ix_(FACTOR + columns, columns)] = np.triu(root / np.diag(root)[:, None], 1)
    state[PIVOTS, columns] = np.diag(root) ** 2
