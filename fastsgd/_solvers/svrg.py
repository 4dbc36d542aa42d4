"""Preconditioned, variance-reduced minibatch descent from an anchor.

SVRG (Johnson and Zhang, 2013) estimates the gradient at ``anchor + m`` as the
exact gradient at the anchor plus the change that a minibatch sees. Here that
change is taken to first order, H_batch m, so no step can overflow a loss.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Self

import numpy as np

from fastsgd._compilation import Array
from fastsgd._data.blocks import Block, Summary
from fastsgd._objective.problem import Problem
from fastsgd._solvers.objective import Anchor, in_slices, ridge_gradient
from fastsgd._solvers.preconditioners import Preconditioner
from fastsgd.kernels._lanes import padded, padded_zeros
from fastsgd.kernels._passes import curvature_product
from fastsgd.kernels._shuffle import Shuffle

_RATE_GROWTH = 1.5
_MIXED_BATCH = 4096  # Rows enough to span a sorted table however its runs are read.
_BATCH_ENTRIES = 1 << 17  # A batch this large outweighs the Python around it.


@dataclass(frozen=True)
class Chain:
    """A run of steps: where it is, and the average of where it has been."""

    move: Array
    average: Array
    rate: float = 1.0
    steps: int = 0

    def merged_with(self, branches: Sequence[Self], shares: Sequence[float]) -> "Chain":
        average = np.average([branch.average for branch in branches], axis=0, weights=shares)
        rate = np.average([branch.rate for branch in branches], weights=shares)
        return Chain(average, average, float(rate), max(branch.steps for branch in branches))


@dataclass(frozen=True)
class Round:
    """All that stays fixed between two anchors."""

    anchor: Anchor
    problem: Problem
    preconditioner: Preconditioner
    gradient: Array
    first_move: Array  # the step on the anchor's gradient alone
    n_rows: int  # in the whole source
    share: float  # of the rows, to be visited
    batch_size: int
    seeds: tuple[int, ...]


def batch_rows(n_features: int, row_entries: float, preconditioner: Preconditioner) -> int:
    """Return rows enough to outweigh the O(d) work of a step: an update costs its non-zeros."""
    entries = max(_BATCH_ENTRIES, preconditioner.cost + 4 * n_features)
    return int(entries / max(row_entries, 1e-9)) + 1


def round_size(
    summary: Summary, preconditioner: Preconditioner, batch_size: int | str, wanted_cut: float
) -> tuple[float, int]:
    """Return the share of the rows that a round visits, and the size of its batches."""
    n_rows, d = summary.n_rows, len(preconditioner.curvature.mean)
    if isinstance(batch_size, str):
        batch_size = batch_rows(d, summary.n_entries / n_rows, preconditioner)
        batch_size = min(batch_size, n_rows // 4 + 1)
    if preconditioner.blindness != 1:
        return 1.0, batch_size
    # With a full P, k rows cut the excess by about k / d. More rows than that buy little,
    # unless they save the next round; fewer will do if they already finish the job.
    usual, to_finish = max(128 * d, n_rows / 16), 2.5 * d * wanted_cut
    n_visits = max(to_finish, n_rows / 16) if to_finish < n_rows / 2 else usual
    return min(max(n_visits, 8 * batch_size) / n_rows, 1.0), batch_size


def descend_block(block: Block, chain: Chain, round_: Round) -> Chain:
    """Take a step for each minibatch in this block's share of the round."""
    n_visits = max(1, int(round_.share * len(block.y)))
    n_batches = max(1, n_visits // round_.batch_size)
    shuffle = Shuffle(len(block.y), block.X.shape[1], block.generator(*round_.seeds))
    interleaved = isinstance(block.X, np.ndarray) or round_.batch_size < _MIXED_BATCH
    for k in range(n_batches):
        rows = shuffle.rows(k * n_visits // n_batches, (k + 1) * n_visits // n_batches, interleaved)
        parts = in_slices(block, rows, partial(_change, block, round_, padded(chain.move)))
        change = reduce(np.add, parts)
        change = ridge_gradient(round_.problem, change * (round_.n_rows / len(rows)), chain.move)
        chain = _step(chain, change, round_)
    return chain


def _change(block: Block, round_: Round, move: Array, rows: Array) -> Array:
    product = padded_zeros(1, len(move))[0]
    round_.anchor.run(curvature_product, block, rows, move, product)
    return product[: block.X.shape[1] + 1]


def _step(chain: Chain, change: Array, round_: Round) -> Chain:
    preconditioner, l1, move = round_.preconditioner, round_.problem.penalty.l1, chain.move
    correction = preconditioner.solve(change)
    bend, roughness = float(move @ change), float(change @ correction)
    # Up to this rate the batch's own term shortens the move in the metric of P, however far out
    # its rows are (a Polyak step). So the rate needs no estimate of the largest eigenvalue.
    rate = min(
        1.0, _RATE_GROWTH * chain.rate, bend / roughness if min(bend, roughness) > 0 else 1.0
    )
    if not chain.steps:
        # P may be off by a common factor; the first batch tells how far to go along the first move.
        promise = -float(round_.gradient @ move)
        length = min(1.0, promise / bend) if min(bend, promise) > 0 else 1.0
        move, change, correction = length * move, length * change, length * correction
    if l1:
        model = round_.anchor.model[: len(move)] + move
        move = move + preconditioner.proximal_move(model, round_.gradient + change, rate, l1)
    else:
        move = move + rate * (round_.first_move - correction)
    # Later steps weigh more: the weights grow in proportion to the step number.
    average = chain.average + (move - chain.average) * (2 / (chain.steps + 2))
    return Chain(move, average, rate, chain.steps + 1)
