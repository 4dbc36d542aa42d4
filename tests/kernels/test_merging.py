"""parallel_epoch with merge="momentum", and n_jobs under a schedule."""

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from support import plain_table

from fastsgd import SGDClassifier, SGDRegressor
from fastsgd.kernels import minibatch_epoch, parallel_epoch


def run(X, y, eta, size, n_threads, order=None, **options):
    model, order = np.zeros(X.shape[1] + 1), np.arange(len(y)) if order is None else order
    given = X, y, model[:-1], model[-1:], order, eta, size, n_threads
    parallel_epoch(*given, **options)
    return model


def test_it_is_nesterov_momentum_on_the_mean_move():
    X, y = plain_table(216)
    (momentum,) = [
        root.real for root in np.roots([*range(1, 18), 18 - 3 * 18]) if root > 0 == root.imag
    ]
    model, ahead, parts = np.zeros(8), np.zeros(8), np.arange(216).reshape(3, 18, 4)
    for slices in parts.swapaxes(0, 1):
        mean = np.mean([reference.epoch(X, y, ahead, rows, 0.05, 2)[0] for rows in slices], axis=0)
        model, ahead = mean, mean + momentum * (mean - model)
    assert_allclose(run(X, y, 0.05, 2, 3), model, rtol=1e-10)
    assert_array_equal(run(X, y, 0.05, 2, 3), run(X, y, 0.05, 2, 3))


@pytest.mark.bounds
def test_a_column_that_one_thread_sees_gets_its_whole_move():
    X, y, models = sp.eye_array(60, format="csr"), np.arange(60.0), np.zeros((2, 60))
    for coef, n_threads in zip(models, (1, 3), strict=True):
        parallel_epoch(X, y, coef, None, np.arange(60), 0.3, 1, n_threads, l2=0.1)
    assert_allclose(models[0], 0.3 * y * 0.97 ** y[::-1])
    assert_allclose(np.sort(models[1, 1:] / y[1:]), np.sort(models[0, 1:] / y[1:]), rtol=0.04)


@pytest.mark.parametrize("n_threads", [2, 8, 32])
def test_threads_go_as_far_as_one(n_threads):
    X, y = plain_table(20_000)
    one, many = (run(X, y, 1e-6, 1, count, l2=0.1) for count in (1, n_threads))
    assert many @ one / (one @ one) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("n_threads", [2, 8])
def test_stable_where_each_step_all_but_mirrors_the_error(n_threads):
    model = run(np.ones((10_081, 1)), np.ones(10_081), 0.99, 1, n_threads)
    assert abs(model.sum() - 1) < 0.01


def test_one_thread_or_few_updates_are_the_serial_epoch():
    X, y = plain_table(50)
    expected = np.zeros(8)
    minibatch_epoch(X, y, expected[:-1], expected[-1:], np.arange(50), 0.1, 5)
    assert_array_equal(run(X, y, 0.1, 5, 1), expected)
    assert_array_equal(run(X[:15], y[:15], 0.1, 5, 4), run(X[:15], y[:15], 0.1, 5, 1))


def test_l1_keeps_its_zeros():
    X, y = plain_table(5000)
    X = np.column_stack([X, plain_table(5000, seed=1)[0] / 10])
    one, four = (run(X, y, 0.005, 1, count, l1=0.1) for count in (1, 4))
    assert_array_equal(four[7:-1], 0)
    assert_allclose(four, one, atol=0.15)


def test_an_unknown_merge_is_refused():
    X, y = plain_table(10)
    with pytest.raises(ValueError, match="'momentum' or 'average'"):
        parallel_epoch(X, y, np.zeros(7), np.zeros(1), [0], 0.1, 1, 2, merge="sum")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (SGDRegressor, {"average": True, "penalty": "elasticnet", "batch_size": 2}),
        (SGDRegressor, {"optimizer": "nesterov", "batch_size": 20}),
        (SGDClassifier, {"loss": "multinomial"}),
        (SGDClassifier, {"loss": "log_loss"}),
    ],
)
def test_n_jobs_goes_as_far_as_one_thread(kind, options):
    X, y = plain_table(160_000, 8)
    y = np.digitize(y, [1, 3]) if kind is SGDClassifier else y
    model = kind(learning_rate="constant", eta0=2e-7, max_iter=4, tol=None, random_state=0)
    one, two = (model.set_params(n_jobs=count, **options).fit(X, y).coef_ for count in (1, 2))
    assert 0 < np.linalg.norm(two - one) < 0.03 * np.linalg.norm(one)


@pytest.mark.parametrize("n_threads", [2, 4])
def test_a_rate_that_falls_fast_leaves_no_overshoot(n_threads):
    X, y = plain_table(20_000)
    exact = np.linalg.lstsq(np.column_stack([X, np.ones(len(y))]), y)[0]
    model = run(X, y, lambda step: 1 / (20 + step), 1, n_threads)
    assert np.linalg.norm(model - exact) < 0.02 * np.linalg.norm(exact)
