"""From an estimator's settings to the solvers of a whole fit."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastsgd._batch.driver import AutomaticSolver
from fastsgd._batch.options import AutomaticOptions
from fastsgd._design.dataset import Dataset
from fastsgd._design.sources import Source
from fastsgd._estimator.loop import Solver
from fastsgd._estimator.settings import Settings
from fastsgd._jit.compilation import Array
from fastsgd._sgd.scheduled import scheduled_solvers


def solvers_for(
    source: Source, targets: Any, settings: Settings, starts: list[Array] | list[None]
) -> Sequence[Solver]:
    problem, options = settings.problem, settings.options
    if not isinstance(options, AutomaticOptions):
        return scheduled_solvers(source, targets, problem, options, starts)
    blocks = source.transformed(targets.encode, problem.loss)
    dataset = Dataset(blocks, targets.n_outputs, problem.fit_intercept)
    start = None if starts[0] is None else np.array(starts)
    return [AutomaticSolver(dataset, problem, options, start)]
