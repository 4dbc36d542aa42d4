"""Classification problems on real text and images, and how far a model is from their optimum."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.special import logsumexp

from benchmarks.support import corpora
from benchmarks.support.clock import timed
from benchmarks.support.objective import Array
from fastsgd import SGDClassifier

ALPHA, EXCESS = 1e-4, 1e-4
ONE_CLASS = 6  # Artefacts among the glosses, shirts among the images: the hardest of each.
_REFERENCE_TOL = 1e-6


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


def objective(X: Any, y: Array, loss: str, coef: Array, intercept: Any, l1: float = 0.0) -> float:
    """Return the objective of one class against the rest, or the multinomial one."""
    margins = X @ np.transpose(coef) + intercept
    penalty = l1 * np.abs(coef).sum() if l1 else ALPHA * np.vdot(coef, coef) / 2
    if loss == "multinomial":
        return float(np.mean(logsumexp(margins, axis=1) - margins[np.arange(len(y)), y]) + penalty)
    margins = np.where(y, 1, -1) * np.ravel(margins)
    losses = np.maximum(1 - margins, 0) if loss == "hinge" else np.logaddexp(0, -margins)
    return float(losses.mean() + penalty)


def excess_of(X: Any, y: Array, loss: str, l1: float = 0.0) -> Callable[[Array, Any], float]:
    """Return the function from a model to its excess over a fit with a hundredth of the tol."""
    options = {"penalty": "l1", "alpha": l1} if l1 else {}
    tight = SGDClassifier(loss, tol=_REFERENCE_TOL, random_state=1, **options).fit(X, y)
    optimum = objective(X, y, loss, tight.coef_, tight.intercept_, l1)
    return lambda coef, intercept: objective(X, y, loss, coef, intercept, l1) / optimum - 1


def time_to_excess(
    models: Iterable[Any], X: Any, y: Array, excess: Callable[[Array, Any], float], cap: float
) -> tuple[float, bool]:
    """Fit ever stricter models. Return the time of the first that is good enough, or too slow."""
    for model in models:
        seconds, _ = timed(model.fit, X, y)
        if (reached := excess(model.coef_, model.intercept_) <= EXCESS) or seconds > cap:
            break
    return seconds, reached
