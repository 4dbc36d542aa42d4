"""The rows that ``early_stopping`` sets aside."""

from typing import Any

import numpy as np

from fastsgd._design.blocks import Block
from fastsgd._jit.compilation import Array


def split(
    block: Block, fraction: float, stratified: bool, random_state: Any
) -> tuple[Block, Block]:
    """Return copies of the training rows and of the validation rows, without weightless ones."""
    from sklearn.model_selection import ShuffleSplit, StratifiedShuffleSplit

    if isinstance(random_state, np.random.Generator):
        random_state = np.random.RandomState(random_state.bit_generator)
    block.refuse_non_finite()
    rows = np.flatnonzero(block.weights) if len(block.weights) else np.arange(len(block.y))
    splitter = StratifiedShuffleSplit if stratified else ShuffleSplit
    splits = splitter(test_size=fraction, random_state=random_state).split(rows, block.y[rows])
    try:
        parts = next(splits)
    except ValueError as error:
        raise ValueError(_why_no_split(block.y[rows], fraction, stratified)) from error
    training, validation = (block.subset(rows[np.sort(part)]) for part in parts)
    return training, validation


def _why_no_split(y: Array, fraction: float, stratified: bool) -> str:
    if stratified:
        labels, counts = np.unique(y, return_counts=True)
        if counts.min() < 2:
            return (
                "early_stopping needs at least 2 rows of each class, to train and to validate, but "
                f"the class {labels.tolist()[counts.argmin()]!r} has only 1. Drop or merge such "
                "classes, or set early_stopping=False."
            )
    needed = "a row for each class" if stratified else "a row"
    return (
        f"early_stopping cannot split {len(y)} rows at validation_fraction={fraction}: both parts "
        f"need {needed}. Change validation_fraction, or set early_stopping=False."
    )
