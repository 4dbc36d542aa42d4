"""Measuring memory. tracemalloc sees every array, because compiled kernels allocate nothing."""

import tracemalloc
from collections.abc import Callable
from typing import Any


def peak_megabytes(function: Callable[[], Any]) -> float:
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()
