"""Passes over chunks that never sit in memory together."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from fastsgd._data.blocks import Block


class Passes:
    """Each call starts a pass over ``source()``, reading one chunk ahead on another thread."""

    def __init__(self, source: Callable[[], Iterable[Any]], read: Callable[..., Block]) -> None:
        if not callable(source):
            raise TypeError(
                "source must be a function that returns a fresh iterator of chunks for each pass. "
                "For a list of chunks, pass lambda: chunks."
            )
        self._source, self._read = source, read
        self._n_rows: int | None = None

    def __call__(self) -> Iterator[Block]:
        blocks = self._blocks()
        # One thread opens, reads and closes the source, as database cursors demand.
        reader = ThreadPoolExecutor(1, thread_name_prefix="fastsgd-reader")
        try:
            upcoming = reader.submit(next, blocks, None)
            while (block := upcoming.result()) is not None:
                upcoming = reader.submit(next, blocks, None)
                yield block
        finally:
            reader.submit(blocks.close)
            reader.shutdown(wait=False)

    def _blocks(self) -> Any:
        n_rows = index = 0
        for chunk in self._source():
            if not (isinstance(chunk, tuple | list) and len(chunk) in (2, 3)):
                raise ValueError("Each chunk must be a tuple (X, y) or (X, y, sample_weight).")
            if getattr(chunk[0], "shape", (1,))[:1] == (0,):
                continue
            block = self._read(*chunk)
            if block.is_weightless:
                block.refuse_non_finite()
                continue
            # Copied, because the source may refill the same buffers while this chunk trains.
            X, y, weights = block.X.copy(), block.y.copy(), block.weights.copy()
            yield replace(block, X=X, y=y, weights=weights, index=index)
            n_rows, index = n_rows + len(y), index + 1
        self._check_length(n_rows)

    def _check_length(self, n_rows: int) -> None:
        if self._n_rows is None and not n_rows:
            raise ValueError("The source is empty: it gave no rows with a weight above zero.")
        if self._n_rows not in (None, n_rows):
            found = f"gave {n_rows} rows" if n_rows else "was empty"
            raise ValueError(
                f"The source gave {self._n_rows} rows on its first pass, but {found} on a later "
                "one. source() must return a fresh iterator over the same rows at every call; "
                "for data that can be read only once, use partial_fit."
            )
        self._n_rows = n_rows
