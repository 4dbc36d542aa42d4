"""Small seeded problems with every awkward trait, for the interior-point solver to judge."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from ..oracles import LOG_LINK, Array, Task

_CLASSIFICATION = ("hinge", "log_loss", "squared_hinge", "modified_huber")
_PLAIN = (
    "huber",
    "quantile",
    "absolute_error",
    "epsilon_insensitive",
    "squared_epsilon_insensitive",
)
_LOSSES = ("squared_error",) * 6 + _PLAIN + LOG_LINK + _CLASSIFICATION


def awkward_task(seed: int) -> Task:
    """Mix scales, offsets, collinearity, heavy tails, rare dummies, weights, shapes and losses."""
    generator = np.random.default_rng(seed)

    def sometimes(chance: float = 0.3) -> bool:
        return generator.random() < chance

    n, d = (int(np.exp(generator.uniform(*np.log(span)))) for span in ((8, 6000), (1, 60)))
    if sometimes(0.02):
        n = 80_000 // max(1, d // 20)  # Long enough for the preconditioner to be a sample.
    X = generator.standard_t(2, (n, d)) if sometimes() else generator.normal(size=(n, d))
    if sometimes():
        factors = generator.normal(size=(n, 1 + d // 4)) @ generator.normal(size=(1 + d // 4, d))
        X = factors + 10 ** generator.uniform(-5, 0) * X
    if sometimes():
        dummies = generator.random(d) < 0.5
        X[:, dummies] = generator.random((n, dummies.sum())) < generator.uniform(1, 8) / n
    if sometimes(0.15):
        X[:, 0] = X[:, -1] if sometimes(0.5) else 1.0
    loss = str(generator.choice(_LOSSES))
    y = _targets(generator, X @ generator.normal(size=d), loss)

    if sometimes(0.4):
        X = X + generator.normal(size=d) * 10 ** generator.uniform(0, 6, d)
    if sometimes(0.7):
        X = X * 10 ** generator.uniform(-8, 8, d)
    weights = None
    if sometimes():
        weights = generator.lognormal(0, 2, n) * 10 ** generator.uniform(-6, 6)
        weights[2:] *= generator.random(n - 2) < 0.9
    alpha = 1e-4 if sometimes(0.6) else 10 ** generator.uniform(-6, 1)
    ratio = generator.choice([0, 0, 0, 0.5, 1])
    if sometimes(0.15) and n > 4 * d and loss not in _CLASSIFICATION:
        alpha = 0.0  # Elsewhere the optimum could be zero, and the excess undefined.
    task = Task(X, y, loss, alpha * ratio, alpha * (1 - ratio), weights, not sometimes(0.1))
    task = replace(task, quantile=generator.uniform(0.05, 0.95))
    return replace(task, X=sp.csr_array(X)) if sometimes(0.2) else task


def _targets(generator: np.random.Generator, signal: Array, loss: str) -> Array:
    n = len(signal)
    signal = (signal - np.median(signal)) / (signal.std() or 1)
    noise = generator.standard_t(generator.choice([2, 30]), n) * 10 ** generator.uniform(-2, 0.5)
    if loss in _CLASSIFICATION:
        labels = np.where(signal + noise > generator.normal() / 2, 1.0, -1.0)
        return np.concatenate([[1.0, -1.0], labels[2:]])
    if loss in LOG_LINK:
        means = np.exp(np.clip(signal + noise / 3, -5, 5) + generator.uniform(-1, 8))
        counts = generator.poisson(means) + (np.arange(n) == 0)
        return means * generator.gamma(4, 1 / 4, n) if loss == "gamma" else counts.astype(float)
    offset = generator.choice([0, 10, 1e4])
    least = 0 if loss.endswith("insensitive") else -8  # Within epsilon there is nothing to fit.
    return (signal + noise + offset) * 10 ** generator.uniform(least, 8)
