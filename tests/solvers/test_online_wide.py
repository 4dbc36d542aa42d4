"""partial_fit on many columns: hashed, one-hot, or dense and correlated."""

import contextlib
import itertools
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from support import assert_optimal, chunks, learned_state, raw_table

from benchmarks.oracles import Task
from fastsgd import SGDClassifier, SGDRegressor
from fastsgd._online.ftrl.column_table import ColumnTable


def hashed(n, width, n_classes, seed=0):
    generator, y = np.random.default_rng(seed), np.arange(n) % n_classes
    columns = (generator.zipf(1.5, (n, 10)) + 50 * y[:, None]) * 2654435761 % width
    X = sp.coo_array((np.ones(10 * n), (np.arange(n).repeat(10), columns.ravel())), (n, width))
    return X.tocsr(), y  # This sums duplicates in every SciPy.


def peak_bytes(function):
    function()
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("n_classes", [2, 5])
def test_nothing_costs_the_width(n_classes):
    X, y = hashed(500, 2**29, n_classes)

    def use():
        model = SGDClassifier().partial_fit(X, y, set(y)).set_params(alpha=2e-4)
        assert model.partial_fit(X, y).score(X, y) > 0.95
        assert np.isfinite(model.history_["objective"])
        assert len(pickle.dumps(model)) < 2e5

    assert peak_bytes(use) < 3e6


def test_too_many_coefficients_are_refused():
    X, y = hashed(9, 2**31, 3)
    model = SGDClassifier()
    with pytest.raises(ValueError, match=r"limit of 2\*\*32 coefficients"):
        model.partial_fit(X, y, [0, 1, 2])
    assert vars(model) == vars(SGDClassifier())


@pytest.mark.parametrize("options", [{}, {"penalty": "l1", "alpha": 0.01}, {"half_life": 50}])
@pytest.mark.parametrize("n_classes", [2, 5])
def test_every_form_of_the_model_predicts_the_same(options, n_classes):
    X, y = hashed(300, 5000, n_classes)
    model = SGDClassifier(**options).partial_fit(X[:200], y[:200], range(n_classes))
    for rows in (X, X[[250]]):
        model = pickle.loads(pickle.dumps(model.densify()))
        unbuilt = model.decision_function(rows)
        assert model._model.known_coef is None
        expected = (rows.toarray() @ model.coef_.T + model.intercept_).reshape(unbuilt.shape)
        assert_allclose(unbuilt, expected, atol=1e-12)
        assert_allclose(model.decision_function(rows), expected, atol=1e-12)
        model = pickle.loads(pickle.dumps(model.sparsify()))
        assert sp.issparse(model.coef_)
        assert_allclose(model.decision_function(rows), expected, atol=1e-12)


@pytest.mark.parametrize("n_classes", [2, 5])
def test_the_short_cut_for_sparse_rows_gives_the_bits_of_the_general_path(n_classes):
    X, y = hashed(60, 5000, n_classes)
    quick, general = (SGDClassifier().partial_fit(X[:1], y[:1], range(n_classes)) for _ in "ab")
    quick._reader = None  # The general paths would fail.
    for row, label in chunks(X, y, size=1):
        assert_array_equal(quick.decision_function(row), general.decision_function(row.tocoo()))
        quick.partial_fit(row, label)
        general.partial_fit(row.tocoo(), label)
    del quick._reader
    before, row = learned_state(quick), sp.csr_array(([1e200], [4999], [0, 1]), (1, 5000))
    with pytest.raises(ValueError, match="overflow"):
        quick.partial_fit(row, y[:1])
    row.data[0], row.indices[0] = 1.0, 5000
    with pytest.raises(ValueError, match="corrupt"):
        quick.partial_fit(row, y[:1])
    assert learned_state(quick) == before
    assert_array_equal(quick.coef_, general.coef_)


def test_one_row_is_predicted_without_a_copy_of_the_model():
    X, y = hashed(60, 2**16, 5)
    model, row = SGDClassifier(eta0=0.1, max_iter=1, tol=None).fit(X, y), X[[0]]
    model.coef_ += 1.0
    for form in (model.densify, model.sparsify):
        form()
        assert peak_bytes(lambda: model.predict(row)) < 2**16
    row.data[0] = np.nan
    with pytest.raises(ValueError, match="X contains NaN"):
        model.predict(row)


def test_l1_with_rare_positives():
    generator, n = np.random.default_rng(0), 30_000
    ranks = np.random.RandomState(0).zipf(1.2, (n, 20))  # A Generator's differ between versions.
    levels = ranks % np.geomspace(5, 1e6, 20).astype(int)
    columns = (levels * 2654435761 + np.arange(20) * 39571431) % 2**14
    X = sp.csr_array((np.ones(20 * n), (np.arange(n).repeat(20), columns.ravel())), (n, 2**14))
    signal = X @ (0.6 * generator.normal(size=2**14) * (generator.random(2**14) < 0.3))
    y = generator.random(n) < expit(signal - signal.mean() - 4.9)
    model = SGDClassifier("log_loss", penalty="l1", alpha=1e-4, shuffle=False)
    model.partial_fit(X[:20_000], y[:20_000], [False, True])
    optimum = clone(model).fit(X[:20_000], y[:20_000])
    online, best = (
        roc_auc_score(y[20_000:], fitted.decision_function(X[20_000:]))
        for fitted in (model, optimum)
    )
    assert online > best - 0.02 > 0.65  # With no weights it would be 0.5.
    assert 0 < np.count_nonzero(model.coef_) < 2000


@pytest.mark.parametrize(("loss", "tol"), [("squared_error", 0.02), ("log_loss", 0.03)])
def test_dense_correlated_columns(loss, tol):
    X, y = raw_table(12_000, 301, loss)
    model = (SGDClassifier if loss == "log_loss" else SGDRegressor)(loss, random_state=0)
    model.set_params(alpha=1e-4)
    for chunk in chunks(X, y, size=1000):
        model.partial_fit(*chunk, *([[-1, 1]] if loss == "log_loss" else []))
    assert_optimal(Task(X, y, loss), model, tol)


def test_a_half_life_gives_weighted_least_squares():
    X, y = raw_table(300)
    model = SGDRegressor(penalty=None, half_life=40).partial_fit(X, y)
    weights = 0.5 ** (np.arange(300)[::-1] / 40)
    assert_optimal(Task(X, y, l2=0.0, weights=weights), model, 1e-8)


@pytest.mark.parametrize(
    ("options", "method", "message"),
    [
        ({}, "fit", "half_life works in partial_fit only"),
        ({"eta0": 0.1}, "partial_fit", "half_life needs learning_rate='auto'"),
        ({"half_life": 0}, "partial_fit", "'half_life' parameter"),
    ],
)
def test_a_half_life_is_never_ignored(options, method, message):
    with pytest.raises(ValueError, match=message):
        getattr(SGDRegressor(**{"half_life": 10, **options}), method)(*raw_table())


@pytest.mark.bounds
@given(st.lists(st.lists(st.integers(0, 40) | st.integers(0, 2**32 - 1), max_size=30), max_size=6))
def test_the_column_table_is_a_dict(batches):
    table, slots = ColumnTable(np.arange(0), 2), {}
    for batch in batches:
        columns = np.array(batch, np.int64)
        assert_array_equal(table.find(columns), [slots.get(column, 0) for column in batch])
        expected = [slots.setdefault(column, len(slots) + 1) for column in batch]
        assert_array_equal(table.assign(columns, 2**32), expected)
        table.values[expected, 0] = batch
        assert_array_equal(table.filled[1:, 0], list(slots))


def test_an_interrupt_at_any_line_leaves_the_old_model_or_the_new():
    X, y = hashed(60, 5000, 3)
    saved = pickle.dumps(SGDClassifier(random_state=0).partial_fit(X[:40], y[:40], [0, 1, 2]))
    expected = pickle.loads(saved).partial_fit(X[40:], y[40:]).coef_
    lines_left, earlier_trace = 0, sys.gettrace()

    def trace(frame, event, _):
        nonlocal lines_left
        lines_left -= event == "line"
        if lines_left < 0:
            raise KeyboardInterrupt
        return trace if frame.f_globals["__name__"].startswith("fastsgd") else None

    for n_lines in itertools.count(0, 3):
        model, lines_left = pickle.loads(saved), n_lines
        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(trace)
            model.partial_fit(X[40:], y[40:])
        sys.settrace(earlier_trace)
        if model.t_ == 41:
            model.partial_fit(X[40:], y[40:])
        assert_array_equal(model.coef_, expected)
        if lines_left >= 0:
            break
    assert n_lines > 100
