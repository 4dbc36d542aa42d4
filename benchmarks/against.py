"""Fits that reach every method, run by this checkout and by another in turn.

    git worktree add ../release <commit> && python -m benchmarks.against ../release

It shows whether a change kept the coefficients, the method and the time of each.
"""

import argparse
import pickle
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import fastsgd
from benchmarks.support import generated
from benchmarks.support.clock import best_seconds, run_python
from benchmarks.support.figures import duration, table_head, table_row

_STATED = {"alpha": 1e-4, "epsilon": 0.1, "random_state": 0}
_SCHEDULE = {"learning_rate": "constant", "eta0": 1e-3, "tol": None, "max_iter": 3}


def _in_chunks(model: Any, X: Any, y: Any, size: int, **options: Any) -> Any:
    for first in range(0, len(y), size):
        model.partial_fit(X[first : first + size], y[first : first + size], **options)
    return model


def _fits() -> Iterator[tuple[str, Callable[[], Any]]]:
    regressor = partial(fastsgd.SGDRegressor, **_STATED)
    classifier = partial(fastsgd.SGDClassifier, **_STATED)
    small, tall = generated.correlated(500, 10), generated.correlated(200_000, 50)
    counts, wide = generated.correlated(200_000, 50, "poisson"), generated.correlated(300, 1500)
    words = generated.one_hot(20_000, 20_000, "log_loss", skew=3)
    plain, broad = generated.well_conditioned(100_000, 20), generated.correlated(3000, 400)
    X, y, classes = tall.X[:20_000, :12], tall.y[:20_000], np.arange(20_000) % 3
    frame = pd.DataFrame(X).add_prefix("x").assign(shop=pd.Categorical(classes), day=y.round())
    frame["day"] = "day " + frame["day"].astype(str)
    levels, unit = np.digitize(y, [-1, 0, 1]), words.X / 40**0.5

    yield "small", lambda: regressor().fit(small.X, small.y)
    yield "tall", lambda: regressor().fit(tall.X, tall.y)
    yield "tall Poisson", lambda: regressor("poisson").fit(counts.X, counts.y)
    yield "wide", lambda: regressor().fit(wide.X, wide.y)
    yield "quantile", lambda: regressor("quantile").fit(X, y)
    yield "lasso", lambda: regressor(penalty="l1", alpha=0.01).fit(X, y)
    yield "multinomial", lambda: classifier("multinomial").fit(X, levels)
    yield "sparse", lambda: regressor().fit(words.X, words.y)
    yield "sparse hinge", lambda: classifier().fit(unit, words.y)
    yield "sparse log loss", lambda: classifier("log_loss").fit(unit, words.y)
    yield "sparse L1", lambda: classifier("log_loss", penalty="l1").fit(unit, words.y)
    yield "frame", lambda: regressor(standardize=True).fit(frame, y)
    yield "stream", lambda: regressor("huber").fit_stream(lambda: [(X[:5000], y[:5000])] * 2)
    yield "ridge CV", lambda: fastsgd.SGDRegressorCV(alphas=[1, 0.1, 1e-3]).fit(X, y)
    yield "per-sample", lambda: regressor(**_SCHEDULE).fit(plain.X, plain.y)
    yield "minibatch", lambda: regressor(**_SCHEDULE, batch_size=32).fit(plain.X, plain.y)
    yield "sparse per-sample", lambda: classifier(**_SCHEDULE, penalty="l1").fit(unit, classes)
    yield "scheduled rows", lambda: _in_chunks(regressor(**_SCHEDULE), plain.X, plain.y[:2000], 1)
    yield "online rows", lambda: _in_chunks(regressor(), X, y[:2000], 1)
    yield "online narrow", lambda: _in_chunks(regressor("huber"), X, y, 1000)
    yield "online dense", lambda: _in_chunks(regressor(), broad.X, broad.y, 1000)
    yield "online sparse", lambda: _in_chunks(classifier(), unit, classes, 1000, classes=[0, 1, 2])


def record(path: str) -> None:
    """Save the coefficients, the method and the best time of each fit."""
    results = {}
    for name, fit in _fits():
        model = fit()
        results[name] = np.append(model.coef_, model.intercept_), model.solver_, *best_seconds(fit)
    Path(path).write_bytes(pickle.dumps(results))


def _recorded_by(checkout: Path) -> dict[str, tuple[Any, str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "fits.pickle")
        run_python(
            f"sys.path.insert(0, {str(checkout)!r}); import fastsgd; del sys.path[0]\n"
            f"from benchmarks.against import record; record({str(path)!r})"
        )
        return pickle.loads(path.read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    parser.add_argument("checkout", type=Path, help="the root of the other checkout")
    parser.add_argument("--turns", type=int, default=3, help="processes on each side")
    arguments = parser.parse_args()
    sides = Path(__file__).parents[1], arguments.checkout.resolve()
    ours, theirs = zip(*(map(_recorded_by, sides) for _ in range(arguments.turns)), strict=True)
    print(table_head("Fit", "solver_", "Coefficients differ by", "Time", "Over the other's"))
    for name, (model, solver, _) in ours[0].items():
        other, other_solver, _ = theirs[0][name]
        seconds, other_seconds = (min(turn[name][2] for turn in side) for side in (ours, theirs))
        method = solver if solver == other_solver else f"{solver}, was {other_solver}"
        change = f"{np.abs(model - other).max() / np.abs(other).max():.1g}"
        print(table_row(name, method, change, duration(seconds), f"{seconds / other_seconds:.2f}"))


if __name__ == "__main__":
    main()
