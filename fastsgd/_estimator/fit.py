"""A whole fit. Stopping, callbacks and Ctrl-C happen here, between kernel calls."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastsgd._auto.choice import chosen_problems
from fastsgd._batch.driver import AutomaticSolver
from fastsgd._design.blocks import Block
from fastsgd._design.dataset import Dataset
from fastsgd._design.sources import Source
from fastsgd._estimator.column_options import ColumnOptions
from fastsgd._estimator.history import History
from fastsgd._estimator.model import Model
from fastsgd._estimator.prediction import margins
from fastsgd._estimator.settings import Settings
from fastsgd._input.encoding import Encoding
from fastsgd._jit.compilation import Array
from fastsgd._objective.penalty import Penalty, Problem
from fastsgd._online.summary import FitSummary, describe_objective
from fastsgd._sgd.learner import ScheduledFit
from fastsgd._sgd.scheduled import ScheduledOptions


class Fit:
    """``start`` has a row for each output, which ends in its intercept."""

    def __init__(
        self,
        source: Source,
        targets: Any,
        encoding: Encoding,
        settings: Settings,
        start: Array | None,
    ) -> None:
        self._targets, self._settings = targets, settings
        problem, options = settings.problem, settings.options
        self._unfitted = Model(encoding, getattr(targets, "classes", None), None, options.seed)
        self.solver: ScheduledFit | AutomaticSolver
        if isinstance(options, ScheduledOptions):
            self.solver = ScheduledFit(source, targets, problem, options, start)
            return
        columns = ColumnOptions.of(settings, encoding)
        blocks = source.transformed(targets.encode, problem.loss)
        dataset = Dataset(blocks, targets.n_outputs, problem.fit_intercept)
        kinds = encoding.groups, encoding.is_level, self._unfitted.classes is not None
        chosen = chosen_problems(dataset, problem, settings.auto, *kinds)
        applied = {each: columns.applied(each, dataset) for each in set(chosen)}
        self._problems = [applied[each] for each in chosen]
        self.solver = AutomaticSolver(dataset, self._problems, options, start)

    def epochs(
        self,
        max_epochs: int,
        history: History,
        validation: Block | None,
        predict: Callable[[Array], Array],
        has_callbacks: bool,
    ) -> Iterator[bool]:
        """After each epoch, yield whether it is the last. ``predict`` turns margins to targets."""
        solver, targets, score = self.solver, self._targets, None
        if isinstance(solver, AutomaticSolver) and validation is None and not has_callbacks:
            solver.allow_waves(max_epochs)
        for epoch in range(max_epochs):
            solver.run_epoch()
            if validation is not None:
                weights = solver.model
                predictions = predict(margins(validation.X, weights[:, :-1], weights[:, -1]))
                score = targets.score(targets.score_terms(validation, predictions))
            solver.review(score)
            history.add(solver.objective, solver.rate, score)
            yield solver.finished or epoch + 1 == max_epochs
            if solver.finished:
                return

    def model_so_far(self) -> Model:
        return self._unfitted.with_weights(self.solver.model)

    def conclude(self, history: Array) -> Model:
        solver, settings = self.solver, self._settings
        model = replace(
            self._unfitted,
            n_rows_seen=float(len(history) * solver.n_rows),
            intercept_is_fitted=settings.problem.fit_intercept,
            known_history=history,
        )
        if isinstance(solver, ScheduledFit):
            return replace(model, learner=solver.conclude())
        by_column = bool(settings.column_options)
        description = describe_objective(settings.problem, settings.auto, self._targets, by_column)
        chosen = _of_all_outputs(self._problems)
        summary = FitSummary(solver.conclude(), description, solver.name, solver.converged, *chosen)
        return replace(model, learner=summary).with_weights(solver.model)


def _of_all_outputs(problems: list[Problem]) -> tuple[Penalty, Any]:
    """Return the penalty and the epsilon, with a row or a value for each output if they differ."""
    if len(set(problems)) == 1:
        return problems[0].penalty, problems[0].epsilon
    l1, l2, epsilons = zip(
        *((p.penalty.l1, p.penalty.l2, p.epsilon) for p in problems), strict=True
    )
    penalty = Penalty(*(np.vstack(np.broadcast_arrays(*values)) for values in (l1, l2)))
    return penalty, None if epsilons[0] is None else np.array(epsilons)


def first_weights(coef: Any, intercept: Any, n_outputs: int, width: int) -> Array | None:
    """Return the start of a fit, from ``coef_init`` and ``intercept_init``."""
    if coef is None and intercept is None:
        return None
    weights = np.zeros((n_outputs, width + 1))
    if coef is not None:
        weights[:, :-1] = checked_start("coef", coef, (n_outputs, width))
    if intercept is not None:
        weights[:, -1] = checked_start("intercept", intercept, (n_outputs,))
    return weights


def checked_start(name: str, given: Any, shape: tuple[int, ...]) -> Array:
    values = np.asarray(given.toarray() if sp.issparse(given) else given, np.float64)
    if values.shape != shape and not (shape[0] == 1 and values.size == shape[-1]):
        raise ValueError(
            f"Provided {name}_init does not match dataset: it has shape {values.shape}, "
            f"not {shape}. After a change of columns or classes, set warm_start=False."
        )
    if not np.isfinite(values).all():
        raise ValueError(f"{name}_init contains NaN or infinity. Start from finite values.")
    return values.reshape(shape)
