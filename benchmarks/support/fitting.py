"""fastsgd's estimators, set up for a problem."""

from typing import Any

import numpy as np

from benchmarks.support.objective import Array, Problem
from fastsgd import SGDClassifier, SGDRegressor


def estimator_for(problem: Problem, **options: Any) -> Any:
    kind = SGDClassifier if problem.loss == "log_loss" else SGDRegressor
    return kind(problem.loss, alpha=problem.alpha, random_state=0, **options)


def fit(problem: Problem, **options: Any) -> Any:
    return estimator_for(problem, **options).fit(problem.X, problem.y)


def model_of(estimator: Any) -> Array:
    """Return the coefficients, then the intercept, of any estimator in scikit-learn's style."""
    return np.append(estimator.coef_, estimator.intercept_).astype(np.float64)


def stable_rate(problem: Problem) -> float:
    """Return a constant rate that suits per-sample SGD on columns of about unit size."""
    return 0.01 * len(problem.y) / problem.X.size
