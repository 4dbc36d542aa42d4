"""Input of a row or a few that is plainly fine, where Python costs more than the arithmetic.

Anything else, faulty or just unusual, is left to the general path and its error messages.
"""

import math
from operator import lt
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastsgd._input.encoding import Encoding

_FEW_ENTRIES = 1 << 12  # With more, the general path's checks are a small part of the time.


def is_few_clean_rows(X: Any, encoding: Encoding) -> bool:
    """Whether X is a small finite float64 array with the right columns."""
    return (
        type(X) is np.ndarray
        and X.shape[1:] == (encoding.n_columns,)
        and 0 < X.size <= _FEW_ENTRIES
        and X.dtype == np.float64
        and encoding.takes_arrays
        and math.isfinite(np.vdot(X, X))
    )


def is_clean_sparse_row(X: Any, encoding: Encoding) -> bool:
    """Whether X is one finite float row of canonical CSR with the right columns."""
    if type(X) not in (sp.csr_matrix, sp.csr_array) or not encoding.takes_arrays:
        return False
    data, indices = X.data, X.indices
    if X.shape != (1, encoding.n_columns) or not 0 < len(data) <= _FEW_ENTRIES:
        return False
    bounds = [-1, *indices.tolist(), X.shape[1]]
    return (
        X.indptr.tolist() == [0, len(data)]
        and data.shape == indices.shape
        and indices.dtype.kind == "i"
        and all(map(lt, bounds, bounds[1:]))
        and data.dtype in (np.float64, np.float32)
        and data.flags.carray
        and math.isfinite(np.vdot(data, data))
    )
