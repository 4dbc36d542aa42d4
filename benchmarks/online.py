"""One pass of `partial_fit` in chunks: hashed text, dense correlated rows, and drift."""

import pickle
import tracemalloc
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from sklearn import linear_model

from benchmarks.support import generated
from benchmarks.support.clock import best_seconds, run_python, timed
from benchmarks.support.figures import Figure, Target, duration, ratio, skipped, tracker
from benchmarks.support.fitting import model_of
from benchmarks.support.objective import Array
from benchmarks.support.optimum import excess
from benchmarks.support.sizes import rows
from benchmarks.support.streams import PEERS, chunks_of, feed, hashed_glosses, needs_wordnet
from fastsgd import SGDClassifier, SGDRegressor

_CLASSIFIERS = linear_model.SGDClassifier, SGDClassifier
_COUNTS = "2 classes", "45 classes"
_MB = 10**6


@cache
def _hashed_pass(case: str) -> tuple[list[float], list[float]]:
    """Return the seconds and the held-out accuracies of scikit-learn and of fastsgd."""
    stream, accuracies = hashed_glosses(case), {}
    feed(SGDClassifier(), stream.chunks[:1], stream.classes)

    def run(kind: Any) -> float:
        seconds, model = timed(feed, kind(random_state=0), stream.chunks, stream.classes)
        accuracies[kind] = model.score(*stream.held_out)
        return seconds

    turns = [[run(kind) for kind in _CLASSIFIERS] for _ in range(7 if case == _COUNTS[0] else 1)]
    return np.min(turns, axis=0).tolist(), [accuracies[kind] for kind in _CLASSIFIERS]


@tracker("ratio", dict.fromkeys(_COUNTS, Target(1)))
@needs_wordnet
def track_hashed_speed(case: str) -> Figure:
    """Hashed glosses in chunks of 1,000: scikit-learn's time / ours"""
    return ratio(*_hashed_pass(case)[0])


@tracker("points", dict.fromkeys(_COUNTS, Target(at_most=0)))
@needs_wordnet
def track_hashed_accuracy(case: str) -> Figure:
    """Hashed glosses, one pass: scikit-learn's held-out accuracy less ours"""
    theirs, ours = _hashed_pass(case)[1]
    return Figure(100 * (theirs - ours), f"{theirs:.4f} less {ours:.4f}")


@tracker("accuracy", {"hinge": Target(0.72), "log_loss": Target(0.70), "multinomial": None})
@needs_wordnet
def track_hashed_default_accuracy(case: str) -> Figure:
    """Hashed glosses, 45 classes, one pass at the defaults: held-out accuracy"""
    stream = hashed_glosses(_COUNTS[1])
    model = feed(SGDClassifier(case, random_state=0), stream.chunks, stream.classes)
    return Figure(model.score(*stream.held_out))


@tracker("R2", dict.fromkeys(("280 levels", "320 levels", "3000 levels"), Target(0.95)))
def track_numbers_beside_levels(case: str) -> Figure:
    """One pass over 30k rows whose target is end - start, plus a level's effect: R2"""
    rng, n_levels = np.random.default_rng(0), int(case.split()[0])
    shop, start = rng.integers(n_levels, size=30_000), rng.uniform(0, 1000, 30_000)
    length = rng.exponential(10, 30_000)
    X = pd.DataFrame({"start": start, "end": start + length, "shop": pd.Categorical(shop)})
    y = length + rng.normal(size=n_levels)[shop] + rng.normal(size=30_000)
    return Figure(feed(SGDRegressor(random_state=0), chunks_of(X, y)).score(X, y))


_FIRST_SPARSE_CALL = """
import time, numpy as np, scipy.sparse as sp
from fastsgd import SGDClassifier
X, started = sp.random(1000, 5000, 0.004, "csr", random_state=0), time.process_time()
SGDClassifier().partial_fit(X, np.arange(1000) % 2, [0, 1])
print(time.process_time() - started)
"""


@tracker("seconds", {"empty cache": Target(at_most=5.5)})
def track_sparse_compilation(case: str) -> Figure:
    """The first sparse `partial_fit` of a new installation"""
    with TemporaryDirectory() as cache:
        return Figure(float(run_python(_FIRST_SPARSE_CALL, NUMBA_CACHE_DIR=cache)))


_PEER_CASES = "vowpalwabbit, 2 classes", "vowpalwabbit, 45 classes", "river, 2 classes"


@tracker("ratio", dict.fromkeys(_PEER_CASES))
@needs_wordnet
def track_hashed_peers(case: str) -> Figure:
    """Hashed glosses, one pass: our time / another library's

    Each runs with its own defaults, row by row. Putting rows in its format is not timed.
    """
    library, count = case.split(", ")
    if not find_spec(library):
        return skipped(f"{library} not installed")
    stream = hashed_glosses(count)
    peer, seconds = PEERS[library](len(stream.classes)), 0.0
    for chunk in stream.chunks:
        examples = peer.examples(*chunk)
        seconds += timed(list, map(peer.learn, examples))[0]
    predictions = [peer.predict(example) for example in peer.examples(*stream.held_out)]
    our_seconds, model = timed(feed, SGDClassifier(random_state=0), stream.chunks, stream.classes)
    accuracies = model.score(*stream.held_out), np.mean(predictions == stream.held_out[1])
    note = "{} / {}; accuracy {:.4f} / {:.4f}"
    return Figure(
        our_seconds / seconds, note.format(duration(our_seconds), duration(seconds), *accuracies)
    )


@cache
def _footprints() -> dict[str, list[float]]:
    stream, sizes = hashed_glosses(_COUNTS[1]), {"peak": [], "pickle": []}
    feed(SGDClassifier(), stream.chunks[:1], stream.classes)  # The compiler's memory is not ours.
    for kind in reversed(_CLASSIFIERS):
        tracemalloc.start()
        try:
            model = feed(kind(random_state=0), stream.chunks, stream.classes)
            sizes["peak"].append(tracemalloc.get_traced_memory()[1] / _MB)
        finally:
            tracemalloc.stop()
        sizes["pickle"].append(len(pickle.dumps(model)) / _MB)
    return sizes


@tracker("ratio", dict.fromkeys(("peak", "pickle"), Target(at_most=2)))
@needs_wordnet
def track_hashed_memory(case: str) -> Figure:
    """Hashed glosses, 45 classes: our memory / scikit-learn's"""
    ours, theirs = _footprints()[case]
    return Figure(ours / theirs, f"{ours:.0f} MB / {theirs:.0f} MB")


@cache
def _dense_pass(loss: str) -> tuple[list[float], float]:
    problem = generated.correlated(rows(100_000), 768, loss)
    chunks, classes = chunks_of(problem.X, problem.y), [-1, 1] if loss == "log_loss" else None
    ours = partial(SGDClassifier if classes else SGDRegressor, loss, alpha=1e-4, random_state=0)
    theirs = partial(getattr(linear_model, ours.func.__name__), loss, random_state=0)
    passes: list[Callable[[], Any]] = [
        lambda make=make: feed(make(), chunks, classes) for make in (ours, theirs)
    ]
    return best_seconds(*passes), excess(problem, model_of(passes[0]()))


_LOSSES = "squared_error", "log_loss"


@tracker("ratio", dict.fromkeys(_LOSSES, Target(at_most=5)))
def track_dense_time(case: str) -> Figure:
    """100k raw correlated rows of 768 columns, one pass: our time / scikit-learn's"""
    return ratio(*_dense_pass(case)[0])


@tracker("ratio", dict.fromkeys(_LOSSES, Target(at_most=0.05)))
def track_dense_excess(case: str) -> Figure:
    """100k raw correlated rows of 768 columns, one pass at alpha=1e-4: excess"""
    return Figure(_dense_pass(case)[1])


@tracker("ratio", {"200x300, 5 classes": Target(at_most=30)})
def track_first_chunk(case: str) -> Figure:
    """The first chunk: our time / scikit-learn's"""
    rng, y = np.random.default_rng(0), np.arange(200) % 5
    X = rng.normal(size=(5, 300))[y] * 2 / 300**0.5 + rng.normal(size=(200, 300))
    calls = [lambda kind=kind: kind().partial_fit(X, y, range(5)) for kind in _CLASSIFIERS[::-1]]
    return ratio(*best_seconds(*calls))


def _changing_stream(layout: str, n_before: int, n_after: int) -> tuple[Any, Array]:
    rng, n_rows = np.random.default_rng(0), n_before + n_after
    if layout == "dense":
        X = rng.normal(size=(n_rows, 50)) / 50**0.5
    else:
        fields = [sp.eye_array(100, format="csr")[rng.integers(100, size=n_rows)] for _ in range(5)]
        X = sp.csr_matrix(sp.hstack(fields))
    before, after = (X @ rng.normal(size=(X.shape[1], 2))).T
    signal = np.where(np.arange(n_rows) < n_before, before, after)
    return X, signal / signal.std() + 0.3 * rng.normal(size=n_rows) > 0


@tracker("points", dict.fromkeys(("dense", "one-hot"), Target(at_most=1)))
def track_drift(case: str) -> Figure:
    """15,000 rows after a change: scikit-learn's best accuracy less ours with half_life=2000"""
    n_seen, n_held_out = rows(50_000) + 15_000, 20_000
    X, y = _changing_stream(case, n_seen - 15_000, 15_000 + n_held_out)
    chunks = chunks_of(X[:n_seen], y[:n_seen])

    def accuracy(model: Any) -> float:
        return feed(model, chunks, [False, True]).score(X[n_seen:], y[n_seen:])

    constant = partial(linear_model.SGDClassifier, learning_rate="constant", random_state=0)
    theirs = max(accuracy(constant(eta0=rate)) for rate in np.geomspace(1e-3, 1, 13))
    ours = accuracy(SGDClassifier(half_life=2000))
    return Figure(100 * (theirs - ours), f"{theirs:.4f} less {ours:.4f}")
