"""What the text of a cell stands for: a level, a date, or a measurement that was never parsed."""

import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import islice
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
# Text reads as measurements if four in five of its distinct values do.
_MEASURED_SHARE = 0.8
_SAMPLE = 100  # If none of so many do, the others need no look.
# Up to a dozen whole numbers or amounts that repeat, such as doses, serve well as levels.
_FEW_AMOUNTS = 12
# Amounts come in a few units (g, kg, t). With more endings they are codes, such as seats.
_MOST_UNITS = 3

_CLOCK = r"\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?"
_ISO = re.compile(
    rf"(?P<time>{_CLOCK})|(?P<month>[12]\d{{3}}-\d\d)"
    rf"|\d{{4}}-\d\d-\d\d(?:[T ]{_CLOCK}(?:Z|[+-]\d\d(?::?\d\d)?)?)?"
)
_LOCAL_ISO = re.compile(rf"\d{{4}}-\d\d-\d\d(?:[T ]{_CLOCK})?")
_UTC_ISO = re.compile(rf"\d{{4}}-\d\d-\d\d[T ]{_CLOCK}Z")
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_YEAR, _SMALL = r"[12]\d{3}", r"\d\d?"
_DAY = rf"{_SMALL}(?:st|nd|rd|th|\.)?"
_DATE_SPELLINGS = (
    rf"{_SMALL}[/-]{_SMALL}[/-]\d\d(?:\d\d)?",  # 1/5/24
    rf"{_SMALL}[. ] ?{_SMALL}[. ] ?{_YEAR}|[0-3]\d\.[01]\d\.\d\d",  # 5.1.2024, 05.01.24
    rf"{_YEAR}[/._:年년-] ?{_SMALL}[/._:月월-] ?{_SMALL}[.日일Z]?",  # 2024/1/5
    r"(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d",  # 20240105
    rf"{_SMALL}/{_YEAR}|[01]\d[.-]{_YEAR}|{_YEAR}[/M](?:0?[1-9]|1[0-2])",  # 1/2024, 2024M01
    rf"{_YEAR}[ -]?(?:Q[1-4]|W[0-5]\d)|Q[1-4][ /-]{_YEAR}",  # 2024Q1, 2024-W05
    rf"{_DAY}[ /-]?{_MONTH}(?:\.?,?[ /-]?\d\d(?:\d\d)?)?",  # 5 Jan, 05JAN24
    rf"{_DAY}[ /-](?:de )?[^\W\d]{{3,}}\.?[ /-](?:de )?{_YEAR}",  # 5 de enero de 2024
    rf"{_MONTH}\.?[ /-]+(?:{_YEAR}|{_DAY}(?:,? {_YEAR})?)",  # Jan 2024, January 5th, 2024
    rf"{_YEAR}[ /-]{_MONTH}(?:[ /-]{_SMALL})?",  # 2024-Jan-05
)
_WEEKDAY = r"(?:[a-z]+day|mon|tue|wed|thu|fri|sat|sun),? "
_ANY_CLOCK = rf"(?:,? +(?:at )?|:){_SMALL}(?::\d\d| ?[ap]m).*|T\d\d.*"
_ANY_DATE = re.compile(
    rf"(?:{_WEEKDAY})?(?:{'|'.join(_DATE_SPELLINGS)})(?:{_ANY_CLOCK})?", re.IGNORECASE
)
_AMOUNT = re.compile(
    r"""
    (?P<bound>[<>=~≤≥≈'"]{1,2}|approx\.|ca\.)? \s? [-+\u2212(]?
    (?P<currency>
        [A-Z]{0,2}[$£¥฿\u20a0-\u20bf] | USD | EUR | GBP | CHF | (?:kr|Rs|Rp)\.?
        | [A-Z]{3}(?=\ \d+[.,]\d\d)  # Before a whole number, three capitals make a code.
    )? \s? [-(]?
    (?P<number>
        \d{1,3} (?:[,.'\u2019\s]\d\d\d?)* [,.'\u2019\s]\d{3} (?:[.,]\d+)?  # 1,200.50
        | \d*[.,]?\d+ (?:[eE][-+]?\d+)?
    )
    (?P<parts>
        (?:\ days?,?\ \d+)? (?::\d\d)+ (?:\.\d+)?  # 1:05:30
        | \ ?(?:['\u2032h]|ft|lbs?|hrs?|hours?|min|m(?=\ ?\d+\ ?s))\ ?\d\d?  # 5'11", 1h 30m
        | \ \d/\d\d? | \ ?±\ ?[\d.,]+
    )? \s?
    (?P<unit> \D{0,20} (?:[23]|(?<=/)100\D+)? )  # kg, m2, l/100km
    """,
    re.VERBOSE,
)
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


def refuse_measurements(name: Any, values: Collection[Any], n_rows: int) -> None:
    """Refuse the distinct values of a text column, if as levels they would lose their meaning."""
    sample = (str(value).strip() for value in islice(values, 0, None, len(values) // _SAMPLE + 1))
    if not any(_AMOUNT.fullmatch(text) or _ANY_DATE.fullmatch(text) for text in sample):
        return
    texts = {str(level) for value in values if (level := as_level(value)) is not None}
    # Signs for a missing value, such as "?", count neither for nor against.
    marks = sorted(
        t for t in texts if t in GAP_SPELLINGS or (len(t) < 4 and not re.search(r"\w", t))
    )
    judged = sorted(texts.difference(marks))
    if _mostly(_ANY_DATE, judged):
        kind, cell, means = (
            "dates",
            odd_time(judged + marks),
            "pandas.to_datetime(column, format=...)",
        )
    elif amounts := _mostly(_AMOUNT, judged):
        odd = marks + [text for text in judged if text not in amounts or amounts[text]["bound"]]
        odd += [text for text in amounts if text[0] == "-"]
        odd += [value for value in values if isinstance(value, str) and value != value.strip()]
        if not _are_measurements(amounts, bool(odd), n_rows):
            return
        kind, cell = "numbers", odd[0] if odd else max(amounts, key=len)
        means = "pandas.to_numeric, or na_values, decimal and thousands in pandas.read_csv"
    else:
        return
    raise ValueError(
        f"Column {name!r} of X is text that reads as {kind}, with cells like {cell!r}. Convert it "
        f"to {kind}, for example with {means}. If its values are codes, declare it a category, "
        'as with astype("category").'
    )


def _mostly(pattern: re.Pattern[str], texts: list[str]) -> dict[str, re.Match[str]]:
    """Return the match for each text that has one, or nothing if too few have."""
    matches, spare = {}, len(texts) * (1 - _MEASURED_SHARE)
    for text in texts:
        if match := pattern.fullmatch(text):
            matches[text] = match
        elif (spare := spare - 1) < -0.5:
            return {}
    return matches


def _are_measurements(amounts: dict[str, re.Match[str]], has_odd_cells: bool, n_rows: int) -> bool:
    matches = amounts.values()
    are_many = len(amounts) > _FEW_AMOUNTS or len(amounts) > max(n_rows / 2, 2)
    with_separators = [m for m in matches if re.search(r"[^\deE]", m["number"])]
    if are_many and 2 * len(with_separators) > len(amounts):
        return True  # Mostly decimals, or thousands set apart, whatever stands beside them.
    units = {(m["currency"], _singular(m["unit"])) for m in matches} - {(None, "")}
    if len(units) > _MOST_UNITS or any(re.match(r"0\d", m[0]) and not m["parts"] for m in matches):
        return False
    if any(not (m["unit"] or m["bound"]) for m in with_separators):
        return True
    is_rare = 2 * sum(bool(m["unit"]) for m in matches) < len(amounts)
    if is_rare:  # A letter after a few whole numbers, as in 136A, tells codes apart.
        units = {(sign, unit) for sign, unit in units if not re.fullmatch("[a-j]", unit)}
    return are_many and bool(units or has_odd_cells or any(m["parts"] for m in matches))


def _singular(unit: str) -> str:
    return re.sub(r"(?<=\w\w)s$", "", unit.strip(" )-").casefold())
