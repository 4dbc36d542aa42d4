"""Cutting work into slices, and running them on threads.

Numba's own ``parallel=True`` is no option for a library: on OpenMP a forked
child dies, and on its work queue two Python threads abort the process.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 256
# The float64 values that a slice may hold and stay in a core's L2 cache: half a megabyte.
CACHED_VALUES = 1 << 16
# Matrix entries for one kernel call: a few milliseconds, so that Ctrl-C is seen soon.
_CALL_ENTRIES = 1 << 23
_MAX_CALL_ROWS = 1 << 17
# Waking a thread costs as much as reading about this many entries.
_THREAD_ENTRIES = 1 << 19


class Worker:
    """A thread that runs calls in turn. ThreadPoolExecutor takes none once the main thread ends."""

    def __init__(self, name: str = "fastsgd") -> None:
        self._calls: SimpleQueue[Any] = SimpleQueue()
        Thread(target=self._serve, name=name, daemon=True).start()

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        future: Future[Result] = Future()
        self._calls.put((future, function, arguments))
        return future

    def close(self) -> None:
        """Let the thread end after the calls that it has."""
        self._calls.put(None)

    def _serve(self) -> None:
        for future, function, arguments in iter(self._calls.get, None):
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)
            del future, function, arguments  # An idle thread must keep no data alive.


_idle: list[Worker] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def _take_worker() -> Worker:
    try:
        return _idle.pop()
    except IndexError:
        return Worker()


def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Run ``function`` on all items at once, one thread each, and return the results in order."""
    workers = [_take_worker() for _ in items[1:]]
    others = [worker.submit(function, items[k]) for k, worker in enumerate(workers, 1)]
    try:
        return [function(items[0]), *(other.result() for other in others)]
    finally:
        for other in others:
            other.exception()  # Even after an error, no thread may go on writing.
        _idle.extend(workers)


def rows_in_cache(row_values: float, least: int = 1) -> int:
    """Return how many rows of this many values fit in `CACHED_VALUES`, or ``least`` if more."""
    return max(int(CACHED_VALUES / max(row_values, 1)), least)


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
