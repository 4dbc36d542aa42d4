"""The month, weekday and hour of times, and which of them some rows show repeatedly."""

from typing import NamedTuple, Self

import numpy as np

from fastsgd._input.codes import distinct
from fastsgd._input.text import TIME_OF_DAY
from fastsgd._jit.compilation import Array

# All calendar levels are numbered in one run. Weekdays count from Monday, as in ISO 8601.
PARTS = {"month": slice(0, 12), "weekday": slice(12, 19), "hour": slice(19, 43)}
LABELS = [
    f"{part}_{k + (part != 'hour')}"
    for part, span in PARTS.items()
    for k in range(span.stop - span.start)
]
_NEVER = np.iinfo(np.int64).max


def days_since_1970(times: Array) -> Array:
    """Return floats, with NaN for NaT."""
    return (times - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def distinct_hours(times: Array) -> tuple[Array, Array]:
    """Return the hours since 1970 that occur, and each row's place there. NaT has the next one."""
    present = ~np.isnat(times)
    hours = times[present].astype("M8[h]").view(np.int64)
    if not len(hours):
        return hours, np.zeros(len(times), np.int8)
    first = hours.min()
    found, places = distinct(hours - first, hours.max() - first + 1)
    codes = np.full(len(times), len(found), np.int32)
    codes[present] = places
    return found + first, codes


def calendar_levels(hours: Array) -> tuple[Array, Array]:
    """Return each hour's level in each part, and its cycle there: the year, the week, the day."""
    days, hour = np.divmod(hours, 24)
    weeks, weekday = np.divmod(days + 3, 7)  # 1970 began on a Thursday.
    years, month = np.divmod(days.view("M8[D]").astype("M8[M]").view(np.int64), 12)
    firsts = [[span.start] for span in PARTS.values()]
    return np.array([month, weekday, hour]) + firsts, np.array([years, weeks, days])


class Cycles(NamedTuple):
    """The first and the last cycle in which each calendar level was seen."""

    first: Array
    last: Array

    @classmethod
    def of(cls, times: Array, zone: str | None) -> Self:
        levels, cycles = calendar_levels(distinct_hours(times)[0])
        first, last = np.full(len(LABELS), _NEVER), np.full(len(LABELS), -_NEVER)
        np.minimum.at(first, levels.ravel(), cycles.ravel())
        np.maximum.at(last, levels.ravel(), cycles.ravel())
        if zone == TIME_OF_DAY:  # Without a date, any two rows may be from different days.
            last[PARTS["hour"]] += 1
        return cls(first, last)

    def merged(self, other: Self) -> "Cycles":
        return Cycles(np.minimum(self.first, other.first), np.maximum(self.last, other.last))

    def repeated(self) -> Array:
        """Tell for each level whether it came round again, in a part that takes several values.

        The effect of a level that came only once cannot be told from a passing event or the trend.
        """
        repeated = self.first < self.last
        for span in PARTS.values():
            repeated[span] &= np.count_nonzero(self.first[span] != _NEVER) > 1
        return repeated
