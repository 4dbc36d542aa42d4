"""The entries that terms give, put together as an array, as CSR, or where they lie."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from fastsgd._design.column_matrix import ColumnMatrix, Indicators, Numbers, is_long, joined
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import Matrix, as_matrix
from fastsgd._jit.threads import rows_in_cache

_DENSE_GAIN = 2  # The dense kernels read at least this many entries in the time of a sparse one.
_LEAST_ROWS = 1024  # With fewer rows filled at a time, Python would cost more than the copying.


class SparseNumbers(NamedTuple):
    """A column that is zero but for some rows."""

    place: int
    rows: Array
    values: Array

    def filled(self, n_rows: int) -> Array:
        return np.bincount(self.rows, self.values, n_rows)


def assembled(
    entries: list[Any], shape: tuple[int, int], in_place: bool, n_calendar: int
) -> Matrix:
    """Each entry gives a row at most one value. Levels make the matrix sparse.

    The ``n_calendar`` levels of dates are too few for that to repay the copy of a long frame.
    """
    dtype = np.float32 if all(map(_is_exact_in_float32, entries)) else np.float64
    if any(isinstance(entry, SparseNumbers) for entry in entries):
        return _from_non_zeros(entries, shape, dtype)
    if in_place and is_long(*shape) and shape[1] - n_calendar <= _DENSE_GAIN * len(entries):
        return ColumnMatrix(entries, shape, dtype)
    if all(isinstance(entry, Numbers) for entry in entries):
        return _cells(sorted(entries, key=lambda entry: entry.place), shape[0], dtype, None)[0]
    index_type = np.int32 if max(shape[0] * len(entries), shape[1]) < 2**31 else np.int64
    data, indices = _cells(entries, shape[0], dtype, index_type)
    X = sp.csr_array(shape, dtype=dtype)  # Assigned to, because the constructor would scan.
    X.data, X.indices = data.ravel(), indices.ravel()
    X.indptr = np.arange(0, data.size + 1, len(entries), dtype=index_type)
    if any(isinstance(entry, Indicators) and entry.places.min() < 0 for entry in entries):
        X.data[X.indices < 0] = 0
        X.eliminate_zeros()
    return as_matrix(X)  # Levels that were learnt late are out of order.


def _is_exact_in_float32(entry: Any) -> bool:
    if isinstance(entry, Numbers):
        values = entry.chunks[0]
        if values.dtype == np.float32 and any(np.isnan(chunk).any() for chunk in entry.chunks):
            return float(np.float32(entry.fill)) == entry.fill
    else:
        values = entry.values
    return values is None or np.can_cast(values.dtype, np.float32)


def _cells(entries: list[Any], n_rows: int, dtype: Any, index_type: Any) -> tuple[Array, Any]:
    """Return a row of values for each row, and with an ``index_type`` their places."""
    data = np.empty((n_rows, len(entries)), dtype)
    indices = None if index_type is None else np.empty(data.shape, index_type)
    step = rows_in_cache(len(entries), _LEAST_ROWS)
    numbers = {k: entry for k, entry in enumerate(entries) if isinstance(entry, Numbers)}
    columns = {k: joined(entry.chunks) for k, entry in numbers.items()}
    fills, places = np.full(len(entries), np.nan, dtype), np.zeros(len(entries), index_type)
    for k, entry in numbers.items():
        fills[k], places[k] = entry.fill, entry.place
    coded = {k: entry for k, entry in enumerate(entries) if k not in numbers}
    tables = {k: entry.places.astype(index_type) for k, entry in coded.items()}
    columns |= {k: entry.values for k, entry in coded.items() if entry.values is not None}
    for start in range(0, n_rows, step):
        rows = slice(start, start + step)
        values = data[rows]
        if indices is not None:
            values[:], indices[rows] = 1, places
            for k, entry in coded.items():
                indices[rows, k] = tables[k].take(entry.codes[rows])
        for k, column in columns.items():
            values[:, k] = column[rows]
        if numbers:
            np.copyto(values, fills, where=np.isnan(values))
    return data, indices


def _from_non_zeros(entries: list[Any], shape: tuple[int, int], dtype: Any) -> Matrix:
    parts = []
    for entry in entries:
        if isinstance(entry, SparseNumbers):
            rows, values = entry.rows, entry.values
            places = np.full(len(rows), entry.place, np.int32)
        elif isinstance(entry, Numbers):
            rows = np.flatnonzero(values := entry.filled(shape[0]))
            places, values = np.full(len(rows), entry.place, np.int32), values[rows]
        else:
            rows = np.flatnonzero((places := entry.places[entry.codes]) >= 0)
            values = np.ones(len(rows), bool) if entry.values is None else entry.values[rows]
            places = places[rows]
        parts.append((rows, places, values))
    all_rows, all_places, all_values = zip(*parts, strict=True)
    index_type = np.int32 if max(shape) < 2**31 else np.int64
    where = tuple(np.concatenate(axis, dtype=index_type) for axis in (all_rows, all_places))
    return as_matrix(sp.coo_array((np.concatenate(all_values, dtype=dtype), where), shape))
