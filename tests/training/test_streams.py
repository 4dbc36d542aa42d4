import threading

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from support import (
    assert_optimal,
    chunks,
    learned_state,
    one_hot_table,
    plain_table,
    raw_table,
    run_python,
)

from benchmarks.oracles import Task
from benchmarks.robustness import estimator_for
from fastsgd import SGDClassifier, SGDRegressor
from fastsgd._design.blocks import Block, coalesced
from fastsgd._jit.matrices import as_matrix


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


def test_short_wide_chunks_are_summed_together():
    rng = np.random.default_rng(0)
    X = sp.random_array((600, 400), density=0.01, format="csr", random_state=rng)
    y, weights = X @ rng.standard_normal(400) + rng.standard_normal(600), np.ones(600)
    weights[100:110] = 3
    parts = chunks(X, y, size=10)
    parts[10], parts[30] = (*parts[10], weights[100:110]), (parts[30][0].toarray(), parts[30][1])
    task = Task(X, y, weights=weights)
    assert_optimal(task, estimator_for(task, random_state=0).fit_stream(lambda: parts))

    blocks = [Block(as_matrix(X), y, np.empty(0)) for X, y in chunks(X, y, size=10)]
    sizes = [block.X.nnz + len(block.y) for block in coalesced(blocks)]
    assert sum(sizes) == X.nnz + 600
    assert all(800 <= size < 900 for size in sizes[:-1])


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

    assert_optimal(Task(X, y), SGDRegressor(alpha=1e-4).fit_stream(source))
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


def with_entry(array, value):
    array = array.copy()
    array[(123, 0)[: array.ndim]] = value
    return array


CHANGES = {
    "an entry of the smallest column": lambda X, y: (with_entry(X, 0), y),
    "a target": lambda X, y: (X, with_entry(y, 50)),
    "the pairing": lambda X, y: (X, y[::-1]),
    "the pairing of one column": lambda X, y: (np.c_[X[::-1, 0], X[:, 1:]], y),
    "a weight": lambda X, y: (X, y, with_entry(np.ones(len(y)), 0)),
}


def changing(first, later):
    passes = iter([first])
    return lambda: chunks(*next(passes, later), size=100)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("layout", [np.float32, sp.csr_array])
def test_a_source_that_changes_is_refused(change, layout):
    X, y = raw_table()
    later, *rest = CHANGES[change](X, y)
    with pytest.raises(ValueError, match=r"other values.*partial_fit"):
        SGDRegressor().fit_stream(changing((layout(X), y), (layout(later), *rest)))


def test_a_later_nan_or_a_new_label_is_refused():
    X, y = raw_table()
    with pytest.raises(ValueError, match=r"NaN.*column 0"):
        SGDRegressor().fit_stream(changing((X, y), (with_entry(X, np.nan), y)))
    labels, model = np.resize(["a", "b", "c"], len(y)), SGDClassifier(class_weight="balanced")
    with pytest.raises(ValueError, match="other values"):
        model.fit_stream(changing((X, labels), (X, with_entry(labels, "z"))))


def test_a_source_may_reorder_recut_and_round_its_rows():
    X, y = raw_table()
    weights, generator = np.arange(len(y)) % 3.0, np.random.default_rng(0)

    def source():
        order = generator.permutation(len(y))
        rounded = X * (1 + 1e-7 * generator.normal(size=X.shape))
        table = rounded[order] if generator.random() < 0.5 else sp.csr_array(rounded[order])
        return chunks(table, y[order], weights[order], size=generator.integers(1, 60))

    assert_optimal(
        Task(X, y, weights=weights), SGDRegressor(alpha=1e-4, random_state=0).fit_stream(source)
    )


def test_a_stream_is_read_after_the_main_thread_has_ended():
    code = """
        import threading, pandas, fastsgd

        def late():
            threading.main_thread().join()
            chunk = pandas.DataFrame({"x": [1.0, 2.0, 3.0]}), [2.0, 4.0, 6.0]
            print(fastsgd.SGDRegressor(penalty=None).fit_stream(lambda: [chunk]).coef_.round(3))

        fastsgd.SGDRegressor
        threading.Thread(target=late).start()
    """
    assert run_python(code) == "[2.]"
