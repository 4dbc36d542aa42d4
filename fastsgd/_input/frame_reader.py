"""The columns of a data frame as a matrix: an array, CSR, or the columns where they lie."""

from functools import cached_property
from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse as sp

from fastsgd._design.column_matrix import ColumnMatrix, Indicators, is_long, is_readable
from fastsgd._input.frames import as_frame
from fastsgd._input.levels import Codes, Levels, Survey, n_coefficients
from fastsgd._input.numbers import as_floats
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import Matrix, as_matrix

_CHUNK_ENTRIES = 1 << 20
_CACHED_ENTRIES = 1 << 16  # CSR is filled a column at a time, in rows that stay in L2.
_DENSE_GAIN = 2  # The dense kernels read at least this many entries in the time of a sparse one.
_CATEGORICAL = nw.String, nw.Categorical, nw.Enum
_EXACT_IN_FLOAT32 = {"Boolean", "Int8", "Int16", "UInt8", "UInt16", "Float16", "Float32"}


class FrameReader:
    """A narwhals frame that has rows and columns. Missing numbers are read as NaN."""

    def __init__(self, frame: Any) -> None:
        self.names, self._types = frame.columns, frame.schema.dtypes()
        if nw.Int128 in self._types:  # NumPy has no such type.
            frame = frame.with_columns(nw.selectors.by_dtype(nw.Int128).cast(nw.Float64))
        self._frame, self.native = frame, frame.to_native()
        is_pandas = hasattr(self.native, "iloc")
        self._pandas_types = list(self.native.dtypes) if is_pandas else [None] * len(self.names)
        self._codes: dict[int, Codes] = {}

    def _column(self, j: int) -> Any:
        return self._frame.get_column(self.names[j])

    def codes(self, j: int) -> Codes:
        if j not in self._codes:
            self._codes[j] = Codes.of(self._column(j))
        return self._codes[j]

    @cached_property
    def categorical(self) -> list[int]:
        return [j for j in range(len(self.names)) if self._is_categorical(j)]

    def _is_categorical(self, j: int) -> bool:
        stored = self._pandas_types[j]
        if isinstance(stored, np.dtype) and stored.kind == "O":  # narwhals judges by a few rows.
            from pandas.api.types import infer_dtype

            return infer_dtype(self.native.iloc[:, j], skipna=True) == "string"
        return self._types[j] in _CATEGORICAL and not hasattr(stored, "fill_value")

    def survey(self, is_chunk: bool = False) -> Survey:
        """In a chunk, a column without any value may have been given any type."""
        codes = {j: self.codes(j) for j in self.categorical}
        others = set(range(len(self.names))) - codes.keys()
        blank = {j for j in others if is_chunk and self._is_blank(j)}
        values = {
            j: dict.fromkeys(v for v in (c.values if c.declared else c.present) if v is not None)
            for j, c in codes.items()
        }
        return Survey(
            self.names,
            self._frame.implementation.value,
            values,
            declared={j for j in codes if codes[j].declared},
            renamed={j for j in codes if codes[j].renamed},
            missing={j for j in codes if codes[j].has_gaps} | blank,
            numeric=others - blank,
        )

    def _is_blank(self, j: int) -> bool:
        return self._column(j).null_count() == len(self._frame)

    def matrix(self, levels: Levels, in_place: bool) -> Matrix:
        """Return the numbers, with the one-hot columns of ``levels`` where their column stands."""
        n_rows, n_columns = self._frame.shape
        numeric = [j for j in range(n_columns) if j not in levels]
        for j in numeric:
            _check_is_number(self.names[j], self._types[j], j in self.categorical)
        single = all(_is_exact_in_float32(self._types[j], self._pandas_types[j]) for j in numeric)
        dtype, width = np.float32 if single else np.float64, n_coefficients(levels, n_columns)
        coded = {
            j: Indicators(self.codes(j).numbers_in(known, self.names[j]), len(known))
            for j, known in levels.items()
        }
        if any(hasattr(self._pandas_types[j], "fill_value") for j in numeric):
            return _read_sparse(self.native, coded, dtype, width)
        in_place = in_place and is_long(n_rows, width) and width <= _DENSE_GAIN * n_columns
        if not (in_place or levels):
            return _read_dense(self._frame, dtype)
        columns = [coded.get(j) or _chunks(self._column(j)) for j in range(n_columns)]
        if in_place:
            return ColumnMatrix(columns, n_rows, dtype)
        return _read_coded(columns, dtype, (n_rows, width))


def reader_of(X: Any) -> FrameReader | None:
    """Return a reader if X is a frame in memory with rows and columns, or a reader already."""
    if isinstance(X, FrameReader):
        return X
    frame = as_frame(X)
    return FrameReader(frame) if frame is not None and min(frame.shape) else None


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
            f"Column {column.name!r} of X holds values that are not numbers. "
            "Make it all numbers, all text or a category, or drop it."
        ) from error


def _chunks(column: Any) -> list[Array]:
    """Return a column of numbers as arrays of one type: views, wherever its library has them."""
    native = column.to_native()
    if hasattr(getattr(native, "dtype", None), "pyarrow_dtype"):
        native = native.array.__arrow_array__()
    if hasattr(native, "get_chunks"):
        chunks = [chunk.to_numpy() for chunk in native.get_chunks()]
    elif hasattr(native, "chunks"):
        chunks = [chunk.to_numpy(zero_copy_only=False) for chunk in native.chunks]
    else:
        chunks = [native.to_numpy()]
    if len({chunk.dtype for chunk in chunks}) == 1 and is_readable(chunks[0]):
        return chunks
    return [_read_column(column)]


def _joined(chunks: list[Array]) -> Array:
    return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)


def _index_type(largest: int) -> Any:
    return np.int32 if largest < 2**31 else np.int64


def _read_coded(columns: list[Any], dtype: Any, shape: tuple[int, int]) -> Matrix:
    """Return CSR with one entry for each cell of the frame. That of an unseen level is zero."""
    cells = shape[0], len(columns)
    index_type = _index_type(max(shape[0] * len(columns), shape[1]))
    data, indices = np.empty(cells, dtype), np.empty(cells, index_type)
    counts = [column.n_levels if isinstance(column, Indicators) else 1 for column in columns]
    firsts = np.cumsum([0, *counts[:-1]], dtype=index_type)
    step = max(_CACHED_ENTRIES // len(columns), 1024)
    wholes = [c.codes if isinstance(c, Indicators) else _joined(c) for c in columns]
    for start in range(0, shape[0], step):
        values, places = data[start : start + step], indices[start : start + step]
        places[:] = firsts
        for j, whole in enumerate(wholes):
            part = whole[start : start + step]
            if isinstance(columns[j], Indicators):
                values[:, j], places[:, j] = part >= 0, firsts[j] + np.maximum(part, 0)
            else:
                values[:, j] = part
    X = sp.csr_array(shape, dtype=dtype)  # Assigned to, because the constructor would scan.
    X.data, X.indices = data.ravel(), indices.ravel()
    X.indptr = np.arange(0, data.size + 1, len(columns), dtype=index_type)
    return X


def _read_sparse(pandas_frame: Any, coded: dict[int, Indicators], dtype: Any, width: int) -> Matrix:
    rows, values, counts = [], [], [np.zeros(1, np.int64)]
    for j, (_, column) in enumerate(pandas_frame.items()):
        if j in coded:
            codes, n_levels = coded[j]
            found = np.argsort(codes, kind="stable")[np.count_nonzero(codes < 0) :]
            entries, count = np.ones(len(found), bool), np.bincount(codes[found], None, n_levels)
        else:
            found, entries = _non_zeros(column)
            count = np.array([len(found)])
        rows.append(found)
        values.append(entries)
        counts.append(count)
    starts = np.cumsum(np.concatenate(counts))
    index_type = _index_type(max(starts[-1], len(pandas_frame)))
    indices = np.concatenate(rows, dtype=index_type), starts.astype(index_type)
    shape = len(pandas_frame), width
    return as_matrix(sp.csc_array((np.concatenate(values, dtype=dtype), *indices), shape))


def _non_zeros(column: Any) -> tuple[Array, Array]:
    """Return the rows and the values of a pandas column's entries other than zero."""
    if hasattr(column.dtype, "fill_value"):
        array, kind = column.array, column.dtype.subtype.kind
        if kind not in "biufO":
            raise _not_a_number(column.name, column.dtype, _AS_TIME if kind in "mM" else _AS_OTHER)
        if array.sp_index.npoints < len(array) and array.isna().any():
            return np.zeros(1, np.int32), np.full(1, np.nan)  # Enough to be refused by name.
        if kind != "O" and (array.sp_index.npoints == len(array) or array.fill_value == 0):
            return array.sp_index.to_int_index().indices, array.sp_values
        column = column.sparse.to_dense()
    values = _read_column(nw.from_native(column, series_only=True))
    rows = np.flatnonzero(values)
    return rows, values[rows]


_AS_TIME = "Convert it to numbers, such as seconds or the day of the week, or drop it"
_AS_OTHER = "Convert it to numbers, text or a category, or drop it"


def _check_is_number(name: Any, dtype: Any, is_categorical: bool) -> None:
    if is_categorical:
        raise _not_a_number(name, dtype, "The model was fitted on numbers there, so convert it")
    if dtype.is_temporal():
        raise _not_a_number(name, dtype, _AS_TIME)
    if dtype == nw.Binary or dtype.is_nested():
        raise _not_a_number(name, dtype, _AS_OTHER)


def _not_a_number(name: Any, dtype: Any, cure: str) -> ValueError:
    return ValueError(f"Column {name!r} of X has type {dtype}, not a number. {cure}.")
