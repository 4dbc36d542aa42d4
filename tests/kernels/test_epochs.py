"""The public kernels against the naive reference."""

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numba import njit
from numpy.testing import assert_allclose, assert_array_equal
from support import plain_table

from fastsgd import DivergenceError
from fastsgd.kernels import (
    State,
    full_batch_step,
    minibatch_epoch,
    parallel_epoch,
    prepare,
    sgd_epoch,
)
from fastsgd.losses import get_loss

EXACT = {"rtol": 1e-10, "atol": 1e-12}


def csr64(X):
    X = sp.csr_array(X)
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    return X


def run(kernel, X, y, *arguments, **options):
    model = np.linspace(-1, 1, X.shape[1] + 1)
    loss = kernel(X, y, model[:-1], model[-1:], *arguments, **options)
    return model, loss


def assert_matches(result, X, y, *arguments, **options):
    model, loss = reference.epoch(X, y, np.linspace(-1, 1, X.shape[1] + 1), *arguments, **options)
    assert_allclose(result[0], model, **EXACT)
    assert_allclose(result[1], loss, **EXACT)


@pytest.mark.bounds
@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 35)),
    size=st.sampled_from([1, 1, 2, 5, 16, 100]),
    loss=st.sampled_from(list(reference.LOSSES)),
    l1=st.sampled_from([0, 0.05]),
    l2=st.sampled_from([0, 0.3, 40]),
    density=st.sampled_from([0.05, 1]),
    weighted=st.booleans(),
)
def test_odd_shapes_empty_rows_and_all_options(
    layout, shape, size, loss, l1, l2, density, weighted
):
    X, y = plain_table(*shape, density)
    y = np.sign(y - 2) if loss == "log_loss" else y
    generator = np.random.default_rng(1)
    order = generator.integers(len(y), size=2 * len(y))
    rates = generator.uniform(0, 0.03, -(-len(order) // size))
    options = {"loss": loss, "l1": l1, "l2": l2}
    options["sample_weight"] = generator.uniform(0.1, 2, len(y)) if weighted else None
    result = run(minibatch_epoch, layout(X), y, order, rates, size, **options)
    assert_matches(result, X, y, order, rates, size, **options)


@pytest.mark.parametrize(
    ("layout", "dtype"), [(np.asarray, "f8"), (np.asfortranarray, "f4"), (csr64, "f4")]
)
@pytest.mark.parametrize("d", [1, 8, 13, 40])
def test_each_kernel(layout, dtype, d):
    X, y = plain_table(50, d, 0.6)
    X, order = X.astype(dtype), np.random.default_rng(0).permutation(50)
    assert_matches(run(sgd_epoch, layout(X), y, order, 0.01), X, y, order, 0.01, 1)
    assert_matches(run(minibatch_epoch, layout(X), y, order, 0.1, 8), X, y, order, 0.1, 8)
    assert_matches(run(parallel_epoch, layout(X), y, order, 0.1, 8, 1), X, y, order, 0.1, 8)
    assert_matches(run(full_batch_step, layout(X), y, 0.1), X, y, np.arange(50), 0.1, 50)


def test_an_epoch_of_many_slices_is_still_one_run():
    X, y = plain_table(50, 3)
    order = np.random.default_rng(0).integers(50, size=300_000)
    result = run(minibatch_epoch, X, y, order, 0.01, 100, l1=0.1, l2=0.1)
    assert_matches(result, X, y, order, 0.01, 100, l1=0.1, l2=0.1)


def test_threads_average_the_models_of_their_slices():
    X, y = plain_table(60)
    start, order = np.linspace(-1, 1, 8), np.arange(60)
    ends = [reference.epoch(X, y, start, part, 0.05, 5)[0] for part in np.split(order, 3)]
    first, again = (
        run(parallel_epoch, X, y, order, 0.05, 5, 3, merge="average")[0] for _ in range(2)
    )
    assert_allclose(first, np.mean(ends, axis=0), **EXACT)
    assert_array_equal(first, again)


def test_inside_njit():
    @njit
    def own(X, y, coef, intercept, order, loss):
        minibatch_epoch(X, y, coef, intercept, order, 0.1, 7, loss=loss, l1=0.01)
        return full_batch_step(X, y, coef, intercept, 0.2, loss, 0.0)

    X, y = plain_table(30)
    order, loss = np.arange(30)[::-1].copy(), get_loss("absolute_error").compiled
    model = reference.epoch(X, y, np.linspace(-1, 1, 8), order, 0.1, 7, "absolute_error", 0.01)[0]
    model, mean_loss = reference.epoch(X, y, model, order, 0.2, 30, "absolute_error")
    result = run(own, X, y, order, loss)
    assert_allclose(result[0], model, **EXACT)
    assert result[1] == pytest.approx(mean_loss, rel=1e-10)
    with pytest.raises(ValueError, match="out of range"):
        run(own, X, y, order + 1, loss)


@pytest.mark.parametrize(("layout", "n_visits"), [(np.asarray, 3), (np.asarray, 900), (prepare, 3)])
def test_a_few_rows_of_integers(layout, n_visits):
    X, y = (np.round(10 * part).astype(np.int32) for part in plain_table(5000))
    order, weights = np.arange(n_visits)[::-1], np.arange(5000) % 7
    result = run(minibatch_epoch, layout(X), y, order, 1e-5, 2, sample_weight=weights)
    assert_matches(result, X, y, order, 1e-5, 2, sample_weight=weights)
    with pytest.raises(ValueError, match="sample_weight must be finite"):
        run(minibatch_epoch, layout(X), y, order, 1e-5, 2, sample_weight=weights - 1)


@pytest.mark.parametrize("name", ["y", "coef", "intercept", "order", "eta", "sample_weight"])
def test_a_short_call_names_an_array_with_too_many_axes(name):
    X, y = plain_table(5000)
    given = {"y": y, "coef": np.zeros(7), "intercept": np.zeros(1), "order": np.arange(2)}
    given |= {"eta": np.zeros(2), "sample_weight": np.ones(5000)}
    with pytest.raises(ValueError, match=f"^{name} must"):
        sgd_epoch(X, **given | {name: given[name][:, None, None]})


def test_unsorted_and_repeated_columns_add_up():
    X, y = reference.with_a_repeated_column(), np.ones(2)
    result = run(sgd_epoch, X, y, [0, 1, 0], 0.01, l1=0.5)
    assert_matches(result, X.toarray(), y, np.array([0, 1, 0]), 0.01, 1, l1=0.5)


def test_a_prepared_matrix_is_safe_from_later_changes_to_the_indices():
    X, y = plain_table(10)
    sparse = sp.csr_array(X)
    prepared = prepare(sparse)
    sparse.indices[:] = 10**9
    assert_matches(run(sgd_epoch, prepared, y, np.arange(10), 0.1), X, y, np.arange(10), 0.1, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"order": [0, 10]}, "out of range"),
        ({"order": [-1]}, "out of range"),
        ({"order": [0.5]}, "integer"),
        ({"y": np.zeros(9)}, "y must have shape"),
        ({"y": np.full(10, np.inf)}, "y contains NaN or infinity"),
        ({"X": np.full((10, 7), np.nan)}, "X contains NaN"),
        ({"X": np.ma.masked_equal(np.eye(10, 7), 1)}, "X has masked"),
        ({"y": np.ma.masked_equal(np.arange(10), 1)}, "y has masked"),
        ({"y": sp.csr_array(np.ones((10, 1)))}, "y must be a dense array"),
        ({"X": np.zeros((0, 7)), "y": []}, "no rows"),
        ({"loss": "multinomial"}, "n_classes, n_features"),
        ({"state": State(np.zeros(8))}, "another shape"),
        ({"intercept": np.full(1, np.nan)}, "intercept contains NaN"),
        ({"X": np.zeros((10, 8))}, "coef must have shape"),
        ({"intercept": 0.0}, "updated in place"),
        ({"eta": np.ones(3)}, "one rate for each update"),
        ({"eta": -1}, "not negative"),
        ({"sample_weight": -np.ones(10)}, "sample_weight"),
        ({"loss": "cubic"}, "Unknown loss"),
        ({"eta": 1e200}, "diverged"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(change, message):
    X, y = plain_table(10)
    coef = np.ones(7)
    given = {"X": X, "y": y, "intercept": np.zeros(1), "order": np.arange(10), "eta": 0.1}
    with pytest.raises(DivergenceError if message == "diverged" else ValueError, match=message):
        sgd_epoch(coef=coef, **given | change)
    assert_array_equal(coef, 1)


@pytest.mark.parametrize("kind", [sp.csr_array, sp.csc_array])
@pytest.mark.parametrize(
    ("part", "value"), [("indices", 99), ("indices", -1), ("indptr", 10**6), ("indptr", -2)]
)
def test_corrupt_indices_are_refused(kind, part, value):
    X, y = plain_table(10)
    X = kind(X)
    getattr(X, part)[3] = value
    with pytest.raises(ValueError, match="corrupt"):
        run(sgd_epoch, X, y, np.arange(10), 0.1)
