"""A categorical column stands for its one-hot coding."""

import pickle
import pickletools

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge
from support import learned_state

from fastsgd import SGDClassifier, SGDRegressor, SGDRegressorCV

generator = np.random.default_rng(0)
N = 240
SHOPS = ["north", "east", "west"]
COLUMNS = {
    "size": generator.normal(50, 10, N),
    "shop": generator.choice(SHOPS, N).tolist(),
    "age": generator.integers(0, 9, N),
    "brand": ["c"] * 60 + [None] * 60 + generator.choice([*"abc"], 120).tolist(),
}
FRAME = pd.DataFrame(COLUMNS)
NAMES = [
    "size",
    "shop_east",
    "shop_north",
    "shop_west",
    "age",
    "brand_a",
    "brand_b",
    "brand_c",
    "brand_nan",
]
ONE_HOT = pd.get_dummies(FRAME, dummy_na=True)[NAMES].to_numpy(float)
y = ONE_HOT @ generator.normal(size=len(NAMES)) + generator.normal(size=N)
EXACT = Ridge(0.01 * N).fit(ONE_HOT, y)
TEXT = ["shop", "brand"]


def tight(**options):
    return SGDRegressor(alpha=0.01, tol=1e-14, random_state=0, **options)


def pandas_as(dtype):
    return FRAME.astype(dict.fromkeys(TEXT, dtype))


def arrow_dictionaries():
    halves = pa.table(COLUMNS)[:150], pa.table(COLUMNS)[150:]
    return pa.concat_tables(
        pa.table({n: h[n].dictionary_encode() if n in TEXT else h[n] for n in COLUMNS})
        for h in halves
    )


FORMS = {
    "text": lambda: FRAME,
    "object": lambda: pandas_as(object),
    "string": lambda: pandas_as("string"),
    "category": lambda: pandas_as("category"),
    "arrow-backed": lambda: pa.table(COLUMNS).to_pandas(types_mapper=pd.ArrowDtype),
    "backed by dictionaries": lambda: arrow_dictionaries().to_pandas(types_mapper=pd.ArrowDtype),
    "partly sparse": lambda: FRAME.astype({"age": "Sparse[int]"}),
    "polars": lambda: pl.DataFrame(COLUMNS),
    "polars categorical": lambda: pl.DataFrame(COLUMNS).cast(dict.fromkeys(TEXT, pl.Categorical)),
    "polars enum": lambda: pl.DataFrame(COLUMNS).cast(
        {"shop": pl.Enum(sorted(SHOPS)), "brand": pl.Enum([*"abc"])}
    ),
    "pyarrow": lambda: pa.table(COLUMNS),
    "dictionaries": arrow_dictionaries,
}


@pytest.mark.parametrize("form", FORMS)
def test_the_model_is_that_of_the_one_hot_matrix(form):
    model = tight().fit(FORMS[form](), y)
    assert model.coef_names_.tolist() == NAMES
    assert (model.n_features_in_, model.feature_names_in_.tolist()) == (4, list(COLUMNS))
    assert_allclose(model.coef_, EXACT.coef_, atol=1e-6)
    assert_allclose(model.predict(FRAME), EXACT.predict(ONE_HOT), atol=1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_an_unseen_level_adds_nothing(form):
    seen = (FRAME["shop"] != "east") & FRAME["brand"].notna()
    model = tight().fit(FRAME[seen], y[seen])
    known = [NAMES.index(name) for name in model.coef_names_]
    assert len(known) == len(NAMES) - 2
    expected = ONE_HOT[:, known] @ model.coef_ + model.intercept_
    assert_allclose(model.predict(FORMS[form]()), expected)
    assert_allclose(model.predict(FORMS[form]()[70:71]), expected[70:71])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.none() | st.text("ab_", max_size=2), min_size=2, max_size=200).filter(any))
def test_any_text_column_predicts_the_means_of_its_levels(values):
    targets = np.array([len(value) + value.count("a") if value else -1.0 for value in values])
    for library in (pd, pl):
        frame = library.DataFrame({"word": values})
        model = SGDRegressor(alpha=1e-10, tol=1e-12).fit(frame, targets)
        assert len(model.coef_) == len({value or None for value in values})
        assert_allclose(model.predict(frame), targets, atol=1e-5)


@pytest.mark.parametrize(
    "options", [{"eta0": 1e-4, "max_iter": 3, "tol": None}, {"early_stopping": True}]
)
def test_schedules_and_early_stopping(options):
    labels = np.digitize(y, np.quantile(y, [0.3, 0.6]))
    coded, plain = (
        SGDClassifier("log_loss", alpha=1e-4, random_state=0, **options).fit(X, labels)
        for X in (FRAME, sp.csr_array(ONE_HOT))
    )
    assert_allclose(coded.predict_proba(FRAME), plain.predict_proba(ONE_HOT), atol=1e-3)


@pytest.mark.parametrize("dtype", ["str", "category", "polars"])
def test_a_stream_collects_levels_from_all_chunks(dtype):
    def chunks():  # One chunk has no brand at all, and so a type that says nothing.
        for k in (60, 0, 120, 180):
            part = {name: values[k : k + 60] for name, values in COLUMNS.items()}
            frame = (pl if dtype == "polars" else pd).DataFrame(part)
            if dtype == "category":
                frame = frame.astype(dict.fromkeys(TEXT, dtype))
            yield frame, y[k : k + 60]

    model = tight().fit_stream(chunks)
    assert model.coef_names_.tolist() == NAMES
    assert_allclose(model.coef_, EXACT.coef_, atol=1e-6)


def test_a_stream_that_changes_type_or_runs_once_is_refused():
    with pytest.raises(ValueError, match="'shop' of X holds numbers in some chunks"):
        tight().fit_stream(lambda: [(FRAME, y), (FRAME.assign(shop=1), y)])
    once = iter([(FRAME, y)])
    with pytest.raises(ValueError, match="fresh iterator"):
        tight().fit_stream(lambda: once)


@pytest.mark.parametrize("form", ["text", "category"])
def test_dask_collects_levels_from_all_partitions(form):
    frame = dd.from_pandas(FORMS[form](), npartitions=4)
    model = tight().fit(frame, y)
    assert model.coef_names_.tolist() == NAMES
    assert_allclose(model.predict(frame).compute(), EXACT.predict(ONE_HOT), atol=1e-6)
    assert_allclose(model.score(frame, y), EXACT.score(ONE_HOT, y))


def test_declared_levels_keep_their_order_and_match_by_value():
    frame = pd.DataFrame({"age": pd.Categorical(FRAME["age"], range(9, -1, -1))})
    model = tight().fit(frame, y)
    assert model.coef_names_.tolist() == [f"age_{k}" for k in range(9, -1, -1)]
    assert model.coef_[0] == 0
    for same in (FRAME[["age"]], FRAME[["age"]].astype(float), pl.DataFrame(COLUMNS)[["age"]]):
        assert_array_equal(model.predict(same), model.predict(frame))


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (FRAME.assign(shop=3), "'shop' of X holds numbers.*fitted on text"),
        (FRAME.assign(age="old"), "'age'.*fitted on numbers"),
        (FRAME.assign(age=np.inf), "infinity.*'age'"),
        (np.ones((2, 4)), "must be a frame"),
    ],
)
def test_other_columns_than_in_fit_are_named(X, message):
    model = tight().fit(FRAME, y)
    before = learned_state(model)
    for call in (model.predict, lambda X: model.partial_fit(X, y[: len(X)])):
        with pytest.raises(ValueError, match=message):
            call(X)
    assert learned_state(model) == before


def test_column_options_apply_to_all_levels_and_scale_none():
    scales = np.where(np.isin(NAMES, ["size", "age"]), ONE_HOT.std(axis=0), 1.0)
    strengths = 0.01 * N * np.array([1, 5, 5, 5, 1, 1, 1, 1, 1]) * scales**2
    centred = ONE_HOT - ONE_HOT.mean(axis=0)
    expected = np.linalg.solve(centred.T @ centred + np.diag(strengths), centred.T @ y)
    for factors in ({"shop": 5}, [1, 5, 1, 1]):
        model = tight(standardize=True, penalty_factor=factors).fit(FRAME, y)
        assert_allclose(model.coef_, expected, atol=1e-6)
    by_name = tight(positive=["brand"]).fit(FRAME, y).coef_
    assert by_name[5:].min() == 0 > EXACT.coef_[5:].min()
    assert_allclose(by_name, tight(positive=np.arange(9) > 4).fit(ONE_HOT, y).coef_, atol=1e-6)


@pytest.mark.parametrize("scoring", [None, "r2"])
def test_cross_validation_chooses_as_on_the_one_hot_matrix(scoring):
    model = SGDRegressorCV(alphas=[1, 0.01], scoring=scoring, standardize=False, tol=1e-14)
    expected = model.fit(ONE_HOT, y).cv_scores_
    assert_allclose(model.fit(FRAME, y).cv_scores_, expected, rtol=1e-6)
    assert model.coef_names_.tolist() == NAMES
    assert_allclose(model.to_sklearn().predict(FRAME), EXACT.predict(ONE_HOT), atol=1e-6)


def test_a_pickle_holds_the_levels_as_plain_data():
    frame = FRAME.assign(size=pd.cut(FRAME["size"], 3))
    model = tight().fit(frame, y)
    data = pickle.dumps(model)
    words = {word for _, word, _ in pickletools.genops(data) if isinstance(word, str)}
    modules = {word for word in words if word.startswith(("fastsgd.", "pandas."))}
    assert modules == {"fastsgd.regressor"}
    assert_array_equal(pickle.loads(data).predict(frame), model.predict(frame))
    assert len(set(model.predict(frame.assign(shop="east", age=0, brand="a")))) == 3


def test_a_warm_start_follows_the_levels_and_an_array_forgets_them():
    model = tight(warm_start=True).fit(FRAME[:120], y[:120])
    before = model.predict(FRAME)
    model.set_params(eta0=1e-30, max_iter=1, tol=None).fit(FRAME, y)
    assert model.coef_names_.tolist() == NAMES
    assert_allclose(model.predict(FRAME), before)
    model = tight().fit(FRAME, y).fit(ONE_HOT, y)
    assert not hasattr(model, "coef_names_")
    assert_allclose(model.predict(ONE_HOT), EXACT.predict(ONE_HOT), atol=1e-6)
