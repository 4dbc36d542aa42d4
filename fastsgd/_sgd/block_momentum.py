"""Local SGD with Nesterov's momentum on the merged moves (Chen and Huo, 2016).

The mean of k moves goes 1/k as far as one thread would, and their sum overshoots where the
loss is steep. With a momentum of 1 - 1/k the sum is paid out over about k merges, during
which the threads can take back what was too much. Here k is counted for each weight, as the
threads that moved it: a rare column of sparse data gets its whole move at once.
"""

import math
from collections.abc import Sequence

import numpy as np

from fastsgd._jit.compilation import Array, Kernel, Output
from fastsgd._jit.matrices import Matrix, as_rows, entries_per_row
from fastsgd._jit.rows import Rows, stored
from fastsgd._jit.threads import map_in_threads, useful_threads
from fastsgd._sgd.descent import SMALLEST_SCALE, Rule
from fastsgd._sgd.layouts import Packing
from fastsgd._sgd.optimizers import ADAGRAD, SGD
from fastsgd._sgd.progress import Progress

# A move arrives k - 1 merges late on average, and a call of a public kernel loses what is
# still due when it ends. An epoch lasts this many such delays, so that is a sixth at most.
_DELAYS_PER_EPOCH = 6
# Handing out a slice and merging it cost about half as much as reading this many entries.
_SLICE_ENTRIES = 100_000
# Reaching a listed weight costs about as much as streaming through this many.
_LISTING_COST = 8
_BLOCK = 512  # weights whose sums stay in the first cache


def merges_per_epoch(n_threads: int, carried_on: bool = False) -> int:
    """Return the fewest merges. Momentum that is carried on is only late, so half will do."""
    return _DELAYS_PER_EPOCH * (n_threads - 1) // (2 if carried_on else 1)


def threads_that_pay(n_entries: float, n_features: int, n_threads: int) -> int:
    """Return the most threads, up to ``n_threads``, whose slices outweigh their merges."""
    n_slices = n_entries / max(_SLICE_ENTRIES, n_features)
    while n_threads > 1 and n_threads * merges_per_epoch(n_threads) > n_slices:
        n_threads -= 1
    return n_threads


def shortest_slice(rule: Rule) -> int:
    """Return the number of updates that slices must be a multiple of.

    Nesterov's step is stable unless a slice ends over a third beyond the optimum. Pairs of
    updates never end beyond it, and a velocity has to decay to 1/9 before it no longer can.
    """
    return 2 if rule.optimizer in (SGD, ADAGRAD) else 2 * math.ceil(1.1 / (1 - rule.momentum))


class BlockMomentum:
    """A copy of the model for each thread. All hold it divided by ``scale``, as `descend` does."""

    def __init__(self, X: Matrix, start: Progress, rule: Rule, n_threads: int) -> None:
        self._X, self._packing = X, Packing.of(X, start.model)
        vectors = self._packing.zeros(n_threads + 2)
        self._vectors, self.copies, self._merged = vectors, vectors[2:], vectors[0]
        ahead, due = (start.model, None) if start.block_momentum is None else start.block_momentum
        self.copies[:] = self._packing.pack(ahead, self._merged)
        self._packing.pack(due, vectors[1])
        self.scale = 1.0
        self._is_lazy = self._packing.sparse and rule.optimizer == SGD
        # The columns to which something is due; None if they are not known.
        self._due = np.empty(0, np.int64) if due is None else None
        self._ones = np.ones(n_threads)
        self._is_listed = np.zeros(X.shape[1], bool)

    def result(self) -> tuple[Array, tuple[Array, Array]]:
        """Return the model after the last merge, and the `Progress.block_momentum`."""
        ahead, due, model = self._vectors[:3]
        self._vectors[0:3:2, : self._packing.size] *= self.scale
        unpack = self._packing.unpack
        return unpack(model), (unpack(ahead), unpack(due))

    def merge(
        self, orders: Sequence[Array], scales: Sequence[float], flushed: bool, last: bool
    ) -> None:
        """Join the copies after each has visited its rows, and ended at its scale."""
        size, ones = self._packing.size, self._ones
        # As in a single thread, the penalty of the later slices shrinks the move of each.
        factors = self.scale * (np.array(scales[::-1]) / self.scale).cumprod()[::-1]
        if flushed or factors[0] < SMALLEST_SCALE:
            for vector, scale in zip(
                [self._merged, *self.copies], [self.scale, *scales], strict=True
            ):
                vector[:size] *= scale
            self.scale, factors, flushed = 1.0, ones, True
        entries = sum(map(len, orders)) * entries_per_row(self._X)
        if self._is_lazy and not flushed and _LISTING_COST * entries < self._X.shape[1]:
            self._merge_touched(orders, factors, last)
        else:
            self._merge_all(factors, last)
        _merge(self._vectors, size, size + self._packing.n_outputs, ones, 1.0, last, _scratch())
        self.scale = float(factors[0])

    def _merge_all(self, factors: Array, last: bool) -> None:
        size = self._packing.size
        n_parts = useful_threads(size * len(factors), len(factors))

        def merge_part(part: int) -> None:
            start, stop = part * size // n_parts, (part + 1) * size // n_parts
            _merge(self._vectors, start, stop, factors, self.scale, last, _scratch())

        map_in_threads(merge_part, range(n_parts))
        self._due = None

    def _merge_touched(self, orders: Sequence[Array], factors: Array, last: bool) -> None:
        n_outputs = self._packing.n_outputs
        pending = self._vectors[1, : self._packing.size].reshape(-1, n_outputs)
        due = np.flatnonzero(pending.any(axis=1)) if self._due is None else self._due
        rows = np.concatenate(orders)
        room = np.empty((self._X.indptr[rows + 1] - self._X.indptr[rows]).sum(), np.int64)
        self._is_listed[due] = True
        count = _list_new_columns(as_rows(self._X), rows, self._is_listed, room)
        columns = np.concatenate([due, room[:count]])
        self._is_listed[columns] = False

        weights = (columns[:, None] * n_outputs + np.arange(n_outputs)).ravel()
        touched = self._vectors.take(weights, axis=1)
        _merge(touched, 0, len(weights), factors, self.scale, last, _scratch())
        self._vectors[:, weights] = touched
        self._due = columns[touched[1].reshape(-1, n_outputs).any(axis=1)]


def _scratch() -> Array:
    return np.empty((3, _BLOCK))


@Kernel
def _list_new_columns(X: Rows, rows: Array, is_listed: Output, columns: Output) -> int:
    count = 0
    for row in rows:
        for entry in stored(X, row):
            columns[count] = column = X[1][entry]
            count += not is_listed[column]
            is_listed[column] = True
    return count


@Kernel
def _merge(
    vectors: Output,
    start: int,
    stop: int,
    factors: Array,
    scale: float,
    last: bool,
    scratch: Output,
) -> None:
    """due' = m * (due + m * move), and w += move + due - due', where m = 1 - 1 / movers.

    ``vectors`` holds the merged model, what is due to it, and then the copies. ``move`` is the
    sum of theirs. The model is divided by ``scale`` before, and by ``factors[0]`` after.
    The last merge gives the copies w + move / movers instead, which has less noise than w.
    """
    moves, movers, sizes = scratch[0], scratch[1], scratch[2]
    for first in range(start, stop, _BLOCK):
        end = min(first + _BLOCK, stop)
        merged, due, new_scale = vectors[0, first:end], vectors[1, first:end], factors[0]
        for j in range(len(merged)):
            moves[j], movers[j], sizes[j] = (new_scale - scale) * merged[j], 0.0, 0.0
        for thread in range(len(factors)):
            copy, factor = vectors[2 + thread, first:end], factors[thread]
            for j in range(len(merged)):
                moves[j] += factor * (copy[j] - merged[j])
                movers[j] += copy[j] != merged[j]
                sizes[j] += abs(copy[j])
        for j in range(len(merged)):
            momentum = 1 - 1 / movers[j] if movers[j] > 1 else 0.0
            # A weight that the L1 penalty has ended in every thread stays at zero.
            kept, old, move = 1.0 if sizes[j] else 0.0, scale * merged[j], moves[j]
            still_due = momentum * (due[j] + momentum * move)
            merged[j] = (old + move + due[j] - still_due) * (kept / new_scale)
            moves[j] = (old + (1 - momentum) * move) * (kept / new_scale) if last else merged[j]
            due[j] = kept * still_due
        for thread in range(len(factors)):
            copy = vectors[2 + thread, first:end]
            for j in range(len(merged)):
                copy[j] = moves[j]
