"""Memory beyond X, and the resident memory of a process that trains on a stream."""

import re
import tracemalloc
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.support import generated
from benchmarks.support.clock import run_python, timed
from benchmarks.support.figures import Figure, Target, duration, skipped, tracker
from benchmarks.support.objective import Array
from benchmarks.support.sizes import label, rows
from fastsgd import SGDRegressor

_MB = 10**6
_N_ROWS, _N_COLUMNS = rows(10**6), 100
_ALLOWANCE = 32 * _N_ROWS / _MB + 32
_LAYOUTS = {
    f"{label(_N_ROWS, _N_COLUMNS)} {layout}": Target(at_most=_ALLOWANCE)
    for layout in ("float64", "float32", "Fortran", "frame")
}

_STREAM_MB, _CHUNK_MB, _CHUNK_COLUMNS = rows(10_000), 10, 50
_METHODS = "fit_stream", "partial_fit"
_STATUS = Path("/proc/self/status")


@tracker("MB", _LAYOUTS, needs=("pandas",))
def track_memory_beyond_x(case: str) -> Figure:
    """Peak memory that a default `fit` allocates

    tracemalloc sees every array, because compiled kernels allocate nothing.
    """
    import pandas as pd

    problem = generated.correlated(_N_ROWS, _N_COLUMNS)
    layouts = {"float64": np.asarray, "float32": np.float32, "Fortran": np.asfortranarray}
    X = {**layouts, "frame": pd.DataFrame}[case.split()[-1]](problem.X)
    SGDRegressor(random_state=0).fit(X, problem.y)  # The compiler's memory is not the fit's.
    tracemalloc.start()
    try:
        SGDRegressor(random_state=0).fit(X, problem.y)
        return Figure(tracemalloc.get_traced_memory()[1] / _MB)
    finally:
        tracemalloc.stop()


def train_on_stream(method: str, megabytes: int) -> float:
    """Train, and return the peak resident megabytes of this whole process."""
    chunk_rows = _CHUNK_MB * _MB // (8 * _CHUNK_COLUMNS)
    pool = generated.correlated(2 * chunk_rows, _CHUNK_COLUMNS)

    def chunks() -> Iterator[tuple[Array, Array]]:
        # Copies of windows on a pool are cheap to make, yet new memory, so keeping any would show.
        for first in np.random.default_rng(0).integers(chunk_rows, size=megabytes // _CHUNK_MB):
            window = slice(first, first + chunk_rows)
            yield pool.X[window].copy(), pool.y[window].copy()

    estimator = SGDRegressor(random_state=0)
    if method == "fit_stream":
        estimator.fit_stream(chunks)
    else:
        for X, y in chunks():
            estimator.partial_fit(X, y)
    # getrusage would report the parent's peak, which a new process inherits.
    return int(re.findall(r"VmHWM:\s*(\d+)", _STATUS.read_text())[0]) * 1024 / _MB


@cache
def _resident(method: str, megabytes: int) -> Figure:
    if not _STATUS.exists():
        return skipped("needs Linux")
    code = "from benchmarks.memory import train_on_stream; print(train_on_stream({!r}, {}))"
    train_on_stream(method, 3 * _CHUNK_MB)  # Fills the cache of compiled code.
    seconds, output = timed(run_python, code.format(method, megabytes))
    return Figure(float(output), f"{megabytes / 1000:g} GB in {duration(seconds)}")


@tracker("MB", dict.fromkeys(_METHODS, Target(at_most=600)))
def track_stream_memory(case: str) -> Figure:
    """Peak resident memory on a generated stream, in 10 MB chunks of 50 columns"""
    return _resident(case, _STREAM_MB)


@tracker("ratio", dict.fromkeys(_METHODS, Target(at_most=1.05)))
def track_stream_growth(case: str) -> Figure:
    """Peak resident memory on that stream / on a tenth of it

    The target leaves 5%, about one chunk, for the timing of the reader and the allocator.
    """
    long, short = _resident(case, _STREAM_MB), _resident(case, _STREAM_MB // 10)
    return Figure(long / short, f"{long:.0f} MB / {short:.0f} MB")
