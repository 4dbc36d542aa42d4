"""Losses of a target ``y`` and a margin ``z = x . coef + intercept``."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cache, lru_cache
from typing import Literal, TypeAlias

import numba
import numpy as np

from fastsgd._jit import formulas
from fastsgd._jit.compilation import FLAGS, Array, compile_cached
from fastsgd._jit.formulas import Ramp, Terms
from fastsgd._jit.loss_calls import FORMULA_SIGNATURE, SQUARED_ADDRESS, CompiledLoss, address_of
from fastsgd._jit.user_code import COMPILE_ERRORS, SHRINKING_STEPS, Definition, contradicting_slope

__all__ = ["Loss", "get_loss"]

Link: TypeAlias = Literal["identity", "log"]
Targets: TypeAlias = Literal["real", "non-negative", "positive", "sign"]

_SQUARED = CompiledLoss(SQUARED_ADDRESS, 0.0, True)
# A user's derivative is tested on this many targets, at margins near to a fit and far from it.
_CHECKED_TARGETS = 8
_CHECKED_OFFSETS = np.outer([-1, 1], [0.013, 0.37, 2.9]).ravel()


@dataclass(frozen=True)
class Loss:
    """A loss, given by its value and its derivative.

    Parameters
    ----------
    value : callable
        ``value(y, z)`` for one target and one margin, in code that Numba can
        compile. It should be convex in ``z``. In a classifier ``y`` is -1 or 1.
    derivative : callable
        ``derivative(y, z)``, the derivative of the value in ``z``. At a kink,
        that of either side. A fit refuses one that finite differences contradict.
    link : {"identity", "log"}, default="identity"
        With "log", a regressor predicts ``exp(z)``.
    targets : {"real", "non-negative", "positive", "sign"}, default="real"
        The targets that the loss accepts; "sign" is -1 and 1.

    Examples
    --------
    >>> expectile = Loss(
    ...     value=lambda y, z: (0.9 if y > z else 0.1) * (z - y) ** 2,
    ...     derivative=lambda y, z: (1.8 if y > z else 0.2) * (z - y),
    ... )
    >>> expectile.value(1.0, 0.0)
    0.9
    """

    value: Callable[[float, float], float]
    derivative: Callable[[float, float], float]
    _: KW_ONLY
    link: Link = "identity"
    targets: Targets = "real"

    def __post_init__(self) -> None:
        if self.link not in ("identity", "log"):
            raise ValueError(f"link must be 'identity' or 'log'; got {self.link!r}.")
        if self.targets not in _VALID_TARGETS:
            raise ValueError(f"targets must be in {list(_VALID_TARGETS)}; got {self.targets!r}.")

    @property
    def compiled(self) -> CompiledLoss:
        """The form to pass as ``loss`` to a kernel inside an ``@njit`` function."""
        return CompiledLoss(self._formula().address, 0.0, False)

    @property
    def constant_hessian(self) -> bool:
        """Whether the curvature is the same for all targets and margins."""
        return False

    @property
    def is_multiclass(self) -> bool:
        """Whether one value depends on the margins of all classes."""
        return False

    @property
    def has_kinks(self) -> bool:
        """Whether the slope may jump, or turn within a sliver of the range of the targets."""
        return True

    @property
    def is_piecewise(self) -> bool:
        """Whether the curvature may jump."""
        return True

    @property
    def has_bounded_slope(self) -> bool:
        """Whether the slope is known to stay within fixed limits."""
        return False

    @property
    def ramps(self) -> list[Ramp]:
        """The piecewise quadratic terms that add up to the loss, where those are known."""
        return []

    def check_targets(self, y: Array) -> None:
        """Raise a ValueError if the loss does not accept ``y``, or has a wrong derivative there."""
        if self.targets != "real":
            is_valid, wanted = _VALID_TARGETS[self.targets]
            invalid = y[~is_valid(y)]
            if invalid.size:
                raise ValueError(
                    f"This loss needs every target to be {wanted}, but y holds {invalid[0]:g}. "
                    "Drop or correct such rows, or choose another loss."
                )
        if not isinstance(self, _BuiltIn) and y.size:
            formula = self._formula()
            for target in y.min(), y.max(), *y.flat[:: y.size // _CHECKED_TARGETS + 1]:
                formula.check_derivative(float(target), self.constant_margin(target))

    def _formula(self) -> "_OwnFormula":
        return _own_formula(Definition.of(self.value), Definition.of(self.derivative))

    def constant_margin(self, mean_target: float) -> float:
        """Return the margin of the model that always predicts the mean."""
        if self.link == "log":
            return math.log(mean_target) if mean_target > 0 else 0.0
        return mean_target


_VALID_TARGETS: dict[str, tuple[Callable[[Array], Array], str]] = {
    "real": (np.isfinite, "finite"),
    "non-negative": (lambda y: y >= 0, "zero or more"),
    "positive": (lambda y: y > 0, "above zero"),
    "sign": (lambda y: np.abs(y) == 1, "-1 or 1"),
}


class _OwnFormula:
    """A user's value and derivative as one compiled formula, with a numerical curvature."""

    def __init__(self, *definitions: Definition) -> None:
        value, derivative = (definition.compile() for definition in definitions)

        def formula(y: float, z: float, parameter: float, width: float) -> Terms:
            slope = float(derivative(y, z))
            nudged = z + 1e-7 * (abs(z - y) + 1e-5 * (abs(z) + abs(y))) + 1e-200
            curvature = max((derivative(y, nudged) - slope) / (nudged - z), 0.0)
            return float(value(y, z)), slope, curvature

        try:
            self._terms = numba.njit(FORMULA_SIGNATURE, **FLAGS)(formula)
        except COMPILE_ERRORS as error:
            raise ValueError(
                "Numba could not compile the loss. Its value and derivative must each take two "
                "floats, (y, z), and return one, using only arithmetic, math and NumPy."
            ) from error
        self.address = address_of(self._terms)
        self._checked: set[tuple[float, int]] = set()

    def check_derivative(self, y: float, fitting_margin: float) -> None:
        """Test margins on both sides of a fit and of zero, once for each sign and size of y."""
        kind = np.sign(y), math.frexp(y)[1]
        if kind in self._checked:
            return
        size = abs(fitting_margin) or 1.0
        for z in *(fitting_margin + size * _CHECKED_OFFSETS), *_CHECKED_OFFSETS:
            steps = max(size, abs(z)) * SHRINKING_STEPS
            values = [self._term(y, margin, 0) for margin in (z, *(z - steps), *(z + steps))]
            slope = self._term(y, z, 1)
            if (measured := contradicting_slope(slope, np.array(values), steps)) is not None:
                raise ValueError(
                    f"The loss's derivative is not that of its value: at y={y:.6g}, z={z:.6g} it "
                    f"gives {slope:.6g}, but the value changes at the rate {measured:.6g}. "
                    "Check its sign and its factors."
                )
        self._checked.add(kind)

    def _term(self, y: float, z: float, position: int) -> float:
        try:
            return self._terms(y, z, 0.0, 0.0)[position]
        except Exception:  # The loss may refuse a margin that no fit would reach.
            return math.nan


# Unbounded, because the machine code must live for as long as an address to it may be held.
_own_formula = cache(_OwnFormula)


@cache
def _jitted(formula: str) -> Callable[..., Terms]:
    return compile_cached(getattr(formulas, formula), FORMULA_SIGNATURE)


@cache
def _built_in_address(formula: str) -> int:
    return address_of(_jitted(formula))


@dataclass(frozen=True)
class _Term:
    """One term of a built-in formula, as a function of (y, z). Pickles name it and its fields."""

    formula: str
    parameter: float
    position: int

    def __call__(self, y: float, z: float) -> float:
        return _jitted(self.formula)(float(y), float(z), self.parameter, 0.0)[self.position]


_SMOOTH = ("squared_error", "log_loss", "tweedie")
_KINKED = ("absolute_error", "quantile", "huber", "epsilon_insensitive", "hinge")


@dataclass(frozen=True)
class _BuiltIn(Loss):
    """Pickles name this class."""

    value: _Term

    @property
    def compiled(self) -> CompiledLoss:
        if self.constant_hessian:
            return _SQUARED
        address = _built_in_address(self.value.formula)
        return CompiledLoss(address, self.value.parameter, self.is_piecewise, self.is_multiclass)

    @property
    def constant_hessian(self) -> bool:
        return self.value.formula == "squared_error"

    @property
    def has_kinks(self) -> bool:
        return self.value.formula in _KINKED

    @property
    def is_piecewise(self) -> bool:
        return self.value.formula not in _SMOOTH

    @property
    def ramps(self) -> list[Ramp]:
        return formulas.ramps_of(self.value.formula, self.value.parameter)

    @property
    def has_bounded_slope(self) -> bool:
        return self.has_kinks or self.value.formula in ("log_loss", "modified_huber")


class _Multinomial(_BuiltIn):
    """log(sum(exp(z))) - z[class]. For two classes it is the log loss, whose terms it holds."""

    @property
    def is_multiclass(self) -> bool:
        return True


# name: formula, its parameter (a number, or the option that gives it), link, targets
_BUILT_IN: dict[str, tuple[str, float | str, Link, Targets]] = {
    "squared_error": ("squared_error", 0.0, "identity", "real"),
    "huber": ("huber", "epsilon", "identity", "real"),
    "epsilon_insensitive": ("epsilon_insensitive", "epsilon", "identity", "real"),
    "squared_epsilon_insensitive": (
        "squared_epsilon_insensitive",
        "epsilon",
        "identity",
        "real",
    ),
    "absolute_error": ("absolute_error", 0.0, "identity", "real"),
    "quantile": ("quantile", "quantile", "identity", "real"),
    "poisson": ("tweedie", 1.0, "log", "non-negative"),
    "gamma": ("tweedie", 2.0, "log", "positive"),
    "tweedie": ("tweedie", "power", "log", "non-negative"),
    "hinge": ("hinge", 1.0, "identity", "sign"),
    "perceptron": ("hinge", 0.0, "identity", "sign"),
    "squared_hinge": ("squared_hinge", 0.0, "identity", "sign"),
    "modified_huber": ("modified_huber", 0.0, "identity", "sign"),
    "log_loss": ("log_loss", 0.0, "identity", "sign"),
}
MULTINOMIAL = _Multinomial(_Term("log_loss", 0.0, 0), _Term("log_loss", 0.0, 1), targets="sign")
REGRESSION_LOSSES = [name for name, (*_, targets) in _BUILT_IN.items() if targets != "sign"]
CLASSIFICATION_LOSSES = [name for name, (*_, link, __) in _BUILT_IN.items() if link == "identity"]


@lru_cache(maxsize=256)
def get_loss(
    loss: str | Loss, *, epsilon: float = 0.1, quantile: float = 0.5, power: float = 1.5
) -> Loss:
    """Return a built-in loss by name. With ``r = z - y`` and ``m = exp(z)``:

    ===========================  ==========================================================
    squared_error                ``r^2 / 2``
    huber                        ``r^2 / 2`` up to ``|r| = epsilon``, linear beyond
    epsilon_insensitive          ``max(0, |r| - epsilon)``
    squared_epsilon_insensitive  ``max(0, |r| - epsilon)^2``
    absolute_error               ``|r|``
    quantile                     ``max(-quantile * r, (1 - quantile) * r)``
    poisson                      ``y * log(y / m) - y + m``
    gamma                        ``log(m / y) + y / m - 1``
    tweedie                      half the deviance of variance ``m^power``
    hinge                        ``max(0, 1 - y * z)``
    perceptron                   ``max(0, -y * z)``
    squared_hinge                ``max(0, 1 - y * z)^2``
    modified_huber               squared hinge down to ``y * z = -1``, linear below
    log_loss                     ``log(1 + exp(-y * z))``
    multinomial                  ``log(sum(exp(z))) - z[y]``, with a ``z`` for each class
    ===========================  ==========================================================

    Parameters
    ----------
    loss : str or Loss
        A name from the table. A `Loss` is returned as it is.
    epsilon : float, default=0.1
        Zero or more, in the units of ``y``.
    quantile : float, default=0.5
        Between 0 and 1.
    power : float, default=1.5
        1 (Poisson) or more; 2 is Gamma.

    Returns
    -------
    Loss
    """
    if isinstance(loss, Loss):
        return loss
    if loss == "multinomial":
        return MULTINOMIAL
    if loss not in _BUILT_IN:
        names = [*_BUILT_IN, "multinomial"]
        raise ValueError(f"Unknown loss {loss!r}. Use a Loss or one of {names}.")
    if not (0 <= epsilon < math.inf and 0 < quantile < 1 and 1 <= power < math.inf):
        raise ValueError(
            "A loss needs epsilon >= 0, 0 < quantile < 1 and power >= 1; "
            f"got {epsilon=}, {quantile=}, {power=}."
        )
    formula, parameter, link, targets = _BUILT_IN[loss]
    if isinstance(parameter, str):
        parameter = float({"epsilon": epsilon, "quantile": quantile, "power": power}[parameter])
    if formula == "tweedie" and parameter >= 2:
        targets = "positive"
    value, derivative = (_Term(formula, parameter, position) for position in (0, 1))
    return _BuiltIn(value, derivative, link=link, targets=targets)
