"""The kernels in naive NumPy."""

import numpy as np
from scipy.special import expit, log_softmax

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


def softmax_epochs(X, classes, weights, n_epochs, eta, size, l1=0, l2=0, optimizer="sgd"):
    """Return every iterate of multinomial SGD from zero, and the mean loss of the last epoch."""
    design, one_hot = np.column_stack([X, np.ones(len(X))]), np.eye(classes.max() + 1)[classes]
    model, paid, first, second = np.zeros((4, one_hot.shape[1], design.shape[1]))
    penalised, iterates = np.append(np.ones(X.shape[1]), 0), []
    for _ in range(n_epochs):
        loss_sum = 0.0
        for start in range(0, len(X), size):
            rows, step = slice(start, start + size), len(iterates) + 1
            logs = log_softmax(design[rows] @ model.T, axis=1)
            loss_sum -= weights[rows] @ (logs * one_hot[rows]).sum(axis=1)
            slopes = weights[rows, None] * (np.exp(logs) - one_hot[rows]) / len(logs)
            gradient = slopes.T @ design[rows] + l2 * penalised * model
            if optimizer == "sgd":
                model = model - eta * gradient
                debt = step * eta * l1 + np.sign(model) * paid
            else:
                first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
                gain = eta / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
                model, debt = model - gain * first / (1 - 0.9**step), gain * l1
            truncated = np.sign(model) * np.maximum(abs(model) - penalised * debt, 0)
            paid, model = paid + truncated - model, truncated
            iterates.append(model)
    return np.array(iterates), loss_sum / weights.sum()
