"""Turning what the caller holds into checked blocks."""

import math
from collections.abc import Callable
from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse as sp
from sklearn.utils import check_array

from fastsgd._compilation import Array
from fastsgd._data.blocks import Block
from fastsgd.kernels._matrices import (
    NO_VALUES,
    Matrix,
    as_contiguous,
    as_matrix,
    check_sparse_structure,
)

_FRAME_CHUNK_ENTRIES = 1 << 20
_ENCODE = "Encode it as numbers, for example with sklearn.preprocessing.OneHotEncoder"


def is_dask(data: Any) -> bool:
    return hasattr(data, "__dask_graph__")


def read_block(
    X: Any, y: Any, sample_weight: Any, read_targets: Callable[[Any], Array], n_threads: int
) -> Block:
    """Check everything but the finiteness of X, which the first pass over it reveals for free."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    matrix, targets = read_features(X), read_targets(y)
    if isinstance(matrix, np.ndarray):
        matrix = as_matrix(matrix)
    if len(targets) != matrix.shape[0]:
        raise ValueError(
            "Found input variables with inconsistent numbers of samples: "
            f"X has {matrix.shape[0]} rows and y has {len(targets)}. Give one target for each row."
        )
    weights = read_weights(sample_weight, len(targets))
    return Block(matrix, targets, weights, n_threads=n_threads, names=column_names(X))


def column_names(X: Any) -> list[Any] | None:
    frame = _as_frame(X)
    return None if frame is None else frame.columns


def _as_frame(X: Any) -> Any:
    if isinstance(X, (np.ndarray, list)):
        return None
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    return frame if isinstance(frame, nw.DataFrame) else None


def read_features(X: Any) -> Matrix:
    """Return X as a numeric array or a checked CSR matrix, with at least one row and column."""
    if type(X) is list:
        X = np.asarray(X)
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "biuf":
        return X
    if (frame := _as_frame(X)) is not None:
        return _read_frame(frame)
    if sp.issparse(X) and X.ndim == 2 and X.dtype.kind in "biuf" and min(X.shape):
        return as_matrix(X)
    if np.ma.is_masked(X):
        raise ValueError("X has masked (missing) values. Drop those rows or fill them in.")
    if sp.issparse(X):
        check_sparse_structure(X)
    return _numeric(X)


def _numeric(X: Any) -> Matrix:
    floats = [np.float64, np.float32]
    X = check_array(X, accept_sparse="csr", dtype=floats, ensure_all_finite=False, input_name="X")
    return as_matrix(X) if sp.issparse(X) else X


def _read_frame(frame: Any) -> Matrix:
    """Fill a C-ordered array a few rows at a time, so that the frame is copied only once."""
    for name, dtype in frame.schema.items():
        if dtype.is_temporal():
            cure = "Convert it to numbers, such as seconds or the day of the week"
        elif dtype in (nw.String, nw.Categorical, nw.Enum, nw.Binary) or dtype.is_nested():
            cure = _ENCODE
        else:
            continue
        raise ValueError(
            f"Column {name!r} of X has type {dtype}, not a number. {cure}, or drop it."
        )
    n_rows, n_features = frame.shape
    if not (n_rows and n_features) or hasattr(frame.to_native(), "sparse"):
        return _numeric(frame.to_native())
    single = all(dtype == nw.Float32 for dtype in frame.schema.dtypes())
    X = np.empty(frame.shape, np.float32 if single else np.float64)
    step = max(_FRAME_CHUNK_ENTRIES // n_features, 256)
    for start in range(0, n_rows, step):
        rows = frame[start : start + step]
        try:
            X[start : start + step] = _numeric(rows.to_native())
        except (TypeError, ValueError):
            for j, column in enumerate(rows.iter_columns()):
                X[start : start + step, j] = _read_column(column)
    return X


def _read_column(column: Any) -> Array:
    if column.null_count():
        return np.full(len(column), np.nan)  # Refused later, by name, like any other NaN.
    try:
        return column.to_numpy().astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Column {column.name!r} of X holds values that are not numbers. {_ENCODE}, or drop it."
        ) from error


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
    numbers = check_array(
        values, ensure_2d=False, dtype=np.float64, ensure_all_finite=False, input_name=name
    )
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


def read_start(
    coef: Any, intercept: Any, n_outputs: int, n_features: int
) -> list[Array] | list[None]:
    """Return the first model of each output, from ``coef_init`` and ``intercept_init``."""
    if coef is None and intercept is None:
        return [None] * n_outputs
    models = np.zeros((n_outputs, n_features + 1))
    for name, given, part in (
        ("coef", coef, models[:, :-1]),
        ("intercept", intercept, models[:, -1]),
    ):
        if given is None:
            continue
        values = np.asarray(given.toarray() if sp.issparse(given) else given, np.float64)
        if values.shape != part.shape and not (n_outputs == 1 and values.size == part.size):
            raise ValueError(
                f"Provided {name}_init does not match dataset: it has shape {values.shape}, "
                f"not {part.shape}. After a change of columns or classes, set warm_start=False."
            )
        if not np.isfinite(values).all():
            raise ValueError(f"{name}_init contains NaN or infinity. Start from finite values.")
        part[...] = values.reshape(part.shape)
    return list(models)
