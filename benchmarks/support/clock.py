"""Timing, in this process and in a new one."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# Last on the path, so that the fastsgd which asv installed wins over the checkout's.
_FIND_BENCHMARKS = f"import sys; sys.path.append({str(Path(__file__).parents[2])!r})\n"


def timed(function: Callable[..., T], *arguments: Any) -> tuple[float, T]:
    started = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - started, result


def best_seconds(*functions: Callable[[], Any], repeats: int = 3) -> list[float]:
    """Return the best time of each. They take turns, so that a busy spell hits them all.

    Only the first turn can include compilation, and the best of several leaves it out.
    """
    turns = [[timed(function)[0] for function in functions] for _ in range(repeats)]
    return [min(times) for times in zip(*turns, strict=True)]


def run_python(code: str, **environment: str) -> str:
    """Run code in a new interpreter with one BLAS thread, and return what it printed."""
    return subprocess.run(
        [sys.executable, "-P", "-c", _FIND_BENCHMARKS + code],
        env={**os.environ, **_ONE_THREAD, **environment},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
