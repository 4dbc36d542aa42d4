"""Long tables that are stored by column are read where they lie."""

import copy
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import raw_table

from fastsgd import SGDClassifier, SGDRegressor
from fastsgd._design import column_design, column_matrix
from fastsgd._design.column_matrix import ColumnMatrix
from fastsgd._input.reader import read_features

generator = np.random.default_rng(0)
N = 1500
COLUMNS = {
    "a": generator.normal(1e3, 1, N),
    "b": generator.integers(-100, 100, N, np.int8),
    "c": generator.random(N) < 0.5,
    **dict(zip("defgh", generator.normal(size=(5, N)), strict=True)),
}
X = np.column_stack(list(COLUMNS.values()))
y = (X - X.mean(axis=0)) / X.std(axis=0) @ generator.normal(size=8) + generator.normal(size=N)


@pytest.fixture
def all_tables_are_long(monkeypatch):
    monkeypatch.setattr(column_matrix, "COPIED_ENTRIES", 0)
    monkeypatch.setattr(column_matrix, "rows_in_cache", lambda *_: 256)
    monkeypatch.setattr(column_design, "_PART_ENTRIES", 5000)


def ragged():
    """Each column is cut at other rows, and has an empty chunk."""
    cuts = ([7 * k, 7 * k, 900 + k] for k in range(len(COLUMNS)))
    return pa.table({n: pa.chunked_array(np.split(v, next(cuts))) for n, v in COLUMNS.items()})


FORMS = {
    "Fortran": lambda: np.asfortranarray(X),
    "backwards": lambda: X[::-1].copy()[::-1],
    "pandas": lambda: pd.DataFrame(COLUMNS),
    "every other row": lambda: pd.DataFrame({n: v.repeat(2) for n, v in COLUMNS.items()})[::2],
    "nullable": lambda: pd.DataFrame(COLUMNS).convert_dtypes(),
    "objects": lambda: pd.DataFrame(COLUMNS).astype({"a": object, "b": np.float16}),
    "arrow-backed": lambda: ragged().to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda: pl.from_arrow(ragged(), rechunk=False),
    "decimal": lambda: pl.DataFrame(COLUMNS).cast({"b": pl.Decimal(9, 2)}),
    "128 bits": lambda: pl.DataFrame(COLUMNS).cast({"b": getattr(pl, "Int128", pl.Int64)}),
    "pyarrow": ragged,
    "one type, in chunks": lambda: ragged().cast(pa.schema(dict.fromkeys(COLUMNS, pa.float64()))),
}


@pytest.mark.bounds
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.usefixtures("all_tables_are_long")
def test_rows_are_gathered_in_any_order(form):
    matrix = read_features(FORMS[form](), in_place=True)
    assert isinstance(matrix, ColumnMatrix)
    rows = np.random.default_rng(0).integers(N, size=700)
    assert_array_equal(matrix[rows], X[rows])
    matrix = copy.deepcopy(matrix)
    assert_array_equal(matrix, X)
    for row in (-1, N):
        with pytest.raises(IndexError):
            matrix[np.array([0, row])]


@pytest.mark.parametrize(
    ("model", "targets"),
    [
        (SGDRegressor(n_jobs=2), y),
        (SGDRegressor(penalty="l1", alpha=0.1), np.c_[y, -y]),
        (SGDRegressor(early_stopping=True), y),
        (SGDClassifier("hinge", alpha=0.1), y > 0),
        (SGDClassifier("multinomial"), np.digitize(y, [-2, -1, 0, 1])),
    ],
)
@pytest.mark.parametrize("form", ["pyarrow", "one type, in chunks"])
@pytest.mark.usefixtures("all_tables_are_long")
def test_the_model_is_that_of_the_array(model, targets, form):
    frame, weights = FORMS[form](), np.arange(N) % 3
    model.set_params(tol=1e-10, random_state=0)
    expected = copy.deepcopy(model.fit(X, targets, sample_weight=weights))
    model.fit(frame, targets, sample_weight=weights)
    assert_allclose(model.coef_, expected.coef_, atol=1e-4)
    assert_allclose(model.predict(frame), expected.predict(X), atol=1e-4)


@pytest.mark.usefixtures("all_tables_are_long")
def test_a_few_levels_among_many_numbers():
    frame = pd.DataFrame(
        {"kind": pd.Categorical.from_codes(np.arange(N) % 3 - 1, [*"xy"]), **COLUMNS}
    )
    matrix = read_features(frame, in_place=True)
    assert isinstance(matrix, ColumnMatrix)
    assert_array_equal(matrix, np.c_[np.eye(3)[np.arange(N) % 3 - 1], X])


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("value", [1.5, True])
@pytest.mark.usefixtures("all_tables_are_long")
def test_gaps_are_filled_where_they_lie(library, value):
    column = np.where(np.arange(N) % 7, value * (X[:, 4] > 0), np.nan)
    cells = [None if cell != cell else type(value)(cell) for cell in column]
    frame = library(COLUMNS | {"e": cells})
    filled = np.c_[
        X[:, :4], np.nan_to_num(column, nan=np.nanmean(column)), np.isnan(column), X[:, 5:]
    ]
    matrix = read_features(frame, in_place=True)
    assert isinstance(matrix, ColumnMatrix)
    assert_allclose(matrix, filled, rtol=1e-14)
    model, expected = (SGDRegressor(alpha=1e-4, tol=1e-14).fit(rows, y) for rows in (frame, filled))
    assert_allclose(model.predict(frame), expected.predict(filled), atol=1e-6)

    complete, filled = SGDRegressor().fit(library(COLUMNS), y), X.copy()
    filled[:, 4] = np.where(np.isnan(column), X[:, 4].mean(), column)
    assert_allclose(
        complete.predict(frame), filled @ complete.coef_ + complete.intercept_, atol=1e-9
    )


def test_a_long_frame_is_not_copied():
    table, targets = raw_table(400_000, 40)
    frame, expected = pd.DataFrame(table), SGDRegressor(random_state=0).fit(table, targets)
    SGDRegressor().fit(frame, targets)  # The compiler's memory is not the fit's.
    tracemalloc.start()
    predictions = SGDRegressor(random_state=0).fit(frame, targets).predict(frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 4
    assert_allclose(predictions, expected.predict(table), atol=1e-6 * targets.std())
