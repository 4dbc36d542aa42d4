"""The order in which an epoch visits the rows."""

import numpy as np

from fastsgd._jit.compilation import Array, Kernel, Output

_STRATA = 16
# Up to either size a uniform shuffle costs little more than reading in order.
_UNIFORM_ROWS = 1 << 16
_UNIFORM_ENTRIES = 1 << 22


@Kernel
def _interleave(windows: Array, rows: Output) -> None:
    for window in range(len(rows)):
        for step in range(rows.shape[1]):
            for stratum in range(_STRATA):
                rows[window, step, stratum] = windows[window, stratum] + step


class Shuffle:
    """A random order of all rows, produced piece by piece.

    A small table gets a uniform permutation. In a large one, reading single
    rows at random is three times slower than reading in order. So it is cut
    into short runs, and each window interleaves one random run from every
    sixteenth of the table (compare CorgiPile, arXiv 2206.05830). On sorted rows
    any 16 steps then span the whole range. The few rows that fill no window are
    picked at random, which moves the cuts between runs, and come last.
    """

    def __init__(self, n_rows: int, n_features: int, generator: np.random.Generator) -> None:
        self._run = 64 if n_features < 32 else 32
        if n_rows <= _UNIFORM_ROWS or n_rows * max(n_features, 16) <= _UNIFORM_ENTRIES:
            self._windows = np.empty((0, _STRATA), np.int64)
            self._singles = generator.permutation(n_rows)
            return
        n_windows, n_singles = divmod(n_rows, _STRATA * self._run)
        runs = np.arange(n_windows * _STRATA)
        cuts = np.sort(generator.integers(len(runs) + 1, size=n_singles))
        shifts = np.repeat(np.arange(n_singles + 1), np.diff(cuts, prepend=0, append=len(runs)))
        strata = generator.permuted((runs * self._run + shifts).reshape(_STRATA, -1), axis=1)
        self._windows = np.ascontiguousarray(generator.permuted(strata.T, axis=1))
        self._singles = generator.permutation(cuts * self._run + np.arange(n_singles))

    def rows(self, start: int, stop: int) -> Array:
        """Return the rows at positions ``start`` to ``stop`` of the order."""
        size = _STRATA * self._run
        end = len(self._windows) * size
        if start >= end:
            return self._singles[start - end : stop - end]
        windows = self._windows[start // size : -(-stop // size)]
        rows = np.empty((len(windows), self._run, _STRATA), np.int64)
        _interleave(windows, rows)
        rows = rows.ravel()[start % size :][: stop - start]
        return rows if stop <= end else np.concatenate([rows, self._singles[: stop - end]])


def shuffled_order(
    n_rows: int, n_features: int = 1, random_state: int | np.random.Generator | None = None
) -> Array:
    """Return a random order of the rows that the kernels can read quickly.

    It is a uniform permutation for small tables. For large ones it interleaves
    short runs of rows, drawn from all parts of the table.

    Parameters
    ----------
    n_rows, n_features : int
        The shape of X.
    random_state : int, Generator or None, default=None
        Pass one generator to every call to get a new order for each epoch.

    Returns
    -------
    ndarray of shape (n_rows,)
        Each row number once.
    """
    return Shuffle(n_rows, n_features, np.random.default_rng(random_state)).rows(0, n_rows)
