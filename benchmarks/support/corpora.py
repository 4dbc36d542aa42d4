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
