"""From an estimator's settings to the solvers of a whole fit."""

from typing import Any

from fastsgd._compilation import Array
from fastsgd._data.sources import Source
from fastsgd._solvers.automatic import automatic_solver
from fastsgd._solvers.scheduled import scheduled_solvers
from fastsgd._solvers.solver import AutomaticOptions, Solver
from fastsgd._training.settings import Settings


def solvers_for(
    source: Source, targets: Any, settings: Settings, starts: list[Array] | list[None]
) -> list[Solver]:
    problem, options = settings.problem, settings.options
    if not isinstance(options, AutomaticOptions):
        return scheduled_solvers(source, targets, problem, options, starts)
    outputs = (source.transformed(targets.select, k, problem.loss) for k in range(len(starts)))
    return [
        automatic_solver(output, problem, options, start)
        for output, start in zip(outputs, starts, strict=True)
    ]
