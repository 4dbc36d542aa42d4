"""Holding input to the columns that an estimator was fitted on."""

import warnings
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils.validation import validate_data

from fastsgd._data.blocks import Block
from fastsgd._data.frames import as_frame, column_names
from fastsgd._data.inputs import read_block


def read_checked(
    estimator: Any, X: Any, y: Any, sample_weight: Any, n_threads: int, reset: bool
) -> Block:
    """Read rows. With ``reset`` the estimator notes their columns; else they must match."""
    if not (reset or isinstance(X, np.ndarray)) and column_names(X) is not None:
        check_columns(estimator, X, reset)  # A wrong name explains more than a wrong type.
    block = read_block(X, y, sample_weight, estimator._read_targets, n_threads)
    if reset or block.names is None:
        check_columns(estimator, block.X if block.names is None else X, reset)
    if reset or block.y.ndim > 1:
        _check_order(estimator, "y", column_names(y) if block.y.ndim > 1 else None, reset)
    return block


def check_columns(estimator: Any, X: Any, reset: bool) -> None:
    named, frame = "feature_names_in_" in estimator.__dict__, as_frame(X)
    X = X if frame is None else frame.to_native()
    is_plain = type(X) is np.ndarray or sp.issparse(X)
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
