"""What some rows show of each column of a frame. Those of chunks add up to that of the table."""

import math
from dataclasses import dataclass, field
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

    @classmethod
    def of(cls, values: Array, weights: Array) -> Self:
        weight = weights.sum() if len(weights) else len(values)
        sample = values[0] if len(values) else 0
        return cls.from_total(float(_total(values, weights)), float(weight), float(sample))

    def merged(self, other: Self) -> "Mean":
        if not (self.weight and other.weight):
            return self if self.weight else other
        weight = self.weight + other.weight
        return Mean(self.value + (other.value - self.value) * (other.weight / weight), weight)


def _total(values: Array, weights: Array) -> Any:
    if len(weights):
        return np.einsum("i,i...->...", weights, values)  # It makes no float64 copy.
    return np.einsum("i...->...", values, dtype=np.float64)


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
            raise ValueError(
                f"Column {self.name!r} of X holds {first} in some chunks and {second} "
                "in others. Give it the same type in all of them."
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
    weight = float(weights.sum()) if len(weights) else float(frame.n_rows)
    pairs = enumerate(zip(totals.tolist(), table[np.zeros(1, int)][0].tolist(), strict=True))
    return {
        j: Mean.from_total(total, weight, first) for j, (total, first) in pairs if total == total
    }


def _summary(column: Column, weights: Array, term: Any) -> ColumnSummary:
    is_new, kind = term.kind == BLANK, term.kind
    order = column.declared() if is_new and column.kind == CATEGORY else None
    if kind in (TEXT, CATEGORY) or order:
        kind = CATEGORY if order else kind
        if not is_new:
            term.check_type(column)
    elif column.is_blank:
        values = column.codes.values if column.kind in (TEXT, CATEGORY) else [None]
        return ColumnSummary(column.name, BLANK, len(column), True, values=dict.fromkeys(values))
    elif is_new:
        kind = DATE if column.kind == TEXT and column.times else column.kind
    summary = ColumnSummary(column.name, kind, len(column), order=order)
    if kind in (TEXT, CATEGORY):
        summary.values = dict.fromkeys([*(order or ()), *column.codes.values])
        return summary
    if kind == DATE:
        summary.zone = column.times[1] if is_new and column.times else term.zone
        times = column.times_in(summary.zone)
        summary.cycles = Cycles.of(times[weights > 0] if len(weights) else times, summary.zone)
        values = days_since_1970(times)
    elif column.kind != kind:
        raise column.refusal(kind)
    elif column.is_sparse:
        rows, values = column.non_zeros
        weight = float(weights.sum()) if len(weights) else len(column)
        total = _total(values, weights[rows] if len(weights) else weights)
        summary.mean = Mean.from_total(float(total), weight, 0.0)
        return summary
    else:
        values = joined(column.numbers)
    if values.dtype.kind == "f" and (gaps := np.isnan(values)).any():
        summary.has_gaps, present = True, ~gaps
        values, weights = values[present], weights[present] if len(weights) else weights
    summary.mean = Mean.of(values, weights)
    return summary
