"""Save the fixtures of a new format version: ``PYTHONPATH=.:tests python <this file>``.

Each holds a model, a next chunk, and the margins before and after learning from it.
Fixtures of released versions are never written again.
"""

import pickle
from pathlib import Path

import numpy as np
from support import one_hot_table, plain_table, raw_table

from fastsgd import SGDClassifier, SGDRegressor, schedules
from fastsgd.base import FORMAT_VERSION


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


if __name__ == "__main__":
    for name, model, X, y in examples():
        saved, before = pickle.dumps(model, 5), margins(model, X)
        fixture = saved, X, y, before, margins(model.partial_fit(X, y), X)
        with (Path(__file__).parent / f"format_{FORMAT_VERSION}_{name}.pickle").open("xb") as file:
            pickle.dump(fixture, file, 5)
