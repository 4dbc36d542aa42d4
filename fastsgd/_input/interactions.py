"""The term for a pair of columns: the products of their columns in the matrix."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from fastsgd._design.column_matrix import Indicators, Numbers
from fastsgd._input.frames import Frame
from fastsgd._input.terms import Run
from fastsgd._jit.compilation import Array

# With these a model and its solver take a few gigabytes for each output.
MAX_COEFFICIENTS = 10**7
# Interactions times rows that are read together. They take 12 bytes each.
MAX_ENTRIES = 10**9
_SHIFT = 32  # A key is the places of two coefficients, side by side in one integer.


def stated_pairs(interactions: Any, names: list[str] | None) -> Any:
    """Return None, "pairs", or the positions of the columns of each pair."""
    if interactions is None:
        return None
    if names is None:
        raise ValueError(
            "interactions needs a data frame as X. Pass one, or make the products of an array's "
            "columns with sklearn.preprocessing.PolynomialFeatures."
        )
    if isinstance(interactions, str) and interactions == "pairs":
        return interactions
    is_list = isinstance(interactions, Iterable) and not isinstance(interactions, str | Iterator)
    if not (is_list and all(_is_pair(pair) for pair in interactions)):
        raise ValueError(
            'interactions must be None, "pairs", or a list of pairs of column names such as '
            f'[("shop", "price")]; got {interactions!r}.'
        )
    positions = {name: j for j, name in enumerate(names)}
    pairs: dict[frozenset[int], list[int]] = {}
    for pair in interactions:
        if absent := [name for name in pair if str(name) not in positions]:
            raise ValueError(f"interactions names the column {absent[0]!r}, which X does not have.")
        both = [positions[str(name)] for name in pair]
        pairs.setdefault(frozenset(both), both)
    return list(pairs.values()) or None


def _is_pair(pair: Any) -> bool:
    return isinstance(pair, tuple | list | np.ndarray) and len(pair) == 2


@dataclass(frozen=True)
class NewPairs:
    """For each interaction, the keys that some rows need and it lacks. Those of chunks add up."""

    keys: list[Array]

    def __add__(self, other: Self) -> "NewPairs":
        both = zip(self.keys, other.keys, strict=True)
        keys = [sorted_set(np.concatenate(parts)) for parts in both]
        check_count(sum(map(len, keys)))
        return NewPairs(keys)


def check_count(n_coefficients: int) -> None:
    if n_coefficients > MAX_COEFFICIENTS:
        raise ValueError(
            f"With these interactions the model has more than {MAX_COEFFICIENTS:,} coefficients, "
            "which is the limit. List fewer pairs, and leave out the columns with most levels."
        )


def check_entries(n_interactions: int, n_rows: int) -> None:
    if n_interactions * n_rows > MAX_ENTRIES:
        raise ValueError(
            f"{n_interactions:,} interactions in {n_rows:,} rows are more than the limit of "
            f"{MAX_ENTRIES:,} entries at once. List fewer pairs, or pass the rows in chunks."
        )


def pair_keys(frame: Frame, columns: tuple[int, int], sides: list[Any]) -> tuple[Array, Any]:
    """Return a key for each pair that the rows hold, negative if unknown, and each row's pair.

    ``sides`` are the entries of the two columns. Two numbers have one key, and no codes.
    """
    first, second = sides
    if isinstance(first, Indicators) and isinstance(second, Indicators):
        in_first, in_second, pairs = frame.pairs(*columns)
        return first.places[in_first] << _SHIFT | second.places[in_second], pairs
    places = [side.places if isinstance(side, Indicators) else side.place for side in sides]
    codes: Any = next((side.codes for side in sides if isinstance(side, Indicators)), None)
    return np.atleast_1d(places[0] << _SHIFT | places[1]), codes


@dataclass(frozen=True, slots=True)
class Interaction:
    """A level for each pair of levels seen, a slope for each level, or a product of numbers."""

    columns: tuple[int, int]
    n_numbers: int  # among the two
    keys: Array = field(default_factory=lambda: np.empty(0, np.int64))  # sorted
    places: Array = field(default_factory=lambda: np.empty(0, np.int64))

    def _look_up(self, keys: Array) -> Array:
        if not len(self.keys):
            return np.full(len(keys), -1)
        found = np.searchsorted(self.keys[:-1], keys)
        return np.where(self.keys[found] == keys, self.places[found], -1)

    def unknown(self, keys: Array) -> Array:
        """Return those keys that it lacks, sorted and each once."""
        return sorted_set(keys[(self._look_up(keys) < 0) & (keys >= 0)])

    def extended(self, new_keys: Array, first_place: int) -> Self:
        if not len(new_keys):
            return self
        at, places = np.searchsorted(self.keys, new_keys), first_place + np.arange(len(new_keys))
        keys, places = np.insert(self.keys, at, new_keys), np.insert(self.places, at, places)
        return replace(self, keys=keys, places=places)

    def entry(self, frame: Frame, sides: list[Any]) -> Indicators | Numbers:
        keys, codes = pair_keys(frame, self.columns, sides)
        numbers = [side.filled(frame.n_rows) for side in sides if not isinstance(side, Indicators)]
        if codes is None:
            return Numbers(int(self.places[0]), [np.multiply(*numbers, dtype=np.float64)])
        return Indicators(self._look_up(keys), codes, *numbers)

    def run(self) -> Run:
        return Run(self.places, ("level", "slope", "product")[self.n_numbers])

    def names(self, main_names: Array) -> Array:
        """Join the names of the coefficients whose columns it multiplies, in the order of keys."""
        first, second = np.divmod(self.keys, 1 << _SHIFT)
        return main_names[first] + ":" + main_names[second]

    def saved(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__}


def sorted_set(keys: Array) -> Array:
    """Like ``np.unique``, which hashes since NumPy 2.3 and then takes many times as long."""
    keys = np.sort(keys, kind="stable")  # It merges runs that are sorted already.
    return keys[np.diff(keys, prepend=-1) > 0]
