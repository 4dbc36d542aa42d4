"""How solvers reach rows: one table in memory, or a stream of chunks."""

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, Protocol

from fastsgd._design.blocks import Block, coalesced


class Source(Protocol):
    """Blocks of rows in memory, in a stream or on a cluster."""

    in_memory: bool

    def total(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return the sum of ``function(block, *arguments)`` over the blocks."""

    def sweep(self, function: Callable[..., Any], state: Any, *arguments: Any) -> Any:
        """Pass a state through ``function(block, state, *arguments)`` for each block.

        Blocks may also run at once from the same state, and be joined by its ``merged_with``.
        """

    def transformed(self, function: Callable[..., Any], *arguments: Any) -> "Source":
        """Return the source of the ``function(block, *arguments)``: blocks, or tables."""


class MemorySource:
    in_memory = True

    def __init__(self, block: Any) -> None:
        self.block = block

    def total(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self.block, *arguments)

    def sweep(self, function: Callable[..., Any], state: Any, *arguments: Any) -> Any:
        return function(self.block, state, *arguments)

    def transformed(self, function: Callable[..., Any], *arguments: Any) -> "MemorySource":
        return MemorySource(function(self.block, *arguments))


class StreamSource:
    """``blocks()`` starts a pass. It must yield at least one block, or raise."""

    in_memory = False

    def __init__(self, blocks: Callable[[], Iterable[Block]]) -> None:
        self._blocks = blocks

    def total(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return reduce(operator.add, (function(block, *arguments) for block in self._blocks()))

    def sweep(self, function: Callable[..., Any], state: Any, *arguments: Any) -> Any:
        for block in self._blocks():
            state = function(block, state, *arguments)
        return state

    def transformed(self, function: Callable[..., Any], *arguments: Any) -> "StreamSource":
        return StreamSource(lambda: (function(block, *arguments) for block in self._blocks()))

    def coalesced(self) -> "StreamSource":
        return StreamSource(lambda: coalesced(self._blocks()))
