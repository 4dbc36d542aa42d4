"""A new process that imports, fits a small table and predicts."""

from functools import partial
from tempfile import TemporaryDirectory

from benchmarks.support.clock import best_seconds, run_python, timed
from benchmarks.support.figures import Figure, Target, ratio, tracker
from benchmarks.support.sizes import is_quick

_REPEATS = 1 if is_quick() else 2
_SCRIPT = """
import numpy as np
from {module} import SGDRegressor
rng = np.random.default_rng(0)
X = rng.standard_normal((500, 10))
SGDRegressor(random_state=0).fit(X, X.sum(axis=1) + rng.standard_normal(500)).predict(X)
"""
_OURS, _THEIRS = (_SCRIPT.format(module=name) for name in ("fastsgd", "sklearn.linear_model"))
_COUNT_COMPILER_PASSES = f"""
from numba.core import event
with event.install_recorder("numba:run_pass") as recorder:
    exec({_OURS!r})
print(sum(record.is_start for _, record in recorder.buffer))
"""


@tracker("ratio", {"warm cache": Target(at_most=1.8), "first run": Target(at_most=8)})
def track_startup(case: str) -> Figure:
    """Import, fit and predict in a new process: our time / scikit-learn's"""
    theirs = partial(run_python, _THEIRS)
    with TemporaryDirectory() as cache:
        ours = partial(run_python, _OURS, NUMBA_CACHE_DIR=cache)
        first_run, _ = timed(ours)
        if case == "first run":
            return ratio(first_run, *best_seconds(theirs, repeats=_REPEATS))
        return ratio(*best_seconds(ours, theirs, repeats=_REPEATS))


@tracker("compiler passes", {"second process": Target(at_most=0)})
def track_recompilation(case: str) -> Figure:
    """Compilation after the first run"""
    with TemporaryDirectory() as cache:
        count = partial(run_python, _COUNT_COMPILER_PASSES, NUMBA_CACHE_DIR=cache)
        first, second = int(count()), int(count())
    return Figure(second, f"{first} in the first")
