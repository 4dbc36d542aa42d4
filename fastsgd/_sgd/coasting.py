"""Momentum on CSR rows, in closed form for the steps that leave a column out.

Such a step maps a weight and its velocity (w, v) linearly, by the same matrix for all columns.
So a column that last moved at step s catches up to step t by M(t) M(s)^-1, where M is the
product of the matrices so far. As the velocity decays, M becomes singular. So the steps are
cut into eras, each with an M of its own, and a table leads from any era's start to the last's.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from fastsgd._jit.compilation import Array, helper
from fastsgd._jit.rows import Rows, stored
from fastsgd._sgd.averaging import Average
from fastsgd._sgd.gradients import Batch
from fastsgd._sgd.layouts import Model, n_outputs
from fastsgd._sgd.optimizers import LAST_STEP, N_MOMENTS, Moments, Update

# Three rows of factors on (w, v). They give the new w, the new v, and the sum of the averaged w.
Map: TypeAlias = tuple[float, float, float, float, float, float]
MAP_SIZE = ERA = 6
_IDENTITY = 1.0, 0.0, 0.0, 1.0, 0.0, 0.0
_SMALLEST_DETERMINANT = 1e-4  # The inverse then loses four digits at most.


class Coasting(NamedTuple):
    inverses: Array  # M(s)^-1 after each step of a kernel call, and the number of its era
    eras: Array  # The last row is M(t). It has no rows under an optimizer without a closed form.


@helper
def _read(table: Array, index: int) -> Map:
    row = table[np.uint64(index)]
    return row[0], row[1], row[2], row[3], row[4], row[5]


@helper
def _write(table: Array, index: int, factors: Map) -> None:
    row = table[np.uint64(index)]
    row[0], row[1], row[2], row[3], row[4], row[5] = factors


@helper
def _compose(later: Map, earlier: Map) -> Map:
    (a, b, c, d, e, f), (ww, wv, vw, vv, sw, sv) = later, earlier
    return (
        a * ww + b * vw,
        a * wv + b * vv,
        c * ww + d * vw,
        c * wv + d * vv,
        e * ww + f * vw + sw,
        e * wv + f * vv + sv,
    )


@helper
def start_eras(coasting: Coasting, step: int) -> None:
    """Begin anew at a step that all columns have reached."""
    inverses, eras = coasting
    _write(inverses, step, _IDENTITY)
    _write(eras, 0, _IDENTITY)
    _write(eras, len(eras) - 1, _IDENTITY)
    inverses[step, ERA] = 0.0


@helper
def record_step(coasting: Coasting, step: int, update: Update) -> bool:
    """Enter the map of a step. Return whether the table of eras is now full."""
    (inverses, eras), (formula, eta, _, l2, _, summed) = coasting, update
    ww = 1 - eta * l2 * (formula.direct + formula.factor1)
    wv = -eta * formula.factor1 * formula.decay1
    single = ww, wv, l2, formula.decay1, summed * ww, summed * wv
    product, era = _compose(single, _read(eras, len(eras) - 1)), int(inverses[step, ERA])
    if not abs(product[0] * product[3] - product[1] * product[2]) >= _SMALLEST_DETERMINANT:
        for earlier in range(era + 1):
            _write(eras, earlier, _compose(product, _read(eras, earlier)))
        product, era = _IDENTITY, era + 1
        _write(eras, era, _IDENTITY)
    _write(eras, len(eras) - 1, product)
    a, b, c, d, e, f = product
    scale = 1 / (a * d - b * c)
    a, b, c, d = d * scale, -b * scale, -c * scale, a * scale
    _write(inverses, step + 1, (a, b, c, d, -e * a - f * c, -e * b - f * d))
    inverses[step + 1, ERA] = era
    return era == len(eras) - 2


@helper
def coast_batch(
    coasting: Coasting,
    X: Rows,
    batch: Batch,
    steps: tuple[float, int],
    model: Model,
    moments: Moments,
    average: Average | None,
) -> None:
    """Bring the columns of a batch up to ``steps``: those before this kernel call, and in it."""
    product = _read(coasting.eras, len(coasting.eras) - 1)
    for row in batch.order[batch.start : batch.stop]:
        for entry in stored(X, row):
            _coast(coasting, product, np.int64(X[1][entry]), steps, model, moments, average)


@helper
def coast_all(
    coasting: Coasting,
    steps: tuple[float, int],
    model: Model,
    moments: Moments,
    average: Average | None,
) -> None:
    product = _read(coasting.eras, len(coasting.eras) - 1)
    for column in range(model.size // n_outputs(model)):
        _coast(coasting, product, column, steps, model, moments, average)
    start_eras(coasting, steps[1])


@helper
def _coast(
    coasting: Coasting,
    product: Map,
    column: int,
    steps: tuple[float, int],
    model: Model,
    moments: Moments,
    average: Average | None,
) -> None:
    (inverses, eras), count, values, kept = coasting, n_outputs(model), model.values, moments.values
    first, last = N_MOMENTS * column * count, (N_MOMENTS * column + LAST_STEP) * count
    since = min(max(int(kept[np.uint64(last)] - steps[0]), 0), steps[1])
    era = int(inverses[np.uint64(since), ERA])
    a, b, c, d, e, f = _compose(product, _compose(_read(eras, era), _read(inverses, since)))
    for k in range(count):
        j, velocity = np.uint64(column * count + k), np.uint64(first + k)
        w, v = values[j], kept[velocity]
        values[j], kept[velocity] = a * w + b * v, c * w + d * v
        kept[np.uint64(last + k)] = steps[0] + steps[1]
        if average is not None:
            average.total[j] += e * w + f * v
