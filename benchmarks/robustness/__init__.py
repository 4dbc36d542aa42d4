"""Default fits of generated problems against independent optima. A crash fails the benchmark."""

from ..support.figures import named
from ..support.sizes import is_quick, rows
from .awkward import awkward_task
from .families import FAMILIES, generated_problem
from .runner import (
    Outcome,
    attempt,
    attempt_generated,
    estimator_for,
    method_counts,
    quick_slice,
    share_without_warning,
    worst_silent_excess,
)

__all__ = [
    "FAMILIES",
    "attempt",
    "attempt_generated",
    "awkward_task",
    "estimator_for",
    "generated_problem",
    "quick_slice",
]


class Robustness:
    """Small awkward problems."""

    timeout = 3600

    def setup_cache(self) -> list[Outcome]:
        return [attempt(seed) for seed in range(rows(2000))]

    @named("Awkward problems: share converged without a warning", "share")
    def track_share_converged_without_warning(self, outcomes: list[Outcome]) -> float:
        return share_without_warning(outcomes)

    @named("Awkward problems: worst excess objective without a warning", "ratio")
    def track_worst_silent_excess(self, outcomes: list[Outcome]) -> float:
        return worst_silent_excess(outcomes)

    @named("Awkward problems: optima at the level of rounding", "problems")
    def track_problems_at_rounding(self, outcomes: list[Outcome]) -> int:
        return sum(outcome.at_rounding for outcome in outcomes)


class EverySize:
    """Problems of every size class, with planted optima."""

    timeout = 3600

    def setup_cache(self) -> list[Outcome]:
        return [attempt_generated(seed, smallest=is_quick()) for seed in range(rows(500))]

    @named("Every size: share converged without a warning", "share")
    def track_share_converged_without_warning(self, outcomes: list[Outcome]) -> float:
        return share_without_warning(outcomes)

    @named("Every size: worst excess objective without a warning", "ratio")
    def track_worst_silent_excess(self, outcomes: list[Outcome]) -> float:
        return worst_silent_excess(outcomes)

    @named("Every size: problems that the rarest solver took", "problems")
    def track_problems_of_the_rarest_solver(self, outcomes: list[Outcome]) -> int:
        return min(method_counts(outcomes).values())
