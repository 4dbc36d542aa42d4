"""FTRL-Proximal, for many sparse columns: the state around `online_ftrl`.

A call changes only the rows of the table that its chunk touches, in place, so it costs
the chunk's non-zeros. A journal of their old values lets a bad chunk be undone.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import scipy.sparse as sp

from fastsgd._design.blocks import Block
from fastsgd._jit.compilation import Array
from fastsgd._jit.loss_calls import CompiledLoss
from fastsgd._jit.matrices import Matrix, entries_per_row
from fastsgd._online.ftrl.column_table import ColumnTable, aligned_zeros
from fastsgd._online.ftrl.kernel import ENTRIES, online_ftrl
from fastsgd._online.ftrl.table import (
    COUNT,
    INTERCEPT,
    LAST_ROW,
    LAST_WEIGHT,
    LEAST_FADE,
    N_FIELDS,
    PACKED_WIDTH,
    PULL,
    SQUARES,
    Table,
    averaged_products,
    unpacked,
)
from fastsgd._online.learner import (
    Learner,
    Overflow,
    State,
    brief_spans,
    first_weighted_row,
    fitted_columns,
    stats_after_fit,
)
from fastsgd._online.terms import CURVATURE, MEMORY, ROWS, WEIGHT, OnlineRule

_BLOCK_ENTRIES = 1 << 18  # Coefficients are built this many at a time.
_ENTRY_COST = 8  # of a non-zero and an output, in entries of a dot product


@dataclass(eq=False)
class Ftrl(Learner):
    """Outputs that share their units, as classes do. They also share the size of their steps."""

    name = "online_ftrl"

    rule: OnlineRule
    running_stats: Array
    table: ColumnTable  # fields, drive and lag
    centres: Array  # of the first slots
    _before: tuple[int, Array] | None = field(default=None, init=False)  # size and journal

    @classmethod
    def started(cls, rule: OnlineRule, block: Block, n_outputs: int, fit: State | None) -> Self:
        stats = np.zeros(ENTRIES + 1)
        if fit is None:
            first = sp.csr_array(block.X[[first_weighted_row(block)]])
            columns = first.indices[(first.data != 0) & rule.fit_intercept]
            fields, centres = np.zeros((1 + len(columns), N_FIELDS)), np.zeros(1 + len(columns))
        else:
            stats[:] = *stats_after_fit(fit, rule).mean(axis=0), fit["row_entries"]
            columns, fields, centres = _columns_after_fit(fit, rule, stats)
        return cls(rule, stats, _new_table(block.X.shape[1], columns, fields, n_outputs), centres)

    @classmethod
    def restored(cls, rule: OnlineRule, saved: State) -> Self:
        # The arrays are copied, as they may be read-only or another estimator's.
        n_outputs = saved["drive"].shape[1]
        table = _new_table(saved["n_features"], saved["columns"], saved["fields"], n_outputs)
        _, drive, lag = _parts(table)
        drive[...], lag[...] = saved["drive"], saved["lag"]
        return cls(rule, np.array(saved["stats"]), table, np.array(saved["centres"]))

    def saved(self) -> State:
        return {
            "n_features": self.table.n_features,
            "stats": self.running_stats,
            "columns": self.table.columns,
            **dict(zip(("fields", "drive", "lag"), _parts(self.table), strict=True)),
            "centres": self.centres,
        }

    @property
    def stats(self) -> Array:
        return self.running_stats

    @property
    def n_outputs(self) -> int:
        return self._several_outputs or 1

    @property
    def _several_outputs(self) -> int | None:
        return None if len(self.table.arrays) == 1 else self.table.arrays[-1].shape[1]

    def learn(self, block: Block, order: Array, loss: CompiledLoss) -> tuple[Self, float]:
        X, n_outputs, size = block.X, self.n_outputs, self.table.size
        stats, centres = self.running_stats.copy(), self.centres.copy()
        most_touched = X.size + len(centres)
        journal = np.empty((1 + min(most_touched, size), 1 + N_FIELDS + 2 * n_outputs))
        journal[0, 0] = 0
        self._before = size, journal
        rows = _renumbered(X, self.table.assign)
        if not np.isfinite(rows[0]).all():
            raise Overflow
        longest = min(most_touched, self.table.size)
        lists = np.empty(longest, np.uint32), np.empty(longest), np.zeros(len(centres))
        state = stats, tuple(self.table.arrays), centres, journal, (size, float(stats[ROWS]))
        scratch = (*lists, np.empty((3, n_outputs))), self._several_outputs
        loss_sum = 0.0
        for span in brief_spans(order, _ENTRY_COST * entries_per_row(X) * n_outputs):
            loss_sum += online_ftrl(
                rows, block.y, block.weights, span, loss, self.rule, *state, *scratch
            )
            if math.isnan(loss_sum):
                raise Overflow
        if math.isnan(centres[-1]):
            centres = centres[: np.flatnonzero(~np.isnan(centres))[-1] + 1]
        return type(self)(self.rule, stats, self.table, centres), loss_sum

    def undo(self) -> None:
        if self._before is None:
            return
        size, journal = self._before
        entries = journal[1 : 1 + int(journal[0, 0])]
        slots, *parts = np.split(entries, np.cumsum([1, N_FIELDS, self.n_outputs]), axis=1)
        self.table.truncate(size)
        for array, part in zip(_parts(self.table), parts, strict=True):
            array[slots[:, 0].astype(np.intp)] = part
        self._before = None

    def placed(self, coef: Matrix, intercept: Array) -> Self:
        table, given = self._emptied(share=1.0), coef.tocoo()
        slots = table.assign(given.col)
        fields, drive, _ = _parts(table)
        drive[slots, given.row] = given.data
        drive[INTERCEPT] = intercept + np.nan_to_num(self.centres) @ drive[: len(self.centres)]
        fields[:, [LAST_WEIGHT, LAST_ROW]] = self.stats[[WEIGHT, ROWS]]
        pull = fields[:, [PULL]]
        penalised = np.where(pull > 0, self.stats[WEIGHT], 0.0)
        penalised[INTERCEPT] = 0.0
        drive *= np.where(pull > 0, pull + self.rule.l2 * penalised, 1.0)
        if self.rule.l1:
            drive += self.rule.l1 * penalised * np.sign(drive)
        return replace(self, table=table)

    def discounted(self, rule: OnlineRule, share: float) -> Self:
        stats = self.running_stats.copy()
        stats[[MEMORY, WEIGHT]] *= share
        return replace(self, rule=rule, running_stats=stats, table=self._emptied(share))

    def products(self, X: Matrix) -> Array:
        return self._products(_renumbered(X, self.table.find))

    def intercept(self) -> Array:
        values, slots = -self.centres, np.arange(len(self.centres), dtype=np.uint32)
        values[np.isnan(values)], values[INTERCEPT] = 0.0, 1.0
        return self._products((values, slots, np.array([0, len(slots)])), INTERCEPT)[0]

    def coef(self) -> Array:
        coef = np.zeros((self.n_outputs, self.table.n_features))
        for columns, weights in self._blocks():
            coef[:, columns] = weights.T
        return coef

    def sparse_coef(self) -> Matrix:
        blocks = [sp.csr_matrix(weights.T) for _, weights in self._blocks()]
        compact = sp.hstack([sp.csr_matrix((self.n_outputs, 0)), *blocks], "csr")
        parts = compact.data, np.sort(self.table.columns)[compact.indices], compact.indptr
        return sp.csr_matrix(parts, (self.n_outputs, self.table.n_features))

    def penalty(self) -> float:
        return sum(self._penalty_of(weights) for _, weights in self._blocks())

    def _emptied(self, share: float) -> ColumnTable:
        """Return a table without weights, whose scales are up to date and count by a share."""
        fields, now = _parts(self.table)[0].copy(), self.stats[ROWS]
        fades = np.maximum(self.rule.decay ** (now - fields[:, [LAST_ROW]]), LEAST_FADE)
        fields[:, [PULL, SQUARES, COUNT]] *= share * fades
        fields[:, LAST_ROW] = now
        return _new_table(self.table.n_features, self.table.columns, fields, self.n_outputs)

    def _blocks(self) -> Iterator[tuple[Array, Array]]:
        """Yield the columns seen in rising order, some at a time, with a row of weights each."""
        seen, step = np.sort(self.table.columns), max(_BLOCK_ENTRIES // self.n_outputs, 1)
        for start in range(0, len(seen), step):
            columns = seen[start : start + step]
            identity = np.ones(len(columns)), self.table.find(columns), np.arange(len(columns) + 1)
            yield columns, self._products(identity)

    def _products(self, rows: tuple[Array, Array, Array], first_slot: int = 1) -> Array:
        result, table = np.zeros((len(rows[2]) - 1, self.n_outputs)), tuple(self.table.arrays)
        averaged_products(
            rows, first_slot, self.rule, self.stats, table, self._several_outputs, result
        )
        return result


def _new_table(n_features: int, columns: Array, fields: Array, n_outputs: int) -> ColumnTable:
    widths = (PACKED_WIDTH,) if n_outputs == 1 else (N_FIELDS, n_outputs, n_outputs)
    table = ColumnTable(n_features, columns, [aligned_zeros(len(fields), w) for w in widths])
    _parts(table)[0][...] = fields
    return table


def _parts(table: ColumnTable) -> Table:
    arrays = table.filled()
    return unpacked(arrays[0]) if len(arrays) == 1 else (arrays[0], arrays[1], arrays[2])


def _renumbered(X: Matrix, slots_of: Callable[[Array], Array]) -> tuple[Array, Array, Array]:
    """Return the arrays of X as CSR, with slots in place of columns."""
    if isinstance(X, np.ndarray):
        slots = np.tile(slots_of(np.arange(X.shape[1])), len(X))
        return X.ravel(), slots, np.arange(0, X.size + 1, X.shape[1])
    return X.data, slots_of(X.indices), np.asarray(X.indptr, np.int64)


def _columns_after_fit(fit: State, rule: OnlineRule, stats: Array) -> tuple[Array, Array, Array]:
    """Return the columns that a fit saw, the centred ones first, with their fields and centres."""
    mean, variance = fit["mean"].mean(axis=0), fit["variance"].mean(axis=0)
    centres = np.where((mean**2 > variance) & rule.fit_intercept, mean, 0.0)
    order = np.argsort(centres == 0, kind="stable")
    mean, variance, centres = mean[order], variance[order], centres[order]
    typical_count = fit["n_rows"] * min(fit["row_entries"] / max(len(mean), 1), 1.0)
    fields = np.zeros((1 + len(mean), N_FIELDS))
    fields[:, SQUARES] = fit["weight"] * np.append(
        rule.fit_intercept, variance + (mean - centres) ** 2
    )
    fields[:, COUNT] = np.append(fit["n_rows"], np.where(centres, fit["n_rows"], typical_count))
    fields[:, PULL] = stats[CURVATURE] * fields[:, SQUARES]
    fields[:, [LAST_WEIGHT, LAST_ROW]] = stats[[WEIGHT, ROWS]]
    return fitted_columns(fit)[order], fields, np.append(0.0, centres[centres != 0])
