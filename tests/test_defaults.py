"""What alpha="auto" and epsilon="auto" choose in a whole fit."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize_scalar
from scipy.stats import multivariate_normal
from support import assert_optimal, chunks, one_hot_table, plain_table, raw_table, text_table

from benchmarks.oracles import Task
from fastsgd import SGDClassifier, SGDRegressor
from fastsgd.datasets import load_houses
from fastsgd.losses import REGRESSION_LOSSES, Loss

LOSSES = [*REGRESSION_LOSSES, "hinge", "log_loss", "squared_hinge", "modified_huber"]
PENALTIES = ["l2", "l1", "elasticnet"]


def estimator(loss, **options):
    kind = SGDRegressor if loss in REGRESSION_LOSSES else SGDClassifier
    return kind(loss, random_state=0, **options)


def margins(model, X):
    return X @ np.ravel(model.coef_) + model.intercept_[0]


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("loss", LOSSES)
def test_tol_holds_for_the_stated_choice_and_units_do_not_matter(loss, penalty):
    X, y = raw_table(60, 6, loss)
    model = estimator(loss, penalty=penalty, tol=1e-7).fit(X, y)
    l1, l2 = (np.broadcast_to(values, 6) for values in (model.l1_, model.l2_))
    assert_optimal(Task(X, y, loss, l1, l2, epsilon=getattr(model, "epsilon_", 0.1)), model, 1e-7)

    units, unit = np.geomspace(1e5, 1e-5, 6), 1e-5 if loss in REGRESSION_LOSSES else 1
    other = estimator(loss, penalty=penalty, tol=1e-7).fit(X * units, y * unit)
    if loss in REGRESSION_LOSSES:
        assert_allclose(other.predict(X * units) / unit, model.predict(X), atol=0.01 * y.std())
    else:
        assert_allclose(margins(other, X * units), margins(model, X), atol=0.01)


def test_the_strength_is_where_the_marginal_likelihood_peaks():
    generator = np.random.default_rng(0)
    X = generator.normal(size=(80, 30))
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    y = X @ generator.normal(0, 0.3, 30) + generator.normal(size=80)
    contrasts = np.linalg.svd(np.ones((1, 80)))[2][1:]  # They do not see the intercept.
    Z, z = contrasts @ X, contrasts @ y

    def surprise(log_l2):
        shape = np.eye(79) + Z @ Z.T / (80 * np.exp(log_l2))
        noise = z @ np.linalg.solve(shape, z) / 79
        return -multivariate_normal(cov=noise * shape).logpdf(z)

    best = np.exp(minimize_scalar(surprise, bounds=(-8, 3)).x)
    assert_allclose(SGDRegressor().fit(X, y).l2_, best, rtol=0.42)  # Half an octave.


def _words_with_values():
    X, labels = text_table(300, 600, 2)
    return X.toarray(), labels + np.random.default_rng(0).normal(0, 0.3, 300)


@pytest.mark.parametrize(
    ("loss", "table"),
    [
        *((loss, raw_table(90, 8, loss)) for loss in ("huber", "poisson", "log_loss")),
        ("squared_error", _words_with_values()),
        ("log_loss", (_words_with_values()[0], np.arange(300) % 2)),
    ],
)
def test_the_same_rows_give_the_same_choice_in_any_container(loss, table):
    X, y = table
    counts = np.arange(len(y)) % 3
    rows, repeated = np.random.default_rng(0).permutation(counts.sum()), np.repeat(X, counts, 0)
    X_all, y_all = repeated[rows], np.repeat(y, counts)[rows]
    expected = estimator(loss).fit(X_all, y_all)
    for model in (
        estimator(loss).fit(X, y, sample_weight=counts),
        estimator(loss).fit(sp.csr_array(X_all), y_all),
        estimator(loss).fit(pd.DataFrame(X_all), y_all),
        estimator(loss).fit_stream(lambda: chunks(X_all, y_all, size=37)),
        estimator(loss).fit(da.from_array(X_all, (150, -1)), da.from_array(y_all, 150)),
    ):
        assert_allclose(model.l2_, expected.l2_, rtol=1e-6)
        assert getattr(model, "epsilon_", 0) == pytest.approx(getattr(expected, "epsilon_", 0))


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.floats(-30, -1))
def test_fractional_weights_have_no_unit(power):
    X, y = plain_table(40)
    weights = np.linspace(0.5, 1.5, 40)
    expected = SGDRegressor().fit(X, 0.1 * y + X[::-1, 0], sample_weight=weights)
    model = SGDRegressor().fit(X, 0.1 * y + X[::-1, 0], sample_weight=weights * 10**power)
    assert expected.l2_.all()
    assert_allclose(model.l2_, expected.l2_)


def test_what_the_rows_determine_is_not_shrunk():
    size, price = load_houses()
    assert SGDRegressor().fit(size, price).coef_[0] == pytest.approx(48.199, rel=1e-4)


def test_a_tall_table_costs_no_further_pass():
    X, y = plain_table(12_000, 3)
    reads = []

    def stream():
        reads[-1] += 1
        return chunks(X, y, size=4000)

    for options in ({}, {"penalty": None}):
        reads.append(0)
        assert not SGDRegressor(**options).fit_stream(stream).l2_.any()
    assert reads[0] == reads[1]


@pytest.mark.parametrize("n_rows", [300, 12_000])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("loss", ["squared_error", "quantile", "log_loss"])
def test_a_column_that_is_constant_but_for_rounding_counts_as_constant(loss, dtype, n_rows):
    X, y = raw_table(n_rows, 2, loss)
    ones = np.random.default_rng(0).dirichlet(np.ones(7), n_rows).astype(dtype).sum(axis=1)
    assert np.ptp(ones) > 0
    model = estimator(loss).fit(np.column_stack([X, ones]).astype(dtype), y)
    assert abs(np.ravel(model.coef_)[-1]) < 1e-4


@pytest.mark.parametrize("loss", ["squared_error", "quantile", "log_loss"])
def test_an_id_column_does_not_cost_a_category_its_effect(loss):
    generator = np.random.default_rng(0)
    shop = generator.integers(0, 10, 600)
    y = np.linspace(-2, 2, 10)[shop] + generator.normal(size=600)
    frame = pd.DataFrame({"shop": pd.Categorical(shop), "id": pd.Categorical(range(600))})
    y = y > 0 if loss == "log_loss" else y
    alone, beside = (np.ravel(estimator(loss).fit(X, y).coef_) for X in (frame[["shop"]], frame))
    assert_allclose(beside[:10], alone, atol=0.1)


@pytest.mark.parametrize("others", ["numbers", "words"])
@pytest.mark.parametrize("loss", ["squared_error", "huber", "log_loss"])
def test_the_difference_of_two_nearly_equal_columns_is_kept(loss, others):
    generator = np.random.default_rng(0)
    start, seconds = 1.7e9 + generator.uniform(0, 3e7, 500), generator.exponential(100, 500)
    rest = generator.normal(size=(500, 5)) if others == "numbers" else text_table(500, 900, 1)[0]
    X = sp.hstack([sp.csr_array(np.c_[start, start + seconds]), sp.csr_array(rest)], "csr")
    y = seconds + generator.normal(0, 10, 500)
    y = y > 70 if loss == "log_loss" else y
    assert estimator(loss).fit(X, y).score(X, y) > 0.92


def test_a_number_that_a_category_nearly_determines_keeps_its_slope():
    generator = np.random.default_rng(0)
    route, late = generator.integers(0, 50, 20_000), generator.normal(0, 10, 20_000)
    X = pd.DataFrame({"minutes": 12 * route + late, "route": pd.Categorical(route)})
    slope = SGDRegressor().fit(X, 0.8 * late + generator.normal(0, 15, 20_000)).coef_[0]
    assert slope == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize("sentinel", [999, 999_999_999, 1e15])
@pytest.mark.parametrize("loss", ["hinge", "log_loss"])
def test_a_sentinel_does_not_set_its_columns_unit(loss, sentinel):
    generator = np.random.default_rng(1)
    X = generator.normal(size=(300, 5))
    y = 2 * X[:, 0] + X[:, 1] + 0.5 * generator.normal(size=300) > 0
    X[X[:, 0].argmax(), 0] = sentinel
    assert estimator(loss).fit(X, y).score(X, y) > 0.9


def test_one_wild_target_is_not_taken_for_an_effect():
    X, _ = one_hot_table(1000, 10)
    y = np.random.default_rng(0).normal(size=1000)
    y[0] = 5000
    assert (
        SGDRegressor().fit(X, y).predict(X).std()
        < SGDRegressor(alpha=0).fit(X, y).predict(X).std() / 8
    )


@pytest.mark.parametrize(("loss", "share"), [("huber", 1.345), ("epsilon_insensitive", 0.612)])
def test_epsilon_follows_the_residuals_and_not_the_outliers(loss, share):
    generator = np.random.default_rng(0)
    X = generator.normal(size=(1000, 3))
    y = X @ [1, 2, 3] + generator.normal(0, 0.02, 1000)
    assert SGDRegressor(loss).fit(X, y).epsilon_ == pytest.approx(share * 0.02, rel=0.1)
    y[:100] = 1e9
    model = SGDRegressor(loss).fit(X, y)
    assert model.epsilon_ == pytest.approx(share * 0.02, rel=0.25)
    assert_allclose(model.coef_, [1, 2, 3], atol=0.005)


@pytest.mark.parametrize(("n_rows", "n_columns"), [(500, 40), (150, 600)])
def test_the_lasso_finds_a_few_true_columns(n_rows, n_columns):
    generator = np.random.default_rng(0)
    X = generator.normal(size=(n_rows, n_columns))
    model = SGDRegressor(penalty="l1").fit(
        X, X[:, :5].sum(axis=1) + generator.normal(0, 0.2, n_rows)
    )
    assert_allclose(model.coef_[:5], 1, atol=0.07)
    assert np.mean(model.coef_[5:] == 0) > 0.75


def test_wide_classification_goes_by_the_length_of_the_rows():
    X, labels = text_table(300, 2000, 3)
    dense = X.toarray()[:, np.count_nonzero(X.toarray(), axis=0) > 0]
    shares = np.mean(dense != 0, axis=0)
    idf = 1 - np.log(shares)
    total = np.sum(shares * idf**2 * (300 * shares) / (300 * shares + 1))
    expected = total / (20 * 300) * dense.var(axis=0) / shares / idf**2
    assert_allclose(SGDClassifier("multinomial").fit(dense, labels).l2_, expected)


def test_classes_between_others_do_not_set_the_penalty():
    generator = np.random.default_rng(0)
    X = generator.normal(size=(1500, 4))
    labels = np.digitize(X.sum(axis=1), [-3, -1.5, -0.5, 0.5, 1.5, 3])
    assert SGDClassifier("multinomial").fit(X, labels).score(X, labels) > 0.95


@pytest.mark.parametrize("loss", ["squared_error", "huber"])
def test_each_output_gets_its_own_choice(loss):
    X, y = raw_table(50)
    targets = np.column_stack([y, 1e6 * np.sin(y)])
    both = pickle.loads(pickle.dumps(SGDRegressor(loss, tol=1e-10).fit(X, targets)))
    for k, target in enumerate(targets.T):
        alone = SGDRegressor(loss, tol=1e-10).fit(X, target)
        assert_allclose(both.predict(X)[:, k], alone.predict(X), atol=1e-3 * target.std())
        assert_allclose(np.broadcast_to(both.l2_, (2, 6))[k], np.broadcast_to(alone.l2_, 6))


def test_penalty_factor_multiplies_the_choice():
    X, y = raw_table(30)
    chosen = SGDRegressor(penalty="elasticnet").fit(X, y)
    model = SGDRegressor(penalty="elasticnet", penalty_factor=range(6), standardize=True).fit(X, y)
    assert_allclose([model.l1_, model.l2_], np.arange(6) * [chosen.l1_, chosen.l2_])


def test_a_loss_of_ones_own_is_free_of_units():
    expectile = Loss(
        lambda y, z: (0.9 if y > z else 0.1) * (z - y) ** 2,
        lambda y, z: (1.8 if y > z else 0.2) * (z - y),
    )
    X, y = raw_table(30)
    small, large = (SGDRegressor(expectile).fit(X * unit, y / unit) for unit in (1, 1e4))
    assert small.l2_.all()
    assert_allclose(large.l2_, small.l2_ * 1e8, rtol=1e-6)


def test_under_a_schedule_auto_is_the_textbook_default():
    X, y = plain_table()
    auto, stated = (
        SGDRegressor("huber", eta0=0.01, max_iter=3, tol=None, random_state=0, **given).fit(X, y)
        for given in ({}, {"alpha": 1e-4, "epsilon": 0.1})
    )
    assert_array_equal(auto.coef_, stated.coef_)
    assert (auto.l2_, auto.epsilon_) == (1e-4, 0.1)


@pytest.mark.parametrize("penalty", ["l2", "l1"])
@pytest.mark.parametrize("loss", ["squared_error", "huber", "poisson"])
def test_nothing_to_learn(loss, penalty):
    X, y = raw_table(20, 3, "poisson")
    model = SGDRegressor(loss, penalty=penalty)
    assert_allclose(model.fit(X, np.full(20, 3.0)).predict(X), 3, rtol=1e-6)
    assert_allclose(model.fit(X[:1], y[:1] + 1).predict(X), y[0] + 1, rtol=1e-6)
    assert not model.fit(np.ones((20, 3)), y).coef_.any()


@pytest.mark.parametrize("loss", ["quantile", "huber", "epsilon_insensitive"])
def test_a_robust_loss_keeps_a_huge_effect_on_a_few_rows(loss):
    generator = np.random.default_rng(0)
    kind = np.minimum(generator.integers(0, 20, 400), generator.integers(0, 20, 400))
    usual = np.where(np.arange(20) > 13, 1e5, 10.0 + np.arange(20))
    y = usual[kind] * generator.lognormal(0, 0.1, 400)
    X = pd.DataFrame({"kind": pd.Categorical(kind)})
    assert SGDRegressor(loss).fit(X, y).score(X, y) > 0.95
