"""Where the automatic solvers start from, and what they hand on to `partial_fit`."""

from typing import Any

import numpy as np

from fastsgd._compilation import Array
from fastsgd._data.blocks import Block
from fastsgd._data.sources import Source
from fastsgd._objective.problem import Problem
from fastsgd._solvers.objective import Objective, Point
from fastsgd._solvers.plateau import Plateau
from fastsgd._solvers.scaling import LARGEST, SMALLEST, Coordinates, in_coordinates
from fastsgd._solvers.solver import AutomaticOptions
from fastsgd.kernels._passes import Reading

_EPSILON = float(np.finfo(np.float64).eps)


class Ground:
    """The data in the solver's coordinates, and the exact objective at the first model."""

    def __init__(self, source: Source, problem: Problem, start: Array | None) -> None:
        self.problem = problem
        self._coordinates = source.total(Coordinates.of, problem.fit_intercept)
        self.summary, self.sparse = self._coordinates.summary, self._coordinates.sparse
        self.summary.check_weight()
        self._columns = self._coordinates.kept_columns()
        self.centre = self._coordinates.centre[self._columns]
        source = source.transformed(in_coordinates, self._coordinates.centre, self._columns)
        self.objective = Objective(source, problem, Reading(1 / self.summary.weight, 0.0, 0.0))
        self.first, self.is_warm = self._first_point(start), start is not None

    def to_caller(self, model: Array) -> Array:
        return self._coordinates.to_caller(model, self._columns)

    def _first_point(self, start: Array | None) -> Point:
        """Measure the given model, or the constant one. This pass is also the check on X."""
        problem, largest_target = self.problem, self.summary.largest_target
        if largest_target and not SMALLEST < largest_target < LARGEST:
            raise ValueError(
                f"The values in y reach {largest_target:.3g}. Rescale y so that "
                f"its largest magnitude lies between {SMALLEST:g} and {LARGEST:g}."
            )
        model = np.zeros(len(self.centre) + 1)
        if start is not None:
            model = self._coordinates.to_solver(start, self._columns)
        elif problem.fit_intercept:
            model[-1] = problem.loss.constant_margin(self.summary.mean_target)
        # A kinked loss has no curvature to weigh the columns by, so weigh them evenly.
        point = self.objective.reread(floor=float(problem.loss.has_kinks)).at(model)
        if not point.is_finite:
            self.objective.source.total(Block.refuse_non_finite)
            if start is not None:
                return self._first_point(None)
        # The gradient shows the size of a column even where its square underflows.
        size = np.maximum(
            np.sqrt(point.curvature.second / point.curvature.total),
            np.abs(point.gradient[:-1]) / (np.sqrt(point.squared_slope) or np.inf),
        )
        if np.isfinite(point.squared_slope):
            self._coordinates.refuse_column(~(size < LARGEST), self._columns, "too large")
        if not point.is_finite:
            raise ValueError("The loss is not finite for a constant model. Check y and the loss.")
        if not (problem.penalty.l1 or problem.penalty.l2):
            tiny = (size > 0) & (size < SMALLEST)
            self._coordinates.refuse_column(tiny, self._columns, "too small")
        return point

    @property
    def natural_width(self) -> float:
        """1 / typical curvature: smoothing this wide changes the loss by about its size."""
        loss = abs(self.first.objective - self.problem.penalty.of_model(self.first.model))
        return loss / self.first.squared_slope if loss and self.first.squared_slope else 1.0

    def resolution(self, point: Point, on_kinks: bool) -> float:
        """Return the smallest change of the objective that floating point can tell."""
        curvature, loss = point.curvature, self.problem.loss
        spreads = np.sqrt(curvature.second / curvature.total)
        margin_error = 4 * _EPSILON * (np.abs(point.model[:-1]) @ spreads + abs(point.model[-1]))
        # The second term ends the chase after an optimum of zero that no finite model attains.
        rounding = 8 * _EPSILON * abs(point.value) + _EPSILON**2 * abs(self.first.objective)
        if loss.link == "log":  # Deviances are differences of terms of this size, unless tiny.
            rounding += 8 * _EPSILON * min(curvature.total, 1e9 * abs(point.value))
        # On a kink the smoothed slope is small, but a rounding error meets the full one.
        slope = np.sqrt((self.first if on_kinks else point).squared_slope)
        return float(rounding + slope * margin_error + curvature.total * margin_error**2)

    def handover(self, point: Point) -> dict[str, Any]:
        """Return, as plain data, what an online solver needs to carry on from this point."""
        return {
            "kind": "fitted",
            "n_rows": self.summary.n_rows,
            "row_entries": self.summary.n_entries / self.summary.n_rows,
            "weight": self.summary.weight,
            "loss": abs(point.objective - self.problem.penalty.of_model(point.model)),
            "squared_slope": point.squared_slope,
            "curvature": point.curvature.total,
            "columns": None if isinstance(self._columns, slice) else self._columns,
            "mean": self.centre + point.curvature.mean,
            "variance": point.curvature.variance,
        }


class GroundedSolver:
    """What the automatic solvers share."""

    name = "automatic"
    shortfall = "Maximum number of iteration reached before convergence. Raise max_iter or tol."

    def __init__(self, ground: Ground, options: AutomaticOptions) -> None:
        self._ground, self._options, self._problem = ground, options, ground.problem
        self.point = ground.first
        self._plateau = Plateau()
        self._on_kinks = self._problem.loss.has_kinks
        self.n_rows, self.rate = ground.summary.n_rows, 1.0
        self.finished = self.converged = False

    @property
    def objective(self) -> float:
        return self.point.objective

    @property
    def model(self) -> Array:
        return self._ground.to_caller(self.point.model)

    def _noise(self) -> float:
        return self._ground.resolution(self.point, self._on_kinks)

    def _allowed_gap(self) -> float:
        return (self._options.tol or 0.0) * abs(self.objective) + self._noise()

    def review(self, validation_score: float | None) -> None:
        tol, patience = self._options.tol, self._options.patience
        if tol is None:
            self.finished = False
            return
        if validation_score is not None and self._plateau.reached(-validation_score, tol, patience):
            self.converged = True
        self.finished |= self.converged

    def conclude(self) -> dict[str, Any]:
        return self._ground.handover(self.point)
