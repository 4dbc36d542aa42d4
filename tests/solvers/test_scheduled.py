"""Textbook SGD through the estimators."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from support import assert_optimal, chunks, parameters_of, plain_table, raw_table

from benchmarks.oracles import Task
from fastsgd import DivergenceError, SGDClassifier, SGDRegressor
from fastsgd.kernels import full_batch_step

IN_ORDER = {"shuffle": False, "tol": None, "max_iter": 4}
X, y = plain_table(density=0.5)


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": "constant", "eta0": 0.02},
        {"learning_rate": "adaptive", "eta0": 0.02, "fit_intercept": False},
        {"eta0": 0.05, "penalty": "l1", "alpha": 0.2},
        {"power_t": 0.4, "penalty": "elasticnet", "alpha": 0.1},
        {"learning_rate": "optimal", "alpha": 2.0, "loss": "huber"},
        {"eta0": 0.05, "loss": "epsilon_insensitive", "average": True},
        {"eta0": 0.01, "loss": "squared_epsilon_insensitive", "average": 150, "alpha": 0.1},
    ],
)
def test_regressor_follows_scikit_learn(options):
    theirs = linear_model.SGDRegressor(**IN_ORDER, **options).fit(X, y)
    for layout in (np.asarray, sp.csr_array):
        ours = SGDRegressor(**IN_ORDER, **options).fit(layout(X), y)
        assert_allclose(parameters_of(ours), parameters_of(theirs), rtol=1e-10, atol=1e-13)
        assert ours.t_ == theirs.t_


@pytest.mark.parametrize(
    "loss", ["hinge", "log_loss", "modified_huber", "squared_hinge", "perceptron"]
)
@pytest.mark.parametrize("rate", ["optimal", "invscaling"])
def test_classifier_follows_scikit_learn(loss, rate):
    labels, options = np.digitize(y, [1, 3]), {"learning_rate": rate, "eta0": 0.1, "alpha": 5.0}
    ours, theirs = (
        kind(loss, **IN_ORDER, **options).fit(X, labels)
        for kind in (SGDClassifier, linear_model.SGDClassifier)
    )
    assert_allclose(parameters_of(ours), parameters_of(theirs), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("rate", ["pa1", "pa2"])
def test_passive_aggressive_steps(rate):
    coef, intercept = np.zeros(7), 0.0
    for x, target in [*zip(X, y, strict=True)] * 4:
        error = target - x @ coef - intercept
        loss = max(abs(error) - 0.1, 0)
        if rate == "pa2" or x.any():
            step = loss / (x @ x + 0.5 / 0.3) if rate == "pa2" else min(0.3, loss / (x @ x))
            coef, intercept = coef + np.sign(error) * step * x, intercept + np.sign(error) * step
    options = {"penalty": None, "learning_rate": rate, "eta0": 0.3}
    model = SGDRegressor("epsilon_insensitive", **options, **IN_ORDER).fit(X, y)
    assert_allclose(parameters_of(model), np.append(coef, intercept), rtol=1e-10)


def test_full_batch_is_the_public_kernel():
    expected = np.zeros(8)
    for _ in range(4):
        full_batch_step(X, y, expected[:-1], expected[-1:], 0.3, l2=1e-4)
    model = SGDRegressor(learning_rate="constant", eta0=0.3, batch_size=None, **IN_ORDER)
    assert_allclose(parameters_of(model.fit(X, y)), expected, rtol=1e-12)


def test_averaging_keeps_the_zeros_of_l1_on_both_layouts():
    noisy = np.column_stack([X, plain_table(density=0.3, seed=1)[0] / 10])
    options = {"eta0": 0.02, "penalty": "l1", "alpha": 0.05, "average": 1000, "tol": None}
    dense, sparse = (
        SGDRegressor(**options, max_iter=300, random_state=0).fit(layout(noisy), y)
        for layout in (np.asarray, sp.csr_array)
    )
    assert_array_equal(dense.coef_[7:], 0)
    assert_allclose(sparse.coef_, dense.coef_, rtol=1e-8)
    assert_optimal(Task(noisy, y, l1=0.05, l2=0), dense, 1e-2)


def test_chunks_add_up_to_an_epoch():
    options = {"eta0": 0.05, "penalty": "elasticnet", "alpha": 0.05, "average": True}
    model = SGDRegressor(**options, **IN_ORDER)
    for chunk in chunks(X, y, size=17) * 4:
        model.partial_fit(*chunk)
    assert_allclose(model.coef_, SGDRegressor(**options, **IN_ORDER).fit(X, y).coef_, rtol=1e-10)


def test_the_units_of_targets_and_weights_do_not_change_the_run():
    weights, model = np.linspace(0, 1, len(y)), SGDRegressor(eta0=0.05, random_state=0)
    coef, n_iter = model.fit(X, y, sample_weight=weights).coef_, model.n_iter_
    model.fit(X, y * 1e-6, sample_weight=weights * 1e9)
    assert_allclose(model.coef_, coef * 1e-6, rtol=1e-9)
    assert model.n_iter_ == n_iter


def test_adaptive_slows_down_and_settles():
    model = SGDRegressor(learning_rate="adaptive", eta0=0.1, random_state=0).fit(X, y)
    assert model.history_["learning_rate"][-1] <= 1e-6
    assert_optimal(Task(X, y), model, 1e-3)


def test_threads_are_repeatable_and_converge():
    X, y = plain_table(150_000, 8)
    model = SGDRegressor(eta0=0.01, tol=None, max_iter=3, n_jobs=2, random_state=0)
    assert_array_equal(model.fit(X, y).coef_, model.fit(X, y).coef_)
    assert_optimal(Task(X, y), model, 1e-2)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("n_rows", [3, 400])
def test_a_blow_up_raises_even_while_finite(method, n_rows):
    model = SGDRegressor(learning_rate="constant", max_iter=1, tol=None)
    with pytest.raises(DivergenceError, match="learning_rate='auto'"):
        getattr(model, method)(*raw_table(n_rows))
    assert not hasattr(model, "coef_")


def test_a_later_chunk_that_blows_up_leaves_the_model():
    model = SGDRegressor(learning_rate="constant").partial_fit(X, y)
    before = parameters_of(model)
    with pytest.raises(DivergenceError):
        model.partial_fit(1e4 * X[:1] + 1e4, y[:1])
    assert_array_equal(parameters_of(model), before)


def test_a_model_worse_than_a_constant_warns():
    with pytest.warns(ConvergenceWarning, match="worse than predicting a constant"):
        SGDRegressor("absolute_error", learning_rate="constant", random_state=0).fit(*raw_table())
