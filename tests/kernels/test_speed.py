"""Timings of the kernels. They are skipped unless pytest is given --benchmark-only."""

from functools import partial

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from benchmarks.support import generated
from benchmarks.support.passes import PASSES, one_pass
from fastsgd.kernels import shuffled_order

pytestmark = pytest.mark.benchmark(max_time=0.2)

LAYOUTS = {
    "200kx10": partial(generated.well_conditioned, 200_000, 10),
    "5kx1000": partial(generated.well_conditioned, 5000, 1000),
    "CSR 50kx100k": partial(generated.one_hot, 50_000, 100_000),
}


@pytest.mark.parametrize("kernel", PASSES)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_epoch(benchmark, layout, dtype, kernel):
    problem = LAYOUTS[layout](dtype=dtype)
    run = one_pass(kernel, problem.X, problem.y, threads=2 if kernel == "parallel" else 1)
    benchmark.group = f"{layout} {dtype}"
    with threadpool_limits(1):
        run()  # Compiles.
        benchmark(run)


@pytest.mark.parametrize("shuffler", ["fastsgd", "numpy"])
def test_shuffle(benchmark, shuffler):
    shuffle = shuffled_order if shuffler == "fastsgd" else np.random.default_rng(0).permutation
    benchmark.group = "shuffle 1M"
    shuffle(10**6)
    benchmark(shuffle, 10**6)
