"""The best constant model: where a fit starts, and what ``tol`` is measured against."""

from functools import cached_property

import numpy as np
from scipy.optimize import brentq

from fastsgd._design.dataset import Dataset
from fastsgd._design.table import targets_of
from fastsgd._jit.compilation import Array
from fastsgd._objective.datafit import Envelope
from fastsgd._objective.penalty import Problem

_SURE_MARGIN = 80.0  # The log loss at this margin is below the square of the rounding error.
_FENCE = 3.0  # A target this many interquartile ranges beyond a quartile is far out (Tukey, 1977).


class Baseline:
    """The constant model of one output, found on a sample of its targets."""

    def __init__(self, dataset: Dataset, problem: Problem, output: int) -> None:
        self._loss, targets = problem.loss, dataset.targets
        self._mean = float(targets.mean[output])
        self._is_exact = self._loss.targets == "sign"
        self.least_scale = float(self._is_exact)  # A classifier's loss has units of its own.
        if self._is_exact:
            self._y, self._shares = np.array([-1.0, 1.0]), (1 + np.array([-1, 1]) * self._mean) / 2
        else:
            self._y, self._shares = (
                targets_of(targets.sample, output),
                targets.sample_weights / targets.weight,
            )
        self.intercepts = np.array([self._best_margin() if problem.fit_intercept else 0.0])

    def _terms(self, margin: float) -> tuple[Array, Array]:
        datafit = Envelope(self._loss, 0, 1.0)
        return datafit.terms_of(self._y, self._shares, np.full(len(self._y), margin))[:2]

    def _best_margin(self) -> float:
        if self._loss.constant_hessian or self._loss.link == "log":
            return self._loss.constant_margin(self._mean)
        if self._is_exact and not self._loss.is_piecewise:  # the log loss
            logs = np.log(np.maximum(self._shares, np.exp(-_SURE_MARGIN)))
            return float(logs[1] - logs[0])
        reach = 1.0 if self._loss.ramps else _SURE_MARGIN
        low, high = (-reach, reach) if self._is_exact else (self._y.min(), self._y.max())

        def slope(margin: float) -> float:
            return float(self._terms(margin)[1].sum())

        if slope(low) >= 0:
            return float(low)
        if not slope(high) > 0:
            return float(high)
        return brentq(slope, low, high, xtol=np.finfo(float).tiny, rtol=1e-6, disp=False)

    @property
    def exact_loss(self) -> float | None:
        """The loss on all rows, if the sample stands for them exactly."""
        return self.typical_loss if self._is_exact else None

    @cached_property
    def typical_loss(self) -> float:
        """The mean loss once far-out targets are pulled in, so that no few of them decide it."""
        totals = self._terms(self.intercepts[0])[0]
        if self._is_exact:
            return abs(float(totals[0]))
        low, high = np.sort(self._y)[[len(self._y) // 4, -1 - len(self._y) // 4]]
        datafit, margins = Envelope(self._loss, 0, 1.0), np.full(len(self._y), self.intercepts[0])
        fence = _FENCE * (high - low)
        clipped = np.clip(self._y, low - fence, high + fence)
        return abs(float(datafit.terms_of(clipped, self._shares, margins).totals[0] or totals[0]))

    @cached_property
    def _scales(self) -> tuple[float, float]:
        """A typical loss and squared slope. A rare class must not make a classifier's small."""
        if self._is_exact:
            loss, _, squared_slope, _ = self._terms(0.0)[0]
            return loss, squared_slope
        return self.typical_loss, self._terms(self.intercepts[0])[0][2]

    @property
    def squared_slope(self) -> float:
        return float(self._scales[1])

    @cached_property
    def natural_width(self) -> float:
        """1 / typical curvature: smoothing this wide changes the loss by about its size."""
        loss, squared_slope = self._scales
        return float(loss / squared_slope) if loss and squared_slope else 1.0

    @cached_property
    def typical_margin(self) -> float:
        """How far a margin moves to change a row's loss by about its size."""
        return self.natural_width * self.squared_slope**0.5


class MultinomialBaseline(Baseline):
    """The model that predicts the share of each class."""

    def __init__(self, dataset: Dataset, problem: Problem) -> None:
        shares = (1 + dataset.targets.mean) / 2
        logs = np.log(np.maximum(shares, np.exp(-_SURE_MARGIN))) * problem.fit_intercept
        self.intercepts, self.least_scale = logs - logs.mean(), 1.0
        self.typical_loss = float(np.logaddexp.reduce(logs) - shares @ logs)
        self._scales = self.typical_loss, float(shares @ (1 - shares) ** 2)

    @property
    def exact_loss(self) -> float:
        return self.typical_loss
