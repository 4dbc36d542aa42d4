"""Hundreds of classes, many labels, and how the time of a fit moves with classes and alpha."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from sklearn import linear_model
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import LinearSVC

from benchmarks.support import corpora
from benchmarks.support.classifiers import judged, on_real_data, one_class, table, warmed_up
from benchmarks.support.clock import best_seconds, timed
from benchmarks.support.figures import Figure, Target, duration, ratio, tracker
from benchmarks.support.memory import peak_megabytes
from benchmarks.support.sizes import is_quick, rows
from fastsgd import SGDClassifier

_TABLES = "505 classes", "1,000 classes"
_CASES = [f"{name}; {loss}" for name in _TABLES for loss in ("hinge", "log_loss")]
_SWEEPS = [
    f"{data}; {loss}" for data in ("text", "dense") for loss in ("hinge", "log_loss", "multinomial")
]
_classifier = partial(SGDClassifier, alpha=1e-4, random_state=0)


@tracker("ratio", dict.fromkeys(_CASES, Target(2)))
@on_real_data
def track_rare_classes(case: str) -> Figure:
    """Many rare classes: the time of scikit-learn's `SGDClassifier` / ours"""
    name, loss = case.split("; ")
    (X, y), ours = table(name), _classifier(loss)
    seconds, _ = timed(warmed_up(ours, X, y))
    figure = ratio(timed(linear_model.SGDClassifier(loss, random_state=0).fit, X, y)[0], seconds)
    return judged(figure, ours, one_class(name, loss))


@tracker("MB", dict.fromkeys(_CASES, Target(at_most=256)))
@on_real_data
def track_rare_class_memory(case: str) -> Figure:
    """Many rare classes: peak memory, less two copies of `coef_`"""
    name, loss = case.split("; ")
    peak = peak_megabytes(warmed_up(model := _classifier(loss), *table(name)))
    return Figure(peak - 2 * model.coef_.nbytes / 1e6, f"peak {peak:.0f} MB")


@tracker("MB", {"505 classes": Target(at_most=1000)})
@on_real_data
def track_multinomial_memory(case: str) -> Figure:
    """Multinomial loss: peak memory"""
    return Figure(peak_megabytes(warmed_up(_classifier("multinomial"), *table(case))))


@tracker("ratio", {"168 labels": Target(2)})
@on_real_data
def track_labels(case: str) -> Figure:
    """Defaults on both sides: the time of one-against-rest `LinearSVC` / ours, at its micro-F1"""
    X, Y = corpora.broader_terms()
    is_held_out = np.random.default_rng(0).random(X.shape[0]) < 0.2
    training = X[~is_held_out], Y[~is_held_out]
    models = OneVsRestClassifier(LinearSVC()), SGDClassifier(random_state=0)
    figure = ratio(timed(models[0].fit, *training)[0], timed(warmed_up(models[1], *training))[0])
    theirs, ours = (
        f1_score(Y[is_held_out], m.predict(X[is_held_out]), average="micro") for m in models
    )
    is_as_good = models[1].converged_ and ours >= theirs - 0.005
    return Figure(figure * is_as_good, f"{figure.note}; micro-F1 {ours:.4f} against {theirs:.4f}")


def _swept_table(data: str, n_classes: int) -> tuple[Any, Any]:
    if data == "text":
        return corpora.generated_classes(n_classes, rows(20_000), 10_000)
    generator = np.random.default_rng(0)
    X = generator.standard_normal((rows(5000), 30)) / 30**0.5
    centres = generator.standard_normal((30, n_classes))
    return X, np.argmax(4 * X @ centres + generator.gumbel(size=(len(X), n_classes)), axis=1)


def _largest_jump(values: Any, fit_at: Callable[[Any], Callable[[], Any]]) -> Figure:
    seconds = []
    for fit in map(fit_at, values):
        once, model = timed(fit)
        if not model.converged_:
            return Figure(np.inf, "a fit did not converge")
        seconds.append(min(once, *best_seconds(fit, repeats=1)))  # The first may compile.
    jumps = [max(a, b) / min(a, b) for a, b in pairwise(seconds)]
    k = int(np.argmax(jumps))
    steps = (f"{duration(seconds[j])} at {values[j]:g}" for j in (k, k + 1))
    return Figure(jumps[k], ", ".join(steps))


@tracker("ratio", dict.fromkeys(_SWEEPS, Target(at_most=5)))
def track_class_sweep(case: str) -> Figure:
    """From 2 to 1,000 classes, doubling: the largest jump in time"""
    data, loss = case.split("; ")
    counts = [2, 4, 8, 16] if is_quick() else [2, 3, 6, 12, 25, 50, 100, 200, 400, 700, 1000]
    return _largest_jump(counts, lambda k: partial(_classifier(loss).fit, *_swept_table(data, k)))


@tracker("ratio", dict.fromkeys(_SWEEPS, Target(at_most=5)))
def track_alpha_sweep(case: str) -> Figure:
    """Ten classes, alpha from 1e-2 to 1e-8 in half decades: the largest jump in time"""
    data, loss = case.split("; ")
    X, y = _swept_table(data, 10)
    alphas = np.geomspace(1e-2, 1e-8, 13)
    return _largest_jump(alphas, lambda alpha: partial(_classifier(loss, alpha=alpha).fit, X, y))
