"""Each peer, set up for a problem's own objective. None of this setting up is timed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
from sklearn import linear_model, svm

from benchmarks.support import baseline
from benchmarks.support.fitting import estimator_for, model_of
from benchmarks.support.objective import Array, Problem

# Trains from scratch for a number of epochs or iterations. It returns the model, or a
# function that does if reading the model out is slow and no part of training.
Fit = Callable[[int], Array | Callable[[], Array]]

_NEVER = 1e-15  # A tolerance that leaves the stopping to the number of iterations.


def _trainer(problem: Problem, kind: Any, **options: Any) -> Fit:
    return lambda effort: model_of(kind(max_iter=effort, **options).fit(problem.X, problem.y))


def _total_alpha(problem: Problem) -> float:
    """Return the penalty for libraries that sum the loss instead of averaging it."""
    return problem.alpha * len(problem.y)


def _passes(problem: Problem, model: Any, n_passes: int) -> Array:
    for X, y in problem.chunks * n_passes:
        model.partial_fit(X, y, classes=[-1.0, 1.0])
    return model_of(model)


def gradient_descent(problem: Problem, threads: int) -> Fit:
    return partial(baseline.descend, problem, baseline.best_step(problem, 1e-4))


def normal_equations(problem: Problem, threads: int) -> Fit:
    """Without a copy of X. Centring the products loses digits if a mean dwarfs its spread."""

    def solve(effort: int) -> Array:
        X, y, n_rows = problem.X, problem.y, len(problem.y)
        mean = np.ones(n_rows) @ X / n_rows
        gram = X.T @ X / n_rows - np.outer(mean, mean) + problem.alpha * np.eye(len(mean))
        coef = scipy.linalg.solve(gram, (y - y.mean()) @ X / n_rows, assume_a="pos")
        return np.append(coef, y.mean() - mean @ coef)

    return solve


def online_fastsgd(problem: Problem, threads: int) -> Fit:
    _passes(problem, estimator_for(problem), 1)  # It compiles.
    return lambda n_passes: _passes(problem, estimator_for(problem), n_passes)


def _sgd(problem: Problem, **options: Any) -> Any:
    kind = linear_model.SGDClassifier if problem.is_classification else linear_model.SGDRegressor
    return kind(
        problem.loss, penalty=problem.penalty, alpha=problem.alpha, random_state=0, **options
    )


def default_sgd(problem: Problem, threads: int) -> Fit:
    if problem.chunk_rows:
        return lambda effort: _passes(problem, _sgd(problem), 1)
    return lambda effort: model_of(_sgd(problem).fit(problem.X, problem.y))


def tuned_sgd(problem: Problem, threads: int, step: float | None) -> Fit:
    """With its own schedule, or averaged at a constant rate in units of the rows' size."""
    X, n_rows = problem.X, len(problem.y)
    entries = X.data if problem.is_sparse else X.ravel()
    curvature = (entries @ entries / n_rows + 1) * (0.25 if problem.loss == "log_loss" else 1)

    def train(epochs: int) -> Array:
        model = _sgd(problem, tol=None, max_iter=epochs)
        if step:  # The average leaves out the first half, which is far from the optimum.
            rate, skipped = step / curvature, epochs * n_rows // 2
            model.set_params(learning_rate="constant", eta0=rate, average=skipped)
        if problem.chunk_rows:
            return _passes(problem, model, epochs)
        return model_of(model.fit(X, problem.y))

    return train


def ridge(problem: Problem, threads: int) -> Fit:
    """Cholesky on dense X, conjugate gradients on sparse X."""
    return _trainer(problem, linear_model.Ridge, alpha=_total_alpha(problem), tol=_NEVER)


def _logistic(problem: Problem, solver: str, **options: Any) -> Fit:
    options |= {"C": 1 / _total_alpha(problem), "solver": solver, "tol": _NEVER, "random_state": 0}
    l1_ratio = float(problem.penalty == "l1")
    return _trainer(problem, linear_model.LogisticRegression, l1_ratio=l1_ratio, **options)


def glm(problem: Problem, threads: int, solver: str) -> Fit:
    if problem.is_classification:
        return _logistic(problem, solver)
    options = {"power": int(problem.loss == "poisson"), "alpha": problem.alpha, "solver": solver}
    return _trainer(problem, linear_model.TweedieRegressor, tol=_NEVER, **options)


def saga(problem: Problem, threads: int) -> Fit:
    if problem.is_classification:
        return _logistic(problem, "saga")
    # It refuses an intercept on sparse X. The scaler has centred y, and one-hot rows span one.
    options = {"solver": "saga", "fit_intercept": not problem.is_sparse, "random_state": 0}
    return _trainer(problem, linear_model.Ridge, alpha=_total_alpha(problem), tol=_NEVER, **options)


def liblinear(problem: Problem, threads: int, dual: bool) -> Fit:
    """It penalises the intercept. Where that matters, a longer constant column makes it less."""
    if problem.loss == "log_loss":
        length = 100 if problem.penalty == "l1" else 1 if problem.is_sparse else 3
        return _logistic(problem, "liblinear", dual=dual, intercept_scaling=length)
    options = {"dual": dual, "tol": _NEVER, "random_state": 0}
    if problem.loss == "hinge":
        # It shrinks its active set only relative to tol, so tol is its measure of effort.
        options |= {"loss": "hinge", "C": 1 / _total_alpha(problem), "intercept_scaling": 2}
        return _by_tolerance(problem, svm.LinearSVC, **options)
    options |= {"loss": "squared_epsilon_insensitive", "C": 0.5 / _total_alpha(problem)}
    return _trainer(problem, svm.LinearSVR, **options)


def _by_tolerance(problem: Problem, kind: Any, loosest: float = 10.0, **options: Any) -> Fit:
    """For solvers with working sets, which are at their best when they choose when to stop."""

    def train(effort: int) -> Array:
        model = kind(**options | {"tol": loosest / effort**2, "max_iter": 10**6})
        return model_of(model.fit(problem.X, problem.y))

    return train


def rehline(problem: Problem, threads: int, intercept_scaling: float) -> Fit:
    from rehline import plq_Ridge_Classifier, plq_Ridge_Regressor

    options = {"C": 1 / _total_alpha(problem), "intercept_scaling": intercept_scaling}
    if problem.loss == "hinge":
        return _by_tolerance(problem, plq_Ridge_Classifier, loss={"name": "svm"}, **options)
    loss = {"name": "QR", "qt": problem.quantile}
    return _by_tolerance(problem, plq_Ridge_Regressor, 100.0, loss=loss, **options)


def skglm(problem: Problem, threads: int) -> Fit:
    from skglm import SparseLogisticRegression

    SparseLogisticRegression(problem.alpha).fit(problem.X[::50], problem.y[::50])  # It compiles.
    return _by_tolerance(problem, SparseLogisticRegression, 10 * problem.alpha, alpha=problem.alpha)


def cyanure(problem: Problem, threads: int, solver: str) -> Fit:
    from cyanure.estimators import LogisticRegression, Regression

    kind = LogisticRegression if problem.loss == "log_loss" else Regression
    options = {"solver": solver, "n_threads": threads, "verbose": False, "safe": False}
    options |= {"penalty": problem.penalty, "lambda_1": problem.alpha}
    return _trainer(problem, kind, tol=_NEVER, **options)


def snap_ml(problem: Problem, threads: int, dual: bool) -> Fit:
    from snapml import LinearRegression, LogisticRegression

    kind = LogisticRegression if problem.loss == "log_loss" else LinearRegression
    options = {"dual": dual, "n_jobs": threads, "fit_intercept": True, "random_state": 0}
    return _trainer(problem, kind, regularizer=_total_alpha(problem), tol=_NEVER, **options)


def glum(problem: Problem, threads: int) -> Fit:
    from glum import GeneralizedLinearRegressor

    family = "poisson" if problem.loss == "poisson" else "normal"
    options = {"family": family, "alpha": problem.alpha, "l1_ratio": 0, "gradient_tol": 1e-8}
    return _trainer(problem, GeneralizedLinearRegressor, **options)
