"""The parts of the automatic solver that only long or wide tables reach."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import linprog
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from support import assert_optimal, fit, one_hot_table, raw_table, text_table

from benchmarks.oracles import Task
from fastsgd import SGDClassifier, SGDRegressor
from fastsgd._batch import assembly
from fastsgd._batch.newton.preconditioners import coupled


@pytest.fixture
def warm_starts(monkeypatch):
    starts, descend = [], assembly.averaged_sgd

    def recorded(objective, *arguments):
        model = yield from descend(objective, *arguments)
        starts.append(objective.dataset.to_caller([model])[0])
        return model

    monkeypatch.setattr(assembly, "averaged_sgd", recorded)
    return starts


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_a_subsample_starts_near_the_optimum_of_sorted_rows(warm_starts, loss):
    X, y = raw_table(220_000, 30, loss)
    task = Task(X[np.argsort(y)], np.sort(y), loss)
    assert_optimal(task)
    assert task.objective(warm_starts[0][:-1], warm_starts[0][-1]) < 1.01 * task.optimum


def test_rows_that_the_subsample_never_saw(warm_starts):
    X, y = raw_table(220_000, 30)
    X[:, 0], X[1234, 0], X[4321, 5], y[1234] = 0, 1, 1e7, 1e4
    assert_optimal(Task(X, y))
    assert len(warm_starts) == 1


def test_a_missing_value_that_the_subsample_never_saw():
    X, y = raw_table(220_000, 30)
    X[-7, 3] = np.nan
    with pytest.raises(ValueError, match=r"NaN.*column 3"):
        SGDRegressor(random_state=0).fit(X, y)


def test_a_short_step_on_a_rare_class_hands_over_to_conjugate_gradients():
    generator = np.random.default_rng(0)
    X = 255 * generator.random((40_000, 60)) ** 6
    score = X @ generator.standard_normal(60)
    score += 0.1 * score.std() * generator.standard_normal(len(X))
    task = Task(X, np.where(score > np.quantile(score, 0.99), 1.0, -1.0), "log_loss")
    model = fit(task)
    assert model.solver_ == "newton-cg"
    assert_optimal(task, model)


def test_threads_that_take_whole_classes_find_the_same_multinomial_model():
    X, labels = text_table(12_000, 3000, 11)
    factors = np.arange(3000) != 1  # An unpenalised column keeps SDCA out.
    options = {"alpha": 1e-4, "penalty_factor": factors, "random_state": 0}
    one, two = (
        SGDClassifier("multinomial", **options, n_jobs=n).fit(4 * X, labels) for n in (1, 2)
    )
    assert (two.solver_, two.n_iter_) == ("newton-cg", one.n_iter_)
    np.testing.assert_allclose(two.coef_, one.coef_, atol=1e-6)


def test_many_classes_on_raw_columns_sample_their_hessian_by_pairs(monkeypatch):
    sizes, add = [], coupled._add_pairs
    monkeypatch.setattr(coupled, "_add_pairs", lambda *given: (sizes.append(given[4]), add(*given)))
    generator = np.random.default_rng(0)
    X = generator.normal(size=(6000, 80)) + generator.normal(size=(6000, 1))
    y = np.argmax(X[:, :8] * 6 + generator.gumbel(size=(6000, 8)), axis=1)
    X *= np.geomspace(1, 1e3, 80)
    model = SGDClassifier("multinomial", alpha=1e-6, tol=1e-6, random_state=0).fit(X, y)
    exact = LogisticRegression(C=1e6 / 6000, solver="newton-cholesky", tol=1e-10).fit(X, y)
    ours, best = (
        log_loss(y, m.predict_proba(X)) + 1e-6 * np.sum(m.coef_**2) / 2 for m in (model, exact)
    )
    assert sizes
    assert ours <= (1 + 1e-6) * best


def test_hinge_and_l1_on_thousands_of_sparse_columns():
    X, y = one_hot_table(2500, 2000)
    task = Task(X[:, 2:], np.sign(y - np.median(y)), "hinge", l1=3e-4, l2=0)
    (n, d), signed = task.X.shape, sp.diags_array(task.y) @ task.X
    # The unknowns are the two signs of the weights, the shortfalls, and the intercept.
    exact = linprog(
        np.concatenate([np.full(2 * d, task.l1), np.full(n, 1 / n), [0]]),
        -sp.hstack([signed, -signed, sp.eye_array(n), task.y[:, None]]),
        -np.ones(n),
        bounds=[(0, None)] * (2 * d + n) + [(None, None)],
    )
    model = fit(task, max_iter=100)
    objective = task.losses(model.decision_function(task.X)).mean() + task.penalty(model.coef_[0])
    assert objective == pytest.approx(exact.fun, rel=1e-4)
    assert np.count_nonzero(model.coef_) < np.count_nonzero(task.X.sum(axis=0)) / 2
