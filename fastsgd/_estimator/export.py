"""A fitted model as plain scikit-learn objects, which need neither fastsgd nor Numba."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn import linear_model
from sklearn.base import is_classifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import LabelBinarizer

from fastsgd._estimator.export_encoding import encoder
from fastsgd._input.columns import BLANK
from fastsgd._jit.compilation import Array
from fastsgd.losses import get_loss


def to_sklearn(estimator: Any) -> Any:
    coef, encoding = estimator.coef_, estimator._model.encoding
    coef = np.array(coef.toarray() if sp.issparse(coef) else coef, np.float64, ndmin=2)
    intercept = np.array(estimator.intercept_, np.float64, ndmin=1)
    if encoding and encoding.terms and encoding.library:
        transformer, places = encoder(encoding)
        constant = [term.missing for term in encoding.terms if term.kind == BLANK]
        intercept += coef[:, constant].sum(axis=1)
        model = _model(estimator, coef[:, places], intercept)
        return Pipeline([("encode", transformer), ("model", model)])
    model = _model(estimator, coef, intercept)
    if hasattr(estimator, "feature_names_in_"):  # of numbers, saved by release 0.2
        for part in (model, *getattr(model, "estimators_", ())):
            part.feature_names_in_ = estimator.feature_names_in_
    return model


def _model(estimator: Any, coef: Array, intercept: Array) -> Any:
    if is_classifier(estimator):
        if estimator._label_matrix:
            return _multi_label(estimator, coef, intercept)
        return _classifier(estimator.loss, estimator.classes_.copy(), coef, intercept)
    is_log = get_loss(estimator.loss).link == "log"
    if len(coef) == 1:
        model = _log_link(estimator) if is_log else linear_model.LinearRegression()
        return _filled(model, coef[0], intercept[0])
    if not is_log:
        return _filled(linear_model.LinearRegression(), coef, intercept)
    model = MultiOutputRegressor(_log_link(estimator))
    outputs = zip(coef, intercept, strict=True)
    model.estimators_ = [_filled(_log_link(estimator), *output) for output in outputs]
    model.n_features_in_ = coef.shape[1]
    return model


def _filled(model: Any, coef: Array, intercept: Any) -> Any:
    model.coef_, model.intercept_ = np.ascontiguousarray(coef), intercept
    model.n_features_in_ = coef.shape[-1]
    return model


def _classifier(loss: Any, classes: Array, coef: Array, intercept: Array) -> Any:
    def filled(model: Any) -> Any:
        model.classes_ = classes
        return _filled(model, coef, intercept)

    if loss == "multinomial" or (loss == "log_loss" and len(coef) == 1):
        return filled(linear_model.LogisticRegression())
    # Past the fit, the loss only decides how margins become probabilities, if at all.
    if loss == "log_loss" or (loss == "modified_huber" and len(coef) == 1):
        return filled(linear_model.SGDClassifier(loss))
    model = filled(linear_model.SGDClassifier("hinge"))
    if loss == "modified_huber":
        # Under that loss, skl2onnx would take the label from clipped probabilities, which tie.
        model.predict_proba = filled(linear_model.SGDClassifier(loss)).predict_proba
    return model


def _multi_label(estimator: Any, coef: Array, intercept: Array) -> Any:
    outputs = zip(coef[:, None], intercept[:, None], strict=True)
    parts = [_classifier(estimator.loss, np.arange(2), *output) for output in outputs]
    model, example = OneVsRestClassifier(parts[0]), np.ones((1, len(coef)), int)
    example = sp.csr_matrix(example) if estimator._label_matrix == "sparse" else example
    model.label_binarizer_ = LabelBinarizer(sparse_output=True).fit(example)
    model.estimators_, model.classes_ = parts, estimator.classes_.copy()
    model.n_features_in_ = coef.shape[1]
    return model


def _log_link(estimator: Any) -> Any:
    if estimator.loss == "poisson":
        model = linear_model.PoissonRegressor()
    elif estimator.loss == "gamma":
        model = linear_model.GammaRegressor()
    else:
        model = linear_model.TweedieRegressor(power=estimator.power, link="log")
    return model.fit([[0.0]], [1.0])  # Only fit sets up the link.
