"""The margins of fitted models. A few sparse rows cost their non-zeros, whatever the width."""

import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastsgd._design.column_matrix import ColumnMatrix, refuse_non_finite
from fastsgd._design.design import FEW_VECTORS
from fastsgd._input.frame_reader import reader_of
from fastsgd._input.inputs import read_features
from fastsgd._input.levels import Levels, SourceNames
from fastsgd._jit.compilation import Array, Kernel, Output
from fastsgd._jit.matrices import Matrix, as_contiguous
from fastsgd._jit.rows import Rows
from fastsgd._online.learner import Learner

_CONVERTED_ENTRIES = 1 << 18
_SUMMED_ROWS = 1 << 15  # Their margins stay in L2 while column after column is added.


def read_for_margins(X: Any, levels: Levels) -> tuple[Matrix, Any]:
    """Return the features and their names. BLAS reads an array in any order where it lies."""
    reader = reader_of(X)
    features = read_features(reader or X, levels, in_place=reader is not None)
    return features, reader and SourceNames(reader.names, levels)


@np.errstate(all="ignore")
def margins(X: Matrix, coef: Any, intercept: Array, names: Any = None) -> Array:
    """Return X @ coef.T + intercept in float64, with a column for each output.

    ``coef`` is an array, a sparse matrix or, for sparse X, the learner that would build it.
    """
    if isinstance(X, ColumnMatrix) and not (X.is_contiguous and _is_few(coef, X.shape[1])):
        result = np.empty((len(X), np.size(intercept)))
        for rows, tile in X.tiles():
            result[rows] = margins(tile, coef, intercept, names)
        return result
    if not (isinstance(coef, Learner) or sp.issparse(coef)):
        result = _dense_products(X, np.array(coef, copy=None, ndmin=2))
        if not math.isfinite(np.vdot(result, result)):
            refuse_non_finite(X, names)
        return result + intercept
    # These products would hide a NaN under a zero.
    refuse_non_finite(X, names)
    return (
        coef.products(X) if isinstance(coef, Learner) else _sparse_products(X, coef)
    ) + intercept


def _is_few(coef: Any, width: int) -> bool:
    """Whether these are a few dense vectors of the right length."""
    return (
        isinstance(coef, np.ndarray)
        and coef.shape[-1] == width
        and coef.size <= FEW_VECTORS * width
    )


def _dense_products(X: Matrix, coef: Array) -> Array:
    if isinstance(X, ColumnMatrix):
        centre, vectors = np.zeros(X.shape[1]), as_contiguous(coef, np.float64)
        spans = (slice(k, min(k + _SUMMED_ROWS, len(X))) for k in range(0, len(X), _SUMMED_ROWS))
        return np.concatenate([X.products(rows, centre, vectors).T for rows in spans])
    if sp.issparse(X):
        # SciPy would first copy the coefficients of several outputs into column order.
        if len(coef) > 1 and X.nnz < X.shape[1] == coef.shape[1]:
            return _entry_products(X, coef.T[X.indices])
        return X @ coef.T
    if X.dtype.char == "d":
        return X @ coef.T
    step = max(1, _CONVERTED_ENTRIES // X.shape[1])
    return np.concatenate([X[k : k + step] @ coef.T for k in range(0, len(X), step)])


def _sparse_products(X: Matrix, coef: Any) -> Array:
    n_outputs, n_features = coef.shape
    is_few = sp.issparse(X) and X.nnz * n_outputs < coef.nnz + n_features
    if is_few and n_features == X.shape[1] and coef.format == "csr" and coef.has_canonical_format:
        weights = np.zeros((X.nnz, n_outputs))
        arrays = as_contiguous(coef.data, np.float64), coef.indices, coef.indptr
        look_up_columns(arrays, X.indices, weights)
        return _entry_products(X, weights)
    result = X @ coef.T
    return result.toarray() if sp.issparse(result) else result


def _entry_products(X: Matrix, weights: Array) -> Array:
    """``weights`` has a row for each stored entry of X."""
    return sp.csr_array((X.data, np.arange(X.nnz), X.indptr), (X.shape[0], X.nnz)) @ weights


@Kernel
def look_up_columns(matrix: Rows, columns: Array, out: Output) -> None:
    """out[k, row] = matrix[row, columns[k]] where that is stored. Indices must be sorted."""
    data, indices, indptr = matrix
    for row in range(out.shape[1]):
        for k, column in enumerate(columns):
            low, high = indptr[row], indptr[row + 1]
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if indices[middle] < column else (low, middle)
            if low < indptr[row + 1] and indices[low] == column:
                out[k, row] = data[low]
