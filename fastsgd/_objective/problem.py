"""The objective that an estimator's parameters describe."""

from typing import NamedTuple

from fastsgd._objective.penalty import Penalty
from fastsgd.losses import Loss


class Problem(NamedTuple):
    """sum(s * loss(y, x . w + b)) / sum(s) + penalty(w)."""

    loss: Loss
    penalty: Penalty
    fit_intercept: bool
