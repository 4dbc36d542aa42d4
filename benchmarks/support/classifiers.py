"""Classification problems on real text and images."""

import warnings
from collections.abc import Callable, Iterable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from benchmarks.support import corpora
from benchmarks.support.clock import timed
from benchmarks.support.figures import Figure, skipped
from benchmarks.support.fitting import model_of
from benchmarks.support.objective import Array, Problem
from benchmarks.support.optimum import excess
from benchmarks.support.sizes import rows

EXCESS = 1e-4
ONE_CLASS = 6  # Artefacts among the glosses, shirts among the images: the hardest of each.


@lru_cache(maxsize=1)
def table(name: str) -> tuple[Any, Array]:
    if name.startswith("fashion"):
        pixels, labels = corpora.fashion()
        return pixels / 255 if name.endswith("255") else pixels, labels
    if name == "pooled":
        pixels, labels = corpora.fashion()
        return pixels.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)).reshape(-1, 196) / 255, labels
    if name == "505 classes":
        return corpora.parents()
    if name == "1,000 classes":
        return corpora.generated_classes(1000, rows(40_000), 20_000)
    if name == "8k embeddings":
        X, y = corpora.embeddings()
        kept = np.flatnonzero(np.isin(y, np.argsort(np.bincount(y))[-10:]))
        kept = np.random.default_rng(0).permutation(kept)[:8000]
        return X[kept], y[kept]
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


def on_real_data(function: Callable[[str], Figure]) -> Callable[[str], Figure]:
    def measure(case: str) -> Figure:
        if not (corpora.WORDNET.exists() and corpora.FASHION.exists()):
            return skipped("needs the Debian packages named in benchmarks/support/corpora.py")
        with warnings.catch_warnings(action="ignore"):  # Ours show in converged_.
            return function(case)

    measure.__name__, measure.__doc__ = function.__name__, function.__doc__
    return measure


def judged(figure: Figure, model: Any, problem: Problem) -> Figure:
    """A wrong answer is never fast. Of many classes, the problem's is the one that is checked."""
    found = model_of(model)
    reached = excess(problem, found if found.ndim == 1 else found[:, ONE_CLASS])
    note = f"{figure.note}; {model.solver_}, excess {reached:.0e}"
    return Figure(figure * (model.converged_ and reached <= EXCESS), note, figure.is_lower_bound)


def warmed_up(model: Any, X: Any, y: Any) -> Callable[[], Any]:
    """Compile what a fit needs, on a part of the rows."""
    model.fit(X[::7], y[::7])
    return partial(model.fit, X, y)
