import pytest
from joblib import cpu_count

from benchmarks.kernels import Threads
from benchmarks.support.figures import Figure, Target, tracker


def test_more_threads_than_cores_is_a_clean_skip():
    benchmark = Threads()
    parameters = "parallel", Threads.params[1][0], cpu_count() + 1
    with pytest.raises(NotImplementedError):
        benchmark.setup(*parameters)
    # asv tears down after a skip too, and fails the whole run if that raises.
    if hasattr(benchmark, "teardown"):
        benchmark.teardown(*parameters)


@pytest.mark.parametrize(
    ("target", "better", "worse"),
    [(Target(3), 8, 2), (Target(at_most=3), 2, 8), (Target(9, 11), 10, 5), (Target(9, 11), 10, 15)],
)
def test_asv_gets_a_lower_number_for_a_better_figure(target, better, worse):
    figures = {"better": better, "worse": worse}
    track = tracker("ratio", {"better": target, "worse": None})(lambda case: Figure(figures[case]))
    assert track("better") < track("worse")
    assert track.measure("better") == better
