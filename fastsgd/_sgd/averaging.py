"""The average of the iterates (Polyak and Juditsky, 1992), kept lazily as by Xu (2011).

The coefficients of the iterates so far add up to ``total + weight * model``. So counting
an iterate costs one addition, and an update costs what it changes.
"""

from typing import NamedTuple

from fastsgd._jit.compilation import Array, helper
from fastsgd._sgd.layouts import Model, n_outputs


class Average(NamedTuple):
    total: Array
    weight: Array  # one number


@helper
def count_iterate(average: Average, model: Model, scale: float) -> None:
    average.weight[0] += scale
    for j in range(model.size, model.size + n_outputs(model)):
        average.total[j] += model.values[j]


@helper
def settle_average(average: Average, model: Model) -> None:
    """Make ``total`` the plain sum of the iterates."""
    weight, average.weight[0] = average.weight[0], 0.0
    for j in range(model.size):
        average.total[j] += weight * model.values[j]


@helper
def averaging_weight(average: Average | None) -> float:
    return 0.0 if average is None else average.weight[0]


@helper
def move(model: Model, j: int, change: float, average: Average | None, weighted: float) -> None:
    """Change a coefficient, but not the earlier iterates: they lose ``weighted`` to make up."""
    model.values[j] += change
    if average is not None:
        average.total[j] -= weighted
