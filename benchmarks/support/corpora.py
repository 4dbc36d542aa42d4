"""Real text and images, from two Debian packages.

    apt-get install --no-install-recommends wordnet-base dataset-fashion-mnist

WordNet 3.0 is Princeton University's, and its lexicographers assigned the 45 classes.
Fashion-MNIST is Zalando Research's (Xiao, Rasul and Vollgraf, 2017).
"""

import gzip
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer, TfidfVectorizer

from benchmarks.support.objective import Array
from benchmarks.support.sizes import rows

WORDNET, FASHION = Path("/usr/share/wordnet"), Path("/usr/share/datasets/fashion-mnist")

_VECTORISERS = {
    "tfidf": TfidfVectorizer(),
    "counts": CountVectorizer(ngram_range=(1, 2), dtype=np.float64),
    "hashed": HashingVectorizer(ngram_range=(1, 2)),
}


@cache
def glosses(form: str) -> tuple[Any, Array]:
    """117,659 definitions sorted by class: TF-IDF of words, or words and pairs as counts."""
    files = (WORDNET / f"data.{part}" for part in ("noun", "verb", "adj", "adv"))
    lines = [line for file in files for line in file.read_text().splitlines() if line[0] != " "]
    lines = lines[:: len(lines) // rows(len(lines))]
    X = _VECTORISERS[form].fit_transform(line.partition(" | ")[2] for line in lines)
    return X, np.array([int(line.split(maxsplit=2)[1]) for line in lines])


@cache
def _nouns() -> tuple[Any, Array]:
    """The nouns that have a broader term, as TF-IDF, and that term: its row, if it has one."""
    entries = (WORDNET / "data.noun").read_text().splitlines()
    entries = [entry for entry in entries if entry[0] != " " and " @ " in entry]
    X = TfidfVectorizer().fit_transform(entry.partition(" | ")[2] for entry in entries)
    numbers = {entry[:8]: k for k, entry in enumerate(entries)}
    parents = [entry.partition(" @ ")[2][:8] for entry in entries]
    return X, np.array([numbers.setdefault(parent, len(numbers)) for parent in parents])


def parents() -> tuple[Any, Array]:
    """22,611 nouns, in the 505 broader terms that have twenty or more directly under them."""
    X, parent = _nouns()
    kept = np.flatnonzero(np.bincount(parent)[parent] >= 20)
    kept = kept[: rows(len(kept))]
    return X[kept], np.unique(parent[kept], return_inverse=True)[1]


def broader_terms() -> tuple[Any, Any]:
    """The nouns, labelled with each of the 168 terms that have 300 to 30,000 of them beneath."""
    X, parent = _nouns()
    count = parent.max() + 1
    step = sp.csr_array((np.ones(len(parent)), (np.arange(len(parent)), parent)), (count, count))
    labels = reached = step[: len(parent)]
    while (reached := reached @ step).nnz:
        labels = labels + reached
    sizes, kept = labels.sum(axis=0), slice(None, None, len(parent) // rows(len(parent)))
    return X[kept], sp.csr_matrix(labels[kept][:, (sizes >= 300) & (sizes <= 30_000)], dtype=int)


def generated_classes(n_classes: int, n_rows: int, n_words: int) -> tuple[Any, Array]:
    """Rows of twelve words: three of a dozen that are typical of the class, and nine by Zipf."""
    generator = np.random.default_rng(0)
    y, typical = (
        generator.integers(n_classes, size=n_rows),
        generator.integers(12, size=(n_rows, 3)),
    )
    own = generator.integers(n_words, size=(n_classes, 12))[y[:, None], typical]
    words = np.hstack([own, generator.zipf(1.3, (n_rows, 9)) % n_words])
    entries = np.full(words.size, 12**-0.5), (np.repeat(np.arange(n_rows), 12), words.ravel())
    return sp.csr_matrix(entries, (n_rows, n_words)), y


@cache
def embeddings() -> tuple[Array, Array]:
    """The TF-IDF glosses reduced to 384 dense columns, as rows of unit length."""
    X, y = glosses("tfidf")
    X = TruncatedSVD(384, n_iter=3, random_state=0).fit_transform(X)
    return X / np.maximum(np.linalg.norm(X, axis=1, keepdims=True), 1e-12), y


@cache
def fashion() -> tuple[Array, Array]:
    """60,000 images of 784 pixels from 0 to 255, as uint8, in 10 classes."""
    pixels, labels = (
        np.frombuffer(gzip.decompress((FASHION / name).read_bytes()), np.uint8, offset=header)
        for name, header in (("train-images-idx3-ubyte.gz", 16), ("train-labels-idx1-ubyte.gz", 8))
    )
    n_rows = rows(len(labels))
    return pixels.reshape(-1, 784)[:n_rows], labels[:n_rows].astype(int)
