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
from fastsgd._objective.problem import Problem
from fastsgd._solvers.online import online_rule
from fastsgd._training.history import FIELDS
from fastsgd._training.resumption import fingerprint
from fastsgd._training.settings import CONSTRAINTS, Settings
from fastsgd.kernels._matrices import NO_VALUES
from fastsgd.kernels._online_newton import online_newton

_FEW_ENTRIES = 1 << 12
_FIRST_ROW = np.zeros(1, np.int64)
_SIGNS = {True: np.ones(1), False: -np.ones(1)}


def is_few_clean_rows(X: Any, fields: dict[str, Any]) -> bool:
    """Whether X is a small finite float64 array that fits the estimator with these fields."""
    return (
        type(X) is np.ndarray
        and X.shape[1:] == (fields.get("n_features_in_"),)
        and 0 < X.size <= _FEW_ENTRIES
        and X.dtype == np.float64
        and type(fields.get("coef_")) is np.ndarray
        and "feature_names_in_" not in fields
        and math.isfinite(np.vdot(X, X))
    )


class KeptSettings:
    """Settings with the parameters they came from. Checking those costs far more than a row."""

    def __init__(self, estimator: Any, seed: int | None) -> None:
        self.settings = Settings.of(estimator, seed)
        self.row_learner: RowLearner | None = None
        self._read = itemgetter("loss", *CONSTRAINTS.keys() & vars(estimator).keys())
        self._parameters = self._read(vars(estimator))

    def are_current(self, fields: dict[str, Any]) -> bool:
        return "coef_" in fields and all(map(is_, self._read(fields), self._parameters))


class RowLearner:
    """One online Newton step for each output."""

    def __init__(self, problem: Problem, classes: Array | None) -> None:
        self._problem, self._loss, self._rule = problem, problem.loss.compiled, online_rule(problem)
        self._classes = None if classes is None else classes.tolist()

    @classmethod
    def if_suited(cls, estimator: Any, problem: Problem) -> "RowLearner | None":
        """Return a learner if that is all the estimator needs, judged just after a chunk."""
        classes = getattr(estimator, "classes_", None)
        states = estimator._resume["states"]
        if "newton" not in states[0] or problem.penalty.l1 or estimator.verbose:
            return None
        plain = len(states) == 1 if classes is None else estimator.class_weight is None
        return cls(problem, classes) if plain else None

    def _targets(self, y: Any) -> list[Array]:
        """Return y as each output sees it, or nothing if it is in doubt."""
        if type(y) is not np.ndarray or y.shape != (1,) or y.dtype.kind not in "biufU":
            return []
        value = y.item()
        if self._classes is None:
            valid = type(value) is not str and (value > 0 or self._problem.loss.targets == "real")
            return [np.asarray(y, np.float64)] if valid else []
        positives = self._classes[1:] if len(self._classes) == 2 else self._classes
        return [_SIGNS[value == label] for label in positives] if value in self._classes else []

    def learn(self, fields: dict[str, Any], X: Any, y: Any, classes: Any) -> bool:
        """Update the fields of the estimator and return True, or change nothing."""
        started, checkpoint, targets = time.perf_counter(), fields["_resume"], self._targets(y)
        if not (targets and is_few_clean_rows(X, fields) and len(X) == 1 and X.flags.aligned):
            return False
        if classes is not None and np.asarray(classes).tolist() != self._classes:
            return False
        if checkpoint["published"] != fingerprint(fields["coef_"], fields["intercept_"]):
            return False
        X, models = np.ascontiguousarray(X), np.empty((len(targets), X.size + 1))
        states, objective = [], 0.0
        for k, target in enumerate(targets):
            state, model = checkpoint["states"][k]["newton"].copy(), models[k]
            given = X, target, NO_VALUES, _FIRST_ROW, self._loss, self._rule
            objective += online_newton(*given, state, model) + self._problem.penalty.of_model(model)
            states.append({"kind": "online", "newton": state})
        if not math.isfinite(objective):
            return False
        models += 0.0
        coef = models[0, :-1] if self._classes is None else np.ascontiguousarray(models[:, :-1])
        intercept = models[:, -1].copy()
        fields.update(
            coef_=coef,
            intercept_=intercept,
            history_=np.array([(objective, math.nan, time.perf_counter() - started)], FIELDS),
            t_=fields["t_"] + 1,
            _resume={**checkpoint, "states": states, "published": fingerprint(coef, intercept)},
        )
        return True
