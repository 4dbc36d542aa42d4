"""Holding BLAS to one thread during a fit, so that ``n_jobs`` alone decides what runs.

A solver makes many brief BLAS calls. After each, idle BLAS threads spin on the
cores that the kernels need, which can double the time of a fit.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import Any

from threadpoolctl import ThreadpoolController


@cache  # Finding the libraries takes milliseconds.
def _controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _set_threads(counts: dict[Any, int]) -> None:
    if not counts:
        return
    for library, count in counts.items():
        library.set_num_threads(count)
    # threadpoolctl ignores all other threads until the one that set a count leaves such a block.
    with _controller().limit(limits=None):
        pass


class _SharedLimit:
    """The last fit to end restores a count of the process, and each fit one of its own thread.

    Which kind a library keeps depends on its build. It shows when fits overlap: the
    later fit finds a count of the process at one already, but not that of its thread.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._holders: set[object] = set()
        self._process_counts: dict[Any, int] = {}

    def renew_after_fork(self) -> None:
        self._lock = Lock()
        if self._holders:
            self._holders = set()
            _set_threads(self._process_counts)

    @contextmanager
    def held(self) -> Iterator[None]:
        holder = object()
        lowered: dict[Any, int] = {}
        try:
            with self._lock:
                found = {blas: blas.get_num_threads() for blas in _controller().lib_controllers}
                lowered = {blas: count for blas, count in found.items() if count not in (1, None)}
                if self._holders:
                    self._process_counts = _without(self._process_counts, lowered)
                else:
                    self._process_counts = lowered
                self._holders.add(holder)
                _set_threads(dict.fromkeys(lowered, 1))
            yield
        finally:
            with self._lock:
                self._holders.discard(holder)
                restored = _without(lowered, self._process_counts)
                if not self._holders:
                    restored, self._process_counts = restored | self._process_counts, {}
                _set_threads(restored)


def _without(counts: dict[Any, int], libraries: dict[Any, int]) -> dict[Any, int]:
    return {library: count for library, count in counts.items() if library not in libraries}


_shared = _SharedLimit()
one_blas_thread = _shared.held
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.renew_after_fork)
