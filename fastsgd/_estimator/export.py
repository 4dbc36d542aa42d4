"""A fitted model as plain scikit-learn objects, which need neither fastsgd nor Numba."""

from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse as sp
from sklearn import linear_model
from sklearn.base import is_classifier
from sklearn.compose import ColumnTransformer
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from fastsgd._input.levels import Levels, widths
from fastsgd._jit.compilation import Array
from fastsgd.losses import get_loss

_PANDAS_GAP = "\0<NA>"  # It keeps a place for pandas.NA.


def to_sklearn(estimator: Any) -> Any:
    coef = estimator.coef_
    coef = np.array(coef.toarray() if sp.issparse(coef) else coef, np.float64, ndmin=2)
    if levels := estimator._model.encoding.levels:
        encoder, sources = _encoder(estimator, levels)
        return Pipeline([("encode", encoder), ("model", _model(estimator, coef[:, sources]))])
    model = _model(estimator, coef)
    if hasattr(estimator, "feature_names_in_"):
        for part in (model, *getattr(model, "estimators_", ())):
            part.feature_names_in_ = estimator.feature_names_in_.copy()
    return model


def _model(estimator: Any, coef: Array) -> Any:
    intercept = np.array(estimator.intercept_, np.float64, ndmin=1)
    if is_classifier(estimator):
        model = _classifier(estimator.loss, len(coef))
        model.classes_ = estimator.classes_.copy()
        return _filled(model, coef, intercept)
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


def _classifier(loss: Any, n_outputs: int) -> Any:
    if loss == "multinomial" or (loss == "log_loss" and n_outputs == 1):
        return linear_model.LogisticRegression()
    # Past the fit, the loss only decides how margins become probabilities, if at all.
    return linear_model.SGDClassifier(loss if loss in ("log_loss", "modified_huber") else "hinge")


def _log_link(estimator: Any) -> Any:
    if estimator.loss == "poisson":
        model = linear_model.PoissonRegressor()
    elif estimator.loss == "gamma":
        model = linear_model.GammaRegressor()
    else:
        model = linear_model.TweedieRegressor(power=estimator.power, link="log")
    return model.fit([[0.0]], [1.0])  # Only fit sets up the link.


def _encoder(estimator: Any, levels: Levels) -> tuple[ColumnTransformer, list[int]]:
    """Return a fitted encoder, and for each column that it makes, its place in ``coef_``."""
    names, coding = estimator._model.encoding.names, estimator._model.encoding.saved()
    if coding["renamed"]:
        raise ValueError(
            f"The levels of column {names[coding['renamed'][0]]!r} are neither text nor numbers, "
            "so OneHotEncoder would not find them. Convert the column to text and fit again."
        )
    counts = widths(levels, len(names))
    firsts = (np.cumsum(counts) - counts).tolist()
    keys = names if hasattr(estimator, "feature_names_in_") else range(len(names))
    numeric = [j for j in range(len(names)) if j not in levels]
    steps: list[tuple[str, Any, list[Any]]] = []
    if numeric:
        as_floats = StandardScaler(with_mean=False, with_std=False)  # "passthrough" fails on Arrow.
        steps.append(("numbers", as_floats, [keys[j] for j in numeric]))
    sources, row = [firsts[j] for j in numeric], {name: [0.0] for name in names}
    for j, known in levels.items():
        categories, numbers = _categories(known, coding["library"])
        encoder = OneHotEncoder(categories=[categories], handle_unknown="ignore")
        steps.append((f"levels_{j}", encoder, [keys[j]]))
        sources += [firsts[j] + number for number in numbers]
        row[names[j]] = categories[:1].tolist()
    example = nw.from_dict(row, backend=coding["library"]).to_native()
    if keys is not names:  # Only pandas has names that are not text.
        example.columns = keys
    transformer = ColumnTransformer(steps, sparse_threshold=1.0, verbose_feature_names_out=False)
    transformer.fit(example)
    if coding["library"] == "pandas":
        _name_pandas_gaps(transformer)
    return transformer, sources


def _name_pandas_gaps(transformer: ColumnTransformer) -> None:
    """OneHotEncoder finds pandas.NA among its categories, but cannot sort it while it is fitted."""
    import pandas as pd

    for encoder in transformer.named_transformers_.values():
        for categories in getattr(encoder, "categories_", ()):
            if categories.dtype == object:
                categories[categories == _PANDAS_GAP] = pd.NA


def _categories(known: dict[Any, int], library: str) -> tuple[Array, list[int]]:
    """Return the levels as OneHotEncoder takes them, and the number of each."""
    values = [value for value in known if value is not None]
    is_text = not values or any(type(value) is str for value in values)
    values = values if is_text else sorted(values)
    # It tells apart the ways to write a gap, so each of them gets the same coefficient.
    spellings = [_PANDAS_GAP] * (library == "pandas") + [None] if is_text else []
    gaps = [*spellings, np.nan] if None in known else []
    numbers = [known[value] for value in values] + [known[None] for _ in gaps]
    return np.array(values + gaps, object if is_text else None), numbers
