"""Turning what the caller holds into checked blocks."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils import check_array

from fastsgd._design.blocks import Block
from fastsgd._design.column_matrix import ColumnMatrix, is_long, is_readable
from fastsgd._input.frame_reader import reader_of
from fastsgd._input.frames import as_frame, warn_if_rows_are_reordered
from fastsgd._input.frames import column_names as column_names
from fastsgd._input.frames import is_dask as is_dask
from fastsgd._input.levels import Levels, SourceNames, widths
from fastsgd._input.numbers import as_floats
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import (
    NO_VALUES,
    Matrix,
    as_contiguous,
    as_matrix,
    check_sparse_structure,
)


def read_block(
    X: Any,
    y: Any,
    sample_weight: Any,
    read_targets: Callable[[Any], Array],
    n_threads: int,
    levels: Levels | None = None,
    in_place: bool = False,
) -> Block:
    """Check everything but the finiteness of X, which the first pass over it reveals for free.

    ``levels`` and ``in_place`` are those of `read_features`.
    """
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    names = None
    if reader := reader_of(X):
        levels = reader.survey().levels() if levels is None else levels
        X, names = reader.native, SourceNames(reader.names, levels)
    matrix, targets = read_features(reader or X, levels, in_place), read_targets(y)
    if isinstance(matrix, np.ndarray):
        matrix = as_matrix(matrix)
    if len(targets) != matrix.shape[0]:
        raise ValueError(
            "Found input variables with inconsistent numbers of samples: "
            f"X has {matrix.shape[0]} rows and y has {len(targets)}. Give one target for each row."
        )
    weights = read_weights(sample_weight, len(targets))
    if type(y) is not np.ndarray or sample_weight is not None:
        warn_if_rows_are_reordered(X=X, y=y, sample_weight=sample_weight)
    block = Block(matrix, targets, weights, n_threads=n_threads, names=names)
    if levels:
        counts = widths(levels, len(names.names))
        block.number_columns = np.delete(np.cumsum(counts) - counts, list(levels))
    return block


def read_features(X: Any, levels: Levels | None = None, in_place: bool = False) -> Matrix:
    """Return X as a numeric array or a checked CSR matrix, with at least one row and column.

    The categorical columns of a frame are coded by ``levels``, or else by their own. With
    ``in_place``, a long table that is stored by column becomes a `ColumnMatrix`.
    """
    if type(X) is not np.ndarray and (reader := reader_of(X)):
        return reader.matrix(reader.survey().levels() if levels is None else levels, in_place)
    if type(X) is not np.ndarray and as_frame(X) is not None:
        return as_floats(X, "X", ensure_2d=True)  # Refuses an empty frame.
    if levels:
        raise ValueError(
            "The model was fitted on a frame with categorical columns, so X must be a frame "
            f"with the same columns; got {type(X).__name__}."
        )
    if type(X) is not np.ndarray:
        if sp.issparse(X):
            return _read_sparse(X)
        if np.ma.is_masked(X):
            raise ValueError("X has masked (missing) values. Drop those rows or fill them in.")
    array = np.asarray(X)
    if not (array.ndim == 2 and array.size and array.dtype.kind in "biuf"):
        return as_floats(X, "X", ensure_2d=True)
    if in_place and is_long(*array.shape) and not array.flags.c_contiguous and is_readable(array):
        return ColumnMatrix.of_array(array)
    return array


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
    numbers = as_floats(values, name)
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
