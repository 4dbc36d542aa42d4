"""The margins of fitted models."""

import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastsgd._compilation import Array
from fastsgd.kernels._matrices import Matrix, as_matrix, refuse_non_finite

_CONVERTED_ENTRIES = 1 << 18


@np.errstate(all="ignore")
def margins(X: Matrix, coef: Any, intercept: Array, names: Any = None) -> Array:
    """Return X @ coef.T + intercept in float64, with a column for each output."""
    if not isinstance(coef, np.ndarray) and sp.issparse(coef):
        refuse_non_finite(as_matrix(X), names)  # The product would hide a NaN under a zero.
        result = X @ coef.T
        return (result.toarray() if sp.issparse(result) else result) + intercept
    coef = np.array(coef, copy=None, ndmin=2).T
    if X.dtype.char == "d" or sp.issparse(X):
        result = X @ coef
    else:
        step = max(1, _CONVERTED_ENTRIES // X.shape[1])
        result = np.concatenate([X[k : k + step] @ coef for k in range(0, len(X), step)])
    if not math.isfinite(np.vdot(result, result)):
        refuse_non_finite(as_matrix(X), names)
    return result + intercept
