"""The margins of fitted models. A few sparse rows cost their non-zeros, whatever the width."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastsgd._design.blocks import Block
from fastsgd._design.column_matrix import ColumnMatrix, refuse_non_finite
from fastsgd._design.design import FEW_VECTORS
from fastsgd._design.sources import Source
from fastsgd._estimator.model import Model
from fastsgd._input.encoding import Encoding
from fastsgd._input.frames import Frame, as_frame, is_dask
from fastsgd._input.inputs import read_array
from fastsgd._input.reader import check_columns, frame_features
from fastsgd._input.single_rows import is_clean_sparse_row, is_few_clean_rows
from fastsgd._jit.compilation import Array, Kernel, Output
from fastsgd._jit.matrices import Matrix, as_contiguous
from fastsgd._jit.rows import Rows

_CONVERTED_ENTRIES = 1 << 18


def from_margins(model: Model, owner: str, X: Any, finish: Callable[[Array], Array]) -> Any:
    """Return ``finish(margins)``, lazily on Dask. ``owner`` names the estimator in messages."""
    encoding = model.encoding or Encoding(np.shape(model.coef)[-1])
    if is_few_clean_rows(X, encoding) and type(model.coef) is np.ndarray:
        return finish(X.dot(model.coef.T).reshape(len(X), -1) + model.intercept)
    if is_dask(X):
        from fastsgd._input.dask_source import empty_like, map_rows

        check_columns(owner, encoding, empty_like(X))
        function = partial(_apply, model.coef, model.intercept, finish, encoding)
        return map_rows(function, X, finish(np.empty((0, len(model.intercept)))))
    features, names = (
        (X, None) if is_clean_sparse_row(X, encoding) else _features(encoding, X, owner)
    )
    # For sparse rows, building the coefficients would cost far more than they do.
    is_unbuilt = model.known_coef is None and sp.issparse(features)
    return finish(
        margins(features, model.learner if is_unbuilt else model.coef, model.intercept, names)
    )


def score(model: Model, source: Source, targets: Any, finish: Callable[[Array], Array]) -> float:
    return targets.score(source.total(_score_terms, targets, model.coef, model.intercept, finish))


def _features(encoding: Encoding, X: Any, owner: str | None = None) -> tuple[Matrix, Any]:
    """Return the matrix and the names of its columns. With an ``owner``, check those first."""
    frame = Frame.of(X, in_place=True)
    if frame:
        table = frame.native
    elif encoding.is_plain or as_frame(X) is not None:  # Reading refuses a frame without rows.
        table = read_array(X)  # BLAS reads it in any order where it lies.
    else:
        table = X  # The check refuses it, and says more than a failure to read its text would.
    if owner:
        check_columns(owner, encoding, table)
    return frame_features(frame, encoding) if frame else (table, None)


def _apply(
    coef: Any, intercept: Array, finish: Callable[[Array], Array], encoding: Encoding, X: Any
) -> Array:
    features, names = _features(encoding, X)
    return finish(margins(features, coef, intercept, names))


def _score_terms(
    block: Block, targets: Any, coef: Any, intercept: Array, finish: Callable[[Array], Array]
) -> list[Array]:
    return targets.score_terms(block, finish(margins(block.X, coef, intercept, block.names)))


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
    is_learner = hasattr(coef, "products")
    if not (is_learner or sp.issparse(coef)):
        result = _dense_products(X, np.array(coef, copy=None, ndmin=2))
        if not math.isfinite(np.vdot(result, result)):
            refuse_non_finite(X, names)
        return result + intercept
    # These products would hide a NaN under a zero.
    refuse_non_finite(X, names)
    return (coef.products(X) if is_learner else _sparse_products(X, coef)) + intercept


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
        return np.concatenate([X.products(rows, centre, vectors).T for rows in X.spans()])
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
