"""FTRL for a regression with several outputs, which may differ in their units."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy.sparse as sp

from fastsgd._design.blocks import Block
from fastsgd._jit.compilation import Array
from fastsgd._jit.loss_calls import CompiledLoss
from fastsgd._jit.matrices import Matrix
from fastsgd._online.ftrl.learner import Ftrl
from fastsgd._online.learner import Learner, State
from fastsgd._online.terms import OnlineRule


@dataclass(eq=False)
class FtrlForEachOutput(Learner):
    name = "online_ftrl_each_output"

    rule: OnlineRule
    parts: list[Ftrl]

    @classmethod
    def started(cls, rule: OnlineRule, block: Block, n_outputs: int, fit: State | None) -> Self:
        fits = [fit and _one_output(fit, k) for k in range(n_outputs)]
        return cls(rule, [Ftrl.started(rule, block, 1, fit) for fit in fits])

    @classmethod
    def restored(cls, rule: OnlineRule, saved: State) -> Self:
        return cls(rule, [Ftrl.restored(rule, part) for part in saved["parts"]])

    def saved(self) -> State:
        return {"parts": [part.saved() for part in self.parts]}

    @property
    def stats(self) -> Array:
        return self.parts[0].stats

    def learn(self, block: Block, order: Array, loss: CompiledLoss) -> tuple[Self, float]:
        blocks = (replace(block, y=y[:, None].copy()) for y in block.y.T)
        results = [part.learn(b, order, loss) for part, b in zip(self.parts, blocks, strict=True)]
        parts, losses = zip(*results, strict=True)
        return type(self)(self.rule, list(parts)), sum(losses)

    def placed(self, coef: Matrix, intercept: Array) -> Self:
        parts = [part.placed(coef[[k]], intercept[[k]]) for k, part in enumerate(self.parts)]
        return type(self)(self.rule, parts)

    def discounted(self, rule: OnlineRule, share: float) -> Self:
        return type(self)(rule, [part.discounted(rule, share) for part in self.parts])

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

    def penalty(self) -> float:
        return sum(part.penalty() for part in self.parts)


def _one_output(fit: State, output: int) -> State:
    keys = "loss", "squared_slope", "curvature", "mean", "variance"
    return fit | {key: fit[key][[output % len(fit[key])]] for key in keys}
