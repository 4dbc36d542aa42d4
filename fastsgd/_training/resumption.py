"""What an estimator keeps between calls, so that `partial_fit` carries on where it stopped."""

from typing import Any, TypeAlias
from zlib import crc32

import numpy as np
import scipy.sparse as sp

from fastsgd._data.blocks import Block
from fastsgd._data.inputs import read_start
from fastsgd._data.sources import MemorySource
from fastsgd._solvers.online import NEWTON_LIMIT, OnlineSolver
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


def _fitted_output(fit: dict[str, Any], output: int, n_features: int) -> dict[str, Any]:
    """Return one output's share of what a fit of all outputs hands over."""
    group = output % len(fit["mean"])
    state = fit | {key: fit[key][output] for key in ("loss", "squared_slope", "curvature")}
    state["mean"] = fit["mean"][group]
    state["variance"] = state["curvature"] * fit["variance"][group]
    if n_features <= NEWTON_LIMIT:
        columns = np.arange(n_features) if fit["columns"] is None else fit["columns"]
        narrow = (
            fit["covariance"][group] if "covariance" in fit else np.diag(fit["variance"][group])
        )
        mean, gram = np.zeros(n_features), np.zeros((n_features, n_features))
        mean[columns], gram[np.ix_(columns, columns)] = state["mean"], state["curvature"] * narrow
        state |= {"mean": mean, "gram": gram, "variance": np.diag(gram)}
    return state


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
    if kind == "fitted" and np.ndim(states[0]["loss"]):
        states = [_fitted_output(states[0], k, outputs[0].X.shape[1]) for k in range(n_outputs)]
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
