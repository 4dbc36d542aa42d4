"""The estimators as members of scikit-learn."""

import inspect

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.model_selection import GridSearchCV, ShuffleSplit, cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import assert_optimal, parameters_of, plain_table, raw_table

from benchmarks.oracles import Task
from fastsgd import SGDClassifier, SGDRegressor

X, y = raw_table()
LABELS = np.array(["low", "middle", "high"])[np.digitize(y, [45, 55])]


@parametrize_with_checks([SGDRegressor(), SGDClassifier()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", [SGDRegressor, SGDClassifier])
def test_takes_every_parameter_of_its_namesake(kind):
    theirs = getattr(linear_model, kind.__name__)
    assert inspect.signature(theirs).parameters.keys() <= inspect.signature(kind).parameters.keys()


@pytest.mark.parametrize(
    "option",
    [
        {"loss": "hinge"},
        {"penalty": "l3"},
        {"alpha": np.nan},
        {"learning_rate": "fast"},
        {"batch_size": 0},
        {"optimizer": "adam"},
        {"n_jobs": 0},
        {"quantile": 1},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        SGDRegressor(**option).fit(X, y)


@pytest.mark.parametrize(("kind", "targets"), [(SGDRegressor, y), (SGDClassifier, LABELS == "low")])
@pytest.mark.parametrize("library", [pd, pl])
def test_pipelines_and_searches_on_frames(kind, targets, library):
    frame = library.DataFrame(dict(zip("abcdef", X.T, strict=True)))
    pipeline = make_pipeline(StandardScaler(), kind())
    assert cross_val_score(pipeline, frame, targets, cv=2).min() > 0.85
    search = GridSearchCV(kind(), {"alpha": [1e9, 1e-4]}, n_jobs=2, cv=2).fit(frame, targets)
    assert search.best_params_ == {"alpha": 1e-4}


def test_metadata_routing():
    weights = np.arange(400.0) ** 2
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(SGDRegressor(alpha=1e-4).set_fit_request(sample_weight=True))
        assert_optimal(Task(X, y, weights=weights), pipeline.fit(X, y, sample_weight=weights)[0])


def test_several_outputs():
    targets = np.column_stack([y, 1e6 * np.sin(y)])
    exact = linear_model.Ridge(1e-4 * len(y)).fit(X, targets)
    for model in (
        SGDRegressor(alpha=1e-4).fit(X, targets),
        SGDRegressor(alpha=1e-4).partial_fit(X, targets),
    ):
        assert np.all(abs(model.predict(X) - exact.predict(X)) < 0.02 * targets.std(axis=0))
        assert model.predict(X[:1]).shape == (1, 2)


def test_a_log_link_predicts_the_mean():
    X, counts = raw_table(loss="poisson")
    model = SGDRegressor("poisson", tol=1e-12).fit(X, counts)
    assert model.predict(X).mean() == pytest.approx(counts.mean())


def test_multiclass_probabilities():
    newton = linear_model.LogisticRegression(C=1e4 / len(y), solver="newton-cholesky", tol=1e-10)
    exact = OneVsRestClassifier(newton).fit(X, LABELS)
    model = SGDClassifier("log_loss", alpha=1e-4, tol=1e-12).fit(X, LABELS)
    assert_allclose(model.predict_proba(X), exact.predict_proba(X), atol=1e-5)
    assert_array_equal(model.predict(X), exact.predict(X))
    assert not hasattr(SGDClassifier(), "predict_proba")


def test_modified_huber_probabilities():
    model = SGDClassifier("modified_huber").fit(X, y > 50)
    expected = (np.clip(model.decision_function(X), -1, 1) + 1) / 2
    assert_allclose(model.predict_proba(X), np.column_stack([1 - expected, expected]), atol=1e-15)


@pytest.mark.parametrize("class_weight", ["balanced", {1: 7.0}])
def test_class_weights(class_weight):
    signs = np.where(y > 62, 1, -1)
    weight = 7 if class_weight != "balanced" else np.sum(signs < 0) / np.sum(signs > 0)
    task = Task(X, signs, "hinge", weights=np.where(signs > 0, weight, 1))
    assert_optimal(task, SGDClassifier(alpha=1e-4, class_weight=class_weight).fit(X, signs))


def test_partial_fit_refuses_unknown_labels():
    with pytest.raises(ValueError, match="classes must be passed"):
        SGDClassifier().partial_fit(X, LABELS)
    model = SGDClassifier().partial_fit(X, LABELS, np.unique(LABELS))
    with pytest.raises(ValueError, match="'other', which is not in classes"):
        model.partial_fit(X[:1], np.array(["other"]))


@pytest.mark.parametrize("options", [{"loss": "quantile", "tol": 1e-9}, {"eta0": 0.05}])
def test_early_stopping(options):
    X, y = plain_table(500)
    model = SGDRegressor(**options, early_stopping=True, random_state=0).fit(X, y)
    scores = model.history_["validation_score"]
    assert scores[-1] > 0.9
    assert model.n_iter_ < 30


def test_warm_start_equals_coef_init():
    X, y = plain_table()
    options = {"eta0": 0.001, "max_iter": 1, "tol": None, "shuffle": False}
    warm = SGDRegressor(**options, warm_start=True).fit(X, y)
    given = SGDRegressor(**options).fit(X, y, warm.coef_, warm.intercept_)
    cold = parameters_of(warm)
    assert_array_equal(parameters_of(warm.fit(X, y)), parameters_of(given))
    assert np.all(parameters_of(warm) != cold)


def test_sparsify():
    dense, sparse = (SGDRegressor(penalty="l1", alpha=1).fit(X, y) for _ in range(2))
    assert sp.issparse(sparse.sparsify().coef_)
    assert_allclose(sparse.predict(X), dense.predict(X))
    assert_array_equal(sparse.densify().coef_, dense.coef_)
    assert_array_equal(sparse.sparsify().partial_fit(X, y).coef_, dense.partial_fit(X, y).coef_)


@pytest.mark.parametrize("seeded", [int, np.random.RandomState])
def test_early_stopping_sets_aside_the_rows_that_scikit_learn_would(seeded):
    X, y = raw_table()
    rows = np.sort(next(ShuffleSplit(test_size=0.1, random_state=3).split(X))[0])
    model = SGDRegressor(early_stopping=True, random_state=seeded(3)).fit(X, y)
    assert_allclose(model.coef_, SGDRegressor().fit(X[rows], y[rows]).coef_, rtol=1e-9)
