"""The term of a categorical column, and the one identity of each of its levels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import filterfalse, islice, repeat
from typing import Any, Self

import numpy as np

from fastsgd._design.column_matrix import Indicators
from fastsgd._input.columns import CATEGORY, TEXT, Column
from fastsgd._input.measurements import refuse_measurements
from fastsgd._input.summary import ColumnSummary
from fastsgd._input.terms import Run, warn_of_batch
from fastsgd._input.text import are_alike, as_level, is_gap, loose_key
from fastsgd._jit.compilation import Array

LARGEST_EXACT = 1 << 53  # Beyond it, whole numbers share a float.
_PLAIN_TYPES = str, int, float, bool


class Vocabulary:
    """The place of each level: text, a number, or None for a gap.

    After a level come the other spellings of it that were learnt. Keys are only ever added, so
    a term and its extensions share one vocabulary, and a new level costs the same however many
    there are.
    """

    def __init__(self, places: dict[Any, int]) -> None:
        self.places = places
        self._by_loose_key: dict[Any, list[Any]] = {}
        self._n_indexed = 0
        self._has_numbers = False

    def alike(self, level: Any) -> list[Any]:
        """Return the keys that equal a level but for their type or letter case."""
        self._index()
        return [
            key for key in self._by_loose_key.get(loose_key(level), ()) if are_alike(level, key)
        ]

    def has_numbers(self) -> bool:
        """Whether any key is a number, or text that reads as one."""
        self._index()
        return self._has_numbers

    def _index(self) -> None:
        count = len(self.places)
        for key in islice(reversed(self.places), count - self._n_indexed):
            self._by_loose_key.setdefault(loose := loose_key(key), []).append(key)
            self._has_numbers |= isinstance(loose, int | float)
        self._n_indexed = count


@dataclass(frozen=True, slots=True)
class Levels:
    """It owns the first ``n_keys`` of the vocabulary, whose places go up to ``last_place``."""

    kind: str  # `CATEGORY` if the column was declared one, else `TEXT`
    vocabulary: Vocabulary
    n_keys: int = 0
    last_place: int = -1
    is_renamed: bool = False  # Some values are neither text nor numbers, and go by their text.
    n_rows: int = 0  # that it has learnt from

    @classmethod
    def first(cls, kind: str, missing: int | None) -> Self:
        """``missing`` is the place of a coefficient that the gaps already have."""
        if missing is None:
            return cls(kind, Vocabulary({}))
        return cls(kind, Vocabulary({None: missing}), 1, missing)

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> Self:
        places = dict(saved["places"])
        size = len(places), max(places.values())
        return cls(saved["kind"], Vocabulary(places), *size, saved["is_renamed"], saved["n_rows"])

    def saved(self) -> dict[str, Any]:
        notes = {"kind": self.kind, "is_renamed": self.is_renamed, "n_rows": self.n_rows}
        return notes | {"places": self.places()}

    def places(self) -> dict[Any, int]:
        return dict(islice(self.vocabulary.places.items(), self.n_keys))

    def extended(self, seen: ColumnSummary, free: Iterator[int]) -> Self:
        """New levels come in their declared order or else sorted, and the gap after them."""
        vocabulary = self.vocabulary
        if len(vocabulary.places) != self.n_keys:  # A failed call or a copy has added its own.
            vocabulary = Vocabulary(self.places())
        places, last = vocabulary.places, self.last_place
        n_rows = self.n_rows + seen.n_rows
        unknown = {value: as_level(value) for value in seen.values if value not in places}
        if not unknown:
            return replace(self, vocabulary=vocabulary, n_rows=n_rows)
        for value in unknown:
            if isinstance(value, str) and type(value) is not str and str(value) in places:
                unknown[value] = str(value)  # Release 0.2 knew an enum's member by this text.
        new = [level for level in dict.fromkeys(unknown.values()) if level not in places]
        new.sort(key=(lambda level: level is None) if seen.order else _sort_key)
        twins = _known_twins(new, vocabulary, seen)
        twins |= _text_twins([level for level in new if level not in twins], seen.name)
        for level in new:
            if level not in twins:
                places[level] = last = next(free)
        for spelling, level in (*twins.items(), *unknown.items()):
            if type(spelling) in _PLAIN_TYPES and spelling == spelling:
                places.setdefault(spelling, places[level])
        # Each time that they double, since the first chunks may have been too small to tell.
        if self.kind == TEXT and len(places).bit_length() > self.n_keys.bit_length():
            refuse_measurements(seen.name, places, n_rows)
        is_renamed = self.is_renamed or any(
            type(level) is str and not isinstance(value, str) for value, level in unknown.items()
        )
        return type(self)(self.kind, vocabulary, len(places), last, is_renamed, n_rows)

    def entries(self, column: Column) -> list[Any]:
        codes, values = column.codes
        known = map(self.vocabulary.places.get, values, repeat(-1))
        places = np.fromiter(known, np.int64, len(values))
        for k in np.flatnonzero((places < 0) | (places > self.last_place)).tolist():
            places[k] = self.place_of(values[k], column.name)
        if places.max() < 0:
            self.check_type(column)
            if 2 * self.n_keys <= self.n_rows:  # Names and ids were mostly new in training too.
                warn_of_batch(column, "no known level")
        return [Indicators(places, codes)]

    def check_type(self, column: Column) -> None:
        """Refuse a column of another type, none of whose values could ever be a level."""
        if column.kind in (TEXT, CATEGORY) or column.is_blank or self.is_renamed:
            return
        if column.times is None and not self.vocabulary.has_numbers():
            raise column.refusal(TEXT)

    def place_of(self, value: Any, name: Any) -> int:
        """Return -1 for a level that is really new."""
        places, level = self.vocabulary.places, as_level(value)
        for key in (str(value), level) if isinstance(value, str) else (level,):
            if places.get(key, self.last_place + 1) <= self.last_place:
                return places[key]
        keys = [key for key in self.vocabulary.alike(level) if places[key] <= self.last_place]
        if len(found := {places[key]: key for key in keys}) > 1:
            raise _ambiguous(name, value, found.values())
        if not found and type(level) is float and abs(level) >= LARGEST_EXACT:
            raise ValueError(
                f"Column {name!r} of X holds {value!r}, a float too large to keep all digits of a "
                "code. Read the column as text, or as integers that may have gaps."
            )
        return next(iter(found), -1)

    def runs(self) -> list[Run]:
        places: Array = np.fromiter(self.vocabulary.places.values(), np.int64, self.n_keys)
        return [Run(places, "level")]

    def labels(self) -> dict[int, str]:
        pairs = reversed(self.places().items())  # The first key for a place is its level.
        return {place: f"_{'nan' if key is None else key}" for key, place in pairs}


def _sort_key(level: Any) -> tuple[int, Any]:
    return (2, 0) if level is None else (type(level) is str, level)


def _known_twins(new: list[Any], vocabulary: Vocabulary, seen: ColumnSummary) -> dict[Any, Any]:
    """Return the known level that each of some new ones is a spelling of.

    Text that differs in case is another level if the same rows hold both, or if several would do.
    """
    twins = {}
    for level in filterfalse(is_gap, new) if vocabulary.places else ():
        found = {vocabulary.places[key]: key for key in vocabulary.alike(level)}
        is_rival = (type(key) is type(level) and key in seen.values for key in found.values())
        if len(found) == 1 and not any(is_rival):
            twins[level] = found.popitem()[1]
        elif len(found) > 1 and type(level) is not str:
            raise _ambiguous(seen.name, level, found.values())
    return twins


def _text_twins(new: list[Any], name: Any) -> dict[Any, str]:
    """Return the text that spells a number, where the new levels hold both."""
    twins = {}
    texts = Vocabulary({level: 0 for level in new if type(level) is str})
    numbers = [level for level in new if level is not None and type(level) is not str]
    for number in numbers:
        if len(found := texts.alike(number)) > 1:
            raise _ambiguous(name, number, found)
        if found:
            twins[number] = found[0]
    return twins


def _ambiguous(name: Any, value: Any, levels: Any) -> ValueError:
    return ValueError(
        f"Column {name!r} of X holds {value!r}, which could be any of the levels "
        f"{sorted(levels, key=repr)}. Give each level one type and one spelling."
    )
