"""Time, passes and memory to an excess of 1e-4: the default solver beside gradient descent.

A pass is as many rows read as X has; a row counts once if its margin and its gradient
both use it, although NumPy reads X twice for them.

- Gradient descent: one pass to standardise, and one for each step. It is told its best
  step and when to stop. The count is worked out from the spectrum, so it needs no cap.
- fastsgd: ``1 + 2 * n_iter_``. There is one pass at the start, and each epoch is an exact
  pass and a stochastic one. The latter is counted in full, though it is mostly partial;
  the samples of rows behind the scaling and the preconditioner are not counted.
"""

from collections.abc import Callable
from typing import Any, ClassVar

from benchmarks.race.entrants import ENTRANTS
from benchmarks.race.heats import run_fastsgd, run_peer
from benchmarks.support import baseline, generated
from benchmarks.support.fitting import fit
from benchmarks.support.sizes import asv_cases, is_quick, rows

_EXCESS = 1e-4
_SHAPE = rows(200_000), 100
_CAP = 2.0 if is_quick() else 20.0
_PROBLEMS = {"well conditioned": generated.well_conditioned, "correlated": generated.correlated}


def _unit(unit: str) -> Callable[[Any], Any]:
    def decorate(method: Any) -> Any:
        method.unit = unit
        return method

    return decorate


class ToExcess:
    param_names = "problem", "solver"
    params: ClassVar = [asv_cases(_PROBLEMS), ["fastsgd", "gradient descent"]]

    def setup(self, problem: str, solver: str) -> None:
        self.problem = _PROBLEMS[problem](*_SHAPE)

    @_unit("seconds")
    def track_seconds(self, problem: str, solver: str) -> float:
        """For gradient descent on the correlated problem this is a lower bound, near the cap."""
        if solver != "fastsgd":
            return run_peer(ENTRANTS["gd"], self.problem, _EXCESS, _CAP).seconds
        result = run_fastsgd(self.problem, _EXCESS)
        if not result.reached:
            raise RuntimeError(f"fastsgd stopped at an excess of {result.runs[0].excess:.1e}")
        return result.seconds

    @_unit("passes")
    def track_passes(self, problem: str, solver: str) -> int:
        if solver == "fastsgd":
            return 1 + 2 * fit(self.problem, tol=_EXCESS).n_iter_
        return 1 + baseline.best_plan(self.problem, _EXCESS)[1]

    def peakmem_fit(self, problem: str, solver: str) -> None:
        """The whole process, with X. Every step of gradient descent needs the same memory."""
        if solver == "fastsgd":
            fit(self.problem, tol=_EXCESS)
        else:
            baseline.descend(self.problem, step=1 / _SHAPE[1], n_steps=3)
