"""What the regressor and the classifier share: fitting, resuming, predicting and pickling."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self
from zlib import crc32

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data

from fastsgd.compilation import Array
from fastsgd.solvers.automatic import automatic_solver
from fastsgd.solvers.ground import AutomaticOptions
from fastsgd.solvers.online import OnlineSolver
from fastsgd.solvers.problem import Block, Solver, Source
from fastsgd.solvers.scheduled import ScheduledSolver
from fastsgd.training import callbacks, holdout
from fastsgd.training.history import History
from fastsgd.training.inputs import column_names, is_dask, read_block, read_features, read_start
from fastsgd.training.loop import models_of, run_epochs
from fastsgd.training.prediction import margins
from fastsgd.training.settings import Settings, draw_seed
from fastsgd.training.sources import MemorySource, StreamSource
from fastsgd.training.streams import Passes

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
        with self._transaction():
            settings, validation = Settings.of(self), None
            if is_dask(X):
                from fastsgd.training.dask_source import DaskSource, empty_like

                self._check_columns(empty_like(X), reset=True)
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
                fraction, seed = self.validation_fraction, draw_seed(self.random_state)
                block, validation = holdout.split(block, fraction, is_classifier(self), seed)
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
        with self._transaction():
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
        if self.warm_start and hasattr(self, "coef_"):
            coef = self.coef_ if coef is None else coef
            intercept = self.intercept_ if intercept is None else intercept
        starts = read_start(coef, intercept, targets.n_outputs, self.n_features_in_)
        problem, options = settings.problem, settings.options
        solver: Any = automatic_solver if isinstance(options, AutomaticOptions) else ScheduledSolver

        with History(self.max_iter, self.verbose) as history:
            outputs = (
                source.transformed(targets.select, k, problem.loss) for k in range(len(starts))
            )
            solvers = [
                solver(output, problem, options, start)
                for output, start in zip(outputs, starts, strict=True)
            ]
            validate = None if validation is None else partial(self._validate, targets, validation)
            epochs = run_epochs(solvers, self.max_iter, history, validate)
            stopped = callbacks.follow(
                self, epochs, self.max_iter, data, lambda: self._parameters(models_of(solvers))
            )
        self._publish(solvers, history, options.seed, rows_before=0)
        if not (self.converged_ or stopped or self.tol is None):
            reasons = (solver.shortfall for solver in solvers if not solver.converged)
            warnings.warn(next(reasons), ConvergenceWarning, stacklevel=4)

    def _partial_fit(
        self, X: Any, y: Any, sample_weight: Any, find_targets: Callable[[Block], Any]
    ) -> Self:
        with self._transaction():
            if self.early_stopping:
                raise ValueError("early_stopping should be False with partial_fit.")
            if is_dask(X):
                raise TypeError("partial_fit takes rows in memory. Give Dask data to fit.")
            fitted, resume = hasattr(self, "coef_"), getattr(self, "_resume", {})
            settings = Settings.of(self, resume.get("seed"))
            block = self._read(X, y, sample_weight, settings.n_threads, reset=not fitted)
            targets = find_targets(block)
            outputs = [
                targets.select(block, k, settings.problem.loss) for k in range(targets.n_outputs)
            ]
            if outputs[0].is_weightless:
                block.refuse_non_finite()
                raise _NothingToLearn
            starts = read_start(
                getattr(self, "coef_", None),
                getattr(self, "intercept_", None),
                len(outputs),
                block.X.shape[1],
            )
            states = resume.get("states", [{}] * len(outputs))
            edited = resume.get("published") != self._fingerprint()
            with History(1, self.verbose) as history:
                solvers = [
                    self._resumed(output, settings, start, state, edited)
                    for output, start, state in zip(outputs, starts, states, strict=True)
                ]
                next(run_epochs(solvers, 1, history, None))
            self._publish(solvers, history, settings.options.seed, getattr(self, "t_", 1.0) - 1)
        return self

    def _resumed(
        self,
        block: Block,
        settings: Settings,
        start: Array | None,
        state: dict[str, Any],
        edited: bool,
    ) -> Solver:
        """Carry on from the state if it is this solver's, and from a ``coef_`` set by hand."""
        problem, options = settings.problem, settings.options
        automatic = isinstance(options, AutomaticOptions)
        if (state.get("kind") == "scheduled") == automatic or state.get("kind") is None:
            state = {}
        if not edited and state.get("kind") in ("scheduled", "online"):
            start = None
        if isinstance(options, AutomaticOptions):
            return OnlineSolver(
                block, problem, options.seed if self.shuffle else None, start, state
            )
        return ScheduledSolver(MemorySource(block), problem, options, start, state)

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
        if not reset and not isinstance(X, np.ndarray) and column_names(X) is not None:
            self._check_columns(X, reset)  # A wrong name explains more than a wrong type.
        block = read_block(X, y, sample_weight, self._read_targets)
        if reset or block.names is None:
            self._check_columns(block.X if block.names is None else X, reset)
        return replace(block, n_threads=n_threads)

    def _check_columns(self, X: Any, reset: bool) -> None:
        named = hasattr(self, "feature_names_in_")
        if type(X) is not np.ndarray or named or not (reset or X.shape[1] == self.n_features_in_):
            validate_data(self, X, reset=reset, skip_check_array=True, y="no_validation")
        elif reset:
            self.n_features_in_ = X.shape[1]

    def _validate(self, targets: Any, validation: Block, models: Array) -> float:
        predictions = self._predictor()(margins(validation.X, models[:, :-1], models[:, -1]))
        return targets.score(targets.score_terms(validation, predictions))

    def _parameters(self, models: Array) -> dict[str, Array]:
        return {
            "coef_": self._coef_shaped(models[:, :-1].copy()),
            "intercept_": models[:, -1].copy(),
        }

    def _publish(
        self, solvers: Sequence[Solver], history: History, seed: int, rows_before: float
    ) -> None:
        states = [solver.conclude() for solver in solvers]
        self.__dict__.update(self._parameters(models_of(solvers)))
        self.history_, self.n_iter_ = history.as_array(), len(history)
        self.converged_ = all(solver.converged for solver in solvers)
        self.t_ = 1.0 + rows_before + self.n_iter_ * solvers[0].n_rows
        self._resume = {"seed": seed, "states": states, "published": self._fingerprint()}

    def _fingerprint(self) -> int | None:
        """Return a checksum of the public model, to notice when the caller has replaced it."""
        if not hasattr(self, "coef_"):
            return None
        coef = self.coef_.toarray() if sp.issparse(self.coef_) else self.coef_
        return crc32(np.append(coef, self.intercept_) + 0.0)

    def _from_margins(self, X: Any, finish: Callable[[], Callable[[Array], Array]]) -> Any:
        check_is_fitted(self)
        model = self.coef_, self.intercept_
        function = partial(_apply, *model, finish())
        if is_dask(X):
            from fastsgd.training.dask_source import empty_like, map_rows

            self._check_columns(empty_like(X), reset=False)
            return map_rows(function, X, finish()(np.empty((0, len(self.intercept_)))))
        if (names := column_names(X)) is not None:
            self._check_columns(X, reset=False)
        features = read_features(X)
        if names is None:
            self._check_columns(features, reset=False)
        return finish()(margins(features, *model, names))

    def _score_on_dask(self, X: Any, y: Any, sample_weight: Any) -> float:
        from fastsgd.training.dask_source import DaskSource, empty_like

        check_is_fitted(self)
        self._check_columns(empty_like(X), reset=False)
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
        return {**super().__getstate__(), "_format_version": FORMAT_VERSION}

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
