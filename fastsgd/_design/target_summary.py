"""As much of y as it takes to find the best constant model."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import norm

from fastsgd._design.blocks import Block
from fastsgd._design.label_matrix import LabelMatrix
from fastsgd._jit.compilation import Array

_SAMPLE_ROWS = 1024  # They place a median to within a twentieth of the spread.


@dataclass(frozen=True)
class TargetSummary:
    """The weighted mean and the largest magnitude of each output, and a sample of y."""

    weight: float
    mean: Array
    largest: Array
    sample: Array
    sample_weights: Array
    weights_norm: float = 0.0
    weights_are_counts: bool = True

    @property
    def effective_rows(self) -> float:
        """Whole weights count as repeated rows. Others have no unit (Kish, 1965)."""
        return self.weight if self.weights_are_counts else (self.weight / self.weights_norm) ** 2

    @classmethod
    def of(cls, block: Block, n_outputs: int) -> Self:
        y, weights = block.y, block.weights if len(block.weights) else None
        if weights is not None:
            y, weights = y[weights > 0], weights[weights > 0]
        weight = float(len(y) if weights is None else weights.sum())
        if not weight:
            return cls(0.0, np.zeros(n_outputs), np.zeros(n_outputs), np.empty(0), np.empty(0))
        if isinstance(y, LabelMatrix):
            counts = y.T @ (np.ones(len(y)) if weights is None else weights)
            mean, largest = np.minimum(2 * counts / weight - 1, 1.0), np.ones(n_outputs)
            y = np.zeros(len(y))  # A classifier's baseline needs only the mean, and no sample.
        elif y.dtype.kind == "i":
            mean, largest = 2 * np.bincount(y, weights, n_outputs) / weight - 1, np.ones(n_outputs)
        else:
            low, high = np.atleast_1d(y.min(axis=0), y.max(axis=0))
            mean = y.mean(axis=0) if weights is None else (weights / weight) @ y
            # Clipping makes the mean of a constant target exact.
            mean, largest = np.minimum(np.maximum(mean, low), high), np.maximum(-low, high)
        if weights is None:
            return cls(weight, mean, largest, *_thinned(y, None), weight**0.5)
        are_counts = np.array_equal(weights, np.rint(weights))
        return cls(weight, mean, largest, *_thinned(y, weights), norm(weights), are_counts)

    def __add__(self, other: Self) -> "TargetSummary":
        if not (self.weight and other.weight):
            return self if self.weight else other
        weight = self.weight + other.weight
        sample = np.concatenate([self.sample, other.sample])
        return TargetSummary(
            weight,
            self.mean + (other.mean - self.mean) * (other.weight / weight),
            np.maximum(self.largest, other.largest),
            *_thinned(sample, np.concatenate([self.sample_weights, other.sample_weights])),
            float(np.hypot(self.weights_norm, other.weights_norm)),
            self.weights_are_counts and other.weights_are_counts,
        )


def _thinned(y: Array, weights: Array | None) -> tuple[Array, Array]:
    """Return a systematic sample of the rows, with weights of the same sum."""
    if len(y) <= _SAMPLE_ROWS:
        return y.copy(), np.ones(len(y)) if weights is None else weights
    places = (np.arange(_SAMPLE_ROWS) + 0.5) / _SAMPLE_ROWS
    if weights is None:
        return y[(places * len(y)).astype(int)], np.full(_SAMPLE_ROWS, len(y) / _SAMPLE_ROWS)
    running = np.cumsum(weights)
    rows = np.searchsorted(running, places * running[-1])
    return y[rows], np.full(_SAMPLE_ROWS, running[-1] / _SAMPLE_ROWS)
