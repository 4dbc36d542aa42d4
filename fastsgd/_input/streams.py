"""Passes over chunks that never sit in memory together."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fastsgd._design.blocks import Block
from fastsgd._input.frames import Frame
from fastsgd._input.sketch import Sketch, Sketcher
from fastsgd._input.summary import Summaries
from fastsgd._jit.threads import Worker

if TYPE_CHECKING:
    from fastsgd._input.reader import Reader

_CURE = (
    "source() must return a fresh iterator over the same rows at every call; "
    "for data that changes or can be read only once, use partial_fit."
)


class Passes:
    """Each call starts a pass over ``source()``, reading one chunk ahead on another thread."""

    def __init__(self, source: Callable[[], Iterable[Any]], reader: "Reader") -> None:
        if not callable(source):
            raise TypeError(
                "source must be a function that returns a fresh iterator of chunks for each pass. "
                "For a list of chunks, pass lambda: chunks."
            )
        self._source, self._reader, self._sketcher = source, reader, Sketcher()
        self._expected: Sketch | None = None  # None until the first pass is over

    def __call__(self) -> Iterator[Block]:
        blocks = self._blocks()
        # One thread opens, reads and closes the source, as database cursors demand.
        thread = Worker("fastsgd-reader")
        try:
            upcoming = thread.submit(next, blocks, None)
            while (block := upcoming.result()) is not None:
                upcoming = thread.submit(next, blocks, None)
                yield block
        finally:
            thread.submit(blocks.close)
            thread.close()

    def _chunks(self) -> Iterator[tuple[Frame | None, Block]]:
        for chunk in self._source():
            if not (isinstance(chunk, tuple | list) and len(chunk) in (2, 3)):
                raise ValueError("Each chunk must be a tuple (X, y) or (X, y, sample_weight).")
            if getattr(chunk[0], "shape", (1,))[:1] != (0,):
                yield self._reader.checked(chunk[0], chunk[1], chunk[2] if chunk[2:] else None)

    def _blocks(self) -> Any:
        reader, sketch, index, seen = self._reader, Sketch.of_nothing(), 0, None
        for frame, block in self._chunks():
            if frame and self._expected is None and reader.encoding.terms:
                more = Summaries.of(frame, block.weights, reader.encoding.terms)
                seen = seen + more if seen else more
            elif frame:
                block = reader.filled(frame, block)
            # Copied, because the source may refill the same buffers while this chunk trains.
            block, projections = self._sketcher.copy_and_project(block)
            if not block.is_weightless:
                yield replace(block, index=index)
                index += 1
            sketch += self._sketcher.sketch(block, projections)
        if self._expected is not None:
            _check_same_rows(self._expected, sketch)
        elif not index:
            raise ValueError("The source is empty: it gave no rows with a weight above zero.")
        if seen:
            self._learn_encoding(seen)
        if self._expected is None or self._expected.lacks_columns:
            self._expected = sketch

    def _learn_encoding(self, seen: Summaries) -> None:
        """Pairs of levels take a pass of their own, since the levels must be known first."""
        encoding = self._reader.encoding = self._reader.encoding.extended(seen)
        if encoding.pairs:
            chunks = (encoding.new_pairs(frame) for frame, _ in self._chunks() if frame)
            if (pairs := next(chunks, None)) is None:
                raise ValueError(f"The source was empty on its second pass. {_CURE}")
            self._reader.encoding = encoding.with_pairs(sum(chunks, pairs))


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
