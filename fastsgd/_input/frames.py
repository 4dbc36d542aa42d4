"""Telling data frames from other input, and reading their columns."""

import warnings
from functools import cached_property
from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse as sp

from fastsgd._design.column_matrix import ColumnMatrix, Numbers, is_long
from fastsgd._input.codes import distinct
from fastsgd._input.columns import Column
from fastsgd._jit.compilation import Array

_COPIED_AT_ONCE = 1 << 20  # entries


def is_dask(data: Any) -> bool:
    return type(data).__module__.startswith("dask")  # xarray has the methods of Dask too.


def as_frame(data: Any) -> Any:
    """Return a narwhals frame, or None if the data is not a frame in memory."""
    if isinstance(data, (np.ndarray, list, sp.sparray, sp.spmatrix)) or is_dask(data):
        return None
    if hasattr(type(data), "to_struct_array"):
        return nw.from_arrow(data, backend="pyarrow")  # Narwhals does not know record batches.
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(
            "A lazy frame holds no rows yet. Collect it first, in polars with .collect(), "
            "or give its batches to fit_stream."
        )
    return frame if isinstance(frame, nw.DataFrame) else None


def without_dictionaries(data: Any) -> Any:
    """Spell out Arrow's dictionaries, whose nulls it would convert to their last value."""
    if not type(data).__module__.startswith("pyarrow"):
        return data
    if hasattr(data, "schema"):
        return type(data).from_arrays([*map(without_dictionaries, data.columns)], data.column_names)
    return data.cast(data.type.value_type) if hasattr(data.type, "index_type") else data


def column_names(data: Any) -> list[Any] | None:
    frame = as_frame(data)
    return None if frame is None else frame.columns


class Frame:
    """A narwhals frame that has rows and columns. With ``in_place``, a long one is not copied."""

    def __init__(self, frame: Any, in_place: bool) -> None:
        self._frame, self.native, self.names = frame, frame.to_native(), frame.columns
        self.n_rows, self.library, self.in_place = len(frame), frame.implementation.value, in_place
        self._columns: dict[int, Column] = {}
        self._pairs: dict[tuple[int, int], tuple[Array, Array, Array]] = {}

    @classmethod
    def of(cls, X: Any, in_place: bool = False) -> "Frame | None":
        frame = None if type(X) is np.ndarray else as_frame(X)
        return cls(frame, in_place) if frame is not None and min(frame.shape) else None

    def __getitem__(self, j: int) -> Column:
        if j not in self._columns:
            name = self.names[j]
            self._columns[j] = Column(self._frame.get_column(name), name, name in self._enums)
        return self._columns[j]

    @cached_property
    def _enums(self) -> set[str]:
        """The columns of a polars enum type. Asking for their types would cost all their levels."""
        if self.library != "polars":
            return set()
        import polars as pl

        return set(self.native.select(pl.col(pl.Enum)).columns)

    def pairs(self, j: int, k: int) -> tuple[Array, Array, Array]:
        """Return each distinct pair's codes in two columns, and the pair that each row holds."""
        if (j, k) not in self._pairs:
            (first, values), (second, others) = self[j].codes, self[k].codes
            keys = np.multiply(first, len(others), dtype=np.int64)
            keys += second
            found, codes = distinct(keys, len(values) * len(others))
            self._pairs[j, k] = *np.divmod(found, len(others)), codes
        return self._pairs[j, k]

    @cached_property
    def table(self) -> Array | ColumnMatrix | None:
        """All columns at once, with NaN in the gaps, if they have plain types of numbers.

        For a wide or short frame that is much faster than a column at a time.
        """
        if self._enums or (dtype := self._common_type()) is None:
            return None
        shape = self._frame.shape
        if self.in_place and is_long(*shape):
            return ColumnMatrix(
                [Numbers(j, self[j].numbers) for j in range(shape[1])], shape, dtype
            )
        table, step = np.empty(shape, dtype), max(_COPIED_AT_ONCE // shape[1], 256)
        for start in range(0, len(table), step):
            rows = self._frame if step >= len(table) else self._frame[start : start + step]
            is_pandas = self.library == "pandas"
            values = rows.to_native().to_numpy(dtype) if is_pandas else rows.to_numpy()
            table[start : start + step] = values
        return table

    def forget_table(self) -> None:
        vars(self).pop("table", None)

    def _common_type(self) -> Any:
        if self.library == "pandas":
            types = self.native.dtypes.tolist()
        else:
            types = [_NUMPY_TYPES.get(type(dtype)) for dtype in self._frame.schema.dtypes()]
        if not all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in types):
            return None
        return np.float32 if all(np.can_cast(one, np.float32) for one in set(types)) else np.float64


_NUMPY_TYPES = {
    getattr(nw, name): np.dtype(name.lower())
    for name in ("Float32", "Float64", *(f"{u}Int{n}" for u in ("", "U") for n in (8, 16, 32, 64)))
}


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
