import pytest
from support import plain_table
from threadpoolctl import threadpool_info, threadpool_limits

from fastsgd import SGDRegressor
from fastsgd._training.blas import _controller, one_blas_thread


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
