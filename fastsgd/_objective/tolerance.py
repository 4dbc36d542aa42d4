"""How close to the optimum a fit must come."""

from dataclasses import dataclass

import numpy as np

from fastsgd._objective.baseline import Baseline
from fastsgd._objective.objective import Iterate

EPSILON = float(np.finfo(np.float64).eps)
SUM_ERROR = 8 * EPSILON  # the relative rounding error of a sum of losses
LEAST_GAIN = 0.01  # of the typical loss. The constant model may be the best, and gain nothing.


@dataclass(frozen=True)
class Tolerance:
    """``tol`` times the smaller of the objective and the gain over the best constant model.

    Loss that no model can remove, such as that of one absurd target, then does not dilute it.
    """

    tol: float
    baseline: Baseline
    constant_loss: float
    freedom: float  # columns / rows, at most one

    def allowed(self, objective: float) -> float:
        """Return how far above the optimum a model with this objective may be."""
        scale = abs(objective)
        if (gain := self.constant_loss - objective) < scale:
            # Pure noise gains ``freedom`` times the loss, so less is not worth resolving.
            least_gain = max(self.freedom, LEAST_GAIN) * self.baseline.typical_loss
            scale = min(scale, max(gain, least_gain))
        return self.tol * scale

    def allowed_gap(self, objective: float) -> float:
        """The same for a duality gap, whose terms are as large as those of the constant model."""
        return self.allowed(objective) + 8 * SUM_ERROR * abs(self.constant_loss)

    @property
    def negligible_loss(self) -> float:
        return EPSILON**2 * max(abs(self.constant_loss), self.baseline.least_scale)

    def resolution(self, point: Iterate) -> float:
        """Return the smallest change of the objective that floating point can tell."""
        moments, loss = point.moments, point.datafit.loss
        curvature = float(moments.total.max())
        margin_error = point.margin_error
        rounding = SUM_ERROR * abs(point.objective) + self.negligible_loss
        if loss.link == "log":  # Deviances are differences of terms of this size, unless tiny.
            rounding += SUM_ERROR * min(curvature, 1e9 * abs(point.objective))
        # On a kink a Moreau envelope's slope is small, but a rounding error meets the full one.
        on_kinks = loss.has_kinks and not loss.ramps
        slope = np.sqrt(self.baseline.squared_slope if on_kinks else point.squared_slope)
        return float(rounding + slope * margin_error + curvature * margin_error**2)
