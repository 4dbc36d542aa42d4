"""Save the fixtures of a new format version: ``PYTHONPATH=.:tests python <this file>``.

Each holds a model, a next chunk, and the margins before and after learning from it.
Fixtures of released versions are never written again.
"""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp
from support import one_hot_table, plain_table, raw_table

from fastsgd import SGDClassifier, SGDClassifierCV, SGDRegressor, SGDRegressorCV, schedules
from fastsgd._estimator.pickling import FORMAT_VERSION
from fastsgd.losses import get_loss


def margins(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def examples():
    X, y = raw_table(60)
    yield "regressor", SGDRegressor(random_state=0).fit(X, y), X[:9], -y[:9]
    labels = np.array(["low", "middle", "high"])[np.digitize(y, [45, 55])]
    yield "classifier", SGDClassifier("log_loss", random_state=0).fit(X, labels), X[:9], labels[:9]
    yield "mid_stream", SGDRegressor(random_state=0).partial_fit(X[:50], y[:50]), X[50:], y[50:]
    X, y = one_hot_table(60, 160)
    model = SGDRegressor("huber", random_state=0).partial_fit(X[:50], y[:50])
    yield "mid_stream_wide", model, X[50:].toarray(), y[50:]
    X, y = plain_table(60)
    options = {"learning_rate": schedules.InverseTime(0.05, 0.1), "optimizer": "adam"}
    model = SGDRegressor(**options, average=True, random_state=0).partial_fit(X[:50], y[:50])
    yield "mid_schedule", model, X[50:], y[50:]
    model = SGDRegressor(get_loss("huber", epsilon=0.5), random_state=0).fit(X[:50], y[:50])
    yield "loss_object", model, X[50:], y[50:]
    options = {"learning_rate": "adaptive", "penalty": "l1", "alpha": 0.01, "random_state": 0}
    labels = np.digitize(y, np.quantile(y, [0.3, 0.6]))
    model = SGDClassifier(**options).fit(X[:50], labels[:50])
    yield "multiclass_schedule", model, X[50:], labels[50:]
    for name, X in (("online", raw_table(60)[0]), ("online_wide", one_hot_table(60, 160)[0])):
        model = SGDClassifier("log_loss", random_state=0)
        model.partial_fit(X[:50], labels[:50], classes=[0, 1, 2])
        yield f"multiclass_{name}", model, sp.csr_array(X)[50:].toarray(), labels[50:]
    model = SGDClassifier("log_loss", random_state=0).fit(X[:50], labels[:50])
    yield "multiclass_fit_wide", model, X[50:].toarray(), labels[50:]
    model = SGDClassifier("multinomial", half_life=20, random_state=0)
    model.partial_fit(X[:50], labels[:50], classes=[0, 1, 2]).sparsify()
    yield "multinomial_half_life_sparsified", model, X[50:].toarray(), labels[50:]
    targets = np.column_stack([y, 1e3 * labels])
    model = SGDRegressor("absolute_error", random_state=0).partial_fit(X[:50], targets[:50])
    yield "several_outputs_wide", model, X[50:].toarray(), targets[50:]
    model = SGDClassifier("multinomial", random_state=0).fit(X[:50], labels[:50])
    yield "multinomial_fit_wide", model, X[50:].toarray(), labels[50:]
    X, y = raw_table(12, 301)
    model = SGDRegressor(random_state=0).partial_fit(X[:8], y[:8])
    yield "mid_stream_dense_wide", model, X[8:], y[8:]
    X, y = raw_table(60, 2)
    shop = np.resize(["north", "south", "7", None], 60)
    frame = pd.DataFrame({"area": X[:, 0], "shop": shop, "year": X[:, 1]})
    frame["floor"] = pd.Categorical(labels, [2, 1, 0, 5])
    yield "frame", SGDRegressor(random_state=0).fit(frame[:50], y[:50]), frame[50:], y[50:]
    frame["shop"] = pd.Categorical(shop)
    model = SGDClassifier("log_loss", random_state=0)
    model.partial_fit(frame[:50], y[:50] > 50, classes=[False, True])
    yield "frame_mid_stream", model, frame[50:], y[50:] > 50
    days = (np.datetime64("2024-01-01") + 3 * np.arange(60)).astype(str)
    frame = frame.assign(day=days, area=frame["area"].mask(np.arange(60) % 7 == 0))
    pairs = [("shop", "floor"), ("year", "shop"), ("area", "year")]
    model = SGDRegressor("huber", interactions=pairs, random_state=0).fit(frame[:50], y[:50])
    yield "gaps_dates_interactions", model, frame[50:], y[50:]
    frame["street"] = pd.Categorical(np.arange(60) % 50)
    frame["door"] = pd.Categorical(np.arange(60) % 49)
    model = SGDRegressor(interactions="pairs", random_state=0).partial_fit(frame[:50], y[:50])
    yield "numbers_beside_levels", model, frame[50:], y[50:]
    marks = np.column_stack([y > 50, y > 55, y < 45]).astype(int)
    yield "multilabel", SGDClassifier(random_state=0).fit(X[:50], marks[:50]), X[50:], marks[50:]


def searches():
    """These have no partial_fit, so their next chunk is a new fit."""
    X, y = raw_table(60, 2)
    frame = pd.DataFrame({"area": X[:, 0], "shop": np.resize(["north", "south"], 60)})
    yield "regressor_cv", SGDRegressorCV(alphas=[1, 0.1], random_state=0).fit(frame, y), frame, -y
    model = SGDClassifierCV("log_loss", alphas=[1, 0.1], cv=2, random_state=0)
    yield "classifier_cv", model.fit(X, y > 50), X, y < 50


def go_on(model, X, y):
    return getattr(model, "partial_fit", model.fit)(X, y)


def as_plain(X):
    """A fixture must outlive the pandas that made it."""
    if not isinstance(X, pd.DataFrame):
        return X
    categories = {name: X[name].cat.categories.tolist() for name in X.select_dtypes("category")}
    return X.astype(object).where(X.notna(), None).to_dict("list"), categories


def load(path):
    saved, X, *rest = pickle.loads(path.read_bytes())
    if isinstance(X, tuple):
        X = pd.DataFrame(X[0]).astype({k: pd.CategoricalDtype(v) for k, v in X[1].items()})
    return pickle.loads(saved), X, *rest


if __name__ == "__main__":
    for name, model, X, y in (*examples(), *searches()):
        saved, before = pickle.dumps(model, 5), margins(model, X)
        fixture = saved, as_plain(X), y, before, margins(go_on(pickle.loads(saved), X, y), X)
        path = Path(__file__).parent / f"format_{FORMAT_VERSION}_{name}.pickle"
        if not path.exists():
            path.write_bytes(pickle.dumps(fixture, 5))
