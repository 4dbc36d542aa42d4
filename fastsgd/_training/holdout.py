"""The rows that ``early_stopping`` sets aside."""

from typing import Any

import numpy as np

from fastsgd._data.blocks import Block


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
    parts = next(splitter(test_size=fraction, random_state=random_state).split(rows, block.y[rows]))
    training, validation = (block.subset(rows[np.sort(part)]) for part in parts)
    return training, validation
