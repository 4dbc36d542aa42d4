"""`to_sklearn`, and from there ONNX."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from support import skl2onnx_or_skip

from fastsgd import SGDClassifier, SGDRegressor

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

generator = np.random.default_rng(0)
N = 300
X = generator.normal(size=(N, 3)).astype(np.float32)
SHOPS = generator.choice(np.array(["north", "east", None, "west"]), N)
FLOORS = generator.integers(0, 3, N)
FRAME = pd.DataFrame(
    {"a": X[:, 0], "shop": SHOPS, "b": X[:, 1], "floor": pd.Categorical(FLOORS, [2, 0, 1])}
)
y = X[:, 0] - X[:, 1] / 2 + (SHOPS == "east") - pd.isna(SHOPS) + FLOORS / 2 + X[:, 2] / 3
THREE = np.array(["low", "mid", "high"])[np.digitize(y, [0, 1])]
CASES = {
    "squares": (SGDRegressor(), y),
    "two outputs": (SGDRegressor(), np.c_[y, -y]),
    "poisson": (SGDRegressor("poisson"), np.exp(y / 2)),
    "gamma": (SGDRegressor("gamma"), np.exp(y / 2)),
    "tweedie, two outputs": (SGDRegressor("tweedie"), np.exp(np.c_[y, -y] / 2)),
    "binary": (SGDClassifier("log_loss"), (y > 0).astype(int)),
    "binary hinge": (SGDClassifier(), THREE == "low"),
    "one against the rest": (SGDClassifier("log_loss"), THREE),
    "modified huber": (SGDClassifier("modified_huber"), THREE),
    "multinomial": (SGDClassifier("multinomial"), THREE),
}


def fitted(case, table):
    model, targets = CASES[case]
    return clone(model).set_params(alpha=0.01, random_state=0).fit(table, targets)


def with_unseen_level(table):
    return table if table is X else table.assign(shop=table["shop"].replace("west", "south"))


@pytest.mark.parametrize("table", [X, FRAME], ids=["array", "categories"])
@pytest.mark.parametrize("case", CASES)
def test_plain_objects_predict_the_same(case, table):
    model, table = fitted(case, table), with_unseen_level(table)
    data = pickle.dumps(model.to_sklearn())
    assert b"fastsgd" not in data
    plain = pickle.loads(data)
    if is_classifier(model):
        assert_array_equal(plain.predict(table), model.predict(table))
        assert hasattr(plain, "predict_proba") == hasattr(model, "predict_proba")
    for method in ("decision_function", "predict_proba") if is_classifier(model) else ["predict"]:
        if hasattr(model, method):
            assert_allclose(
                getattr(plain, method)(table), getattr(model, method)(table), atol=1e-12
            )


@pytest.mark.parametrize("table", [X, FRAME], ids=["array", "categories"])
@pytest.mark.parametrize("case", CASES)
def test_onnxruntime_predicts_the_same(case, table):
    skl2onnx, runtime = skl2onnx_or_skip(), pytest.importorskip("onnxruntime")
    model, table = fitted(case, table), with_unseen_level(table)
    if table is X:
        inputs, example = {"X": X}, X[:1]
    else:
        example = table.astype({"floor": np.int64, "shop": object})
        inputs = {name: example[[name]].to_numpy() for name in example}
    options = {"zipmap": False} if is_classifier(model) else None
    graph = skl2onnx.to_onnx(model.to_sklearn(), example, options=options)
    session = runtime.InferenceSession(
        graph.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    outputs, expected = session.run(None, inputs), model.predict(table)
    if not is_classifier(model):
        assert_allclose(outputs[0].reshape(expected.shape), expected, rtol=1e-5, atol=1e-5)
        return
    assert_array_equal(outputs[0], expected)
    if case == "modified huber":
        assert_allclose(outputs[1], model.decision_function(table), atol=1e-5)
    elif hasattr(model, "predict_proba"):
        assert_allclose(outputs[1], model.predict_proba(table), atol=1e-5)


WORDS = {"a": X[:, 0], "shop": SHOPS.tolist()}


@pytest.mark.parametrize(
    "frame",
    [
        pl.DataFrame(WORDS),
        pl.DataFrame(WORDS).cast({"shop": pl.Categorical}),
        pytest.param(
            pa.table(WORDS),
            marks=pytest.mark.skipif(
                sklearn.__version__.startswith("1.6."), reason="it cannot index Arrow tables"
            ),
        ),
        pd.DataFrame(WORDS).astype({"shop": "category"}),
        pd.DataFrame(WORDS).convert_dtypes().mask(np.eye(N, 2, dtype=bool)),
        pd.DataFrame({"flag": pd.Categorical(FLOORS > 0), "on": FLOORS > 1, "n": FLOORS}),
        pd.DataFrame(WORDS).astype({"shop": "string"}),
        pd.DataFrame({"shop": pd.Series(SHOPS, dtype=object)}),
        pd.DataFrame({"floor": pd.Categorical(FLOORS, [0, 1, 2]).remove_categories(0)}),
        FRAME.set_axis([3, 2, 1, 0], axis=1),
        FRAME[["a", "b"]],
    ],
)
def test_each_kind_of_frame(frame):
    model = fitted("squares", frame).sparsify()
    assert_allclose(model.to_sklearn().predict(frame), model.predict(frame), atol=1e-12)


@pytest.mark.parametrize("columns", [["a", "b"], ["a", "shop", "b", "blank"]])
def test_gaps_are_exported(columns):
    frame = FRAME.assign(a=FRAME["a"].mask(FLOORS == 1), blank=np.nan)[columns]
    model, rows = fitted("squares", frame), frame.assign(b=frame["b"].mask(X[:, 2] > 1))
    with sklearn.config_context(transform_output="pandas"):
        plain = model.to_sklearn()
        assert_allclose(plain.predict(rows), model.predict(rows), atol=1e-6)
    assert len(plain[0].get_feature_names_out()) == len(plain[1].coef_)
    skl2onnx, runtime = skl2onnx_or_skip(), pytest.importorskip("onnxruntime")
    rows = rows.assign(
        **{name: rows[name].astype(object).fillna("") for name in columns[1::2] if name != "b"}
    )
    session = runtime.InferenceSession(skl2onnx.to_onnx(plain, rows).SerializeToString())
    (predictions,) = session.run(None, {name: rows[[name]].to_numpy() for name in rows})
    assert_allclose(predictions.ravel(), model.predict(rows), atol=1e-5)


@pytest.mark.parametrize(
    "cells", [["  OSLO ", "åre", "ÅRE", "new  york", "A ", "a", "x"], [" ", ""]]
)
def test_onnx_reads_other_spellings_as_the_model_does(cells):
    skl2onnx, runtime = skl2onnx_or_skip(), pytest.importorskip("onnxruntime")
    towns = pd.DataFrame({"town": ["Oslo", "Åre", "New  York", "a", "A", None]})
    model, rows = (
        SGDRegressor(alpha=1e-4).fit(towns, np.arange(6) ** 2),
        pd.DataFrame({"town": cells}),
    )
    plain = model.to_sklearn()
    for export, given in (plain, rows), (pickle.loads(pickle.dumps(plain)), towns.fillna("")):
        session = runtime.InferenceSession(skl2onnx.to_onnx(export, given).SerializeToString())
        (predictions,) = session.run(None, {"town": given.to_numpy()})
        assert_allclose(predictions.ravel(), model.predict(given), atol=1e-5)


@pytest.mark.parametrize(
    ("levels", "cells"),
    [
        ([0.1, 0.5, 1, np.nan], np.float32([0.5, np.nan, 0.1, 1, 1.5])),
        ([False, True], np.array([True, False])),
        (["02134", "11", "x"], np.array([11, 2134, 5])),
    ],
)
def test_onnx_finds_levels_that_come_as_numbers(levels, cells):
    skl2onnx, runtime = skl2onnx_or_skip(), pytest.importorskip("onnxruntime")
    table = pd.DataFrame({"code": pd.Categorical(levels), "blank": np.nan})
    model = SGDRegressor(alpha=1e-4).fit(table, np.arange(len(levels)) ** 2)
    rows = pd.DataFrame({"code": cells, "blank": np.nan})
    graph = skl2onnx.to_onnx(model.to_sklearn(), rows)
    session = runtime.InferenceSession(graph.SerializeToString())
    (predictions,) = session.run(None, {name: rows[[name]].to_numpy() for name in rows})
    assert_allclose(predictions.ravel(), model.predict(rows), atol=1e-5)


def test_a_value_in_a_column_that_had_none_changes_nothing():
    frame = FRAME[["a"]].assign(note=None)
    model = SGDRegressor(fit_intercept=False).fit(frame, y + 100)
    for predictor in model, model.to_sklearn():
        assert_allclose(predictor.predict(frame.assign(note="late")), model.predict(frame))


def test_what_cannot_be_exported_is_refused():
    with pytest.raises(NotFittedError):
        SGDRegressor().to_sklearn()
    with pytest.raises(ValueError, match=r"'a'.*Convert the column to text"):
        fitted("squares", FRAME.assign(a=pd.cut(FRAME["a"], 3))).to_sklearn()
    with pytest.raises(ValueError, match="'a' holds dates"):
        fitted("squares", FRAME.assign(a=np.arange(N).astype("M8[D]"))).to_sklearn()
    with pytest.raises(ValueError, match="'shop' interacts with 'floor'"):
        SGDRegressor(interactions="pairs").fit(FRAME, y).to_sklearn()
