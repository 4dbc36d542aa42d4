"""What must not change the answer."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning
from support import assert_optimal, fit, plain_table, raw_table

from benchmarks.oracles import Task
from fastsgd import SGDRegressor

seeds = st.integers(0, 10**6)
units = st.floats(-12, 12).map(lambda exponent: 10.0**exponent)
smooth_losses = st.sampled_from(["squared_error", "poisson", "gamma", "log_loss"])
losses = smooth_losses | st.sampled_from(["huber", "quantile", "hinge", "modified_huber"])


def margins(X, y, loss):
    model = fit(Task(X, y, loss, l2=0), tol=1e-13)
    return X @ model.coef_.ravel() + model.intercept_


@given(seeds, smooth_losses, st.integers(0, 3), units, st.floats(-1e6, 1e6))
def test_rescaling_and_shifting_a_column(seed, loss, column, unit, shift):
    X, y = raw_table(150, 4, loss, seed)
    moved = X.copy()
    moved[:, column] = (X[:, column] + shift * X[:, column].std()) * unit
    assert_allclose(margins(moved, y, loss), margins(X, y, loss), atol=1e-4)


@given(seeds, units)
def test_rescaling_the_target(seed, unit):
    X, y = raw_table(60, 4, seed=seed)
    assert_allclose(margins(X, y * unit, "squared_error") / unit, margins(X, y, "squared_error"))


@given(seeds, losses, st.sampled_from([np.asfortranarray, sp.csr_array, sp.coo_matrix]))
def test_row_order_and_storage(seed, loss, layout):
    X, y = raw_table(80, 4, loss, seed)
    order = np.argsort(y)
    assert_optimal(Task(X, y, loss), fit(Task(layout(X[order]), y[order], loss)))


@given(seeds, losses, st.sampled_from([0, 0.02]))
def test_integer_weights_equal_repeated_rows(seed, loss, l1):
    X, y = raw_table(80, 4, loss, seed)
    counts = np.random.default_rng(seed).integers(0, 4, 80)
    repeated = Task(X.repeat(counts, axis=0), y.repeat(counts), loss, l1)
    assert_optimal(repeated, fit(Task(X, y, loss, l1, weights=counts)))


@given(seeds, losses, st.integers(30, 200), st.integers(1, 40), units, st.integers(1, 30))
def test_a_fit_is_near_the_optimum_or_says_that_it_is_not(seed, loss, n, d, unit, max_iter):
    X, y = raw_table(n, d, loss, seed)
    task = Task(X * unit**0.5, y, loss)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        model = fit(task, max_iter=max_iter)
    assert model.converged_ != bool(caught)
    gap = task.objective(model.coef_, model.intercept_) - task.optimum
    assert caught or gap <= 1e-4 * task.optimum + task.rounding(model)


@pytest.mark.bounds
@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("shape", [(1, 1), (3, 8), (13, 7), (37, 17), (9, 301), (30, 2100)])
def test_odd_shapes_and_empty_rows_give_one_model_on_both_layouts(layout, shape):
    X, y = plain_table(*shape, density=0.2)
    X[1::3] = 0
    for loss in ("squared_error", "absolute_error"):
        task = Task(X, y, loss, l2=0.01)
        model = fit(replace(task, X=layout(X)), tol=1e-7)
        objective = task.objective(model.coef_, model.intercept_)
        assert objective == pytest.approx(fit(task).history_["objective"][-1], 2e-4, 1e-12)
    online = [SGDRegressor(shuffle=False).partial_fit(table, y).coef_ for table in (X, layout(X))]
    assert_allclose(*online, atol=1e-12)
