"""Every kind of descent beside full-batch gradient descent. asv shows these first, by name.

`Descents` is the race of ``python -m fastsgd``. `RawColumns` goes further, on columns that
only gradient descent gets standardised.

A pass is as many rows read as X has; a row counts once if its margin and its gradient
both use it, although NumPy reads X twice for them.

- Gradient descent: one pass to standardise, and one for each step. It is told its best
  step and when to stop. The count is worked out from the spectrum, so it needs no cap.
- fastsgd: ``1 + 2 * n_iter_``. There is one pass at the start, and each epoch is an exact
  pass and a stochastic one. The latter is counted in full, though it is mostly partial;
  the samples of rows behind the scaling and the preconditioner are not counted.
"""

from typing import ClassVar

from threadpoolctl import threadpool_limits

from benchmarks.race.entrants import ENTRANTS
from benchmarks.race.heats import run_fastsgd, run_peer
from benchmarks.support import baseline, generated
from benchmarks.support.figures import named
from benchmarks.support.fitting import fit
from benchmarks.support.sizes import asv_cases, is_quick, rows
from fastsgd.__main__ import _Race

_EXCESS = 1e-4
_SHAPE = rows(200_000), 100
_CAP = 2.0 if is_quick() else 20.0
_PROBLEMS = {"well conditioned": generated.well_conditioned, "correlated": generated.correlated}


class Descents:
    """Least squares on standardised columns. It is brief, so a quick run keeps all of it."""

    param_names = ("descent",)
    params: ClassVar = [["per-sample", "minibatch", "parallel", "automatic", "full-batch"]]

    def setup_cache(self) -> dict[str, tuple[int, float]]:
        race, finishes = _Race(200_000), {}
        with threadpool_limits(1):
            for name, options in zip(self.params[0], race.entrants(2).values(), strict=True):
                runs = [race.run(options) for _ in range(1 if name == "full-batch" else 3)]
                finishes[name] = runs[0].epochs, min(run.seconds for run in runs)
        return finishes

    @named("Time to within 0.1%, by descent", "seconds")
    def track_duration(self, finishes: dict[str, tuple[int, float]], descent: str) -> float:
        return finishes[descent][1]

    @named("Epochs to within 0.1%, by descent", "epochs")
    def track_epochs(self, finishes: dict[str, tuple[int, float]], descent: str) -> int:
        return finishes[descent][0]


class RawColumns:
    param_names = "problem", "solver"
    params: ClassVar = [asv_cases(_PROBLEMS), ["fastsgd", "gradient descent"]]

    def setup(self, problem: str, solver: str) -> None:
        self.problem = _PROBLEMS[problem](*_SHAPE)

    @named("Raw columns: time to within 0.01%", "seconds")
    def track_seconds(self, problem: str, solver: str) -> float:
        """For gradient descent on the correlated problem this is a lower bound, near the cap."""
        if solver != "fastsgd":
            return run_peer(ENTRANTS["gd"], self.problem, _EXCESS, _CAP).seconds
        result = run_fastsgd(self.problem, _EXCESS)
        if not result.reached:
            raise RuntimeError(f"fastsgd stopped at an excess of {result.runs[0].excess:.1e}")
        return result.seconds

    @named("Raw columns: passes to within 0.01%", "passes")
    def track_passes(self, problem: str, solver: str) -> int:
        if solver == "fastsgd":
            return 1 + 2 * fit(self.problem, tol=_EXCESS).n_iter_
        return 1 + baseline.best_plan(self.problem, _EXCESS)[1]

    @named("Raw columns: peak memory")
    def peakmem_fit(self, problem: str, solver: str) -> None:
        """The whole process, with X. Every step of gradient descent needs the same memory."""
        if solver == "fastsgd":
            fit(self.problem, tol=_EXCESS)
        else:
            baseline.descend(self.problem, step=1 / _SHAPE[1], n_steps=3)
