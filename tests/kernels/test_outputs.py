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
    [(1, "sgd", 0, False), (5, "sgd", 0.02, True)],
)
@settings(max_examples=10, phases=[Phase.generate])
@given(d=st.integers(1, 20), n_classes=st.integers(3, 19), l2=st.sampled_from([0.01, 3]))
def test_multinomial_follows_the_reference(layout, size, optimizer, l1, average, d, n_classes, l2):
    X, classes = plain_table(45, d, 0.3)[0], np.arange(45) % n_classes
    weights = np.linspace(0, 2, 45)
    penalty = {"penalty": "elasticnet", "alpha": l1 + l2, "l1_ratio": l1 / (l1 + l2)}
    rule = {"batch_size": size, "optimizer": optimizer, "average": average}
    ours = SGDClassifier("multinomial", **penalty, **rule, **IN_ORDER)
    ours.fit(layout(X), classes, sample_weight=weights)
    iterates, losses = reference.iterates(
        X, classes, weights, np.tile(np.arange(45), 3), 0.1, size, l1, l2, optimizer
    )
    loss = losses[-len(losses) // 3 :].sum() / weights.sum()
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


FALLING = IN_ORDER | {"learning_rate": "invscaling"}


def test_multinomial_resumes_from_its_state():
    model = SGDClassifier("multinomial", **FALLING)
    for _ in range(3):
        model.partial_fit(X, LABELS, classes=range(4))
    resumed = models(model)
    assert_allclose(resumed, models(model.fit(X, LABELS)), **EXACT)


@pytest.mark.parametrize("losses", [("multinomial", "log_loss"), ("log_loss", "multinomial")])
def test_a_change_of_loss_keeps_the_model_and_the_clock(losses):
    model = SGDClassifier(losses[0], **FALLING).fit(X, LABELS)
    steps = 3 * len(X)
    later = FALLING | {"learning_rate": lambda step: 0.1 / (step + steps + 1) ** 0.5, "eta0": None}
    expected = SGDClassifier(losses[1], **later | {"max_iter": 1})
    expected.fit(X, LABELS, coef_init=model.coef_, intercept_init=model.intercept_)
    model.set_params(loss=losses[1]).partial_fit(X, LABELS)
    assert_allclose(models(model), models(expected), **EXACT)


def test_labels_in_one_pass_learn_as_they_would_alone():
    options = {"learning_rate": "adaptive", "eta0": 0.05, "tol": 1e-2, "random_state": 0}
    labels = np.column_stack([y > 1, y > 3, X[:, 0] > 0, np.cos(y) > 0])
    together = SGDClassifier(**options).fit(X, sp.csr_array(labels))
    alone = [SGDClassifier(**options).fit(X, column) for column in labels.T]
    assert len({model.n_iter_ for model in alone}) > 2
    assert_allclose(models(together), np.vstack([*map(models, alone)]), **EXACT)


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
