"""What each online method must do, on a table that is sure to select it."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_softmax, softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from support import assert_optimal, chunks, learned_state, parameters_of

from benchmarks.oracles import Task
from fastsgd import SGDClassifier, SGDRegressor

pytestmark = pytest.mark.parametrize("method", ["newton", "whitened", "ftrl"])
COEF = np.array([0.3, 0.4, 0.5, 0.6])


def table(method, n, seed=0):
    """Four columns that matter, as a view, and the table with as many more as the method needs."""
    generator = np.random.default_rng(seed)
    X = np.zeros((n, 4 if method == "newton" else 304))
    n_filled = 44 if method == "whitened" else 4
    X[:, :n_filled] = generator.normal(size=(n, n_filled))
    if method == "ftrl":
        X[np.arange(n), generator.integers(4, 44, n)] = 1.0
    return X[:, :4], X, generator


def targets(loss, signal, generator):
    if loss in ("gamma", "tweedie"):
        return generator.gamma(2, np.exp(7 + signal) / 2)
    if loss == "poisson":
        return generator.poisson(np.exp(signal)).astype(float)
    if loss == "log_loss":
        return np.where(generator.random(len(signal)) < expit(2 * signal), 1.0, -1.0)
    return signal + 0.5 * generator.normal(size=len(signal))


def feed(model, X, y, passes=1, size=500):
    classes = {"classes": np.unique(y)} if isinstance(model, SGDClassifier) else {}
    for chunk in passes * chunks(X, y, size=size):
        model.partial_fit(*chunk, **classes)
    return model


def estimator(loss, **options):
    kind = SGDClassifier if loss in ("log_loss", "multinomial") else SGDRegressor
    return kind(loss, random_state=0, **options)


def assert_near_optimum(model, X, y, tol, **objective):
    """The oracle is spared the columns that are all zero."""
    used, judged = X.any(axis=0), copy.copy(model)
    judged.coef_ = model.coef_[..., used]
    assert_optimal(Task(X[:, used], y, model.loss, **objective), judged, tol)


def test_the_method_is_named(method):
    signal, X, _ = table(method, 50)
    for layout in (np.asarray, sp.csr_array):
        assert SGDRegressor().partial_fit(layout(X), signal @ COEF).solver_ == f"online_{method}"


@pytest.mark.parametrize("loss", ["gamma", "tweedie"])
@pytest.mark.parametrize("first", [0.01, 1e-9])
def test_an_unusual_first_target(method, loss, first):
    signal, X, generator = table(method, 8000)
    y = targets(loss, signal @ COEF, generator)
    y[0] = first
    assert_near_optimum(feed(estimator(loss), X, y), X, y, 0.05)


def test_one_huge_count_leaves_the_other_predictions(method):
    signal, X, generator = table(method, 5000)
    y = targets("poisson", signal @ COEF, generator)
    y[4500] = 1e5
    errors = np.log(feed(estimator("poisson"), X, y).predict(X)) - signal @ COEF
    assert np.sqrt(np.mean(errors**2)) < 0.5


@pytest.mark.filterwarnings("ignore:On the rows just seen")
@pytest.mark.parametrize("loss", ["log_loss", "poisson", "squared_error"])
@pytest.mark.parametrize("factor", [100, 1e6])
def test_a_column_that_changes_scale(method, loss, factor):
    signal, X, generator = table(method, 6000)
    y = targets(loss, signal @ COEF, generator)
    X[3000:, 0] *= factor
    assert_near_optimum(feed(estimator(loss), X, y, passes=2), X, y, 0.02)


def test_the_multinomial(method):
    signal, X, generator = table(method, 10_000)
    noise = generator.gumbel(size=(10_000, 4))
    y = np.argmax(signal @ generator.normal(size=(4, 4)) + noise, axis=1)
    model = feed(estimator("multinomial"), X, y)
    exact = LogisticRegression(C=1e4 / len(y), tol=1e-8, max_iter=1000).fit(X, y)

    def objective(model):
        losses = -log_softmax(model.decision_function(X), axis=1)[np.arange(len(y)), y]
        return losses.mean() + 1e-4 * np.sum(model.coef_**2) / 2

    assert 1 <= objective(model) / objective(exact) < 1.01
    assert model.history_["objective"] == pytest.approx(objective(exact), rel=0.15)
    assert_allclose(model.predict_proba(X), softmax(model.decision_function(X), axis=1))
    two = (feed(estimator(loss), X[:600], y[:600] > 1) for loss in ("multinomial", "log_loss"))
    assert_array_equal(*map(parameters_of, two))


def test_outputs_in_different_units(method):
    signal, X, generator = table(method, 8000)
    Y = targets("quantile", signal @ COEF, generator)[:, None] * [1, 1e6]
    predictions = feed(estimator("quantile", penalty=None), X, Y).predict(X) / [1, 1e6]
    assert_allclose(predictions[:, 0], predictions[:, 1], atol=1e-4)
    assert np.std(predictions[:, 0] - signal @ COEF) < 0.1


@pytest.mark.parametrize("loss", ["squared_error", "log_loss"])
def test_a_half_life_follows_a_change(method, loss):
    signal, X, generator = table(method, 12_000)
    y = targets(loss, signal @ COEF * np.repeat([1, -1], 6000), generator)
    model = feed(estimator(loss, half_life=700), X, y, size=12_000)
    assert_near_optimum(model, X[6000:], y[6000:], 0.04)
    assert_allclose(feed(estimator(loss, half_life=700), X, y, size=77).coef_, model.coef_)


def test_a_short_half_life_survives_a_long_stream(method):
    signal, X, generator = table(method, 6000)
    X[20:, 0], X[:, 1] = 0.0, 1.0
    y = targets("squared_error", signal @ COEF, generator)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model = feed(estimator("squared_error", half_life=5, penalty=None), X, y)
    assert np.std(model.predict(X[20:]) - y[20:]) < 3


@pytest.mark.parametrize(
    "before", [{"alpha": 10}, {"penalty": "l1", "alpha": 10}, {"loss": "quantile", "quantile": 0.9}]
)
@pytest.mark.parametrize("start", ["partial_fit", "fit"])
def test_a_new_objective_takes_over(method, before, start):
    signal, X, generator = table(method, 4000)
    y = targets("squared_error", signal @ COEF, generator)
    model = getattr(estimator("squared_error", tol=0.01).set_params(**before), start)(X, y)
    model = pickle.loads(pickle.dumps(model.set_params(**SGDRegressor().get_params())))
    assert_near_optimum(feed(model, X, y, passes=2), X, y, 0.01)


def test_a_small_change_of_the_penalty_keeps_the_model(method):
    signal, X, generator = table(method, 4000)
    y = targets("squared_error", signal @ COEF, generator)
    model = feed(estimator("squared_error", alpha=1e-4), X, y).set_params(alpha=2e-4)
    assert_near_optimum(feed(model, X[:10], y[:10]), X, y, 0.02)


def test_a_model_far_worse_than_a_constant_warns(method):
    signal, X, generator = table(method, 20_000)
    y = 100 * signal @ COEF
    model = feed(estimator("squared_error"), X, y)
    with pytest.warns(ConvergenceWarning, match="times that of a constant") as caught:
        model.partial_fit(X[:40], -y[:40] + generator.normal(size=40))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("bad", [np.nan, 1e200])
@pytest.mark.bounds
def test_a_chunk_that_turns_bad_late_leaves_no_trace(method, n_classes, bad):
    signal, X, _ = table(method, 1400)
    y = np.digitize(signal @ COEF, [0, 1][: n_classes - 1])
    model, twin = (
        feed(SGDClassifier(shuffle=False, random_state=0), X[:700], y[:700]) for _ in "ab"
    )
    spoilt = np.roll(X[700:], 2, axis=1)
    spoilt[-1, 0] = bad
    before = learned_state(model)
    with pytest.raises(ValueError, match=r"NaN|overflow"):
        model.partial_fit(sp.csr_array(spoilt), y[700:])
    assert learned_state(model) == before
    assert_array_equal(*(each.partial_fit(X[700:], y[700:]).coef_ for each in (model, twin)))


def test_copies_and_snapshots_stay_put(method):
    signal, X, _ = table(method, 1400)
    y = signal @ COEF
    model = feed(estimator("squared_error"), X[:700], y[:700])
    snapshot, values = model.coef_, model.coef_.copy()
    twins = copy.copy(model), pickle.loads(pickle.dumps(model))
    model.partial_fit(X[700:], y[700:])
    assert_array_equal(snapshot, values)
    for twin in twins:
        assert_allclose(twin.coef_, values, 1e-14)
        altered = {"newton": 0, "whitened": 0.02, "ftrl": 1e-4}[method]
        assert_allclose(twin.partial_fit(X[700:], y[700:]).coef_, model.coef_, 0, altered)


@pytest.mark.parametrize("pickled", [False, True])
def test_a_change_in_place_is_where_the_next_call_starts(method, pickled):
    signal, X, _ = table(method, 2000)
    y = signal @ COEF
    model = feed(estimator("squared_error"), X, y)
    model.coef_[0] += 10
    model = pickle.loads(pickle.dumps(model)) if pickled else model
    assert_allclose(model.predict(sp.csr_array(X)), y + 10 * X[:, 0], atol=0.3)
    assert model.partial_fit(X[:1], y[:1]).coef_[0] == pytest.approx(10.3, abs=1)


@pytest.mark.parametrize("unit", [1e-190, 1e190])
@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_the_unit_of_the_weights_does_not_matter(method, unit, loss):
    signal, X, generator = table(method, 1200)
    y, weights = targets(loss, signal @ COEF, generator), generator.integers(3, size=1200)
    plain, scaled = (estimator(loss).partial_fit(X, y, w) for w in (weights, unit * weights))
    assert_allclose(parameters_of(scaled), parameters_of(plain), atol=1e-6)
