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
from fastsgd._design.column_matrix import ColumnMatrix
from fastsgd._design.sources import MemorySource, Source, StreamSource
from fastsgd._input.encoding import Encoding
from fastsgd._input.frame_reader import reader_of
from fastsgd._input.frames import as_frame, column_names, is_dask
from fastsgd._input.inputs import read_block
from fastsgd._input.levels import Survey
from fastsgd._input.streams import Passes
from fastsgd._jit.compilation import Array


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
            from fastsgd._input.dask_source import DaskSource, empty_like, survey_of

            columns = empty_like(X)
            if self.encoding is None:
                self.encoding = _encoding_of(columns, survey_of(X))
                if len(shape := getattr(y, "shape", ())) == 2 and shape[1] > 1:
                    self.encoding = replace(self.encoding, label_matrix="dense")
            check_columns(self.owner, self.encoding, columns)
            options = self.read_targets, self.n_threads, self.encoding.levels
            return DaskSource.of(X, y, sample_weight, *options)
        block = self._block(X, y, sample_weight, None, in_place)
        if block.is_weightless:
            raise ValueError("Sample weights must contain at least one non-zero number.")
        return MemorySource(block)

    def stream(self, source: Callable[[], Iterable[Any]]) -> Source:
        """The encoding is known after the first pass."""
        passes: Passes = Passes(source, lambda X, y, s=None: self._block(X, y, s, passes.survey))
        return StreamSource(passes)

    def chunk(self, X: Any, y: Any, sample_weight: Any) -> Block:
        """Read the rows of one call of `partial_fit`."""
        if is_dask(X):
            raise TypeError("partial_fit takes rows in memory. Give Dask data to fit.")
        return self._block(X, y, sample_weight, self._declared_levels(X))

    def _block(
        self, X: Any, y: Any, sample_weight: Any, survey: Survey | None, in_place: bool = False
    ) -> Block:
        frame = None if isinstance(X, np.ndarray) else reader_of(X)
        if self.encoding is None:
            survey = survey or (frame.survey() if frame else None)
            levels = survey.levels() if survey else {}
        else:
            levels = self.encoding.levels
            if frame:  # A wrong name explains more than a wrong type.
                check_columns(self.owner, self.encoding, X)
        options = self.read_targets, self.n_threads, levels, in_place
        block = read_block(frame or X, y, sample_weight, *options)
        target_names = _as_text(column_names(y)) if block.y.ndim > 1 else None
        if self.encoding is None:
            encoding = _encoding_of(X if frame else block.X, survey)
            self.encoding = replace(
                encoding, target_names=target_names, label_matrix=_form(y, block.y)
            )
        elif not frame:
            check_columns(self.owner, self.encoding, block.X)
        _check_order("y", target_names, self.encoding.target_names)
        return block

    def _declared_levels(self, X: Any) -> Survey | None:
        """Return the levels that a first chunk declares. Warn of others in a later one."""
        if (self.encoding and not self.encoding.levels) or (frame := reader_of(X)) is None:
            return None
        if self.encoding:
            check_columns(self.owner, self.encoding, X)
            for j, levels in self.encoding.levels.items():
                if new := [value for value in frame.codes(j).present if value not in levels]:
                    warnings.warn(
                        f"Column {frame.names[j]!r} of X has the level {new[0]!r}, which the model "
                        "has no coefficient for and will not learn. Declare all levels in the "
                        "first call to partial_fit, or use fit_stream.",
                        stacklevel=6,
                    )
            return None
        survey = frame.survey()
        if undeclared := survey.values.keys() - survey.declared:
            raise ValueError(
                f"partial_fit cannot know all levels of column {frame.names[min(undeclared)]!r} "
                "from one chunk. Give the column a type that declares them, "
                "pandas.CategoricalDtype(levels) or polars.Enum(levels), or use fit_stream."
            )
        survey.missing = set(survey.values)  # A later chunk may have gaps.
        return survey


def _form(y: Any, targets: Any) -> str | None:
    return None if not sp.issparse(targets) else "sparse" if sp.issparse(y) else "dense"


def _encoding_of(X: Any, survey: Survey | None) -> Encoding:
    if (frame := as_frame(X)) is None:
        return Encoding(X.shape[1])
    notes = BaseEstimator()
    validate_data(notes, frame.to_native(), skip_check_array=True)
    encoding = Encoding(
        frame.shape[1], _as_text(frame.columns), hasattr(notes, "feature_names_in_")
    )
    if survey is None or not (levels := survey.levels()):
        return encoding
    return replace(encoding, levels=levels, library=survey.library, renamed=sorted(survey.renamed))


def check_columns(owner: str, encoding: Encoding, X: Any) -> None:
    """Hold X to the number, names and order of the columns, with scikit-learn's messages."""
    is_plain = type(X) in (np.ndarray, ColumnMatrix) or sp.issparse(X)
    if is_plain and not encoding.has_text_names and X.shape[1] == encoding.n_columns:
        return
    notes, frame = _class_named(owner)(), as_frame(X)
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
