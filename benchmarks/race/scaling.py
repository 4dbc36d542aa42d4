"""What a careful user does before SGD: standardise raw columns, and leave indicators alone.

The penalty then falls on the scaled coefficients. That moves the optimum by far less
than the excess raced to, as L-BFGS shows by reaching it from behind the same scaler.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from benchmarks.support.objective import Array, Problem


class Scaled:
    """Takes less time than `StandardScaler`: one copy, and no checks."""

    def __init__(self, problem: Problem) -> None:
        X, n_raw = problem.X, problem.n_raw_columns
        self._mean, self._scale = np.zeros(X.shape[1]), np.ones(X.shape[1])
        if not problem.is_sparse:
            X = self._standardised(X, n_raw)
        elif n_raw:
            raw = self._standardised(X[:, :n_raw].toarray(), n_raw)
            X = sp.hstack([sp.csr_matrix(raw), X[:, n_raw:]], format="csr")
        self._offset = problem.y.mean() if problem.loss == "squared_error" else 0.0
        self.problem = replace(problem, X=X, y=problem.y - self._offset)

    def _standardised(self, X: Array, n_raw: int) -> Array:
        n_rows, n_columns = X.shape
        self._mean[:n_columns] = np.ones(n_rows) @ X / n_rows
        X = X - self._mean[:n_columns]
        self._scale[:n_raw] = np.sqrt(np.einsum("ij,ij->j", X, X)[:n_raw] / n_rows)
        X *= 1 / self._scale[:n_columns]
        return X

    def in_raw_units(self, model: Array) -> Array:
        coef = (model[:-1].T / self._scale).T
        return np.concatenate([coef, [model[-1] + self._offset - self._mean @ coef]])
