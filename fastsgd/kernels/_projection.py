"""Copying rows and projecting them on a direction, for the price of the copy."""

import numpy as np

from fastsgd._compilation import Array, Kernel, Output
from fastsgd.kernels._matrices import Matrix


def copy_and_project(X: Matrix, direction: Array) -> tuple[Matrix, Array]:
    """Return a copy of X, and ``X @ direction`` in float64."""
    if not isinstance(X, np.ndarray):
        return X.copy(), X @ direction
    copy, projections = np.empty_like(X), np.empty(len(X))
    _copy_and_project(X, direction, copy, projections)
    return copy, projections


@Kernel
def _copy_and_project(X: Array, direction: Array, copy: Output, projections: Output) -> None:
    for row in range(X.shape[0]):
        total = 0.0
        for column in range(X.shape[1]):
            copy[row, column] = X[row, column]
            total += X[row, column] * direction[column]
        projections[row] = total
