"""How y becomes one or more problems with a single numeric target."""

import warnings
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from fastsgd._design.blocks import Block
from fastsgd._design.label_matrix import LabelMatrix
from fastsgd._input.inputs import read_numbers
from fastsgd._input.labels import read_labels, weights_of_classes
from fastsgd._jit.compilation import Array
from fastsgd.losses import Loss

_FEW_CLASSES = 20  # So many may well have a row each, as in a small example.
# The time to fit a class for each row grows as their square. Past this many, it is refused.
_MOST_SINGLE_CLASSES = 1000


@dataclass(frozen=True)
class Values:
    """The targets of a regression: each column of y is a problem."""

    n_outputs: int

    @property
    def has_plain_rows(self) -> bool:
        """Whether a row has one target, and no weight but its own."""
        return self.n_outputs == 1

    @staticmethod
    def read(y: Any) -> Array:
        values = read_numbers(y, "y")
        return values[:, 0] if values.shape[1:] == (1,) else values

    @classmethod
    def of(cls, block: Block) -> Self:
        return cls(block.y[0].size)

    def __add__(self, other: Self) -> Self:
        self.check_same(other)
        return self

    def check_same(self, other: Self) -> None:
        if other != self:
            raise ValueError(
                f"y has {other.n_outputs} columns, but earlier rows had {self.n_outputs}. "
                "Keep them the same, or start over with fit."
            )

    def encode(self, block: Block, loss: Loss) -> Block:
        """Return the block with checked targets for all outputs: a column each, if several."""
        self.check_same(self.of(block))
        loss.check_targets(block.y[block.weights > 0] if len(block.weights) else block.y)
        return block

    def score_terms(self, block: Block, predictions: Array) -> list[Array]:
        y, weights = block.y.reshape(len(block.y), -1), _weights_of(block)
        mean = np.average(y, axis=0, weights=weights)
        errors = y - predictions.reshape(y.shape)
        weight = np.full(len(mean), weights.sum())
        return [np.array([weight, mean, weights @ (y - mean) ** 2, weights @ errors**2])]

    def score(self, terms: list[Array]) -> float:
        """Return R^2, averaged over the outputs, from the terms of all blocks."""
        weight, mean, spread, error = np.stack(terms, axis=1)
        between = weight * (mean - np.average(mean, axis=0, weights=weight)) ** 2
        total, error = (spread + between).sum(axis=0), error.sum(axis=0)
        return float(
            np.where(total > 0, 1 - error / np.where(total > 0, total, 1), error == 0).mean()
        )


@dataclass(frozen=True)
class LabelWeights:
    """The summed sample weight of each label."""

    weights: dict[Any, float]
    dtype: np.dtype
    n_rows: int

    @classmethod
    def of(cls, block: Block) -> Any:
        if isinstance(block.y, LabelMatrix):
            return MultiLabels(block.y.shape[1])
        labels = np.unique(block.y)
        sums = np.bincount(np.searchsorted(labels, block.y), _weights_of(block))
        return cls(
            dict(zip(labels.tolist(), sums.tolist(), strict=True)), labels.dtype, len(block.y)
        )

    def __add__(self, other: Self) -> "LabelWeights":
        if not isinstance(other, LabelWeights):
            return other + self  # It refuses.
        weights = Counter(self.weights)
        weights.update(other.weights)
        dtype = np.result_type(self.dtype, other.dtype)
        return LabelWeights(dict(weights), dtype, self.n_rows + other.n_rows)

    def check_are_classes(self) -> None:
        """Object to a target with about a class for each row, such as a price or an id."""
        n_classes = len(self.weights)
        if n_classes <= max(self.n_rows / 2, _FEW_CLASSES):
            return
        message = (
            f"y has {n_classes:,} classes in {self.n_rows:,} rows, so most have a single row. "
            "For a quantity use SGDRegressor; otherwise merge the rare classes."
        )
        if n_classes > _MOST_SINGLE_CLASSES:
            raise ValueError(message)
        warnings.warn(message, stacklevel=4)


@dataclass(frozen=True)
class Labels:
    """The targets of a classification: each class against the rest, or one problem for two."""

    classes: Array
    class_weights: Array | None

    read = staticmethod(read_labels)

    @classmethod
    def weighted(cls, classes: Array, class_weight: Any, totals: Array | None = None) -> Self:
        if len(classes) < 2:
            raise ValueError(
                f"The number of classes has to be greater than one; got {len(classes)} class."
            )
        if class_weight is None:
            return cls(classes, None)
        if class_weight != "balanced":
            weights = weights_of_classes(class_weight, classes)
        elif totals is None:
            raise ValueError(
                "class_weight 'balanced' is not supported for partial_fit, which cannot know the "
                "class frequencies. Pass a dict, from compute_class_weight on a sample."
            )
        else:
            weights = np.where(totals > 0, totals.mean() / totals, 0.0)
        if not np.all(np.isfinite(weights) & (weights >= 0)):
            raise ValueError(f"class_weight must be finite and not negative; got {class_weight}.")
        return cls(classes, weights)

    @property
    def has_plain_rows(self) -> bool:
        return self.class_weights is None

    @property
    def n_outputs(self) -> int:
        return 1 if len(self.classes) == 2 else len(self.classes)

    def encode(self, block: Block, loss: Loss) -> Block:
        """Return the weighted block, with y as -1 and 1 for two classes, else as class numbers."""
        numbers, weights = None, block.weights
        if self.n_outputs > 1 or self.class_weights is not None:
            # In range even for the new label of a stream that changed, which the pass refuses.
            numbers = np.searchsorted(self.classes[:-1], block.y)
        if self.class_weights is not None:
            weights = _weights_of(block) * self.class_weights[numbers]
        y = numbers if self.n_outputs > 1 else np.where(block.y == self.classes[1], 1.0, -1.0)
        return replace(block, y=y, weights=weights)

    def score_terms(self, block: Block, predictions: Array) -> list[Array]:
        weights = _weights_of(block)
        return [np.array([weights @ (predictions == block.y), weights.sum()])]

    def score(self, terms: list[Array]) -> float:
        right, total = sum(terms)  # type: ignore[misc]
        return float(right / total)


@dataclass(frozen=True)
class MultiLabels:
    """The targets of a multi-label classification: each column of y is a problem."""

    n_outputs: int
    class_weights = None
    has_plain_rows = False

    @property
    def classes(self) -> Array:
        return np.arange(self.n_outputs)

    def __add__(self, other: Any) -> Self:
        if other != self:
            raise ValueError(
                f"y has {self.n_outputs} columns for some rows, but not for others. "
                "Keep them the same, or start over with fit."
            )
        return self

    def encode(self, block: Block, loss: Loss) -> Block:
        """Return the block as it is: its y stays a `LabelMatrix`."""
        return block

    def score_terms(self, block: Block, predictions: Any) -> list[Array]:
        """A row is right if all its labels are."""
        weights, wrong = _weights_of(block), sp.csr_array(predictions, dtype=bool) != block.y
        return [np.array([weights @ (wrong.sum(axis=1) == 0), weights.sum()])]

    score = Labels.score


def _weights_of(block: Block) -> Array:
    return block.weights if len(block.weights) else np.ones(len(block.y))
