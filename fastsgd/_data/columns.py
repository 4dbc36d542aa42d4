"""Holding input to the columns that an estimator was fitted on."""

from typing import Any

import numpy as np
from sklearn.utils.validation import validate_data

from fastsgd._data.blocks import Block
from fastsgd._data.inputs import column_names, read_block


def read_checked(
    estimator: Any, X: Any, y: Any, sample_weight: Any, n_threads: int, reset: bool
) -> Block:
    """Read rows. With ``reset`` the estimator notes their columns; else they must match."""
    if not (reset or isinstance(X, np.ndarray)) and column_names(X) is not None:
        check_columns(estimator, X, reset)  # A wrong name explains more than a wrong type.
    block = read_block(X, y, sample_weight, estimator._read_targets, n_threads)
    if reset or block.names is None:
        check_columns(estimator, block.X if block.names is None else X, reset)
    return block


def check_columns(estimator: Any, X: Any, reset: bool) -> None:
    named = "feature_names_in_" in estimator.__dict__
    if type(X) is not np.ndarray or named or not (reset or X.shape[1] == estimator.n_features_in_):
        validate_data(estimator, X, reset=reset, skip_check_array=True, y="no_validation")
    elif reset:
        estimator.n_features_in_ = X.shape[1]
