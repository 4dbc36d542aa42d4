"""``standardize``, ``penalty_factor`` and ``positive``, spelt out for each entry of ``coef_``."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from fastsgd._design.dataset import Dataset
from fastsgd._estimator.settings import Settings
from fastsgd._input.encoding import Encoding
from fastsgd._jit.compilation import Array
from fastsgd._objective.penalty import Penalty, Problem


class ColumnOptions(NamedTuple):
    """Each is one value for all coefficients, or an array with one for each."""

    factors: Any
    standardized: Any  # The weight counts in units of its column's spread.
    positive: Any

    @classmethod
    def of(cls, settings: Settings, encoding: Encoding) -> Self:
        given = settings.column_options
        factors = _factors(given.get("penalty_factor"), encoding)
        # Levels are never scaled: that would take the penalty off rare ones, which need it most.
        standardized = "standardize" in given and not settings.auto.alpha and ~encoding.is_level
        return cls(factors, standardized, _positive(given.get("positive", False), encoding))

    def applied(self, problem: Problem, dataset: Dataset) -> Problem:
        """Return the problem with its penalty for each column. Spreads are those of these rows."""
        variances: Any = 1.0
        if self.standardized is not False:
            measured = np.zeros(dataset.n_features)
            measured[dataset.kept(np.arange(len(measured)))] = dataset.column_variances
            variances = np.where(self.standardized & (measured > 0), measured, 1.0)
        penalty = problem.penalty
        l1 = penalty.l1 * (self.factors * np.sqrt(variances)) if penalty.has_l1 else 0.0
        l2 = penalty.l2 * (self.factors * variances) if penalty.has_l2 else 0.0
        return problem._replace(penalty=Penalty(l1, l2, self.positive))


def _factors(given: Any, encoding: Encoding) -> Array | float:
    if given is None:
        return 1.0
    if hasattr(given, "keys"):
        factors = _by_name("penalty_factor", dict(given), 1.0, encoding)
    else:
        factors = _one_for_each("penalty_factor", np.asarray(given, np.float64), encoding)
    if not np.all(np.isfinite(factors) & (factors >= 0)):
        raise ValueError("penalty_factor must be finite and not negative. Use 0 for no penalty.")
    return factors


def _positive(given: Any, encoding: Encoding) -> Array | bool:
    if isinstance(given, bool | np.bool_):
        return bool(given)
    # A pandas Series goes by its index if that is text, and else by position.
    has_names = hasattr(given, "keys") and any(isinstance(key, str) for key in given.keys())  # noqa: SIM118
    if isinstance(given, Mapping) or (has_names and given.dtype == bool):
        if not all(isinstance(value, bool | np.bool_) for value in dict(given).values()):
            raise ValueError(f"positive must give True or False for each name; got {given!r}.")
        return _by_name("positive", dict(given), False, encoding)
    if np.asarray(given).dtype == bool:
        return _one_for_each("positive", np.asarray(given), encoding)
    return _by_name("positive", dict.fromkeys(given, True), False, encoding)


def _one_for_each(parameter: str, values: Array, encoding: Encoding) -> Array:
    if values.shape != (encoding.n_columns,):
        raise ValueError(
            f"{parameter} must have one value for each of the {encoding.n_columns} "
            f"columns of X; got shape {values.shape}."
        )
    return encoding.for_each_coefficient(values)


def _by_name(parameter: str, named: dict[Any, Any], default: Any, encoding: Encoding) -> Array:
    names = encoding.names if encoding.names and encoding.has_text_names else []
    if unknown := named.keys() - names:
        raise ValueError(
            f"{parameter} names the column {min(unknown, key=str)!r}, which X does not have. "
            "Use the text names of a frame's columns, or give a value (for positive, True or "
            "False) for each."
        )
    values = [named.get(name, default) for name in names] or [default] * encoding.n_columns
    return encoding.for_each_coefficient(np.array(values, type(default)))
