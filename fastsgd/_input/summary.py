"""What some rows show of each column of a frame. Those of chunks add up to that of the table."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from fastsgd._design.column_matrix import joined
from fastsgd._input.calendar import Cycles, days_since_1970
from fastsgd._input.columns import (
    BLANK,
    CATEGORY,
    DATE,
    NUMBER,
    TEXT,
    Column,
    zone_refusal,
)
from fastsgd._input.frames import Frame
from fastsgd._input.text import is_gap, odd_number, odd_time
from fastsgd._jit.compilation import Array

_ROUNDING = 1e-11  # A mean of many numbers is off by less than this share of itself.


class Mean(NamedTuple):
    """A weighted mean. That of a constant is exact, so filling gaps keeps a column constant."""

    value: float = math.nan
    weight: float = 0.0

    @classmethod
    def from_total(cls, total: float, weight: float, sample: float) -> Self:
        if not (weight and math.isfinite(total)):
            return cls()  # The first pass over the rows refuses infinity.
        mean = total / weight
        return cls(sample if math.isclose(mean, sample, rel_tol=_ROUNDING) else mean, weight)

    def merged(self, other: Self) -> "Mean":
        if not (self.weight and other.weight):
            return self if self.weight else other
        weight = self.weight + other.weight
        return Mean(self.value + (other.value - self.value) * (other.weight / weight), weight)


@dataclass(slots=True)
class ColumnSummary:
    name: Any
    kind: str
    n_rows: int
    has_gaps: bool = False  # of numbers and dates; for levels, None is among the values
    mean: Mean = Mean()  # noqa: RUF009
    values: dict[Any, None] = field(default_factory=dict)  # an ordered set
    order: list[Any] | None = None  # of the levels, if the type declares it for all rows
    zone: str | None = None
    cycles: Cycles | None = None

    def merged(self, other: Self) -> Self:
        """Return the summary of the rows of both, which it uses up."""
        if self.kind == BLANK != other.kind:
            return other.merged(self)
        self.n_rows += other.n_rows
        self.has_gaps |= other.has_gaps
        self.values.update(other.values)
        if other.kind == BLANK:
            return self
        if {self.kind, other.kind} == {TEXT, CATEGORY}:
            self.kind = CATEGORY
        elif self.kind != other.kind:
            first, second = sorted([self.kind, other.kind])
            cells = [value for value in self.values if not is_gap(value)]
            odd = odd_time if DATE in (first, second) else odd_number
            example = f", with cells like {odd(cells)!r}" if cells else ""
            raise ValueError(
                f"Column {self.name!r} of X holds {first} in some chunks and {second} in others"
                f"{example}. Convert it to one type in all of them, or if its values are codes, "
                "declare it a category."
            )
        if self.zone != other.zone:
            raise zone_refusal(self.name, other.zone, self.zone)
        self.mean = self.mean.merged(other.mean)
        self.order = self.order if self.order == other.order else None
        self.cycles = self.cycles and other.cycles and self.cycles.merged(other.cycles)
        return self


@dataclass(frozen=True)
class Summaries:
    """Adding two uses them up, as a copy of their levels would cost more than a chunk."""

    columns: list[ColumnSummary]

    @classmethod
    def of(cls, frame: Frame, weights: Array, terms: list[Any]) -> Self:
        """``terms`` say how each column is read, where earlier rows have settled that."""
        means = _means_without_gaps(frame, weights)
        return cls(
            [
                ColumnSummary(frame.names[j], NUMBER, frame.n_rows, mean=means[j])
                if j in means and term.kind in (NUMBER, BLANK)
                else _summary(frame[j], weights, term)
                for j, term in enumerate(terms)
            ]
        )

    def __add__(self, other: Self) -> "Summaries":
        return Summaries(list(map(ColumnSummary.merged, self.columns, other.columns)))


def _means_without_gaps(frame: Frame, weights: Array) -> dict[int, Mean]:
    """Sum all columns at once, if they are all numbers. A gap makes its column's sum NaN."""
    if (table := frame.table) is None:
        return {}
    totals = _total(table, weights) if isinstance(table, np.ndarray) else table.totals(weights)
    weight = _weight(weights, frame.n_rows)
    pairs = enumerate(zip(totals.tolist(), table[np.zeros(1, int)][0].tolist(), strict=True))
    return {
        j: Mean.from_total(total, weight, first) for j, (total, first) in pairs if total == total
    }


def _summary(column: Column, weights: Array, term: Any) -> ColumnSummary:
    seen = ColumnSummary(column.name, term.kind, len(column))
    if term.kind in (TEXT, CATEGORY):
        term.check_type(column)
    elif term.kind == BLANK and column.kind == CATEGORY and (order := column.declared()):
        seen.kind, seen.order = CATEGORY, order
    elif column.is_blank:
        blanks = column.codes.values if column.kind in (TEXT, CATEGORY) else [None]
        return replace(seen, kind=BLANK, has_gaps=True, values=dict.fromkeys(blanks))
    elif term.kind == BLANK:
        seen.kind = DATE if column.kind == TEXT and column.times else column.kind

    if seen.kind in (TEXT, CATEGORY):
        seen.values = dict.fromkeys([*(seen.order or ()), *column.codes.values])
    elif seen.kind == DATE:
        seen.zone = column.times[1] if term.kind == BLANK and column.times else term.zone
        times = column.times_in(seen.zone)
        seen.cycles = Cycles.of(times[weights > 0] if len(weights) else times, seen.zone)
        seen.mean, seen.has_gaps = _mean_and_gaps(days_since_1970(times), weights)
    elif column.kind != seen.kind:
        raise column.refusal(seen.kind)
    elif column.is_sparse:
        rows, values = column.non_zeros
        total = _total(values, weights[rows] if len(weights) else weights)
        seen.mean = Mean.from_total(float(total), _weight(weights, len(column)), 0.0)
    else:
        seen.mean, seen.has_gaps = _mean_and_gaps(joined(column.numbers), weights)
    return seen


def _mean_and_gaps(values: Array, weights: Array) -> tuple[Mean, bool]:
    present = ~np.isnan(values)
    if has_gaps := not present.all():
        values, weights = values[present], weights[present] if len(weights) else weights
    total, sample = float(_total(values, weights)), float(values[0]) if len(values) else 0.0
    return Mean.from_total(total, _weight(weights, len(values)), sample), has_gaps


def _total(values: Array, weights: Array) -> Any:
    """Return ``weights @ values`` in float64, without a copy. Empty weights are all one."""
    if len(weights):
        return np.einsum("i,i...->...", weights, values)
    return np.einsum("i...->...", values, dtype=np.float64)


def _weight(weights: Array, n_rows: int) -> float:
    return float(weights.sum() if len(weights) else n_rows)
