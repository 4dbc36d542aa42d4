"""`partial_fit`: check a chunk, and carry on from whatever the last call left."""

import time
import warnings
from operator import attrgetter, is_
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning

from fastsgd._estimator.fit import checked_start
from fastsgd._estimator.history import History
from fastsgd._estimator.model import Model
from fastsgd._estimator.settings import Settings, parameters_of
from fastsgd._input.single_rows import is_clean_sparse_row, is_few_clean_rows
from fastsgd._jit.compilation import Array
from fastsgd._online.method import LARGEST_VALUE
from fastsgd._online.trainer import OnlineOptions, OnlineTrainer
from fastsgd._sgd.learner import ScheduledTrainer
from fastsgd._sgd.scheduled import ScheduledOptions

MAX_COEFFICIENTS = 1 << 32  # Columns times outputs. As an array, coef_ then takes 34 GB.


class PartialFit:
    """It is kept while the parameters stay the same: checking those costs far more than a row."""

    def __init__(self, estimator: Any) -> None:
        if estimator.early_stopping:
            raise ValueError("early_stopping should be False with partial_fit.")
        self._settings = settings = Settings.of(estimator, estimator._model.seed)
        settings.refuse_column_options("partial_fit")
        self._read_parameters = attrgetter(*parameters_of(estimator))
        self._parameters = self._read_parameters(estimator)
        problem, options = settings.problem, settings.options
        self._trainer: ScheduledTrainer | OnlineTrainer
        if isinstance(options, ScheduledOptions):
            self._trainer = ScheduledTrainer(problem, options)
        else:
            kind = settings.auto, settings.half_life, is_classifier(estimator)
            self._trainer = OnlineTrainer(
                problem, OnlineOptions(*kind, options.shuffle, options.seed)
            )
        self._learner: Any = None  # the last that it made
        self._row_targets: _RowTargets | None = None

    def serves(self, estimator: Any) -> bool:
        """Whether the estimator has the same parameters, and has not been fitted anew."""
        return estimator._model.learner is self._learner and all(
            map(is_, self._read_parameters(estimator), self._parameters)
        )

    def learn(self, estimator: Any, X: Any, y: Any, sample_weight: Any, classes: Any) -> None:
        old, started = estimator._model, time.perf_counter()
        try:
            new = None if sample_weight is not None else self._after_row(old, X, y, classes)
            new = new or self._after_chunk(estimator, X, y, sample_weight, classes)
            if new is not old:
                new.seconds, self._learner = time.perf_counter() - started, new.learner
                estimator._model, estimator._partial_fit = new, self
        except BaseException:
            if old.learner is not None and estimator._model is old:
                old.learner.undo()
            raise

    def _after_row(self, model: Model, X: Any, y: Any, classes: Any) -> Model | None:
        """A short cut for one row that is plainly fine. It gives the bits of the general path."""
        target = self._row_targets.encoded(y, classes) if self._row_targets else None
        if target is None or not model.weights_are_learners:
            return None
        if is_few_clean_rows(X, model.encoding) and len(X) == 1 and X.flags.aligned:
            X = np.ascontiguousarray(X)
        elif not is_clean_sparse_row(X, model.encoding):
            return None
        learner = self._trainer.learn_row(model.learner, X, target)
        counts = model.seed, model.n_rows_seen + 1, model.intercept_is_fitted
        return Model(model.encoding, model.classes, learner, *counts) if learner else None

    @np.errstate(all="ignore")
    def _after_chunk(
        self, estimator: Any, X: Any, y: Any, sample_weight: Any, classes: Any
    ) -> Model:
        model, problem = estimator._model, self._settings.problem
        reader = estimator._reader(self._settings.n_threads, model.encoding)
        block = reader.chunk(X, y, sample_weight)
        targets = estimator._chunk_targets(block, classes)
        _check_size(block.X.shape[1], targets.n_outputs)
        if targets.encode(block, problem.loss).is_weightless:
            block.refuse_non_finite()
            return model
        width = (model.encoding or reader.encoding).width
        start = _start(model, (targets.n_outputs, width), problem.fit_intercept)
        if start and start[0] is not None:  # A frame may have brought new levels.
            start[0].resize(targets.n_outputs, reader.encoding.width)
        with History(1, estimator.verbose) as history:
            learner = self._trainer.learn(model.learner, start, block, targets)
            if estimator.verbose:
                history.add(learner.objective(), learner.rate)
        if learner.warning:
            warnings.warn(learner.warning, ConvergenceWarning, stacklevel=6)
        classes = getattr(targets, "classes", None)
        if self._row_targets is None and not estimator.verbose and targets.has_plain_rows:
            self._row_targets = _RowTargets(classes, problem.loss.targets == "real")
        counts = (
            self._settings.options.seed,
            model.n_rows_seen + len(block.y),
            problem.fit_intercept,
        )
        return Model(reader.encoding, classes, learner, *counts)


class _RowTargets:
    """The target of a single row, as the learners take it."""

    def __init__(self, classes: Array | None, may_be_negative: bool) -> None:
        self._lowest = -LARGEST_VALUE if may_be_negative else 0.0
        self._classes = None if classes is None else classes.tolist()
        labels = self._classes or []
        codes = [-1, 1] if len(labels) == 2 else range(len(labels))
        self._codes = {
            label: np.full((1, 1), float(code)) for label, code in zip(labels, codes, strict=True)
        }

    def encoded(self, y: Any, classes: Any) -> Array | None:
        """Return None if anything is in doubt."""
        if type(y) is not np.ndarray or y.shape != (1,) or y.dtype.kind not in "biufU":
            return None
        if classes is not None and np.asarray(classes).tolist() != self._classes:
            return None
        value = y.item()
        if self._classes is not None:
            return self._codes.get(value)
        is_valid = type(value) is not str and self._lowest < value < LARGEST_VALUE
        return np.asarray(y, np.float64)[None] if is_valid else None


def _start(model: Model, shape: tuple[int, int], fit_intercept: bool) -> tuple[Any, Any] | None:
    """Return the coefficients as CSR and the intercepts, or None if they are the learner's."""
    drops_intercept = model.intercept_is_fitted and not fit_intercept
    if model.weights_are_learners and not drops_intercept:
        return None
    coef, intercept = None, np.zeros(shape[0]) if drops_intercept else model.intercept
    if model.coef_is_learners:
        coef = model.learner.sparse_coef()
    elif model.coef is not None:
        coef = sp.csr_matrix(checked_start("coef", model.coef, shape))
    return coef, None if intercept is None else checked_start("intercept", intercept, shape[:1])


def _check_size(n_features: int, n_outputs: int) -> None:
    if n_features * n_outputs > MAX_COEFFICIENTS:
        raise ValueError(
            f"{n_features:,} columns for each of {n_outputs:,} classes or outputs are more than "
            f"the limit of 2**{MAX_COEFFICIENTS.bit_length() - 1} coefficients. "
            "Hash into fewer columns, or use fewer classes."
        )
