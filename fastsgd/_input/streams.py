"""Passes over chunks that never sit in memory together."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from typing import Any

from fastsgd._design.blocks import Block
from fastsgd._input.frame_reader import reader_of
from fastsgd._input.levels import Survey
from fastsgd._input.sketch import Sketch, Sketcher

_CURE = (
    "source() must return a fresh iterator over the same rows at every call; "
    "for data that changes or can be read only once, use partial_fit."
)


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
        self.survey: Survey | None = None  # It is set before any chunk is read.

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

    def _chunks(self) -> Iterator[Any]:
        for chunk in self._source():
            if not (isinstance(chunk, tuple | list) and len(chunk) in (2, 3)):
                raise ValueError("Each chunk must be a tuple (X, y) or (X, y, sample_weight).")
            if getattr(chunk[0], "shape", (1,))[:1] != (0,):
                yield chunk

    def _surveyed_chunks(self) -> Iterator[Any]:
        """Start the first pass, after one more to find the levels if a column may have any."""
        chunks = self._chunks()
        if (first := next(chunks, None)) is None:
            return chunks
        survey = (reader := reader_of(first[0])) and reader.survey(is_chunk=True)
        if not (survey and (survey.values or survey.missing)):
            return chain(iter([first]), chunks)
        for reader in filter(None, (reader_of(chunk[0]) for chunk in chunks)):
            survey += reader.survey(is_chunk=True)
        self.survey = survey
        return self._chunks()

    def _blocks(self) -> Any:
        sketch, index = Sketch.of_nothing(), 0
        for chunk in self._chunks() if self._first_pass else self._surveyed_chunks():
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
        elif self.survey and not sketch.n_rows:
            raise ValueError(f"The source was empty on its second pass. {_CURE}")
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
        f"one. {_CURE}"
    )
