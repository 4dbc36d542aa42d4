"""Passes over chunks that never sit in memory together."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from fastsgd._data.blocks import Block
from fastsgd._data.sketch import Sketch, Sketcher


class Passes:
    """Each call starts a pass over ``source()``, reading one chunk ahead on another thread."""

    def __init__(self, source: Callable[[], Iterable[Any]], read: Callable[..., Block]) -> None:
        if not callable(source):
            raise TypeError(
                "source must be a function that returns a fresh iterator of chunks for each pass. "
                "For a list of chunks, pass lambda: chunks."
            )
        self._source, self._read = source, read
        self._sketcher: Sketcher | None = None
        self._first_pass: Sketch | None = None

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
        sketch, index = Sketch.of_nothing(), 0
        for chunk in self._source():
            if not (isinstance(chunk, tuple | list) and len(chunk) in (2, 3)):
                raise ValueError("Each chunk must be a tuple (X, y) or (X, y, sample_weight).")
            if getattr(chunk[0], "shape", (1,))[:1] == (0,):
                continue
            block = self._read(*chunk)
            self._sketcher = self._sketcher or Sketcher(block)
            # Copied, because the source may refill the same buffers while this chunk trains.
            block, projections = self._sketcher.copy_and_project(block)
            if not block.is_weightless:
                yield replace(block, index=index)
                index += 1
            sketch += self._sketcher.sketch(block, projections)
        if self._first_pass is not None:
            _check_same_rows(self._first_pass, sketch)
        elif index:
            self._first_pass = sketch
        else:
            raise ValueError("The source is empty: it gave no rows with a weight above zero.")


def _check_same_rows(first: Sketch, later: Sketch) -> None:
    if later.n_rows != first.n_rows:
        found = f"gave {later.n_rows} rows" if later.n_rows else "was empty"
    elif first.differs_from(later):
        found = "gave other values"
    else:
        return
    raise ValueError(
        f"The source gave {first.n_rows} rows on its first pass, but {found} on a later "
        "one. source() must return a fresh iterator over the same rows at every call; "
        "for data that changes or can be read only once, use partial_fit."
    )
