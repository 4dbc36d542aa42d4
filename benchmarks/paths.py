"""Choosing alpha against scikit-learn and adelie, and the penalty's options against peers.

Both sides get the same standardised columns, folds and alphas, and keep their other defaults.
"""

import os
import subprocess
import warnings
from functools import cache
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import nnls
from scipy.signal import lfilter
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import (
    LassoCV,
    LogisticRegressionCV,
    QuantileRegressor,
    RidgeCV,
    SGDClassifier,
)
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.preprocessing import StandardScaler, scale

from benchmarks.support import corpora
from benchmarks.support.clock import best_seconds, timed
from benchmarks.support.figures import Figure, Target, ratio, skipped, tracker
from benchmarks.support.generated import correlated
from benchmarks.support.objective import Array
from benchmarks.support.sizes import rows
from fastsgd import SGDClassifierCV, SGDRegressor, SGDRegressorCV

_ALL_CLASSES = "pooled Fashion, all classes"
# "Fashion" and all classes take minutes.
_SPEED_UPS = {"LassoCV": 5, "RidgeCV": 2, "Fashion": 3, "pooled Fashion": 3, _ALL_CLASSES: 3}
_SHIRT = 6  # the hardest class
_TIGHT = 1e-14
_LASSO_SEARCHES = {
    f"{n_rows}x{n_columns}, {kind} correlated": (n_rows, n_columns, kind)
    for n_rows, n_columns in ((500, 20_000), (5000, 2000))
    for kind in ("neighbours", "all")
}
# adelie needs NumPy 1, so this variable names the interpreter of an environment that has it.
_ADELIE_PYTHON = "FASTSGD_ADELIE_PYTHON"
# It gets the column order that it prefers, and unlike ours it does not go on to fit all rows.
_ADELIE = """
import sys, time
import adelie, numpy as np, threadpoolctl

threadpoolctl.threadpool_limits(1)
X, y = (np.load(sys.argv[1])[name] for name in "Xy")
options = dict(min_ratio=0.01, lmda_path_size=30, n_folds=5, seed=0, progress_bar=False)
seconds = []
for _ in range(2):
    started = time.perf_counter()
    search = adelie.cv_grpnet(X, adelie.glm.gaussian(y), **options)
    seconds.append(time.perf_counter() - started)
np.random.seed(0)
order = np.random.choice(len(y), len(y), replace=False)  # Its folds are fifths of this.
results = dict(alphas=search.lmdas, losses=search.avg_losses, order=order)
np.savez(sys.argv[1], seconds=min(seconds), **results)
"""


class _Match(NamedTuple):
    speed_up: Figure
    loss_ratio: Figure


def _on_images(case: str) -> tuple[Any, Any, Array, Array, int]:
    """Shirts or all classes, from all pixels or from the means of squares of four."""
    pixels, labels = corpora.fashion()
    if case != "Fashion":
        pixels = pixels.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)).reshape(len(labels), -1)
    loss, y = ("multinomial", labels) if case == _ALL_CLASSES else ("log_loss", labels == _SHIRT)
    n_rows = len(labels) * 11 // 12
    Cs = np.geomspace(1e-4, 1e4, 10)  # the peer's default
    ours = SGDClassifierCV(loss, alphas=1 / (Cs * n_rows * 0.8), random_state=0)
    peer = LogisticRegressionCV(Cs=Cs, scoring="neg_log_loss")
    return ours, peer, scale(pixels.astype(float)), y, n_rows


def _entrants(case: str) -> tuple[Any, Any, Array, Array, int]:
    """Return our estimator, the peer, X, y, and how many rows train. The others are the test."""
    if case not in ("LassoCV", "RidgeCV"):
        return _on_images(case)
    n_rows = rows(200_000)
    problem = correlated(n_rows * 5 // 4, 100)
    X, y = scale(problem.X), problem.y
    if case == "LassoCV":
        largest = np.abs(X.T @ (y - y.mean())).max() / len(y)
        alphas = largest * np.geomspace(1, 1e-3, 30)  # the peer's default
        return SGDRegressorCV(penalty="l1", alphas=alphas), LassoCV(alphas=alphas), X, y, n_rows
    # With cv=5, RidgeCV is a grid search. Its default, leave-one-out, is its fast way.
    alphas = np.geomspace(1e2, 1e-6, 30)
    return SGDRegressorCV(alphas=alphas), RidgeCV(alphas * n_rows), X, y, n_rows


def _test_loss(model: Any, X: Array, y: Array) -> float:
    if is_classifier(model):
        return log_loss(y, model.predict_proba(X))
    return mean_squared_error(y, model.predict(X))


@cache
def _match(case: str) -> _Match:
    is_long = case not in ("LassoCV", "RidgeCV")
    if is_long and not corpora.FASHION.exists():
        return _Match(*[skipped("dataset-fashion-mnist not installed")] * 2)
    ours, peer, X, y, n_rows = _entrants(case)
    training, test = (X[:n_rows], y[:n_rows]), (X[n_rows:], y[n_rows:])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.simplefilter("ignore", FutureWarning)
        peer_seconds = min(timed(peer.fit, *training)[0] for _ in range(2 - is_long))
    clone(ours).fit(X[:2000, ::10], y[:2000])  # Loads the compiled kernels.
    (seconds,) = best_seconds(lambda: ours.fit(*training), repeats=2 - is_long)
    losses = [_test_loss(model, *test) for model in (ours, peer)]
    note = "{:.6g} / {:.6g}".format(*losses)
    return _Match(ratio(peer_seconds, seconds), Figure(100 * (losses[0] / losses[1] - 1), note))


@tracker("ratio", {case: Target(goal) for case, goal in _SPEED_UPS.items()})
def track_choosing_alpha(case: str) -> Figure:
    """Time to choose alpha on five folds and refit: the peer's / ours"""
    return _match(case).speed_up


@tracker("%", dict.fromkeys(_SPEED_UPS, Target(at_most=0.1)))
def track_chosen_loss(case: str) -> Figure:
    """Loss on new rows at the chosen alpha, above the peer's"""
    return _match(case).loss_ratio


@tracker("ratio", {"150x4": Target(1 / 1.5)})
def track_small_hinge_search(case: str) -> Figure:
    """Ten alphas on three folds of three classes: a grid search of scikit-learn's SGD / ours"""
    X, y = load_iris(return_X_y=True)
    ours = SGDClassifierCV(alphas=10, cv=3).fit(X := scale(X), y)
    peer = GridSearchCV(SGDClassifier(random_state=0), {"alpha": ours.alphas_}, cv=3)
    return ratio(*best_seconds(lambda: peer.fit(X, y), lambda: ours.fit(X, y)))


def _wide_table(n_rows: int, n_columns: int, kind: str) -> tuple[Array, Array]:
    """Standardised columns, fifty of which matter. All or neighbouring ones correlate by a half."""
    generator = np.random.default_rng(0)
    X = generator.standard_normal((n_rows, n_columns))
    if kind == "all":
        X = scale(X + generator.standard_normal((n_rows, 1)))
    else:
        X = scale(lfilter([1.0], [1.0, -0.5], X))
    signal = X[:, generator.choice(n_columns, 50, replace=False)] @ generator.standard_normal(50)
    return np.ascontiguousarray(X), signal + signal.std() / 2 * generator.standard_normal(n_rows)


@tracker("ratio", dict.fromkeys(_LASSO_SEARCHES, Target(1)))
def track_lasso_search(case: str) -> Figure:
    """Thirty alphas down to a hundredth of the largest, on five folds: adelie's time / ours"""
    if not (python := os.environ.get(_ADELIE_PYTHON)):
        return skipped(f"{_ADELIE_PYTHON} is not set")
    n_rows, n_columns, kind = _LASSO_SEARCHES[case]
    X, y = _wide_table(rows(n_rows), n_columns, kind)
    with TemporaryDirectory() as folder:
        np.savez(path := f"{folder}/table.npz", X=np.asfortranarray(X), y=y)
        subprocess.run([python, "-I", "-c", _ADELIE, path], check=True)
        theirs = dict(np.load(path))
    folds = [(theirs["order"][a], theirs["order"][b]) for a, b in KFold(5).split(X)]
    ours = SGDRegressorCV(penalty="l1", alphas=theirs["alphas"], cv=folds, standardize=False)
    figure = ratio(float(theirs["seconds"]), *best_seconds(lambda: ours.fit(X, y), repeats=2))
    # Its losses leave out the constant y^2 / 2.
    difference = np.abs(1 + (theirs["losses"] + np.mean(y**2) / 2) / ours.cv_scores_.mean(axis=1))
    return Figure(figure, f"{figure.note}; held-out losses within {difference.max():.1%}")


@tracker("ratio", dict.fromkeys(("1e-2", "1e-4"), Target(1)))
def track_wide_quantile_lasso(case: str) -> Figure:
    """The median under L1 on 200x1500, at an alpha: the time of `QuantileRegressor` / ours"""
    X, y = _wide_table(rows(200), 1500, "all")
    theirs = QuantileRegressor(alpha=float(case))
    ours = SGDRegressor("quantile", penalty="l1", alpha=float(case))
    figure = ratio(*best_seconds(lambda: theirs.fit(X, y), lambda: ours.fit(X, y), repeats=2))
    exact, reached = (
        np.mean(np.abs(y - m.predict(X))) / 2 + m.alpha * np.abs(m.coef_).sum()
        for m in (theirs, ours)
    )
    excess = reached / exact - 1
    return Figure(figure * (excess <= ours.tol), f"{figure.note}; excess {excess:.0e}")


def _glum(X: Array, y: Array) -> tuple[Array, Array]:
    from glum import GeneralizedLinearRegressor

    factors, shared = np.arange(X.shape[1]) % 4 / 2, {"alpha": 0.1, "l1_ratio": 0.5}
    peer = GeneralizedLinearRegressor(P1=factors, P2=factors, gradient_tol=1e-9, **shared)
    ours = SGDRegressor(penalty="elasticnet", penalty_factor=factors, tol=_TIGHT, **shared)
    return ours.fit(X, y).coef_, peer.fit(X, y).coef_


def _scaler(X: Array, y: Array) -> tuple[Array, Array]:
    scaler, plain = StandardScaler().fit(X), SGDRegressor(penalty="elasticnet", alpha=0.1)
    behind = plain.set_params(tol=_TIGHT).fit(scaler.transform(X), y).coef_ / scaler.scale_
    return plain.set_params(standardize=True).fit(X, y).coef_, behind


def _nnls(X: Array, y: Array) -> tuple[Array, Array]:
    ours = SGDRegressor(penalty=None, positive=True, tol=_TIGHT).fit(X, y)
    return ours.coef_, nnls(X - X.mean(axis=0), y - y.mean())[0]


_PEERS = {"penalty_factor, glum": _glum, "standardize, scaler": _scaler, "positive, nnls": _nnls}


@tracker("ratio", dict.fromkeys(_PEERS, Target(at_most=1e-6)), needs=("glum",))
def track_option_difference(case: str) -> Figure:
    """Largest difference from the peer's coefficients / their largest, in column spreads"""
    problem = correlated(rows(20_000), 30)
    ours, theirs = np.array(_PEERS[case](problem.X, problem.y)) * problem.X.std(axis=0)
    return Figure(np.abs(ours - theirs).max() / np.abs(theirs).max())
