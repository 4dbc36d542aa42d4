"""Cutting the targets and the weights at the same rows as a Dask X."""

import re
from bisect import bisect_left, bisect_right
from itertools import accumulate, pairwise, permutations
from typing import Any

import dask
import dask.array as da
import numpy as np

from fastsgd._input.frames import as_frame, is_dask

# The tasks that give out a shuffled frame. Those that reorder an array do so as they are told.
_SHUFFLES = "(disk|task|simple|p2p)shuffle|hashjoinp2p|shuffle-barrier"
_CURE = 'Pass columns of one Dask frame, as in fit(frame[features], frame["target"]).'


def _whole_rows(data: Any) -> Any:
    if not isinstance(data, da.Array) or data.ndim < 2 or data.numblocks[1] == 1:
        return data
    return data.rechunk({1: -1})


def partitions(data: Any) -> list[Any]:
    if isinstance(data, da.Array):
        return list(np.ravel(_whole_rows(data).to_delayed()))
    # Optimised apart, columns of one frame get other partitions, and after a shuffle other orders.
    return data.to_delayed(optimize_graph=False)


def aligned_partitions(X: Any, **columns: Any) -> list[list[Any]]:
    """Return the partitions of X, then the same rows of each other argument.

    Those may be Dask collections, data in memory, a number or None.
    """
    tables = {"X": X, **columns}
    _check_order_is_shared(tables)
    parts = {name: partitions(table) for name, table in tables.items() if is_dask(table)}
    (lengths,) = dask.compute({name: _lengths(tables[name], parts[name]) for name in parts})
    wanted, aligned = lengths["X"], []
    for name, table in tables.items():
        if table is None or np.isscalar(table):
            aligned.append([table] * len(wanted))
            continue
        as_frame(table)  # Refuses a lazy frame.
        given = lengths[name] if name in parts else [np.shape(table)[0]]
        if sum(given) != sum(wanted):
            raise ValueError(f"X has {sum(wanted)} rows, but {name} has {sum(given)}.")
        if name not in parts:
            pieces = (_rows(table, *span) for span in pairwise([0, *accumulate(wanted)]))
            aligned.append([dask.delayed(piece, traverse=False) for piece in pieces])
        else:
            aligned.append(parts[name] if given == wanted else _recut(parts[name], given, wanted))
    return aligned


def check_pairing(**tables: Any) -> None:
    """Refuse Dask targets or weights that may be out of step with an X in memory."""
    _check_order_is_shared(tables)
    indexed = {name: table for name, table in tables.items() if hasattr(table, "loc")}
    check_indexes(**dask.compute(indexed)[0])


def _check_order_is_shared(tables: dict[str, Any]) -> None:
    """After a shuffle, rows are in step only with others that come out of the same one."""
    given = {
        name: table for name, table in tables.items() if not (table is None or np.isscalar(table))
    }
    shuffles = {name: set(_tasks(table, _SHUFFLES)) for name, table in given.items()}
    for name in given:
        if shuffles[name] != shuffles["X"]:
            raise ValueError(
                f"The rows of X and {name} cannot be paired: Dask orders them anew after each "
                f"merge, shuffle or sort. {_CURE}"
            )
    for first, second in permutations(given, 2):
        both_have_index = hasattr(given[first], "loc") and hasattr(given[second], "loc")
        if not (both_have_index or _tasks(given[second], "frompandas")) and _was_sorted(
            given[first]
        ):
            raise ValueError(
                f"from_pandas sorts the rows of {first} by their index, and they cannot be paired "
                f"with those of {second} by that. Call reset_index(drop=True) before from_pandas, "
                f"or pass it sort=False. Or: {_CURE}"
            )


def _tasks(table: Any, pattern: str) -> dict[Any, Any]:
    """Return those of its tasks whose names have a pattern."""
    graph = table.__dask_graph__() if is_dask(table) else {}
    return {key: graph[key] for key in graph if re.search(pattern, str(key))}


def _was_sorted(table: Any) -> bool:
    """Whether it comes from a pandas object whose rows Dask put in another order."""
    if not is_dask(table):
        return False
    if isinstance(table, da.Array):
        # Only the pieces are left. An index that is in order, but no range, may have been sorted.
        pieces = (getattr(task, "value", task) for task in _tasks(table, "frompandas").values())
        indexes = [piece.index for piece in pieces if hasattr(piece, "iloc")]
        is_range = all(hasattr(index, "step") for index in indexes)
        return not is_range and all(index.is_monotonic_increasing for index in indexes)
    from dask.dataframe.dask_expr.io import FromPandas

    sources = table.expr.find_operations(FromPandas)
    return any(
        s.sort and not s.operand("frame")._data.index.is_monotonic_increasing for s in sources
    )


def check_indexes(**parts: Any) -> None:
    """Refuse the partitions of pandas objects that are to be paired, if their indexes differ."""
    indexes = [(name, part.index) for name, part in parts.items() if hasattr(part, "iloc")]
    for name, index in indexes[1:]:
        if not index.equals(indexes[0][1]):
            raise ValueError(
                f"{indexes[0][0]} and {name} have different indexes, so their rows may be out of "
                f"step. {_CURE} If the positions are right, pass {name}.values."
            )


def _lengths(table: Any, parts: list[Any]) -> list[Any]:
    """Return the number of rows in each partition, delayed if it must be counted."""
    if isinstance(table, da.Array) and not np.isnan(table.shape[0]):
        return list(table.chunks[0])
    return [dask.delayed(_count_rows)(part) for part in parts]


def _count_rows(part: Any) -> int:
    return part.shape[0]


def _recut(parts: list[Any], given: list[int], wanted: list[int]) -> list[Any]:
    edges, result = [0, *accumulate(given)], []
    for start, stop in pairwise([0, *accumulate(wanted)]):
        touched = range(bisect_right(edges, start) - 1, bisect_left(edges, stop))
        pieces = [
            dask.delayed(_rows)(parts[k], max(start - edges[k], 0), stop - edges[k])
            for k in touched
            if given[k]
        ]
        result.append(dask.delayed(_joined)(*pieces) if pieces else np.empty(0))
    return result


def _rows(table: Any, start: int, stop: int) -> Any:
    return getattr(table, "iloc", table)[start:stop]


def _joined(*pieces: Any) -> Any:
    """Concatenate in the pieces' own type, which keeps nullable integers exact and masks on."""
    if hasattr(pieces[0], "iloc"):
        import pandas as pd

        return pd.concat(pieces)
    return (
        np.ma.concatenate(pieces) if any(map(np.ma.is_masked, pieces)) else np.concatenate(pieces)
    )
