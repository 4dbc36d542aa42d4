"""Holding BLAS to one thread during a fit, so that ``n_jobs`` alone decides what runs.

A solver makes many brief BLAS calls. After each, idle BLAS threads spin on the
cores that the kernels need, which can double the time of a fit.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Lock

from threadpoolctl import ThreadpoolController

_controller = cache(ThreadpoolController)  # Finding the libraries takes milliseconds.


class _SharedLimit:
    """The limit is global, so the first fit sets it and the last one lifts it."""

    def __init__(self) -> None:
        self._lock, self._limit = Lock(), ExitStack()
        self._holders: set[object] = set()

    def renew_after_fork(self) -> None:
        self._lock, self._holders = Lock(), set()
        self._limit.close()

    @contextmanager
    def held(self) -> Iterator[None]:
        holder = object()
        try:
            with self._lock:
                if not self._holders:
                    self._limit.enter_context(_controller().limit(limits=1, user_api="blas"))
                self._holders.add(holder)
            yield
        finally:
            with self._lock:
                self._holders.discard(holder)
                if not self._holders:
                    self._limit.close()


_shared = _SharedLimit()
one_blas_thread = _shared.held
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.renew_after_fork)
