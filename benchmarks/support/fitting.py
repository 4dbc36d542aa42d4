"""fastsgd's estimators, set up for a problem."""

from typing import Any

import numpy as np

from benchmarks.support.objective import Array, Problem
from fastsgd import SGDClassifier, SGDRegressor


def estimator_for(problem: Problem, **options: Any) -> Any:
    options |= {"alpha": problem.alpha, "penalty": problem.penalty, "random_state": 0}
    if problem.is_classification:
        return SGDClassifier(problem.loss, **options)
    return SGDRegressor(problem.loss, quantile=problem.quantile, **options)


def fit(problem: Problem, **options: Any) -> Any:
    model = estimator_for(problem, **options)
    if problem.chunk_rows:
        return model.fit_stream(lambda: problem.chunks)
    return model.fit(problem.X, problem.y)


def model_of(estimator: Any) -> Array:
    """Return the coefficients, then the intercept, of any estimator in scikit-learn's style."""
    model = np.column_stack([np.atleast_2d(estimator.coef_), np.ravel(estimator.intercept_)])
    return model.T.squeeze().astype(np.float64)


def stable_rate(problem: Problem) -> float:
    """Return a constant rate that suits per-sample SGD on columns of about unit size."""
    return 0.01 * len(problem.y) / problem.X.size
