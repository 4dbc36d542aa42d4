"""The kernels in naive NumPy."""

import numpy as np
from scipy.special import expit

LOSSES = {
    "squared_error": lambda y, z: ((z - y) ** 2 / 2, z - y),
    "absolute_error": lambda y, z: (abs(z - y), np.sign(z - y)),
    "log_loss": lambda y, z: (np.logaddexp(0, -y * z), -y * expit(-y * z)),
}


def epoch(X, y, model, order, eta, size, loss="squared_error", l1=0, l2=0, sample_weight=None):
    """Return the coefficients and the intercept as one array, and the mean loss seen."""
    X, coef, intercept = X.astype(np.float64), model[:-1].copy(), model[-1]
    weights = np.ones(len(y)) if sample_weight is None else sample_weight
    batches = [order[start : start + size] for start in range(0, len(order), size)]
    owed, paid, loss_sum = 0.0, np.zeros(len(coef)), 0.0
    for rows, rate in zip(batches, np.broadcast_to(eta, len(batches)), strict=True):
        values, slopes = LOSSES[loss](y[rows], X[rows] @ coef + intercept)
        loss_sum += weights[rows] @ values
        slopes = weights[rows] * slopes / len(rows)
        coef = max(0, 1 - rate * l2) * coef - rate * slopes @ X[rows]
        intercept -= rate * slopes.sum()
        owed += rate * l1
        truncated = np.sign(coef) * np.maximum(abs(coef) - (owed + np.sign(coef) * paid), 0)
        paid, coef = paid + truncated - coef, truncated
    return np.append(coef, intercept), loss_sum / weights[order].sum()
