"""What the text of a cell stands for: a level, a gap or a date."""

import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np

from fastsgd._jit.compilation import Array

# pandas reads or writes these as missing values. polars and Arrow leave them as text.
GAP_SPELLINGS = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "None"}
TIME_OF_DAY = "time of day"  # In place of a time zone, for times without a date.
_GAP_KEYS = {spelling.casefold() for spelling in GAP_SPELLINGS}
_BOOLEANS = {"true": True, "false": False}
_EPOCH, _MICROSECOND = datetime(1970, 1, 1), timedelta(microseconds=1)
_NOT_A_TIME = np.iinfo(np.int64).min

_CLOCK = r"\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?"
_ISO = re.compile(
    rf"(?P<time>{_CLOCK})|(?P<month>[12]\d{{3}}-\d\d)"
    rf"|\d{{4}}-\d\d-\d\d(?:[T ]{_CLOCK}(?:Z|[+-]\d\d(?::?\d\d)?)?)?"
)
_LOCAL_ISO = re.compile(rf"\d{{4}}-\d\d-\d\d(?:[T ]{_CLOCK})?")
_UTC_ISO = re.compile(rf"\d{{4}}-\d\d-\d\d[T ]{_CLOCK}Z")
_PLAIN_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?")


def as_level(value: Any) -> Any:
    """Return text without spaces around it, a plain number, or None for a missing value."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", str.strip(value)) or None
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if value is None or type(value) in (int, bool, float):
        return value if value == value else None
    if type(value) is timedelta:  # It is spelt as pandas spells its own.
        clock = (datetime.min + value % timedelta(days=1)).time()
        return f"{value.days} days {'+' * (value.days < 0)}{clock}"
    return str(value)


def is_gap(value: Any) -> bool:
    return (level := as_level(value)) is None or level in GAP_SPELLINGS


def loose_key(level: Any) -> Any:
    """Return what levels share if they may be the same but for their type or letter case."""
    if type(level) is str:
        text = unicodedata.normalize("NFKC", level.strip()).casefold()
        if text in _GAP_KEYS or not text:
            return None
        if text[0].isalpha():
            return _BOOLEANS.get(text, text)
        if not _PLAIN_NUMBER.fullmatch(text):
            return _parsed(text.upper()) or text
        level = int(text) if text.lstrip("+-").isdigit() else float(text)
    if type(level) is float and abs(level) < 1 << 24:
        return float(np.float32(level))  # Columns get narrowed to save memory.
    return level


def are_alike(level: Any, other: Any) -> bool:
    """Tell for two levels with one `loose_key`.

    As text, "1.10" is not "1.1". But "11.0" is "11": one gap turns a column of codes to floats.
    """
    if level is None or other is None:
        return is_gap(level) and is_gap(other)
    if type(level) is type(other) is str and not isinstance(loose_key(level), str | tuple):
        return len({text.strip().casefold().removesuffix(".0") for text in (level, other)}) == 1
    return True


def _parsed(text: str) -> tuple[int, str | None] | None:
    """Return the microseconds since 1970 and the zone of an ISO 8601 date or time."""
    if not (match := _ISO.fullmatch(text)):
        return None
    whole = f"1970-01-01T{text}" if match["time"] else f"{text}-01" if match["month"] else text
    try:
        moment = datetime.fromisoformat(whole)
    except ValueError:
        return None
    if moment.tzinfo:
        return (moment - _EPOCH.replace(tzinfo=UTC)) // _MICROSECOND, "UTC"
    return (moment - _EPOCH) // _MICROSECOND, TIME_OF_DAY if match["time"] else None


def as_times(values: list[Any]) -> tuple[Array, str | None] | None:
    """Return the times and their zone, if all values are gaps or ISO 8601 of one kind."""
    with suppress(TypeError, ValueError):  # NumPy parses the usual spellings five times as fast.
        texts = [value for value in values if value is not None]
        for pattern, zone in ((_LOCAL_ISO, None), (_UTC_ISO, "UTC")):
            if texts and all(map(pattern.fullmatch, texts)):
                return np.array([v and v.removesuffix("Z") for v in values], "M8[us]"), zone
    ticks, zones = [], set()
    for level in map(as_level, values):
        if level is None or level in GAP_SPELLINGS:
            ticks.append(_NOT_A_TIME)
        elif parsed := _parsed(str(level)):
            ticks.append(parsed[0])
            zones.add(parsed[1])
        else:
            return None
    return (np.array(ticks, np.int64).view("M8[us]"), zones.pop()) if len(zones) == 1 else None


def odd_time(values: Collection[Any]) -> Any:
    """Return a value that keeps `as_times` from reading them."""
    texts = [str(as_level(value)) for value in values if not is_gap(value)]
    zones = [(_parsed(text) or (0, "none"))[1] for text in texts]
    return texts[zones.index("none") if "none" in zones else zones.index(zones[-1])]


def odd_number(values: list[Any]) -> Any:
    """Return a value that is no number, if there is one."""
    present = [value for value in values if value is not None]
    for value in present:
        try:
            float(value)
        except (TypeError, ValueError):
            return value
    return present[0]
