"""Data as people hold it."""

import datetime
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from support import learned_state, parameters_of, raw_table

from fastsgd import SGDRegressor

generator = np.random.default_rng(0)
X = np.column_stack([generator.integers(0, 90, (60, 2)), generator.random(60) < 0.5]).astype(float)
y = X @ [1, -2, 30] + generator.normal(size=60)
COLUMNS = dict(zip("abc", X.T, strict=True))


def read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


def unsorted_with_duplicates(X):
    data, indices = np.tile(X[:, ::-1] / 2, 2).ravel(), np.tile([2, 1, 0], 2 * len(X))
    return sp.csr_matrix((data, indices, np.arange(0, data.size + 1, 6)), X.shape)


FORMS = {
    "list": np.ndarray.tolist,
    "Fortran": np.asfortranarray,
    "strided": lambda X: X.repeat(2, axis=1)[:, ::2],
    "read-only": read_only,
    "uint8": np.uint8,
    "float32": np.float32,
    "big-endian": lambda X: X.astype(">f8"),
    "object": lambda X: X.astype(object),
    "pandas": lambda X: pd.DataFrame(COLUMNS).astype({"a": int, "c": bool}),
    "nullable": lambda X: pd.DataFrame(COLUMNS).astype(
        {"a": "Int8", "b": "Float32", "c": "boolean"}
    ),
    "arrow-backed": lambda X: pd.DataFrame(COLUMNS).astype("int64[pyarrow]"),
    "polars": lambda X: pl.DataFrame(COLUMNS).cast({"a": pl.UInt8, "c": pl.Boolean}),
    "pyarrow": lambda X: pa.table(COLUMNS),
    "duplicates": unsorted_with_duplicates,
    "integer CSR": lambda X: sp.csr_array(X.astype(int)),
    **{form: getattr(sp, f"{form}_array") for form in ("csc", "coo", "lil", "dok", "bsr")},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_same_model_as_a_clean_array(form, method):
    clean, table = getattr(SGDRegressor(), method)(X, y), FORMS[form](X)
    model = getattr(SGDRegressor(), method)(table, y)
    assert_allclose(parameters_of(model), parameters_of(clean), rtol=1e-9)
    assert_allclose(model.predict(table), clean.predict(X), rtol=1e-9)
    assert model.coef_.dtype == np.float64


@pytest.mark.parametrize(
    "targets",
    [y[:, None], y.tolist(), pd.DataFrame(y), pd.Series(y, dtype="Float64"), pl.Series(y)],
)
def test_forms_of_y(targets):
    assert_allclose(SGDRegressor().fit(X, targets).predict(X), SGDRegressor().fit(X, y).predict(X))


def test_the_callers_arrays_are_left_alone():
    table, start = unsorted_with_duplicates(X), np.ones(3)
    SGDRegressor().fit(table, read_only(y), start, sample_weight=read_only(np.arange(60.0)))
    assert_array_equal(table.indices, unsorted_with_duplicates(X).indices)
    assert_array_equal(start, 1)


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["x", "y"] * 30, "'extra'.*OneHotEncoder"),
        ([datetime.datetime(2020, 1, 1)] * 60, "'extra'.*Convert it to numbers"),
        ([None] + [1] * 59, "missing value.*'extra'.*SimpleImputer"),
        ([None] + [True] * 59, "missing value.*'extra'"),
    ],
)
def test_a_bad_column_is_named_with_its_cure(library, values, message):
    with pytest.raises(ValueError, match=message):
        SGDRegressor().fit(library.DataFrame({**COLUMNS, "extra": values}), y)


@pytest.mark.parametrize(
    ("column", "message"),
    [(pd.Categorical([1, 2] * 30), "OneHotEncoder"), (pd.array([None] + [1] * 59), "missing")],
)
def test_categories_and_nullable_gaps(column, message):
    with pytest.raises(ValueError, match=rf"(?=.*'extra').*{message}"):
        SGDRegressor().fit(pd.DataFrame({**COLUMNS, "extra": column}), y)


def spoiled(values, value):
    values = values.copy()
    values.flat[4] = value
    return values


@pytest.mark.parametrize("options", [{}, {"loss": "huber"}, {"eta0": 1e-5, "tol": None}])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": spoiled(X, np.nan)}, "NaN.* column 1"),
        ({"X": spoiled(X, np.nan), "sample_weight": np.arange(60) > 5}, "NaN.* column 1"),
        ({"X": sp.csr_array(spoiled(X, -np.inf))}, "infinity in column 1"),
        ({"X": X[:0], "y": y[:0]}, "0 sample"),
        ({"X": X[:, 0]}, "2D array"),
        ({"X": X + 1j}, "Complex"),
        ({"X": np.ma.masked_greater(X, 80)}, "masked"),
        ({"y": spoiled(y, np.nan)}, "y contains NaN"),
        ({"y": y[1:]}, "60 rows and y has 59"),
        ({"sample_weight": spoiled(np.ones(60), -1)}, "Negative"),
        ({"sample_weight": np.zeros(60)}, "non-zero"),
        ({"sample_weight": np.ones(3)}, "shape"),
        ({"coef_init": np.ones(2)}, "coef_init"),
    ],
)
def test_bad_input_is_named_and_leaves_the_model(options, change, message):
    model = SGDRegressor(**options, max_iter=50).fit(X[:, :2], y)
    before = learned_state(model)
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": X, "y": y} | change)
    assert learned_state(model) == before


@pytest.mark.parametrize("n_rows", [2, 6000])
def test_predict_checks_its_input(n_rows):
    model, rows = SGDRegressor().fit(X, y), np.ones((n_rows, 3))
    with pytest.raises(ValueError, match="NaN"):
        model.predict(spoiled(rows, np.nan))
    with pytest.raises(ValueError, match="2 features"):
        model.predict(rows[:, :2])


def test_feature_names_are_checked():
    model = SGDRegressor().fit(pd.DataFrame(COLUMNS), y)
    with pytest.raises(ValueError, match="same order"):
        model.partial_fit(pd.DataFrame(COLUMNS)[["c", "b", "a"]], y)
    with pytest.warns(UserWarning, match="feature names"):
        model.predict(X[:1])


def test_a_read_only_memory_map_is_not_copied(tmp_path):
    table, targets = raw_table(150_000, 40)
    np.save(tmp_path / "X.npy", table)
    expected = SGDRegressor(random_state=0).fit(table, targets)
    tracemalloc.start()
    model = SGDRegressor(random_state=0).fit(np.load(tmp_path / "X.npy", mmap_mode="r"), targets)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 3
    assert_array_equal(model.coef_, expected.coef_)
