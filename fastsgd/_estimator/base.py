"""What the regressor and the classifier share: fitting and predicting."""

import warnings
from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from fastsgd._design.blocks import Block
from fastsgd._design.sources import MemorySource, Source
from fastsgd._estimator import callbacks, holdout, prediction
from fastsgd._estimator.attributes import FittedAttributes
from fastsgd._estimator.fit import Fit, first_weights
from fastsgd._estimator.history import History
from fastsgd._estimator.partial_fit import PartialFit
from fastsgd._estimator.pickling import restored_fields, saved_fields
from fastsgd._estimator.settings import Settings
from fastsgd._input.encoding import Encoding
from fastsgd._input.reader import Reader
from fastsgd._jit.blas import one_blas_thread
from fastsgd._jit.compilation import Array
from fastsgd._sgd.scheduled import ScheduledOptions


class BaseSGD(FittedAttributes, callbacks.CallbackSupportMixin, BaseEstimator):
    """A linear model for each output. Subclasses say what the outputs are."""

    _read_targets: Callable[[Any], Array]
    _partial_fit: PartialFit | None = None

    def _keep_parameters(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's arguments unchanged, as scikit-learn requires."""
        for name, value in arguments.items():
            if name != "self":
                setattr(self, name, value)

    def _learn_targets(self, source: Source) -> Any:
        """Return the `Values` or `Labels` of a whole source."""
        raise NotImplementedError

    def _chunk_targets(self, block: Block, classes: Any) -> Any:
        raise NotImplementedError

    def _known_targets(self) -> Any:
        raise NotImplementedError

    def _predictor(self, classes: Any, encoding: Any) -> Callable[[Array], Array]:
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
            Also a Dask array or frame. A frame may hold text, categories, dates and gaps.
            C-ordered or CSR floats are not copied, nor under "auto" are long frames of
            numbers and Fortran arrays.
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
        with np.errstate(all="ignore"), one_blas_thread():
            # As it was before the seed is drawn, it sets aside the rows that scikit-learn would.
            split_state = deepcopy(self.random_state) if self.early_stopping else None
            settings, validation = Settings.for_fit(self), None
            reader = self._reader(settings.n_threads)
            in_place = not isinstance(settings.options, ScheduledOptions)
            source = reader.source(X, y, sample_weight, in_place)
            targets = self._learn_targets(source)
            if self.early_stopping and isinstance(source, MemorySource):
                fraction = self.validation_fraction
                stratified = is_classifier(self) and source.block.y.ndim == 1
                block, validation = holdout.split(source.block, fraction, stratified, split_state)
                source = MemorySource(block)
            data = {"X": X, "y": y}
            if sample_weight is not None:
                data["metadata"] = {"sample_weight": sample_weight}
            given = source, targets, reader.encoding, settings, data
            self._fit(*given, coef_init, intercept_init, validation)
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
        with np.errstate(all="ignore"), one_blas_thread():
            settings = Settings.for_fit(self)
            reader = self._reader(settings.n_threads)
            stream = reader.stream(source)
            targets = self._learn_targets(stream)
            self._fit(stream, targets, reader.encoding, settings, {})
        return self

    def to_sklearn(self) -> Any:
        """Return plain scikit-learn objects that predict the same, and export to ONNX.

        They need no fastsgd. They carry the model, not the parameters that led to it,
        so fitting them again gives another.

        Returns
        -------
        estimator
            A fitted linear model; after a fit on a frame, a pipeline of an encoder and
            that model. Dates, durations and interactions are refused.
        """
        from fastsgd._estimator.export import to_sklearn

        check_is_fitted(self)
        return to_sklearn(self)

    @callbacks.with_callbacks
    def _fit(
        self,
        source: Source,
        targets: Any,
        encoding: Encoding,
        settings: Settings,
        data: dict[str, Any],
        coef: Any = None,
        intercept: Any = None,
        validation: Block | None = None,
    ) -> None:
        if self.early_stopping and validation is None:
            raise ValueError("early_stopping needs the rows in memory. Set early_stopping=False.")
        if self.warm_start and self._model.is_fitted:
            last_coef, last_intercept = self._model.as_start(encoding, self.fit_intercept)
            coef = last_coef if coef is None else coef
            intercept = last_intercept if intercept is None else intercept
        start = first_weights(coef, intercept, targets.n_outputs, encoding.width)
        with History(self.max_iter, self.verbose) as history:
            fit = Fit(source, targets, encoding, settings, start)
            predict = self._predictor(getattr(targets, "classes", None), encoding)
            has_callbacks = hasattr(self, "_skl_callbacks")
            epochs = fit.epochs(self.max_iter, history, validation, predict, has_callbacks)
            stopped = callbacks.follow(
                self, epochs, self.max_iter, data, lambda: {"_model": fit.model_so_far()}
            )
        model = fit.conclude(history.as_array())
        if not (model.learner.converged or stopped or self.tol is None):
            warnings.warn(fit.solver.shortfall, ConvergenceWarning, stacklevel=4)
        self._model, self._partial_fit = model, None

    def _learn_chunk(self, X: Any, y: Any, sample_weight: Any, classes: Any) -> None:
        kept = self._partial_fit
        call = kept if kept is not None and kept.serves(self) else PartialFit(self)
        call.learn(self, X, y, sample_weight, classes)

    def _reader(self, n_threads: int, encoding: Encoding | None = None) -> Reader:
        owner = type(self).__name__
        return Reader(owner, self._read_targets, n_threads, self.interactions, encoding)

    def _from_margins(self, X: Any, finish: Callable[[Array], Array]) -> Any:
        if not self._model.is_fitted:
            check_is_fitted(self)
        return prediction.from_margins(self._model, type(self).__name__, X, finish)

    def _score_on_dask(self, X: Any, y: Any, sample_weight: Any) -> float:
        check_is_fitted(self)
        model = self._model
        source = self._reader(1, model.encoding).source(X, y, sample_weight)
        return prediction.score(
            model, source, self._known_targets(), self._predictor(model.classes, model.encoding)
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return saved_fields(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(restored_fields(self, state))
