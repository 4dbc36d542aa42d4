import pytest
from joblib import cpu_count

from benchmarks.kernels import Threads


def test_more_threads_than_cores_is_a_clean_skip():
    benchmark = Threads()
    parameters = "parallel", Threads.params[1][0], cpu_count() + 1
    with pytest.raises(NotImplementedError):
        benchmark.setup(*parameters)
    # asv tears down after a skip too, and fails the whole run if that raises.
    if hasattr(benchmark, "teardown"):
        benchmark.teardown(*parameters)
