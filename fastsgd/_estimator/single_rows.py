"""Short cuts for a row or a few, where Python costs more than the arithmetic.

They take only input that is plainly fine, and give the bits of the general path.
Anything else, faulty or just unusual, is left to that path and its error messages.
"""

import math
import time
from operator import is_, itemgetter, lt
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastsgd._design.blocks import Block
from fastsgd._estimator.history import FIELDS
from fastsgd._estimator.publication import fingerprint
from fastsgd._estimator.settings import CONSTRAINTS, Settings, refuse_column_options
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import NO_VALUES
from fastsgd._online.ftrl.learner import Ftrl
from fastsgd._online.learner import LARGEST_VALUE, Overflow
from fastsgd._online.newton.learner import Newton
from fastsgd._sgd.scheduled import ScheduledOptions
from fastsgd._sgd.scheduled_row import ScheduledRow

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
        and "feature_names_in_" not in fields
        and "_coding" not in fields
        and math.isfinite(np.vdot(X, X))
    )


def is_clean_sparse_row(X: Any, fields: dict[str, Any]) -> bool:
    """Whether X is one finite float row of canonical CSR that fits the estimator."""
    if type(X) not in (sp.csr_matrix, sp.csr_array) or "feature_names_in_" in fields:
        return False
    data, indices = X.data, X.indices
    if X.shape != (1, fields.get("n_features_in_")) or not 0 < len(data) <= _FEW_ENTRIES:
        return False
    bounds = [-1, *indices.tolist(), X.shape[1]]
    return (
        X.indptr.tolist() == [0, len(data)]
        and "_coding" not in fields
        and data.shape == indices.shape
        and indices.dtype.kind == "i"
        and all(map(lt, bounds, bounds[1:]))
        and data.dtype in (np.float64, np.float32)
        and data.flags.carray
        and math.isfinite(np.vdot(data, data))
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
    """Learns from one row with one target. Subclasses take the step."""

    def __init__(self, settings: Settings, classes: Array | None) -> None:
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
        if target is None or (
            classes is not None and np.asarray(classes).tolist() != self._classes
        ):
            return False
        row = self._clean(X, estimator.__dict__)
        return row is not None and self._step(estimator, row, target, started)

    def _clean(self, X: Any, fields: dict[str, Any]) -> Any:
        is_clean = is_few_clean_rows(X, fields) and len(X) == 1 and X.flags.aligned
        return np.ascontiguousarray(X) if is_clean else None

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
        raise NotImplementedError


class _OnlineRowLearner(RowLearner):
    def __init__(self, settings: Settings, classes: Array | None) -> None:
        super().__init__(settings, classes)
        self._loss = settings.problem.loss.compiled

    def _step(self, estimator: Any, X: Array, target: Array, started: float) -> bool:
        if not estimator._model_is_learners():
            return False
        try:
            learner, loss = estimator._learner.learn(
                Block(X, target, NO_VALUES), _FIRST_ROW, self._loss
            )
        except Overflow:
            estimator._learner.undo()
            return False
        estimator._publish_learner(learner, 1, loss, time.perf_counter() - started)
        return True


class _SparseRowLearner(_OnlineRowLearner):
    def _clean(self, X: Any, fields: dict[str, Any]) -> Any:
        return X if is_clean_sparse_row(X, fields) else None


class _ScheduledRowLearner(RowLearner):
    def __init__(self, settings: Settings, classes: Array | None, solver: ScheduledRow) -> None:
        super().__init__(settings, classes)
        self._solver = solver

    def _step(self, estimator: Any, X: Array, target: Array, started: float) -> bool:
        fields = estimator.__dict__
        checkpoint = fields["_resume"]
        if checkpoint["published"] != fingerprint(fields["coef_"], fields["intercept_"]):
            return False
        states, steps = checkpoint["states"], []
        for k, state in enumerate(states):
            y = target[0] if len(states) == 1 else _SIGNS[target.item() == k]
            if (step := self._solver.step(state, X, y)) is None:
                return False
            steps.append(step)
        states, models, objectives, rates, converged = zip(*steps, strict=True)
        if len(models) == 1:  # The same, without the cost of two dimensions.
            model = models[0] + 0.0
            coef, intercept = estimator._coef_shaped(model[None, :-1]), model[-1:]
        else:
            coef, intercept = estimator._parameters(np.array(models)).values()
        fields.update(
            coef_=coef,
            intercept_=intercept,
            history_=np.array([(sum(objectives), rates[0], time.perf_counter() - started)], FIELDS),
            converged_=all(converged),
            t_=fields["t_"] + 1,
            _resume={
                **checkpoint,
                "states": [*states],
                "published": fingerprint(coef, intercept),
            },
        )
        return True


def row_learner_for(estimator: Any, settings: Settings) -> RowLearner | None:
    """Return a short cut if that is all the estimator needs, judged just after a chunk."""
    classes = getattr(estimator, "classes_", None)
    plain = len(estimator.intercept_) == 1 if classes is None else estimator.class_weight is None
    if not plain or estimator.verbose:
        return None
    learner = vars(estimator).get("_learner")
    if isinstance(learner, Ftrl):
        return _SparseRowLearner(settings, classes)
    if estimator.n_features_in_ > _FEW_ENTRIES:
        return None
    if isinstance(learner, Newton):
        return _OnlineRowLearner(settings, classes)
    options, problem = settings.options, settings.problem
    if isinstance(options, ScheduledOptions) and isinstance(estimator.learning_rate, str):
        is_multinomial = len(estimator._resume["states"]) < len(estimator.intercept_)
        if options.rule.batch_size == 1 and not is_multinomial:
            solver = ScheduledRow(problem, options, estimator.n_features_in_)
            return _ScheduledRowLearner(settings, classes, solver)
    return None
