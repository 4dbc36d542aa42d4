"""Each optimizer against its published update, written out in NumPy."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from fastsgd import SGDRegressor, minimize

RATE, MOMENTUM = 0.02, 0.8
OPTIONS = {"learning_rate": "constant", "eta0": RATE, "momentum": MOMENTUM}
OPTIONS |= {"shuffle": False, "tol": None}
every_optimizer = pytest.mark.parametrize(
    "optimizer", ["sgd", "momentum", "nesterov", "adagrad", "adam"]
)

generator = np.random.default_rng(0)
X = generator.normal(size=(53, 9)) * (generator.random((53, 9)) < 0.4)
y = X @ generator.normal(size=9) + 1 + 0.1 * generator.normal(size=53)
DESIGN = np.column_stack([X, np.ones(53)])


def reference(optimizer, epochs, batch_size, l2=0.0):
    """Return the coefficients, then the intercept."""
    w, velocity, mean, squares = np.zeros((4, 10))
    batches = np.split(np.arange(53), range(batch_size, 53, batch_size)) * epochs
    for t, rows in enumerate(batches, start=1):
        g = (DESIGN[rows] @ w - y[rows]) @ DESIGN[rows] / len(rows) + l2 * np.append(w[:-1], 0)
        if optimizer == "sgd":
            w = w - RATE * g
        elif optimizer == "momentum":  # Polyak's heavy ball
            velocity = MOMENTUM * velocity - RATE * g
            w = w + velocity
        elif optimizer == "nesterov":  # Sutskever's form, in terms of the look-ahead point
            previous, velocity = velocity, MOMENTUM * velocity - RATE * g
            w = w - MOMENTUM * previous + (1 + MOMENTUM) * velocity
        elif optimizer == "adagrad":
            squares = squares + g**2
            w = w - RATE * g / (np.sqrt(squares) + 1e-10)
        else:
            mean, squares = MOMENTUM * mean + (1 - MOMENTUM) * g, 0.999 * squares + 0.001 * g**2
            w = w - RATE * mean / (1 - MOMENTUM**t) / (np.sqrt(squares / (1 - 0.999**t)) + 1e-8)
    return w


def linear(params, x, y, gradient):
    residual = -y
    for j in range(len(x)):
        residual += params[j] * x[j]
    for j in range(len(x)):
        gradient[j] += residual * x[j]
    return residual**2 / 2


@every_optimizer
@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array], ids=["dense", "csr"])
@pytest.mark.parametrize("batch_size", [1, 8, None])
@pytest.mark.parametrize("alpha", [0.0, 0.3])
def test_estimator_follows_the_formula(optimizer, layout, batch_size, alpha):
    is_lazy = optimizer == "adam" or (optimizer == "adagrad" and alpha)
    if is_lazy and layout is not np.asarray:  # With its zeros stored, every column moves.
        layout = lambda X: sp.csr_array((X.ravel(), tuple(np.indices(X.shape).reshape(2, -1))))  # noqa: E731
    model = SGDRegressor(
        optimizer=optimizer, batch_size=batch_size, alpha=alpha, max_iter=30, **OPTIONS
    ).fit(layout(X), y)
    expected = reference(optimizer, 30, batch_size or 53, alpha)
    assert_allclose([*model.coef_, *model.intercept_], expected, atol=1e-9)


@every_optimizer
@pytest.mark.parametrize("batch_size", [1, 8, None])
def test_minimize_follows_the_formula(optimizer, batch_size):
    options = {"optimizer": optimizer, "batch_size": batch_size, "max_iter": 3, **OPTIONS}
    result = minimize(linear, np.zeros(10), DESIGN, y, **options)
    assert_allclose(result.x, reference(optimizer, 3, batch_size or 53), atol=1e-9)


@every_optimizer
def test_moments_survive_partial_fit_and_pickling(optimizer):
    model = SGDRegressor(optimizer=optimizer, batch_size=4, alpha=0.1, **OPTIONS)
    for rows in np.split(np.arange(53), [8, 32]) * 2:
        model = pickle.loads(pickle.dumps(model.partial_fit(X[rows], y[rows])))
    assert_allclose([*model.coef_, *model.intercept_], reference(optimizer, 2, 4, 0.1), atol=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adam"}, "needs a schedule"),
        ({"optimizer": "rmsprop", "eta0": 0.1}, "'optimizer' parameter"),
        ({"optimizer": "momentum", "eta0": 0.1, "momentum": 1.0}, "'momentum' parameter"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        SGDRegressor(**options).fit(X, y)
