"""Local SGD: threads descend on copies of the model, which are merged now and then.

The mean of k moves goes 1/k as far as one thread would, and their sum overshoots where the
loss is steep. Nesterov's momentum on the mean (block momentum; Chen and Huo, 2016) pays out
the sum over several merges, during which the threads can take back what was too much. Here
the momentum is such that all is paid when the epoch ends, and k is counted for each weight,
as the threads that moved it: a rare column of sparse data gets its whole move at once.
"""

import math
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from fastsgd._jit.compilation import Array, Kernel, Output, helper
from fastsgd._jit.threads import map_in_threads, useful_threads
from fastsgd._sgd.optimizers import ADAGRAD, SGD
from fastsgd._sgd.state import State
from fastsgd._sgd.workspace import room

Sums: TypeAlias = tuple[float, float, float]  # of a weight's moves, its movers and its sizes

MERGES = "momentum", "average"
# Handing out a slice and merging it cost about as much as reading this many entries,
# and this many more for each weight.
_SLICE_ENTRIES, _ENTRIES_PER_WEIGHT = 150_000, 2
_AMPLE_MERGES = 9  # for each further thread; with them, overshoot is a percent or two
_BLOCK = 512  # weights whose sums stay in the first cache
# The sums share one vector. With more arrays in a loop, LLVM would not vectorise it.
_MOVE, _MOVERS, _SIZE = 0, _BLOCK, 2 * _BLOCK


class Wave(NamedTuple):
    """A slice of the epoch for each thread, and the merge that follows."""

    starts: Array  # in batches
    lengths: Array
    n_earlier: Array  # the updates before each slice, in the order of time
    momentum: float
    n_before: int  # merges of the epoch
    n_after: int


def plan_waves(
    n_updates: int, unit: int, n_threads: int, n_merges: int, momentum: float, rates: Array
) -> list[Wave]:
    """Cut an epoch into slices of whole units. ``rates`` samples its rates evenly.

    Momentum amplifies any swing in how far the slices get. So those of one wave and the next
    have the same sum of rates. And each thread works through its own part of the order, since
    neighbouring slices can be much alike, which would make the curvature swing.
    """
    sums = np.append(0, np.cumsum(rates if rates.any() else rates + 1))
    shares = np.interp(np.linspace(0, sums[-1], n_merges + 1), sums, np.linspace(0, 1, len(sums)))
    parts = np.arange(n_threads + 1) * (n_updates // unit) // n_threads
    spare = np.outer(np.diff(parts) - n_merges, shares[1:-1]).round().astype(int)
    firsts = parts[:-1, None] + np.arange(n_merges) + np.pad(spare, ((0, 0), (1, 0)))
    cuts = np.append(firsts * unit, n_updates)
    starts, lengths = (part.reshape(n_threads, -1).T for part in (cuts[:-1], np.diff(cuts)))
    n_earlier = lengths.cumsum().reshape(lengths.shape) - lengths
    return [
        Wave(starts[t], lengths[t], n_earlier[t], momentum, t, n_merges - 1 - t)
        for t in range(n_merges)
    ]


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


def merges_that_pay(n_entries: float, n_weights: int, n_threads: int, must_be_exact: bool) -> int:
    """Return how many cost a tenth of the time, unless overshoot would be large or lasting."""
    cheap = int(_n_merge_costs(n_entries, n_weights) / (10 * n_threads))
    ample = _AMPLE_MERGES * (n_threads - 1)
    return ample if must_be_exact else max(fewest_merges(n_threads), min(cheap, ample))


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
    n_before: int,
    n_after: int,
    scratch: Output,
) -> None:
    """velocity' = m * velocity + move * (movers - 1) / (k - 1), and w += move + m * velocity'.

    ``shared`` holds w and its velocity. ``factors`` holds the scale of each of the k copies,
    and its share. The move is the weighted sum of theirs; with momentum, over the number of
    movers. The last merge leaves w + move in the first copy, and writes nothing else.
    """
    spread = 1 / (len(copies) - 1)
    for first in range(span[0], span[1], _BLOCK):
        end = min(first + _BLOCK, span[1])
        merged, velocity = shared[0, first:end], shared[1, first:end]
        copy, scale, share = copies[0, first:end], factors[0, 0], factors[1, 0]
        for j in range(len(merged)):
            sums = _added((0.0, 0.0, 0.0), merged[j], copy[j], scale, share)
            scratch[_MOVE + j], scratch[_MOVERS + j], scratch[_SIZE + j] = sums
        for thread in range(1, len(copies) - 1):
            copy, scale, share = copies[thread, first:end], factors[0, thread], factors[1, thread]
            for j in range(len(merged)):
                sums = _added(_sums(scratch, j), merged[j], copy[j], scale, share)
                scratch[_MOVE + j], scratch[_MOVERS + j], scratch[_SIZE + j] = sums
        copy, scale, share = copies[-1, first:end], factors[0, -1], factors[1, -1]
        for j in range(len(merged)):
            move, movers, size = _added(_sums(scratch, j), merged[j], copy[j], scale, share)
            movers = 1.0 if movers < 1 or momentum == 0 else movers
            # A weight that the L1 penalty has ended in every thread stays at zero.
            kept, move = 1.0 if size != 0 else 0.0, move / movers
            scratch[_MOVE + j], scratch[_SIZE + j] = kept * (merged[j] + move), kept
            scratch[_MOVERS + j] = kept * move * (movers - 1) * spread
        # The velocity goes through memory only if an earlier merge left it, or a later needs it.
        for j in range(len(merged) if n_before and n_after else 0):
            scratch[_MOVERS + j] += scratch[_SIZE + j] * momentum * velocity[j]
        for j in range(len(merged) if n_after > 1 else 0):
            velocity[j] = scratch[_MOVERS + j]
        for j in range(len(merged) if n_after else 0):
            merged[j] = scratch[_MOVE + j] = scratch[_MOVE + j] + momentum * scratch[_MOVERS + j]
        for thread in range(len(copies) if n_after else 1):
            copy = copies[thread, first:end]
            for j in range(len(merged)):
                copy[j] = scratch[_MOVE + j]


@helper
def _sums(scratch: Array, j: int) -> Sums:
    return scratch[_MOVE + j], scratch[_MOVERS + j], scratch[_SIZE + j]


@helper
def _added(sums: Sums, old: float, new: float, scale: float, share: float) -> Sums:
    move, movers, size = sums
    return (
        move + share * (scale * new - old),
        movers + (1.0 if new != old else 0.0),
        size + abs(new),
    )


class Copies:
    """A packed model for each thread, and what their merges keep."""

    def __init__(self, n_threads: int, length: int, sparse: bool) -> None:
        self.values = room(n_threads * length, not sparse).reshape(n_threads, -1)
        self._shared = room(2 * length, False).reshape(2, -1)
        self._cuts = [part * length // n_threads for part in range(n_threads + 1)]

    def note_start(self, thread: int) -> None:
        """Keep this thread's part of the model that all start from."""
        part = slice(*self._cuts[thread : thread + 2])
        self._shared[0, part] = self.values[thread, part]

    def merge(self, wave: Wave, size: int, n_outputs: int, scales: Array) -> None:
        """Join the copies, whose coefficients have shrunk by ``scales``."""
        ones = np.ones(len(scales))
        if wave.momentum:  # As in one thread, the penalty of later slices shrinks each move.
            shares = scales[::-1].cumprod()[::-1] / scales, ones
        else:
            shares = (wave.lengths / wave.lengths.sum(),) * 2
        n_parts = useful_threads(size * _ENTRIES_PER_WEIGHT * len(scales), len(scales))

        def merge_span(start: int, stop: int, *factors: Array) -> None:
            options = np.array(factors), wave.momentum, wave.n_before, wave.n_after
            _merge(self._shared, self.values, (start, stop), *options, np.empty(3 * _BLOCK))

        def merge_part(part: int) -> None:
            merge_span(part * size // n_parts, (part + 1) * size // n_parts, scales, shares[0])

        map_in_threads(merge_part, range(n_parts))
        merge_span(size, size + n_outputs, ones, shares[1])
