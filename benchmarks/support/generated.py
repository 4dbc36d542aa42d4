"""Generated problems. Each is a pure function of its arguments."""

import numpy as np
import scipy.sparse as sp
from scipy.special import expit

from benchmarks.support.objective import Array, Problem

_N_FACTORS = 5
_BLOCK_ROWS = 4096
_N_FIELDS = 40


def well_conditioned(n_rows: int, n_columns: int, dtype: str = "float64") -> Problem:
    """Independent standard normal columns: the best case of gradient descent."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, n_columns), dtype=dtype)
    coef = rng.standard_normal(n_columns, dtype=dtype) / n_columns**0.5
    return Problem(X, _targets("squared_error", X @ coef, rng).astype(dtype))


def correlated(n_rows: int, n_columns: int, loss: str = "squared_error") -> Problem:
    """Raw columns: unit noise plus five shared factors, scales from 0.1 to 1,000, and offsets."""
    rng = np.random.default_rng(0)
    loadings = rng.standard_normal((_N_FACTORS, n_columns))
    scales = rng.permutation(np.geomspace(0.1, 1000, n_columns))
    offsets = rng.uniform(-10, 10, n_columns)
    coef = rng.standard_normal(n_columns) / n_columns**0.5
    X, signal = np.empty((n_rows, n_columns)), np.empty(n_rows)
    for first in range(0, n_rows, _BLOCK_ROWS):
        block = rng.standard_normal(out=X[first : first + _BLOCK_ROWS])
        block += rng.standard_normal((len(block), _N_FACTORS)) @ loadings
        signal[first : first + _BLOCK_ROWS] = block @ coef
        block += offsets
        block *= scales
    return Problem(X, _targets(loss, signal, rng), loss, n_raw_columns=n_columns)


def one_hot(
    n_rows: int,
    n_columns: int,
    loss: str = "squared_error",
    skew: float = 1.0,
    dtype: str = "float64",
) -> Problem:
    """CSR rows of 40 categorical fields. A skew above one makes a few levels common, most rare."""
    rng = np.random.default_rng(0)
    n_levels = n_columns // _N_FIELDS
    columns = (n_levels * rng.random((n_rows, _N_FIELDS)) ** skew).astype(np.int32)
    columns += n_levels * np.arange(_N_FIELDS, dtype=np.int32)
    starts = np.arange(0, columns.size + 1, _N_FIELDS, dtype=np.int32)
    X = sp.csr_matrix((np.ones(columns.size, dtype), columns.ravel(), starts), (n_rows, n_columns))
    signal = X @ rng.standard_normal(n_columns) / _N_FIELDS**0.5
    return Problem(X, _targets(loss, signal, rng).astype(dtype), loss)


def _targets(loss: str, signal: Array, rng: np.random.Generator) -> Array:
    if loss == "poisson":
        return rng.poisson(np.exp(0.5 + 0.5 * signal / signal.std())).astype(np.float64)
    if loss == "log_loss":
        return np.where(rng.random(len(signal)) < expit(2 * signal), 1.0, -1.0)
    return signal + rng.standard_normal(len(signal))
