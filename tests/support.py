"""Tables, checks and child processes that many tests share."""

import os
import subprocess
import sys
from textwrap import dedent

import joblib
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.special import expit

from benchmarks.oracles import Task
from benchmarks.robustness import estimator_for
from fastsgd.losses import REGRESSION_LOSSES


def raw_table(n=400, d=6, loss="squared_error", seed=0):
    """Correlated columns with offsets and scales from 0.01 to 10,000, and targets for the loss."""
    generator = np.random.default_rng(seed)
    X = generator.normal(size=(n, d)) + generator.normal(size=(n, 1))
    signal = X @ generator.normal(size=d)
    signal /= signal.std()
    X = (X + generator.uniform(-5, 5, d)) * np.geomspace(0.01, 1e4, d)
    if loss == "gamma":
        return X, generator.gamma(3, np.exp(signal / 2))
    if loss in ("poisson", "tweedie"):
        return X, generator.poisson(np.exp(1 + signal / 2)).astype(float)
    if loss in REGRESSION_LOSSES:
        return X, 50 + 10 * signal + 3 * generator.normal(size=n)
    return X, np.where(generator.random(n) < expit(2 * signal), 1.0, -1.0)


def plain_table(n=120, d=7, density=1.0, seed=0):
    """Columns of unit size, on which textbook SGD works."""
    generator = np.random.default_rng(seed)
    X = generator.normal(size=(n, d)) * (generator.random((n, d)) < density)
    return X, X @ generator.normal(size=d) + 2 + 0.3 * generator.normal(size=n)


def one_hot_table(n, n_levels, seed=0):
    """Two raw numeric columns beside two categories, a few levels common and most rare."""
    generator = np.random.default_rng(seed)
    numbers = generator.normal([2000, 5], [30, 1], (n, 2))
    levels = (n_levels * generator.random((2, n)) ** 2).astype(int)
    parts = [sp.csr_array((np.ones(n), (range(n), level)), (n, n_levels)) for level in levels]
    effects = generator.normal(size=n_levels)[levels].sum(axis=0)
    y = numbers @ [0.05, 1.0] + effects + generator.normal(size=n)
    return sp.hstack([sp.csr_array(numbers), *parts], "csr"), y


def text_table(n, n_words, n_classes, seed=0):
    """Rows of twelve words with Zipf frequencies, a third of them typical of the row's class."""
    generator, labels = np.random.default_rng(seed), np.arange(n) % n_classes
    typical = (generator.random((n, 12)) < 1 / 3) * labels[:, None] * 7
    words = (generator.zipf(1.2, (n, 12)) + typical) % n_words
    return sp.csr_array(
        (np.full(12 * n, 0.3), (np.repeat(range(n), 12), words.ravel())), (n, n_words)
    ), labels


def fit(task: Task, **parameters):
    estimator = estimator_for(task, **{"random_state": 0, **parameters})
    return estimator.fit(task.X, task.y, sample_weight=task.weights)


def assert_optimal(task: Task, model=None, tol=1e-4):
    """Also fails below the optimum, which would mean that the oracle is wrong."""
    assert -1e-7 <= task.excess(fit(task) if model is None else model) <= tol


def parameters_of(model):
    return np.append(model.coef_, model.intercept_)


def chunks(*arrays, size):
    starts = range(0, arrays[0].shape[0], size)
    return [tuple(array[start : start + size] for array in arrays) for start in starts]


def learned_state(model):
    """Return a hash that changes if anything the model knows does."""
    return joblib.hash(model)


def skl2onnx_or_skip():
    """skl2onnx 1.20 imports a class that scikit-learn 1.10 has removed."""
    return pytest.importorskip("skl2onnx", exc_type=ImportError)


def start_python(code, *arguments, cwd=None, **environment):
    command = [sys.executable, "-c", dedent(code), *map(str, arguments)]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True)


def output_of(process):
    with process:
        try:
            output = process.communicate(timeout=240)[0]
        finally:
            process.kill()
    assert process.returncode == 0
    return output.strip()


def run_python(code, *arguments, **options):
    return output_of(start_python(code, *arguments, **options))
