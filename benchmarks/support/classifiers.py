"""Classification problems on real text and images."""

from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

import numpy as np

from benchmarks.support import corpora
from benchmarks.support.clock import timed
from benchmarks.support.fitting import model_of
from benchmarks.support.objective import Array, Problem
from benchmarks.support.optimum import excess

EXCESS = 1e-4
ONE_CLASS = 6  # Artefacts among the glosses, shirts among the images: the hardest of each.


@lru_cache(maxsize=1)
def table(name: str) -> tuple[Any, Array]:
    if name.startswith("fashion"):
        pixels, labels = corpora.fashion()
        return pixels / 255 if name.endswith("255") else pixels, labels
    if name == "8k embeddings":
        X, y = corpora.embeddings()
        rows = np.flatnonzero(np.isin(y, np.argsort(np.bincount(y))[-10:]))
        rows = np.random.default_rng(0).permutation(rows)[:8000]
        return X[rows], y[rows]
    return corpora.embeddings() if name == "embeddings" else corpora.glosses(name)


@cache  # So that its optimum is found once.
def one_class(name: str, loss: str, **options: Any) -> Problem:
    X, y = table(name)
    X = X.astype(np.float64) if X.dtype == np.uint8 else X
    return Problem(X, np.where(y == np.unique(y)[ONE_CLASS], 1.0, -1.0), loss, **options)


def all_classes(name: str) -> Problem:
    X, y = table(name)
    return Problem(X, np.unique(y, return_inverse=True)[1], "multinomial")


def seconds_to_excess(models: Iterable[Any], problem: Problem, cap: float) -> tuple[float, bool]:
    """Fit ever stricter models. Return the time of the first that is good enough, or too slow."""
    for model in models:
        seconds, _ = timed(model.fit, problem.X, problem.y)
        if (reached := excess(problem, model_of(model)) <= EXCESS) or seconds > cap:
            break
    return seconds, reached
