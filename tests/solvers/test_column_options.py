"""standardize, penalty_factor and positive."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.optimize import minimize, nnls
from scipy.special import logsumexp, softmax
from sklearn.linear_model import ElasticNet
from sklearn.preprocessing import StandardScaler
from support import chunks, learned_state, one_hot_table, plain_table, raw_table

from benchmarks.oracles import Task
from fastsgd import SGDClassifier, SGDRegressor

WAYS = {
    "dense": lambda model, X, y, weights: model.fit(X, y, sample_weight=weights),
    "sparse": lambda model, X, y, weights: model.fit(sp.csr_array(X), y, sample_weight=weights),
    "stream": lambda model, *data: model.fit_stream(lambda: chunks(*data, size=150)),
    "dask": lambda model, X, y, weights: model.fit(
        da.from_array(X, (150, -1)), y, None, None, weights
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("loss", "l1"), [("squared_error", 0), ("poisson", 0.05)])
def test_standardize_equals_a_scaler_in_front(way, loss, l1):
    X, y = raw_table(loss=loss)
    X[:, 0], X[:, 1], weights = 7.3, 1.7e9 + 1e3 * X[:, 1], np.arange(400.0) % 5
    scaler = StandardScaler().fit(X, sample_weight=weights)
    coef, _ = Task(scaler.transform(X), y, loss, l1, 0.1, weights).solve()
    options = {"penalty": "elasticnet", "alpha": l1 + 0.1, "l1_ratio": l1 / (l1 + 0.1)}
    model = WAYS[way](SGDRegressor(loss, **options, standardize=True, tol=1e-14), X, y, weights)
    assert_allclose(model.coef_ * scaler.scale_, coef, atol=1e-6)


def test_standardize_without_an_intercept_still_scales_by_the_spread():
    X, y = raw_table()
    X[:, 1] += 1e8
    model = SGDRegressor(alpha=0.1, standardize=True, fit_intercept=False, tol=1e-14).fit(X, y)
    coef, _ = Task(X / X.std(axis=0), y, l2=0.1, fit_intercept=False).solve()
    assert_allclose(model.coef_ * X.std(axis=0), coef, atol=1e-6)


@pytest.mark.parametrize("way", WAYS)
def test_positive_equals_non_negative_least_squares(way):
    X, y = raw_table(d=12)
    scale, y = X.std(axis=0), -y
    expected = nnls((X - X.mean(axis=0)) / scale, y - y.mean())[0]
    model = WAYS[way](SGDRegressor(penalty=None, positive=True, tol=1e-14), X, y, np.ones(400))
    assert 0 < np.count_nonzero(expected) < 12
    assert_allclose(model.coef_ * scale, expected, atol=1e-6)
    assert np.array_equal(model.coef_ > 0, expected > 0)


def test_positive_on_thousands_of_sparse_columns_and_from_a_negative_start():
    X, y = one_hot_table(6000, 1500)
    X, options = X[:, 2:], {"alpha": 2e-4, "l1_ratio": 0.1, "positive": True, "tol": 1e-10}
    model = SGDRegressor(penalty="elasticnet", **options).fit(X, y, coef_init=-np.ones(3000))
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    assert_allclose(model.coef_, ElasticNet(**options).fit(X, y).coef_, atol=1e-3)
    assert model.coef_.min() == 0


def test_positive_by_name_under_the_multinomial_loss():
    X, y = plain_table(200, 3)
    labels = np.digitize(y + np.sin(range(200)), [1, 3])

    def objective(flat):
        model = flat.reshape(3, 4)
        margins = X @ model[:, :3].T + model[:, 3]
        slopes = (softmax(margins, axis=1) - np.eye(3)[labels]) / 200
        loss = np.mean(logsumexp(margins, axis=1) - margins[range(200), labels])
        gradient = np.c_[slopes.T @ X + 0.01 * model[:, :3], slopes.sum(axis=0)]
        return loss + 0.005 * np.sum(model[:, :3] ** 2), gradient.ravel()

    bounds = [(None, None), (0, None), (None, None), (None, None)] * 3
    exact = minimize(objective, np.zeros(12), jac=True, bounds=bounds, tol=1e-15).x.reshape(3, 4)
    model = SGDClassifier("multinomial", alpha=0.01, positive=["b"], tol=1e-13)
    assert_allclose(
        model.fit(pd.DataFrame(X, columns=[*"abc"]), labels).coef_, exact[:, :3], atol=1e-5
    )


@pytest.mark.parametrize(
    ("loss", "penalty"), [("squared_error", "l2"), ("quantile", "l2"), ("poisson", "l1")]
)
def test_a_factor_acts_like_a_change_of_unit(loss, penalty):
    X, y = raw_table(loss=loss)
    X, factors = X / X.std(axis=0), np.array([0, 0.2, 1, 1, 5, 30])
    units = np.maximum(factors, 1e-14) ** (0.5 if penalty == "l2" else 1)
    coef, _ = Task(X / units, y, loss, **{"l1": 0, "l2": 0, penalty: 0.02}).solve()
    named = {name: factor for name, factor in zip("abcdef", factors, strict=True) if factor != 1}
    for table, given in ((X, factors), (pd.DataFrame(X, columns=[*"abcdef"]), named)):
        model = SGDRegressor(loss, penalty=penalty, alpha=0.02, penalty_factor=given, tol=1e-13)
        assert_allclose(model.fit(table, y).coef_, coef / units, atol=1e-6)


def test_unpenalised_columns_beside_sparse_ones_under_sdca():
    X, y = one_hot_table(4000, 1000)
    factors, signs = np.append([0, 0], np.ones(2000)), np.sign(y - np.median(y))
    options = {"alpha": 1e-3, "random_state": 0}
    model = SGDClassifier(**options, penalty_factor=factors).fit(X, signs)
    stretched = SGDClassifier(**options, tol=1e-7).fit(X * np.where(factors, 1, 1e5), signs)
    assert model.solver_ == "sdca"
    assert model.history_["objective"][-1] == pytest.approx(
        stretched.history_["objective"][-1], 1e-4
    )


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"penalty_factor": [1, 2]}, "each of the 6 columns"),
        ({"penalty_factor": [-1] * 6}, "not negative"),
        ({"penalty_factor": {"z": 0}}, "names the column 'z'"),
        ({"positive": [1, 0, 0, 0, 0, 0]}, "True or False"),
        ({"positive": "a"}, "'positive' parameter"),
        ({"standardize": True, "eta0": 0.1}, "standardize does not work with a schedule"),
    ],
)
def test_bad_options_are_named(option, message):
    with pytest.raises(ValueError, match=message):
        SGDRegressor(**option).fit(*raw_table())


def test_partial_fit_refuses_what_it_cannot_honour():
    model = SGDRegressor(positive=True).fit(*raw_table())
    before = learned_state(model)
    with pytest.raises(ValueError, match=r"positive does not work with partial_fit.*fit_stream"):
        model.partial_fit(*raw_table())
    assert learned_state(model) == before
