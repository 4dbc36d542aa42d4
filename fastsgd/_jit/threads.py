"""Threads for kernels that release the GIL.

Numba's own ``parallel=True`` is no option for a library: on OpenMP a forked
child dies, and on its work queue two Python threads abort the process.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 256
# Matrix entries for one kernel call: a few milliseconds, so that Ctrl-C is seen soon.
_CALL_ENTRIES = 1 << 23
_MAX_CALL_ROWS = 1 << 17
# Waking a thread costs as much as reading about this many entries.
_THREAD_ENTRIES = 1 << 19


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="fastsgd")  # Starts them on demand.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Run ``function`` on all items at once, one thread each, and return the results in order."""
    others = [_pool().submit(function, item) for item in items[1:]]
    return [function(items[0]), *(other.result() for other in others)]


def useful_threads(n_entries: float, n_threads: int) -> int:
    """Return how many of ``n_threads`` pay off on this many matrix entries."""
    return max(1, min(n_threads, int(n_entries) // _THREAD_ENTRIES))


def rows_per_call(n_features: int, row_entries: float) -> int:
    """Return a share of rows that is brief, yet outweighs the O(d) cost of a call."""
    row_entries = max(row_entries, 1.0)
    brief = min(_CALL_ENTRIES / row_entries, _MAX_CALL_ROWS)
    return int(max(brief, 4 * n_features / row_entries, 1))


def waves(count: int, share: int, n_threads: int) -> Iterator[list[tuple[int, int]]]:
    """Cut ``range(count)`` into even spans of at most ``share``, a span per thread at a time."""
    n_spans = min(count, -(-count // (share * n_threads)) * n_threads)
    for first in range(0, n_spans, n_threads):
        spans = range(first, min(first + n_threads, n_spans))
        yield [(k * count // n_spans, (k + 1) * count // n_spans) for k in spans]
