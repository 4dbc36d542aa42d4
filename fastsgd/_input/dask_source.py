"""Dask arrays and frames as a source of blocks. Rows stay put; functions and models travel."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import dask
import dask.array as da
import numpy as np

from fastsgd._design.blocks import Block
from fastsgd._input.dask_partitions import aligned_partitions, partitions, whole_rows
from fastsgd._input.frame_reader import reader_of
from fastsgd._input.inputs import read_block
from fastsgd._input.levels import Levels, Survey
from fastsgd._jit.compilation import Array

_FAN_IN = 8


class DaskSource:
    """Every `total` or `sweep` is one round of the scheduler."""

    in_memory = False

    def __init__(self, blocks: list[Any], steps: tuple[Callable[[Block], Block], ...] = ()) -> None:
        self._blocks, self._steps = blocks, steps

    @classmethod
    def of(
        cls, X: Any, y: Any, weights: Any, read_targets: Any, n_threads: int, levels: Levels
    ) -> "DaskSource":
        if y is None:
            raise ValueError("This estimator requires y to be passed, but the target y is None.")
        parts = zip(*aligned_partitions(X, y=y, sample_weight=weights), strict=True)
        read = dask.delayed(partial(_read, read_targets, n_threads, levels), pure=False)
        blocks = [read(index, *part) for index, part in enumerate(parts)]
        # A cluster keeps the blocks, and rebuilds those of a lost worker. Other schedulers
        # would have to hold all of them in this process, so they read them again each round.
        if hasattr(getattr(dask.base.get_scheduler(), "__self__", None), "persist"):
            blocks = list(dask.persist(*blocks))
        return cls(blocks)

    def _map(self, function: Callable[[Block], Any]) -> list[Any]:
        job = dask.delayed([function, *self._steps], traverse=False)  # One copy for all tasks.
        return [dask.delayed(_run, pure=False)(job, block) for block in self._blocks]

    def total(self, function: Callable[..., Any], *arguments: Any) -> Any:
        results = self._map(partial(_call, function, arguments))
        while len(results) > 1:  # A fixed tree, so the bits do not depend on who runs what.
            groups = (results[k : k + _FAN_IN] for k in range(0, len(results), _FAN_IN))
            results = [dask.delayed(_sum, pure=False)(*group) for group in groups]
        total = results[0].compute()
        if total is None:
            raise ValueError("X has no rows with a sample weight above zero.")
        return total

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
        return dask.dataframe.utils.make_meta(X)
    return np.zeros((1, X.shape[1]))


def survey_of(X: Any) -> Survey | None:
    """Find the levels of all partitions, in a round of their own, if a column may have any."""
    if isinstance(X, da.Array) or all(dtype.kind in "biufmM" for dtype in X.dtypes):
        return None
    surveys = list(filter(None, dask.compute(*map(dask.delayed(_survey), partitions(X)))))
    return reduce(operator.iadd, surveys) if surveys else None


def _survey(part: Any) -> Survey | None:
    reader = reader_of(part)
    return reader.survey(is_chunk=True) if reader else None


def map_rows(function: Callable[[Any], Array], X: Any, no_rows: Array) -> Any:
    """Return the lazy array of ``function`` on each partition. ``no_rows`` is an empty result."""
    X = whole_rows(X)
    job = dask.delayed([function, no_rows], traverse=False)
    parts = partitions(X)
    lengths = X.chunks[0] if isinstance(X, da.Array) else [np.nan] * len(parts)
    results = (dask.delayed(_predict, pure=False)(job, part) for part in parts)
    return da.concatenate(
        [
            da.from_delayed(result, (length, *no_rows.shape[1:]), meta=no_rows)
            for result, length in zip(results, lengths, strict=True)
        ]
    )


def _read(
    read_targets: Any, n_threads: int, levels: Levels, index: int, X: Any, y: Any, weights: Any
) -> Any:
    if X.shape[0] == 0 == len(y):
        return None
    block = read_block(X, y, weights, read_targets, n_threads, levels)
    if block.is_weightless:
        block.refuse_non_finite()
        return None
    return replace(block, index=index)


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


def _predict(job: list[Any], X: Any) -> Array:
    function, no_rows = job
    return function(X) if X.shape[0] else no_rows
