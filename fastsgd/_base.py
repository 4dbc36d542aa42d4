"""What the regressor and the classifier share: fitting, resuming, predicting and pickling."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from fastsgd._compilation import Array
from fastsgd._data.blocks import Block
from fastsgd._data.columns import check_columns, read_checked
from fastsgd._data.inputs import column_names, is_dask, read_features, read_start
from fastsgd._data.sources import MemorySource, Source, StreamSource
from fastsgd._data.streams import Passes
from fastsgd._solvers.solver import Solver
from fastsgd._training import callbacks, holdout
from fastsgd._training.blas import one_blas_thread
from fastsgd._training.history import History
from fastsgd._training.loop import models_of, run_epoch, run_epochs
from fastsgd._training.methods import solvers_for
from fastsgd._training.prediction import margins
from fastsgd._training.resumption import fingerprint, resumed_solvers
from fastsgd._training.settings import Settings
from fastsgd._training.single_rows import KeptSettings, RowLearner, is_few_clean_rows

# Raise it, and migrate in __setstate__, whenever the meaning of a pickled attribute changes.
FORMAT_VERSION = 1


class BaseSGD(callbacks.CallbackSupportMixin, BaseEstimator):
    """A linear model for each output. Subclasses say what the outputs are."""

    _read_targets: Callable[[Any], Array]
    coef_: Any
    intercept_: Array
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

    def _coef_shaped(self, coefs: Array) -> Array:
        return coefs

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
            Also a Dask array or frame. C-ordered or CSR floats are not copied.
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
        with self._transaction(), one_blas_thread():
            # As it was before the seed is drawn, it sets aside the rows that scikit-learn would.
            split_state = deepcopy(self.random_state) if self.early_stopping else None
            settings, validation = Settings.of(self), None
            if is_dask(X):
                from fastsgd._data.dask_source import DaskSource, empty_like

                check_columns(self, empty_like(X), reset=True)
                source: Source = DaskSource.of(
                    X, y, sample_weight, self._read_targets, settings.n_threads
                )
            else:
                block = self._read(X, y, sample_weight, settings.n_threads, reset=True)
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
        with self._transaction(), one_blas_thread():
            settings = Settings.of(self)
            self.__dict__.pop("n_features_in_", None)

            def read(X: Any, y: Any, sample_weight: Any = None) -> Block:
                first = not hasattr(self, "n_features_in_")
                return self._read(X, y, sample_weight, settings.n_threads, reset=first)

            stream = StreamSource(Passes(source, read))
            self._fit(stream, self._learn_targets(stream), settings, {})
        return self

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
        starts = read_start(coef, intercept, targets.n_outputs, self.n_features_in_)

        with History(self.max_iter, self.verbose) as history:
            solvers = solvers_for(source, targets, settings, starts)
            validate = None if validation is None else partial(self._validate, targets, validation)
            epochs = run_epochs(solvers, self.max_iter, history, validate)
            stopped = callbacks.follow(
                self, epochs, self.max_iter, data, lambda: self._parameters(models_of(solvers))
            )
        self._publish(solvers, history, settings.options.seed, rows_before=0)
        if not (self.converged_ or stopped or self.tol is None):
            reasons = (solver.shortfall for solver in solvers if not solver.converged)
            warnings.warn(next(reasons), ConvergenceWarning, stacklevel=4)

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Self:
        fields = self.__dict__
        kept = fields.get("_kept_settings")
        if kept is not None and kept.are_current(fields):
            learner = kept.row_learner if sample_weight is None else None
            # Both write nothing before their last step, so they need no transaction.
            if not (learner and learner.learn(fields, X, y, classes)):
                self._learn_chunk(X, y, sample_weight, classes, kept.settings)
            return self
        with self._transaction():
            if self.early_stopping:
                raise ValueError("early_stopping should be False with partial_fit.")
            kept = self._kept_settings = KeptSettings(self, fields.get("_resume", {}).get("seed"))
            if not self._learn_chunk(X, y, sample_weight, classes, kept.settings):
                raise _NothingToLearn
            kept.row_learner = RowLearner.if_suited(self, kept.settings.problem)
        return self

    @np.errstate(all="ignore")
    def _learn_chunk(
        self, X: Any, y: Any, sample_weight: Any, classes: Any, settings: Settings
    ) -> bool:
        """Make one pass. Return whether any row had a weight."""
        if is_dask(X):
            raise TypeError("partial_fit takes rows in memory. Give Dask data to fit.")
        known = self.__dict__.get
        coef = known("coef_")
        block = self._read(X, y, sample_weight, settings.n_threads, reset=coef is None)
        targets, loss = self._chunk_targets(block, classes), settings.problem.loss
        outputs = [targets.select(block, k, loss) for k in range(targets.n_outputs)]
        if outputs[0].is_weightless:
            block.refuse_non_finite()
            return False
        solvers = resumed_solvers(
            outputs, settings, known("_resume", {}), coef, known("intercept_")
        )
        with History(1, self.verbose) as history:
            run_epoch(solvers, history, None)
        self._publish(solvers, history, settings.options.seed, known("t_", 1.0) - 1)
        return True

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """Undo every change to the estimator if anything, Ctrl-C included, interrupts."""
        before = dict(vars(self))
        try:
            with np.errstate(all="ignore"):  # Results are checked; overflow on the way is routine.
                yield
        except BaseException as error:
            self.__dict__ = before
            if not isinstance(error, _NothingToLearn):
                raise

    def _read(self, X: Any, y: Any, sample_weight: Any, n_threads: int, reset: bool) -> Block:
        return read_checked(self, X, y, sample_weight, n_threads, reset)

    def _validate(self, targets: Any, validation: Block, models: Array) -> float:
        predictions = self._predictor()(margins(validation.X, models[:, :-1], models[:, -1]))
        return targets.score(targets.score_terms(validation, predictions))

    def _parameters(self, models: Array) -> dict[str, Array]:
        models = models + 0.0  # No negative zeros, which sparsify would not keep.
        coefs = np.ascontiguousarray(models[:, :-1])
        return {"coef_": self._coef_shaped(coefs), "intercept_": models[:, -1].copy()}

    def _publish(
        self, solvers: Sequence[Solver], history: History, seed: int, rows_before: float
    ) -> None:
        states = [solver.conclude() for solver in solvers]
        parameters, epochs = self._parameters(models_of(solvers)), history.as_array()
        published = fingerprint(*parameters.values())
        self.__dict__.update(  # All at once, so that Ctrl-C cannot come between.
            parameters,
            history_=epochs,
            n_iter_=len(epochs),
            solver_=solvers[0].name,
            converged_=all(solver.converged for solver in solvers),
            t_=1.0 + rows_before + len(epochs) * solvers[0].n_rows,
            _resume={"seed": seed, "states": states, "published": published},
        )

    def _from_margins(self, X: Any, finish: Callable[[], Callable[[Array], Array]]) -> Any:
        if is_few_clean_rows(X, self.__dict__):
            return finish()(X.dot(self.coef_.T).reshape(len(X), -1) + self.intercept_)
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        model = self.coef_, self.intercept_
        if is_dask(X):
            from fastsgd._data.dask_source import empty_like, map_rows

            check_columns(self, empty_like(X), reset=False)
            function = partial(_apply, *model, finish())
            return map_rows(function, X, finish()(np.empty((0, len(self.intercept_)))))
        if (names := column_names(X)) is not None:
            check_columns(self, X, reset=False)
        features = read_features(X)
        if names is None:
            check_columns(self, features, reset=False)
        return finish()(margins(features, *model, names))

    def _score_on_dask(self, X: Any, y: Any, sample_weight: Any) -> float:
        from fastsgd._data.dask_source import DaskSource, empty_like

        check_is_fitted(self)
        check_columns(self, empty_like(X), reset=False)
        source, targets = (
            DaskSource.of(X, y, sample_weight, self._read_targets, 1),
            self._known_targets(),
        )
        predict = partial(_apply, self.coef_, self.intercept_, self._predictor())
        return targets.score(source.total(_score_terms, targets, predict))

    def sparsify(self) -> Self:
        """Store ``coef_`` as a CSR matrix, which saves memory when most of it is zero.

        Returns
        -------
        self
        """
        check_is_fitted(self)
        self.coef_ = sp.csr_matrix(self.coef_)
        return self

    def densify(self) -> Self:
        """Store ``coef_`` as an array again.

        Returns
        -------
        self
        """
        check_is_fitted(self)
        if sp.issparse(self.coef_):
            self.coef_ = self._coef_shaped(self.coef_.toarray())
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_format_version": FORMAT_VERSION}
        state.pop("_kept_settings", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        version = state.pop("_format_version")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"This model was saved in format {version} by a newer fastsgd; this one reads "
                f"formats up to {FORMAT_VERSION}. Upgrade fastsgd to load it."
            )
        super().__setstate__(state)


class _NothingToLearn(Exception):
    """Leaves a transaction with the estimator unchanged."""


def _apply(coef: Any, intercept: Array, finish: Callable[[Array], Array], X: Any) -> Array:
    return finish(margins(read_features(X), coef, intercept, column_names(X)))


def _score_terms(block: Block, targets: Any, predict: Callable[[Any], Array]) -> list[Array]:
    return targets.score_terms(block, predict(block.X))
