"""The default solver: preconditioned, variance-reduced minibatch SGD that steers itself."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from fastsgd.compilation import Array
from fastsgd.kernels.passes import Reading
from fastsgd.solvers.line_search import line_search
from fastsgd.solvers.objective import Objective, Point
from fastsgd.solvers.online import NEWTON_LIMIT
from fastsgd.solvers.plateau import Plateau
from fastsgd.solvers.preconditioners import ColumnBlock
from fastsgd.solvers.preconditioning import FULL_LIMIT, Preconditioning
from fastsgd.solvers.problem import Block, Problem, Source
from fastsgd.solvers.scaling import LARGEST, SMALLEST, Coordinates, in_coordinates
from fastsgd.solvers.secants import Secants
from fastsgd.solvers.smoothing import Smoothing
from fastsgd.solvers.svrg import Chain, Round, descend_block

_EPSILON = float(np.finfo(np.float64).eps)
_BATCH_ENTRIES = 1 << 17  # A batch this large outweighs the Python around it.
_PATIENCE = 4  # Rounds without any progress before giving up.


class AutomaticOptions(NamedTuple):
    tol: float | None
    patience: int
    batch_size: int | str | None
    seed: int


class AutomaticSolver:
    """Each epoch is one round: minibatch steps from an anchor, then a pass that checks the result.

    That pass gives the exact gradient g of the next anchor, and g' P^-1 g, which
    estimates the excess in the units of the objective, decides when to stop.
    """

    def __init__(
        self, source: Source, problem: Problem, options: AutomaticOptions, start: Array | None
    ) -> None:
        self._options, self._problem = options, problem
        self.finished = self.converged = False
        self.rate = 0.0
        self._coordinates = coordinates = source.total(Coordinates.of, problem.fit_intercept)
        self._summary, self._columns = coordinates.summary, coordinates.kept_columns()
        self._summary.check_weight()
        self.n_rows, self._centre = self._summary.n_rows, coordinates.centre[self._columns]
        source = source.transformed(in_coordinates, coordinates.centre, self._columns)
        self._objective = Objective(source, problem, Reading(1 / self._summary.weight, 0.0, 0.0))
        self._point = self._first_point(start)
        self._first_objective = abs(self._point.objective)

        self._smoothing = Smoothing(self._point, problem.penalty(self._point.model))
        if not problem.loss._quadratic:
            self._objective = self._smoothing.first(self._objective)
            if problem.loss._kinked or self._point.curvature.total < self._objective.reading.floor:
                self._point = self._objective.at(self._point.model)
        self._preconditioning = Preconditioning(
            self._summary, self._centre, coordinates.sparse, options.seed
        )
        self._secants = Secants(len(self._point.model))
        self._gains: deque[float] = deque([1.0], maxlen=3)
        self._n_rounds = self._n_idle = 0
        self._plateau = Plateau()
        self._rebuild()

    @property
    def objective(self) -> float:
        return self._point.objective

    @property
    def model(self) -> Array:
        return self._coordinates.to_caller(self._point.model, self._columns)

    @property
    def shortfall(self) -> str:
        if self.finished:
            return (
                "The solver stalled before it could confirm an excess within tol. Raise tol, raise "
                "alpha, or check that the loss is convex and that its derivative is right."
            )
        return "Maximum number of iteration reached before convergence. Raise max_iter or tol."

    def _first_point(self, start: Array | None) -> Point:
        """Measure the given model, or the constant one. This pass is also the check on X."""
        if self._summary.largest_target and not SMALLEST < self._summary.largest_target < LARGEST:
            raise ValueError(
                f"The values in y reach {self._summary.largest_target:.3g}. Rescale y so "
                f"that its largest magnitude lies between {SMALLEST:g} and {LARGEST:g}."
            )
        model = np.zeros(len(self._centre) + 1)
        if start is not None:
            model = self._coordinates.to_solver(start, self._columns)
        elif self._problem.fit_intercept:
            model[-1] = self._problem.loss._constant_margin(self._summary.mean_target)
        point = self._objective.at(model)
        if not point.is_finite:
            self._objective.source.total(Block.refuse_non_finite)
            if start is not None:
                return self._first_point(None)
        # The gradient shows the size of a column even where the loss has no curvature yet.
        size = np.maximum(
            np.sqrt(point.curvature.second / point.curvature.total),
            np.abs(point.gradient[:-1]) / (np.sqrt(point.squared_slope) or np.inf),
        )
        if np.isfinite(point.squared_slope):
            self._coordinates.refuse_column(~(size < LARGEST), self._columns, "too large")
        if not point.is_finite:
            raise ValueError("The loss is not finite for a constant model. Check y and the loss.")
        if not (self._problem.l1 or self._problem.l2):
            tiny = (size > 0) & (size < SMALLEST)
            self._coordinates.refuse_column(tiny, self._columns, "too small")
        return point

    def run_epoch(self) -> None:
        self._n_rounds += 1
        before, promised = self._point, self._promise
        noise = self._resolution()
        length, self._point, _ = line_search(self._objective, before, self._proposal(), noise)
        if length:
            self._secants.add(
                self._point.model - before.model, self._point.gradient - before.gradient
            )
        else:
            self._secants.forget()
        self._look_ahead()
        gain = before.value - self._point.value
        self._gains.append(gain / promised if gain > noise and promised > 0 else 1.0)
        self._n_idle = 0 if gain > noise or self._promise < promised / 2 else self._n_idle + 1
        self._adapt(length, poor=self._promise > promised / 4)
        self._judge()

    def _proposal(self) -> Array:
        self.rate = 1.0
        if self._preconditioner.exact:
            return self._plain_move  # Minibatches could only add noise to it.
        if self._problem.l1:
            move = self._stochastic_move(self._point.gradient, self._plain_move)
            return move if self._decrease(move) > 0 else self._plain_move
        move = self._secants.move(
            self._point.gradient,
            lambda gradient: self._stochastic_move(gradient, -self._preconditioner.solve(gradient)),
        )
        return move if self._decrease(move) > 0 else self._plain_move

    def _stochastic_move(self, gradient: Array, first_move: Array) -> Array:
        n_rows, d, batch_size = self._summary.n_rows, len(gradient), self._options.batch_size
        if batch_size is None:
            return first_move
        if isinstance(batch_size, str):
            entries = max(_BATCH_ENTRIES, self._preconditioner.cost + 4 * d)
            batch_size = (
                int(min(entries * n_rows / max(self._summary.n_entries, 1), n_rows / 4)) + 1
            )
        # With a full P, k rows cut the excess by about k / d, and more is wasted.
        share = min(1.0, max(128 * d / n_rows, 8 * batch_size / n_rows, 1 / 16))
        share = share if self._preconditioner.blindness == 1 else 1.0
        round_ = Round(
            self._objective.anchor(self._point.model),
            self._problem,
            self._preconditioner,
            gradient,
            first_move,
            n_rows,
            share,
            batch_size,
            (self._options.seed, 0, self._n_rounds),
        )
        chain = self._objective.source.sweep(descend_block, Chain(first_move, first_move), round_)
        self.rate = chain.rate
        return chain.average

    def _decrease(self, move: Array) -> float:
        """Return how much the objective would fall if the loss were linear."""
        coef = self._point.model[:-1]
        lasso = np.sum(np.abs(coef + move[:-1]) - np.abs(coef)) if self._problem.l1 else 0.0
        return -float(self._point.gradient @ move + self._problem.l1 * lasso)

    def _look_ahead(self) -> None:
        point, l1 = self._point, self._problem.l1
        if l1:
            move = self._preconditioner.proximal_move(point.model, point.gradient, 1.0, l1)
        else:
            move = -self._preconditioner.solve(point.gradient)
        self._plain_move, self._promise = move, max(self._decrease(move), 0.0)

    def _rebuild(self) -> None:
        self._preconditioner = self._preconditioning.build(self._objective, self._point)
        self._look_ahead()

    def _adapt(self, length: float, poor: bool) -> None:
        """Renew the preconditioner if the curvature has moved or the sample proved too small."""
        full = len(self._centre) <= FULL_LIMIT
        sampled = full and not self._preconditioner.exact
        if self._problem.loss._quadratic:
            if sampled and poor:
                self._preconditioning.enlarge(4)
            if (sampled and poor) or (self._problem.l1 and not full):
                self._rebuild()
            return
        if sampled and poor and length < 0.5:
            self._preconditioning.enlarge(2)
        if full:
            self._secants.forget()
        self._rebuild()
        self._objective = self._smoothing.after_step(self._objective, self._point, length)

    def _resolution(self) -> float:
        """Return the smallest change of the objective that floating point can tell."""
        point, curvature = self._point, self._point.curvature
        spreads = np.sqrt(curvature.second / curvature.total)
        margin_error = 4 * _EPSILON * (np.abs(point.model[:-1]) @ spreads + abs(point.model[-1]))
        rounding = 8 * _EPSILON * abs(point.value)
        if not self._problem.loss._quadratic:
            rounding += 8 * _EPSILON * self._first_objective
        slope = np.sqrt(point.squared_slope)
        return float(rounding + slope * margin_error + curvature.total * margin_error**2)

    def _judge(self) -> None:
        """Stop if the excess is within tol; sharpen a smoothed loss if that is what is left."""
        resolution = self._resolution()
        allowed = (self._options.tol or 0.0) * abs(self.objective) + resolution
        gap = max(self._point.smoothing_gap, 0.0)
        likely = self._promise * max(self._gains)
        cautious = 2 * max(likely, self._promise * self._preconditioner.blindness)
        stuck = self._n_idle >= _PATIENCE
        if stuck and likely <= max(1e-9 * abs(self.objective), 1e3 * resolution, allowed):
            cautious = 0.0  # The gradient is down to its rounding errors.
        if gap + cautious <= allowed and self._smoothing.is_damped:
            self._objective = self._smoothing.undamped(self._objective, self._point)
            self._restart()
            self._judge()
        elif gap + cautious <= allowed:
            self.converged = True
            self._drop_leftovers(allowed - gap - cautious)
        elif gap > allowed / 2 and (likely <= gap / 10 or stuck):
            self._objective = self._smoothing.sharper(self._objective, self._point)
            self._n_idle = 0
            self._restart()
        elif self._n_idle >= 4 * _PATIENCE:
            self.finished = self._options.tol is not None
        if self.converged and self._options.tol is not None:
            self.finished = True

    def _restart(self) -> None:
        self._point = self._objective.at(self._point.model)
        self._secants.forget()
        self._rebuild()

    def _drop_leftovers(self, slack: float) -> None:
        """Averaged or shortened steps leave small weights where the L1 step has exact zeros."""
        model = self._point.model
        target = model + self._plain_move
        if self._problem.l1 and np.any((target[:-1] == 0) != (model[:-1] == 0)):
            point = self._objective.at(target)
            if point.objective <= self.objective + slack:
                self._point = point
                self._look_ahead()

    def review(self, validation_score: float | None) -> None:
        tol, patience = self._options.tol, self._options.patience
        watched = validation_score is not None and tol is not None
        if watched and self._plateau.reached(-validation_score, tol, patience):  # type: ignore[operator, arg-type]
            self.finished = self.converged = True

    def conclude(self) -> dict[str, Any]:
        curvature, columns = self._point.curvature, self._columns
        preconditioner, weight = self._preconditioner, self._summary.weight
        state = {
            "kind": "fitted",
            "n_rows": self._summary.n_rows,
            "row_entries": self._summary.n_entries / self._summary.n_rows,
            "weight": weight,
            "loss": abs(self.objective - self._problem.penalty(self._point.model)),
            "squared_slope": self._point.squared_slope,
            "curvature": curvature.total,
            "columns": None if isinstance(columns, slice) else columns,
            "mean": self._centre + curvature.mean,
            "variance": curvature.variance,
        }
        if len(self._coordinates.centre) <= NEWTON_LIMIT and isinstance(
            preconditioner, ColumnBlock
        ):
            state["gram"] = preconditioner.gram
        return state
