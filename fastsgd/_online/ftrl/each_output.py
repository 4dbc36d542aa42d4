"""FTRL for a regression with several outputs, which may differ in their units."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy.sparse as sp

from fastsgd._design.blocks import Block
from fastsgd._jit.compilation import Array
from fastsgd._jit.loss_calls import CompiledLoss
from fastsgd._jit.matrices import Matrix
from fastsgd._objective.penalty import Penalty
from fastsgd._online.ftrl.learner import Ftrl
from fastsgd._online.method import NO_OFFSETS, Method, State
from fastsgd._online.terms import OnlineRule


@dataclass(eq=False)
class FtrlForEachOutput(Method):
    name = "online_ftrl_each_output"

    parts: list[Ftrl]

    @classmethod
    def started(
        cls, rule: OnlineRule, penalty: Penalty, block: Block, stats: Array, fit: State | None
    ) -> Self:
        starts = [(stats[[k]], fit and _one_output(fit, k)) for k in range(len(stats))]
        return cls(rule, penalty, [Ftrl.started(rule, penalty, block, *each) for each in starts])

    @classmethod
    def restored(cls, rule: OnlineRule, penalty: Penalty, saved: State) -> Self:
        return cls(rule, penalty, [Ftrl.restored(rule, penalty, part) for part in saved["parts"]])

    def saved(self) -> State:
        return {"parts": [part.saved() for part in self.parts]}

    @property
    def stats(self) -> Array:
        return np.vstack([part.stats for part in self.parts])

    @property
    def width(self) -> int:
        return self.parts[0].width

    def learn(
        self, block: Block, order: Array, loss: CompiledLoss, offsets: Array = NO_OFFSETS
    ) -> tuple[Self, float]:
        parts, loss_sum = [], 0.0
        for k, part in enumerate(self.parts):
            y, own_offsets = block.y[:, k : k + 1].copy(), offsets[:, k : k + 1].copy()
            learnt, own_loss = part.learn(replace(block, y=y), order, loss, own_offsets)
            parts.append(learnt)
            loss_sum += own_loss
        return replace(self, parts=parts), loss_sum

    def placed(self, coef: Matrix, intercept: Array) -> Self:
        parts = [part.placed(coef[[k]], intercept[[k]]) for k, part in enumerate(self.parts)]
        return replace(self, parts=parts)

    def discounted(self, rule: OnlineRule, penalty: Penalty, share: float) -> Self:
        parts = [part.discounted(rule, penalty, share) for part in self.parts]
        return type(self)(rule, penalty, parts)

    def undo(self) -> None:
        for part in self.parts:
            part.undo()

    def coef(self) -> Array:
        return np.vstack([part.coef() for part in self.parts])

    def sparse_coef(self) -> Matrix:
        return sp.vstack([part.sparse_coef() for part in self.parts], "csr")

    def intercept(self) -> Array:
        return np.concatenate([part.intercept() for part in self.parts])

    def products(self, X: Matrix) -> Array:
        return np.hstack([part.products(X) for part in self.parts])

    def chosen_penalty(self) -> Penalty:
        strengths = [(each.l1, each.l2) for each in map(Ftrl.chosen_penalty, self.parts)]
        return Penalty(*(np.vstack(np.broadcast_arrays(*k)) for k in zip(*strengths, strict=True)))

    def penalty_value(self) -> float:
        return sum(part.penalty_value() for part in self.parts)


def _one_output(fit: State, output: int) -> State:
    return fit | {key: fit[key][[output % len(fit[key])]] for key in ("mean", "variance")}
