"""What the regressor and the classifier share: fitting and predicting."""

import warnings
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from fastsgd._batch.options import AutomaticOptions
from fastsgd._design.blocks import Block
from fastsgd._design.sources import MemorySource, Source, StreamSource
from fastsgd._estimator import callbacks, holdout
from fastsgd._estimator.blas import one_blas_thread
from fastsgd._estimator.column_options import with_column_options
from fastsgd._estimator.history import History
from fastsgd._estimator.loop import models_of, run_epochs
from fastsgd._estimator.methods import solvers_for
from fastsgd._estimator.penalty_warning import warn_if_held_back
from fastsgd._estimator.pickling import FORMAT_VERSION as FORMAT_VERSION
from fastsgd._estimator.pickling import live_fields, plain_fields
from fastsgd._estimator.prediction import margins, read_for_margins
from fastsgd._estimator.publication import PublishedModel
from fastsgd._estimator.resumption import describe_objective
from fastsgd._estimator.settings import Settings
from fastsgd._estimator.single_rows import is_clean_sparse_row, is_few_clean_rows
from fastsgd._estimator.transaction import transaction
from fastsgd._input.columns import check_columns, levels_of, note_levels, read_checked
from fastsgd._input.inputs import column_names, is_dask, read_start
from fastsgd._input.levels import Levels, coefficient_names, n_coefficients
from fastsgd._input.streams import Passes
from fastsgd._jit.compilation import Array


class BaseSGD(PublishedModel, callbacks.CallbackSupportMixin, BaseEstimator):
    """A linear model for each output. Subclasses say what the outputs are."""

    _read_targets: Callable[[Any], Array]
    n_features_in_: int

    def _keep_parameters(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's arguments unchanged, as scikit-learn requires."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def _learn_targets(self, source: Source) -> Any:
        """Return the `Values` or `Labels` of a whole source."""
        raise NotImplementedError

    def _chunk_targets(self, block: Block, classes: Any) -> Any:
        raise NotImplementedError

    def _known_targets(self) -> Any:
        raise NotImplementedError

    def _predictor(self) -> Callable[[Array], Array]:
        """Return the function from margins to predictions. It must pickle without the estimator."""
        raise NotImplementedError

    def fit(
        self,
        X: Any,
        y: Any,
        coef_init: Any = None,
        intercept_init: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Minimise ``sum(s * loss(y, X @ coef + intercept)) / sum(s) + penalty(coef)``.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
            Also a Dask array or frame. A category, enum or text column stands for its
            one-hot coding. C-ordered or CSR floats are not copied, nor under "auto" are
            long frames of numbers and Fortran arrays.
        y : array of shape (n_samples,)
            Targets. The regressor also takes (n_samples, n_outputs).
        coef_init, intercept_init : array, default=None
            Where to start, shaped like ``coef_`` and ``intercept_``.
        sample_weight : array of shape (n_samples,), default=None
            The weights ``s``: zero or more, in any unit.

        Returns
        -------
        self
            If an error is raised instead, the estimator is as it was.
        """
        with transaction(self), one_blas_thread():
            # As it was before the seed is drawn, it sets aside the rows that scikit-learn would.
            split_state = deepcopy(self.random_state) if self.early_stopping else None
            settings, validation = Settings.for_fit(self), None
            if is_dask(X):
                from fastsgd._input.dask_source import DaskSource, empty_like, survey_of

                columns = empty_like(X)
                note_levels(self, survey_of(X))
                check_columns(self, columns, reset=True)
                source: Source = DaskSource.of(
                    X, y, sample_weight, self._read_targets, settings.n_threads, levels_of(self)
                )
            else:
                in_place = isinstance(settings.options, AutomaticOptions)
                block = self._read(X, y, sample_weight, settings.n_threads, True, in_place=in_place)
                if block.is_weightless:
                    raise ValueError("Sample weights must contain at least one non-zero number.")
                source = MemorySource(block)
            targets = self._learn_targets(source)
            if self.early_stopping and not is_dask(X):
                fraction, stratified = self.validation_fraction, is_classifier(self)
                block, validation = holdout.split(block, fraction, stratified, split_state)
                source = MemorySource(block)
            data = {"X": X, "y": y}
            if sample_weight is not None:
                data["metadata"] = {"sample_weight": sample_weight}
            self._fit(source, targets, settings, data, coef_init, intercept_init, validation)
        return self

    def fit_stream(self, source: Callable[[], Iterable[Any]]) -> Self:
        """Fit on chunks that never sit in memory together, in as many passes as ``tol`` needs.

        The objective is that of `fit` on all the rows. The next chunk is read, on
        another thread, while this one trains.

        Parameters
        ----------
        source : callable
            ``source()`` returns a fresh iterator of ``(X, y)`` or
            ``(X, y, sample_weight)`` chunks, with the same rows at every call.

        Returns
        -------
        self
            If an error is raised instead, the estimator is as it was.
        """
        with transaction(self), one_blas_thread():
            settings = Settings.for_fit(self)
            self.__dict__.pop("n_features_in_", None)

            def read(X: Any, y: Any, sample_weight: Any = None) -> Block:
                first = not hasattr(self, "n_features_in_")
                return self._read(
                    X, y, sample_weight, settings.n_threads, first, survey=passes.survey
                )

            passes = Passes(source, read)
            stream = StreamSource(passes)
            self._fit(stream, self._learn_targets(stream), settings, {})
        return self

    @property
    def coef_names_(self) -> Array:
        """For frames, the name of each entry of ``coef_``: a level's is ``column_level``."""
        if "_X_columns" not in self.__dict__:
            raise AttributeError("coef_names_ exists only after a fit on a data frame.")
        return np.array(coefficient_names(self.__dict__["_X_columns"], levels_of(self)), object)

    def to_sklearn(self) -> Any:
        """Return plain scikit-learn objects that predict the same, and export to ONNX.

        They need no fastsgd. They carry the model, not the parameters that led to it,
        so fitting them again gives another.

        Returns
        -------
        estimator
            A fitted linear model; after a fit on categorical columns, a pipeline of a
            one-hot encoder and that model.
        """
        from fastsgd._estimator.export import to_sklearn

        check_is_fitted(self)
        return to_sklearn(self)

    @callbacks.with_callbacks
    def _fit(
        self,
        source: Source,
        targets: Any,
        settings: Settings,
        data: dict[str, Any],
        coef: Any = None,
        intercept: Any = None,
        validation: Block | None = None,
    ) -> None:
        if self.early_stopping and validation is None:
            raise ValueError("early_stopping needs the rows in memory. Set early_stopping=False.")
        self.__dict__.pop("_kept_settings", None)  # They hold the last seed.
        if self.warm_start and hasattr(self, "coef_"):
            coef = self.coef_ if coef is None else coef
            intercept = self.intercept_ if intercept is None else intercept
        settings = with_column_options(self, settings)
        width = n_coefficients(levels_of(self), self.n_features_in_)
        starts = read_start(coef, intercept, targets.n_outputs, width)

        with History(self.max_iter, self.verbose) as history:
            solvers = solvers_for(source, targets, settings, starts)
            validate = None if validation is None else partial(self._validate, targets, validation)
            epochs = run_epochs(solvers, self.max_iter, history, validate)
            stopped = callbacks.follow(
                self, epochs, self.max_iter, data, lambda: self._parameters(models_of(solvers))
            )
        objective = describe_objective(settings.problem, targets)
        origin = {"seed": settings.options.seed, "objective": objective}
        self._publish(solvers, history, origin, rows_before=0)
        if not (self.converged_ or stopped or self.tol is None):
            reasons = (solver.shortfall for solver in solvers if not solver.converged)
            warnings.warn(next(reasons), ConvergenceWarning, stacklevel=4)
        warn_if_held_back(self, source, targets, settings)

    def _read(
        self, X: Any, y: Any, sample_weight: Any, n_threads: int, reset: bool, **how: Any
    ) -> Block:
        return read_checked(self, X, y, sample_weight, n_threads, reset, **how)

    def _validate(self, targets: Any, validation: Block, models: Array) -> float:
        predictions = self._predictor()(margins(validation.X, models[:, :-1], models[:, -1]))
        return targets.score(targets.score_terms(validation, predictions))

    def _from_margins(self, X: Any, finish: Callable[[], Callable[[Array], Array]]) -> Any:
        fields = self.__dict__
        if is_few_clean_rows(X, fields) and type(getattr(self, "coef_", None)) is np.ndarray:
            return finish()(X.dot(self.coef_.T).reshape(len(X), -1) + self.intercept_)
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        if is_dask(X):
            from fastsgd._input.dask_source import empty_like, map_rows

            check_columns(self, empty_like(X), reset=False)
            function = partial(_apply, self.coef_, self.intercept_, finish(), levels_of(self))
            return map_rows(function, X, finish()(np.empty((0, len(self.intercept_)))))
        features, names = (X, None) if is_clean_sparse_row(X, fields) else self._features(X)
        # For sparse rows, building coef_ would cost far more than they do.
        unbuilt = "coef_" not in fields and sp.issparse(features)
        coef = fields["_learner"] if unbuilt else self.coef_
        return finish()(margins(features, coef, self.intercept_, names))

    def _features(self, X: Any) -> tuple[Any, Any]:
        """Return X as a matrix, checked against the columns of the fit, and its column names."""
        if column_names(X) is not None:
            check_columns(self, X, reset=False)
        features, names = read_for_margins(X, levels_of(self))
        if names is None:
            check_columns(self, features, reset=False)
        return features, names

    def _score_on_dask(self, X: Any, y: Any, sample_weight: Any) -> float:
        from fastsgd._input.dask_source import DaskSource, empty_like

        check_is_fitted(self)
        check_columns(self, empty_like(X), reset=False)
        source, targets = (
            DaskSource.of(X, y, sample_weight, self._read_targets, 1, levels_of(self)),
            self._known_targets(),
        )
        predict = partial(_apply, self.coef_, self.intercept_, self._predictor(), {})
        return targets.score(source.total(_score_terms, targets, predict))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return plain_fields(self, super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(live_fields(self, state))


def _apply(
    coef: Any, intercept: Array, finish: Callable[[Array], Array], levels: Levels, X: Any
) -> Array:
    features, names = read_for_margins(X, levels)
    return finish(margins(features, coef, intercept, names))


def _score_terms(block: Block, targets: Any, predict: Callable[[Any], Array]) -> list[Array]:
    return targets.score_terms(block, predict(block.X))
