"""Who races, and with which settings. Each is given the problem's own objective where it can be."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn import linear_model, svm

from benchmarks.race import vowpal_wabbit
from benchmarks.support import baseline
from benchmarks.support.fitting import model_of
from benchmarks.support.objective import LOSSES, Array, Problem

# Trains from scratch for a number of epochs or iterations. It returns the model, or a
# function that does if reading the model out is slow and no part of training.
Fit = Callable[[int], Array | Callable[[], Array]]

_NEVER = 1e-15  # A tolerance that leaves the stopping to the number of iterations.
_LIBLINEAR_ENTRIES = 10**8  # It copies X at 16 bytes an entry.


@dataclass(frozen=True)
class Entrant:
    name: str
    module: str
    prepare: Callable[..., Fit]  # From the problem, the threads and a setting. It is not timed.
    settings: tuple[dict[str, Any], ...] = ({},)  # The best one counts; the others cost nothing.
    stochastic: bool = True
    scaled: bool = True
    losses: tuple[str, ...] = ("squared_error", "log_loss")
    suits: Callable[[Problem], bool] = lambda problem: True

    def enters(self, problem: Problem) -> bool:
        return problem.loss in self.losses and self.suits(problem)


def _trainer(problem: Problem, kind: Any, **options: Any) -> Fit:
    return lambda effort: model_of(kind(max_iter=effort, **options).fit(problem.X, problem.y))


def _total_alpha(problem: Problem) -> float:
    """Return the penalty for libraries that sum the loss instead of averaging it."""
    return problem.alpha * len(problem.y)


def _gradient_descent(problem: Problem, threads: int) -> Fit:
    return partial(baseline.descend, problem, baseline.best_step(problem, 1e-4))


def _sgd(problem: Problem, threads: int, step: float) -> Fit:
    """Averaged, with a constant rate in units of the rows' size. The default rate can diverge."""
    X, n_rows = problem.X, len(problem.y)
    entries = X.data if problem.is_sparse else X.ravel()
    curvature = LOSSES[problem.loss].curvature(problem.y[:1], np.zeros(1))[0]
    rate = step / (curvature * (entries @ entries / n_rows + 1))
    kind = linear_model.SGDClassifier if problem.loss == "log_loss" else linear_model.SGDRegressor
    options = {"loss": problem.loss, "alpha": problem.alpha, "tol": None, "random_state": 0}
    options |= {"learning_rate": "constant", "eta0": rate}
    # The average leaves out the first half of the run, which is far from the optimum.
    return lambda epochs: _trainer(problem, kind, average=epochs * n_rows // 2, **options)(epochs)


def _ridge(problem: Problem, threads: int) -> Fit:
    """Cholesky on dense X, conjugate gradients on sparse X."""
    return _trainer(problem, linear_model.Ridge, alpha=_total_alpha(problem), tol=_NEVER)


def _logistic(problem: Problem, solver: str, **options: Any) -> Fit:
    options |= {"C": 1 / _total_alpha(problem), "solver": solver, "tol": _NEVER, "random_state": 0}
    return _trainer(problem, linear_model.LogisticRegression, **options)


def _lbfgs(problem: Problem, threads: int) -> Fit:
    if problem.loss == "log_loss":
        return _logistic(problem, "lbfgs")
    power = int(problem.loss == "poisson")
    kind = linear_model.TweedieRegressor
    return _trainer(problem, kind, power=power, alpha=problem.alpha, tol=_NEVER)


def _saga(problem: Problem, threads: int) -> Fit:
    if problem.loss == "log_loss":
        return _logistic(problem, "saga")
    # It refuses an intercept on sparse X. The scaler has centred y, and one-hot rows span one.
    options = {"solver": "saga", "fit_intercept": not problem.is_sparse, "random_state": 0}
    return _trainer(problem, linear_model.Ridge, alpha=_total_alpha(problem), tol=_NEVER, **options)


def _liblinear(problem: Problem, threads: int, dual: bool) -> Fit:
    if problem.loss == "log_loss":
        return _logistic(problem, "liblinear", dual=dual)
    options = {"loss": "squared_epsilon_insensitive", "dual": dual, "random_state": 0}
    return _trainer(problem, svm.LinearSVR, C=0.5 / _total_alpha(problem), tol=_NEVER, **options)


def _cyanure(problem: Problem, threads: int, solver: str) -> Fit:
    from cyanure.estimators import LogisticRegression, Regression

    kind = LogisticRegression if problem.loss == "log_loss" else Regression
    options = {"solver": solver, "n_threads": threads, "verbose": False, "safe": False}
    return _trainer(problem, kind, lambda_1=problem.alpha, tol=_NEVER, **options)


def _snap_ml(problem: Problem, threads: int, dual: bool) -> Fit:
    from snapml import LinearRegression, LogisticRegression

    kind = LogisticRegression if problem.loss == "log_loss" else LinearRegression
    options = {"dual": dual, "n_jobs": threads, "fit_intercept": True, "random_state": 0}
    return _trainer(problem, kind, regularizer=_total_alpha(problem), tol=_NEVER, **options)


def _glum(problem: Problem, threads: int) -> Fit:
    from glum import GeneralizedLinearRegressor

    family = "poisson" if problem.loss == "poisson" else "normal"
    options = {"family": family, "alpha": problem.alpha, "l1_ratio": 0, "gradient_tol": 1e-8}
    return _trainer(problem, GeneralizedLinearRegressor, **options)


def _either(option: str, *values: Any) -> tuple[dict[str, Any], ...]:
    return tuple({option: value} for value in values)


_ALL = tuple(LOSSES)
_EXACT: dict[str, Any] = {"stochastic": False, "scaled": False}
ENTRANTS = {
    "gd": Entrant("Gradient descent", "numpy", _gradient_descent, losses=_ALL, **_EXACT),
    "sgd": Entrant("scikit-learn SGD", "sklearn", _sgd, _either("step", 0.25, 0.03)),
    "ridge": Entrant(
        "scikit-learn Ridge",
        "sklearn",
        _ridge,
        losses=("squared_error",),
        suits=lambda problem: not problem.is_sparse,
        **_EXACT,
    ),
    "ridge-cg": Entrant(
        "scikit-learn Ridge (CG)",
        "sklearn",
        _ridge,
        stochastic=False,
        losses=("squared_error",),
        suits=lambda problem: problem.is_sparse,
    ),
    "lbfgs": Entrant("scikit-learn L-BFGS", "sklearn", _lbfgs, stochastic=False, losses=_ALL),
    "saga": Entrant("scikit-learn SAGA", "sklearn", _saga),
    **{
        f"liblinear-{form}": Entrant(
            f"liblinear, {form}",
            "sklearn",
            partial(_liblinear, dual=form == "dual"),
            stochastic=form == "dual",
            suits=lambda problem: problem.X.size <= _LIBLINEAR_ENTRIES,
        )
        for form in ("primal", "dual")
    },
    "cyanure": Entrant("cyanure", "cyanure", _cyanure, _either("solver", "auto", "svrg")),
    "snapml": Entrant("Snap ML", "snapml", _snap_ml, _either("dual", True, False)),
    "glum": Entrant(
        "glum",
        "glum",
        _glum,
        losses=("squared_error", "poisson"),  # The log-loss problem is too wide for its Hessian.
        **_EXACT,
    ),
    "vw": Entrant("Vowpal Wabbit", "vowpalwabbit", vowpal_wabbit.prepare, losses=_ALL),
}
