"""Holding input to the columns that an estimator was fitted on."""

import warnings
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils.validation import validate_data

from fastsgd._design.blocks import Block
from fastsgd._design.column_matrix import ColumnMatrix
from fastsgd._input.frame_reader import reader_of
from fastsgd._input.frames import as_frame, column_names
from fastsgd._input.inputs import read_block
from fastsgd._input.levels import Levels, Survey, recoded


def read_checked(
    estimator: Any,
    X: Any,
    y: Any,
    sample_weight: Any,
    n_threads: int,
    reset: bool,
    survey: Survey | None = None,
    in_place: bool = False,
) -> Block:
    """Read rows. With ``reset`` the estimator notes their columns; else they must match.

    The levels that it notes are those of ``survey``, or else of these rows.
    """
    reader = None if isinstance(X, np.ndarray) else reader_of(X)
    if reset:
        note_levels(estimator, survey or (reader.survey() if reader else None))
    elif reader:
        check_columns(estimator, X, reset)  # A wrong name explains more than a wrong type.
    options = n_threads, levels_of(estimator), in_place
    block = read_block(reader or X, y, sample_weight, estimator._read_targets, *options)
    if reset or block.names is None:
        check_columns(estimator, block.X if block.names is None else X, reset)
    if reset or block.y.ndim > 1:
        _check_order(estimator, "y", column_names(y) if block.y.ndim > 1 else None, reset)
    return block


def levels_of(estimator: Any) -> Levels:
    coding = estimator.__dict__.get("_coding")
    return {} if coding is None else coding["levels"]


def note_levels(estimator: Any, survey: Survey | None) -> None:
    """Keep the levels as plain data. For a warm start, coefficients follow their levels."""
    old, levels = levels_of(estimator), {} if survey is None else survey.levels()
    vars(estimator).pop("_coding", None)
    if survey is None or not levels:
        return
    estimator._coding = {
        "levels": levels,
        "library": survey.library,
        "renamed": sorted(survey.renamed),
    }
    is_warm = getattr(estimator, "warm_start", False) and old.keys() == levels.keys()
    if is_warm and hasattr(estimator, "coef_") and len(survey.names) == estimator.n_features_in_:
        coef = estimator.coef_.toarray() if sp.issparse(estimator.coef_) else estimator.coef_
        estimator.coef_ = recoded(coef, old, levels, len(survey.names))


def survey_for_partial_fit(estimator: Any, X: Any, is_first: bool) -> Survey | None:
    """Return the levels that a first chunk declares. Warn of others in a later one."""
    known = levels_of(estimator)
    if not (is_first or known) or (reader := reader_of(X)) is None:
        return None
    if not is_first:
        check_columns(estimator, X, reset=False)
        for j, levels in known.items():
            if new := [value for value in reader.codes(j).present if value not in levels]:
                warnings.warn(
                    f"Column {reader.names[j]!r} of X has the level {new[0]!r}, which the model "
                    "has no coefficient for and will not learn. Declare all levels in the first "
                    "call to partial_fit, or use fit_stream.",
                    stacklevel=6,
                )
        return None
    survey = reader.survey()
    if undeclared := survey.values.keys() - survey.declared:
        raise ValueError(
            f"partial_fit cannot know all levels of column {reader.names[min(undeclared)]!r} from "
            "one chunk. Give the column a type that declares them, pandas.CategoricalDtype(levels) "
            "or polars.Enum(levels), or use fit_stream."
        )
    survey.missing = set(survey.values)  # A later chunk may have gaps.
    return survey


def check_columns(estimator: Any, X: Any, reset: bool) -> None:
    named, frame = "feature_names_in_" in estimator.__dict__, as_frame(X)
    X = X if frame is None else frame.to_native()
    is_plain = type(X) in (np.ndarray, ColumnMatrix) or sp.issparse(X)
    if not is_plain or named or not (reset or X.shape[1] == estimator.n_features_in_):
        validate_data(estimator, X, reset=reset, skip_check_array=True, y="no_validation")
    elif reset:
        estimator.n_features_in_ = X.shape[1]
    if reset or frame is not None:
        _check_order(estimator, "X", None if frame is None else frame.columns, reset)


def _check_order(estimator: Any, table: str, names: list[Any] | None, reset: bool) -> None:
    """Check column names of any type. scikit-learn checks only those of X, and only text."""
    field = f"_{table}_columns"
    given = None if names is None else list(map(str, names))
    if reset:
        vars(estimator).pop(field, None)
        if given is not None:
            setattr(estimator, field, given)
        return
    known = getattr(estimator, field, None)
    if known is None or given is None or given == known or len(given) != len(known):
        return
    name, expected = next(pair for pair in zip(given, known, strict=True) if pair[0] != pair[1])
    fault = f"{table} has the column {name} where it had {expected} during fit."
    if sorted(given) == sorted(known):
        raise ValueError(f"{fault} Columns must be in the same order as they were in fit.")
    warnings.warn(f"{fault} Columns are matched by position, not by name.", stacklevel=2)
