"""Local SGD: threads descend on copies of the model, which are merged now and then.

The mean of k moves goes 1/k as far as one thread would, and their sum overshoots where the
loss is steep. Nesterov's momentum on the mean (block momentum; Chen and Huo, 2016) pays out
the sum over several merges, during which the threads can take back what was too much. Here
the momentum is such that all is paid when the epoch ends, and k is counted for each weight,
as the threads that moved it: a rare column of sparse data gets its whole move at once.
"""

import math
from functools import lru_cache

import numpy as np

from fastsgd._jit.compilation import Array, Kernel, Output
from fastsgd._jit.lanes import padded_zeros
from fastsgd._jit.threads import map_in_threads, useful_threads
from fastsgd._sgd.optimizers import ADAGRAD, SGD
from fastsgd._sgd.state import State

MERGES = "momentum", "average"
# Handing out a slice and merging it cost about as much as reading this many entries,
# and this many more for each weight.
_SLICE_ENTRIES, _ENTRIES_PER_WEIGHT = 150_000, 1
_BLOCK = 512  # weights whose sums stay in the first cache


def fewest_merges(n_threads: int) -> int:
    """With these, an epoch ends at most about half way beyond the optimum, in any direction."""
    return 3 * n_threads - 4


def _n_merge_costs(n_entries: float, n_weights: int) -> float:
    return n_entries / (_SLICE_ENTRIES + _ENTRIES_PER_WEIGHT * n_weights)


def threads_that_pay(n_entries: float, n_weights: int, n_threads: int) -> int:
    """Return the most threads, up to ``n_threads``, whose slices cost twice their merges."""
    n_slices = _n_merge_costs(n_entries, n_weights) / 2
    while n_threads > 1 and n_threads * fewest_merges(n_threads) > n_slices:
        n_threads -= 1
    return n_threads


def merges_that_pay(n_entries: float, n_weights: int, n_threads: int) -> int:
    """Return how many cost a tenth of the time. Beyond six a thread, overshoot is slight anyway."""
    cheap = int(_n_merge_costs(n_entries, n_weights) / (10 * n_threads))
    return max(fewest_merges(n_threads), min(cheap, 6 * (n_threads - 1)))


def shortest_slice(state: State) -> int:
    """Return the number of updates that slices must be a multiple of.

    Nesterov's step is stable unless a slice ends beyond the optimum. Pairs of updates
    never do, and a velocity has to decay to 1/9 before it no longer can by much.
    """
    has_velocity = state.optimizer_number not in (SGD, ADAGRAD)
    return 2 * math.ceil(1.1 / (1 - state.momentum)) if has_velocity else 2


@lru_cache
@np.errstate(over="ignore")
def momentum_for(n_threads: int, n_merges: int) -> float:
    """Return the m at which equal moves add up to those of all threads, by bisection.

    The move of merge t has grown by 1 + m + ... + m^(n_merges - t) when the epoch ends.
    """
    low, high, powers = 0.0, float(n_threads), np.arange(n_merges)
    while low < (middle := (low + high) / 2) < high:
        is_short = (n_merges - powers) @ middle**powers < n_threads * n_merges
        low, high = (middle, high) if is_short else (low, middle)
    return high


@Kernel
def _merge(
    shared: Output,
    copies: Output,
    span: tuple[int, int],
    factors: Array,
    momentum: float,
    is_first: bool,
    is_last: bool,
    scratch: Output,
) -> None:
    """velocity' = m * velocity + move * (movers - 1) / (k - 1), and w += move + m * velocity'.

    ``shared`` holds w and its velocity. ``factors`` holds the scale of each of the k copies,
    and its share. The move is the weighted sum of theirs; with momentum, over the number of
    movers. The last merge leaves w + move in the first copy, and writes nothing else.
    """
    moves, movers, sizes = scratch[0], scratch[1], scratch[2]
    spread = 1 / (len(copies) - 1)
    for first in range(span[0], span[1], len(moves)):
        end = min(first + len(moves), span[1])
        merged, velocity = shared[0, first:end], shared[1, first:end]
        for j in range(len(merged)):
            moves[j] = movers[j] = sizes[j] = 0.0
        for thread in range(len(copies)):
            copy, scale, share = copies[thread, first:end], factors[0, thread], factors[1, thread]
            for j in range(len(merged)):
                moves[j] += share * (scale * copy[j] - merged[j])
                movers[j] += 1.0 if copy[j] != merged[j] else 0.0
                sizes[j] += abs(copy[j])
        for j in range(len(merged)):
            movers[j] = movers[j] if momentum > 0 and movers[j] > 1 else 1.0
            # A weight that the L1 penalty has ended in every thread stays at zero.
            moves[j], sizes[j] = moves[j] / movers[j], 1.0 if sizes[j] != 0 else 0.0
        if is_last:
            copy = copies[0, first:end]
            for j in range(len(merged)):
                copy[j] = sizes[j] * (merged[j] + moves[j])
            continue
        for j in range(len(merged)):
            kept = 0.0 if is_first else momentum * velocity[j]
            velocity[j] = sizes[j] * (kept + moves[j] * (movers[j] - 1) * spread)
            merged[j] = sizes[j] * (merged[j] + moves[j] + momentum * velocity[j])
        for thread in range(len(copies)):
            copy = copies[thread, first:end]
            for j in range(len(merged)):
                copy[j] = merged[j]


class Copies:
    """A packed model for each thread, and what their merges keep."""

    def __init__(self, n_threads: int, length: int, momentum: float, sparse: bool) -> None:
        self.values = np.empty((n_threads, length)) if sparse else padded_zeros(n_threads, length)
        self._shared, self._momentum = np.empty((2, length)), momentum
        self._cuts = [part * length // n_threads for part in range(n_threads + 1)]
        self._is_first = True

    def note_start(self, thread: int) -> None:
        """Keep this thread's part of the model that all start from."""
        part = slice(*self._cuts[thread : thread + 2])
        self._shared[0, part] = self.values[thread, part]

    def merge(
        self, size: int, n_outputs: int, scales: Array, lengths: Array, is_last: bool
    ) -> None:
        """Join the copies, which have made ``lengths`` updates and shrunk by ``scales``."""
        ones = np.ones(len(scales))
        if self._momentum:  # As in one thread, the penalty of later slices shrinks each move.
            shares = scales[::-1].cumprod()[::-1] / scales, ones
        else:
            shares = (lengths / lengths.sum(),) * 2
        n_parts = useful_threads(size * _ENTRIES_PER_WEIGHT * len(scales), len(scales))

        def merge_span(start: int, stop: int, *factors: Array) -> None:
            options = np.array(factors), self._momentum, self._is_first, is_last
            _merge(self._shared, self.values, (start, stop), *options, np.empty((3, _BLOCK)))

        def merge_part(part: int) -> None:
            merge_span(part * size // n_parts, (part + 1) * size // n_parts, scales, shares[0])

        map_in_threads(merge_part, range(n_parts))
        merge_span(size, size + n_outputs, ones, shares[1])
        self._is_first = False
