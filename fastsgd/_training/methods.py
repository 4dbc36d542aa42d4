"""From an estimator's settings to the solvers of a whole fit."""

from typing import Any

import numpy as np

from fastsgd._compilation import Array
from fastsgd._data.dataset import Dataset
from fastsgd._data.sources import Source
from fastsgd._solvers.automatic import AutomaticSolver
from fastsgd._solvers.scheduled import scheduled_solvers
from fastsgd._solvers.solver import AutomaticOptions, Solver
from fastsgd._training.settings import Settings


def solvers_for(
    source: Source, targets: Any, settings: Settings, starts: list[Array] | list[None]
) -> list[Solver]:
    problem, options = settings.problem, settings.options
    if not isinstance(options, AutomaticOptions):
        return scheduled_solvers(source, targets, problem, options, starts)
    blocks = source.transformed(targets.encode, problem.loss)
    dataset = Dataset(blocks, targets.n_outputs, problem.fit_intercept)
    start = None if starts[0] is None else np.array(starts)
    return [AutomaticSolver(dataset, problem, options, start)]
