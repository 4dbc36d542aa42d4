"""L1 and signs: the active-set method, wide tables, collinear columns and coordinate descent."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import QuantileRegressor
from support import fit, plain_table, raw_table, text_table

from benchmarks.oracles import Task
from benchmarks.robustness import attempt_generated
from fastsgd import SGDClassifier, SGDRegressor
from fastsgd._batch.newton.active_factors import GramMetric, RootMetric
from fastsgd._batch.newton.active_set import MetricProx


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.integers(0, 2**32),
    st.integers(1, 25),
    st.integers(1, 70),
    st.sampled_from([0.0, 1e-9, 1e-2]),
    st.sampled_from([0.0, 0.3]),
    st.booleans(),
)
def test_proximal_step_meets_the_optimality_conditions(seed, n, d, ridge, odd_share, by_gram):
    generator = np.random.default_rng(seed)
    vectors = generator.normal(size=(d, n)) + generator.normal(size=n)
    is_copy, is_free, positive = generator.random((3, d)) < odd_share
    vectors[is_copy] = vectors[0]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    metric = root = RootMetric(vectors)
    if by_gram:
        metric = GramMetric(vectors @ vectors.T, np.ones(d), lambda: root)
    start, guess = np.abs(generator.normal(size=(2, d)))
    gradient = vectors @ generator.normal(size=n) + ridge * start
    prox = MetricProx(metric, guess, np.full(d, ridge), positive)
    for strength in (1.0, 0.1, 1e-3, 0.0):
        thresholds = strength * ~is_free
        point = prox(start, gradient, thresholds)
        slopes = gradient + vectors @ ((point - start) @ vectors) + ridge * (point - start)
        at_zero = np.clip(slopes, -thresholds, np.where(positive, np.inf, thresholds))
        assert_allclose(slopes, np.where(point, -thresholds * np.sign(point), at_zero), atol=1e-8)
        assert np.all(point[positive] >= 0)


@pytest.mark.parametrize("seed", range(20))
def test_rows_with_next_to_no_curvature_admit_no_more_weights_than_rows(seed):
    generator = np.random.default_rng(seed)
    vectors = generator.normal(size=(60, 5)) * [1, 1, 1, 1e-10, 1e-10]
    gradient, thresholds = vectors @ generator.normal(size=5), np.full(60, 1e-13)
    point = MetricProx(RootMetric(vectors), np.ones(60))(np.zeros(60), gradient, thresholds)
    assert np.count_nonzero(point) <= 5
    # Weights of 1e11 leave rounding errors of 1e-5.
    assert_allclose(gradient + vectors @ (point @ vectors), 0, atol=1e-4)


@pytest.mark.parametrize("l1_ratio", [1.0, 0.1])
@pytest.mark.parametrize("loss", ["squared_error", "multinomial"])
def test_wide_table_with_about_as_many_weights_as_rows(loss, l1_ratio):
    X, y = plain_table(90, 900)
    options = {"penalty": "elasticnet", "alpha": 1e-3, "l1_ratio": l1_ratio, "tol": 1e-13}
    if loss == "multinomial":
        model = SGDClassifier(loss, **options).fit(X, y := np.arange(90) % 3)
        errors = model.predict_proba(X) - np.eye(3)[y]
    else:
        model = SGDRegressor(**options).fit(X, y)
        errors = model.predict(X) - y
    slopes = errors.T @ X / 90 / 1e-3 + (1 - l1_ratio) * model.coef_
    expected = np.where(model.coef_, -np.sign(model.coef_), np.clip(slopes / l1_ratio, -1, 1))
    assert_allclose(slopes / l1_ratio, expected, atol=1e-4)


@pytest.mark.parametrize("spread", [1e8, 1e9])
def test_hinge_on_a_pair_that_differs_in_its_ninth_digit(spread):
    start, gap = np.random.default_rng(0).random((2, 150))
    labels = np.where(gap > 0.5, 1.0, -1.0)
    # The pair pays twice for the gap's weight, and next to nothing for the start's.
    optimum = Task(np.column_stack([1e6 * start, gap]), labels, "hinge", 2e-4, 0.0).optimum
    pair = Task(np.column_stack([spread * start, spread * start + gap]), labels, "hinge", 1e-4, 0.0)
    model = fit(pair)
    assert pair.objective(model.coef_, model.intercept_) == pytest.approx(optimum, rel=5e-4)


def test_small_wide_table_of_nearly_equal_raw_columns():
    outcome = attempt_generated(234, 0.3)
    assert "52x71, absolute_error" in outcome.description
    assert outcome.is_fine


@pytest.mark.parametrize("l2", [0.0, 1e-3])
@pytest.mark.parametrize("loss", ["hinge", "quantile", "huber", "epsilon_insensitive"])
def test_interior_point_on_a_wide_table(loss, l2):
    X, y = plain_table(40, 160)
    weights = np.arange(40.0) % 4
    y = np.sign(y - np.median(y)) if loss == "hinge" else y
    task = Task(X, y, loss, 1e-2, l2, weights, fit_intercept=loss != "huber")
    for tol in (1e-4, 1e-8):
        model = fit(task, tol=tol)
        assert model.solver_ == "interior point"
        assert task.excess(model) <= tol
    assert np.count_nonzero(model.coef_) <= (100 if l2 else 30)


def test_max_iter_cuts_the_interior_point_short_at_its_best_model():
    task = Task(*plain_table(40, 160), "quantile", 1e-2)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model = fit(task, max_iter=4)
    objectives = model.history_["objective"]
    assert (model.solver_, model.n_iter_) == ("interior point", 4)
    assert objectives[-1] == objectives.min() < objectives[0]
    assert objectives[-1] == pytest.approx(task.objective(model.coef_, model.intercept_))


def test_outputs_that_take_turns_at_the_interior_point_end_as_they_do_alone():
    X, y = plain_table(40, 160)
    model, Y = SGDRegressor("quantile", penalty="l1", alpha=1e-2), np.c_[y, X[:, 0] ** 2]
    alone = [model.fit(X, column).coef_ for column in Y.T]
    assert model.fit(X, Y).solver_ == "interior point"
    assert_allclose(model.coef_, alone, atol=1e-9)


def test_interior_point_keeps_collinear_unpenalised_weights_small():
    X, y = plain_table(60, 400)
    X[:, :3], factors = np.eye(3)[np.arange(60) % 3], np.arange(400) >= 3
    model = SGDRegressor("quantile", penalty="l1", alpha=0.05, penalty_factor=1.0 * factors)
    assert model.fit(X, y).solver_ == "interior point"
    assert np.abs(model.coef_[:3]).max() < np.ptp(y)
    X[7, 200] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        model.fit(X, y)


def test_multinomial_lasso_on_a_sparse_stream():
    generator = np.random.default_rng(0)
    levels = generator.integers(300, size=900)
    X, y = sp.csr_array(np.eye(300)[levels]), (levels + (generator.random(900) < 0.3)) % 3
    model = SGDClassifier("multinomial", penalty="elasticnet", alpha=2e-3, l1_ratio=0.5, tol=1e-12)
    model.fit_stream(lambda: [(X[:400], y[:400]), (X[400:], y[400:])])
    slopes = (model.predict_proba(X) - np.eye(3)[y]).T @ X / 900 / 1e-3 + model.coef_
    expected = np.where(model.coef_, -np.sign(model.coef_), np.clip(slopes, -1, 1))
    assert_allclose(slopes, expected, atol=1e-4)


@pytest.mark.parametrize("alpha", [1e-4, 0.1])
def test_wide_raw_table_with_a_kink(alpha):
    X, y = raw_table(90, 600)
    task = Task(X, y, "quantile", l1=alpha, l2=0.0)
    simplex = QuantileRegressor(quantile=task.quantile, alpha=alpha).fit(X, y)
    ours, theirs = (task.objective(m.coef_, m.intercept_) for m in (fit(task), simplex))
    assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize("loss", ["squared_error", "poisson", "huber"])
@pytest.mark.parametrize(
    "options", [{"penalty": "l1"}, {"positive": [True] + [False] * 5}], ids=str
)
def test_collinear_columns_without_penalty_get_the_small_solution_of_l2(loss, options):
    generator = np.random.default_rng(0)
    x, level = generator.normal(size=600), generator.integers(0, 4, 600)
    X = np.column_stack([x, np.eye(4)[level], level == 1])
    y = 10 + x + np.array([3, -1, 0, 2])[level] + generator.normal(size=600)
    shared = {"alpha": 1e-9, "epsilon": 1.0, "penalty_factor": [1, 0, 0, 0, 0, 0], "tol": 1e-10}
    model = SGDRegressor(loss, **shared, **options).fit(X, y)
    plain = SGDRegressor(loss, **shared).fit(X, y)
    assert_allclose(model.predict(X), plain.predict(X), rtol=1e-4)
    assert_allclose(model.coef_, plain.coef_, atol=0.1 * np.abs(plain.coef_).max())
    assert model.coef_[2] == pytest.approx(model.coef_[5], rel=1e-4)


def test_positive_levels_do_not_drift_against_the_intercept():
    level = np.arange(400) % 5
    y = level + plain_table(400)[1]
    model = SGDRegressor(penalty=None, positive=True).fit(np.eye(5)[level], y)
    means = np.bincount(level, y) / 80
    assert_allclose(model.coef_, means - means.min(), atol=1e-9)


def test_dual_coordinate_ascent_whitens_a_large_pair_under_l1():
    words, labels = text_table(3000, 2000, 2)
    start, gap = np.random.default_rng(0).random((2, 3000)) * [[3e7], [100]]
    labels = labels * 30 + gap > 65

    def fitted(*numbers):
        X = sp.hstack([words, np.column_stack(numbers)], "csr")
        model = SGDClassifier(penalty="l1", alpha=1e-3, tol=1e-2, random_state=0).fit(X, labels)
        hinge = np.maximum(1 - (2 * labels - 1) * model.decision_function(X), 0).mean()
        return model.solver_, hinge + 1e-3 * np.abs(model.coef_[0, :2000]).sum()

    solver, objective = fitted(1.7e9 + start, 1.7e9 + start + gap)
    assert solver == "sdca"
    assert objective == pytest.approx(fitted(gap)[1], rel=2e-2)


@pytest.mark.parametrize("share", [1.0, 0.3])
@pytest.mark.parametrize("gap_factor", [1.0, 0.0])
def test_words_beside_a_start_and_an_end_time(share, gap_factor):
    """The model with the duration as its column shows what the pair can reach."""
    words, labels = text_table(4000, 3000, 2)
    generator = np.random.default_rng(0)
    is_known = generator.random(4000) < share
    start, gap = is_known * [1.7e9 + generator.uniform(0, 3e7, 4000), generator.random(4000) * 100]
    y = labels + gap / 300 + 0.3 * generator.normal(size=4000)
    factors = np.append(np.ones(3000), [gap_factor] * 2)

    def objective(*numbers):
        X = sp.hstack([words, np.column_stack(numbers)], "csr")
        model = SGDRegressor(penalty="l1", alpha=1e-4, penalty_factor=factors).fit(X, y)
        return np.mean((model.predict(X) - y) ** 2) / 2 + 1e-4 * np.abs(model.coef_[:-2]).sum()

    assert objective(start, start + gap) == pytest.approx(objective(start, gap), rel=1e-4)
