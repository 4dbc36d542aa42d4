"""FTRL-Proximal, for many sparse columns: the state around `online_ftrl`.

A call changes only the rows of the table that its chunk touches, in place, so it costs
the chunk's non-zeros. A journal of their old values lets a bad chunk be undone.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from fastsgd._design.blocks import Block
from fastsgd._jit.compilation import Array
from fastsgd._jit.loss_calls import CompiledLoss
from fastsgd._jit.matrices import Matrix, entries_per_row
from fastsgd._jit.threads import rows_per_call
from fastsgd._objective.penalty import Penalty, soft_threshold
from fastsgd._online.ftrl.column_table import ColumnTable
from fastsgd._online.ftrl.kernel import (
    FIRST_STRENGTH,
    MAX_L1_ROUNDS,
    N_OUTPUT_ROWS,
    online_ftrl,
    set_automatic_penalty,
)
from fastsgd._online.ftrl.rows import FACTOR
from fastsgd._online.ftrl.table import (
    COUNT,
    ENTRIES,
    INTERCEPT,
    L1,
    L2,
    LASSO,
    LAST_ROW,
    LAST_WEIGHT,
    LINEAR,
    N_FTRL_STATS,
    QUADRATIC,
    RIDGE,
    SCALE,
    SQUARES,
    STRENGTH,
    STRENGTH_SQUARES,
    averaged_products,
    catch_up_all,
)
from fastsgd._online.method import (
    NO_OFFSETS,
    ROUNDING,
    Method,
    Overflow,
    State,
    fitted_columns,
    least_shares,
)
from fastsgd._online.terms import CURVATURE, MEMORY, N_STATS, ROWS, WEIGHT, OnlineRule

_BLOCK_ENTRIES = 1 << 18  # Coefficients are built this many at a time.
_ENTRY_COST = 8  # of a non-zero and an output, in entries of a dot product


@dataclass(eq=False)
class Ftrl(Method):
    """Outputs that share their units, as classes do. They also share the size of their steps."""

    name = "online_ftrl"

    n_features: int
    shared_stats: Array
    table: ColumnTable
    centres: Array  # of the first slots
    _before: tuple[int, Array] | None = field(default=None, init=False)  # size and journal

    @classmethod
    def started(
        cls, rule: OnlineRule, penalty: Penalty, block: Block, stats: Array, fit: State | None
    ) -> Self:
        shared = np.zeros(N_FTRL_STATS)
        shared[:N_STATS], shared[STRENGTH] = stats.mean(axis=0), FIRST_STRENGTH
        if not rule.auto_alpha:
            shared[[L1, L2]] = penalty.l1, penalty.l2
        if fit is None:
            first = sp.csr_array(block.X[[0]])
            columns = first.indices[(first.data != 0) & rule.fit_intercept]
            fields, centres = np.zeros((1 + len(columns), LINEAR)), np.zeros(1 + len(columns))
        else:
            shared[[ENTRIES, STRENGTH_SQUARES]] = fit["row_entries"], fit["n_rows"]
            columns, fields, centres = _columns_after_fit(fit, rule, shared)
            if rule.auto_alpha:
                set_automatic_penalty.py_func(shared, (penalty.l1, penalty.l2))  # type: ignore[attr-defined]
        table = ColumnTable(columns, LINEAR + 2 * len(stats))
        table.values[:, :LINEAR] = fields
        return cls(rule, penalty, block.X.shape[1], shared, table, centres)

    @classmethod
    def restored(cls, rule: OnlineRule, penalty: Penalty, saved: State) -> Self:
        # The arrays are copied, as they may be read-only or another estimator's.
        table = ColumnTable(saved["columns"], saved["table"].shape[1])
        table.values[...] = saved["table"]
        stats, centres = np.array(saved["stats"]), np.array(saved["centres"])
        return cls(rule, penalty, saved["n_features"], stats, table, centres)

    def saved(self) -> State:
        """The order of the slots would give away the first rows, and their dates the last."""
        centred = np.flatnonzero(~np.isnan(self.centres))
        others = 1 + np.argsort(self.table.columns)
        slots = np.append(centred, others[~np.isin(others, centred)])
        table = self.table.values[slots]
        catch_up_all(table, self.stats, self.rule)
        self._renew_quadratics(table[1:])
        return {
            "n_features": self.n_features,
            "stats": self.shared_stats,
            "columns": self.table.columns[slots[1:] - 1],
            "table": table,
            "centres": self.centres[centred],
        }

    @property
    def stats(self) -> Array:
        return self.shared_stats[None]

    @property
    def width(self) -> int:
        return self.n_features

    @property
    def n_outputs(self) -> int:
        return (self.table.values.shape[1] - LINEAR) // 2

    def learn(
        self, block: Block, order: Array, loss: CompiledLoss, offsets: Array = NO_OFFSETS
    ) -> tuple[Self, float]:
        X, n_outputs, table, size = block.X, self.n_outputs, self.table, self.table.size
        stats, centres = self.shared_stats.copy(), self.centres.copy()
        most_touched = X.size + len(centres)
        journal = np.empty((1 + min(most_touched, size), 1 + table.values.shape[1]))
        journal[0, 0] = 0
        self._before = size, journal
        rows = _renumbered(X, partial(table.assign, n_features=X.shape[1]))
        if not np.isfinite(rows[0]).all():
            raise Overflow
        longest = min(most_touched, table.size)
        entries, outputs = np.empty((longest, FACTOR + 1)), np.empty((N_OUTPUT_ROWS, n_outputs))
        settings = ROUNDING[X.dtype.itemsize], loss, self.rule, (self.penalty.l1, self.penalty.l2)
        state = (stats[None], table.values, centres), journal, (size, float(stats[ROWS]))
        scratch = np.empty(longest, np.uint32), entries, outputs, np.zeros(len(centres))
        parts = n_outputs if n_outputs > 1 else None, MAX_L1_ROUNDS if self.penalty.l1 else None
        loss_sum, brief = 0.0, rows_per_call(0, _ENTRY_COST * entries_per_row(X) * n_outputs)
        for first in range(0, len(order), brief):  # Ctrl-C is seen between the calls.
            span = order[first : first + brief]
            loss_sum += online_ftrl(
                rows, block.y, block.weights, offsets, span, *settings, *state, scratch, *parts
            )
            if math.isnan(loss_sum):
                raise Overflow
        if math.isnan(centres[-1]):
            centres = centres[: np.flatnonzero(~np.isnan(centres))[-1] + 1]
        return type(self)(self.rule, self.penalty, X.shape[1], stats, table, centres), loss_sum

    def undo(self) -> None:
        if self._before is None:
            return
        size, journal = self._before
        entries = journal[1 : 1 + int(journal[0, 0])]
        self.table.truncate(size)
        self.table.values[entries[:, 0].astype(np.intp)] = entries[:, 1:]
        self._before = None

    def placed(self, coef: Matrix, intercept: Array) -> Self:
        table, given = self._emptied(share=1.0), coef.tocoo()
        slots = table.assign(given.col, self.n_features)
        values = table.filled
        linear = values[:, LINEAR : LINEAR + self.n_outputs]
        linear[slots, given.row] = given.data
        linear[INTERCEPT] = intercept + np.nan_to_num(self.centres) @ linear[: len(self.centres)]
        values[:, [LAST_WEIGHT, LAST_ROW]] = self.shared_stats[[WEIGHT, ROWS]]
        lasso, ridge = self._penalties(values) * (values[:, QUADRATIC] > 0)
        lasso[INTERCEPT] = ridge[INTERCEPT] = 0.0
        linear *= np.where(values[:, QUADRATIC] > 0, values[:, QUADRATIC] + ridge, 1.0)[:, None]
        if self.penalty.l1:
            linear += lasso[:, None] * np.sign(linear)
        return replace(self, table=table)

    def discounted(self, rule: OnlineRule, penalty: Penalty, share: float) -> Self:
        stats = self.shared_stats.copy()
        stats[[MEMORY, WEIGHT, STRENGTH_SQUARES]] *= share
        if not rule.auto_alpha:
            stats[[L1, L2]] = penalty.l1, penalty.l2
        table = self._emptied(share)
        return replace(self, rule=rule, penalty=penalty, shared_stats=stats, table=table)

    def products(self, X: Matrix) -> Array:
        return self._products(_renumbered(X, self.table.find))

    def intercept(self) -> Array:
        values, slots = -self.centres, np.arange(len(self.centres), dtype=np.uint32)
        values[np.isnan(values)], values[INTERCEPT] = 0.0, 1.0
        return self._products((values, slots, np.array([0, len(slots)])), INTERCEPT)[0]

    def coef(self) -> Array:
        coef = np.zeros((self.n_outputs, self.n_features))
        for columns, weights in self._blocks():
            coef[:, columns] = weights.T
        return coef

    def sparse_coef(self) -> Matrix:
        blocks = [sp.csr_matrix(weights.T) for _, weights in self._blocks()]
        compact = sp.hstack([sp.csr_matrix((self.n_outputs, 0)), *blocks], "csr")
        parts = compact.data, np.sort(self.table.columns)[compact.indices], compact.indptr
        return sp.csr_matrix(parts, (self.n_outputs, self.n_features))

    def chosen_penalty(self) -> Penalty:
        strengths: list[Any] = [0.0, 0.0]
        for kind, totals in enumerate(self._penalties(self.table.filled[1:])):
            if totals.any():
                strengths[kind] = np.zeros(self.n_features)
                strengths[kind][self.table.columns] = totals / self.shared_stats[WEIGHT]
        return Penalty(*strengths)

    def penalty_value(self) -> float:
        value = 0.0
        for columns, weights in self._blocks():
            totals = self._penalties(self.table.values[self.table.find(columns), :LINEAR])
            value += Penalty(*totals / self.shared_stats[WEIGHT]).value(weights.T)
        return value

    def _penalties(self, fields: Array) -> Array:
        """Return the lasso and the ridge of some rows of the table, summed over the rows of X."""
        stats = self.shared_stats
        squares = fields[:, SQUARES] * self.rule.decay ** (stats[ROWS] - fields[:, LAST_ROW])
        lasso = stats[L1] * stats[WEIGHT] + stats[LASSO] * np.sqrt(squares)
        return np.array([lasso, stats[L2] * stats[WEIGHT] + stats[RIDGE] * fields[:, SCALE]])

    def _renew_quadratics(self, table: Array) -> None:
        """Do what a column's next visit would, keeping its weights: the old value is a date."""
        (lasso, ridge), stats, old = self._penalties(table), self.shared_stats, table[:, QUADRATIC]
        weakening = np.sqrt(stats[ENTRIES] / np.maximum(table[:, COUNT], stats[ENTRIES]))
        new = stats[CURVATURE] * table[:, SQUARES] * weakening
        old, new = np.where((old > 0) & (new > 0), [old, new], 1.0)
        growth = ((new + ridge) / (old + ridge))[:, None]
        linear, behind = np.split(table[:, LINEAR:], 2, axis=1)
        linear += (growth - 1) * soft_threshold(linear, lasso[:, None])
        behind *= growth * (old / new)[:, None]
        table[:, QUADRATIC] *= new / old

    def _emptied(self, share: float) -> ColumnTable:
        """Return a table without weights, whose sums are up to date and count by a share."""
        fields = self.table.filled[:, :LINEAR].copy()
        if self.rule.decay < 1:
            catch_up_all(fields, self.stats, self.rule)
        fields[:, [QUADRATIC, SQUARES, COUNT]] *= share
        table = ColumnTable(self.table.columns, self.table.values.shape[1])
        table.values[:, :LINEAR] = fields
        table.values[:, LAST_ROW] = self.shared_stats[ROWS]
        return table

    def _blocks(self) -> Iterator[tuple[Array, Array]]:
        """Yield the columns seen in rising order, some at a time, with a row of weights each."""
        seen, step = np.sort(self.table.columns), max(_BLOCK_ENTRIES // self.n_outputs, 1)
        for start in range(0, len(seen), step):
            columns = seen[start : start + step]
            identity = np.ones(len(columns)), self.table.find(columns), np.arange(len(columns) + 1)
            yield columns, self._products(identity)

    def _products(self, rows: tuple[Array, Array, Array], first_slot: int = 1) -> Array:
        result = np.zeros((len(rows[2]) - 1, self.n_outputs))
        table = self.table.values
        averaged_products(rows, first_slot, self.rule, self.stats, table, table[:1].copy(), result)
        return result


def _renumbered(X: Matrix, slots_of: Callable[[Array], Array]) -> tuple[Array, Array, Array]:
    """Return the arrays of X as CSR, with slots in place of columns."""
    if isinstance(X, np.ndarray):
        slots = np.tile(slots_of(np.arange(X.shape[1])), len(X))
        return X.ravel(), slots, np.arange(0, X.size + 1, X.shape[1])
    return X.data, slots_of(X.indices), np.asarray(X.indptr, np.int64)


def _columns_after_fit(fit: State, rule: OnlineRule, stats: Array) -> tuple[Array, Array, Array]:
    """Return the columns that a fit saw, the centred ones first, with their fields and centres."""
    mean, variance, n_rows = fit["mean"].mean(axis=0), fit["variance"].mean(axis=0), fit["n_rows"]
    centres = np.where((mean**2 > variance) & rule.fit_intercept, mean, 0.0)
    order = np.argsort(centres == 0, kind="stable")
    mean, variance, centres = mean[order], variance[order], centres[order]
    share = min(fit["row_entries"] / max(len(mean), 1), 1.0)
    if rule.auto_alpha:  # Its ridge needs each column's own share.
        share = np.maximum(share, least_shares(mean, variance))
    fields = np.zeros((1 + len(mean), LINEAR))
    squares = variance + (mean - centres) ** 2
    fields[:, SQUARES] = fit["weight"] * np.append(rule.fit_intercept, squares)
    fields[:, COUNT] = n_rows * np.append(1.0, np.where(centres, 1.0, share))
    fields[:, QUADRATIC] = stats[CURVATURE] * fields[:, SQUARES]
    fields[1:, SCALE] = fields[1:, SQUARES] / np.maximum(fields[1:, COUNT], 1.0)
    fields[:, [LAST_WEIGHT, LAST_ROW]] = stats[[WEIGHT, ROWS]]
    return fitted_columns(fit)[order], fields, np.append(0.0, centres[centres != 0])
