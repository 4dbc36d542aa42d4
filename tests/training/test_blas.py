import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from support import plain_table, run_python
from threadpoolctl import threadpool_info, threadpool_limits

from fastsgd import SGDRegressor
from fastsgd._jit import blas
from fastsgd._jit.blas import _controller, one_blas_thread


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def _two_threads():
    _controller.cache_clear()  # Other tests may have loaded more libraries since the first fit.
    with threadpool_limits(2):
        if blas_threads() != {2}:
            pytest.skip("This BLAS has no threads to limit.")
        yield


def test_the_limit_holds_in_a_fit_and_is_lifted_after_an_error():
    def schedule(steps):
        raise KeyError(blas_threads())

    with pytest.raises(KeyError, match=r"\{1\}"):
        SGDRegressor(learning_rate=schedule).fit(*plain_table())
    assert blas_threads() == {2}


def test_fits_that_overlap_lift_the_limit_when_the_last_ends():
    first, second = one_blas_thread(), one_blas_thread()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert blas_threads() == {1}
    assert blas_threads() == {2}


def test_the_last_fit_may_end_on_another_thread_than_the_first():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        from threadpoolctl import threadpool_info
        from fastsgd._jit.blas import one_blas_thread
        import numpy

        count = lambda: max(pool["num_threads"] for pool in threadpool_info())
        before, first, second = count(), one_blas_thread(), one_blas_thread()
        with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
            one.submit(first.__enter__).result()
            other.submit(second.__enter__).result()
            one.submit(first.__exit__, None, None, None).result()
            during = other.submit(count).result()
            other.submit(second.__exit__, None, None, None).result()
            print(during, count() == before)
    """
    assert run_python(code, OPENBLAS_NUM_THREADS=2, OMP_NUM_THREADS=1) == "1 True"


class CountForEachThread(threading.local):
    """As MKL and builds on OpenMP have."""

    count = 4

    def get_num_threads(self):
        return self.count

    def set_num_threads(self, count):
        self.count = count


def test_a_count_for_each_thread_is_lowered_and_restored_in_each(monkeypatch):
    library, first, second = CountForEachThread(), one_blas_thread(), one_blas_thread()
    controller = SimpleNamespace(lib_controllers=[library], limit=lambda limits: nullcontext())
    monkeypatch.setattr(blas, "_controller", lambda: controller)
    library.set_num_threads(3)
    with ThreadPoolExecutor(1) as other:
        with first:
            other.submit(second.__enter__).result()
            assert (library.count, other.submit(library.get_num_threads).result()) == (1, 1)
        assert (library.count, other.submit(library.get_num_threads).result()) == (3, 1)
        other.submit(second.__exit__, None, None, None).result()
        assert other.submit(library.get_num_threads).result() == 4
