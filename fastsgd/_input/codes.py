"""A column as its distinct values, and a code for each row.

Each library already keeps or makes such keys. narwhals has no view of them, and finding them
again through it takes five times as long.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from fastsgd._jit.compilation import Array

# A table with a place for each possible key beats a sort while it is at most this much longer.
_TABLE_GAIN = 16


class Codes(NamedTuple):
    """Row i holds ``values[codes[i]]``, and some row holds each value. None is a gap."""

    codes: Array
    values: list[Any]


def distinct(keys: Array, limit: int) -> tuple[Array, Array]:
    """Return the sorted distinct keys, which lie in ``range(limit)``, and each row's rank."""
    if limit > _TABLE_GAIN * len(keys):
        return np.unique(keys, return_inverse=True)
    seen = np.zeros(limit, bool)
    seen[keys] = True
    found = np.flatnonzero(seen)
    places = np.empty(limit, np.min_scalar_type(-len(found)))
    places[found] = np.arange(len(found))
    return found, keys.astype(places.dtype) if len(found) == limit else places.take(keys)


class _Keys(NamedTuple):
    keys: Array  # for each row; -1 for a gap
    limit: int  # All lie below it, but not all need occur.
    values_at: Callable[[Array], list[Any]]


def codes_of(series: Any, has_categories: bool) -> Codes:
    """Raises TypeError or NotImplementedError if the values cannot be told apart."""
    library, native = series.implementation, series.to_native()
    if library.is_pyarrow():
        keys, limit, values_at = _arrow_keys(native)
    elif library.is_polars():
        is_coded = has_categories or series.dtype in (nw.Categorical, nw.Enum)
        keys, limit, values_at = _polars_keys(native, is_coded)
    else:
        keys, limit, values_at = _pandas_keys(native.array, has_categories)
    found, codes = distinct(np.add(keys, 1, dtype=np.intp), limit + 1)
    values = [None] * int(found[0] == 0) + values_at(found[found > 0] - 1)
    hash(values[-1])  # Arrow gives a dict for an interval.
    return Codes(codes, values)


def _pandas_keys(array: Any, is_coded: bool) -> _Keys:
    keys, values = (array.codes, array.categories) if is_coded else array.factorize()
    return _Keys(keys, len(values), lambda found: values[found].tolist())


def _arrow_keys(column: Any) -> _Keys:
    import pyarrow as pa

    coded = column.dictionary_encode()  # The keys of its chunks may be too narrow for all values.
    coded = coded.cast(pa.dictionary(pa.int32(), coded.type.value_type)).combine_chunks()
    keys, values = coded.indices.fill_null(-1).to_numpy(), coded.dictionary
    return _Keys(keys, len(values), lambda found: values.take(found).to_pylist())


def _polars_keys(column: Any, is_coded: bool) -> _Keys:
    import polars as pl

    if column.null_count() == len(column):
        return _Keys(np.full(len(column), -1), 0, list)
    if is_coded:
        coded = column.to_physical()
    else:
        values = column.drop_nulls().unique()
        coded = column.replace_strict(values, pl.int_range(len(values), eager=True), default=None)
    keys = coded.cast(pl.Int32).fill_null(-1).to_numpy()
    rows = np.empty(keys.max() + 2, np.intp)  # A row that holds each key. The last is for gaps.
    rows[keys] = np.arange(len(keys))
    return _Keys(keys, len(rows), lambda found: column.gather(rows[found]).to_list())
