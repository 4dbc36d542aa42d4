"""Default fits of real text and images, beside the peers that people would otherwise use."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn import linear_model, svm

from benchmarks.support.classifiers import (
    ONE_CLASS,
    all_classes,
    judged,
    on_real_data,
    one_class,
    seconds_to_excess,
    table,
    warmed_up,
)
from benchmarks.support.clock import best_seconds, timed
from benchmarks.support.figures import Figure, Target, ratio, tracker
from benchmarks.support.fitting import estimator_for, model_of
from benchmarks.support.memory import peak_megabytes
from benchmarks.support.objective import Problem
from benchmarks.support.sizes import is_quick
from fastsgd import SGDClassifier

_LOSSES = "hinge", "log_loss"
_MANY_CLASSES = "tfidf", "embeddings", "8k embeddings", "fashion / 255", "fashion"
_TOLERANCES = [10 ** (-k / 2) for k in range(11)]
_L1_STRENGTHS = {"100 weights": 1.5e-4, "5,000 weights": 3e-6}
_CAP = 6  # A peer is cut off at this many times our time.


def _cases(tables: tuple[str, ...], target: Target) -> dict[str, Target]:
    return {f"{name}, {loss}": target for name in tables for loss in _LOSSES}


@tracker("ratio", _cases(("tfidf", "counts", "hashed"), Target(1)))
@on_real_data
def track_two_classes(case: str) -> Figure:
    """One class of the glosses: the time of scikit-learn's `SGDClassifier` / ours"""
    problem = one_class(*case.split(", "))
    models = linear_model.SGDClassifier(problem.loss, random_state=0), estimator_for(problem)
    figure = ratio(*best_seconds(*(partial(model.fit, problem.X, problem.y) for model in models)))
    return judged(figure, models[1], problem)


@tracker("ratio", _cases(_MANY_CLASSES, Target(2)))
@on_real_data
def track_all_classes(case: str) -> Figure:
    """All classes: the time of scikit-learn's `SGDClassifier` / ours"""
    name, loss = case.split(", ")
    (X, y), ours = table(name), SGDClassifier(loss, alpha=1e-4, random_state=0)
    seconds, _ = timed(warmed_up(ours, X, y))
    figure = ratio(timed(linear_model.SGDClassifier(loss, random_state=0).fit, X, y)[0], seconds)
    return judged(figure, ours, one_class(name, loss))


@tracker("ratio", _cases(_MANY_CLASSES, Target(at_most=1)))
@on_real_data
def track_class_memory(case: str) -> Figure:
    """Memory of all classes / (3 x that of two + 16 bytes a row and class + 5 x `coef_`)"""
    name, loss = case.split(", ")
    (X, y), model = table(name), SGDClassifier(loss, alpha=1e-4, random_state=0)
    two = peak_megabytes(warmed_up(model, X, y == np.unique(y)[ONE_CLASS]))
    many = peak_megabytes(warmed_up(model, X, y))
    allowed = 3 * two + (16 * len(y) * len(model.classes_) + 5 * model.coef_.nbytes) / 1e6
    return Figure(many / allowed, f"{many:.0f} MB / {allowed:.0f} MB")


def _svms(peer: str, problem: Problem) -> Iterator[Any]:
    strength = 1 / (problem.alpha * len(problem.y))
    for tol in _TOLERANCES:
        options = {"C": strength, "tol": tol, "max_iter": 10**5, "intercept_scaling": 2.0}
        if peer == "liblinear":
            yield svm.LinearSVC(loss="hinge", random_state=0, **options)
        else:
            from rehline import plq_Ridge_Classifier

            yield plq_Ridge_Classifier(loss={"name": "svm"}, **options)


_SVM_TABLES = "tfidf", "counts", "hashed", "fashion / 255"
_SVM_CASES = [f"{name}, {peer}" for name in _SVM_TABLES for peer in ("liblinear", "ReHLine")]


@tracker("ratio", dict.fromkeys(_SVM_CASES, Target(3)), needs=("rehline",))
@on_real_data
def track_hinge(case: str) -> Figure:
    """Hinge loss on one class, to the same excess: an exact solver's time / ours"""
    name, peer = case.split(", ")
    problem = one_class(name, "hinge")
    ours = estimator_for(problem)
    (seconds,) = best_seconds(partial(ours.fit, problem.X, problem.y), repeats=2)
    peer_seconds, reached = seconds_to_excess(_svms(peer, problem), problem, _CAP * seconds)
    figure = Figure(peer_seconds / seconds, ratio(peer_seconds, seconds).note, not reached)
    return judged(figure, ours, problem)


@tracker(
    "ratio",
    {"fashion / 255": Target(5), "pooled": Target(5), "tfidf": Target(2), "505 classes": Target(3)},
)
@on_real_data
def track_multinomial(case: str) -> Figure:
    """Multinomial loss: the time of `LogisticRegression` / ours, to an objective no worse"""
    problem = all_classes(case)
    X, y, ours = problem.X, problem.y, estimator_for(problem)
    theirs = linear_model.LogisticRegression(C=1 / (problem.alpha * len(y)), max_iter=1000)
    seconds, _ = timed(warmed_up(ours, X, y))
    figure = ratio(timed(theirs.fit, X, y)[0], seconds)
    mine, peers = (problem.objective(model_of(model)) for model in (ours, theirs))
    return Figure(
        figure * (ours.converged_ and mine <= peers),
        f"{figure.note}; objective {mine:.6f} against {peers:.6f}",
    )


@tracker("ratio", dict.fromkeys(_L1_STRENGTHS, Target(1)), needs=("skglm",))
@on_real_data
def track_l1(case: str) -> Figure:
    """L1 log loss on the glosses, to the same excess: the better of liblinear and skglm / ours"""
    from skglm import SparseLogisticRegression

    l1 = _L1_STRENGTHS[case]
    problem = one_class("tfidf", "log_loss", penalty="l1", alpha=l1)
    X, y, ours = problem.X, problem.y, estimator_for(problem)
    (seconds,) = best_seconds(partial(ours.fit, X, y))
    options = {
        "l1_ratio": 1,
        "solver": "liblinear",
        "C": 1 / (l1 * len(y)),
        "intercept_scaling": 100,
    }
    peers = {
        "liblinear": (
            linear_model.LogisticRegression(tol=tol / 10, random_state=0, **options)
            for tol in _TOLERANCES
        ),
    }
    if not is_quick():  # skglm compiles for half a minute in every process.
        SparseLogisticRegression(l1).fit(X[::500], y[::500])
        peers["skglm"] = (
            SparseLogisticRegression(l1, tol=tol * l1 * 10, max_iter=100) for tol in _TOLERANCES
        )
    times = {
        name: seconds_to_excess(models, problem, _CAP * seconds) for name, models in peers.items()
    }
    best = min(times, key=lambda name: (not times[name][1], times[name][0]))
    note = f"{ratio(times[best][0], seconds).note}, {best}; {np.count_nonzero(ours.coef_)} weights"
    return judged(Figure(times[best][0] / seconds, note, not times[best][1]), ours, problem)


@tracker(
    "ratio",
    dict.fromkeys(("tfidf, hinge", "tfidf, multinomial", "fashion / 255, log_loss"), Target(1)),
)
@on_real_data
def track_threads(case: str) -> Figure:
    """All classes: time on one thread / on two"""
    name, loss = case.split(", ")
    fits = [
        warmed_up(SGDClassifier(loss, alpha=1e-4, n_jobs=n_jobs, random_state=0), *table(name))
        for n_jobs in (1, 2)
    ]
    return ratio(*best_seconds(*fits, repeats=1))
