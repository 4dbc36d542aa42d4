"""The units in which coefficients are alike, and the groups that share a strength."""

from functools import partial
from typing import NamedTuple, Self

import numpy as np

from fastsgd._auto import spreads
from fastsgd._design.dataset import Dataset
from fastsgd._jit.compilation import Array

FEW_NUMBERS = 128  # Up to this many, the products of all pairs cost no more than a few epochs.
_FULL = 0.99  # A measurement is hardly ever exactly zero. A word or a pixel often is.
# Heavy tails shrink by less when they are trimmed. A code for "missing" shrinks by far more.
_SENTINEL_FALL = 10.0


class Columns(NamedTuple):
    """The columns that vary, among those that the solver works on."""

    places: Array
    squared_unit: Array
    sizes: Array  # The variance in that unit; without an intercept, the mean square.
    counts: Array  # of the rows that are not zero
    groups: Array
    is_level: Array

    @classmethod
    def of(
        cls, dataset: Dataset, spread: spreads.Spread, groups: Array, is_level: Array, centred: bool
    ) -> Self:
        """The unit of a number is ``std / sqrt(share)``: for a rare column, its usual value."""
        variance = spread.variance if centred else spread.variance + spread.mean**2
        places = np.flatnonzero(variance)
        variance, share = variance[places], spread.share[places]
        groups, is_level = dataset.kept(groups)[places], dataset.kept(is_level)[places]
        is_full = (share > _FULL) & (groups == 0)
        if np.count_nonzero(is_full) <= FEW_NUMBERS < np.count_nonzero(groups == 0):
            groups = np.where(is_full, groups.max() + 1, groups)  # a few numbers beside words
        units = np.where(is_level, 1.0, variance / share)
        counts = np.round(share * dataset.targets.effective_rows, 3)  # Equal counts must tie.
        return cls(places, units, variance / units, np.maximum(counts, 1.0), groups, is_level)

    def only(self, chosen: Array) -> Self:
        return type(self)(*(values[chosen] for values in self))

    def group_sums(self, values: Array) -> Array:
        """Return, for each column, the sum of the values in its group."""
        return np.bincount(self.groups, values)[self.groups]

    def without_sentinels(self, dataset: Dataset, spread: spreads.Spread) -> Self:
        """Let no far-out value set a unit, as that would crush the column's weight."""
        least_fall = np.full(len(spread.mean), np.inf)
        least_fall[self.places[~self.is_level]] = _SENTINEL_FALL
        bulk = spreads.trimmed(partial(spreads.of_columns, dataset), spread, least_fall)
        fall = np.fmin(bulk.variance / spread.variance, 1.0)
        return self._replace(squared_unit=self.squared_unit * fall[self.places])
