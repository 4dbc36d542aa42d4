"""Arrays, sparse matrices, numeric targets and weights, checked."""

import math
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils import check_array

from fastsgd._design.column_matrix import ColumnMatrix, is_long, is_readable
from fastsgd._input.frames import as_frame, without_dictionaries
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import (
    NO_VALUES,
    Matrix,
    as_contiguous,
    as_matrix,
    check_sparse_structure,
)

_NAT_AS_FLOAT = float(np.iinfo(np.int64).min)


def read_array(X: Any, in_place: bool = False) -> Matrix:
    """Return X as a numeric array or a checked CSR matrix, with at least one row and column.

    With ``in_place``, a long array that is stored by column becomes a `ColumnMatrix`.
    """
    if type(X) is not np.ndarray:
        if sp.issparse(X):
            return _read_sparse(X)
        if np.ma.is_masked(X):
            raise ValueError("X has masked (missing) values. Drop those rows or fill them in.")
    array = np.asarray(X)
    if not (array.ndim == 2 and array.size and array.dtype.kind in "biuf"):
        return _as_floats(X, "X", ensure_2d=True)
    if in_place and is_long(*array.shape) and not array.flags.c_contiguous and is_readable(array):
        return ColumnMatrix.of_array(array)
    return array


def _as_floats(values: Any, name: str, ensure_2d: bool = False) -> Array:
    """Return a float32 or float64 array, in which NaT and nulls are NaN."""
    options = {"ensure_2d": ensure_2d, "ensure_all_finite": False, "input_name": name}
    try:
        floats = check_array(values, dtype=[np.float64, np.float32], **options)
    except ValueError as error:
        if "could not convert" not in str(error):
            raise
        cure = (
            "Pass a data frame, whose text is read as levels"
            if ensure_2d
            else "Correct or drop those rows"
        )
        raise ValueError(f"{name} must hold numbers, but {error}. {cure}.") from error
    if floats.min() <= _NAT_AS_FLOAT and np.asarray(values).dtype.kind in "mMO":
        return np.where(floats == _NAT_AS_FLOAT, np.nan, floats)
    return floats


def _read_sparse(X: Any) -> Matrix:
    if not (X.ndim == 2 and X.dtype.kind in "biuf" and min(X.shape)):
        check_sparse_structure(X)
        X = check_array(X, accept_sparse="csr", ensure_all_finite=False, input_name="X")
    return as_matrix(X)


def read_numbers(values: Any, name: str) -> Array:
    """Return a finite float64 array of one or two dimensions."""
    if type(values) is list:
        values = np.asarray(values)
    if type(values) is np.ndarray and values.dtype.kind in "biuf" and 0 < values.ndim < 3:
        numbers = as_contiguous(values, np.float64)
        if math.isfinite(np.vdot(numbers, numbers)):
            return numbers
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked (missing) values. Drop those rows.")
    as_frame(values)  # Refuses a lazy frame.
    numbers = _as_floats(without_dictionaries(values), name)
    if not np.isfinite(numbers).all():
        fault = "NaN (a missing value)" if np.isnan(numbers).any() else "infinity"
        raise ValueError(f"Input {name} contains {fault}. Drop or correct those rows.")
    return as_contiguous(numbers, np.float64)


def read_weights(sample_weight: Any, n_rows: int) -> Array:
    if sample_weight is None:
        return NO_VALUES
    if np.isscalar(sample_weight):
        sample_weight = np.full(n_rows, sample_weight)
    weights = read_numbers(sample_weight, "sample_weight")
    if weights.shape != (n_rows,):
        raise ValueError(
            f"sample_weight must have shape ({n_rows},), one for each row; got {weights.shape}."
        )
    if weights.min() < 0:
        raise ValueError(
            "Negative values in sample_weight are not allowed. Use zero to drop a row."
        )
    if weights.any() and not 1e-200 < weights.max() < 1e200:
        raise ValueError("sample_weight is too extreme. Divide it by its largest value.")
    return weights
