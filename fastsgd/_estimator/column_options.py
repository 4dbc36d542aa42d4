"""``standardize``, ``penalty_factor`` and ``positive``, spelt out for each entry of ``coef_``."""

from dataclasses import replace
from typing import Any

import numpy as np

from fastsgd._estimator.settings import Settings
from fastsgd._input.columns import levels_of
from fastsgd._input.levels import Levels, widths
from fastsgd._jit.compilation import Array


def with_column_options(estimator: Any, settings: Settings) -> Settings:
    """Return the settings with their penalty in full. The estimator must know its columns."""
    levels = levels_of(estimator)

    def for_each_level(values: Array | None) -> Array | None:
        return (
            np.repeat(values, widths(levels, len(values)))
            if levels and values is not None
            else values
        )

    penalty = settings.problem.penalty._replace(
        factors=for_each_level(_factors(estimator)),
        standardized=for_each_level(_standardized(estimator, levels)),
        positive=for_each_level(_positive(estimator)),
    )
    return replace(settings, problem=settings.problem._replace(penalty=penalty))


def _standardized(estimator: Any, levels: Levels) -> Array | None:
    """Levels are never scaled: that would take the penalty off rare ones, which need it most."""
    if not estimator.standardize:
        return None
    mask = np.ones(estimator.n_features_in_, bool)
    mask[list(levels)] = False
    return mask


def _factors(estimator: Any) -> Array | None:
    given = estimator.penalty_factor
    if given is None:
        return None
    if hasattr(given, "keys"):
        factors = np.ones(estimator.n_features_in_)
        named = dict(given)
        factors[_places(estimator, "penalty_factor", list(named))] = list(named.values())
    else:
        factors = _one_for_each(estimator, "penalty_factor", np.asarray(given, np.float64))
    if not np.all(np.isfinite(factors) & (factors >= 0)):
        raise ValueError("penalty_factor must be finite and not negative. Use 0 for no penalty.")
    return factors


def _positive(estimator: Any) -> Array | None:
    given = estimator.positive
    if isinstance(given, bool | np.bool_):
        return np.ones(estimator.n_features_in_, bool) if given else None
    if np.asarray(given).dtype == bool:
        mask = _one_for_each(estimator, "positive", np.asarray(given))
    else:
        mask = np.zeros(estimator.n_features_in_, bool)
        mask[_places(estimator, "positive", list(given))] = True
    return mask if mask.any() else None


def _one_for_each(estimator: Any, parameter: str, values: Array) -> Array:
    if values.shape != (estimator.n_features_in_,):
        raise ValueError(
            f"{parameter} must have one value for each of the {estimator.n_features_in_} "
            f"columns of X; got shape {values.shape}."
        )
    return values


def _places(estimator: Any, parameter: str, names: list[Any]) -> list[int]:
    places = {name: k for k, name in enumerate(getattr(estimator, "feature_names_in_", ()))}
    if unknown := [name for name in names if name not in places]:
        raise ValueError(
            f"{parameter} names the column {unknown[0]!r}, which X does not have. Use the text "
            "names of a frame's columns, or give a value (for positive, True or False) for each."
        )
    return [places[name] for name in names]
