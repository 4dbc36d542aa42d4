"""Which online method suits a stream, and how one is saved."""

import numpy as np

from fastsgd._design.blocks import Block
from fastsgd._online.ftrl.each_output import FtrlForEachOutput
from fastsgd._online.ftrl.learner import Ftrl
from fastsgd._online.learner import Learner, State
from fastsgd._online.newton.learner import Newton
from fastsgd._online.terms import OnlineRule
from fastsgd._online.whitened.learner import WhitenedSGD

NEWTON_LIMIT = 300  # Columns. A row costs d^2 for each output.
_NEWTON_ENTRIES = 1 << 24  # In the matrices of all outputs, which each call copies.
_WHITENING_LIMIT = 4096  # Columns. The covariance and its factor then take 270 MB.
_DENSE_SHARE = 1 / 8  # From here on, passing over the zeros too costs no more than FTRL.

_METHODS = {method.name: method for method in (Newton, WhitenedSGD, Ftrl, FtrlForEachOutput)}


def method_for(rule: OnlineRule, block: Block, n_outputs: int) -> type[Learner]:
    """Judge by the values of the first rows, so that their layout does not matter."""
    (n_rows, d), X = block.X.shape, block.X
    if d <= NEWTON_LIMIT and n_outputs * d * d <= _NEWTON_ENTRIES:
        return Newton
    if d <= _WHITENING_LIMIT and not rule.l1:
        n_non_zeros = np.count_nonzero(X if isinstance(X, np.ndarray) else X.data)
        if n_non_zeros >= _DENSE_SHARE * n_rows * d:
            return WhitenedSGD
    return Ftrl if rule.classifies or n_outputs == 1 else FtrlForEachOutput


def saved(learner: Learner) -> State:
    return {"method": learner.name, "rule": learner.rule._asdict(), **learner.saved()}


def restored(state: State) -> Learner:
    return _METHODS[state["method"]].restored(OnlineRule(**state["rule"]), state)
