"""Data as people hold it."""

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
from fastsgd._input.reader import read_features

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


class LabelledArray:
    """Like those of xarray, it has the methods of a Dask collection even when it is in memory."""

    def __init__(self, values):
        self.values, self.shape = values, values.shape

    def __array__(self, dtype=None, copy=None):
        return self.values

    def __dask_graph__(self):
        return None


FORMS = {
    "list": np.ndarray.tolist,
    "labelled array": LabelledArray,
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
    "record batch": lambda X: pa.record_batch(COLUMNS),
    "sparse frame": lambda X: pd.DataFrame(COLUMNS).astype(
        {"a": "Sparse[float]", "b": pd.SparseDtype(int, int(X[0, 1])), "c": "Sparse[bool]"}
    ),
    "partly sparse frame": lambda X: pd.DataFrame(COLUMNS).astype(
        {"a": "Int8", "c": "Sparse[int]"}
    ),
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
        ([b"x", b"y"] * 30, "'extra'.*text or a category"),
        ([1.0, np.inf] * 30, "infinity in column 'extra'"),
        ([None, np.inf] * 30, "infinity in column 'extra'"),
    ],
)
def test_a_bad_column_is_named_with_its_cure(library, values, message):
    with pytest.raises(ValueError, match=message):
        SGDRegressor().fit(library.DataFrame({**COLUMNS, "extra": values}), y)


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


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16", "float16", "int32"])
def test_types_that_float32_holds_become_float32(dtype):
    narrow, expected = X.astype(dtype), np.float64 if dtype == "int32" else np.float32
    tables = [narrow, narrow.view(np.memmap), pd.DataFrame(narrow)]
    if dtype != "float16":
        tables += [
            sp.coo_array(narrow),
            pl.DataFrame(narrow),
            pd.DataFrame(narrow).convert_dtypes(),
        ]
        tables.append(pd.DataFrame(narrow).astype(pd.SparseDtype(dtype)))
    for table in tables:
        matrix = read_features(table)
        assert matrix.dtype == expected
        assert_array_equal(matrix.toarray() if sp.issparse(matrix) else matrix, narrow)


def test_sparse_columns_stay_sparse_beside_dense_ones():
    dummies = pd.get_dummies(np.arange(60) % 20, prefix="level", sparse=True)
    matrix = read_features(pd.concat([pd.DataFrame(COLUMNS), dummies], axis=1))
    assert (matrix.format, matrix.nnz) == ("csr", np.count_nonzero(X) + 60)
    assert_array_equal(matrix.toarray(), np.c_[X, np.tile(np.eye(20), (3, 1))])


@pytest.mark.parametrize(
    ("values", "message"),
    [([np.nan] + [1.0] * 59, "missing value.*'extra'"), (["x", "y"] * 30, "'extra'.*category")],
)
def test_a_bad_sparse_column_is_named(values, message):
    with pytest.raises(ValueError, match=message):
        SGDRegressor().fit(pd.DataFrame({**COLUMNS, "extra": pd.arrays.SparseArray(values)}), y)


SECONDS = np.array([None, *range(59)], "m8[s]")


@pytest.mark.parametrize(
    "times",
    [
        SECONDS,
        list(SECONDS),
        pd.Series(SECONDS),
        pd.DataFrame({"wait": SECONDS}),
        pd.Series(np.datetime64("2020-01-01") + SECONDS).dt.tz_localize("UTC"),
        pa.array(SECONDS),
    ],
)
def test_a_missing_time_is_refused(times):
    with pytest.raises(ValueError, match=r"y contains NaN \(a missing value"):
        SGDRegressor().fit(X, times)
    with pytest.raises(ValueError, match=r"sample_weight contains NaN \(a missing value"):
        SGDRegressor().fit(X, y, sample_weight=times)


def test_a_missing_time_in_x_is_refused():
    with pytest.raises(ValueError, match=r"missing value.*column 0"):
        SGDRegressor().fit(SECONDS[:, None], y)


def test_a_lazy_frame_is_refused_with_its_cure():
    model = SGDRegressor().fit(X, y)
    with pytest.raises(TypeError, match="collect"):
        model.predict(pl.LazyFrame(COLUMNS))
    with pytest.raises(TypeError, match="collect"):
        model.fit(X, pl.LazyFrame({"y": y}))


@pytest.mark.parametrize(
    "table",
    [
        lambda order: pd.DataFrame(X)[order],
        lambda order: pd.DataFrame(X, columns=pd.MultiIndex.from_arrays([[*"xxy"], [*"abc"]])).iloc[
            :, order
        ],
        lambda order: pa.record_batch(COLUMNS).select(order),
        lambda order: pa.table(COLUMNS).select(order),
        lambda order: pl.DataFrame(COLUMNS)[:, order],
    ],
)
def test_reordered_columns_are_refused_whatever_their_names(table):
    model = SGDRegressor().fit(table([0, 1, 2]), y)
    assert model.score(table([0, 1, 2]), y) > 0.99
    with pytest.raises(ValueError, match="same order"):
        model.predict(table([0, 2, 1]))
    with pytest.raises(ValueError, match="same order"):
        model.fit_stream(lambda: [(table([0, 1, 2]), y), (table([0, 2, 1]), y)])
    assert model.fit(table([0, 2, 1]), y).score(table([0, 2, 1]), y) > 0.99


def test_other_column_numbers_warn_and_reordered_targets_are_refused():
    targets = pd.DataFrame({"up": y, "down": -y})
    model = SGDRegressor().fit(pd.DataFrame(X), targets)
    with pytest.warns(UserWarning, match="column 1 where it had 0"):
        model.predict(pd.DataFrame(X, columns=[1, 2, 3]))
    with pytest.raises(ValueError, match="y has the column down"):
        model.partial_fit(pd.DataFrame(X), targets[["down", "up"]])


@pytest.mark.filterwarnings("error")
def test_an_index_in_another_order_warns():
    frame, targets = pd.DataFrame(COLUMNS), pd.Series(y)
    with pytest.warns(UserWarning, match=r"y\.loc\[X\.index\]"):
        SGDRegressor().fit(frame, targets.sort_values())
    with pytest.warns(UserWarning, match="sample_weight has the index of y"):
        SGDRegressor().fit(X, targets, sample_weight=targets.abs()[::-1])
    SGDRegressor().fit(frame[::-1], targets[::-1])
    SGDRegressor().fit(frame[5:], pd.Series(y[5:]))
