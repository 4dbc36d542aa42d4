"""Putting together the solver of each problem, from what all of them share."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from fastsgd._batch.costs import Costs
from fastsgd._batch.fallback import ThenNewton
from fastsgd._batch.interior_point.wide import WideInteriorPoint
from fastsgd._batch.least_squares import Solved, least_squares
from fastsgd._batch.newton.loop import Newton
from fastsgd._batch.newton.preconditioners.base import inverse_or_zero
from fastsgd._batch.newton.preconditioners.building import Builder, Shared
from fastsgd._batch.newton.proximal import ProximalSteps
from fastsgd._batch.newton.smoothing import smoothing_for
from fastsgd._batch.newton.steps import LinearSteps
from fastsgd._batch.newton.warm_start import averaged_sgd, sampled_rows
from fastsgd._batch.options import AutomaticOptions, Method, Verdict
from fastsgd._batch.plan import Plan, second_order_method, select, subsample_rows
from fastsgd._batch.sdca.assembly import SDCAAssembly, SDCAThenNewton
from fastsgd._batch.sdca.metric import unpenalised_columns
from fastsgd._design.dataset import LARGEST, SMALLEST, Dataset
from fastsgd._jit.compilation import Array
from fastsgd._objective.baseline import Baseline, MultinomialBaseline
from fastsgd._objective.datafit import Datafit, Envelope, Multinomial
from fastsgd._objective.objective import CurvatureMoments, Iterate, Objective
from fastsgd._objective.passes import Task, run
from fastsgd._objective.penalty import Problem
from fastsgd._objective.requests import Snapshot
from fastsgd._objective.tolerance import EPSILON, Tolerance

_MOST_SUBSAMPLE_EPOCHS = 10

ProblemSolver: TypeAlias = Newton | ThenNewton | Solved


class Assembly:
    """A problem is one output, or under the multinomial loss all of them.

    It serves the ``outputs`` that have this loss and penalty; None is all. Problem k is the k-th.
    """

    def __init__(
        self,
        dataset: Dataset,
        problem: Problem,
        options: AutomaticOptions,
        outputs: Sequence[int] | None = None,
        plan: Plan | None = None,
        is_subsample: bool = False,
    ) -> None:
        self.outputs = range(dataset.n_outputs) if outputs is None else outputs
        self.dataset, self._problem, self._options = dataset, problem, options
        self._is_subsample = is_subsample
        self.objective = Objective(dataset, problem.penalty.over(dataset, problem.fit_intercept))
        shape = dataset.n_rows, dataset.width, dataset.row_entries, len(self.outputs)
        self.costs = Costs(problem, *shape, dataset.sparse, dataset.in_memory, dataset.n_full)
        self.n_problems = len(self.outputs) // self.costs.n_coupled
        self._given_plan = plan
        self.shared = Shared()
        self._constant_moments: CurvatureMoments | None = None
        self._are_moments_asked_for = False

    @cached_property
    def baselines(self) -> list[Baseline]:
        if self.costs.n_coupled > 1:
            return [MultinomialBaseline(self.dataset, self._problem)]
        return [Baseline(self.dataset, self._problem, output) for output in self.outputs]

    @cached_property
    def plan(self) -> Plan:
        return self._given_plan or select(self.costs, self._scales)

    @cached_property
    def builders(self) -> list[Builder]:
        """One for each problem. Problems with the same Hessian have the same."""
        given, count = (self.objective, self.costs, self._options.seed), self.costs.n_hessians
        return [Builder(*given, self.shared) for _ in range(count)] * (self.n_problems // count)

    @cached_property
    def _solved_at_once(self) -> list[Solved] | None:
        if self._given_plan or not self.costs.is_small_ridge:
            return None
        optima, self.shared.gram = least_squares(self.objective, list(self.outputs)) or (None, None)
        return optima

    def solver(
        self, k: int, start: Array | None, duals: Array | None = None
    ) -> Task[ProblemSolver]:
        """Return the solver of problem k, ready for its first epoch.

        ``duals`` are those that the solver of a like problem on the same rows ended with.
        """
        if start is not None and not self._problem.fit_intercept and start[:, -1].any():
            return (yield from self.newton(k, start))  # Only it holds an intercept where it is.
        if self._solved_at_once:
            return self._solved_at_once[k]
        if self.plan.method is not Method.SDCA:
            return (yield from self._second_order(k, start, self.plan.method))
        if not self._sdca.can_run:  # Newton's method can handle such values, or explain them.
            return (yield from self.newton(k, start))
        tolerance = yield from self._tolerance(k, None)
        if tolerance.constant_loss <= tolerance.negligible_loss:  # as for a label that no row has
            if self.costs.n_coupled > 1:
                return (yield from self.newton(k, None))
            curvature = 1.0 if self._problem.loss.constant_hessian else EPSILON
            return Solved(
                self._constant_model(k), tolerance.constant_loss, 0.0, None, curvature, Method.SDCA
            )
        sdca = yield from self._sdca.solver(k, self._datafit(k), tolerance, start, duals)
        fallback = partial(self._second_order, k, method=second_order_method(self.costs))
        return SDCAThenNewton(sdca, self.plan.most_passes, self.costs, fallback)

    def _second_order(self, k: int, start: Array | None, method: Method) -> Task[ProblemSolver]:
        if method is not Method.INTERIOR_POINT:
            return (yield from self.newton(k, start))
        tolerance = yield from self._tolerance(k, None)
        solver = WideInteriorPoint(self.objective, self._datafit(k), tolerance, start)
        return ThenNewton(solver, lambda _: self.newton(k, start))  # Its own has too few zeros.

    @cached_property
    def _sdca(self) -> SDCAAssembly:
        given = self.plan.dominant, self.baselines[0].natural_width, self._options.seed
        return SDCAAssembly(self.objective, self.costs, *given)

    def newton(self, k: int, start: Array | Iterate | None) -> Task[Newton]:
        """``start`` is a model, or one that has been measured already."""
        is_warm, datafit, baseline = start is not None, self._datafit(k), self.baselines[k]
        smoothing = smoothing_for(self.objective, baseline, datafit)
        datafit = smoothing.first(datafit)
        if start is None and self._subsample:
            start = yield from self._subsample_warm_start(k, datafit)
        point, tolerance = yield from self._first_point(k, datafit, start)
        self._check_columns(point)
        if not is_warm and start is not None and point.model[:, :-1].any():
            smoothing.trust_sample()
        if not self._problem.penalty.is_smooth:
            steps: Any = ProximalSteps(
                self.objective, self.costs, self.builders[k], self._options.seed
            )
        else:
            steps = LinearSteps(
                self.objective, self.costs, self.builders[k], self._options, self._is_subsample
            )
        solver = Newton(self.objective, point, steps, smoothing, tolerance)
        del point
        yield from solver.start(is_warm)
        return solver

    def _first_point(
        self, k: int, datafit: Datafit, start: Array | Iterate | None
    ) -> Task[tuple[Iterate, Tolerance]]:
        """Begin at the start, unless the constant model is far better."""
        if isinstance(start, Iterate):
            return start, (yield from self._tolerance(k, None))
        if start is not None:
            point = yield from self._iterate(k, datafit, start)
            tolerance = yield from self._tolerance(k, None)
            keeps_intercept = not self._problem.fit_intercept and start[:, -1].any()
            if point.is_finite and (
                keeps_intercept or point.objective <= 2 * tolerance.constant_loss
            ):
                return point, tolerance
        point = yield from self._iterate(k, datafit, self._constant_model(k))
        return point, (yield from self._tolerance(k, point.objective))

    def _constant_model(self, k: int) -> Array:
        model = np.zeros((self.costs.n_coupled, self.dataset.width))
        model[:, -1] = self.baselines[k].intercepts
        return model

    def _scales(self) -> tuple[Array, float]:
        """Return each column's mean square over its L2 penalty, and the loss's natural width.

        A column without any penalty counts as infinite, and one with L1 alone as zero.
        """
        sizes = self.dataset.column_sizes * inverse_or_zero(self.objective.penalty.l2)
        sizes[unpenalised_columns(self.objective)] = np.inf
        return sizes[:-1], self.baselines[0].natural_width

    def _datafit(self, k: int) -> Datafit:
        kind = Multinomial if self.costs.n_coupled > 1 else Envelope
        return kind(self._problem.loss, self.outputs[k], 1 / self.dataset.targets.weight)

    def _tolerance(self, k: int, constant_loss: float | None) -> Task[Tolerance]:
        baseline, dataset = self.baselines[k], self.dataset
        if constant_loss is None and (constant_loss := baseline.exact_loss) is None:
            constant_loss = yield from self.objective.constant_loss(
                self._datafit(k), baseline.intercepts
            )
        return Tolerance(
            self._options.tol or 0.0,
            baseline,
            constant_loss,
            min(dataset.width / dataset.n_rows, 1.0),
        )

    def _iterate(self, k: int, datafit: Datafit, model: Array) -> Task[Iterate]:
        """Measure a first model. This pass is also the check on X."""
        loss, margins = datafit.loss, None
        penalty = self.objective.penalty
        model = penalty.nearest_allowed(model)
        if len(model) > 1:  # Moving all classes alike changes no probability.
            model -= penalty.common_shifts(model)
        is_read_quickly = subsample_rows(self.costs) and not self.dataset.sparse
        if self.dataset.in_memory and not (loss.constant_hessian or is_read_quickly):
            margins = yield from self.objective.margins(model)
        snapshot = Snapshot(datafit, model, margins)
        if not (loss.constant_hessian and self._are_moments_asked_for):
            self._are_moments_asked_for = True
            point = yield from self.objective.at(snapshot)
            self._constant_moments = point.moments if loss.constant_hessian else None
            return point
        point = yield from self.objective.at(snapshot, CurvatureMoments(model, model))
        while self._constant_moments is None:  # The first output measures them for all.
            yield None
        return replace(point, moments=self._constant_moments)

    def _check_columns(self, point: Iterate) -> None:
        if not point.is_finite:
            self.dataset.refuse_non_finite()
        # The gradient shows the size of a column even where its square underflows.
        by_gradient = np.abs(point.gradient) / (np.sqrt(point.squared_slope) or np.inf)
        by_curvature = np.sqrt(point.moments.second / point.moments.total)
        sizes = np.maximum(by_curvature, by_gradient).max(axis=0)[:-1]
        if np.isfinite(point.squared_slope):
            self.dataset.refuse_columns(~(sizes < LARGEST), "too large")
        if not point.is_finite:
            raise ValueError("The loss is not finite for a constant model. Check y and the loss.")
        if not self.objective.penalty.covers_all:
            self.dataset.refuse_columns((sizes > 0) & (sizes < SMALLEST), "too small")

    @cached_property
    def _subsample(self) -> "Assembly | None":
        size = subsample_rows(self.costs) if self._options.batch_size == "auto" else 0
        if not size or self._is_subsample:
            return None
        if self.dataset.sparse and not np.isfinite(self.dataset.column_sizes.sum()):
            return None  # The first pass will name the column.
        subset = sampled_rows(self.dataset, size, self._options.seed)
        options = self._options._replace(tol=subset.width / size / 4)
        if not subset.targets.weight:
            return None
        subsample = Assembly(subset, self._problem, options, self.outputs, is_subsample=True)
        for builder in subsample.builders:  # What it builds will serve the whole table.
            builder.budget = self.costs.first_budget
        return subsample

    @cached_property
    def _subsample_models(self) -> list[Array | None]:
        subsample = self._subsample
        assert subsample is not None

        def solve(k: int) -> Task[Array | None]:
            solver = yield from subsample.newton(k, None)
            for _ in range(_MOST_SUBSAMPLE_EPOCHS):
                yield from solver.epoch()
                if solver.verdict is Verdict.CONVERGED:
                    return solver.model
            return None

        try:
            return run(subsample.dataset.source, map(solve, range(self.n_problems)))
        except ValueError:  # If it is the table's fault, the first pass will say so.
            return [None] * self.n_problems

    def _subsample_warm_start(self, k: int, datafit: Datafit) -> Task[Array | None]:
        """Solve a sample, then descend on more rows with its preconditioner."""
        subsample, model = self._subsample, self._subsample_models[k]
        assert subsample is not None
        preconditioner = subsample.builders[k].kept
        if model is None or preconditioner is None or not self.costs.suits_minibatches:
            return model
        self.builders[k].adopt(subsample.builders[k])
        start = Snapshot(datafit, model)
        return (
            yield from averaged_sgd(
                self.objective, start, preconditioner, subsample.dataset.n_rows, self._options.seed
            )
        )
