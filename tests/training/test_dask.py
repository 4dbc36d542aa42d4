import os
import signal
from itertools import pairwise

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal
from support import assert_optimal, one_hot_table, plain_table, raw_table

from benchmarks.oracles import Task
from benchmarks.robustness import estimator_for
from fastsgd import SGDClassifier, SGDRegressor

UNEVEN = 700, 0, 1, 299, 500


def partitioned(*arrays, sizes=UNEVEN):
    return [da.from_array(array, (sizes, *array.shape[1:]), asarray=False) for array in arrays]


def sorted_task(loss):
    X, y = raw_table(1500, loss=loss)
    return Task(X[np.argsort(y)], np.sort(y), loss)


@pytest.mark.parametrize("loss", ["squared_error", "poisson", "log_loss", "hinge"])
def test_uneven_empty_and_sorted_partitions(loss):
    task = sorted_task(loss)
    assert_optimal(task, estimator_for(task).fit(*partitioned(task.X, task.y)))


def test_wide_sparse_partitions():
    X, y = one_hot_table(20_000, 1200)
    parts = partitioned(sp.csr_matrix(X[np.argsort(y)]), np.sort(y), sizes=5000)
    with dask.config.set(scheduler="synchronous"):
        model = SGDRegressor(random_state=0).fit(*parts)
    whole = SGDRegressor(tol=1e-8, random_state=0).fit(X, y)
    assert model.history_["objective"][-1] == pytest.approx(whole.history_["objective"][-1], 2e-4)
    assert_allclose(model.predict(parts[0]).compute(), model.predict(X[np.argsort(y)]))


def test_frames_predict_and_score():
    X, y = raw_table()
    frame = pd.DataFrame(X, columns=list("abcdef"))
    frame = frame.assign(y=y, label=np.where(y > 50, "up", "down"))
    lazy, frame = dd.from_pandas(frame, npartitions=5).query("index > 90"), frame[91:]
    for model, target in ((SGDRegressor(), "y"), (SGDClassifier("log_loss"), "label")):
        given, known = ((table[list("abcdef")], table[target]) for table in (lazy, frame))
        model.fit(*given)
        assert list(model.feature_names_in_) == list("abcdef")
        expected = pytest.approx(model.predict(known[0]).tolist())
        assert model.predict(given[0]).compute().tolist() == expected
        assert model.score(*given) == pytest.approx(model.score(*known))
        assert model.score(*known) > 0.8


@pytest.mark.parametrize("shuffled", [False, True])
def test_columns_of_a_parquet_table_stay_together(tmp_path, shuffled):
    X, y = raw_table()
    frame = pd.DataFrame(X, columns=list("abcdef")).assign(y=y, key=np.arange(len(y)) % 7)
    frame.to_parquet(tmp_path / "table.parquet", row_group_size=45)
    lazy = dd.read_parquet(tmp_path / "table.parquet", split_row_groups=True)
    lazy = lazy.shuffle("key") if shuffled else lazy
    model = SGDRegressor(alpha=1e-4).fit(lazy[list("abcdef")], lazy["y"])
    assert_optimal(Task(X, y), model)
    assert model.predict(lazy[list("abcdef")]).npartitions == lazy.npartitions


def test_split_columns_and_targets_in_other_chunks():
    X, y = raw_table()
    weights = np.arange(400.0)
    model = SGDRegressor(alpha=1e-4).fit(
        da.from_array(X, (90, 2)), da.from_array(y, 70), None, None, weights
    )
    assert_optimal(Task(X, y, weights=weights), model)


def test_a_schedule_averages_the_partitions():
    X, y = plain_table(1500)
    model = SGDRegressor(eta0=0.05, random_state=0, tol=None, max_iter=10)
    assert_optimal(Task(X, y), model.fit(*partitioned(X, y)), 0.05)


def test_faults_are_named():
    X, y = raw_table(1500)
    with pytest.raises(ValueError, match="1500 rows, but y has 1499"):
        SGDRegressor().fit(*partitioned(X), y[1:])
    X[-1, 2] = np.nan
    with pytest.raises(ValueError, match=r"NaN.*column 2"):
        SGDRegressor().fit(*partitioned(X, y))


def test_a_cluster_gives_the_same_bits_even_if_a_worker_is_killed(monkeypatch):
    from fastsgd._input.dask_source import DaskSource

    task = sorted_task("poisson")
    data, model = partitioned(task.X, task.y), estimator_for(task, random_state=0)
    expected = model.fit(*data).coef_
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster) as client:
        assert_array_equal(model.fit(*data).coef_, expected)
        check_merged_rows_stay_in_step()
        victim, total, rounds = min(client.run(os.getpid).values()), DaskSource.total, []

        def total_with_a_death(source, *arguments):
            rounds.append(client.has_what())
            if len(rounds) == 4:
                os.kill(victim, signal.SIGKILL)
            return total(source, *arguments)

        monkeypatch.setattr(DaskSource, "total", total_with_a_death)
        assert_array_equal(model.fit(*data).coef_, expected)
        assert len(rounds) > 4
        assert all(rounds[3].values())  # Both workers held partitions.
        assert victim not in client.run(os.getpid).values()


def cut(table, *edges):
    pieces = [table.iloc[start:stop] for start, stop in pairwise([0, *edges, len(table)])]
    return dd.from_delayed(list(map(dask.delayed, pieces)), meta=table.iloc[:0])


@pytest.mark.parametrize("edges", [(100, 100, 390), (0, 150, 400), (7,), (99, 100, 101, 102)])
def test_frames_cut_at_other_rows(edges):
    X, y = raw_table()
    weights = np.arange(400.0)
    lazy_y, lazy_weights = cut(pd.Series(y), *edges), cut(pd.Series(weights), 1, 2, 3)
    model = SGDRegressor(alpha=1e-4).fit(
        cut(pd.DataFrame(X), 150, 150, 300), lazy_y, None, None, lazy_weights
    )
    assert_optimal(Task(X, y, weights=weights), model)


def test_an_array_beside_a_parquet_series(tmp_path):
    X, y = raw_table()
    ids = pd.array(2**60 + (y > 50), "Int64")
    table = pd.DataFrame(X, columns=list("abcdef")).assign(y=y, id=ids)
    table.to_parquet(tmp_path / "table.parquet", row_group_size=45)
    lazy = dd.read_parquet(tmp_path / "table.parquet", split_row_groups=True)
    assert_optimal(Task(X, y), SGDRegressor(alpha=1e-4).fit(da.from_array(X, (70, 6)), lazy["y"]))
    assert_optimal(
        Task(X, y), SGDRegressor(alpha=1e-4).fit(lazy[list("abcdef")], da.from_array(y, 70))
    )
    model = SGDClassifier("log_loss").fit(da.from_array(X, (70, 6)), lazy["id"])
    assert model.classes_.tolist() == [2**60, 2**60 + 1]


def test_one_dimensional_x_is_refused_with_its_cure():
    y = np.arange(10.0)
    with pytest.raises(ValueError, match=r"X\[:, None\]"):
        SGDRegressor().fit(da.from_array(y), y)
    with pytest.raises(ValueError, match="to_frame"):
        SGDRegressor().fit(y[:, None], y).predict(dd.from_pandas(pd.Series(y), 2))


def merged_frame():
    frame = pd.DataFrame({"key": np.arange(300) % 50, "x": np.sin(np.arange(300))})
    other = dd.from_pandas(pd.DataFrame({"key": np.arange(50), "other": 1.0}), npartitions=3)
    lazy = dd.from_pandas(frame.assign(y=3 * frame["x"]), npartitions=3)
    return lazy.merge(other, on="key", broadcast=False)


def check_merged_rows_stay_in_step():
    merged = merged_frame()
    model = SGDRegressor(penalty=None).fit(merged[["x"]], merged["y"])
    assert_allclose(model.coef_, [3], rtol=1e-3)
    scored = merged.assign(predicted=model.predict(merged[["x"]])).compute()
    assert_allclose(scored["predicted"], scored["y"], atol=1e-2)
    for X, y in [(merged[["x"]].values, merged["y"].values), (merged[["x"]], np.ones(300))]:
        with pytest.raises(ValueError, match=r"cannot be paired.*one Dask frame"):
            model.fit(X, y)


@pytest.mark.parametrize("method", ["disk", "tasks"])
def test_rows_of_a_merge_stay_in_step_or_are_refused(method):
    with dask.config.set({"dataframe.shuffle.method": method, "scheduler": "synchronous"}):
        check_merged_rows_stay_in_step()


def test_arrays_and_rows_in_memory_are_not_paired_with_what_dask_sorted():
    frame = pd.DataFrame({"x": np.arange(40.0), "y": np.arange(40.0)}, np.arange(40) * 7 % 40)
    lazy, model = dd.from_pandas(frame, 2), SGDRegressor().fit(frame[["x"]], frame["y"])
    for X, y in [
        (lazy[["x"]].values, frame["y"].to_numpy()),
        (lazy[["x"]].to_dask_array(lengths=True), frame["y"]),
        (frame[["x"]], lazy["y"]),
        (frame[["x"]], lazy["y"].values),
        (lazy.shuffle("x")[["x"]].compute(), lazy.shuffle("x")["y"]),
    ]:
        for method in SGDRegressor().fit, model.score:
            with pytest.raises(ValueError, match=r"cannot be paired|different indexes"):
                method(X, y)
    for rows, sort in (frame, False), (frame.reset_index(drop=True), True):
        lazy = dd.from_pandas(rows, 2, sort=sort)
        assert model.score(rows[["x"]], lazy["y"]) > 0.999
        assert SGDRegressor().fit(lazy[["x"]].values, rows["y"]).coef_ == pytest.approx([1], 1e-2)


def test_targets_in_the_order_before_dask_sorted_x_are_refused():
    frame = pd.DataFrame({"x": np.arange(40.0), "y": np.arange(40.0)}).sample(
        frac=1, random_state=0
    )
    X, y = dd.from_pandas(frame[["x"]], 2), frame["y"].to_numpy()
    for targets, message in [
        (frame["y"], "indexes"),
        (y, "sort=False"),
        (da.from_array(y), "sort=F"),
    ]:
        with pytest.raises(ValueError, match=message):
            SGDRegressor().fit(X, targets)
    lazy = dd.from_pandas(frame, 2)
    for pair in [(dd.from_pandas(frame[["x"]], 2, sort=False), y), (lazy[["x"]], lazy["y"].values)]:
        assert_allclose(SGDRegressor(penalty=None).fit(*pair).coef_, [1], rtol=1e-3)
