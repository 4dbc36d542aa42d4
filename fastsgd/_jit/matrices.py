"""Turning the caller's matrix into one that compiled code may trust."""

from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp

from fastsgd._jit.compilation import Array, Kernel, Output
from fastsgd._jit.lanes import COUNTED, count_below, prefetch
from fastsgd._jit.rows import Rows

Matrix: TypeAlias = Any  # a C-ordered float array or a canonical CSR array

NO_VALUES = np.empty(0)  # Stands for absent weights or offsets without another signature.
_SCAN_ROWS = 64
_LONGEST_RANKED = 512  # Beyond this many entries, comparing all pairs costs more than sorting.


def as_contiguous(values: Any, dtype: Any) -> Array:
    array = np.asarray(values, dtype, "C")
    return array if array.flags.aligned else array.copy()


def as_matrix(X: Any, sort: bool = True) -> Matrix:
    """Return X as native float32 or float64 rows. Never writes to X, and copies only if needed.

    Without ``sort``, a CSR row may hold its columns in any order, and more than once.
    """
    sparse = not isinstance(X, np.ndarray) and sp.issparse(X)
    X = X if sparse else np.asarray(X)
    if X.ndim != 2:
        raise ValueError(f"X must have two dimensions, rows and columns; got shape {X.shape}.")
    if X.dtype.kind not in "biuf":
        raise ValueError(f"X must hold real numbers; got dtype {X.dtype}. Convert it first.")
    dtype = np.float32 if np.can_cast(X.dtype, np.float32) else np.float64
    return _as_csr(X, dtype, sort) if sparse else as_contiguous(X, dtype)


def as_rows(X: Matrix) -> Rows:
    """Return what the row operations read. Unsigned indices need no test for wrapping around."""
    if isinstance(X, np.ndarray):
        return X
    return X.data, _unsigned(X.indices), _unsigned(X.indptr)


def entries_per_row(X: Matrix) -> float:
    return X.shape[1] if isinstance(X, np.ndarray) else X.nnz / max(X.shape[0], 1)


def work_per_row(X: Matrix) -> float:
    """Return the cost of a row in dense entries. In wide CSR, each entry misses the cache."""
    scattered = not isinstance(X, np.ndarray) and X.shape[1] > 1 << 14
    return entries_per_row(X) * (4 if scattered else 1)


def check_sparse_structure(X: Any) -> None:
    """Refuse indices that SciPy's conversion to CSR would follow out of bounds."""
    if X.format in ("csc", "bsr"):
        n_minor = X.shape[0] if X.format == "csc" else X.shape[1] // X.blocksize[1]
        n_major = X.shape[1] if X.format == "csc" else X.shape[0] // X.blocksize[0]
        _checked_indices(X, n_major, n_minor)
    elif X.format == "coo":
        for positions, size in zip(X.coords, X.shape, strict=True):
            if len(positions) != len(X.data) or np.any((positions < 0) | (positions >= size)):
                raise _corrupt("a coordinate lies outside its shape")


def _as_csr(X: Any, dtype: Any, sort: bool) -> Matrix:
    check_sparse_structure(X)
    X = X.tocsr()
    indices, indptr, canonical = _checked_indices(X, *X.shape)
    clean = sp.csr_array(X.shape, dtype=dtype)
    # Assigned, because the constructor would scan and perhaps copy the indices again.
    clean.data = as_contiguous(X.data[: len(indices)], dtype)
    clean.indices, clean.indptr = indices, indptr
    if sort and not canonical:
        given = clean.data, indices, indptr
        clean.data, clean.indices, clean.indptr = *map(np.empty_like, given[:2]), indptr.copy()
        if not _copy_sorted(*given, clean.data, clean.indices):
            clean.has_sorted_indices = clean.has_canonical_format = False
            clean.sum_duplicates()
    return clean


def _checked_indices(X: Any, n_major: int, n_minor: int) -> tuple[Array, Array, bool]:
    dtype = np.result_type(X.indices, X.indptr, np.int32)
    indptr = as_contiguous(X.indptr, dtype)
    if dtype.kind != "i" or indptr.shape != (n_major + 1,) or indptr[0] != 0:
        raise _corrupt("indptr does not match its shape")
    if np.any(indptr[1:] < indptr[:-1]) or indptr[-1] > min(len(X.indices), len(X.data)):
        raise _corrupt("indptr decreases, or points past the stored values")
    indices = as_contiguous(X.indices[: indptr[-1]], dtype)
    outside, unordered = _scan_indices(indices, indptr, n_minor)
    if outside:
        raise _corrupt(f"an index lies outside 0 to {n_minor - 1}")
    return indices, indptr, not unordered


@Kernel
def _scan_indices(indices: Array, indptr: Array, limit: int) -> tuple[bool, bool]:
    """Return whether any index is out of range, and whether any row is unsorted or repeats one."""
    if not len(indices):
        return False, False
    low = high = indices[0]
    descents = 0
    for first in range(0, len(indptr) - 1, _SCAN_ROWS):  # The second loop reads from the cache.
        last = min(first + _SCAN_ROWS, len(indptr) - 1)
        start, stop = max(indptr[first], 1), max(indptr[last], 1)
        earlier, later = indices[start - 1 : stop - 1], indices[start:stop]
        for k in range(len(later)):
            low, high = min(low, later[k]), max(high, later[k])
            descents += later[k] <= earlier[k]
        for row in range(first, last):
            prefetch(indices, indptr[row] + len(later))  # It also keeps slow gathers out.
            if 0 < indptr[row] < indptr[row + 1]:
                descents -= indices[indptr[row]] <= indices[indptr[row] - 1]
    return low < 0 or high >= limit, descents > 0


@Kernel
def _copy_sorted(
    data: Array, indices: Array, indptr: Array, new_data: Output, new_indices: Output
) -> bool:
    """Put each entry at its rank in its row. Return whether that was possible for all rows.

    Text comes as short unsorted rows, on which comparing all pairs beats the mispredicted
    branches of a sort: SciPy's takes three times as long, which is several epochs.
    A row that is long, or repeats an index, is copied as it is.
    """
    all_sorted = True
    for row in range(len(indptr) - 1):
        start, stop = np.int64(indptr[row]), np.int64(indptr[row + 1])
        length, rank_sum = stop - start, 0
        for k in range(start, stop if length <= _LONGEST_RANKED else start):
            index, rank, first = indices[np.uint64(k)], 0, start
            while first < stop:
                rank += count_below(indices, first, stop - first, index)
                first += COUNTED
            place = np.uint64(start + rank)
            new_data[place], new_indices[place] = data[np.uint64(k)], index
            rank_sum += rank
        if 2 * rank_sum != length * (length - 1):
            all_sorted = False
            for k in range(start, stop):
                new_data[k], new_indices[k] = data[k], indices[k]
    return all_sorted


def _unsigned(indices: Array) -> Array:
    return indices.view(f"u{indices.itemsize}")


def _corrupt(fault: str) -> ValueError:
    return ValueError(f"The sparse matrix X is corrupt: {fault}. Rebuild it from valid indices.")


def refuse_non_finite(X: Matrix, names: Any = None) -> None:
    """Raise if X holds NaN or infinity. Passes reveal that by their results, then call this."""
    values = X.ravel() if isinstance(X, np.ndarray) else X.data
    for start in range(0, len(values), 1 << 22):
        found = start + np.flatnonzero(~np.isfinite(values[start : start + (1 << 22)]))
        if found.size:
            column = found[0] % X.shape[1] if isinstance(X, np.ndarray) else X.indices[found[0]]
            fault, cure = "infinity", "Drop or correct those rows."
            if np.isnan(values[found[0]]):
                fault = "NaN (a missing value)"
                cure = "Drop those rows, fill them in, or pass a data frame, which may have gaps."
            raise ValueError(f"X contains {fault} in {column_label(column, names)}. {cure}")


def column_label(column: int, names: Any) -> str:
    return f"column {column}" if names is None else f"column {names[column]!r}"
