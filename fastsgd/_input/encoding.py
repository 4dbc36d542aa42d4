"""How the columns of X become coefficients."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np

from fastsgd._input.levels import Levels, coefficient_names, n_coefficients, recoded, widths
from fastsgd._jit.compilation import Array


@dataclass(frozen=True, eq=False)
class Encoding:
    """The columns that a model was fitted on. Those of an array are all numbers."""

    n_columns: int
    names: list[str] | None = None  # of a frame's columns, as text
    has_text_names: bool = False  # Only then does scikit-learn know them.
    target_names: list[str] | None = None
    levels: Levels = field(default_factory=dict)
    library: str | None = None
    renamed: list[int] = field(default_factory=list)
    label_matrix: str | None = None  # "dense" or "sparse", as a multi-label y was given

    @property
    def width(self) -> int:
        """The number of coefficients."""
        return n_coefficients(self.levels, self.n_columns)

    @property
    def takes_arrays(self) -> bool:
        """Whether an array with as many columns goes in as it is, and without a warning."""
        return not (self.has_text_names or self.levels)

    @property
    def coef_names(self) -> list[str]:
        return coefficient_names(self.names, self.levels)

    @property
    def groups(self) -> Array:
        """The penalty group of each coefficient: 0 for numbers, and one for each other term."""
        groups = np.zeros(self.n_columns, np.intp)
        groups[list(self.levels)] = range(1, len(self.levels) + 1)
        return self.for_each_coefficient(groups)

    @property
    def is_level(self) -> Array:
        """Whether each coefficient is that of a column of zeros and ones which has no unit."""
        return self.groups > 0

    def for_each_coefficient(self, values: Array) -> Array:
        """Spell out a value for each column of X."""
        return np.repeat(values, widths(self.levels, self.n_columns))

    def carried_over(self, coef: Array, old: Self) -> Array:
        """Return the coefficients of an earlier fit, moved to where their levels now are."""
        if self.levels and (old.levels.keys(), old.n_columns) == (
            self.levels.keys(),
            self.n_columns,
        ):
            return recoded(coef, old.levels, self.levels, self.n_columns)
        return coef

    def saved(self) -> dict[str, Any]:
        """Return plain data for a pickle. Its keys are part of the format."""
        return asdict(self)

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> Self:
        return cls(**saved)

    @classmethod
    def from_format_2(cls, fields: dict[str, Any]) -> Self:
        """Read the attributes of an estimator that release 0.1 or 0.2 saved."""
        text_names = fields.get("feature_names_in_")
        names = fields.get("_X_columns", None if text_names is None else list(text_names))
        known = fields["n_features_in_"], names, text_names is not None, fields.get("_y_columns")
        return cls(*known, **fields.get("_coding", {}))
