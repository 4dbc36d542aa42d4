"""A level has one identity, and text that is no level is refused."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastsgd import SGDClassifier, SGDRegressor
from fastsgd._input.reader import Reader, read_features

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def frame_of(values, dtype=object):
    return pd.DataFrame({"g": pd.Series(values, dtype=dtype)})


def fitted(levels):
    """Level k predicts k + 1, and one that is not known predicts zero."""
    model = SGDRegressor(penalty=None, fit_intercept=False, tol=1e-14)
    column = pd.Categorical(levels * 3, [level for level in levels if level is not None])
    return model.fit(pd.DataFrame({"g": column}), np.tile(np.arange(len(levels)) + 1, 3))


SPELLINGS = [
    (["north", "South", None], [" north\xa0", "SOUTH", " ", "NA", "east"], [1, 2, 3, 3, 0]),
    (["11", "22", "X3"], [11, 22, 44], [1, 2, 0]),
    (["11", "22"], [11.0, np.nan], [1, 0]),
    (["11", "22", None], ["11.0", "nan", "NaT"], [1, 3, 3]),
    (["11.0", "x"], ["11"], [1]),
    (["Straße", "\xc5 b", None], ["STRASSE", "a\u030a\xa0B", "none"], [1, 2, 0]),
    (["a", "A", "Oslo"], ["OSLO", " A"], [3, 2]),
    ([0.1, 0.7], np.float32([0.7]), [2]),
    (["02134", "10001"], [2134, 10001], [1, 2]),
    (["1.1", "2"], ["1.10", "1.1"], [0, 1]),
    ([11, 22], ["11", "22.0", "33"], [1, 2, 0]),
    (["TRUE", "FALSE"], [False, True], [2, 1]),
    (["1", "0", "x"], [False, True], [2, 1]),
    (["a", "A"], ["A", "a"], [2, 1]),
    (["None", None, "x"], [None, "None"], [2, 1]),
    (["NA", "EU"], [None, "EU"], [1, 2]),
]


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(("levels", "given", "expected"), SPELLINGS)
def test_another_spelling_is_the_same_level(levels, given, expected, library):
    model, rows = fitted(levels), library({"g": given})
    assert_allclose(model.predict(rows), expected, atol=1e-9)
    if library is not pa.table:  # Old scikit-learn cannot index it.
        assert_allclose(model.to_sklearn().predict(rows), expected, atol=1e-9)


def test_durations_and_dates_find_their_levels():
    spans = [pd.Timedelta(hours=1), pd.Timedelta(seconds=-1.5)]
    assert_allclose(
        fitted(spans).predict(pa.table({"g": [s.to_pytimedelta() for s in spans]})), [1, 2]
    )
    model = fitted(["2024-01-05", "2024-02-05"])
    assert_allclose(model.predict(frame_of(["2024-02-05"], "M8[s]")), [2])


@pytest.mark.parametrize(("levels", "value"), [(["ab", "AB"], "Ab"), (["07", "7"], 7)])
def test_an_ambiguous_value_is_refused(levels, value):
    with pytest.raises(ValueError, match=f"'g' of X holds {value!r}, which could be any"):
        fitted(levels).predict(frame_of([value]))


def test_a_code_that_a_float_has_rounded_is_refused():
    with pytest.raises(ValueError, match=r"'g' of X.*too large to keep all digits"):
        fitted([2**60 + 1, 7]).predict(frame_of([2**60 + 1, None], float))


def levels_after(*chunks):
    reader = Reader("", np.asarray)
    for values in chunks:
        reader.chunk(frame_of(values), np.zeros(len(values)), None)
    return [name[2:] for name in reader.encoding.coef_names]


def test_learning_joins_spellings_but_keeps_rivals_apart():
    assert levels_after([11, "11", "b ", "b", "", None]) == ["11", "b", "nan"]
    assert levels_after(["11", "b"], [11, 12], ["B", "12", "c"]) == ["11", "b", "12", "c"]
    assert levels_after(["aa"], ["aa", "Aa"], ["AA"]) == ["aa", "Aa", "AA"]


def test_a_large_batch_without_a_known_level_warns_unless_they_are_ids():
    with pytest.warns(UserWarning, match="'g' of X has no known level"):
        fitted(["a", "b"]).predict(frame_of(["c"] * 100))
    ids = frame_of([f"u{k}" for k in range(200)])
    assert len(set(SGDRegressor().fit(ids[:100], np.arange(100)).predict(ids[100:]))) == 1


def cells(pattern, *others):
    return [pattern.format(k) for k in range(10, 28)] * 3 + list(others)


@pytest.mark.parametrize(
    ("values", "cell"),
    [
        (cells("{}.5", "?"), "?"),
        (cells("{}", "unknown"), "unknown"),
        (cells("{}", " "), " "),
        (cells("{}", "<5"), "<5"),
        ([*range(30), "-"], "-"),
        *((cells(p), p.format(10)) for p in ("{},5", "1,0{}", "1'0{}.25", "1\xa00{},5", " {}")),
        *((cells(p), p.format(10)) for p in ("{} kg", "{}%", "${}", "{}.5 €", "{} m2", "1:{}:05")),
        *((cells(p), p.format(10)) for p in ("{}/01/2024", "{}.01.24", "1/{}/24 9:05 PM")),
        *((cells(p), p.format(10)) for p in ("{}-Jan-24", "March {}, 2024", "2024/01/{}")),
        (cells("2024-01-{}", "2024-02-30"), "2024-02-30"),
        (cells("2024-01-{}", "?"), "?"),
        ([*pd.date_range("2024-01-01", periods=9), "?"], "?"),
        (cells("{}", "-3"), "-3"),
        (cells("{}.25", "05"), "10.25"),
        ([f"{k}.5 {'kMGT'[k % 4]}B" for k in range(10, 28)], "10.5 GB"),
        *((cells(p), p.format(10)) for p in ("AUD {}.50", "₩{}", "kr {}", "$({}.50)", "≥{}")),
        *((cells(p), p.format(10)) for p in ("5'{}", "1h {}m", "{} 1/2", "{}.5 l/100km", "0{}.5")),
        *((cells(p), p.format(10)) for p in ("202401{}", "2024-Jan-{}", "20{}Q1", "2024. 1. {}.")),
        *((cells(p), p.format(10)) for p in ("{} de enero de 2024", "{}/Jan/2024:09:05:00 +0000")),
    ],
)
def test_measurements_are_refused_until_they_are_declared(values, cell):
    with pytest.raises(ValueError, match=r"'g' of X is text.*Convert it.*a category") as refusal:
        read_features(frame_of(values))
    assert repr(cell) in str(refusal.value)
    assert read_features(frame_of(values, "category")).shape[1] == len(set(values))


@pytest.mark.parametrize(
    "values",
    [
        cells("021{}", "?"),
        cells("{}"),
        cells("{}", "12A"),
        cells("u{}"),
        cells("10.0.0.{}"),
        cells("{}-99"),
        *map(cells, ("+1 555 0{} 1234", "(555) 0{}-1234", "v1.{}", "2.{}.1", "E{}.9", "CSC 1{}")),
        cells("{} Main St", "4 Elm Rd", "7 High St", "9 Mill Ln"),
        [f"{row}{seat}" for row in range(9) for seat in "ABCDEF"],
        ["36 months", "60 months"] * 9,
        ["0", "1", "2", "3+"] * 9,
        ["<7.25", ">=7.25"] * 9,
        ["Jan", "Feb", "Mar"],
    ],
)
def test_codes_stay_levels(values):
    assert read_features(frame_of(values)).shape[1] == len(set(values))


def test_measurements_that_come_a_row_at_a_time_are_refused_soon():
    with pytest.raises(ValueError, match="reads as numbers"):
        levels_after(*([f"{k} kg"] for k in range(5)))


def test_a_bad_cell_in_y_names_y():
    with pytest.raises(ValueError, match=r"^y must hold numbers.*'\?'"):
        SGDRegressor().fit(np.eye(3), pd.Series(["1", "?", "3"]))


def test_labels_that_had_gaps():
    with pytest.raises(ValueError, match="y holds missing values, empty text"):
        SGDClassifier().fit(np.eye(3), pa.chunked_array([["a", "", "b"]]))
    labels = pd.Series([True, None, False, True]).dropna()
    assert_array_equal(SGDClassifier().fit(np.eye(3), labels).classes_, [False, True])


def test_dates_beside_blank_text_are_dates():
    days = pd.date_range("2024-01-01", periods=3)
    assert_array_equal(read_features(frame_of([*days, " "])), [[-1, 0], [0, 0], [1, 0], [0, 1]])


def test_a_file_gives_one_model_whoever_reads_it():
    lines = [
        f"{k % 7 or ''},{['a', ' b', '', 'NA'][k % 4]},2024-01-{k + 1:02},{k % 3 > 0}"
        for k in range(30)
    ]
    data = "\n".join(["x,g,day,flag", *lines]).encode()
    frames = [read(io.BytesIO(data)) for read in (pd.read_csv, pl.read_csv, pyarrow.csv.read_csv)]
    model = SGDRegressor().fit(frames[0], np.arange(30) % 4 + np.arange(30))
    for frame in frames[1:]:
        assert_array_equal(model.predict(frame), model.predict(frames[0]))
