"""What a solver may ask of a preconditioner."""

import numpy as np

from fastsgd._batch import tuning
from fastsgd._jit.compilation import Array
from fastsgd._objective.objective import CurvatureMoments
from fastsgd._objective.penalty import Penalty

# Below this curvature, relative to its columns', not even the data tell a direction from rounding.
NULL_CURVATURE = 1e-21


def inverse_or_zero(values: Array) -> Array:
    return np.where(values > 1e-300, 1 / values, 0.0)


def least_curvature(moments: CurvatureMoments, penalty: Penalty) -> Array:
    """Return what H is sure to have along each column, however the columns cancel."""
    return penalty.l2 + NULL_CURVATURE * moments.second


class Preconditioner:
    exact = False  # P is H.
    is_precise = False  # Its inverse is good to many digits, too.
    sampled = False  # P is an unbiased estimate of all of H.
    outlasts_a_step = False  # It is dear, and its bound holds even if it is out of date.
    is_stale = False  # It may overstate some direction by any factor.
    n_entries = 0  # that one solve reads

    def __init__(self, moments: CurvatureMoments, penalty: Penalty) -> None:
        self.moments, self._penalty = moments, penalty

    def carries_over(self, moments: CurvatureMoments) -> bool:
        """Whether it can serve a Hessian with these moments too. If so, it now does."""
        l2 = self._penalty.l2
        return moments is self.moments or tuning.agree(
            self.moments.second + l2, moments.second + l2, tuning.LENT_MISMATCH
        )

    def solve(self, gradient: Array) -> Array:
        """Return P^-1 gradient."""
        raise NotImplementedError

    def solve_and_bound(self, gradient: Array) -> tuple[Array, float]:
        """Return P^-1 g, and a bound on g' H^-1 g that holds whatever P has missed.

        Once the intercept is eliminated, what is left of H is at least the penalty.
        """
        moments, slope = self.moments, gradient[:, -1:]
        rest = (gradient - slope * moments.means(self._penalty.free[-1]))[:, :-1]
        inverse = inverse_or_zero(least_curvature(moments, self._penalty)[:, :-1])
        bound = np.sum(slope**2 / moments.total) + np.vdot(rest * inverse, rest)
        return self.solve(gradient), float(bound)
