"""The fitted attributes of an estimator, which are views of its model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from fastsgd._estimator.model import Model
from fastsgd._input.encoding import Encoding


class _Attribute:
    """It is absent while ``read`` gives None. ``write`` returns the model with another value."""

    def __init__(
        self, read: Callable[[Model], Any], write: Callable[[Model, Any], Model] | None = None
    ) -> None:
        self._read, self._write = read, write

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, estimator: Any, owner: type | None = None) -> Any:
        value = self if estimator is None else self._read(estimator._model)
        if value is None:
            raise AttributeError(
                f"{type(estimator).__name__!r} object has no attribute {self._name!r}"
            )
        return value

    def __set__(self, estimator: Any, value: Any) -> None:
        if self._write is None:
            raise AttributeError(f"{self._name} describes the last fit, and cannot be set.")
        estimator._model = self._write(estimator._model, value)


def _feature_names(model: Model) -> Any:
    is_named = model.encoding and model.encoding.has_text_names
    return np.array(model.encoding.names, object) if is_named else None


def _coef_names(model: Model) -> Any:
    is_frame = model.encoding and model.encoding.names is not None
    return np.array(model.encoding.coef_names, object) if is_frame else None


def _strengths(model: Model, name: str) -> Any:
    penalty = model.learner and model.learner.penalty
    return penalty and np.array(getattr(penalty, name), np.float64, ndmin=1)


def _n_epochs(model: Model) -> Any:
    return model.learner and (1 if model.known_history is None else len(model.known_history))


class FittedAttributes:
    _model = Model()

    coef_ = _Attribute(
        lambda model: model.coef, lambda model, coef: replace(model, known_coef=coef)
    )
    intercept_ = _Attribute(
        lambda model: model.intercept,
        lambda model, value: replace(model, known_intercept=value, intercept_is_fitted=False),
    )
    classes_ = _Attribute(
        lambda model: model.classes,
        lambda model, classes: replace(model, classes=np.asarray(classes)),
    )
    n_features_in_ = _Attribute(
        lambda model: model.encoding and model.encoding.n_columns,
        lambda model, count: replace(model, encoding=Encoding(count)),
    )
    t_ = _Attribute(
        lambda model: model.learner and model.n_rows_seen + 1.0,
        lambda model, t: replace(model, n_rows_seen=t - 1.0),
    )
    feature_names_in_ = _Attribute(_feature_names)
    coef_names_ = _Attribute(_coef_names)
    l1_ = _Attribute(lambda model: _strengths(model, "l1"))
    l2_ = _Attribute(lambda model: _strengths(model, "l2"))
    epsilon_ = _Attribute(lambda model: model.learner and model.learner.epsilon)
    solver_ = _Attribute(lambda model: model.learner and model.learner.name)
    converged_ = _Attribute(lambda model: model.learner and model.learner.converged)
    history_ = _Attribute(lambda model: model.history)
    n_iter_ = _Attribute(_n_epochs)

    def sparsify(self) -> Self:
        """Store ``coef_`` as a CSR matrix, which saves memory when most of it is zero.

        Returns
        -------
        self
        """
        check_is_fitted(self)
        self._model = self._model.sparsified()
        return self

    def densify(self) -> Self:
        """Store ``coef_`` as an array again.

        Returns
        -------
        self
        """
        check_is_fitted(self)
        self._model = self._model.densified()
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return self._model.is_fitted
