"""Each method is chosen where it should be, runs, and stops within tol."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from support import assert_optimal, chunks, fit, raw_table, text_table

from benchmarks.oracles import Task
from benchmarks.robustness import FAMILIES, quick_slice
from benchmarks.robustness.runner import attempt_generated
from fastsgd import SGDClassifier, SGDRegressor
from fastsgd._batch import tuning
from fastsgd._batch.costs import Costs
from fastsgd._batch.plan import Kind, newton_cost, preconditioner_for, select
from fastsgd._objective.penalty import Penalty, Problem
from fastsgd.losses import get_loss

L2, L1, NONE = Penalty(0, 1e-4), Penalty(1e-4, 0), Penalty(0, 0)


@pytest.mark.parametrize(
    (
        "loss",
        "penalty",
        "n_rows",
        "width",
        "entries",
        "n_outputs",
        "row_size",
        "in_memory",
        "method",
    ),
    [
        ("squared_error", L2, 500, 10, 10, 1, 1e6, True, "newton"),
        ("hinge", L2, 500, 10, 10, 1, 1, True, "newton"),
        ("squared_error", L2, 10**6, 100, 100, 1, 1e6, True, "svrg"),
        ("poisson", L2, 10**6, 100, 100, 1, 1, True, "svrg"),
        ("squared_error", L2, 200_000, 100, 100, 50, 1e6, True, "newton"),
        ("squared_error", L2, 10**6, 100, 100, 1, 1e6, False, "newton"),
        ("squared_error", L2, 20_000, 2048, 2, 1, 2, True, "newton-cg"),
        ("squared_error", L2, 20_000, 2049, 2, 1, 2, True, "newton-cg"),
        ("log_loss", L2, 10**5, 50_000, 11, 45, 1, True, "sdca"),
        ("log_loss", L2, 10**5, 50_000, 11, 45, 1, False, "newton-cg"),
        ("log_loss", NONE, 10**5, 50_000, 11, 1, 1, True, "newton-cg"),
        ("quantile", L1, 500, 5000, 5000, 1, 1, True, "interior point"),
        ("log_loss", L1, 10**5, 50_000, 11, 1, 1, True, "proximal newton"),
        ("hinge", L2, 2000, 900, 11, 1, 60, True, "sdca"),
        ("hinge", L2, 300, 700, 11, 1, 60, True, "sdca"),
        ("hinge", L2, 200, 800, 800, 1, 800, True, "newton-cg"),
        ("hinge", L1, 10**5, 50_000, 11, 1, 1, True, "sdca"),
        ("hinge", L2, 60_000, 784, 784, 10, 90, True, "sdca"),
        ("hinge", L2, 60_000, 784, 784, 10, 6e6, True, "newton-cg"),
    ],
)
def test_the_choice(loss, penalty, n_rows, width, entries, n_outputs, row_size, in_memory, method):
    problem = Problem(get_loss(loss), penalty, True)
    costs = Costs(problem, n_rows, width + 1, entries, n_outputs, entries < width, in_memory)
    assert select(costs, lambda: (np.full(width, row_size / width / 1e-4), 1.0)).method == method


def test_a_model_without_weights_has_the_cheapest_working_set():
    lasso = Problem(get_loss("quantile"), L1, False)
    costs = Costs(lasso, 1600, 4001, 20, 1, True, True)
    assert 0 < newton_cost(costs, 0) <= newton_cost(costs, 1) < newton_cost(costs)


def test_few_rows_get_woodbury_until_it_fails():
    costs = Costs(Problem(get_loss("hinge"), L2, True), 200, 801, 800, 1, False, True)
    assert preconditioner_for(costs, costs.first_budget)[0] is Kind.WOODBURY
    assert preconditioner_for(costs, costs.first_budget * tuning.GROWTH)[0] is Kind.CHOLESKY


@pytest.mark.parametrize(("loss", "share"), [("log_loss", 0.25), ("hinge", 1), ("quantile", 0)])
def test_sdca_gets_at_most_a_trial_where_a_few_of_many_columns_dominate(loss, share):
    costs = Costs(Problem(get_loss(loss), L2, True), 20_000, 3001, 11, 1, True, True)
    plan = select(costs, lambda: (np.geomspace(1e-2, 1e8, 3001), 1.0))
    assert plan.method == ("sdca" if share else "newton-cg")
    assert not share or plan.most_passes * costs.sdca_pass <= share * newton_cost(costs)


@pytest.mark.parametrize("family", FAMILIES)
def test_generated_problems(family):
    assert [str(outcome) for outcome in quick_slice(family) if not outcome.is_fine] == []


def test_a_kept_factor_that_still_holds_a_sentinel_does_not_end_the_fit():
    outcome = attempt_generated(3037, size=0.06)
    assert outcome.is_fine, outcome


def test_classes_do_not_drift_alike_in_a_huge_column_under_l1():
    outcome = attempt_generated(5969, size=0.06)
    assert outcome.is_fine, outcome


@pytest.mark.parametrize("n_classes", [3, 4, 7])
@pytest.mark.parametrize(("l1", "l2"), [(1, 0), (0, 1), (1, 0.1), (0.1, 1)])
def test_no_common_shift_leaves_less_penalty(n_classes, l1, l2):
    model = np.random.default_rng(n_classes).exponential(size=(n_classes, 30)) ** 2
    penalty = Penalty(np.full(30, l1), np.full(30, l2), np.arange(30) < 5, np.full(30, True))
    shifted = model - penalty.common_shifts(model)
    trials = shifted - np.linspace(-9, 9, 1801)[:, None, None]
    values = (l1 * abs(trials) + l2 * trials**2 / 2).sum(axis=1)
    values[(trials < -1e-12).any(axis=1) & penalty.positive] = np.inf
    assert shifted[:, :5].min() == 0
    assert penalty.value(shifted) == pytest.approx(values.min(axis=0).sum())


def test_a_step_that_coordinate_descent_turns_uphill_goes_to_the_active_set():
    outcome = attempt_generated(309, size=0.2)
    assert outcome.is_fine, str(outcome)


def ridge_optimum(X, y):
    """In the space of the rows, by the singular values, which keeps twice the digits."""
    left, values, _ = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
    centred = y - y.mean()
    explained = (left.T @ centred) ** 2 * values**2 / (values**2 + 1e-4 * len(y))
    return (centred @ centred - explained.sum()) / (2 * len(y))


@pytest.mark.parametrize("n_rows", [300, 2000])
def test_start_and_end_times_among_many_dense_columns(n_rows):
    generator = np.random.default_rng(0)
    X, duration = generator.normal(size=(n_rows, 1000)), generator.exponential(size=n_rows)
    X[:, 400] = 1.7e9 + 3e7 * generator.random(n_rows)
    X[:, 700] = X[:, 400] + 600 * duration
    task = Task(X, 3 * duration + generator.normal(size=n_rows))
    model = fit(task)
    assert model.solver_ in ("newton-cg", "newton")
    assert task.objective(model.coef_, model.intercept_) <= (1 + 1e-4) * ridge_optimum(X, task.y)


@pytest.mark.parametrize("loss", ["squared_error", "quantile"])
def test_more_nearly_collinear_pairs_than_a_partial_factor_holds(loss):
    generator, n_rows, n_sites = np.random.default_rng(0), 8000, 400
    sites = generator.integers(n_sites, size=n_rows)
    before, used = 1e6 * (1 + generator.random(n_rows)), generator.normal(size=n_rows)
    readings = (sp.csr_array((v, (range(n_rows), sites))) for v in (before, before + 100 * used))
    task = Task(sp.hstack(list(readings), "csr"), used + generator.normal(size=n_rows), loss)
    model, witness = fit(task, max_iter=60), np.repeat([-0.01, 0.01], n_sites)
    assert task.objective(model.coef_, model.intercept_) < task.objective(witness, 0.0)


@pytest.mark.parametrize("outlier", [1e4, 4e9])
def test_one_absurd_target_does_not_loosen_tol(outlier):
    X, y = raw_table()
    y[7] = 200
    coef, intercept = Task(X, y, "quantile").solve()
    y[7] = outlier
    assert_allclose(
        SGDRegressor("quantile", alpha=1e-4).fit(X, y).predict(X), X @ coef + intercept, atol=0.05
    )


def test_tol_is_measured_against_the_gain_on_noisy_claims():
    generator = np.random.default_rng(0)
    X = np.c_[generator.normal(size=3000), generator.random((3000, 3)) < 0.1]
    y = generator.poisson(np.exp(0.2 * X.sum(axis=1) - 2)) * generator.gamma(1, 3000, 3000)
    task = Task(X, y, "tweedie")
    gain = task.objective(np.zeros(4), np.log(y.mean())) - task.optimum
    assert gain < task.optimum / 20
    assert fit(task, tol=0.1).history_["objective"][-1] - task.optimum <= 0.1 * gain


def multinomial_violation(model, X, labels, l1, l2):
    """The largest error in the optimality conditions."""
    slopes = (
        softmax(model.decision_function(X), axis=1) - (labels[:, None] == model.classes_)
    ) / len(labels)
    gradient = slopes.T @ X + l2 * model.coef_
    errors = np.where(
        model.coef_ == 0, np.abs(gradient) - l1, np.abs(gradient + l1 * np.sign(model.coef_))
    )
    return max(errors.max(), np.abs(slopes.sum(axis=0)).max())


@pytest.mark.parametrize("width", [40, 1500])
@pytest.mark.parametrize(("l1", "l2"), [(0, 1e-3), (2e-3, 0), (1e-3, 1e-3)])
@pytest.mark.parametrize("streamed", [False, True])
def test_multinomial_with_every_penalty(width, l1, l2, streamed):
    X, labels = text_table(600, width, 4)
    options = {"penalty": "elasticnet", "alpha": l1 + l2, "l1_ratio": l1 / (l1 + l2), "tol": 1e-10}
    model = SGDClassifier("multinomial", **options, random_state=0)
    model.fit_stream(lambda: chunks(X, labels, size=250)) if streamed else model.fit(X, labels)
    assert multinomial_violation(model, X, labels, l1, l2) < 1e-6


def test_multinomial_is_logistic_regression_and_for_two_classes_the_log_loss():
    X, y = raw_table()
    labels = np.digitize(y, [45, 50, 55])
    exact = LogisticRegression(C=1e4 / len(y), solver="newton-cholesky", tol=1e-10)
    model = SGDClassifier("multinomial", alpha=1e-4, tol=1e-12)
    assert_allclose(
        model.fit(X, labels).predict_proba(X), exact.fit(X, labels).predict_proba(X), atol=1e-4
    )
    assert_array_equal(
        model.fit(X, y > 50).coef_,
        SGDClassifier("log_loss", alpha=1e-4, tol=1e-12).fit(X, y > 50).coef_,
    )


@pytest.mark.parametrize("loss", ["squared_error", "quantile", "poisson"])
@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
def test_outputs_together_reach_their_own_optima(loss, layout):
    X, y = raw_table(loss=loss)
    Y = np.column_stack([np.roll(y, k) * 10.0**k for k in range(5)] + [np.full(400, 3.0)])
    model = SGDRegressor(loss, alpha=1e-4, random_state=0).fit(layout(X), Y)
    for k in range(5):
        task = Task(X, Y[:, k], loss)
        assert task.objective(model.coef_[k], model.intercept_[k]) <= (1 + 1e-4) * task.optimum
    assert_allclose(model.predict(X)[:, 5], 3, rtol=1e-6)


@pytest.mark.parametrize("loss", ["log_loss", "multinomial"])
def test_all_classes_share_each_read_of_a_stream(loss):
    (X, y), reads = raw_table(2000), []

    def source(n_classes):
        reads[-1] += 1
        return chunks(X, np.argsort(np.argsort(y)) * n_classes // 2000, size=500)

    for n_classes in (2, 10):
        reads.append(0)
        SGDClassifier(loss, alpha=1e-4).fit_stream(lambda n_classes=n_classes: source(n_classes))
    assert reads[1] <= 2 * reads[0]


def test_l1_with_nearly_collinear_raw_columns_beside_text():
    X, labels = text_table(2000, 3000, 2)
    generator = np.random.default_rng(0)
    start, duration = 1e6 * generator.random(2000), generator.normal(size=2000)
    X = sp.hstack([X, np.c_[start, start + 10 * duration]], "csr")
    y = labels + duration + generator.normal(size=2000)
    model = SGDRegressor(penalty="l1", alpha=1e-3, tol=1e-8, max_iter=30, random_state=0).fit(X, y)
    gradient = (model.predict(X) - y) @ X / 2000
    assert_allclose(model.coef_[-2:], [-0.1, 0.1], atol=0.01)
    assert np.abs(gradient[:-2]).max() <= 1.001e-3


def test_an_absurd_warm_start_is_set_aside():
    task = Task(*raw_table(loss="poisson"), "poisson")
    model = SGDRegressor("poisson", alpha=1e-4).fit(task.X, task.y, np.zeros(6), intercept_init=100)
    assert model.n_iter_ < 10
    assert_optimal(task, model)


@pytest.mark.parametrize("loss", ["hinge", "log_loss", "multinomial"])
def test_a_class_without_weight_is_never_predicted(loss):
    X, y = raw_table()
    labels, model = (
        np.digitize(y, [45, 55]),
        SGDClassifier(loss, class_weight={0: 0}, warm_start=True),
    )
    for _ in range(2):
        assert set(model.fit(X, labels).predict(X)) == {1, 2}
    assert abs(model.intercept_[0]) < 1e3
