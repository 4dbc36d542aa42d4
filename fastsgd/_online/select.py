"""Which online method suits a stream, and how one is saved."""

import numpy as np

from fastsgd._design.blocks import Block
from fastsgd._jit.compilation import Array
from fastsgd._objective.penalty import Penalty
from fastsgd._online.ftrl.each_output import FtrlForEachOutput
from fastsgd._online.ftrl.learner import Ftrl
from fastsgd._online.method import Method, State
from fastsgd._online.newton.learner import OnlineNewton
from fastsgd._online.summary import stats_after
from fastsgd._online.terms import OnlineRule
from fastsgd._online.two_blocks import TwoBlocks, new_numbers
from fastsgd._online.whitened.learner import WhitenedSGD

NEWTON_LIMIT = 300  # Columns. A row costs d^2 for each output.
_NEWTON_ENTRIES = 1 << 24  # In the matrices of all outputs, which each call copies.
_WHITENING_LIMIT = 4096  # Columns. The covariance and its factor then take 270 MB.
_DENSE_SHARE = 1 / 8  # From here on, passing over the zeros too costs no more than FTRL.

_METHODS = {kind.name: kind for kind in (OnlineNewton, WhitenedSGD, Ftrl, FtrlForEachOutput)}


def _suits_newton(d: int, n_outputs: int) -> bool:
    return d <= NEWTON_LIMIT and n_outputs * d * d <= _NEWTON_ENTRIES


def started(
    rule: OnlineRule, penalty: Penalty, block: Block, stats: Array, fit: State | None
) -> Method:
    """Judge by the values of the first rows, so that their layout does not matter."""
    (n_rows, d), X, start = block.X.shape, block.X, (rule, penalty, block, stats, fit)
    if _suits_newton(d, len(stats)):
        return OnlineNewton.started(*start)
    ftrl = Ftrl if rule.classifies or len(stats) == 1 else FtrlForEachOutput
    n_numbers = d if block.number_columns is None else len(block.number_columns)
    may_whiten = n_numbers <= _WHITENING_LIMIT and not penalty.l1
    if block.number_columns is None:
        n_non_zeros = np.count_nonzero(X if isinstance(X, np.ndarray) else X.data)
        is_dense = n_non_zeros >= _DENSE_SHARE * n_rows * d
        return (WhitenedSGD if may_whiten and is_dense else ftrl).started(*start)
    if n_numbers and _suits_newton(n_numbers, len(stats)):
        return TwoBlocks.of((OnlineNewton, ftrl), *start)
    if n_numbers and may_whiten:
        return TwoBlocks.of((WhitenedSGD, ftrl), *start)
    return ftrl.started(*start)


def for_new_columns(method: Method, block: Block) -> Method:
    """Return the method itself if it suits a frame that has grown. Place any other afterwards."""
    if isinstance(method, OnlineNewton) and not _suits_newton(block.X.shape[1], method.n_outputs):
        fit = method.as_fit()
        return started(method.rule, method.penalty, block, stats_after(fit, method.rule), fit)
    if isinstance(method, Ftrl | FtrlForEachOutput) and len(new_numbers(block, method.width)):
        return TwoBlocks.beside(method, block)
    return method


def saved(method: Method) -> State:
    if isinstance(method, TwoBlocks):
        parts = [saved(method.numbers), saved(method.levels)]
        return {"method": method.name, "columns": method.columns, "parts": parts}
    settings = {"rule": method.rule._asdict(), "penalty": [method.penalty.l1, method.penalty.l2]}
    return {"method": method.name, **settings, **method.saved()}


def restored(state: State) -> Method:
    if state["method"] == TwoBlocks.name:
        numbers, levels = map(restored, state["parts"])
        return TwoBlocks(levels.rule, levels.penalty, state["columns"], numbers, levels)
    rule, penalty = OnlineRule(**state["rule"]), Penalty(*state["penalty"])
    return _METHODS[state["method"]].restored(rule, penalty, state)
