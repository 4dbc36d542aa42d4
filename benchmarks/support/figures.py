"""Trackers: asv benchmarks that know their target, so that the report can judge them."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from importlib.util import find_spec
from types import MappingProxyType
from typing import Any, Self

from threadpoolctl import threadpool_limits

from benchmarks.support.sizes import asv_cases


class Figure(float):
    """A measurement with what lies behind it. NaN, which asv shows as n/a, means skipped."""

    note: str
    is_lower_bound: bool

    def __new__(cls, value: float, note: str = "", is_lower_bound: bool = False) -> Self:
        figure = super().__new__(cls, value)
        figure.note, figure.is_lower_bound = note, is_lower_bound
        return figure


@dataclass(frozen=True)
class Target:
    at_least: float = -math.inf
    at_most: float = math.inf

    def __str__(self) -> str:
        if -math.inf < self.at_least and self.at_most < math.inf:
            return f"{self.at_least:g} to {self.at_most:g}"
        return f"≥ {self.at_least:g}" if self.at_most == math.inf else f"≤ {self.at_most:g}"

    def verdict(self, figure: Figure) -> str:
        if self.at_least <= figure <= self.at_most:
            return "met"
        return "undecided" if figure.is_lower_bound else "MISSED"


def as_cost(figure: float, target: Target) -> float:
    """Return the inverse of a figure that should be high, and the error of one within a band."""
    if target.at_least == -math.inf:
        return figure
    if target.at_most < math.inf:
        return abs(figure - (target.at_least + target.at_most) / 2)
    return 1 / figure if figure else math.inf


def _for_asv(title: str, unit: str, target: Target) -> tuple[str, str]:
    """Return the name and the unit of what `as_cost` gives."""
    title = title.replace("`", "")
    if target.at_least == -math.inf:
        return title, unit
    if target.at_most < math.inf:
        return f"{title}: distance from {(target.at_least + target.at_most) / 2:g}", unit
    if unit == "ratio" and (parts := re.fullmatch(r"(.*: )(.*) / (.*)", title)):
        return f"{parts[1]}{parts[3]} / {parts[2]}", unit
    return f"1 / ({title})", f"1 / {unit}"


def named(title: str, unit: str | None = None) -> Callable[[Any], Any]:
    """Give a plain asv benchmark a readable name, and a tracker its unit."""

    def decorate(function: Any) -> Any:
        vars(function).update(pretty_name=title, **{"unit": unit} if unit else {})
        return function

    return decorate


def tracker(
    unit: str, cases: Mapping[str, Target | None], needs: tuple[str, ...] = ()
) -> Callable[[Callable[[str], Figure]], Any]:
    """Make ``function(case)`` an asv benchmark, with BLAS and OpenMP held to one thread.

    The first line of its docstring is its title. It is skipped without the modules it needs.
    asv takes lower for better, so it gets each figure `as_cost`; ``measure`` gives it as it is.
    """
    usual = next(filter(None, cases.values()), Target())  # for the cases that have none

    def decorate(function: Callable[[str], Figure]) -> Any:
        def measure(case: str) -> Figure:
            if absent := [module for module in needs if not find_spec(module)]:
                return skipped(f"{', '.join(absent)} not installed")
            with threadpool_limits(1):
                return function(case)

        @wraps(function)
        def track(case: str) -> float:
            return as_cost(measure(case), cases[case] or usual)

        name, asv_unit = _for_asv((function.__doc__ or "").partition("\n")[0], unit, usual)
        vars(track).update(pretty_name=name, unit=asv_unit)
        vars(track).update(params=[asv_cases(cases)], param_names=["case"])
        vars(track).update(measure=measure, figure_unit=unit)
        vars(track).update(targets=MappingProxyType(cases))  # asv would write a dict as JSON.
        return track

    return decorate


def skipped(reason: str) -> Figure:
    return Figure(math.nan, reason)


def ratio(seconds: float, other_seconds: float) -> Figure:
    return Figure(seconds / other_seconds, f"{duration(seconds)} / {duration(other_seconds)}")


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= 0.9995 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def table_row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def table_head(*titles: str) -> str:
    return table_row(*titles) + "\n" + "|---" * len(titles) + "|"
