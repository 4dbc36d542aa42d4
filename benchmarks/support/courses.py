"""The problems that whole fits are timed on, and the excess that each must reach."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from sklearn.preprocessing import scale

from benchmarks.support import generated, tables
from benchmarks.support.classifiers import all_classes, one_class
from benchmarks.support.objective import Problem
from benchmarks.support.sizes import rows


class Course(NamedTuple):
    title: str
    build: Callable[[], Problem]
    excess: float
    favourite: str  # The peer that is expected to be best. It goes first, and may take its time.


def _tall(loss: str = "squared_error") -> Problem:
    return generated.correlated(rows(10**6), 100, loss)


def _wide() -> Problem:
    return generated.correlated(rows(200_000), 1000)


def _one_hot() -> Problem:
    return generated.one_hot(rows(10**6), 10**5, "log_loss", skew=3)


def _tail_of_flights() -> Problem:
    """Standardised for all, since here a peer's scaler would move the penalty's optimum."""
    raw = tables.flights()
    return Problem(scale(raw.X), raw.y, "quantile", quantile=0.99)


def _hashed_stream() -> Problem:
    by_class = one_class("hashed", "log_loss")
    order = np.random.default_rng(0).permutation(len(by_class.y))
    return Problem(by_class.X[order], by_class.y[order], "log_loss", chunk_rows=1000)


_L1 = {"penalty": "l1", "alpha": 1e-5}  # It keeps about 2,000 words.
COURSES = {
    "tall": Course("Raw correlated", _tall, 1e-4, "normal-equations"),
    "wide": Course("Raw correlated", _wide, 1e-4, "normal-equations"),
    "poisson": Course("Poisson", partial(_tall, "poisson"), 1e-4, "newton-cholesky"),
    "sparse": Course("One-hot, log loss", _one_hot, 1e-3, "lbfgs"),
    "flights": Course("Flights, dense", tables.flights, 1e-3, "normal-equations"),
    "flights-sparse": Course("Flights, sparse", partial(tables.flights, True), 1e-3, "ridge-cg"),
    "insteval": Course("InstEval, sparse", tables.insteval, 1e-3, "ridge-cg"),
    "quantile": Course("Flights, quantile 0.99", _tail_of_flights, 1e-3, "rehline"),
    "hinge": Course("Text, hinge", partial(one_class, "tfidf", "hinge"), 1e-4, "liblinear-dual"),
    "l1": Course("Text, L1", partial(one_class, "tfidf", "log_loss", **_L1), 1e-4, "skglm"),
    "images": Course(
        "Images, log loss", partial(one_class, "fashion / 255", "log_loss"), 1e-4, "newton-cholesky"
    ),
    "classes": Course(
        "Embeddings, 10 classes", partial(all_classes, "8k embeddings"), 1e-4, "lbfgs"
    ),
    "pooled": Course("Pooled images, 10 classes", partial(all_classes, "pooled"), 1e-4, "lbfgs"),
    "many-classes": Course("Text, 505 classes", partial(all_classes, "505 classes"), 1e-4, "lbfgs"),
    "rare-class": Course(
        "Text, one of 505 classes",
        partial(one_class, "505 classes", "hinge"),
        1e-4,
        "liblinear-dual",
    ),
    "stream": Course("Hashed stream", _hashed_stream, 1e-2, "sgd"),
}


@lru_cache(maxsize=1)  # Together they would take several gigabytes.
def load(name: str) -> Problem:
    return COURSES[name].build()
