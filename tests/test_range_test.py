import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn.base import clone
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import scale

from fastsgd import DivergenceError, SGDClassifier, SGDRegressor, lr_range_test
from fastsgd.datasets import load_houses

generator = np.random.default_rng(0)
X = generator.normal(size=(400, 5))
margin = X @ [2.0, -1.0, 0.5, 0.0, 1.0]
y = margin + 3 + generator.normal(size=400)


def fitted(estimator, X, y, rate, epochs=5, **fit_options):
    options = {"learning_rate": "constant", "max_iter": epochs, "tol": None, "random_state": 0}
    return clone(estimator).set_params(eta0=rate, **options).fit(X, y, **fit_options)


def squared_error(estimator, X, y, rate, **options):
    try:
        return np.mean((fitted(estimator, X, y, rate, **options).predict(X) - y) ** 2)
    except DivergenceError:
        return np.inf


def assert_near_the_best(estimator, X, y, rate):
    grid = rate * np.geomspace(0.01, 100, 21)
    best = min(squared_error(estimator, X, y, other) for other in grid)
    assert squared_error(estimator, X, y, rate) <= 1.25 * best


def suggest(estimator, X, y, random_state=0, **options):
    return lr_range_test(estimator, X, y, random_state=random_state, **options).suggestion


def test_the_sweep_and_its_marks():
    result = lr_range_test(SGDRegressor(), X, y, random_state=0)
    assert_allclose(np.diff(np.log10(result.rates)), 0.2)
    assert result.losses.shape == result.rates.shape
    assert result.losses[0] == pytest.approx(np.mean(y**2) / 2, rel=0.01)
    assert result.losses.min() == pytest.approx(0.5, rel=0.2)
    assert result.steepest < result.rates[np.argmin(result.losses)] < result.diverges_at
    assert squared_error(SGDRegressor(), X, y, 2 * result.diverges_at) == np.inf
    assert 0.1 < result.diverges_at < 1  # The theory for Gaussian rows gives about 2 / (d + 3).


def test_the_mark_of_divergence_is_where_a_fit_diverges():
    generator = np.random.default_rng(0)
    X = generator.normal(size=(2000, 20))
    y = X @ generator.normal(size=20) + generator.normal(size=2000)
    mark = lr_range_test(SGDRegressor(), X, y, random_state=0).diverges_at
    assert mark == pytest.approx(2 / (20 + 3), rel=0.1)
    assert squared_error(SGDRegressor(), X, y, 0.9 * mark) < np.inf
    assert squared_error(SGDRegressor(), X, y, 1.1 * mark) == np.inf


def test_steady_across_seeds_and_near_the_best_on_a_real_table():
    X, y = load_diabetes(return_X_y=True)
    rates = [suggest(SGDRegressor(), scale(X), y, seed) for seed in range(10)]
    assert max(rates) <= 4 * min(rates)
    assert_near_the_best(SGDRegressor(), scale(X), y, min(rates))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 32},
        {"batch_size": None},
        {"optimizer": "adam"},
        {"optimizer": "adagrad", "batch_size": 8},
        {"optimizer": "momentum"},
        {"loss": "absolute_error"},
    ],
    ids=str,
)
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_suits_the_estimator_in_any_unit(options, unit):
    estimator = SGDRegressor(penalty=None, **options)
    assert_near_the_best(estimator, X, unit * y, suggest(estimator, X, unit * y))


def test_twenty_raw_rows():
    X, y = load_houses()
    assert_near_the_best(SGDRegressor(), X, y, suggest(SGDRegressor(), X, y))


def test_rare_large_rows_of_a_large_table_limit_the_rate():
    generator = np.random.default_rng(1)
    X = generator.normal(size=(600_000, 2)) * [1, 0]
    X[::100_000, 1] = 1000
    y = X[:, 0] + generator.normal(size=len(X))
    assert squared_error(SGDRegressor(), X, y, suggest(SGDRegressor(), X, y)) < 1.25


@pytest.mark.parametrize("loss", ["hinge", "log_loss", "perceptron"])
@pytest.mark.parametrize("cuts", [[0], [-3, 3]], ids=["binary", "three classes"])
def test_classifiers(loss, cuts):
    labels = np.array(["a", "b", "c"])[np.digitize(margin, cuts)]
    estimator = SGDClassifier(loss=loss)
    assert fitted(estimator, X, labels, suggest(estimator, X, labels)).score(X, labels) > 0.8


def test_a_loss_that_never_blows_up():
    result = lr_range_test(SGDClassifier(penalty=None), np.sign(X[:, :1]), X[:, 0] > 0)
    assert result.diverges_at == np.inf
    assert 1e-4 < result.suggestion < 100


@pytest.mark.parametrize("convert", [sp.csr_array, sp.coo_matrix, pd.DataFrame, np.asfortranarray])
def test_every_layout_gives_the_same_answer(convert):
    assert suggest(SGDRegressor(), convert(X), y) == pytest.approx(suggest(SGDRegressor(), X, y))


def test_rows_without_weight_do_not_count():
    wild, weights = X.copy(), np.tile([0.0, 7.0], 200)
    wild[::2] *= 1000
    expected = suggest(SGDRegressor(), X, y, sample_weight=weights / 7)
    assert suggest(SGDRegressor(), wild, y, sample_weight=weights) == pytest.approx(expected)


def test_several_outputs_and_longer_fits():
    rate = suggest(SGDRegressor(), X, y)
    assert suggest(SGDRegressor(), X, np.column_stack([y, -y])) == pytest.approx(rate)
    assert suggest(SGDRegressor(), X, y, epochs=40) < rate / 4


@pytest.mark.parametrize("fit_first", [False, True])
def test_the_estimator_and_its_generator_are_untouched(fit_first):
    estimator = SGDClassifier(eta0=0.1, random_state=np.random.RandomState(0))
    if fit_first:
        estimator.partial_fit(X, y > 0, classes=[False, True])
    before = pickle.dumps(estimator)
    first, second = (lr_range_test(estimator, X, np.where(y > 3, "a", "b")) for _ in range(2))
    assert pickle.dumps(estimator) == before
    assert np.array_equal(first.losses, second.losses)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"estimator": linear_model.SGDRegressor()}, "needs a fastsgd"),
        ({"estimator": SGDRegressor(alpha=-1)}, "'alpha'"),
        ({"X": np.where(X > 2.5, np.nan, X)}, "X contains NaN"),
        ({"X": X * 1e200}, "overflow"),
        ({"y": y[1:]}, "inconsistent numbers"),
        ({"y": y * 1e200}, "Scale y"),
        ({"y": 0 * y}, "No learning rate lowered"),
        ({"sample_weight": 0 * y}, "non-zero"),
        ({"epochs": 0}, "'epochs'"),
        ({"random_state": "seed"}, "'random_state'"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lr_range_test(**{"estimator": SGDRegressor(), "X": X, "y": y} | changes)
