"""SDCA for one output, for groups and for the multinomial loss. A plan forces it here."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression
from support import assert_optimal, one_hot_table, raw_table, text_table

from benchmarks.oracles import Task
from fastsgd import SGDClassifier
from fastsgd._batch.driver import solve
from fastsgd._batch.options import AutomaticOptions, Method
from fastsgd._batch.plan import Plan
from fastsgd._design.blocks import Block
from fastsgd._design.dataset import Dataset
from fastsgd._design.sources import MemorySource
from fastsgd._jit.matrices import as_matrix
from fastsgd._objective.penalty import Penalty, Problem
from fastsgd.losses import get_loss


def by_sdca(task, tol=1e-4, dominant=(), factors=1.0, start=None, most_passes=math.inf, **limits):
    """Whole-number targets are classes."""
    n_outputs = task.y.max() + 1 if task.y.dtype.kind == "i" else 1
    weights = np.empty(0) if task.weights is None else task.weights
    source = MemorySource(Block(as_matrix(task.X), task.y, weights))
    penalty = Penalty(task.l1 * factors, task.l2 * factors)
    problems = [Problem(get_loss(task.loss), penalty, task.fit_intercept)] * n_outputs
    options = AutomaticOptions(tol=tol, patience=5, batch_size="auto", shuffle=True, seed=0)
    plan = Plan(Method.SDCA, np.array(dominant, int), most_passes)
    with np.errstate(all="ignore"):
        dataset = Dataset(source, n_outputs, task.fit_intercept)
        solver = solve(dataset, problems, options, start, plan, **limits)
    weights = solver.model
    return SimpleNamespace(
        coef_=weights[:, :-1],
        intercept_=weights[:, -1],
        weights=weights,
        method=solver.name,
        converged=solver.converged,
    )


def signs_of(y):
    return np.where(y > np.median(y), 1.0, -1.0)


def of_class(task, model, k):
    own = SimpleNamespace(coef_=model.coef_[k], intercept_=model.intercept_[k : k + 1])
    return replace(task, y=np.where(task.y == k, 1.0, -1.0)), own


@pytest.mark.bounds
@pytest.mark.parametrize(
    "loss", ["hinge", "log_loss", "squared_hinge", "quantile", "poisson", "squared_error"]
)
@pytest.mark.parametrize("tol", [1e-3, 1e-7])
def test_raw_columns_beside_sparse_ones(loss, tol):
    X, y = one_hot_table(500, 20)
    y = signs_of(y) if get_loss(loss).targets == "sign" else np.floor(y - y.min())
    task = Task(X, y, loss, l2=0.01, weights=np.arange(500.0) % 4)
    model = by_sdca(task, tol, [0, 1])
    assert model.method == "sdca"
    assert_optimal(task, model, tol)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_dense_rows(fit_intercept):
    X, y = raw_table(300, 9, "hinge")
    task = Task(np.float32(X / X.std(axis=0)), y, "hinge", l2=0.1, fit_intercept=fit_intercept)
    model = by_sdca(task, dominant=[0, 1])
    assert model.method == "sdca"
    assert_optimal(task, model)


@pytest.mark.parametrize("most_passes", [20, math.inf])
def test_newton_takes_over_where_sdca_is_slow(most_passes):
    task = Task(*raw_table(loss="hinge"), "hinge")
    model = by_sdca(task, most_passes=most_passes)
    assert model.method == "newton"
    assert_optimal(task, model)


def test_sorted_rows_that_are_many_enough_to_be_visited_in_runs():
    generator, n = np.random.default_rng(0), 530_003
    X = generator.normal(size=(n, 2))
    y = X @ [1.0, -2.0] + generator.normal(size=n)
    X, y = X[y.argsort()], np.sort(y)
    model, A = by_sdca(Task(X, y, l2=1e-3), 1e-10), np.c_[X, np.ones(n)]
    exact = np.linalg.solve(A.T @ A / n + np.diag([1e-3, 1e-3, 0]), y @ A / n)
    assert model.method == "sdca"
    assert_allclose(model.weights[0], exact, atol=1e-5)


@pytest.mark.parametrize("loss", ["hinge", "log_loss"])
@pytest.mark.parametrize("sentinel", [1e6, 1e15])
def test_a_sentinel_on_the_right_side_costs_nothing(loss, sentinel):
    X, y = one_hot_table(500, 20)
    row = X[:, 1].toarray().argmax()
    clean = Task(X, signs_of(y), loss, l2=0.01, weights=1.0 * (np.arange(500) != row))
    X, clean.y[row] = X.copy(), 1.0
    X[row, 1] = sentinel
    model = by_sdca(Task(X, clean.y, loss, l2=0.01 * 499 / 500), dominant=[0, 1])
    assert model.method == "sdca"
    assert_optimal(clean, model)


@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
def test_unpenalised_columns_that_are_rare_or_collinear(layout):
    generator = np.random.default_rng(0)
    X, levels = generator.normal(size=(3000, 5)) / 2, np.arange(3000) % 2
    rare = np.isin(np.arange(3000), [1, 2, 3, 4, 5, 7, 8])
    y = X.sum(axis=1) + levels + 9 * rare + generator.normal(size=3000)
    X, factors = np.c_[X, rare, levels, 1 - levels], np.repeat([1.0, 0.0], [5, 3])
    model = by_sdca(Task(layout(X), y, l2=0.01), 1e-8, factors=factors)
    A = np.c_[X, np.ones(3000)]
    exact = np.linalg.lstsq(A.T @ A / 3000 + np.diag([*0.01 * factors, 0]), y @ A / 3000, 1e-12)[0]
    assert model.method == "sdca"
    assert_allclose(A @ model.weights[0], A @ exact, atol=0.01)
    assert np.abs(model.weights).max() < 10


@pytest.mark.parametrize("l2", [0, 1e-3])
def test_l1_with_kinks(l2):
    X, labels = text_table(400, 60, 2)
    task = Task(X, 2.0 * labels - 1, "hinge", l1=2e-3, l2=l2)
    model = by_sdca(task, max_epochs=5000)
    assert model.method == "sdca"
    assert_optimal(task, model)


@pytest.mark.bounds
@pytest.mark.parametrize("loss", ["hinge", "log_loss", "squared_hinge", "modified_huber"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_each_class_of_a_group_reaches_its_own_optimum(loss, fit_intercept):
    X, labels = text_table(600, 50, 19)
    labels[labels == 18], labels[1] = 0, 18
    task = Task(X, labels, loss, 0, 1e-3, np.arange(600.0) % 4, fit_intercept)
    model = by_sdca(task, 1e-6)
    assert model.method == "sdca"
    for k in (0, 9, 18):
        assert_optimal(*of_class(task, model, k), 1e-6)


@pytest.mark.bounds
@pytest.mark.parametrize("layout", [lambda X: X, lambda X: X.toarray()])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_multinomial(layout, fit_intercept):
    X, labels = text_table(600, 50, 11)
    weights = np.arange(600.0) % 4
    task = Task(layout(X), labels, "multinomial", 0, 1e-3, weights, fit_intercept)
    exact = LogisticRegression(C=1e3 / weights.sum(), fit_intercept=fit_intercept, tol=1e-10)
    exact.set_params(solver="newton-cg").fit(X, labels, weights)
    model = by_sdca(task, 1e-9)
    assert model.method == "sdca"
    assert_allclose(model.coef_, exact.coef_, atol=1e-3)
    again = by_sdca(task, start=model.weights, max_epochs=1)
    assert again.converged
    assert_allclose(again.coef_, exact.coef_, atol=2e-2)


@pytest.mark.parametrize("loss", ["hinge", "log_loss"])
@pytest.mark.parametrize("n_classes", [2, 5])
def test_a_start_is_never_made_worse_and_a_wild_one_does_no_harm(loss, n_classes):
    X, labels = text_table(600, 50, n_classes)
    task = Task(X, labels, loss, l2=3e-3)
    best = by_sdca(task, 1e-7).weights
    assert_optimal(*of_class(task, by_sdca(task, 1e-7, start=best, max_epochs=1), 1), 1e-7)
    assert_optimal(*of_class(task, by_sdca(task, start=-1e6 * best), 1))
    halfway = by_sdca(task, start=best / 2)
    assert halfway.method == "sdca"
    assert_optimal(*of_class(task, halfway, 1))


def test_classes_in_waves_give_the_same_model_and_history(monkeypatch):
    X, labels = text_table(3000, 2000, 40)
    together = SGDClassifier(alpha=1e-4, random_state=0).fit(X, labels)
    monkeypatch.setattr("fastsgd._batch.tuning.WAVE_VALUES", 0)
    in_waves = SGDClassifier(alpha=1e-4, random_state=0).fit(X, labels)
    assert_array_equal(in_waves.coef_, together.coef_)
    assert_allclose(in_waves.history_["objective"], together.history_["objective"])


@pytest.mark.parametrize("loss", ["hinge", "log_loss"])
@pytest.mark.parametrize("dense", [False, True])
def test_labels_are_fitted_as_classes_are(loss, dense):
    X, labels = text_table(600, 50, 5)
    X, Y = X.toarray() if dense else X, sp.csr_array(labels[:, None] == np.arange(5))
    model, weights = SGDClassifier(loss, alpha=1e-3, random_state=0), np.arange(600.0) % 3
    expected = model.fit(X, labels, sample_weight=weights).coef_
    assert_allclose(model.fit(X, Y, sample_weight=weights).coef_, expected, atol=1e-9)
    parts = [(X[rows], Y[rows], weights[rows]) for rows in (slice(250), slice(250, 600))]
    assert_allclose(model.set_params(tol=1e-8).fit_stream(lambda: parts).coef_, expected, atol=0.05)


@pytest.mark.parametrize("n_classes", [2, 20])
def test_the_same_bits_on_any_number_of_threads_and_nan_is_found(n_classes):
    X, labels = text_table(3000, 2000, n_classes)
    one, two = (SGDClassifier(alpha=1e-4, random_state=0, n_jobs=n).fit(X, labels) for n in (1, 2))
    assert one.solver_ == "sdca"
    assert_array_equal(one.coef_, two.coef_)
    X.data[-1] = np.nan
    for loss in ("hinge", "multinomial"):
        with pytest.raises(ValueError, match=f"NaN.* column {X.indices[-1]}"):
            one.set_params(loss=loss).fit(X, labels)


@pytest.mark.parametrize("loss", ["hinge", "log_loss", "modified_huber"])
def test_a_label_that_no_row_or_every_row_has_costs_nothing(loss):
    X, labels = text_table(3000, 2000, 3)
    Y = np.c_[labels[:, None] == np.arange(4), np.ones(3000, bool)]
    model = SGDClassifier(loss, alpha=1e-4, random_state=0).fit(X, Y)
    assert model.solver_ == "sdca"
    assert not model.coef_[3:].any()
    assert_array_equal(model.predict(X)[:, 3:], Y[:, 3:])
    assert np.isfinite(model.partial_fit(X[:50], Y[:50]).coef_).all()
