"""partial_fit under "auto"."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from support import (
    assert_optimal,
    chunks,
    fit,
    learned_state,
    one_hot_table,
    parameters_of,
    plain_table,
    raw_table,
)

from benchmarks.oracles import Task
from benchmarks.robustness import estimator_for
from fastsgd import SGDClassifier, SGDRegressor


def one_pass(task, size=500, model=None, **options):
    model = model or estimator_for(task, random_state=0, **options)
    classes = {"classes": [-1, 1]} if isinstance(model, SGDClassifier) else {}
    for chunk in chunks(task.X, task.y, size=size):
        model.partial_fit(*chunk, **classes)
    return model


@pytest.mark.parametrize(
    ("loss", "tol"),
    [
        ("squared_error", 1e-4),
        ("poisson", 0.005),
        ("gamma", 0.005),
        ("log_loss", 0.005),
        ("quantile", 0.01),
        ("huber", 0.01),
        ("hinge", 0.02),
    ],
)
@pytest.mark.parametrize("l1", [0, 0.01])
def test_one_pass_on_raw_columns(loss, tol, l1):
    task = Task(*raw_table(6000, loss=loss), loss, l1)
    # L1 is applied to a quadratic fitted without it, which is rough for a loss with kinks.
    assert_optimal(task, one_pass(task), 0.05 if l1 and loss == "huber" else tol)


def test_sorted_rows_and_a_column_that_wakes_up_late():
    X, y = raw_table(3000)
    order, late = np.argsort(y), np.where(np.arange(3000) < 2500, 3.0, 1e7)
    X = np.column_stack([X[order], late, 1.7e9 + np.arange(3000)])
    task = Task(X, y[order] + 1e-6 * late)
    assert_optimal(task, one_pass(task), 1e-4)


@pytest.mark.parametrize("loss", ["squared_error", "poisson", "hinge"])
@pytest.mark.parametrize("d", [5, 310])
def test_chunk_size_and_layout_do_not_matter(loss, d):
    X, y = raw_table(200, d, loss)
    whole = parameters_of(one_pass(Task(X, y, loss), shuffle=False))
    for table, size in ((X, 1), (X, 7), (sp.csr_array(X), 50)):
        assert_allclose(parameters_of(one_pass(Task(table, y, loss), size, shuffle=False)), whole)


def test_many_sparse_columns():
    task = Task(*one_hot_table(20_000, 160))
    assert_optimal(task, one_pass(task), 0.05)


@pytest.mark.parametrize("loss", ["squared_error", "log_loss", "quantile"])
@pytest.mark.parametrize(("d", "l1"), [(6, 0), (6, 0.01), (310, 0)])
def test_carries_on_after_fit(loss, d, l1):
    X, y = raw_table(3000, d, loss)
    fitted = fit(Task(X[:2800], y[:2800], loss, l1))
    whole = Task(X, y, loss, l1)
    before = whole.objective(fitted.coef_, fitted.intercept_)
    one_pass(Task(X[2800:], y[2800:]), 20, fitted)
    assert whole.objective(fitted.coef_, fitted.intercept_) < before * (
        1.03 if l1 or d > 300 else 1.002
    )
    assert fitted.t_ % 2800 == 201


def test_integer_weights_equal_repeated_rows():
    X, y = raw_table()
    counts = np.arange(400) % 3
    weighted = SGDRegressor(penalty=None).partial_fit(X, y, counts)
    repeated = SGDRegressor(penalty=None).partial_fit(X.repeat(counts, 0), y.repeat(counts))
    assert_allclose(weighted.coef_, repeated.coef_, rtol=1e-7)


@pytest.mark.parametrize(
    ("n_classes", "options"),
    [
        (0, {}),
        (2, {}),
        (3, {}),
        (3, {"loss": "multinomial", "half_life": 10}),
        (0, {"learning_rate": "invscaling"}),
        (0, {"learning_rate": "adaptive", "tol": 0.5}),
        (0, {"learning_rate": "constant", "penalty": "l1", "alpha": 0.1, "average": 5}),
        (2, {"learning_rate": "optimal"}),
        (3, {"learning_rate": "constant", "loss": "squared_hinge"}),
        *((n, {"learning_rate": "constant"}) for n in (9, 20)),  # NumPy sums so many in pairs.
    ],
)
def test_the_short_cut_for_single_rows_gives_the_bits_of_the_general_path(n_classes, options):
    X, y = plain_table(40)
    y = (np.arange(40) % n_classes).astype(str) if n_classes else y
    classes = {"classes": np.unique(y)} if n_classes else {}
    kind = SGDClassifier if n_classes else SGDRegressor
    quick, general = (kind(**options, random_state=0) for _ in "ab")
    for model in (quick, general):
        model.partial_fit(X[:3], y[:3], sample_weight=[1, 2, 4], **classes)
    quick._reader = None  # The general path would fail.
    for row in chunks(X, y, size=1):
        quick.partial_fit(*row, **classes)
        general = pickle.loads(pickle.dumps(general)).partial_fit(*row, **classes)
    del quick._reader
    assert quick.coef_.shape == general.coef_.shape
    assert_array_equal(parameters_of(quick), parameters_of(general))
    assert (quick.t_, quick.converged_) == (general.t_, general.converged_)
    for field in ("objective", "learning_rate"):
        assert_array_equal(quick.history_[field], general.history_[field])
    assert_array_equal(quick.partial_fit(X, y).coef_, general.partial_fit(X, y).coef_)


@pytest.mark.parametrize("options", [{}, {"learning_rate": "constant", "eta0": 1e-11}])
@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (np.full((1, 6), np.nan), np.ones(1), "X contains NaN"),
        (np.ones((1, 6)), np.full(1, np.inf), "y contains infinity"),
        (np.ones((1, 6)), -np.ones(1), "zero or more"),
        (np.ones((1, 5)), np.ones(1), "5 features"),
        (np.ones((1, 6)), np.ones(2), "inconsistent numbers"),
        (np.full((2, 6), 1e200), np.ones(2), "overflow|diverged"),
    ],
)
def test_a_bad_chunk_leaves_the_model(options, X, y, message):
    model = SGDRegressor("poisson", **options).partial_fit(*raw_table(loss="poisson"))
    before = learned_state(model)
    with pytest.raises(ValueError, match=message):
        model.partial_fit(X, y)
    assert learned_state(model) == before


def test_a_chunk_without_weight_changes_nothing():
    X, y = raw_table()
    model = SGDRegressor().partial_fit(X, y, np.zeros(400))
    assert vars(model) == vars(SGDRegressor())
    before = learned_state(model.partial_fit(X, y))
    assert learned_state(model.partial_fit(X, -y, np.zeros(400))) == before


@pytest.mark.parametrize("options", [{}, {"learning_rate": "constant", "eta0": 1e-11}])
def test_changes_between_calls_are_seen(options):
    X, y = raw_table()
    model = SGDRegressor(**options).partial_fit(X, y)
    snapshot, copy = model.coef_, model.coef_.copy()
    model.partial_fit(X[:1], y[:1])
    assert_array_equal(snapshot, copy)
    model.intercept_ += 1000
    assert np.mean(model.partial_fit(X[:1], y[:1]).predict(X) - y) > 900
    with pytest.raises(ValueError, match="'alpha'"):
        model.set_params(alpha=-1).partial_fit(X[:1], y[:1])
