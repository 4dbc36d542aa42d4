"""One row at a time: the cost of a call, in each library's own row format."""

from collections.abc import Callable
from importlib.util import find_spec
from itertools import islice
from typing import Any, NamedTuple

from sklearn import linear_model

from benchmarks.support import generated
from benchmarks.support.clock import best_seconds
from benchmarks.support.figures import Figure, Target, ratio, skipped, tracker
from benchmarks.support.objective import Array
from benchmarks.support.streams import PEERS, chunks_of, feed, hashed_glosses, needs_wordnet
from fastsgd import SGDClassifier, SGDRegressor

_N_ROWS, _N_COLUMNS = 1000, 24
_N_HASHED_ROWS, _N_TURNS = 20, 4


class _Loops(NamedTuple):
    """Each goes through all rows, one call a row. Putting rows in their format is not timed."""

    partial_fit: Callable[[], Any]
    predict: Callable[[], Any]


def _estimator_loops(estimator: Any, X: Array, y: Array) -> _Loops:
    rows = list(zip(X[:, None], y[:, None], strict=True))
    return _loops(estimator.partial_fit, estimator.predict, rows)


def _river_loops(X: Array, y: Array) -> _Loops:
    from river.linear_model import LinearRegression

    model = LinearRegression()
    rows = [(dict(enumerate(x)), target) for x, target in zip(X.tolist(), y.tolist(), strict=True)]
    return _loops(model.learn_one, model.predict_one, rows)


def _vowpal_wabbit_loops(X: Array, y: Array) -> _Loops:
    from vowpalwabbit import Workspace

    model = Workspace(quiet=True)
    features = [" ".join(f"{j}:{value:.6g}" for j, value in enumerate(x)) for x in X]
    rows = [(f"{target:.6g} | {text}",) for target, text in zip(y, features, strict=True)]
    return _loops(model.learn, model.predict, rows)


def _loops(learn: Callable[..., Any], predict: Callable[..., Any], rows: list[Any]) -> _Loops:
    return _Loops(lambda: [learn(*row) for row in rows], lambda: [predict(row[0]) for row in rows])


_LIBRARIES: dict[str, Callable[[Array, Array], _Loops]] = {
    "fastsgd": lambda X, y: _estimator_loops(SGDRegressor(random_state=0), X, y),
    "sklearn": lambda X, y: _estimator_loops(linear_model.SGDRegressor(random_state=0), X, y),
    "river": _river_loops,
    "vowpalwabbit": _vowpal_wabbit_loops,
}


def _against_ours(library: str, method: str) -> Figure:
    if not find_spec(library):
        return skipped(f"{library} not installed")
    problem = generated.well_conditioned(_N_ROWS, _N_COLUMNS)
    both = [_LIBRARIES[name](problem.X, problem.y) for name in (library, "fastsgd")]
    for loops in both:
        loops.partial_fit()
    seconds = best_seconds(*(getattr(loops, method) for loops in both))
    return ratio(*(total / _N_ROWS for total in seconds))


_CASES = {"sklearn": Target(15), "river": None, "vowpalwabbit": None}


@tracker("ratio", _CASES)
def track_row_partial_fit(case: str) -> Figure:
    """`partial_fit` on one row of 24 columns: the other library's time / ours"""
    return _against_ours(case, "partial_fit")


@tracker("ratio", _CASES)
def track_row_predict(case: str) -> Figure:
    """`predict` on one row of 24 columns: the other library's time / ours"""
    return _against_ours(case, "predict")


@tracker("ratio", dict.fromkeys(("constant", "invscaling"), Target(10)))
def track_row_schedule(case: str) -> Figure:
    """`partial_fit` on one row of 24 columns under a named schedule: scikit-learn's time / ours"""
    problem, kinds = (
        generated.well_conditioned(_N_ROWS, _N_COLUMNS),
        (linear_model.SGDRegressor, SGDRegressor),
    )
    both = [_estimator_loops(kind(learning_rate=case), problem.X, problem.y) for kind in kinds]
    return ratio(
        *(total / _N_ROWS for total in best_seconds(*(loops.partial_fit for loops in both)))
    )


_HASHED_CASES = {
    "sklearn, 2 classes": Target(10),
    "sklearn, 45 classes": Target(10),
    "river, 2 classes": None,
    "vowpalwabbit, 2 classes": None,
    "vowpalwabbit, 45 classes": None,
}


def _test_then_train(library: str, count: str) -> Callable[[], Any]:
    """Return a loop over new rows at each call, for a model that has seen a chunk."""
    stream = hashed_glosses(count)
    X, y = stream.held_out
    if library in PEERS:
        peer = PEERS[library](len(stream.classes))
        rows, predict, learn = iter(peer.examples(X, y)), peer.predict, peer.learn
    else:
        kind = SGDClassifier if library == "fastsgd" else linear_model.SGDClassifier
        model = feed(kind(random_state=0), stream.chunks[:1], stream.classes)
        rows = iter(chunks_of(X[: _N_TURNS * _N_HASHED_ROWS], y[: _N_TURNS * _N_HASHED_ROWS], 1))
        predict, learn = lambda row: model.predict(row[0]), lambda row: model.partial_fit(*row)
    return lambda: [(predict(row), learn(row)) for row in islice(rows, _N_HASHED_ROWS)]


@tracker("ratio", _HASHED_CASES)
@needs_wordnet
def track_row_hashed(case: str) -> Figure:
    """One hashed gloss, predicted and then learnt: the other library's time / ours"""
    library, count = case.split(", ")
    if not find_spec(library):
        return skipped(f"{library} not installed")
    loops = (_test_then_train(name, count) for name in (library, "fastsgd"))
    return ratio(*(total / _N_HASHED_ROWS for total in best_seconds(*loops, repeats=_N_TURNS)))
