"""Class labels as people hold them."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from support import plain_table

from fastsgd import SGDClassifier, SGDRegressor

X, signal = plain_table()
numbers = np.digitize(signal, [1, 3])
IDS = 2**60 + numbers
WORDS = np.array(["low", "middle", "high"])[numbers].tolist()


@pytest.mark.filterwarnings("ignore:A column-vector")
@pytest.mark.parametrize(
    "labels",
    [
        *(pd.Series(IDS, dtype=dtype) for dtype in ("Int64", "UInt64", "int64[pyarrow]")),
        pd.Series(IDS, dtype="Int64").astype("category"),
        pd.array(IDS, "Int64"),
        pd.DataFrame({"id": IDS}, dtype="Int64"),
        pl.Series(IDS),
        pa.chunked_array([IDS]),
    ],
)
def test_large_integers_stay_apart(labels):
    model = SGDClassifier("log_loss").fit(X, labels)
    assert model.classes_.tolist() == [2**60, 2**60 + 1, 2**60 + 2]
    assert model.score(X[::-1], labels) == np.mean(model.predict(X[::-1]) == IDS)


@pytest.mark.filterwarnings("ignore:A column-vector")
@pytest.mark.parametrize(
    "labels",
    [
        [*WORDS[1:], np.nan],
        (*WORDS[1:], np.float32("nan")),
        [[label] for label in [*WORDS[1:], np.nan]],
        [*WORDS[1:], None],
        pd.Series([*WORDS[1:], None], dtype="string"),
        pd.Categorical([*WORDS[1:], None]),
        pl.Series([*WORDS[1:], None]),
        pd.array([*numbers[1:], None], "Int64"),
        np.array([*WORDS[1:], np.nan], np.dtypes.StringDType(na_object=np.nan)),
        np.ma.masked_equal(numbers, 2),
        np.array([*numbers[1:].tolist(), None], "M8[D]"),
    ],
)
def test_a_missing_label_is_refused(labels):
    with pytest.raises(ValueError, match=r"missing|NaN"):
        SGDClassifier().fit(X, labels)


def test_the_word_nan_is_a_label():
    model = SGDClassifier("log_loss").fit(X, ["nan", "rice"] * 60)
    assert model.classes_.tolist() == ["nan", "rice"]


@pytest.mark.parametrize(
    ("labels", "class_weight"),
    [
        (["0", "1"], {"0": 1, "1": 5}),
        (["0", "1"], {1: 5}),
        (["01", "1"], {"1": 5}),
        ([0.0, 1.0], {1: 5}),
        ([False, True], {0: 1, 1: 5, 2: 9}),
    ],
)
def test_class_weights_act_as_sample_weights(labels, class_weight):
    is_second = (numbers == 2).astype(int)
    model = SGDClassifier("log_loss", tol=1e-10)
    expected = model.fit(X, is_second, sample_weight=1 + 4 * is_second).coef_
    model.set_params(class_weight=class_weight).fit(X, np.array(labels)[is_second])
    assert_allclose(model.coef_, expected, atol=1e-3)


def test_a_class_weight_that_matches_no_class_is_refused():
    with pytest.raises(ValueError, match=r"not in class_weight.*'hihg'"):
        SGDClassifier(class_weight={"hihg": 3}).fit(X, WORDS)


def test_too_few_rows_for_early_stopping_name_the_cure():
    with pytest.raises(ValueError, match=r"'rare' has only 1.*early_stopping=False"):
        SGDClassifier(early_stopping=True).fit(X, [*WORDS[1:], "rare"])
    with pytest.raises(ValueError, match="Change validation_fraction"):
        SGDClassifier(early_stopping=True, validation_fraction=0.01).fit(X, WORDS)


@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.parametrize(("model", "values"), [(SGDClassifier, "ab"), (SGDRegressor, [1.0, 2.0])])
def test_a_null_in_an_arrow_dictionary_is_refused(model, values, as_table):
    column = pa.chunked_array([pa.array([*values, None]).dictionary_encode()])
    with pytest.raises(ValueError, match="missing"):
        model().fit(np.eye(3), pa.table({"y": column}) if as_table else column)


def test_a_class_for_each_row_is_objected_to():
    rows = np.arange(2000.0)[:, None]
    with pytest.raises(ValueError, match=r"2,000 classes in 2,000 rows.*SGDRegressor"):
        SGDClassifier().fit(rows, np.arange(2000))
    with pytest.warns(UserWarning, match="30 classes in 30 rows"):
        SGDClassifier("log_loss", alpha=1.0).fit(rows[:30], np.arange(30))
