"""Momentum on CSR rows, in closed form for the steps that leave a column out.

Such a step maps a weight and its velocity (w, v) linearly, by the same matrix for all columns.
So, as with the scale of plain SGD, a column stores M^-1 (w, v), where M is the product of the
matrices so far. As the velocity decays, M becomes singular. So the steps are cut into eras,
each with an M of its own, and a table leads from the start of any era to that of the last.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from fastsgd._jit.compilation import Array, helper
from fastsgd._jit.rows import Rows, row_at, stored
from fastsgd._sgd.averaging import Average
from fastsgd._sgd.gradients import Batch
from fastsgd._sgd.layouts import Model, n_outputs
from fastsgd._sgd.optimizers import N_MOMENTS, Moments, Update

# Three rows of factors on (w, v). They give the new w, the new v, and the sum of the averaged w.
Map: TypeAlias = tuple[float, float, float, float, float, float]
MAP_SIZE = 6
IDENTITY = 1.0, 0.0, 0.0, 1.0, 0.0, 0.0
_SMALLEST_DETERMINANT = 1e-4  # The inverse then loses four digits at most.
_SPENT = 1e-100  # A velocity that has decayed by this is dropped, before it becomes subnormal.


class Coasting(NamedTuple):
    """While `descend` runs, the moments of a weight are its stored v, its stored w, and its era."""

    eras: Array  # It has no rows under an optimizer without a closed form.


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
def start_coasting(coasting: Coasting, model: Model, moments: Moments) -> None:
    count, kept = n_outputs(model), moments.values
    _write(coasting.eras, 0, IDENTITY)
    for column in range(model.size // count):
        for k in range(count):
            first = np.uint64(N_MOMENTS * column * count + k)
            kept[first + np.uint64(count)] = model.values[np.uint64(column * count + k)]
            kept[first + np.uint64(2 * count)] = 0.0


@helper
def stop_coasting(
    coasting: Coasting,
    product: Map,
    n_steps: float,
    model: Model,
    moments: Moments,
    average: Average | None,
) -> None:
    """Give all weights and velocities their true values, as after ``n_steps`` steps."""
    count, kept = n_outputs(model), moments.values
    for column in range(model.size // count):
        first = N_MOMENTS * column * count
        era = int(kept[np.uint64(first + 2 * count)])
        a, b, c, d, e, f = _compose(product, _read(coasting.eras, era))
        for k in range(count):
            j, place = np.uint64(column * count + k), np.uint64(first + k)
            v, w = kept[place], kept[place + np.uint64(count)]
            model.values[j], kept[place] = a * w + b * v, c * w + d * v
            kept[place + np.uint64(count)], kept[place + np.uint64(2 * count)] = 0.0, n_steps
            if average is not None:
                average.total[j] += e * w + f * v


@helper
def reach_batch(
    coasting: Coasting,
    product: Map,
    era: int,
    X: Rows,
    batch: Batch,
    model: Model,
    moments: Moments,
    average: Average | None,
) -> None:
    """Bring the columns of a batch into this era, and put their true weights in the model."""
    count, kept = n_outputs(model), moments.values
    for position in range(batch.start, batch.stop):
        for entry in stored(X, row_at(batch.order, position)):
            start = np.int64(X[1][entry]) * count
            last = np.uint64(N_MOMENTS * start + 2 * count)
            (a, b, c, d, e, f), kept[last] = _read(coasting.eras, int(kept[last])), era
            for k in range(count):
                j, place = np.uint64(start + k), np.uint64(N_MOMENTS * start + k)
                v, w = kept[place], kept[place + np.uint64(count)]
                if average is not None:
                    average.total[j] += e * w + f * v
                w, v = a * w + b * v, c * w + d * v
                kept[place], kept[place + np.uint64(count)] = v, w
                model.values[j] = product[0] * w + product[1] * v


@helper
def next_product(
    coasting: Coasting, product: Map, era: int, update: Update, summed: float
) -> tuple[Map, int]:
    """Return M and its era after a step. ``summed`` is 1 if that step is averaged, else 0."""
    formula, eta, _, l2, _ = update
    ww = 1 - eta * l2 * (formula.direct + formula.factor1)
    wv = -eta * formula.factor1 * formula.decay1
    product = _compose((ww, wv, l2, formula.decay1, summed * ww, summed * wv), product)
    if abs(product[0] * product[3] - product[1] * product[2]) >= _SMALLEST_DETERMINANT:
        return product, era
    for earlier in range(era + 1):
        a, b, c, d, e, f = _compose(product, _read(coasting.eras, earlier))
        d = 0.0 if abs(d) < _SPENT else d
        _write(coasting.eras, earlier, (a, b, c, d, e, f))
    _write(coasting.eras, era + 1, IDENTITY)
    return IDENTITY, era + 1


@helper
def push_batch(
    product: Map,
    update: Update,
    summed: float,
    slopes: Array,
    X: Rows,
    batch: Batch,
    model: Model,
    moments: Moments,
    average: Average | None,
) -> None:
    """Add the gradient g of the loss: v += g, and w -= eta * (direct + factor1) * g."""
    (a, b, c, d, e, f), count, kept = product, n_outputs(model), moments.values
    to_v = 1 / (batch.stop - batch.start)
    to_w = -update.eta * (update.formula.direct + update.formula.factor1) * to_v
    scale = 1 / (a * d - b * c)
    stored_w, stored_v = (d * to_w - b * to_v) * scale, (a * to_v - c * to_w) * scale
    to_total = summed * to_w - e * stored_w - f * stored_v  # Earlier iterates did not have it.
    for i in range(batch.stop - batch.start):
        for entry in stored(X, row_at(batch.order, batch.start + i)):
            start, x = np.int64(X[1][entry]) * count, np.float64(X[0][entry])
            for k in range(count):
                place, g = np.uint64(N_MOMENTS * start + k), x * slopes[i, k]
                kept[place] += stored_v * g
                kept[place + np.uint64(count)] += stored_w * g
                if average is not None:
                    average.total[np.uint64(start + k)] += to_total * g
