"""One pass over the rows by each kernel, ready to be timed by asv or pytest-benchmark."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.support.fitting import stable_rate
from benchmarks.support.objective import Array, Problem
from fastsgd import kernels

PASSES = "sample", "minibatch", "parallel", "full batch", "numpy"


def one_pass(kernel: str, X: Any, y: Array, threads: int = 1) -> Callable[[], Any]:
    """Return a call that reads each row once. "parallel" updates per sample, as "sample" does."""
    eta = stable_rate(Problem(X, y))
    if kernel == "numpy":  # In the dtype of X, or NumPy would convert all of X at each step.
        return partial(_numpy_step, X, y, np.zeros(X.shape[1], X.dtype), np.zeros(1, X.dtype), eta)
    arrays = X, y.astype(np.float64), np.zeros(X.shape[1]), np.zeros(1)
    order = np.random.default_rng(0).permutation(len(y))
    return {
        "sample": partial(kernels.sgd_epoch, *arrays, order, eta),
        "minibatch": partial(kernels.minibatch_epoch, *arrays, order, eta, 64),
        "parallel": partial(kernels.parallel_epoch, *arrays, order, eta, 1, threads),
        "full batch": partial(kernels.full_batch_step, *arrays, eta),
    }[kernel]


def _numpy_step(X: Any, y: Array, coef: Array, intercept: Array, eta: float) -> None:
    residuals = X @ coef + intercept - y
    coef -= eta / len(y) * (residuals @ X)
    intercept -= eta * residuals.mean()
