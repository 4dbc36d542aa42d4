import threading

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from support import assert_optimal, chunks, learned_state, one_hot_table, plain_table, raw_table

from benchmarks.oracles import Task
from benchmarks.robustness import estimator_for
from fastsgd import SGDClassifier, SGDRegressor


@pytest.mark.parametrize("loss", ["squared_error", "poisson", "log_loss", "hinge", "quantile"])
@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
def test_sorted_weighted_chunks_reach_the_optimum(loss, layout):
    X, y = raw_table(1500, loss=loss)
    X, y, weights = X[np.argsort(y)], np.sort(y), (np.arange(1500) // 200 % 3).astype(float)
    task, parts = Task(X, y, loss, 1e-3, weights=weights), chunks(layout(X), y, weights, size=200)
    parts.insert(2, (X[:0], y[:0]))
    assert_optimal(task, estimator_for(task, random_state=0).fit_stream(lambda: parts))


def test_many_columns_in_sorted_chunks():
    X, y = one_hot_table(30_000, 1200)
    parts = chunks(X[np.argsort(y)], np.sort(y), size=2500)
    streamed = SGDRegressor(random_state=0).fit_stream(lambda: parts).history_["objective"][-1]
    whole = SGDRegressor(tol=1e-8, random_state=0).fit(X, y).history_["objective"][-1]
    assert streamed == pytest.approx(whole, rel=2e-4)


def test_a_schedule_sees_the_stream_as_one_table():
    X, y = plain_table()
    model = SGDRegressor(eta0=0.05, shuffle=False, tol=None, max_iter=3)
    assert_allclose(model.fit_stream(lambda: chunks(X, y, size=25)).coef_, model.fit(X, y).coef_)


def test_classes_are_collected_from_all_chunks():
    X, y = raw_table()
    X, labels = X[np.argsort(y)], np.repeat(["low", "middle", "very high"], [100, 200, 100])
    model = SGDClassifier("log_loss", class_weight="balanced", tol=1e-10)
    streamed = model.fit_stream(lambda: chunks(X, labels, size=50)).predict_proba(X)
    assert_allclose(streamed, model.fit(X, labels).predict_proba(X), atol=1e-4)


def test_a_source_may_refill_its_buffers_and_is_read_on_another_thread():
    X, y = raw_table()
    readers = set()

    def source():
        buffers = np.empty((50, 6)), np.empty(50)
        for buffers[0][:], buffers[1][:] in chunks(X, y, size=50):
            readers.add(threading.get_ident())
            yield buffers

    assert_optimal(Task(X, y), SGDRegressor().fit_stream(source))
    assert threading.get_ident() not in readers


def test_faulty_sources_raise_and_leave_the_model():
    X, y = raw_table()
    model, once = SGDRegressor().fit(X, y), iter(chunks(X, y, size=50))
    before = learned_state(model)

    def failing():
        yield X[:, :2], y
        raise OSError("disk gone")

    for source, message in (
        (lambda: once, "was empty on a later one"),
        (list, "source is empty"),
        (lambda: [(X, y), (X[:, :3], y)], "3 features"),
        (lambda: [(X, y), (X * np.nan, y)], "NaN"),
        (lambda: [X], "must be a tuple"),
        ([(X, y)], "lambda: chunks"),
        (failing, "disk gone"),
    ):
        with pytest.raises((ValueError, TypeError, OSError), match=message):
            model.fit_stream(source)
        assert learned_state(model) == before
