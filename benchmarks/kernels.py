"""One epoch of each public kernel, beside one step of full-batch gradient descent in NumPy.

Each reads every row once. The order is shuffled beforehand; `epochs` counts the shuffle.
"""

from collections.abc import Callable
from typing import Any, ClassVar

from joblib import cpu_count
from threadpoolctl import threadpool_limits

from benchmarks.support import generated
from benchmarks.support.figures import named
from benchmarks.support.passes import PASSES, one_pass
from benchmarks.support.sizes import asv_cases, label

# A quick run keeps the first of each at full size. On fewer rows it would time the call alone.
_DENSE = [(200_000, 100), (10**6, 10), (20_000, 1000)]
_SPARSE = [(200_000, 10**5), (200_000, 10**3)]
_SHAPES = {label(*shape): shape for shape in _DENSE + _SPARSE}
_DTYPES = asv_cases(["float64", "float32"])


class _OnePass:
    run: Callable[[], Any]

    def _prepare(self, kernel: str, problem: Any, threads: int = 1) -> None:
        threadpool_limits(threads)  # Never restored: asv gives each case its own process.
        self.run = one_pass(kernel, problem.X, problem.y, threads)
        self.run()  # Compiles.


class Dense(_OnePass):
    param_names = "kernel", "shape", "dtype"
    params: ClassVar = [list(PASSES), asv_cases(label(*shape) for shape in _DENSE), _DTYPES]

    def setup(self, kernel: str, shape: str, dtype: str) -> None:
        self._prepare(kernel, generated.well_conditioned(*_SHAPES[shape], dtype))

    @named("An epoch of each kernel on dense rows")
    def time_epoch(self, *parameters: Any) -> None:
        self.run()


class Csr(_OnePass):
    """40 non-zeros a row."""

    param_names = "kernel", "shape", "dtype"
    params: ClassVar = [list(PASSES), asv_cases(label(*shape) for shape in _SPARSE), _DTYPES]

    def setup(self, kernel: str, shape: str, dtype: str) -> None:
        self._prepare(kernel, generated.one_hot(*_SHAPES[shape], dtype=dtype))

    @named("An epoch of each kernel on CSR")
    def time_epoch(self, *parameters: Any) -> None:
        self.run()


class Threads(_OnePass):
    param_names = "kernel", "shape", "threads"
    params: ClassVar = [
        ["parallel", "numpy"],
        asv_cases(label(*shape) for shape in _DENSE),
        [1, 2, 4],
    ]

    def setup(self, kernel: str, shape: str, threads: int) -> None:
        if threads > cpu_count():
            raise NotImplementedError  # How a benchmark asks asv to skip it.
        self._prepare(kernel, generated.well_conditioned(*_SHAPES[shape]), threads)

    @named("An epoch on threads: parallel_epoch and NumPy")
    def time_epoch(self, *parameters: Any) -> None:
        self.run()
