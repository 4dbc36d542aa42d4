"""Learning-rate schedules: functions from step numbers to rates.

A step is one update, and the first is step 0. Every schedule takes one step or
an array of them, holds no state, and pickles.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from fastsgd._jit.compilation import Array

__all__ = [
    "Chain",
    "Constant",
    "Cosine",
    "Cyclic",
    "Exponential",
    "InverseScaling",
    "InverseTime",
    "Linear",
    "OneCycle",
    "StepDecay",
    "WarmUp",
]

Schedule: TypeAlias = Callable[[Any], Any]


def rates_between(schedule: Schedule, start: int, stop: int, stride: int = 1) -> Array:
    """Return checked rates for steps ``start`` to ``stop``: one each, or one for all."""
    if isinstance(schedule, Constant):
        return np.array([schedule.eta0], np.float64)
    return checked_rates(_evaluate(schedule, np.arange(start, stop, stride)))


def checked_rates(rates: Array) -> Array:
    if rates.size and not 0 <= rates.min() <= rates.max() < math.inf:
        fault = rates[~(np.isfinite(rates) & (rates >= 0))][0]
        raise ValueError(f"A learning rate (eta) must be finite and not negative; got {fault}.")
    return rates


def _evaluate(schedule: Schedule, steps: Array) -> Array:
    try:
        rates = np.asarray(schedule(steps), np.float64)
    except (TypeError, ValueError):  # It was written for one step at a time.
        rates = np.vectorize(schedule, otypes=[np.float64])(steps)
    return rates if rates.shape == steps.shape else np.full(steps.shape, rates)


class _Schedule:
    """Checks the numbers in a schedule and hands its formula an array."""

    _positive: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("schedule", "schedules", "boundaries"):
                continue
            bound = "above zero" if name in self._positive else "zero or more"
            is_number = isinstance(value, Real) and 0 <= float(value) < math.inf
            if not is_number or (value == 0 and name in self._positive):
                raise ValueError(f"{type(self).__name__} needs {name} {bound}; got {value!r}.")

    def __call__(self, step: Any) -> Any:
        """Return the rate at ``step``, a number or an array of numbers."""
        return self._rate(np.asarray(step))[()]

    def _rate(self, t: Array) -> Array:
        raise NotImplementedError


def _cosine_between(start: float, end: float, fraction: Array) -> Array:
    return end + (start - end) * (1 + np.cos(np.pi * fraction)) / 2


@dataclass(frozen=True)
class Constant(_Schedule):
    """``eta0`` at every step.

    Parameters
    ----------
    eta0 : float
        The rate.
    """

    eta0: float

    def _rate(self, t: Array) -> Array:
        return np.full(t.shape, float(self.eta0))


@dataclass(frozen=True)
class InverseScaling(_Schedule):
    """``eta0 / (t + 1)^power``, which scikit-learn calls "invscaling".

    Parameters
    ----------
    eta0 : float
        The first rate.
    power : float, default=0.25
        How fast it decays.
    """

    eta0: float
    power: float = 0.25

    def _rate(self, t: Array) -> Array:
        rates = np.array(t, np.float64)  # In place from here: this runs once for every row.
        rates += 1
        rates **= -self.power
        rates *= self.eta0
        return rates


@dataclass(frozen=True)
class InverseTime(_Schedule):
    """``eta0 / (1 + decay * t)``.

    Parameters
    ----------
    eta0 : float
        The first rate.
    decay : float
        The rate has halved after ``1 / decay`` steps.
    """

    eta0: float
    decay: float

    def _rate(self, t: Array) -> Array:
        return self.eta0 / (1 + self.decay * t)


@dataclass(frozen=True)
class StepDecay(_Schedule):
    """``eta0 * factor^floor(t / steps)``.

    Parameters
    ----------
    eta0 : float
        The first rate.
    steps : int
        Steps between drops.
    factor : float, default=0.1
        What each drop multiplies the rate by.
    """

    eta0: float
    steps: int
    factor: float = 0.1
    _positive = ("steps",)

    def _rate(self, t: Array) -> Array:
        return self.eta0 * float(self.factor) ** (t // self.steps)


@dataclass(frozen=True)
class Exponential(_Schedule):
    """``eta0 * factor^(t / steps)``.

    Parameters
    ----------
    eta0 : float
        The first rate.
    steps : int
        Steps over which the rate changes by ``factor``.
    factor : float, default=0.1
        Above 1, the rate grows.
    """

    eta0: float
    steps: int
    factor: float = 0.1
    _positive = ("steps",)

    def _rate(self, t: Array) -> Array:
        return self.eta0 * self.factor ** (t / self.steps)


@dataclass(frozen=True)
class Linear(_Schedule):
    """``eta0 + (final - eta0) * min(t / steps, 1)``.

    Parameters
    ----------
    eta0 : float
        The first rate.
    steps : int
        Steps until it reaches ``final``.
    final : float, default=0.0
        The rate from then on.
    """

    eta0: float
    steps: int
    final: float = 0.0
    _positive = ("steps",)

    def _rate(self, t: Array) -> Array:
        return np.interp(t, [0, self.steps], [self.eta0, self.final])


@dataclass(frozen=True)
class Cosine(_Schedule):
    """``final + (eta0 - final) * (1 + cos(pi * t / steps)) / 2``, perhaps with restarts.

    Loshchilov and Hutter (2017).

    Parameters
    ----------
    eta0 : float
        The first rate.
    steps : int
        The length of the first descent.
    final : float, default=0.0
        The rate at its end.
    restarts : bool, default=False
        Whether to start again from ``eta0``, or to stay at ``final``.
    growth : float, default=1.0
        Each descent is this many times as long as the one before; 1 or more.
    """

    eta0: float
    steps: int
    final: float = 0.0
    restarts: bool = False
    growth: float = 1.0
    _positive = ("steps",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.growth < 1:
            raise ValueError(f"Cosine needs growth of 1 or more; got {self.growth!r}.")

    def _rate(self, t: Array) -> Array:
        if not self.restarts:
            fraction = np.minimum(t / self.steps, 1)
        elif self.growth == 1:
            fraction = t % self.steps / self.steps
        else:
            # Descent k starts at steps * (growth^k - 1) / (growth - 1).
            reach = 1 + t / self.steps * (self.growth - 1)
            descent = np.floor(np.log(reach) / math.log(self.growth) + 1e-12)
            fraction = (reach / self.growth**descent - 1) / (self.growth - 1)
        return _cosine_between(self.eta0, self.final, fraction)


@dataclass(frozen=True)
class Cyclic(_Schedule):
    """Triangles: ``low + (high - low) * (1 - |t / steps mod 2 - 1|)``. Smith (2017).

    Parameters
    ----------
    low, high : float
        The first rate, and the rate at each peak.
    steps : int
        Steps from ``low`` to ``high``: half a cycle.
    """

    low: float
    high: float
    steps: int
    _positive = ("steps",)

    def _rate(self, t: Array) -> Array:
        return self.low + (self.high - self.low) * (1 - np.abs(t / self.steps % 2 - 1))


@dataclass(frozen=True)
class OneCycle(_Schedule):
    """Half a cosine up to ``peak``, then half a cosine down. After Smith and Topin (2019).

    Parameters
    ----------
    peak : float
        The highest rate.
    steps : int
        The length of the cycle; the final rate holds after it.
    rise : float, default=0.3
        The share of the steps spent rising, between 0 and 1.
    start_fraction, final_fraction : float, default=0.04 and 1e-4
        The first and the final rate, as fractions of ``peak``.
    """

    peak: float
    steps: int
    rise: float = 0.3
    start_fraction: float = 0.04
    final_fraction: float = 1e-4
    _positive = ("steps", "rise")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rise >= 1:
            raise ValueError(f"OneCycle needs rise below 1; got {self.rise!r}.")

    def _rate(self, t: Array) -> Array:
        done = np.minimum(t / self.steps, 1)
        rising = _cosine_between(self.start_fraction, 1, done / self.rise)
        falling = _cosine_between(1, self.final_fraction, (done - self.rise) / (1 - self.rise))
        return self.peak * np.where(done < self.rise, rising, falling)


@dataclass(frozen=True)
class WarmUp(_Schedule):
    """``schedule(t) * min((t + 1) / steps, 1)``.

    Parameters
    ----------
    schedule : callable
        The schedule to ease into.
    steps : int
        The length of the warm-up.
    """

    schedule: Schedule
    steps: int
    _positive = ("steps",)

    def _rate(self, t: Array) -> Array:
        return _evaluate(self.schedule, t) * np.minimum((t + 1) / self.steps, 1)


@dataclass(frozen=True)
class Chain(_Schedule):
    """``schedules[k](t - boundaries[k - 1])``: one after another, each from its own step 0.

    Parameters
    ----------
    schedules : sequence of callable
        The schedules in turn.
    boundaries : sequence of int
        The rising steps at which the second, third and later ones take over.
    """

    schedules: Sequence[Schedule]
    boundaries: Sequence[int]

    def __post_init__(self) -> None:
        rising = np.all(np.diff([0, *self.boundaries]) > 0)
        if not rising or len(self.schedules) != len(self.boundaries) + 1:
            raise ValueError(
                "Chain needs positive, rising boundaries, one fewer than its schedules; "
                f"got {self.boundaries!r} for {len(self.schedules)} schedules."
            )

    def _rate(self, t: Array) -> Array:
        part = np.searchsorted(self.boundaries, t, side="right")
        rates = np.empty(t.shape)
        for k, start in enumerate([0, *self.boundaries]):
            rates[part == k] = _evaluate(self.schedules[k], t[part == k] - start)
        return rates
