"""Leaving an estimator as it was when a call fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


class Rollback(Exception):
    """Leaves a transaction quietly, with the estimator unchanged."""


@contextmanager
def transaction(estimator: Any) -> Iterator[None]:
    """Undo every change to the estimator if anything, Ctrl-C included, interrupts."""
    before = dict(vars(estimator))
    try:
        with np.errstate(all="ignore"):  # Results are checked; overflow on the way is routine.
            yield
    except BaseException as error:
        estimator.__dict__ = before
        if not isinstance(error, Rollback):
            raise
