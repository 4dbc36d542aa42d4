"""What an estimator keeps between calls, so that `partial_fit` carries on where it stopped."""

from typing import Any, TypeAlias
from zlib import crc32

import numpy as np
import scipy.sparse as sp

from fastsgd._data.blocks import Block
from fastsgd._data.inputs import read_start
from fastsgd._data.sources import MemorySource
from fastsgd._solvers.online import OnlineSolver
from fastsgd._solvers.scheduled import ScheduledSolver
from fastsgd._solvers.solver import AutomaticOptions, Solver
from fastsgd._training.settings import Settings

# Plain data, since it is pickled: the "seed", the solver "states" of the outputs,
# and the fingerprint of the model that was "published" with them.
Checkpoint: TypeAlias = dict[str, Any]


def fingerprint(coef: Any, intercept: Any) -> int:
    """Return a checksum of the public model, to notice when the caller has changed it."""
    if type(coef) is np.ndarray and type(intercept) is np.ndarray:
        return crc32(coef.tobytes(), crc32(intercept.tobytes()))
    return fingerprint(coef.toarray() if sp.issparse(coef) else np.array(coef), np.array(intercept))


def resumed_solvers(
    outputs: list[Block], settings: Settings, checkpoint: Checkpoint, coef: Any, intercept: Any
) -> list[Solver]:
    """Carry on from the states if they suit these settings, and from a ``coef_`` set by hand."""
    problem, options, n_outputs = settings.problem, settings.options, len(outputs)
    automatic = isinstance(options, AutomaticOptions)
    states = checkpoint.get("states", [{}])
    kind = states[0].get("kind")
    if kind not in (("online", "fitted") if automatic else ("scheduled",)):
        kind, states = None, [{}] * n_outputs
    starts: Any = [None] * n_outputs
    if kind in (None, "fitted") or checkpoint["published"] != fingerprint(coef, intercept):
        starts = read_start(coef, intercept, n_outputs, outputs[0].X.shape[1])
    given = zip(outputs, starts, states, strict=True)
    if isinstance(options, AutomaticOptions):
        seed = options.seed if options.shuffle else None
        return [OnlineSolver(block, problem, seed, start, state) for block, start, state in given]
    return [
        ScheduledSolver(MemorySource(block), problem, options, start, state)
        for block, start, state in given
    ]
