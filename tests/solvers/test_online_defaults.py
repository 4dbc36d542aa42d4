"""partial_fit with alpha and epsilon left to the data, on frames that grow, and what it saves."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits
from sklearn.linear_model import LinearRegression, RidgeCV
from support import chunks, learned_state

from benchmarks.oracles import Task
from fastsgd import SGDClassifier, SGDRegressor

METHODS = "newton", "whitened", "ftrl", "two_blocks"
COEF = np.array([0.3, 0.4, 0.5, 0.6])


def table(method, n=2000):
    """Return numbers of which the first four matter, and what makes X of them for the method."""
    generator = np.random.default_rng(0)
    numbers = generator.normal(3, 1, (n, 304 if method in ("whitened", "ftrl") else 12))
    if method == "ftrl":
        numbers[:, 4:] *= generator.random((n, 300)) < 0.02
    shop = pd.Categorical(generator.integers(400, size=n), range(400))

    def as_X(values):
        is_frame = method == "two_blocks"
        return pd.DataFrame(values).add_prefix("x").assign(shop=shop) if is_frame else values

    return numbers, as_X, (numbers[:, :4] - 3) @ COEF, generator


def feed(model, X, y, size=500):
    classes = {"classes": np.unique(y)} if isinstance(model, SGDClassifier) else {}
    for chunk in chunks(X, y, size=size):
        model.set_params(random_state=0).partial_fit(*chunk, **classes)
    return model


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("penalty", ["l2", "elasticnet"])
@pytest.mark.parametrize(
    "loss", ["squared_error", "huber", "epsilon_insensitive", "quantile", "tweedie", "hinge"]
)
def test_no_unit_matters(method, penalty, loss):
    numbers, as_X, signal, generator = table(method, 1200)
    y = signal + 0.5 * generator.normal(size=1200)
    y = np.exp(y / 2) if loss == "tweedie" else y

    def predictions(units, unit):
        X = as_X(numbers * units)
        if loss == "hinge":
            return feed(SGDClassifier(penalty=penalty), X, y > 0).decision_function(X)
        return feed(SGDRegressor(loss, penalty=penalty), X, unit * y).predict(X) / unit

    plain, units = predictions(1, 1), 10 ** generator.uniform(-5, 5, numbers.shape[1])
    assert np.corrcoef(plain, signal)[0, 1] > 0.75
    assert_allclose(predictions(units, 1e5), plain, atol=1e-4)
    assert_allclose(predictions(1 / units, 1e-5), plain, atol=1e-4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_column_that_is_constant_but_for_rounding_gets_no_weight(method, dtype):
    numbers, as_X, signal, generator = table(method)
    numbers = numbers.astype(np.float64 if method == "two_blocks" else dtype)
    numbers[:, 5] = generator.dirichlet(np.ones(7), 2000).astype(numbers.dtype).sum(axis=1)
    assert np.ptp(numbers[:, 5]) > 0
    model = feed(SGDRegressor(), as_X(numbers), signal + generator.normal(size=2000))
    assert model.solver_ == f"online_{method}"
    assert model.coef_[5] == 0


def test_what_the_rows_determine_is_not_shrunk():
    generator = np.random.default_rng(0)
    start, length = generator.uniform(1.7e9, 1.701e9, 1000), generator.exponential(10, 1000)
    X = np.column_stack([start, start + length, generator.normal(size=(1000, 8))])
    y = length + generator.normal(size=1000)
    exact = LinearRegression().fit(X[:, 2:], y - length).predict(X[:, 2:]) + length
    assert np.std(feed(SGDRegressor(), X, y).predict(X) - exact) < 0.1


@pytest.mark.parametrize(("n", "d"), [(40, 30), (150, 200), (300, 400), (1000, 400)])
def test_few_noisy_rows_are_shrunk_about_as_by_cross_validation(n, d):
    generator = np.random.default_rng(0)
    X = generator.normal(size=(n + 1000, d))
    signal = X @ generator.normal(size=d) / d**0.5
    y = signal[:n] + generator.normal(size=n)
    ours, theirs = (
        np.mean((model.predict(X[n:]) - signal[n:]) ** 2)
        for model in (feed(SGDRegressor(), X[:n], y), RidgeCV(np.geomspace(1, 1e4)).fit(X[:n], y))
    )
    assert ours < 1.25 * theirs


@pytest.mark.parametrize("penalty", ["l2", "l1"])
@pytest.mark.parametrize("loss", ["hinge", "log_loss"])
def test_separable_classes(loss, penalty):
    X, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    model = feed(SGDClassifier(loss, penalty=penalty), X[order[:1200]], y[order[:1200]])
    assert model.score(X[order[1200:]], y[order[1200:]]) > 0.91


@pytest.mark.parametrize("method", ["newton", "ftrl", "two_blocks"])
def test_the_lasso_leaves_zeros(method):
    numbers, as_X, signal, generator = table(method, 6000)
    model = feed(SGDRegressor(penalty="l1"), as_X(numbers), signal + generator.normal(size=6000))
    assert_allclose(model.coef_[:4], COEF, atol=0.06)
    assert np.mean(model.coef_[4:] == 0) > 0.6
    assert (model.l1_ + 0 * model.coef_)[:4].all()
    assert not model.l2_.any()


@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_least_squares_is_at_the_optimum_of_the_penalty_that_it_reports(penalty):
    numbers, _, signal, generator = table("newton", 100)
    X, y = numbers * np.geomspace(0.01, 100, 12), signal + generator.normal(size=100)
    model = feed(SGDRegressor(penalty=penalty), X, y)
    assert (model.l1_ + model.l2_).all()
    descent = X.T @ (y - model.predict(X)) / 100 - model.l2_ * model.coef_
    allowed = np.where(
        model.coef_, np.sign(model.coef_) * model.l1_, descent.clip(-model.l1_, model.l1_)
    )
    assert_allclose(descent, allowed, atol=1e-7)


@pytest.mark.parametrize("method", METHODS)
def test_epsilon_follows_the_bulk_of_each_outputs_residuals(method):
    numbers, as_X, signal, generator = table(method, 6000)
    y = 5 * signal + generator.normal(size=6000)
    y[::50] = 99_999_999
    X = as_X(numbers)
    model = SGDRegressor("huber", random_state=0)
    for chunk in chunks(X, y[:, None] * [1, 1e3], size=1000):
        model.partial_fit(*chunk)
    assert_allclose(model.epsilon_, [1.345, 1345], rtol=0.35)
    assert np.std(model.predict(X)[:, 0] - 5 * signal) < 0.6
    assert (model.l2_ + model.coef_).shape == model.coef_.shape


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("options", [{}, {"penalty": "l1"}, {"loss": "huber"}])
def test_no_jolt_after_a_fit(method, options):
    numbers, as_X, signal, generator = table(method)
    X, y = as_X(numbers), signal + generator.normal(size=2000)
    model = SGDRegressor(**options, random_state=0).fit(X[:1990], y[:1990])
    before, epsilon = model.predict(X), getattr(model, "epsilon_", 0)
    assert np.std(model.partial_fit(X[1990:], y[1990:]).predict(X) - before) < 0.06
    assert getattr(model, "epsilon_", 0) == pytest.approx(epsilon, rel=0.03)


def stays(n, n_shops):
    generator = np.random.default_rng(0)
    start, length = generator.uniform(0, 1000, n), generator.exponential(10, n)
    shop = generator.integers(np.minimum(n_shops, 2 + np.arange(n) // 3))
    X = pd.DataFrame({"start": start, "shop": [f"shop {k}" for k in shop], "end": start + length})
    return X, length + 3 * generator.normal(size=n_shops)[shop] + generator.normal(size=n)


@pytest.mark.parametrize("options", [{}, {"penalty": "l1"}, {"alpha": 1e-5}, {"loss": "huber"}])
def test_correlated_numbers_beside_levels_that_keep_coming(options):
    X, y = stays(20_000, 500)
    model = feed(SGDRegressor(**options), X[:500], y[:500])
    assert model.solver_ == "online_newton"
    feed(model, X[500:], y[500:])
    assert model.solver_ == "online_two_blocks"
    assert model.score(X, y) > 0.98
    twin = pickle.loads(pickle.dumps(model))
    assert_allclose(twin.predict(X), model.predict(X))
    assert_allclose(*(each.partial_fit(X, y).coef_ for each in (twin, model)), atol=0.02)


@pytest.mark.parametrize("others", [{}, {"day": np.arange(20_000) % 7}])
def test_numbers_that_turn_up_late_beside_many_levels(others):
    X, y = stays(20_000, 500)
    X = X.assign(**others)
    first = X[:1500].assign(start=None, end=None)
    model = feed(SGDRegressor().partial_fit(first, y[:1500]), X[1500:], y[1500:])
    assert model.score(X, y) > 0.97


def test_a_bad_chunk_with_new_levels_leaves_no_trace():
    X, y = stays(4000, 1000)
    model = SGDRegressor(shuffle=False).partial_fit(X[:2000], y[:2000])
    before, spoilt = learned_state(model), X[2000:].copy()
    spoilt.loc[3999, "end"] = 1e200
    with pytest.raises(ValueError, match="overflow"):
        model.partial_fit(spoilt, y[2000:])
    assert learned_state(model) == before


def test_late_levels_are_learnt_as_declared_ones():
    X, y = stays(600, 20)
    late = feed(SGDRegressor(alpha=0.01), X, y, size=10)
    declared = feed(SGDRegressor(alpha=0.01), X.astype({"shop": "category"}), y, size=10)
    assert_allclose(late.predict(X), declared.predict(X), atol=0.02)
    columns = pd.get_dummies(X, dtype=float)
    task = Task(columns.to_numpy(), y, l2=0.01)
    coef = pd.Series(late.coef_, late.coef_names_).rename(lambda name: name.replace("=", "_"))
    late.coef_ = coef[columns.columns].to_numpy()
    assert task.excess(late) < 1e-3


def test_whitened_numbers_gain_a_gap():
    numbers, _, signal, _ = table("whitened", 6000)
    X, y = pd.DataFrame(numbers).add_prefix("x"), signal.copy()
    X.loc[700::5, "x9"], y[700::5] = np.nan, y[700::5] + 2
    model = feed(SGDRegressor(), X, y, size=700)
    assert model.solver_ == "online_whitened"
    assert model.coef_[-1] == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize("method", METHODS)
def test_labels(method):
    numbers, as_X, _, _ = table(method)
    X, Y = as_X(numbers), numbers[:, :3] > [3, 3.5, 2.5]
    dense, sparse = (
        SGDClassifier(random_state=0).partial_fit(X, form(Y * 1), classes=range(3))
        for form in (np.asarray, sp.csr_array)
    )
    assert_array_equal(dense.coef_, sparse.coef_)
    assert np.mean(dense.predict(X) == Y) > 0.88


def arrays_in(value):
    if isinstance(value, np.ndarray):
        return [value]
    parts = value.values() if isinstance(value, dict) else value if type(value) is list else []
    return [array for part in parts for array in arrays_in(part)]


@pytest.mark.parametrize("method", ["newton", "whitened", "ftrl"])
@pytest.mark.parametrize(
    ("options", "one_class"),
    [({}, False), ({"fit_intercept": False}, False), ({}, True), ({"alpha": 1e-4}, True)],
)
def test_a_pickle_holds_no_row(method, options, one_class):
    """No saved vector is like a row, as it is or less the mean, in any scale."""
    generator = np.random.default_rng(0)
    d, y = 100 if method == "newton" else 304, generator.normal(size=700)
    X = generator.normal(50, 10, (700, d))
    options = {"penalty": "l1" if method == "ftrl" else "l2", "random_state": 0, **options}
    if one_class:
        model = SGDClassifier(**options).partial_fit(X, y < 9, [False, True])
    else:
        model = SGDRegressor(**options).partial_fit(X, y)
    assert model.solver_ == f"online_{method}"
    saved = pickle.dumps(model)
    assert not any(value.tobytes() in saved for value in (*y, *X[[0, 1, -1]].ravel()))
    matrices = [np.atleast_2d(a.squeeze()) for a in arrays_in(model.__getstate__())]
    vectors = [m[:, :d] for m in matrices if d <= m.shape[1] < d + 9 and len(m) != d]
    vectors += [m[-d:].T for m in matrices if len(m) == d + 1]
    with np.errstate(invalid="ignore"):
        likeness = np.corrcoef(np.vstack(vectors), X)[:-700, -700:]
    assert np.nanmax(np.abs(likeness)) < 0.9


@pytest.mark.xfail(
    raises=AssertionError, strict=True, reason="With one class, the first rows outweigh the rest."
)
def test_a_pickle_holds_no_row_under_the_log_loss_with_one_class():
    test_a_pickle_holds_no_row("newton", {"loss": "log_loss", "alpha": 1e-4}, one_class=True)


@pytest.mark.parametrize("method", METHODS)
def test_a_pickle_does_not_hold_the_one_row_after_a_fit(method):
    numbers, as_X, y, _ = table(method, 600)
    X = as_X(numbers)
    saved = pickle.dumps(SGDRegressor().fit(X[1:], y[1:]).partial_fit(X[:1], y[:1]))
    assert not any(value.tobytes() in saved for value in (y[0], *numbers[0, :4]))


def test_a_pickle_does_not_tell_which_words_came_first_or_last():
    generator = np.random.default_rng(0)
    X = sp.csr_array(generator.random((600, 400)) < 0.03) * 1.0
    model = SGDRegressor(shuffle=False).partial_fit(X, generator.normal(size=600))
    saved = model.__getstate__()["_model"]["learner"][1]["method"]
    assert_array_equal(saved["columns"], np.arange(400))
    last = X[[599]].toarray()[0] > 0
    assert not any(np.ptp(field[last]) == 0 < np.ptp(field) for field in saved["table"][1:].T)


def test_saving_after_every_chunk_loses_no_rows():
    numbers, _, signal, generator = table("whitened", 3000)
    y, model = signal + 0.3 * generator.normal(size=3000), SGDRegressor()
    for chunk in chunks(numbers, y, size=100):
        model = pickle.loads(pickle.dumps(model.partial_fit(*chunk)))
    unsaved = feed(SGDRegressor(), numbers, y, size=100)
    assert model.score(numbers, signal) > unsaved.score(numbers, signal) - 0.01 > 0.95
