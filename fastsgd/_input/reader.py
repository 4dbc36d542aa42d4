"""The one way in for rows: it learns their encoding, or holds them to a known one."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from fastsgd._design.blocks import Block
from fastsgd._design.sources import MemorySource, Source, StreamSource
from fastsgd._input.encoding import Encoding, SourceNames
from fastsgd._input.frames import Frame, as_frame, column_names, is_dask, warn_if_rows_are_reordered
from fastsgd._input.inputs import read_array, read_weights
from fastsgd._input.interactions import stated_pairs
from fastsgd._input.streams import Passes
from fastsgd._input.summary import Summaries
from fastsgd._input.terms import Blank
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import Matrix, as_matrix


@dataclass
class Reader:
    """``owner`` names the estimator in messages. Without an ``encoding``, the first rows set it."""

    owner: str
    read_targets: Callable[[Any], Array]
    n_threads: int = 1
    interactions: Any = None
    encoding: Any = None

    def source(self, X: Any, y: Any, sample_weight: Any, in_place: bool = False) -> Source:
        """Read a whole table, in memory or on Dask."""
        if is_dask(X):
            from fastsgd._input.dask_source import DaskSource

            return DaskSource.of(self, X, y, sample_weight)
        block = self.block(X, y, sample_weight, self.encoding is None, in_place)
        if block.is_weightless:
            raise ValueError("Sample weights must contain at least one non-zero number.")
        return MemorySource(block)

    def stream(self, source: Callable[[], Iterable[Any]]) -> Source:
        """The first pass learns the encoding. Of frames, it gives only targets and weights."""
        return StreamSource(Passes(source, self))

    def chunk(self, X: Any, y: Any, sample_weight: Any) -> Block:
        """Read the rows of one call of `partial_fit`. The encoding grows to serve them."""
        if is_dask(X):
            raise TypeError("partial_fit takes rows in memory. Give Dask data to fit.")
        if (
            self.encoding
            and stated_pairs(self.interactions, self.encoding.names) != self.encoding.pairs
        ):
            raise ValueError(
                "interactions has changed since the model was fitted. Set it back, or start over "
                "with fit."
            )
        return self.block(X, y, sample_weight, learns=True)

    def block(
        self, X: Any, y: Any, sample_weight: Any, learns: bool = False, in_place: bool = False
    ) -> Block:
        """Check everything but the finiteness of X, which the first pass reveals for free."""
        frame, block = self.checked(X, y, sample_weight, in_place)
        if frame is None:
            return block
        if learns and self.encoding.terms:
            encoding = self.encoding.extended(
                Summaries.of(frame, block.weights, self.encoding.terms)
            )
            if encoding.pairs:
                encoding = encoding.with_pairs(encoding.new_pairs(frame))
            self.encoding = (
                encoding if encoding.library else replace(encoding, library=frame.library)
            )
        return self.filled(frame, block)

    def checked(
        self, X: Any, y: Any, sample_weight: Any, in_place: bool = False
    ) -> tuple[Frame | None, Block]:
        """Return the `rows`, held to the columns of earlier ones."""
        frame, block = self.rows(X, y, sample_weight, in_place)
        if type(y) is not np.ndarray or sample_weight is not None:
            if is_dask(y) or is_dask(sample_weight):
                from fastsgd._input.dask_partitions import check_pairing

                check_pairing(X=X, y=y, sample_weight=sample_weight)
            warn_if_rows_are_reordered(X=X, y=y, sample_weight=sample_weight)
        self.hold_to_columns(block.X if frame is None else frame.native, y, block.y)
        return frame, block

    def rows(
        self, X: Any, y: Any, sample_weight: Any, in_place: bool = False
    ) -> tuple[Frame | None, Block]:
        """Return a frame and a block that still lacks its columns, or None and a whole block."""
        if y is None:
            raise ValueError("This estimator requires y to be passed, but the target y is None.")
        frame = Frame.of(X, in_place)
        matrix = np.empty((frame.n_rows, 0)) if frame else read_array(X, in_place)
        targets = self.read_targets(y)
        if len(targets) != matrix.shape[0]:
            raise ValueError(
                f"Found input variables with inconsistent numbers of samples: X has "
                f"{matrix.shape[0]} rows and y has {len(targets)}. Give one target for each row."
            )
        matrix = as_matrix(matrix) if isinstance(matrix, np.ndarray) else matrix
        weights = read_weights(sample_weight, len(targets))
        return frame, Block(matrix, targets, weights, n_threads=self.n_threads)

    def filled(self, frame: Frame, block: Block) -> Block:
        block.X, block.names = frame_features(frame, self.encoding)
        block.number_columns = self.encoding.number_columns
        return block

    def hold_to_columns(self, X: Any, y: Any, targets: Any) -> None:
        """Note the columns of X and y if these are the first rows, and else check them."""
        target_names = _as_text(column_names(y)) if targets.ndim > 1 else None
        if self.encoding is not None:
            check_columns(self.owner, self.encoding, X)
            _check_order("y", target_names, self.encoding.target_names)
            return
        form = None if not sp.issparse(targets) else "sparse" if sp.issparse(y) else "dense"
        if (frame := as_frame(X)) is None:
            stated_pairs(self.interactions, None)
            self.encoding = Encoding(X.shape[1], None, False, target_names, form)
            return
        names = _as_text(frame.columns)
        if names != frame.columns:
            validate_data(BaseEstimator(), X, skip_check_array=True)  # It refuses a mix with text.
        self.encoding = Encoding(
            frame.shape[1],
            names,
            names == frame.columns,
            target_names,
            form,
            frame.implementation.value,
            terms=[Blank()] * frame.shape[1],
            pairs=stated_pairs(self.interactions, names),
        )


def frame_features(frame: Frame, encoding: Encoding) -> tuple[Matrix, Any]:
    """Return the matrix, and the names of its columns for error messages."""
    return encoding.matrix(frame), frame.names if encoding.is_plain else SourceNames(encoding)


def read_features(X: Any, in_place: bool = False) -> Matrix:
    """Return X as a fit on it alone would see it."""
    reader = Reader("", np.asarray)
    return reader.block(X, np.zeros(np.shape(X)[:1]), None, True, in_place).X


def check_columns(owner: str, encoding: Encoding, X: Any) -> None:
    """Hold X to the number, names and order of the columns, with scikit-learn's messages."""
    if (frame := as_frame(X)) is None:
        if encoding.takes_arrays and X.shape[1] == encoding.n_columns:
            return
        if not encoding.is_plain:
            raise ValueError(
                "The model was fitted on a frame with categories, dates, gaps or interactions, so "
                f"X must be a frame with the same columns; got {type(X).__name__}."
            )
    elif encoding.has_text_names and frame.columns == encoding.names:
        return
    notes = _class_named(owner)()
    notes.n_features_in_ = encoding.n_columns
    if encoding.has_text_names:
        notes.feature_names_in_ = np.array(encoding.names, object)
    validate_data(
        notes, frame.to_native() if frame is not None else X, reset=False, skip_check_array=True
    )
    _check_order("X", None if frame is None else _as_text(frame.columns), encoding.names)


@cache
def _class_named(name: str) -> type:
    return type(name, (BaseEstimator,), {})


def _as_text(names: list[Any] | None) -> list[str] | None:
    return None if names is None else list(map(str, names))


def _check_order(table: str, given: list[str] | None, known: list[str] | None) -> None:
    """Check column names of any type. scikit-learn checks only those of X, and only text."""
    if known is None or given is None or given == known or len(given) != len(known):
        return
    name, expected = next(pair for pair in zip(given, known, strict=True) if pair[0] != pair[1])
    fault = f"{table} has the column {name} where it had {expected} during fit."
    if sorted(given) == sorted(known):
        raise ValueError(f"{fault} Columns must be in the same order as they were in fit.")
    warnings.warn(f"{fault} Columns are matched by position, not by name.", stacklevel=2)
