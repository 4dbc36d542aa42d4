"""Gaps, dates, durations and interactions stand for the same columns made by hand."""

import datetime
import decimal
import pickle

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from support import learned_state

from fastsgd import SGDRegressor, SGDRegressorCV
from fastsgd._design import column_matrix
from fastsgd._input import interactions
from fastsgd._input.reader import Reader, read_features

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

generator = np.random.default_rng(0)
N = 900
HOURS = generator.integers(0, 3 * 365, N) * 24 + generator.choice([8, 13, 20], N)
FRAME = pd.DataFrame(
    {
        "x": np.where(
            (np.arange(N) % 9 == 0) & (np.arange(N) > 400), np.nan, generator.normal(5, 2, N)
        ),
        "shop": generator.choice([*"abc"], N),
        "when": np.datetime64("2021-01-01T00:30", "us") + HOURS.astype("m8[h]"),
        "wait": generator.integers(0, 90, N).astype("m8[s]"),
        "size": generator.choice([*"SL"], N),
    }
)
FRAME.loc[[500, 777], "when"] = pd.NaT
PAIRS = [("shop", "size"), ("x", "shop"), ("x", "wait")]


def by_hand(frame):
    def dummies(values, prefix):
        return pd.get_dummies(values, prefix=prefix, dtype=float)

    x, when = frame["x"].fillna(frame["x"].mean()), frame["when"]
    shop, size = dummies(frame["shop"], "shop"), dummies(frame["size"], "size")
    wait = frame["wait"].dt.total_seconds()
    parts = [
        x,
        frame["x"].isna().rename("x_missing"),
        shop,
        ((when - when.mean()) / pd.Timedelta(days=1)).fillna(0).rename("when_trend"),
        when.isna().rename("when_missing"),
        dummies(when.dt.month.astype("Int8"), "when_month"),
        dummies(when.dt.day_of_week.astype("Int8") + 1, "when_weekday"),
        dummies(when.dt.hour.astype("Int8"), "when_hour"),
        wait,
        size,
        *((shop[a] * size[b]).rename(f"{a}:{b}") for a in shop for b in size),
        shop.mul(x, axis=0).add_prefix("x:"),
        (x * wait).rename("x:wait"),
    ]
    return pd.concat(parts, axis=1).astype(float)


TABLE = by_hand(FRAME)
y = (TABLE / TABLE.std()).to_numpy() @ generator.normal(size=TABLE.shape[1])
y += generator.normal(size=N)
DESIGN = np.c_[TABLE, np.ones(N)]
EXACT = DESIGN @ np.linalg.lstsq(DESIGN, y)[0]


def dense(matrix):
    return matrix.toarray() if sp.issparse(matrix) else np.asarray(matrix)


def chunks(frame, size=200):
    return [(frame[k : k + size], y[k : k + size]) for k in range(0, N, size)]


def reader():
    return Reader("", np.asarray, interactions=PAIRS)


FORMS = {
    "pandas": lambda: FRAME,
    "nullable": lambda: FRAME.convert_dtypes(),
    "objects": lambda: FRAME.astype(object),
    "nanoseconds": lambda: FRAME.astype({"when": "M8[ns]", "wait": "m8[ns]"}),
    "ISO text": lambda: FRAME.assign(when=FRAME["when"].dt.strftime("%Y-%m-%d %H:%M")),
    "a time zone": lambda: FRAME.assign(
        when=FRAME["when"].dt.tz_localize(datetime.timezone(datetime.timedelta(hours=9)))
    ),
    "arrow-backed": lambda: pa.table(FRAME).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda: pl.from_pandas(FRAME),
    "polars with NaN": lambda: pl.from_pandas(FRAME, nan_to_null=False),
    "pyarrow": lambda: pa.concat_tables([pa.table(FRAME)[:300], pa.table(FRAME)[300:]]),
}


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_the_matrix_is_that_made_by_hand(form, in_place, monkeypatch):
    monkeypatch.setattr(column_matrix, "COPIED_ENTRIES", 0)
    own = reader()
    block = own.source(FORMS[form](), y, None, in_place).block
    assert isinstance(block.X, column_matrix.ColumnMatrix) == in_place
    assert own.encoding.coef_names == list(TABLE)
    assert_allclose(dense(block.X), TABLE, atol=1e-9)


def test_groups_and_options_follow_the_terms():
    own = reader()
    block, encoding = own.source(FRAME, y, None).block, own.encoding
    sizes = [2, 3, 2, 12, 7, 3, 1, 2, 6, 3, 1]
    assert_array_equal(encoding.groups, np.repeat([0, 1, 0, 2, 3, 4, 0, 5, 6, 7, 8], sizes))
    assert_array_equal(encoding.is_level, np.repeat([0, 1, 0, 1, 1, 1, 0, 1, 1, 0, 0], sizes))
    numbers = ["x", "x_missing", "when_trend", "when_missing", "wait", "x:wait"]
    assert list(TABLE.columns[block.number_columns]) == numbers
    factors = encoding.for_each_coefficient(np.array([2.0, 3, 5, 7, 11]))
    assert_array_equal(factors, np.repeat([2, 3, 5, 5, 5, 5, 7, 11, 33, 6, 14], sizes))
    positive = encoding.for_each_coefficient(np.array([True, False, True, False, False]))
    assert list(TABLE.columns[positive]) == ["x", "when_trend"]


@pytest.mark.parametrize("mode", ["fit", "stream", "dask", "cv"])
def test_each_mode_predicts_as_least_squares_on_those_columns(mode):
    model = SGDRegressor(penalty=None, tol=1e-12, interactions=PAIRS)
    if mode == "stream":
        model.fit_stream(lambda: chunks(FRAME)[::-1])
    elif mode == "dask":
        with dask.config.set(scheduler="synchronous"):
            model.fit(dd.from_pandas(FRAME, npartitions=3), y)
    elif mode == "cv":
        model = SGDRegressorCV(alphas=[1e-11], cv=2, tol=1e-12, interactions=PAIRS).fit(FRAME, y)
    else:
        model.fit(FRAME, y)
    assert model.coef_names_.tolist() == list(TABLE)
    saved = pickle.dumps(model)
    assert b"fastsgd._" not in saved
    assert_allclose(pickle.loads(saved).predict(FRAME), EXACT, atol=1e-4)


def test_later_rows_add_their_coefficients_at_the_end():
    frame, own, names = FRAME.sort_values("shop", kind="stable"), reader(), []
    frame = frame.assign(late=np.where(np.arange(N) < 300, np.nan, 1.0 + np.arange(N) % 5))
    for rows, targets in chunks(frame, 100):
        matrix = own.chunk(rows, targets, None).X
        assert own.encoding.coef_names[: len(names)] == names
        names = own.encoding.coef_names
        assert (matrix.shape[1], matrix.has_sorted_indices) == (len(names), True)
    assert sorted(names) == sorted([*TABLE, "late", "late_missing"])
    table = pd.DataFrame(dense(own.block(frame, y, None).X), frame.index, names)
    levels = TABLE.columns[TABLE.isin([0, 1]).all()]
    assert_array_equal(table.loc[TABLE.index, levels], TABLE[levels])
    assert_array_equal(table["late"], frame["late"].fillna(0))


@pytest.mark.parametrize("options", [{}, {"eta0": 0.05, "learning_rate": "constant"}])
def test_partial_fit_learns_what_turns_up_late(options):
    model = SGDRegressor(random_state=0, interactions="pairs", **options)
    frame = FRAME[["x", "shop", "size"]].assign(x=(FRAME["x"] - 5) / 2)
    targets = frame["x"].fillna(4) + 3 * ((frame["shop"] == "c") & (frame["size"] == "L"))
    early = (frame["shop"] != "c") & frame["x"].notna()
    model.partial_fit(frame[early][:50], targets[early][:50])
    for _ in range(4):
        model = pickle.loads(pickle.dumps(model)).partial_fit(frame, targets)
    assert model.coef_names_.tolist()[-4:] == [
        "x_missing",
        "shop_c",
        "shop_c:size_L",
        "shop_c:size_S",
    ]
    assert model.score(frame, targets) > 0.98


def test_a_failed_call_leaves_no_levels_behind():
    frame = FRAME[["shop", "wait"]]
    model = SGDRegressor().partial_fit(frame, y)
    before, unseen = learned_state(model), model.predict(frame[:9].assign(shop="other"))
    with pytest.raises(ValueError, match="'wait'"):
        model.partial_fit(frame.assign(wait="long"), y)
    with pytest.raises(ValueError, match="columns"):
        model.partial_fit(frame.assign(shop="lost"), np.c_[y, y])
    assert learned_state(model) == before
    assert_array_equal(model.predict(frame[:9].assign(shop="lost")), unseen)
    model.partial_fit(frame.assign(shop="kept"), y)
    assert model.coef_names_.tolist() == ["shop_a", "shop_b", "shop_c", "wait", "shop_kept"]


def test_weights_count_as_repeated_rows_in_the_mean():
    weights, frame = np.arange(N) % 4, FRAME[["x", "when"]]
    models = SGDRegressor(alpha=1.0, tol=1e-14), SGDRegressor(alpha=1.0, tol=1e-14)
    models[0].fit(frame, y, sample_weight=weights)
    models[1].fit(frame.loc[frame.index.repeat(weights)], y.repeat(weights))
    assert_allclose(*(model.predict(frame) for model in models), atol=1e-6)


def test_a_constant_with_gaps_stays_constant():
    assert set(read_features(pd.DataFrame({"x": [0.1] * 77 + [None]}))[:, 0]) == {0.1}


@pytest.mark.parametrize(
    "column",
    [
        pd.array([3, None, 1], "Int8"),
        np.array([3, None, 1], object),
        np.array([decimal.Decimal(3), pd.NA, decimal.Decimal(1)], object),
        np.array([3, np.nan, 1], np.float16),
        pl.Series([3, None, 1], dtype=pl.Decimal(9, 2)),
        pl.Series([3, None, 1], dtype=pl.UInt8),
        pa.array([3, None, 1]).cast(pa.decimal128(25, 2)),
        pa.chunked_array([[3], [None, 1]]),
    ],
)
def test_each_kind_of_gap(column):
    library = {"polars": pl.DataFrame, "pyarrow": pa.table}.get(
        type(column).__module__.split(".")[0], pd.DataFrame
    )
    assert_array_equal(read_features(library({"x": column})), [[3, 0], [2, 1], [1, 0]])


def test_a_gap_that_training_lacked_has_the_mean():
    frame = FRAME[["x", "wait", "when"]].dropna()
    model = SGDRegressor().fit(frame, y[frame.index])
    average = frame[:1].assign(x=frame["x"].mean())
    for blank in (np.nan, None, "", "NA"):
        assert_allclose(model.predict(average.assign(x=blank)), model.predict(average))
    with pytest.warns(UserWarning, match="'x' of X has no number"):
        model.predict(frame.assign(x=np.nan))
    with pytest.warns(UserWarning, match="'when' of X has no date"):
        model.predict(frame.assign(when=None))


def calendar_names(times):
    own = Reader("", np.asarray)
    own.source(pd.DataFrame({"t": times}), np.zeros(len(times)), None)
    return [name[2:] for name in own.encoding.coef_names]


def test_calendar_levels_must_come_round_again():
    weekdays = [f"weekday_{k}" for k in range(1, 8)]
    assert calendar_names(pd.date_range("2024-01-29", periods=5)) == ["trend"]
    assert calendar_names(pd.date_range("2024-01-01", periods=300)) == ["trend", *weekdays]
    assert calendar_names(pd.date_range("1969-01-06", periods=56, freq="7D")) == [
        "trend",
        "month_1",
    ]
    assert calendar_names(pd.date_range("2024-01-01", periods=26, freq="h")) == [
        "trend",
        "hour_0",
        "hour_1",
    ]
    assert calendar_names(["09:15", "17:00:30"]) == ["trend", "hour_9", "hour_17"]


DAYS = [datetime.date(1960, 2, 28) + datetime.timedelta(k) for k in range(20)]
CLOCKS = [datetime.time(k, 30) for k in range(20)]


@pytest.mark.parametrize("values", [DAYS, CLOCKS])
def test_dates_and_times_are_the_same_in_each_library(values):
    expected = dense(read_features(pd.DataFrame({"t": [value.isoformat() for value in values]})))
    assert_allclose(np.diff(expected[:, 0]), 1 if values is DAYS else 1 / 24)
    for library in (pd.DataFrame, pl.DataFrame, pa.table):
        assert_array_equal(dense(read_features(library({"t": values}))), expected)
    backed = pa.table({"t": values}).to_pandas(types_mapper=pd.ArrowDtype)
    assert_array_equal(dense(read_features(backed)), expected)


@pytest.mark.parametrize(
    "zone",
    ["America/New_York", "dateutil/Europe/Oslo", datetime.timezone(datetime.timedelta(hours=-3.5))],
)
def test_the_same_instants_in_another_zone_predict_the_same(zone):
    local = FRAME["when"].dt.tz_localize("UTC").dt.tz_convert(zone).to_frame()
    model, utc = SGDRegressor().fit(local, y), local["when"].dt.tz_convert("UTC").to_frame()
    text = local["when"].dt.strftime("%Y-%m-%dT%H:%M%z").fillna("").to_frame()
    for same in (utc, pl.from_pandas(utc), pa.table(utc), text, pl.from_pandas(text)):
        assert_array_equal(model.predict(same), model.predict(local))
    for other, message in [
        (FRAME["when"], "without a time zone"),
        (1.0, "numbers"),
        ("5/6/24", "'5/6/24'"),
    ]:
        with pytest.raises(ValueError, match=f"'when'.*{message}"):
            model.predict(local.assign(when=other))


@pytest.mark.parametrize(
    ("stated", "X", "message"),
    [
        (("x", "shop"), FRAME, "list of pairs"),
        ("all", FRAME, "list of pairs"),
        ([("x", "price")], FRAME, "'price'"),
        ([("shop", "shop")], FRAME, "'shop' with itself"),
        ("pairs", DESIGN, "needs a data frame"),
        ("pairs", FRAME, "more than 35 coefficients"),
    ],
)
def test_bad_interactions_are_refused(stated, X, message, monkeypatch):
    monkeypatch.setattr(interactions, "MAX_COEFFICIENTS", 35)
    with pytest.raises(ValueError, match=message):
        SGDRegressor(interactions=stated).fit(X, y)


def test_a_pair_that_was_not_seen_adds_nothing():
    frame = FRAME[["shop", "size"]]
    seen = (frame["shop"] != "a") | (frame["size"] != "L")
    model = SGDRegressor(interactions="pairs").fit(frame[seen], y[seen])
    coef = dict(zip(model.coef_names_, model.coef_, strict=True))
    rows = pd.DataFrame({"shop": ["a", "new"], "size": "L"})
    expected = np.array([coef["shop_a"], 0]) + coef["size_L"] + model.intercept_
    assert len(coef) == 3 + 2 + 5
    assert_allclose(model.predict(rows), expected)
    with pytest.raises(ValueError, match="interactions has changed"):
        model.set_params(interactions=None).partial_fit(frame, y)
