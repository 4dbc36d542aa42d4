"""What `partial_fit` asks of an online method, and what the methods share."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
import scipy.sparse as sp

from fastsgd._design.blocks import Block
from fastsgd._jit.compilation import Array
from fastsgd._jit.loss_calls import CompiledLoss
from fastsgd._jit.matrices import Matrix
from fastsgd._objective.penalty import Penalty
from fastsgd._online.terms import OnlineRule

State: TypeAlias = dict[str, Any]  # plain data

LARGEST_VALUE = 1e100  # Sums of squares stay finite below this.
NO_OFFSETS = np.empty((0, 0))
# By the size of X's type: a value that is this share of itself from its column's mean equals it.
ROUNDING = {
    kind().itemsize: float(np.finfo(kind).eps) ** (7 / 8) for kind in (np.single, np.double)
}


class Overflow(ArithmeticError):
    """The rows hold a value that is not finite, or make one."""


@dataclass(eq=False)
class Method:
    """The models of all outputs, and what a method remembers of the rows behind them.

    Learning returns a new method, which may have taken over this one's arrays.
    """

    name: ClassVar[str]  # for solver_, and the key of the method in a pickle

    rule: OnlineRule
    penalty: Penalty  # Under an automatic alpha it only tells the mix of L1 and L2.

    @classmethod
    def started(
        cls, rule: OnlineRule, penalty: Penalty, block: Block, stats: Array, fit: State | None
    ) -> Self:
        """Return zero models, one for each row of ``stats``. The block's rows come next.

        ``fit`` describes the rows so far, if there were any.
        """
        raise NotImplementedError

    @classmethod
    def restored(cls, rule: OnlineRule, penalty: Penalty, saved: State) -> Self:
        raise NotImplementedError

    def saved(self) -> State:
        """Return plain data that holds no single row. Its keys are part of the pickle format."""
        raise NotImplementedError

    @property
    def stats(self) -> Array:
        """The running statistics: a row for each output, or one for all."""
        raise NotImplementedError

    @property
    def n_outputs(self) -> int:
        return len(self.stats)

    @property
    def width(self) -> int:
        raise NotImplementedError

    @property
    def model(self) -> Array:
        """A row for each output: the coefficients, then the intercept."""
        raise NotImplementedError

    def learn(
        self, block: Block, order: Array, loss: CompiledLoss, offsets: Array = NO_OFFSETS
    ) -> tuple[Self, float]:
        """Return the method after these rows, and their weighted sum of losses.

        y is a matrix, no weight is zero, and X may have new columns at its end.
        ``offsets`` are added to the margins.
        """
        raise NotImplementedError

    def placed(self, coef: Matrix, intercept: Array) -> Self:
        """Return the method at other models. ``coef`` is CSR."""
        raise NotImplementedError

    def discounted(self, rule: OnlineRule, penalty: Penalty, share: float) -> Self:
        """Return the method with new settings and a share of its memory. Place it afterwards."""
        raise NotImplementedError

    def undo(self) -> None:
        """Be usable again after `learn`, finished or not, and spoil the method that it made."""

    def chosen_penalty(self) -> Penalty:
        """Return what an automatic alpha amounts to. Its strengths broadcast against `coef`."""
        raise NotImplementedError

    def penalty_in_force(self) -> Penalty:
        return self.chosen_penalty() if self.rule.auto_alpha else self.penalty

    def penalty_value(self) -> float:
        return self.penalty_in_force().value(self.coef())

    def coef(self) -> Array:
        return self.model[:, :-1] + 0.0  # No negative zeros, which sparsify would not keep.

    def sparse_coef(self) -> Matrix:
        return sp.csr_matrix(self.coef())

    def intercept(self) -> Array:
        return self.model[:, -1] + 0.0

    def products(self, X: Matrix) -> Array:
        """Return X @ coef.T."""
        return X @ self.coef().T


def horizon(rule: OnlineRule) -> float:
    """Return the number of rows that an endless stream amounts to."""
    return math.inf if rule.decay == 1 else 1 / (1 - rule.decay)


def fitted_columns(fit: State) -> Array:
    return np.arange(fit["mean"].shape[1]) if fit["columns"] is None else fit["columns"]


def least_shares(mean: Array, variance: Array) -> Array:
    """Return the least shares of non-zeros that columns can have. It is exact for a level."""
    return mean**2 / np.where(mean**2 > 0, mean**2 + variance, 1.0)
