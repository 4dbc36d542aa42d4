"""The margins of fitted models."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from fastsgd.compilation import Array
from fastsgd.kernels.matrices import Matrix, as_matrix, refuse_non_finite

_CONVERTED_ENTRIES = 1 << 18


def margins(X: Matrix, coef: Any, intercept: Array, names: Any = None) -> Array:
    """Return X @ coef.T + intercept in float64, with a column for each output."""
    with np.errstate(all="ignore"):
        if sp.issparse(coef):  # It would hide a NaN under one of its zeros.
            refuse_non_finite(as_matrix(X), names)
            result = X @ coef.T
            return (result.toarray() if sp.issparse(result) else result) + intercept
        coef = np.atleast_2d(coef).T
        if sp.issparse(X) or X.dtype == np.float64:
            result = X @ coef
        else:
            step = max(1, _CONVERTED_ENTRIES // X.shape[1])
            result = np.concatenate([X[k : k + step] @ coef for k in range(0, len(X), step)])
        if not np.isfinite(result.sum()):
            refuse_non_finite(as_matrix(X), names)
        result += intercept
        return result
