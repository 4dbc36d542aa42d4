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
    parallel_epoch(*given, merge="momentum", **options)
    return model


def test_it_is_nesterov_momentum_on_the_mean_move():
    X, y = plain_table(144)
    model, ahead, parts = np.zeros(8), np.zeros(8), np.arange(144).reshape(3, 12, 4)
    for slices in parts.swapaxes(0, 1):
        mean = np.mean([reference.epoch(X, y, ahead, rows, 0.05, 2)[0] for rows in slices], axis=0)
        model, ahead = mean, mean + 2 / 3 * (mean - model)
    assert_allclose(run(X, y, 0.05, 2, 3), model, rtol=1e-10)
    assert_array_equal(run(X, y, 0.05, 2, 3), run(X, y, 0.05, 2, 3))


@pytest.mark.bounds
@pytest.mark.parametrize("l2", [0, 0.02, 3])
def test_merging_the_touched_columns_equals_merging_all(l2):
    X, y = plain_table(300, 30, 0.1)
    wide = sp.hstack([sp.csr_array(X), sp.csr_array((300, 5000))], format="csr")
    narrow, padded = (run(table, y, 0.05, 1, 3, l2=l2) for table in (X, wide))
    assert_allclose(padded[[*range(30), -1]], narrow, rtol=1e-9, atol=1e-13)
    assert not padded[30:-1].any()


@pytest.mark.parametrize("n_threads", [2, 8, 32])
def test_threads_go_about_as_far_as_one(n_threads):
    X, y = plain_table(20_000)
    one, many = (run(X, y, 1e-5, 1, count, l2=0.1) for count in (1, n_threads))
    assert 0.8 < many @ one / (one @ one) < 1


@pytest.mark.parametrize("n_threads", [2, 8])
def test_stable_where_each_step_all_but_mirrors_the_error(n_threads):
    model = run(np.ones((10_081, 1)), np.ones(10_081), 0.99, 1, n_threads)
    assert abs(model.sum() - 1) < 0.01


def test_one_thread_or_few_updates_are_the_serial_epoch():
    X, y = plain_table(50)
    expected = np.zeros(8)
    minibatch_epoch(X, y, expected[:-1], expected[-1:], np.arange(50), 0.1, 5)
    assert_array_equal(run(X, y, 0.1, 5, 1), expected)
    assert_array_equal(run(X, y, 0.1, 5, 4), expected)


def test_l1_keeps_its_zeros():
    X, y = plain_table(5000)
    X = np.column_stack([X, plain_table(5000, seed=1)[0] / 10])
    one, four = (run(X, y, 0.005, 1, count, l1=0.1) for count in (1, 4))
    assert_array_equal(four[7:-1], 0)
    assert_allclose(four, one, atol=0.15)


def test_an_unknown_merge_is_refused():
    X, y = plain_table(10)
    with pytest.raises(ValueError, match="'average' or 'momentum'"):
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
def test_n_jobs_carries_its_momentum_from_epoch_to_epoch(kind, options):
    X, y = plain_table(160_000, 8)
    y = np.digitize(y, [1, 3]) if kind is SGDClassifier else y
    model = kind(learning_rate="constant", eta0=2e-7, max_iter=4, tol=None, random_state=0)
    one, two = (model.set_params(n_jobs=count, **options).fit(X, y).coef_ for count in (1, 2))
    assert 0 < np.linalg.norm(two - one) < 0.1 * np.linalg.norm(one)
