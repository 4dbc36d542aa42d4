"""Short cuts for a row or a few, where Python costs more than the arithmetic.

They take only input that is plainly fine, and give the bits of the general path.
Anything else, faulty or just unusual, is left to that path and its error messages.
"""

import math
import time
from operator import is_, itemgetter
from typing import Any

import numpy as np

from fastsgd._compilation import Array
from fastsgd._data.blocks import Block
from fastsgd._solvers.online.learner import LARGEST_VALUE, Overflow
from fastsgd._solvers.online.newton import Newton
from fastsgd._training.settings import CONSTRAINTS, Settings, refuse_column_options
from fastsgd.kernels._matrices import NO_VALUES

_FEW_ENTRIES = 1 << 12
_FIRST_ROW = np.zeros(1, np.int64)


def is_few_clean_rows(X: Any, fields: dict[str, Any]) -> bool:
    """Whether X is a small finite float64 array that fits the estimator with these fields."""
    return (
        type(X) is np.ndarray
        and X.shape[1:] == (fields.get("n_features_in_"),)
        and 0 < X.size <= _FEW_ENTRIES
        and X.dtype == np.float64
        and "feature_names_in_" not in fields
        and math.isfinite(np.vdot(X, X))
    )


class KeptSettings:
    """Settings with the parameters they came from. Checking those costs far more than a row."""

    def __init__(self, estimator: Any, seed: int | None) -> None:
        self.settings = Settings.of(estimator, seed)
        refuse_column_options(estimator, "partial_fit")
        self.row_learner: RowLearner | None = None
        self._read = itemgetter("loss", *CONSTRAINTS.keys() & vars(estimator).keys())
        self._parameters = self._read(vars(estimator))

    def are_current(self, fields: dict[str, Any]) -> bool:
        is_fitted = "_learner" in fields or "coef_" in fields
        return is_fitted and all(map(is_, self._read(fields), self._parameters))


class RowLearner:
    """Learns from one dense row with one target."""

    def __init__(self, settings: Settings, classes: Array | None) -> None:
        self._loss = settings.problem.loss.compiled
        self._lowest = -LARGEST_VALUE if settings.problem.loss.targets == "real" else 0.0
        self._classes = None if classes is None else classes.tolist()
        labels = self._classes or []
        codes = [-1, 1] if len(labels) == 2 else range(len(labels))
        self._codes = {
            label: np.full((1, 1), float(c)) for label, c in zip(labels, codes, strict=True)
        }

    def learn(self, estimator: Any, X: Any, y: Any, classes: Any) -> bool:
        """Update the estimator and return True, or change nothing."""
        started, target = time.perf_counter(), self._target(y)
        if target is None or not is_few_clean_rows(X, estimator.__dict__):
            return False
        if classes is not None and np.asarray(classes).tolist() != self._classes:
            return False
        if not (len(X) == 1 and X.flags.aligned):
            return False
        return self._step(estimator, np.ascontiguousarray(X), target, started)

    def _target(self, y: Any) -> Array | None:
        """Return y as `encode` would, in a matrix, or None if it is in doubt."""
        if type(y) is not np.ndarray or y.shape != (1,) or y.dtype.kind not in "biufU":
            return None
        value = y.item()
        if self._classes is not None:
            return self._codes.get(value)
        is_valid = type(value) is not str and self._lowest < value < LARGEST_VALUE
        return np.asarray(y, np.float64)[None] if is_valid else None

    def _step(self, estimator: Any, X: Array, target: Array, started: float) -> bool:
        if not estimator._model_is_learners():
            return False
        try:
            learner, loss = estimator._learner.learn(
                Block(X, target, NO_VALUES), _FIRST_ROW, self._loss
            )
        except Overflow:
            return False
        estimator._publish_learner(learner, 1, loss, time.perf_counter() - started)
        return True


def row_learner_for(estimator: Any, settings: Settings) -> RowLearner | None:
    """Return a short cut if that is all the estimator needs, judged just after a chunk."""
    classes = getattr(estimator, "classes_", None)
    plain = len(estimator.intercept_) == 1 if classes is None else estimator.class_weight is None
    if plain and not estimator.verbose and isinstance(vars(estimator).get("_learner"), Newton):
        return RowLearner(settings, classes)
    return None
