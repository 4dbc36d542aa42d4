"""Streams of chunks for `partial_fit`, and the same rows as other online libraries take them."""

from collections.abc import Callable
from functools import cache, wraps
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from benchmarks.support import corpora
from benchmarks.support.figures import Figure, skipped
from benchmarks.support.objective import Array

Chunk = tuple[Any, Array]

_CHUNK_ROWS = 1000
_ARTIFACTS = 6  # The largest class of nouns.


class Stream(NamedTuple):
    chunks: list[Chunk]
    held_out: Chunk
    classes: Array


def chunks_of(X: Any, y: Array, size: int = _CHUNK_ROWS) -> list[Chunk]:
    return [(X[first : first + size], y[first : first + size]) for first in range(0, len(y), size)]


def feed(model: Any, chunks: list[Chunk], classes: Any = None) -> Any:
    keywords = {} if classes is None else {"classes": classes}
    for X, y in chunks:
        model.partial_fit(X, y, **keywords)
    return model


@cache
def hashed_glosses(count: str) -> Stream:
    """The shuffled glosses in 2^20 columns, as "2 classes" or "45 classes", with 15% held out."""
    X, y = corpora.glosses("hashed")
    order, n_seen = np.random.default_rng(0).permutation(len(y)), len(y) * 85 // 100
    classes = np.arange(int(count.split()[0]))
    X, y = X[order], (y[order] == _ARTIFACTS) * 1 if len(classes) == 2 else y[order]
    return Stream(chunks_of(X[:n_seen], y[:n_seen]), (X[n_seen:], y[n_seen:]), classes)


def needs_wordnet(measure: Callable[[str], Figure]) -> Callable[[str], Figure]:
    @wraps(measure)
    def measure_or_skip(case: str) -> Figure:
        return measure(case) if corpora.WORDNET.exists() else skipped("wordnet-base not installed")

    return measure_or_skip


def _entries(X: Any) -> list[dict[int, float]]:
    columns, values = X.indices.tolist(), X.data.tolist()
    spans = pairwise(X.indptr.tolist())
    return [dict(zip(columns[a:b], values[a:b], strict=True)) for a, b in spans]


class RiverRows:
    """Logistic regression for two classes."""

    def __init__(self, n_classes: int) -> None:
        from river.linear_model import LogisticRegression

        self._model = LogisticRegression()

    def examples(self, X: Any, y: Array) -> list[Any]:
        return list(zip(_entries(X), (y > 0).tolist(), strict=True))

    def learn(self, example: Any) -> None:
        self._model.learn_one(*example)

    def predict(self, example: Any) -> int:
        return int(self._model.predict_one(example[0]))


class VowpalWabbitRows:
    """The hinge loss on 2^20 weights for each class, from text lines that it parses as it goes."""

    def __init__(self, n_classes: int) -> None:
        from vowpalwabbit import Workspace

        self._is_binary = n_classes == 2
        options = {"b": 20} if self._is_binary else {"b": 26, "oaa": n_classes}
        self._model = Workspace(quiet=True, loss_function="hinge", **options)

    def examples(self, X: Any, y: Array) -> list[Any]:
        texts = (" ".join(f"{j}:{value:.6g}" for j, value in row.items()) for row in _entries(X))
        labels = 2 * y - 1 if self._is_binary else y + 1
        return [f"{label} | {text}" for label, text in zip(labels, texts, strict=True)]

    def learn(self, example: str) -> None:
        self._model.learn(example)

    def predict(self, example: str) -> int:
        prediction = self._model.predict(example[example.index("|") :])
        return int(prediction > 0) if self._is_binary else prediction - 1


PEERS = {"river": RiverRows, "vowpalwabbit": VowpalWabbitRows}
