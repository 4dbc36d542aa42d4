"""Default fits of generated awkward problems, each judged against an exact solver."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn.exceptions import ConvergenceWarning

from fastsgd import SGDClassifier, SGDRegressor

from .oracles import Array, Task
from .support.sizes import rows

N_PROBLEMS = rows(2000)
_CLASSIFICATION = ("hinge", "log_loss", "squared_hinge", "modified_huber")
_LOG_LINK = ("poisson", "gamma", "tweedie")
_PLAIN = (
    "huber",
    "quantile",
    "absolute_error",
    "epsilon_insensitive",
    "squared_epsilon_insensitive",
)
_LOSSES = ("squared_error",) * 6 + _PLAIN + _LOG_LINK + _CLASSIFICATION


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
    if loss in _LOG_LINK:
        means = np.exp(np.clip(signal + noise / 3, -5, 5) + generator.uniform(-1, 8))
        counts = generator.poisson(means) + (np.arange(n) == 0)
        return means * generator.gamma(4, 1 / 4, n) if loss == "gamma" else counts.astype(float)
    offset = generator.choice([0, 10, 1e4])
    least = 0 if loss.endswith("insensitive") else -8  # Within epsilon there is nothing to fit.
    return (signal + noise + offset) * 10 ** generator.uniform(least, 8)


def estimator_for(task: Task, **parameters: Any) -> Any:
    """Return an estimator with the task's objective, and otherwise the defaults."""
    alpha = task.l1 + task.l2
    parameters |= {"penalty": "elasticnet", "alpha": alpha, "l1_ratio": task.l1 / (alpha or 1)}
    parameters |= {"fit_intercept": task.fit_intercept, "epsilon": task.epsilon}
    if task.loss in _CLASSIFICATION:
        return SGDClassifier(task.loss, **parameters)
    return SGDRegressor(task.loss, quantile=task.quantile, power=task.power, **parameters)


class Outcome(NamedTuple):
    warned: bool
    at_rounding: bool  # The gap is over 1% of the optimum, yet no more than float64 rounding.
    excess: float  # zero if at_rounding


def attempt(seed: int) -> Outcome:
    task = awkward_task(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        model = estimator_for(task, random_state=seed).fit(
            task.X, task.y, sample_weight=task.weights
        )
    gap = task.objective(model.coef_, model.intercept_) - task.optimum
    at_rounding = task.optimum / 100 <= gap <= task.rounding(model)
    return Outcome(bool(caught), at_rounding, 0.0 if at_rounding else task.excess(model))


class Robustness:
    """A crash fails the benchmark."""

    timeout = 1800

    def setup_cache(self) -> list[Outcome]:
        return [attempt(seed) for seed in range(N_PROBLEMS)]

    def track_share_converged_without_warning(self, outcomes: list[Outcome]) -> float:
        return float(np.mean([not outcome.warned for outcome in outcomes]))

    def track_worst_silent_excess(self, outcomes: list[Outcome]) -> float:
        return float(np.max([outcome.excess for outcome in outcomes if not outcome.warned]))

    def track_problems_at_rounding(self, outcomes: list[Outcome]) -> int:
        return sum(outcome.at_rounding for outcome in outcomes)
