"""Refusing text that is really numbers or dates, which the reader of a file left unparsed."""

import re
from collections.abc import Collection
from itertools import islice
from typing import Any

from fastsgd._input.text import GAP_SPELLINGS, as_level, odd_time

# Text reads as measurements if four in five of its distinct values do.
_MEASURED_SHARE = 0.8
_SAMPLE = 100  # If none of so many do, the others need no look.
# Up to a dozen whole numbers or amounts that repeat, such as doses, serve well as levels.
_FEW_AMOUNTS = 12
# Amounts come in a few units (g, kg, t). With more endings they are codes, such as seats.
_MOST_UNITS = 3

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
        kind, cell = "dates", odd_time(judged + marks)
        means = "pandas.to_datetime(column, format=...)"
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
