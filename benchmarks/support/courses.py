"""The problems that whole fits are timed on, and the excess that each must reach."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from benchmarks.support import generated, tables
from benchmarks.support.objective import Problem
from benchmarks.support.sizes import rows


class Course(NamedTuple):
    title: str
    build: Callable[[], Problem]
    excess: float


COURSES = {
    "tall": Course("Raw correlated", lambda: generated.correlated(rows(10**6), 100), 1e-4),
    "wide": Course("Raw correlated", lambda: generated.correlated(rows(200_000), 1000), 1e-4),
    "poisson": Course("Poisson", lambda: generated.correlated(rows(10**6), 100, "poisson"), 1e-4),
    "sparse": Course(
        "Sparse log loss", lambda: generated.one_hot(rows(10**6), 10**5, "log_loss", skew=3), 1e-3
    ),
    "flights": Course("Flights, dense", tables.flights, 1e-3),
    "flights-sparse": Course("Flights, sparse", lambda: tables.flights(sparse=True), 1e-3),
    "insteval": Course("InstEval, sparse", tables.insteval, 1e-3),
}


@lru_cache(maxsize=1)  # Together they would take several gigabytes.
def load(name: str) -> Problem:
    return COURSES[name].build()
