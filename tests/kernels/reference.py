"""The kernels in naive NumPy."""

import numpy as np
import scipy.sparse as sp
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


def _losses_and_slopes(y, margins):
    """The multinomial loss for class numbers, and the squared loss for a column each."""
    if y.ndim == 2:
        return ((margins - y) ** 2).sum(axis=1) / 2, margins - y
    logs, one_hot = log_softmax(margins, axis=1), np.eye(margins.shape[1])[y]
    return -(logs * one_hot).sum(axis=1), np.exp(logs) - one_hot


def iterates(X, y, weights, order, eta, size, l1=0, l2=0, optimizer="sgd", m=0.9, lazy=False):
    """Return every iterate of several outputs from zero, and the weighted loss of each batch.

    If ``lazy``, a column that is zero in a batch keeps its moments, and is only truncated.
    """
    design = np.column_stack([X, np.ones(len(X))])
    n_outputs = y.shape[1] if y.ndim == 2 else y.max() + 1
    model, paid, first, second, gain = np.zeros((5, n_outputs, design.shape[1]))
    penalised, last, models, losses = np.append(np.ones(X.shape[1]), 0), 0, [], []
    batches = np.split(order, range(size, len(order), size))
    rates = np.broadcast_to(eta, len(batches))
    for t, (rows, rate) in enumerate(zip(batches, rates, strict=True), 1):
        values, slopes = _losses_and_slopes(y[rows], design[rows] @ model.T)
        moves = design[rows].any(axis=0) | (not lazy)
        g = (weights[rows, None] * slopes).T @ design[rows] / len(rows)
        g, last = g + (t - last) * l2 * penalised * model, np.where(moves, t, last)
        if optimizer == "sgd":
            step, debt = g, rates[:t].sum() * l1 + np.sign(model - rate * g) * paid
        elif optimizer in ("momentum", "nesterov"):
            first = np.where(moves, m * first + g, first)
            step, debt = first if optimizer == "momentum" else g + m * first, rate * l1 / (1 - m)
        elif optimizer == "adagrad":
            second = second + moves * g**2
            gain = 1 / (np.sqrt(second) + 1e-10)
            step, debt = gain * g, rate * gain * l1
        else:
            first = np.where(moves, m * first + (1 - m) * g, first)
            second = np.where(moves, 0.999 * second + 0.001 * g**2, second)
            gain = np.where(moves, 1 / (np.sqrt(second / (1 - 0.999**t)) + 1e-8), gain)
            step, debt = gain * first / (1 - m**t), rate * gain * l1
        model = model - rate * moves * step
        truncated = np.sign(model) * np.maximum(abs(model) - penalised * debt, 0)
        paid, model = paid + truncated - model, truncated
        models.append(model)
        losses.append(weights[rows] @ values)
    return np.array(models), np.array(losses)


def with_a_repeated_column():
    """Its indices are int32, as in the other tests, so that no further kernel compiles."""
    return sp.csr_array(([1.0, 2, 3, 4], np.int32([2, 0, 2, 1]), np.int32([0, 3, 4])))
