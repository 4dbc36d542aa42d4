"""The CV estimators against plain fits on each fold, and against scikit-learn's paths."""

import pickle
import pickletools

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax
from sklearn import config_context
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LassoCV, LassoLars, Ridge
from sklearn.metrics import max_error
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    LeaveOneOut,
    ShuffleSplit,
    TimeSeriesSplit,
)
from sklearn.pipeline import make_pipeline
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import one_hot_table, parameters_of, plain_table, raw_table

from fastsgd import SGDClassifier, SGDClassifierCV, SGDRegressor, SGDRegressorCV
from fastsgd._batch import tuning
from fastsgd._batch.path.iterative import IterativePath, SharedSample
from fastsgd._design.column_matrix import COPIED_ENTRIES
from fastsgd.losses import REGRESSION_LOSSES, get_loss

X, y = raw_table(n=150)
LABELS = np.digitize(y, [42, 52])
WEIGHTS = np.random.default_rng(0).integers(0, 4, len(y)).astype(float)


def mean_loss(model, X, y, weights):
    margins = X @ np.atleast_2d(model.coef_).T + model.intercept_
    if model.loss == "multinomial":
        return -np.average(log_softmax(margins, axis=1)[np.arange(len(y)), y], weights=weights)
    if is_classifier(model):
        y = np.where(y[:, None] == model.classes_[-margins.shape[1] :], 1.0, -1.0)
    losses = np.vectorize(get_loss(model.loss, epsilon=model.epsilon).value)(
        y.reshape(margins.shape), margins
    )
    return np.average(losses.sum(axis=1), weights=weights)


def assert_equals_plain_fits(X, y, loss, cv=None, weights=None, rtol=2e-4, **parameters):
    is_regression = loss in REGRESSION_LOSSES
    kinds = (SGDRegressorCV, SGDRegressor) if is_regression else (SGDClassifierCV, SGDClassifier)
    parameters = {"standardize": True, "tol": 1e-10, "random_state": 0, **parameters}
    parameters["epsilon"] = 5.0  # A narrow Huber loss is like a median, and has many optima.
    cv = cv or KFold(3, shuffle=True, random_state=0)
    search = kinds[0](loss, alphas=parameters.pop("alphas", 3), cv=cv, **parameters)
    search.fit(X, y, weights)
    weights = np.ones(len(y)) if weights is None else weights
    for k, alpha in enumerate(search.alphas_):
        plain = kinds[1](loss, alpha=alpha, **parameters)
        for fold, (training, held_out) in enumerate(cv.split(X)):
            plain.fit(X[training], y[training], sample_weight=weights[training])
            expected = mean_loss(plain, X[held_out], y[held_out], weights[held_out])
            assert -search.cv_scores_[k, fold] == pytest.approx(expected, rel=rtol)
        plain.fit(X, y, sample_weight=weights)
        margins = X @ search.coef_path_[k].T, X @ plain.coef_.T
        assert_allclose(*margins, atol=10 * rtol * (np.abs(margins[1]).max() + 0.1))
    assert_array_equal(search.coef_, search.coef_path_[search.alphas_ == search.alpha_][0])


@parametrize_with_checks([SGDRegressorCV(alphas=3, cv=2), SGDClassifierCV(alphas=2, cv=2)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("penalty", ["l2", "l1", "elasticnet"])
@pytest.mark.parametrize("loss", ["squared_error", "huber", "poisson", "log_loss", "squared_hinge"])
def test_scores_are_those_of_plain_fits(loss, penalty):
    assert_equals_plain_fits(*raw_table(150, loss=loss), loss, weights=WEIGHTS, penalty=penalty)


@pytest.mark.parametrize("loss", ["multinomial", "log_loss"])
def test_several_classes(loss):
    assert_equals_plain_fits(X, LABELS, loss, n_jobs=2)


@pytest.mark.parametrize("loss", ["squared_error", "huber"])
@pytest.mark.parametrize(
    "options",
    [
        {"positive": True},
        {"penalty_factor": [0, 1, 2, 0, 5, 1], "penalty": "l1"},
        {"fit_intercept": False},
        {"penalty": "l1", "fit_intercept": False},
        {"standardize": False},
        {"cv": ShuffleSplit(12, train_size=0.5, test_size=0.3, random_state=0)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options(loss, options):
    assert_equals_plain_fits(X, np.column_stack([y, y[::-1]]), loss, **options)


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_column_that_is_constant_in_the_first_folds(loss):
    X, y = raw_table(150, loss=loss)
    X[:, 0] = np.where(np.arange(150) < 50, 0.1, 0.7)
    assert_equals_plain_fits(X, y, loss, TimeSeriesSplit(3), WEIGHTS / 7)


@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_collinear_columns_and_a_far_out_row(penalty):
    collinear = np.column_stack([X, X[:, 2]])
    collinear[7, 3] *= 1e9
    assert_equals_plain_fits(collinear, y, "squared_error", penalty=penalty, alphas=[1, 1e-2])


@pytest.mark.parametrize("n_levels", [20, 400])
def test_sparse_rows(n_levels):
    X, y = one_hot_table(300, n_levels)
    assert_equals_plain_fits(X, y, "squared_error", standardize=False, alphas=[1, 1e-3])


@pytest.mark.parametrize(
    "options",
    [
        {"penalty": "l1"},
        {"penalty": "elasticnet", "fit_intercept": False},
        {"penalty": "l1", "positive": True, "penalty_factor": np.arange(300) > 2},
    ],
    ids=["lasso", "elastic net", "signs and free columns"],
)
def test_wide_lasso_path(options):
    X, y = raw_table(45, 300)
    Y, alphas = np.column_stack([y, y[::-1]]), [3, 2, 0.01]
    assert_equals_plain_fits(X, Y, "squared_error", weights=WEIGHTS[:45], alphas=alphas, **options)


def test_wide_lasso_path_ends_among_tied_columns_and_without_penalty():
    X, y = plain_table(30, 40)
    model = SGDRegressorCV(penalty="l1", alphas=[0.1, 0], cv=2).fit(np.tile(X, 200), y)
    lasso = LassoLars(0.1).fit(X / X.std(axis=0), y).coef_ / X.std(axis=0)
    summed = model.coef_path_.reshape(2, 200, 40).sum(axis=1)
    assert_allclose(summed[0], lasso, atol=1e-7)
    assert_allclose(np.ptp(X @ summed[1] - y), 0, atol=1e-7)


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        ("hinge", {}),
        ("hinge", {"penalty": "l1", "penalty_factor": [0, 1, 1, 1, 2, 1]}),
        ("quantile", {"penalty": "elasticnet", "fit_intercept": False}),
        ("epsilon_insensitive", {"penalty": "l1", "standardize": False}),
    ],
)
def test_kinks_on_a_small_table_are_solved_together(loss, options, monkeypatch):
    monkeypatch.setattr(IterativePath, "models", lambda *_: iter(()))
    options = {"alphas": [1e-2, 1e-3], "tol": 1e-7, "rtol": 1e-3, **options}
    X, y = raw_table(150, loss=loss)
    assert_equals_plain_fits(X, y, loss, weights=WEIGHTS * np.linspace(1, 2, 150), **options)


def test_small_path_has_exact_zeros_and_sees_a_large_pair():
    generator = np.random.default_rng(0)
    start, gap, noise = generator.random((3, 150))
    pair = np.column_stack([1e9 * start, 1e9 * start + gap, 1e-6 * noise])
    model = SGDClassifierCV(penalty="l1", standardize=False, alphas=[0.1, 1e-4])
    assert np.all(model.fit(pair, gap > 0.5).cv_scores_[1] > -0.2)
    assert not model.fit(pair[:, 1:], gap > 0.5).coef_path_[..., 1].any()


def test_many_classes_are_solved_in_waves(monkeypatch):
    X, labels = plain_table(300)[0], np.arange(300) % 20
    model = SGDClassifierCV("log_loss", alphas=[1e-2, 1e-3], cv=2, tol=1e-8)
    together = model.fit(X, labels).cv_scores_
    monkeypatch.setattr(tuning, "WAVE_VALUES", 0)
    assert_allclose(model.fit(X, labels).cv_scores_, together, rtol=1e-4)


def test_folds_share_dual_coordinate_ascent():
    X = sp.random_array((3000, 5000), density=0.002, format="csr", random_state=0)
    labels = X @ np.random.default_rng(0).normal(size=5000) > 0
    options = {"standardize": False, "alphas": [1e-2, 1e-3], "tol": 1e-7}
    assert SGDClassifier(alpha=1e-3).fit(X, labels).solver_ == "sdca"
    assert_equals_plain_fits(X, labels, "hinge", rtol=1e-3, **options)


def test_lasso_grid_and_errors_are_scikit_learns():
    X, y = plain_table()
    theirs = LassoCV(tol=1e-12).fit(X, y)
    ours = SGDRegressorCV(penalty="l1", standardize=False, alphas=theirs.alphas_[::-1]).fit(X, y)
    assert_allclose(-2 * ours.cv_scores_, theirs.mse_path_, rtol=1e-7)
    assert ours.alpha_ == theirs.alpha_
    assert ours.set_params(alphas=5).fit(X, y).alphas_[0] == pytest.approx(theirs.alphas_[0])


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.sampled_from(["l2", "l1"]), st.booleans(), st.integers(-8, 8), st.integers(-8, 8))
def test_grid_runs_from_constant_to_unpenalised_in_any_units(penalty, standardize, of_X, of_y):
    rows, targets = X * 10.0**of_X, y * 10.0**of_y
    model = SGDRegressorCV(penalty=penalty, standardize=standardize).fit(rows, targets)
    free = Ridge(1e-9).fit(X, y).coef_
    assert (rows @ model.coef_path_[0]).std() < 0.1 * targets.std()
    assert (X @ (model.coef_path_[-1] * 10.0 ** (of_X - of_y) - free)).std() < 0.02 * y.std()


def test_grid_starts_where_penalised_columns_enter():
    model = SGDRegressorCV(penalty="l1", penalty_factor=[0, 0, 0, 0, 1, 1]).fit(X, y)
    assert_allclose(model.coef_path_[0, 4:] * X[:, 4:].std(axis=0), 0, atol=1e-9)
    assert model.coef_path_[1, 4:].any()


def test_grid_stretches_while_the_score_rises():
    generator = np.random.default_rng(0)
    common, own = generator.normal(size=(2, 200))
    twins = np.column_stack([common, common + 1e-4 * own])
    model = SGDRegressorCV(alphas=10).fit(twins, own + 0.1 * generator.normal(size=200))
    assert model.score(twins, own) > 0.99
    assert model.alphas_.shape == (10,)


def test_scorer_and_groups_as_in_a_grid_search():
    frame, groups = pd.DataFrame(X, columns=list("abcdef")), np.arange(150) % 7
    shared = {"cv": GroupKFold(3), "scoring": "neg_mean_absolute_error"}
    ours = SGDRegressorCV(alphas=4, **shared).fit(frame, y, groups=groups)
    theirs = GridSearchCV(SGDRegressor(standardize=True), {"alpha": ours.alphas_}, **shared)
    theirs.fit(frame, y, groups=groups)
    assert_allclose(ours.cv_scores_.mean(axis=1), theirs.cv_results_["mean_test_score"])
    assert_allclose(ours.predict(frame), theirs.predict(frame))


@pytest.mark.parametrize("loss", ["huber", "squared_epsilon_insensitive"])
def test_each_output_has_the_epsilon_of_a_plain_fit_in_all_folds(loss):
    Y, options = np.column_stack([y, 1e3 * y[::-1]]), {"alphas": [0.1, 0.01], "tol": 1e-8}
    model = SGDRegressorCV(loss, **options).fit(X, Y)
    plain = SGDRegressor(loss, alpha=model.alpha_, standardize=True, tol=1e-8).fit(X, Y)
    for name in ("epsilon_", "l1_", "l2_"):
        assert_allclose(getattr(model, name), getattr(plain, name))
    each = [
        SGDRegressorCV(loss, epsilon=float(epsilon), **options).fit(X, column)
        for epsilon, column in zip(model.epsilon_, Y.T, strict=True)
    ]
    assert_allclose(model.cv_scores_, sum(one.cv_scores_ for one in each), rtol=1e-4)
    assert_allclose(model.coef_path_[:, 0], each[0].coef_path_, rtol=1e-2)


def test_balanced_classes_go_by_each_fold():
    training, held_out = np.arange(100), np.arange(100, 150)
    options = {"class_weight": "balanced", "standardize": True, "tol": 1e-10}
    model = SGDClassifierCV("multinomial", alphas=[0.1], cv=[(training, held_out)], **options)
    plain = SGDClassifier("multinomial", alpha=0.1, **options).fit(X[:100], LABELS[:100])
    by_label = dict(zip(LABELS, compute_sample_weight("balanced", LABELS[:100]), strict=False))
    expected = mean_loss(plain, X[100:], LABELS[100:], [by_label[k] for k in LABELS[100:]])
    assert -model.fit(X, LABELS).cv_scores_.item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("loss", ["multinomial", "log_loss", "hinge"])
def test_class_that_a_fold_never_trains_on(loss):
    labels = np.append(LABELS[:-1], 3)
    model = SGDClassifierCV(loss, alphas=4, cv=KFold(3)).fit(X, labels)
    assert np.isfinite(model.cv_scores_).all()
    assert model.alpha_ < model.alphas_[0]


@pytest.mark.parametrize(
    "options",
    [{}, {"penalty": "l1"}, {"scoring": "r2"}, {"loss": "poisson"}, {"cv": LeaveOneOut()}],
    ids=str,
)
def test_far_out_rows_do_not_choose_a_model_that_explains_nothing(options):
    generator = np.random.default_rng(0)
    clean = generator.normal(size=(120, 6))
    y = 12 + clean @ [2, 2, 1, 0.2, 0.2, 0.2] + 0.3 * generator.normal(size=120)
    dirty = clean.copy()
    dirty[[5, 6, 60, 110], [3, 3, 4, 5]] = 99_999
    assert SGDRegressorCV(alphas=8, **options).fit(dirty, y).score(clean, y) > 0.9


def test_scorer_of_probabilities_on_folds_that_lack_a_class():
    labels, search = np.append(LABELS[:-1], 3), {"alphas": [1, 0.01], "cv": KFold(3)}
    model = SGDClassifierCV("multinomial", scoring="neg_log_loss", **search).fit(X, labels)
    by_loss = SGDClassifierCV("multinomial", **search).fit(X, labels)
    assert_allclose(model.cv_scores_[:, :2], by_loss.cv_scores_[:, :2], rtol=1e-3)


@pytest.mark.parametrize("scoring", ["neg_max_error", lambda m, X, y: -max_error(y, m.predict(X))])
def test_scorer_that_takes_no_weights_sees_the_rows_that_have_some(scoring):
    training, held_out = np.arange(100), np.arange(100, 150)
    model = SGDRegressorCV(alphas=[0.1], cv=[(training, held_out)], scoring=scoring)
    plain = SGDRegressor(alpha=0.1, standardize=True)
    plain.fit(X[:100], y[:100], sample_weight=WEIGHTS[:100])
    errors = np.abs(plain.predict(X) - y)[100:][WEIGHTS[100:] > 0]
    assert -model.fit(X, y, WEIGHTS).cv_scores_.item() == pytest.approx(errors.max())


def test_metadata_routing():
    groups, model = np.arange(150) % 7, SGDRegressorCV(alphas=2, cv=GroupKFold(3), scoring="r2")
    expected = model.fit(X, y, WEIGHTS, groups).cv_scores_
    with pytest.raises(ValueError, match="metadata routing"):
        model.fit(X, y, families=groups)
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(model.set_fit_request(sample_weight=True))
        pipeline.fit(X, y, groups=groups, sample_weight=WEIGHTS)
        assert_array_equal(model.cv_scores_, expected)
        model.cv.set_split_request(groups="families")
        assert_array_equal(model.fit(X, y, WEIGHTS, families=groups).cv_scores_, expected)
        assert SGDRegressorCV(alphas=2).fit(X, y, WEIGHTS).cv_scores_.shape == (2, 5)


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("loss", ["hinge", "log_loss"])
def test_labels_add_up_their_scores(loss, container):
    Y = np.column_stack([y > 50, X[:, 1] > np.median(X[:, 1]), LABELS == 0]).astype(int)
    options = {"alphas": [0.1, 0.01], "cv": KFold(3), "tol": 1e-8}
    model = SGDClassifierCV(loss, **options | {"cv": 3}).fit(X, container(Y))
    each = [SGDClassifierCV(loss, **options).fit(X, column) for column in Y.T]
    assert_allclose(model.cv_scores_, sum(one.cv_scores_ for one in each), rtol=1e-3)
    assert_allclose(model.coef_path_, np.hstack([one.coef_path_ for one in each]), rtol=1e-2)
    model.set_params(scoring="f1_micro").fit(X, container(Y))
    assert np.all(model.cv_scores_[1] > 0.8)


def test_folds_without_weight_do_not_count():
    model = SGDRegressorCV(alphas=5, cv=LeaveOneOut()).fit(X[:30], y[:30], WEIGHTS[:30])
    assert_array_equal(np.isnan(model.cv_scores_[0]), WEIGHTS[:30] == 0)
    assert model.alpha_ == model.alphas_[np.nanmean(model.cv_scores_, axis=1).argmax()]


def test_standardizes_unless_sparse():
    for rows, standardize in ((X, True), (sp.csr_array(X), False)):
        model = SGDRegressorCV(alphas=[0.5]).fit(rows, y)
        plain = SGDRegressor(alpha=0.5, standardize=standardize).fit(X, y)
        assert_allclose(parameters_of(model), parameters_of(plain), rtol=1e-6)


def test_pickles_as_plain_data():
    model = SGDClassifierCV("log_loss", alphas=3).fit(X, LABELS)
    saved = pickle.dumps(model)
    names = {text for _, text, _ in pickletools.genops(saved) if "fastsgd" in str(text)}
    assert names == {"fastsgd.cross_validation"}
    loaded = pickle.loads(saved)
    assert vars(loaded).keys() == vars(model).keys()
    assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))


def test_second_fit_forgets_the_first():
    model = SGDRegressorCV(alphas=2).fit(pd.DataFrame(X, columns=list("abcdef")), y)
    assert not hasattr(model.fit(X[:, :2], y), "feature_names_in_")
    assert not hasattr(model, "partial_fit")


def test_progress_bar_counts_fits(capsys):
    SGDRegressorCV(alphas=[1, 2], cv=3, verbose=1).fit(X, y)
    assert "8/8" in capsys.readouterr().err


def test_warns_when_the_path_stops_short():
    with pytest.warns(ConvergenceWarning) as caught:
        SGDClassifierCV(alphas=2, max_iter=1).fit(X, LABELS)
    assert "along the path" in str(caught[0].message)


@pytest.mark.parametrize(
    ("options", "given", "message"),
    [
        ({"alphas": 0}, {}, "'alphas' parameter of SGDRegressorCV"),
        ({"alphas": [1, -1]}, {}, "'alphas' parameter"),
        ({"alphas": 0.1}, {}, "'alphas' parameter"),
        ({"l1_ratio": 2}, {}, "'l1_ratio' parameter of SGDRegressorCV"),
        ({"penalty": None}, {}, "no alpha to choose"),
        ({"scoring": "fame"}, {}, "scoring"),
        ({"cv": GroupKFold(2)}, {}, "groups"),
        ({"cv": iter([])}, {}, "no splits"),
        ({"cv": 2}, {"sample_weight": np.arange(150) < 9}, "fold 0 have no weight"),
        ({}, {"X": np.where(X > 1e4, np.nan, X)}, "NaN"),
        ({}, {"X": X * 1e200}, "too large"),
        ({}, {"X": da.from_array(X)}, "in memory"),
    ],
)
def test_refusals_leave_the_model(options, given, message):
    model = SGDRegressorCV(alphas=2).fit(X, y).set_params(**options)
    before = dict(vars(model))
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": X, "y": y, **given})
    assert all(value is before[name] for name, value in vars(model).items())


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
@pytest.mark.parametrize("scoring", [None, "r2"])
def test_categorical_column_is_its_one_hot_coding_unscaled(library, loss, scoring):
    kinds = np.array(["a", "b", "c"])[LABELS]
    kinds[0] = "d"  # The first fold never trains on it.
    frame = library.DataFrame({"kind": kinds, "x": X[:, 5]})
    options = {"alphas": [1, 0.01], "tol": 1e-10, "scoring": scoring}
    model = SGDRegressorCV(loss, **options).fit(frame, y)
    assert model.coef_names_.tolist() == ["kind_a", "kind_b", "kind_c", "kind_d", "x"]
    coded = np.column_stack([kinds[:, None] == np.array(list("abcd")), X[:, 5]])
    spread = X[:, 5].std()
    plain = SGDRegressor(
        loss, alpha=model.alpha_, penalty_factor=[1, 1, 1, 1, spread**2], tol=1e-10
    )
    assert_allclose(model.predict(frame), plain.fit(coded, y).predict(coded), rtol=1e-5)
    assert_allclose(model.to_sklearn().predict(frame), model.predict(frame))
    unscaled = SGDRegressorCV(loss, standardize=False, **options)
    scores = unscaled.fit(frame, y).cv_scores_, unscaled.fit(coded, y).cv_scores_
    assert_allclose(*scores, rtol=1e-4)


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_long_frame_read_in_place(loss):
    X, y = raw_table(COPIED_ENTRIES // 32 + 1, 32, loss)
    model = SGDRegressorCV(loss, alphas=2, cv=2, tol=1e-10)
    scores = model.fit(pd.DataFrame(X), y).cv_scores_, model.fit(X, y).cv_scores_
    assert_allclose(*scores, rtol=1e-6)


def test_folds_that_borrow_a_sampled_hessian(monkeypatch):
    loans, lend = [], SharedSample.rescaled_to
    monkeypatch.setattr(SharedSample, "rescaled_to", lambda *a: loans.append(lend(*a)) or loans[-1])
    assert_equals_plain_fits(*raw_table(30_000, 80, "log_loss"), "log_loss", alphas=[0.1, 0.01])
    assert any(loan is not None for loan in loans)
