"""Dask arrays and frames as a source of blocks. Rows stay put; functions and models travel."""

import operator
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial, reduce
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import dask
import dask.array as da
import numpy as np

from fastsgd._design.blocks import Block
from fastsgd._input.dask_partitions import aligned_partitions, check_indexes, partitions
from fastsgd._input.frames import Frame, is_dask
from fastsgd._input.summary import Summaries
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import NO_VALUES

if TYPE_CHECKING:
    from fastsgd._input.reader import Reader

_FAN_IN = 8


class DaskSource:
    """Every `total` or `sweep` is one round of the scheduler."""

    in_memory = False

    def __init__(self, blocks: list[Any], steps: tuple[Callable[[Block], Block], ...] = ()) -> None:
        self._blocks, self._steps = blocks, steps

    @classmethod
    def of(cls, reader: "Reader", X: Any, y: Any, weights: Any) -> "DaskSource":
        """A ``reader`` without an encoding learns it, for a frame in a round of its own."""
        if y is None:
            raise ValueError("This estimator requires y to be passed, but the target y is None.")
        is_new, columns = reader.encoding is None, empty_like(X)
        parts = list(zip(*aligned_partitions(X, y=y, sample_weight=weights), strict=True))
        is_matrix = len(shape := np.shape(y)) == 2 and shape[1] > 1
        targets = reader.read_targets(np.zeros((1, shape[1]))) if is_matrix else NO_VALUES
        reader.hold_to_columns(columns, _meta(y) if is_dask(y) else y, targets)
        if is_new and reader.encoding.terms:
            seen = _total(_on_parts(_summaries, reader, parts))
            reader.encoding = reader.encoding.extended(seen)
            if reader.encoding.pairs:
                pairs = _total(_on_parts(_new_pairs, reader, parts))
                reader.encoding = reader.encoding.with_pairs(pairs)
        blocks = _on_parts(_read, reader, parts)
        # A cluster keeps the blocks, and rebuilds those of a lost worker. Other schedulers
        # would have to hold all of them in this process, so they read them again each round.
        if hasattr(getattr(dask.base.get_scheduler(), "__self__", None), "persist"):
            blocks = list(dask.persist(*blocks))
        return cls(blocks)

    def _map(self, function: Callable[[Block], Any]) -> list[Any]:
        job = dask.delayed([function, *self._steps], traverse=False)  # One copy for all tasks.
        return [dask.delayed(_run, pure=False)(job, block) for block in self._blocks]

    def total(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return _total(self._map(partial(_call, function, arguments)))

    def sweep(self, function: Callable[..., Any], state: Any, *arguments: Any) -> Any:
        results = dask.compute(*self._map(partial(_with_size, function, (state, *arguments))))
        return state.merged_with(*zip(*filter(None, results), strict=True))

    def transformed(self, function: Callable[..., Block], *arguments: Any) -> "DaskSource":
        return DaskSource(self._blocks, (*self._steps, partial(_call, function, arguments)))


def empty_like(X: Any) -> Any:
    """Return something in memory with the columns of X, and at most one row."""
    if X.ndim != 2:
        cure = "X[:, None]" if isinstance(X, da.Array) else "X.to_frame()"
        raise ValueError(
            f"Expected a 2D array or a frame as X, got {X.ndim}D. "
            f"Reshape it to rows and columns; for a single feature, pass {cure}."
        )
    if not isinstance(X, da.Array):
        return _meta(X)
    return np.zeros((1, X.shape[1]))


def _meta(data: Any) -> Any:
    return None if isinstance(data, da.Array) else dask.dataframe.utils.make_meta(data)


def map_rows(function: Callable[[Any], Array], X: Any, no_rows: Array) -> Any:
    """Return the lazy result of ``function`` on each partition. ``no_rows`` is an empty result.

    That for a frame is a series or a frame with its index, and stays in step with its rows. An
    array would not: Dask plans it apart, and may then cut or shuffle the rows in another way.
    """
    if not isinstance(X, da.Array):
        meta = _with_index(no_rows, _meta(X))
        return X.map_partitions(_Predictor(function, no_rows), meta=meta, enforce_metadata=False)
    predict = dask.delayed(_Predictor(function, no_rows), pure=False)
    results = zip(map(predict, partitions(X)), X.chunks[0], strict=True)
    return da.concatenate(
        [da.from_delayed(part, (n, *no_rows.shape[1:]), meta=no_rows) for part, n in results]
    )


class _Predictor:
    def __init__(self, function: Callable[[Any], Array], no_rows: Array) -> None:
        self._function, self._no_rows, self._token = function, no_rows, uuid4().hex

    def __dask_tokenize__(self) -> str:
        return self._token  # Dask would pickle and hash the model, at each step of its planning.

    def __call__(self, X: Any) -> Any:
        result = self._function(X) if X.shape[0] else self._no_rows
        return _with_index(result, X) if hasattr(X, "iloc") else result


def _with_index(values: Array, frame: Any) -> Any:
    import pandas as pd

    return (pd.Series if values.ndim == 1 else pd.DataFrame)(values, frame.index)


def _total(results: list[Any]) -> Any:
    while len(results) > 1:  # A fixed tree, so the bits do not depend on who runs what.
        groups = (results[k : k + _FAN_IN] for k in range(0, len(results), _FAN_IN))
        results = [dask.delayed(_sum, pure=False)(*group) for group in groups]
    if (total := results[0].compute()) is None:
        raise ValueError("X has no rows with a sample weight above zero.")
    return total


def _on_parts(function: Callable[..., Any], reader: "Reader", parts: list[Any]) -> list[Any]:
    job = dask.delayed([function, copy(reader)], traverse=False)  # One copy for all tasks.
    return [dask.delayed(_on_part, pure=False)(job, k, *part) for k, part in enumerate(parts)]


def _on_part(job: list[Any], index: int, X: Any, y: Any, weights: Any) -> Any:
    if X.shape[0] == 0 == np.shape(y)[0]:
        return None
    check_indexes(X=X, y=y, sample_weight=weights)
    function, reader = job
    frame, block = reader.rows(X, y, weights)
    return function(reader, frame, replace(block, index=index))


def _summaries(reader: "Reader", frame: Frame, block: Block) -> Summaries:
    return Summaries.of(frame, block.weights, reader.encoding.terms)


def _new_pairs(reader: "Reader", frame: Frame, block: Block) -> Any:
    return reader.encoding.new_pairs(frame)


def _read(reader: "Reader", frame: Frame | None, block: Block) -> Block | None:
    block = reader.filled(frame, block) if frame else block
    if block.is_weightless:
        block.refuse_non_finite()
        return None
    return block


def _run(job: list[Callable[[Block], Any]], block: Block | None) -> Any:
    if block is None:
        return None
    function, *steps = job
    with np.errstate(all="ignore"):
        for step in steps:
            block = step(block)
        return function(block)


def _call(function: Callable[..., Any], arguments: tuple[Any, ...], block: Block) -> Any:
    return function(block, *arguments)


def _with_size(function: Callable[..., Any], arguments: tuple[Any, ...], block: Block) -> Any:
    return function(block, *arguments), len(block.y)


def _sum(*results: Any) -> Any:
    present = [result for result in results if result is not None]
    with np.errstate(all="ignore"):
        return reduce(operator.add, present) if present else None
