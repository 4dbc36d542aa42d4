"""Optimizers on several outputs, and calls that share a State."""

import pickle

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numba import njit
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from support import plain_table

from fastsgd import DivergenceError
from fastsgd.kernels import State, minibatch_epoch, parallel_epoch, prepare, sgd_epoch
from fastsgd.losses import get_loss

CLOSE = {"rtol": 1e-7, "atol": 1e-9}
OPTIMIZERS = "momentum", "nesterov", "adagrad", "adam"


@pytest.mark.bounds
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("layout", "size", "l1", "loss"),
    [
        (np.asarray, 1, 0.01, "multinomial"),
        (np.asarray, 40, 0, "squared_error"),
        (sp.csr_array, 1, 0, "multinomial"),
        (sp.csr_array, 3, 0.003, "squared_error"),
    ],
)
@settings(max_examples=12, phases=[Phase.generate])
@given(
    d=st.sampled_from([1, 9, 30, 411]),
    k=st.integers(2, 12),
    l2=st.sampled_from([0, 0.05]),
    momentum=st.sampled_from([0, 0.5, 0.9]),
    average=st.sampled_from([True, 3]),
)
def test_calls_that_share_a_state_follow_the_reference(
    optimizer, layout, size, l1, loss, d, k, l2, momentum, average
):
    generator, cut = np.random.default_rng(0), 6
    X, weights = plain_table(43, d, 0.2)[0] / d**0.5, np.linspace(0.1, 2, 43)
    y = np.arange(43) % k if loss == "multinomial" else generator.normal(size=(43, k))
    order = generator.integers(43, size=250)
    rates = generator.uniform(0, 0.02, -(-250 // size))
    coef, intercept = np.zeros((k, d)), np.zeros(k)
    state = State(coef, optimizer, momentum, average)
    options = {"loss": loss, "l1": l1, "l2": l2, "sample_weight": weights}
    for rows, eta in zip(np.split(order, [cut * size]), np.split(rates, [cut]), strict=True):
        state = pickle.loads(pickle.dumps(state))
        seen = minibatch_epoch(
            layout(X), y, coef, intercept, rows, eta, size, **options, state=state
        )

    has_closed_form = {"adam": False, "adagrad": l2 == 0}.get(optimizer, l1 == 0)
    lazy = layout is sp.csr_array and not has_closed_form
    given = X, y, weights, order, rates, size, l1, l2, optimizer, momentum, lazy
    iterates, losses = reference.iterates(*given)
    assert_allclose(np.column_stack([coef, intercept]), iterates[-1], **CLOSE)
    assert_allclose(np.column_stack(state.average()), iterates[average - 1 :].mean(axis=0), **CLOSE)
    assert seen == pytest.approx(losses[cut:].sum() / weights[rows].sum())
    assert state.steps == len(rates)


@pytest.mark.bounds
@pytest.mark.parametrize(("d", "k"), [(1, 2), (9, 5), (16, 11), (29, 8), (813, 6)])
@pytest.mark.parametrize("unit", [1e-20, 1, 1e20])
def test_softmax_on_float32_has_six_digits(d, k, unit):
    X, y = (plain_table(43, d)[0] * unit / d**0.5).astype(np.float32), np.arange(43) % k
    coef, order, eta = np.zeros((k, d)), np.arange(250) % 43, 0.5 / unit**2
    expected = coef.copy()
    for rows in np.split(order, range(37, 250, 37)):
        batch = X[rows].astype(float)
        slopes = softmax(batch @ expected.T, axis=1) - np.eye(k)[y[rows]]
        expected -= eta * slopes.T @ batch / len(rows)
    minibatch_epoch(X, y, coef, None, order, eta, 37, "multinomial")
    assert_allclose(coef, expected, rtol=0, atol=1e-6 * abs(expected).max())


@pytest.mark.parametrize("optimizer", ["adagrad", "adam"])
def test_the_lazy_variant_has_the_same_optimum(optimizer):
    X, y = plain_table(400, 20, 0.05)
    exact = np.linalg.solve(X.T @ X / 400 + 0.05 * np.eye(20), y @ X / 400)
    coef, order = np.zeros(20), np.random.default_rng(0).integers(400, size=400_000)
    eta = np.linspace(0.2 if optimizer == "adagrad" else 0.003, 0, len(order))
    sgd_epoch(sp.csr_array(X), y, coef, None, order, eta, l2=0.05, state=State(coef, optimizer))
    assert_allclose(coef, exact, atol=0.04 * abs(exact).max())


@pytest.mark.bounds
@pytest.mark.parametrize(
    ("optimizer", "l1", "l2"), [("sgd", 0, 0), ("sgd", 0.1, 0), ("adam", 0, 1)]
)
def test_a_few_rows_of_wide_csr_equal_one_long_call(optimizer, l1, l2):
    X, y = plain_table(40, 2000, 0.002)
    X, order, models = sp.csr_array(X), np.arange(120) % 40, np.full((2, 2001), 0.1)
    for model, calls in zip(models, (order[None], order.reshape(-1, 6)), strict=True):
        state = State(model[1:], optimizer)
        for rows in calls:
            given = X, y, model[1:], model[:1], rows, lambda step: 0.1 / (1 + step)
            sgd_epoch(*given, l1=l1, l2=l2, state=state)
    assert_allclose(models[0], models[1], **CLOSE)


def test_adam_adds_up_a_column_that_a_row_holds_twice():
    X, models = reference.with_a_repeated_column(), np.zeros((2, 3))
    for table, coef in zip((X, sp.csr_array(X.toarray())), models, strict=True):
        sgd_epoch(table, np.ones(2), coef, None, [0, 1, 0], 0.1, state=State(coef, "adam"))
    assert_array_equal(models[0], models[1])
    assert models.all()


def test_softmax_on_csr_inside_njit():
    @njit
    def train(X, y, coef, loss, state, eta):
        for _ in range(2):
            sgd_epoch(X, y, coef, None, np.arange(X.shape[0]), eta, loss, l2=0.1, state=state)

    X, y = prepare(sp.csr_array(plain_table(30, 9, 0.3)[0])), np.arange(30) % 3
    ours, expected = np.zeros((3, 9), order="F"), np.zeros((3, 9))
    state, other = (State(ours, "adam", average=True) for _ in range(2))
    train(X, y, ours, get_loss("multinomial").compiled, state, 0.1)
    train.py_func(X, y, expected, "multinomial", other, 0.1)
    assert abs(expected).max() > 0.1
    for labels, eta, error in [(y + 1, 0.1, ValueError), (y, 1e308, DivergenceError)]:
        with pytest.raises(error, match=r"class numbers|diverged"):
            train(X, labels, ours, get_loss("multinomial").compiled, state, eta)
    assert_array_equal(ours, expected)
    assert_array_equal(state.moments, other.moments)
    assert state.steps == 60


def test_threads_share_a_state():
    X, y = plain_table(4000, 20, 0.3)
    exact = np.linalg.solve(X.T @ X / 4000 + 0.3 * np.eye(20), y @ X / 4000)
    coef, generator = np.zeros(20), np.random.default_rng(0)
    state = State(coef, "adam")
    for eta in np.geomspace(0.01, 1e-4, 20):
        given = sp.csr_array(X), y, coef, None, generator.permutation(4000), eta
        parallel_epoch(*given, 1, 2, l2=0.3, state=state)
    assert state.steps == 80_000
    assert_allclose(coef, exact, atol=0.03 * abs(exact).max())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coef": 0.0}, "coef must have shape"),
        ({"optimizer": "lbfgs"}, "optimizer must be"),
        ({"momentum": 1}, "momentum must be"),
        ({"average": -1}, "average must be"),
        ({}, "No update has been averaged"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        State(**{"coef": np.zeros(2)} | options).average()
