"""The passes that solvers ask for: margins, gradients and products with the Hessian."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from fastsgd._design.column_design import ColumnDesign
from fastsgd._design.design import RowSet, listed
from fastsgd._design.table import Table
from fastsgd._jit.compilation import Array
from fastsgd._jit.lanes import padded, padded_zeros
from fastsgd._jit.quads import QUAD, moment_sums
from fastsgd._objective.datafit import Datafit, Envelope, Terms
from fastsgd._objective.loss_kernels import BLOCK_ROWS, column_gradient_pass, gradient_pass
from fastsgd._objective.passes import Answer, Minibatch, Request


@dataclass(frozen=True)
class Snapshot:
    """A loss at a model. What is kept of rows in memory need not be computed again.

    Rows that lost their curvature in ``last_move`` count as if they had gone on to lose it all.
    """

    datafit: Datafit
    model: Array
    margins: Array | None = None
    curvatures: Array | None = None
    last_move: Array | None = None

    @property
    def needs_margins(self) -> bool:
        known = self.margins is not None or self.curvatures is not None
        return not (known or self.datafit.loss.constant_hessian)

    def under(self, datafit: Datafit) -> "Snapshot":
        return self if datafit is self.datafit else Snapshot(datafit, self.model, self.margins)

    def curvatures_of(self, table: Table, rows: RowSet, margins: Array | None = None) -> Array:
        if self.curvatures is not None:
            return self.curvatures[:, rows]
        if self.datafit.loss.constant_hessian:
            return table.shares(rows, self.datafit.weight_scale)[None]
        if self.margins is not None:
            margins = np.ascontiguousarray(self.margins[:, rows])
        elif margins is None:
            margins = table.design.multiplier(self.model)(rows)
        return self.terms(table, rows, margins).curvatures

    def terms(self, table: Table, rows: RowSet, margins: Array) -> Terms:
        if self.last_move is not None:
            margins = self.datafit.without_fleeting(table, rows, margins, self.last_move)
        return self.datafit.terms(table, rows, margins)


class Margins(Request):
    """Fills ``margins`` with those of a model, for all rows in memory."""

    def __init__(self, model: Array, n_rows: int) -> None:
        self.vectors, self.margins = model, np.empty((len(model), n_rows))

    def respond(self, table: Table, rows: RowSet, products: Array) -> tuple[float, list[Array]]:
        self.margins[:, rows] = products
        return 0.0, []


class Gradient(Request):
    """The totals of the loss and its gradient; with moments, also X' h and (X^2)' h.

    If the margins are at hand, it also fills ``curvatures``.
    """

    def __init__(
        self, snapshot: Snapshot, with_moments: bool, batch: Minibatch | None = None
    ) -> None:
        self._snapshot, self._with_moments, self.batch = snapshot, with_moments, batch
        model = snapshot.model
        self.vectors = model if snapshot.margins is None else model[:0]
        self.n_squared = len(model) * with_moments
        self.n_linear = len(model) + self.n_squared
        is_whole = snapshot.margins is not None and batch is None
        self.curvatures = np.empty_like(snapshot.margins) if is_whole else None

    def respond(self, table: Table, rows: RowSet, products: Array) -> tuple[Array, list[Array]]:
        datafit, margins = self._snapshot.datafit, self._snapshot.margins
        terms = self._snapshot.terms(table, rows, products if margins is None else margins[:, rows])
        if self.curvatures is not None:
            self.curvatures[:, rows] = terms.curvatures
        moments = [datafit.diagonal(terms.curvatures)] * 2 if self._with_moments else []
        return terms.totals, [terms.slopes, *moments]

    def answer_alone(self, table: Table) -> Answer:
        datafit, design = self._snapshot.datafit, table.design
        is_plain = len(self.vectors) and self._snapshot.last_move is None
        if not (isinstance(datafit, Envelope) and is_plain) or datafit.smoothing.width:
            return super().answer_alone(table)
        if isinstance(design, ColumnDesign):
            return self._by_columns(table, datafit, *design.column_view())
        d, dense = design.n_features, isinstance(design.X, np.ndarray)
        y, model = table.targets(datafit.output, slice(None)), padded(self.vectors[0])
        given = y, table.weights, datafit.weight_scale, model, datafit.loss.compiled
        options = datafit.smoothing.damping, self._with_moments

        def read(slices: Iterator[RowSet]) -> Answer:
            sums, by_kind = (
                moment_sums(d, not dense) if self._with_moments else (padded_zeros(1, d),) * 2
            )
            totals, scratch = np.zeros(4), padded_zeros(1, 2 * QUAD)[0]
            for rows in slices:
                rows = _in_four_streams(rows) if dense and isinstance(rows, slice) else listed(rows)
                totals += gradient_pass(
                    *design.kernel_view(), rows, *given, *options, sums, scratch
                )
            loss, squared_slope, slope, curvature = totals
            result = np.empty((len(by_kind), d + 1))
            result[:, :d], result[0, d], result[1:, d] = by_kind[:, :d], slope, curvature
            return Answer(np.array([loss, loss, squared_slope, 0.0]), result)

        return table.total(read, self.batch and self.batch.rows)

    def _by_columns(self, table: Table, datafit: Envelope, columns: Any, centre: Array) -> Answer:
        if columns is None or self.batch:
            return super().answer_alone(table)
        y, model = table.targets(datafit.output, slice(None)), padded(self.vectors[0])
        given = y, table.weights, datafit.weight_scale, model, datafit.loss.compiled

        def read(slices: Iterator[slice]) -> Answer:
            sums = np.zeros((3 if self._with_moments else 1, table.design.width))
            totals, scratch = np.zeros(4), padded_zeros(3, BLOCK_ROWS)
            for rows in slices:
                totals += column_gradient_pass(
                    columns, centre, rows.start, rows.stop, *given, datafit.smoothing, sums, scratch
                )
            return Answer(totals, sums)

        return table.total(read)


def _in_four_streams(span: slice) -> Array:
    """Memory serves a few distant streams faster than one."""
    rows = listed(span)
    rows[: len(rows) & -QUAD] = rows[: len(rows) & -QUAD].reshape(QUAD, -1).T.ravel()
    return rows


class HessianProduct(Request):
    """The Hessian of the loss at a snapshot, times a direction."""

    def __init__(
        self, snapshot: Snapshot, direction: Array, batch: Minibatch | None = None
    ) -> None:
        self._snapshot, self.batch, self.n_linear = snapshot, batch, len(direction)
        self.vectors = (
            np.concatenate([direction, snapshot.model]) if snapshot.needs_margins else direction
        )

    def respond(self, table: Table, rows: RowSet, products: Array) -> tuple[float, list[Array]]:
        changes, margins = products[: self.n_linear], products[self.n_linear :]
        curvatures = self._snapshot.curvatures_of(table, rows, margins)
        return 0.0, [self._snapshot.datafit.times(curvatures, changes)]

    def answer_alone(self, table: Table) -> Answer:
        if self.n_linear > 1:
            return super().answer_alone(table)

        def product(rows: RowSet) -> Array:
            weights = self._snapshot.curvatures_of(table, rows)[0]
            return table.design.gram_product(rows, weights, self.vectors[0])

        sums = table.total(
            lambda slices: reduce(np.add, map(product, slices)), self.batch and self.batch.rows
        )
        return Answer(0.0, sums[None])


class LossAlong(Request):
    """For each length along a move: the totals of the loss, then its slope along the move."""

    def __init__(self, datafit: Datafit, model: Array, move: Array, lengths: Array) -> None:
        self._datafit, self._lengths, self.vectors = datafit, lengths, np.concatenate([model, move])

    def respond(self, table: Table, rows: RowSet, products: Array) -> tuple[Array, list[Array]]:
        margins, changes = np.split(products, 2)
        trials = (self._datafit.terms(table, rows, margins + t * changes) for t in self._lengths)
        return np.array([[*terms.totals, np.vdot(terms.slopes, changes)] for terms in trials]), []


class AfterStep(Request):
    """What a Newton step leaves: the gradient of the slopes after it, and the lasting curvature.

    The sums are the gradient, then the two moments of that curvature. The totals are those of a
    `StepEnd`, then the number of rows that lose their curvature.
    """

    def __init__(self, snapshot: Snapshot, move: Array) -> None:
        self._snapshot, self.n_squared, self.n_linear = snapshot, len(move), 2 * len(move)
        self.vectors = np.concatenate([move, snapshot.model]) if snapshot.margins is None else move

    def respond(self, table: Table, rows: RowSet, products: Array) -> tuple[Array, list[Array]]:
        datafit, known = self._snapshot.datafit, self._snapshot.margins
        changes, margins = products[: self.n_squared], products[self.n_squared :]
        margins = margins if known is None else np.ascontiguousarray(known[:, rows])
        curvatures = self._snapshot.curvatures_of(table, rows, margins)
        diagonal = datafit.diagonal(curvatures)
        totals, slopes, lasts = datafit.after_step(table, rows, margins, changes, diagonal)
        totals = np.append(totals, np.count_nonzero(~lasts & (diagonal > 0)))
        return totals, [slopes, *[diagonal * lasts] * 2]
