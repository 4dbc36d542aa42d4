"""The record of a run, epoch by epoch, and its progress bar."""

import time
from typing import Any, Self

import numpy as np

from fastsgd._jit.compilation import Array

_NAMES = "objective", "learning_rate", "seconds"
_FIELDS = np.dtype([(name, np.float64) for name in _NAMES])
_FIELDS_WITH_SCORE = np.dtype([*_FIELDS.descr, ("validation_score", np.float64)])


def one_epoch(objective: float, rate: float, seconds: float) -> Array:
    return np.array([(objective, rate, seconds)], _FIELDS)


class History:
    """A context that collects a row per epoch. Seconds count from its creation."""

    def __init__(self, max_epochs: int, verbose: int) -> None:
        self._started = time.perf_counter()
        self._rows: list[tuple[float, ...]] = []
        self._bar: Any = None
        if verbose:
            from tqdm.auto import tqdm

            self._bar = tqdm(total=max_epochs, unit="epoch")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, objective: float, rate: float, validation_score: float | None = None) -> None:
        row = objective, rate, time.perf_counter() - self._started
        self._rows.append(row if validation_score is None else (*row, validation_score))
        if self._bar is not None:
            self._bar.set_postfix(objective=f"{objective:.6g}", rate=f"{rate:.3g}", refresh=False)
            self._bar.update()

    def as_array(self) -> Array:
        scored = self._rows and len(self._rows[0]) > len(_NAMES)
        return np.array(self._rows, _FIELDS_WITH_SCORE if scored else _FIELDS)
