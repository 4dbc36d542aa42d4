"""Telling data frames from other input."""

import warnings
from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse as sp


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
