"""Coordinate steps on the dual variable of each row, and their duality gaps."""

from typing import TypeAlias

import numpy as np

from fastsgd._jit.compilation import Array, Kernel, Output, helper
from fastsgd._jit.formulas import soft_threshold
from fastsgd._jit.lanes import prefetch_near
from fastsgd._jit.loss_calls import SQUARED_ADDRESS, CompiledLoss, loss_terms, smoothed_terms
from fastsgd._jit.rows import (
    Rows,
    add_row,
    add_scaled_row,
    by_layout,
    dot,
    lookahead,
    row_at,
    stored,
)

# What all outputs know of a row: its weight, x' M^-1 x, and from HEAD on its whitened columns.
SHARE, LENGTH, HEAD = range(3)
SLOPE, CONJUGATE = range(2)  # An output's dual variable u of a row, and the conjugate loss at u.
_STEP_ERROR = 0.25  # A dual step this far from exact still gains over nine tenths.
_CACHED_WEIGHTS = 1 << 16  # More do not stay in L2, so each row asks for its own in advance.

Lasso: TypeAlias = tuple[Array, Array]  # each weight before soft thresholding; its threshold


@helper
def _dual_step(
    loss: CompiledLoss, y: float, margin: float, old: float, width: float
) -> tuple[float, float, float]:
    """Solve u = loss'(margin - width * (u - old)). Return the loss before, u and its conjugate."""
    before, slope, curvature = loss_terms(loss, y, margin)
    value, end = before, margin
    if slope == old:
        return before, slope, slope * end - value
    if not (loss.smooths_itself or loss.address == SQUARED_ADDRESS):
        for _ in range(3):
            residual = end - margin + width * (slope - old)
            if abs(residual) < 1 and curvature * abs(residual) <= _STEP_ERROR * abs(slope - old):
                return before, slope, slope * end - value
            end -= residual / (1 + width * curvature)
            value, slope, curvature = loss_terms(loss, y, end)
    without_row = margin + width * old
    value, slope, _ = smoothed_terms(loss, y, without_row, width)
    return before, slope, slope * (without_row - width * slope / 2) - value


def _sparse_prefetch_weights(X: Rows, row: int, coef: Array) -> None:
    for entry in stored(X, row):
        prefetch_near(coef, np.int64(X[1][entry]))


_prefetch_weights = by_layout(lambda X, row, coef: None, _sparse_prefetch_weights)


@Kernel
def dual_sweep(
    X: Rows,
    centre: Array,
    rows: Array,
    y: Array,
    facts: Array,
    loss: CompiledLoss,
    step: float,
    steps: Array | None,
    lasso: Output | None,
    coef: Output,
    head: Output,
    duals: Output,
    gaps: Output,
) -> None:
    """For each row: maximise the dual over its u; then w <- w - s * (change of u) * M^-1 x.

    M^-1 is ``step``, or ``steps`` column by column, and one for the whitened ``head``.
    Writes each row's weighted duality gap before its step to ``gaps``.
    """
    ahead = lookahead(X)
    for i in range(len(rows)):
        row, upcoming = row_at(rows, i), row_at(rows, i + ahead)
        prefetch_near(y, upcoming)
        prefetch_near(duals, 2 * upcoming)
        prefetch_near(facts, facts.shape[1] * upcoming)
        if len(coef) > _CACHED_WEIGHTS:
            _prefetch_weights(X, row_at(rows, i + ahead // 4), coef)
        margin = dot(X, row, coef, centre, upcoming)
        for k in range(len(head)):
            margin += facts[row, HEAD + k] * head[k]
        share, old, old_conjugate = facts[row, SHARE], duals[row, SLOPE], duals[row, CONJUGATE]
        value, slope, conjugate = _dual_step(loss, y[row], margin, old, share * facts[row, LENGTH])
        gaps[i] = share * (value + old_conjugate - old * margin)
        if slope == old:
            continue
        duals[row, SLOPE], duals[row, CONJUGATE], change = slope, conjugate, share * (old - slope)
        for k in range(len(head)):
            head[k] += change * facts[row, HEAD + k]
        if steps is None:
            add_row(X, row, change * step, coef, centre, upcoming)
        elif lasso is None:
            add_scaled_row(X, row, change, steps, coef, centre)
        else:
            for entry in stored(X, row):
                j = X[1][entry]
                lasso[0][j] += change * steps[j] * X[0][entry]
                coef[j] = soft_threshold(lasso[0][j], lasso[1][j])


@Kernel
def dual_gaps(
    y: Array, facts: Array, margins: Array, duals: Array, loss: CompiledLoss, gaps: Output
) -> tuple[float, float]:
    """Write each row's weighted duality gap. Return the weighted sums of loss and curvature."""
    total = curvature_sum = 0.0
    for i in range(len(y)):
        share = facts[i, SHARE]
        value, _, curvature = loss_terms(loss, y[i], margins[i]) if share else (0.0, 0.0, 0.0)
        gaps[i] = share * (value + duals[i, CONJUGATE] - duals[i, SLOPE] * margins[i])
        total, curvature_sum = total + share * value, curvature_sum + share * curvature
    return total, curvature_sum
