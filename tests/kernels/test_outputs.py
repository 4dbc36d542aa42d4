"""Several outputs through the one loop: the multinomial, and outputs that share a pass."""

import dask.array as da
import numpy as np
import pytest
import reference
import scipy.sparse as sp
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression
from support import chunks, plain_table

from fastsgd import SGDClassifier, SGDRegressor, lr_range_test
from fastsgd._design.blocks import Block
from fastsgd._design.sources import MemorySource
from fastsgd._estimator.settings import Settings
from fastsgd._input.targets import Labels
from fastsgd._sgd.scheduled import scheduled_solvers

IN_ORDER = {"shuffle": False, "tol": None, "max_iter": 3, "learning_rate": "constant", "eta0": 0.1}
EXACT = {"rtol": 1e-8, "atol": 1e-10}
X, y = plain_table(density=0.5)
LABELS = np.digitize(y, [1, 2, 3])


def models(estimator):
    return np.column_stack([np.atleast_2d(estimator.coef_), estimator.intercept_])


@pytest.mark.bounds
@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    ("size", "optimizer", "l1", "average"),
    [(1, "sgd", 0, False), (5, "sgd", 0.02, True), (None, "adam", 0.02, False)],
)
@settings(max_examples=10, phases=[Phase.generate])
@given(d=st.integers(1, 20), n_classes=st.integers(3, 19), l2=st.sampled_from([0.01, 3]))
def test_multinomial_follows_the_reference(layout, size, optimizer, l1, average, d, n_classes, l2):
    X, classes = plain_table(43, d, 0.3)[0], np.arange(43) % n_classes
    weights = np.linspace(0, 2, 43)
    penalty = {"penalty": "elasticnet", "alpha": l1 + l2, "l1_ratio": l1 / (l1 + l2)}
    rule = {"batch_size": size, "optimizer": optimizer, "average": average}
    ours = SGDClassifier("multinomial", **penalty, **rule, **IN_ORDER)
    ours.fit(layout(X), classes, sample_weight=weights)
    iterates, loss = reference.softmax_epochs(
        X, classes, weights, 3, 0.1, size or 43, l1, l2, optimizer
    )
    last = iterates[-1]
    assert_allclose(models(ours), iterates.mean(axis=0) * (last != 0) if average else last, **EXACT)
    objective = loss + l1 * abs(last[:, :-1]).sum() + l2 * (last[:, :-1] ** 2).sum() / 2
    assert ours.history_["objective"][-1] == pytest.approx(objective)


def test_multinomial_reaches_logistic_regression():
    exact = LogisticRegression(C=1 / (0.05 * len(X)), tol=1e-10).fit(X, LABELS)
    descent = IN_ORDER | {"eta0": 1.0, "batch_size": None, "max_iter": 400}
    ours = SGDClassifier("multinomial", alpha=0.05, **descent).fit(X, LABELS)
    assert_allclose(ours.predict_proba(X), exact.predict_proba(X), atol=1e-6)


def test_multinomial_of_two_classes_is_the_log_loss():
    first, second = (SGDClassifier(loss, **IN_ORDER) for loss in ("multinomial", "log_loss"))
    assert_array_equal(models(first.fit(X, y > 2)), models(second.fit(X, y > 2)))


@pytest.mark.parametrize("loss", ["multinomial", "hinge"])
def test_streams_and_dask(loss):
    model = SGDClassifier(loss, **IN_ORDER, class_weight={0: 2.0})
    expected = models(model.fit(X, LABELS))
    assert_allclose(models(model.fit_stream(lambda: chunks(X, LABELS, size=17))), expected, **EXACT)

    model.set_params(max_iter=1, class_weight=None)
    halves = zip(np.split(X, 2), np.split(LABELS, 2), strict=True)
    expected = np.mean([models(model.fit(*half)) for half in halves], axis=0)
    model.fit(da.from_array(X, (len(X) // 2, -1)), LABELS)
    assert_allclose(models(model), expected, **EXACT)


def models_of(solvers):
    return np.vstack([solver.model for solver in solvers])


def one_epoch(loss, states, starts=(None,) * 4):
    estimator = SGDClassifier(loss, **IN_ORDER | {"learning_rate": "invscaling"})
    problem, options = (chosen := Settings.of(estimator)).problem, chosen.options
    source, targets = MemorySource(Block(X, LABELS, np.empty(0))), Labels(np.arange(4), None)
    solvers = scheduled_solvers(source, targets, problem, options, starts, states)
    before = models_of(solvers)
    for solver in solvers:
        solver.run_epoch()
    return before, models_of(solvers), [solver.conclude() for solver in solvers]


def test_multinomial_resumes_from_its_state():
    states = None
    for _ in range(3):
        _, model, states = one_epoch("multinomial", states)
    whole = SGDClassifier("multinomial", **IN_ORDER | {"learning_rate": "invscaling"})
    assert_allclose(model, models(whole.fit(X, LABELS)), **EXACT)
    start, _, _ = one_epoch("multinomial", states, [None, np.ones(8), None, None])
    assert_array_equal(start, [model[0], np.ones(8), *model[2:]])


@pytest.mark.parametrize("losses", [("multinomial", "log_loss"), ("log_loss", "multinomial")])
def test_a_change_of_loss_keeps_the_model_and_the_clock(losses):
    _, model, states = one_epoch(losses[0], None)
    start, _, states = one_epoch(losses[1], states)
    assert_array_equal(start, model)
    assert {state["progress"]["steps"] for state in states} == {2 * len(X)}


@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
def test_outputs_in_one_pass_stop_and_slow_down_as_they_would_alone(layout):
    options = {"learning_rate": "adaptive", "eta0": 0.05, "tol": 1e-2, "random_state": 0}
    together = SGDClassifier(**options).fit(layout(X), LABELS)
    alone = [SGDClassifier(**options).fit(layout(X), k == LABELS) for k in range(4)]
    assert len({model.n_iter_ for model in alone}) > 1
    assert_allclose(models(together), np.vstack([*map(models, alone)]), **EXACT)

    targets = np.asfortranarray([y, y**2, np.cos(y)]).T
    together = SGDRegressor(**options).fit(layout(X), targets)
    alone = [SGDRegressor(**options).fit(layout(X), column) for column in targets.T]
    assert_allclose(models(together), np.vstack([*map(models, alone)]), **EXACT)


def test_the_range_test_suggests_a_good_rate_for_a_multinomial():
    model = SGDClassifier("multinomial", learning_rate="constant", max_iter=5, tol=None)
    best = lr_range_test(model.set_params(random_state=0), X, LABELS).suggestion

    def loss_at(rate):
        chances = model.set_params(eta0=rate).fit(X, LABELS).predict_proba(X)
        return -np.log(chances[np.arange(len(X)), LABELS] + 1e-300).mean()

    assert loss_at(best) < min(loss_at(best / 10), loss_at(best * 30))
