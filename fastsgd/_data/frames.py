"""Data frames as matrices: one C-ordered array, or one CSR matrix if any column is sparse."""

import warnings
from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse as sp

from fastsgd._compilation import Array
from fastsgd._data.numbers import as_floats
from fastsgd.kernels._matrices import Matrix, as_matrix

_CHUNK_ENTRIES = 1 << 20
_ENCODE = "Encode it as numbers, for example with sklearn.preprocessing.OneHotEncoder"
_EXACT_IN_FLOAT32 = {"Boolean", "Int8", "Int16", "UInt8", "UInt16", "Float16", "Float32"}


def is_dask(data: Any) -> bool:
    return hasattr(data, "__dask_graph__")


def as_frame(data: Any) -> Any:
    """Return a narwhals frame, or None if the data is not a frame in memory."""
    if isinstance(data, (np.ndarray, list, sp.sparray, sp.spmatrix)) or is_dask(data):
        return None
    if hasattr(data, "column_names") and hasattr(data, "to_struct_array"):
        return nw.from_arrow(data, backend="pyarrow")  # Narwhals does not know record batches.
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(
            "A lazy frame holds no rows yet. Collect it first, in polars with .collect(), "
            "or give its batches to fit_stream."
        )
    return frame if isinstance(frame, nw.DataFrame) else None


def column_names(data: Any) -> list[Any] | None:
    frame = as_frame(data)
    return None if frame is None else frame.columns


def warn_if_rows_are_reordered(**tables: Any) -> None:
    """Warn if two pandas objects have the same index in different orders."""
    indexes = [(name, table.index) for name, table in tables.items() if hasattr(table, "iloc")]
    for name, index in indexes[1:]:
        first_name, first = indexes[0]
        if not index.equals(first) and index.isin(first).all() and first.isin(index).all():
            warnings.warn(
                f"{name} has the index of {first_name} in another order, but rows are paired by "
                f"position. Pass {name}.loc[{first_name}.index] to pair them by index, or "
                f"{name}.to_numpy() if the positions are right.",
                stacklevel=2,
            )


def read_frame(frame: Any) -> Matrix:
    """Return the numbers of a narwhals frame that has rows and columns. Missing ones are NaN."""
    schema, native = frame.schema, frame.to_native()
    for name, dtype in schema.items():
        if dtype.is_temporal():
            raise _not_a_number(name, dtype, is_time=True)
        if dtype in (nw.String, nw.Categorical, nw.Enum, nw.Binary) or dtype.is_nested():
            raise _not_a_number(name, dtype, is_time=False)
    stored_types = list(native.dtypes) if hasattr(native, "iloc") else [None] * len(schema)
    single = all(map(_is_exact_in_float32, schema.dtypes(), stored_types))
    dtype = np.float32 if single else np.float64
    if any(hasattr(stored, "fill_value") for stored in stored_types):
        return _read_sparse(native, dtype)
    return _read_dense(frame, dtype)


def _is_exact_in_float32(dtype: Any, pandas_type: Any) -> bool:
    stored = getattr(pandas_type, "subtype", pandas_type)  # of a sparse column
    if isinstance(stored, np.dtype):
        return np.can_cast(stored, np.float32)
    return str(dtype) in _EXACT_IN_FLOAT32


def _read_dense(frame: Any, dtype: Any) -> Array:
    """Fill the array a few rows at a time, so that the frame is copied only once."""
    X = np.empty(frame.shape, dtype)
    step = max(_CHUNK_ENTRIES // X.shape[1], 256)
    for start in range(0, len(X), step):
        rows = frame[start : start + step]
        try:
            X[start : start + step] = as_floats(rows.to_native(), "X")
        except (TypeError, ValueError):
            for j, column in enumerate(rows.iter_columns()):
                X[start : start + step, j] = _read_column(column)
    return X


def _read_column(column: Any) -> Array:
    if column.null_count():
        return np.full(len(column), np.nan)  # Refused later, by name, like any other NaN.
    try:
        return as_floats(column.to_numpy(), "X")
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Column {column.name!r} of X holds values that are not numbers. {_ENCODE}, or drop it."
        ) from error


def _read_sparse(pandas_frame: Any, dtype: Any) -> Matrix:
    rows, values = zip(*(_non_zeros(column) for _, column in pandas_frame.items()), strict=True)
    starts = np.cumsum([0, *map(len, rows)])
    index_type = np.int32 if max(starts[-1], len(pandas_frame)) < 2**31 else np.int64
    indices = np.concatenate(rows, dtype=index_type), starts.astype(index_type)
    columns = sp.csc_array((np.concatenate(values, dtype=dtype), *indices), pandas_frame.shape)
    return as_matrix(columns)


def _non_zeros(column: Any) -> tuple[Array, Array]:
    """Return the rows and the values of a pandas column's entries other than zero."""
    if hasattr(column.dtype, "fill_value"):
        array, kind = column.array, column.dtype.subtype.kind
        if kind not in "biufO":
            raise _not_a_number(column.name, column.dtype, is_time=kind in "mM")
        if array.sp_index.npoints < len(array) and array.isna().any():
            return np.zeros(1, np.int32), np.full(1, np.nan)  # Enough to be refused by name.
        if kind != "O" and (array.sp_index.npoints == len(array) or array.fill_value == 0):
            return array.sp_index.to_int_index().indices, array.sp_values
        column = column.sparse.to_dense()
    values = _read_column(nw.from_native(column, series_only=True))
    rows = np.flatnonzero(values)
    return rows, values[rows]


def _not_a_number(name: Any, dtype: Any, is_time: bool) -> ValueError:
    cure = "Convert it to numbers, such as seconds or the day of the week" if is_time else _ENCODE
    return ValueError(f"Column {name!r} of X has type {dtype}, not a number. {cure}, or drop it.")
