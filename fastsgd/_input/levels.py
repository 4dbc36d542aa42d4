"""Categorical columns: their values as codes, and the levels that a model knows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np

from fastsgd._jit.compilation import Array

# For the position of each categorical column, the number of each of its levels, in order.
# A level is text, a number, or None for a missing value. Models are pickled with this.
Levels: TypeAlias = dict[int, dict[Any, int]]


@dataclass(frozen=True)
class Codes:
    """A column in which row i holds ``values[codes[i]]``. The last value, at -1, is None."""

    codes: Array
    values: list[Any]
    declared: bool  # whether the column's type lists the values
    renamed: bool  # whether some values are neither text nor numbers, and go by their text

    @classmethod
    def of(cls, column: Any) -> Self:
        """Read a narwhals series of any type."""
        native = column.to_native()
        if hasattr(native, "iloc"):
            codes, values, declared = _pandas_codes(native)
        elif column.implementation.is_polars():
            codes, values, declared = _polars_codes(native)
        else:
            codes, values, declared = _arrow_codes(column.to_arrow())
        renamed = not set(map(type, values)) <= {str, int, bool}
        if renamed:
            plain = list(map(_plain, values))
            renamed = any(
                type(new) is str and not isinstance(old, str)
                for old, new in zip(values, plain, strict=True)
            )
            values = plain
        return cls(codes, [*values, None], declared, renamed)

    @cached_property
    def present(self) -> list[Any]:
        """The values that some row holds."""
        seen = np.zeros(len(self.values), bool)
        seen[self.codes] = True
        return [self.values[k] for k in np.flatnonzero(seen)]

    @property
    def has_gaps(self) -> bool:
        return None in self.present if None in self.values[:-1] else bool(self.codes.min() < 0)

    def numbers_in(self, levels: dict[Any, int], name: Any) -> Array:
        """Return the number of each row's level, or -1 if it is not among ``levels``."""
        numbers = [levels.get(value, -1) for value in self.values]
        if numbers[:-1] == list(range(len(numbers) - 1)) and numbers[-1] < 0:
            return self.codes
        if max(numbers[:-1], default=0) < 0:  # Nothing matches: perhaps 7 stands for "7".
            known, given = _kinds(levels), _kinds(self.present)
            if known and given and not known & given:
                raise ValueError(
                    f"Column {name!r} of X holds {given.pop()}, but its levels in fit were "
                    f"{known.pop()}. Give it the type that it had then."
                )
        return np.array(numbers, np.min_scalar_type(-len(levels) - 1)).take(self.codes)


def _kinds(values: Any) -> set[str]:
    return {"text" if type(value) is str else "numbers" for value in values if value is not None}


def _plain(value: Any) -> Any:
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if value is None or type(value) in (int, bool, float):
        return value if value == value else None
    return str(value)


def _pandas_codes(column: Any) -> tuple[Array, list[Any], bool]:
    if column.dtype.name == "category":
        return column.array.codes, column.array.categories.tolist(), True
    codes, values = column.array.factorize()
    return codes, values.tolist(), False


def _polars_codes(column: Any) -> tuple[Array, list[Any], bool]:
    import polars as pl

    if declared := column.dtype == pl.Enum:
        values, codes = column.dtype.categories, column.to_physical()
    elif column.null_count() == len(column):
        return np.full(len(column), -1), [], False
    else:
        values = column.drop_nulls().unique()
        numbers = pl.int_range(len(values), eager=True)
        codes = column.to_physical().replace_strict(values.to_physical(), numbers, default=None)
    return codes.cast(pl.Int32).fill_null(-1).to_numpy(), values.to_list(), declared


def _arrow_codes(column: Any) -> tuple[Array, list[Any], bool]:
    encoded = column.dictionary_encode()
    codes = encoded.indices.cast("int32").fill_null(-1).to_numpy()
    return codes, encoded.dictionary.to_pylist(), False


@dataclass
class Survey:
    """What some rows show of the levels. Surveys of chunks add up to that of the table."""

    names: list[Any]
    library: str  # of the frame
    values: dict[int, dict[Any, None]]  # for each categorical column, an ordered set
    declared: set[int]  # the columns whose order comes from their type
    renamed: set[int]
    missing: set[int]  # the columns that have gaps, of those that are or may be categorical
    numeric: set[int]

    def __iadd__(self, other: Self) -> Self:
        if other.names != self.names:
            return self  # Reading that chunk will tell what is wrong with its columns.
        if mixed := self.values.keys() & other.numeric | other.values.keys() & self.numeric:
            raise ValueError(
                f"Column {self.names[min(mixed)]!r} of X holds numbers in some chunks and "
                "categories or text in others. Give it the same type in all of them."
            )
        for j, values in other.values.items():
            is_same = j not in self.values or (
                j in self.declared and list(self.values[j]) == list(values)
            )
            if is_same and j in other.declared:
                self.declared.add(j)
            else:
                self.declared.discard(j)
            self.values.setdefault(j, {}).update(values)
        self.renamed |= other.renamed
        self.missing |= other.missing
        self.numeric |= other.numeric
        return self

    def levels(self) -> Levels:
        """Return declared levels in their order and others sorted, then None if any is missing."""
        result = {}
        for j in sorted(self.values):
            values = list(self.values[j])
            if j not in self.declared:
                values.sort(key=lambda value: (type(value) is str, value))
            result[j] = {level: k for k, level in enumerate(values + [None] * (j in self.missing))}
        return result


def widths(levels: Levels, n_columns: int) -> Array:
    """Return the number of coefficients that each column of a frame stands for."""
    counts = np.ones(n_columns, np.int64)
    counts[list(levels)] = [len(known) for known in levels.values()]
    return counts


@dataclass(frozen=True)
class SourceNames:
    """For error messages: the name of the frame's column that a coded column comes from."""

    names: list[Any]
    levels: Levels

    def __getitem__(self, column: Any) -> Any:
        ends = np.cumsum(widths(self.levels, len(self.names)))
        return self.names[np.searchsorted(ends, column, "right")]


def n_coefficients(levels: Levels, n_columns: int) -> int:
    return n_columns + sum(map(len, levels.values())) - len(levels)


def recoded(coef: Array, old: Levels, new: Levels, n_columns: int) -> Array:
    """Return the coefficients for other levels of the same columns. A new level has zero."""
    parts = np.split(coef, np.cumsum(widths(old, n_columns))[:-1], axis=-1)
    for j, levels in new.items():
        places = np.array([old[j].get(level, -1) for level in levels])
        parts[j] = np.where(places < 0, 0.0, parts[j][..., places])
    return np.concatenate(parts, axis=-1)


def coefficient_names(names: Any, levels: Levels) -> list[str]:
    result = []
    for j, name in enumerate(names):
        if j in levels:
            result += [f"{name}_{'nan' if level is None else level}" for level in levels[j]]
        else:
            result.append(name)
    return result
