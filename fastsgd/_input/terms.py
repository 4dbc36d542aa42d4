"""The terms that stand for a column of numbers, of dates, or without any value.

A term knows the places of its coefficients. It is never changed: `extended` returns one that
also serves more rows, and takes the places that it lacks from the counter ``free``.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from fastsgd._design.column_matrix import Indicators, Numbers
from fastsgd._input.calendar import (
    LABELS,
    PARTS,
    Cycles,
    calendar_levels,
    days_since_1970,
    distinct_hours,
)
from fastsgd._input.columns import BLANK, DATE, Column
from fastsgd._input.matrix import SparseNumbers
from fastsgd._input.summary import ColumnSummary, Mean
from fastsgd._jit.compilation import Array

# So many rows without one usable value are a fault in the data, and hardly chance.
LARGE_BATCH = 100


class Run(NamedTuple):
    """Coefficients that share a penalty group."""

    places: Any
    role: str  # "number", "missing", "level" or "calendar"; for interactions also "slope"


class Term(Protocol):
    @property
    def kind(self) -> str:
        """What its column holds."""

    def extended(self, seen: ColumnSummary, free: Iterator[int]) -> "Term": ...

    def entries(self, column: Column) -> list[Any]:
        """Return its columns of the matrix. The first is what enters an interaction."""

    def runs(self) -> list[Run]: ...

    def labels(self) -> dict[int, str]:
        """Return what follows the column's name in that of each coefficient."""

    def saved(self) -> dict[str, Any]:
        """Return plain data for a pickle. Its keys are part of the format."""


def warn_of_batch(column: Column, lack: str) -> None:
    if len(column) >= LARGE_BATCH:
        warnings.warn(
            f"Column {column.name!r} of X has {lack} in any of these {len(column)} rows, unlike "
            "the rows that the model was fitted on. Check how the column was read.",
            stacklevel=2,
        )


@dataclass(frozen=True, slots=True)
class Blank:
    """A column that has had no value. Predictions ignore it, until values are learnt."""

    missing: Any = None  # the place of its coefficient, once it has seen rows
    kind = BLANK

    def extended(self, seen: ColumnSummary, free: Iterator[int]) -> Self:
        return self if self.missing is not None else replace(self, missing=next(free))

    def entries(self, column: Column) -> list[Any]:
        # Its coefficient may hold part of the intercept, which a value must not take away.
        return [Numbers(self.missing, [np.ones(len(column), bool)])]

    def runs(self) -> list[Run]:
        return _gap_runs(self.missing)

    def labels(self) -> dict[int, str]:
        return _gap_labels(self.missing)

    def saved(self) -> dict[str, Any]:
        return {"kind": self.kind, "missing": self.missing}


@dataclass(frozen=True, slots=True)
class Number:
    """A number or a duration in seconds, with ``mean`` in its gaps.

    The mean follows the rows until one with a gap is learnt. From then on ``missing`` is the
    place of the gaps' indicator, whose coefficient is right only beside that fill. A model that
    knows no mean, as one fitted on an array, leaves NaN in the gaps, which is then refused.
    """

    kind: str
    place: int
    mean: Mean = Mean()  # noqa: RUF009
    missing: int | None = None

    def extended(self, seen: ColumnSummary, free: Iterator[int]) -> "Number":
        if self.missing is not None:
            return self
        mean = self.mean.merged(seen.mean)
        if not seen.has_gaps:
            return Number(self.kind, self.place, mean)
        return Number(self.kind, self.place, mean if mean.weight else Mean(0.0), next(free))

    def entries(self, column: Column) -> list[Any]:
        if column.is_blank:
            self.warn_of_blank(column)
            chunks = [np.full(len(column), np.nan)]
        elif column.kind != self.kind:
            raise column.refusal(self.kind)
        elif column.is_sparse:
            return [SparseNumbers(self.place, *column.non_zeros)]
        else:
            chunks = column.numbers
        entries = [Numbers(self.place, chunks, self.mean.value)]
        if self.missing is not None:
            entries.append(Numbers(self.missing, [np.isnan(chunk) for chunk in chunks]))
        return entries

    def warn_of_blank(self, column: Column) -> None:
        if self.missing is None and self.mean.weight:
            warn_of_batch(column, "no number")

    def runs(self) -> list[Run]:
        return [Run([self.place], "number"), *_gap_runs(self.missing)]

    def labels(self) -> dict[int, str]:
        return {self.place: "", **_gap_labels(self.missing)}

    def saved(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__} | {"mean": [*self.mean]}

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> Self:
        return cls(saved["kind"], saved["place"], Mean(*saved["mean"]), saved["missing"])


@dataclass(frozen=True, slots=True)
class Date:
    """A trend in days from ``origin``, which also fills the gaps, and calendar levels."""

    place: int
    origin: float  # in days since 1970
    zone: str | None
    cycles: Cycles
    level_places: Array  # for each of `LABELS`; -1 if it has no coefficient
    missing: int | None = None
    kind = DATE

    def extended(self, seen: ColumnSummary, free: Iterator[int]) -> Self:
        missing = next(free) if seen.has_gaps and self.missing is None else self.missing
        cycles = self.cycles.merged(seen.cycles) if seen.cycles else self.cycles
        places = self.level_places.copy()
        new = cycles.repeated() & (places < 0)
        places[new] = np.fromiter(free, np.int64, np.count_nonzero(new))
        return replace(self, cycles=cycles, level_places=places, missing=missing)

    def entries(self, column: Column) -> list[Any]:
        if column.is_blank and self.missing is None:
            warn_of_batch(column, "no date")
        times = (
            np.full(len(column), "NaT", "M8[us]") if column.is_blank else column.times_in(self.zone)
        )
        entries: list[Any] = [Numbers(self.place, [days_since_1970(times) - self.origin], 0.0)]
        if self.missing is not None:
            entries.append(Numbers(self.missing, [np.isnat(times)]))
        hours, codes = distinct_hours(times)
        for span, levels in zip(PARTS.values(), calendar_levels(hours)[0], strict=True):
            if self.level_places[span].max() >= 0:
                entries.append(Indicators(np.append(self.level_places[levels], -1), codes))
        return entries

    def runs(self) -> list[Run]:
        parts = (self.level_places[span] for span in PARTS.values())
        calendar = [Run(places[places >= 0], "calendar") for places in parts if places.max() >= 0]
        return [Run([self.place], "number"), *_gap_runs(self.missing), *calendar]

    def labels(self) -> dict[int, str]:
        levels = zip(self.level_places.tolist(), LABELS, strict=True)
        calendar = {place: f"_{label}" for place, label in levels if place >= 0}
        return {self.place: "_trend", **_gap_labels(self.missing), **calendar}

    def saved(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in self.__slots__}
        return fields | {"kind": self.kind, "cycles": [*self.cycles]}

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> Self:
        fields: dict[str, Any] = saved | {"cycles": Cycles(*saved["cycles"])}
        return cls(*(fields[name] for name in cls.__slots__))


def _gap_runs(place: int | None) -> list[Run]:
    return [] if place is None else [Run([place], "missing")]


def _gap_labels(place: int | None) -> dict[int, str]:
    return {} if place is None else {place: "_missing"}
