"""Choosing alpha against scikit-learn's CV estimators, and the penalty's options against peers.

Both sides get the same standardised columns, folds and alphas, and keep their other defaults.
"""

import warnings
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import nnls
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LassoCV, LogisticRegressionCV, RidgeCV
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.preprocessing import StandardScaler, scale

from benchmarks.support import corpora
from benchmarks.support.clock import best_seconds, timed
from benchmarks.support.figures import Figure, Target, ratio, skipped, tracker
from benchmarks.support.generated import correlated
from benchmarks.support.objective import Array
from benchmarks.support.sizes import rows
from fastsgd import SGDClassifierCV, SGDRegressor, SGDRegressorCV

_SPEED_UPS = {"LassoCV": 5, "RidgeCV": 2, "Fashion": 3}  # The last takes two minutes.
_SHIRT = 6  # the hardest class
_TIGHT = 1e-14


class _Match(NamedTuple):
    speed_up: Figure
    loss_ratio: Figure


def _entrants(case: str) -> tuple[Any, Any, Array, Array, int]:
    """Return our estimator, the peer, X, y, and how many rows train. The others are the test."""
    if case == "Fashion":
        pixels, labels = corpora.fashion()
        n_rows = len(labels) * 11 // 12
        Cs = np.geomspace(1e-4, 1e4, 10)  # the peer's default
        ours = SGDClassifierCV("log_loss", alphas=1 / (Cs * n_rows * 0.8), random_state=0)
        peer = LogisticRegressionCV(Cs=Cs, scoring="neg_log_loss")
        return ours, peer, scale(pixels.astype(float)), labels == _SHIRT, n_rows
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
    if case == "Fashion" and not corpora.FASHION.exists():
        return _Match(*[skipped("dataset-fashion-mnist not installed")] * 2)
    ours, peer, X, y, n_rows = _entrants(case)
    training, test = (X[:n_rows], y[:n_rows]), (X[n_rows:], y[n_rows:])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.simplefilter("ignore", FutureWarning)
        peer_seconds = min(timed(peer.fit, *training)[0] for _ in range(1 + (y.dtype != bool)))
    clone(ours).fit(X[:2000, ::10], y[:2000])  # Loads the compiled kernels.
    (seconds,) = best_seconds(lambda: ours.fit(*training), repeats=1 if y.dtype == bool else 3)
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
