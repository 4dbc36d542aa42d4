"""From a row's products with the model to the slopes of its loss."""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numba import types
from numba.extending import overload

from fastsgd._jit.compilation import HELPER_FLAGS, Array, by_class, helper
from fastsgd._jit.lane_math import LEAST_EXPONENT, at_least, exp
from fastsgd._jit.lanes import WIDTH, load, prefetch, splat, store
from fastsgd._jit.loss_calls import CompiledLoss, loss_terms
from fastsgd._jit.rows import Rows, by_layout, squared_norm
from fastsgd._sgd.layouts import Model, n_outputs

# X, y, the sample weights (empty if all are one), and a factor on those. For several outputs,
# y has a column each, or the number of each row's class, or is the CSR (indices, indptr) of labels.
Data: TypeAlias = tuple[Rows, Any, Array, float]


class Softmax(NamedTuple):
    """log(sum(exp(z))) - z[class]"""

    n_classes: int


class PassiveAggressive(NamedTuple):
    """The steps PA-I and PA-II of Crammer et al. (2006), with C = eta."""

    loss: CompiledLoss
    variant: int


RowLoss: TypeAlias = CompiledLoss | Softmax | PassiveAggressive


@helper
def prefetch_targets(data: Data, row: int) -> None:
    _, y, weights, _ = data
    _prefetch_target(y, row)
    if len(weights):
        prefetch(weights, row)


def _label_sign(y: tuple[Array, Array], row: int, output: int) -> float:
    labels, starts = y
    sign = -1.0
    for entry in range(starts[row], starts[row + 1]):
        sign = 1.0 if labels[entry] == output else sign
    return sign


def _target(y: Any, row: int, output: int) -> float:
    raise NotImplementedError("This operation runs in compiled code only.")


@overload(_target, jit_options=HELPER_FLAGS, strict=False)
def _select_target(y: Any, row: Any, output: Any) -> Any:
    if not isinstance(y, types.Array):
        return _label_sign
    if y.ndim == 2:
        return lambda y, row, output: y[row, output]
    if y.dtype in types.integer_domain:
        return lambda y, row, output: 1.0 if y[row] == output else -1.0
    return lambda y, row, output: y[row]


_prefetch_target = by_layout(
    lambda y, row: prefetch(y, row * y.shape[-1] if y.ndim == 2 else row),
    lambda y, row: prefetch(y[1], row),
)
_is_dense_float32 = by_layout(lambda X: X.itemsize == 4, lambda X: False)


def _separate_slopes(
    loss: CompiledLoss,
    data: Data,
    row: int,
    eta: float,
    model: Model,
    scale: float,
    slopes: Array,
    seen: Array,
) -> None:
    _, y, weights, weight_scale = data
    weight = weights[row] * weight_scale if len(weights) else 1.0
    for k in range(n_outputs(model)):
        margin = scale * slopes[k] + model.values[np.uint64(model.size + k)]
        value, slope, _ = loss_terms(loss, _target(y, row, k), margin)
        if len(weights):
            if weight == 0 and math.isfinite(margin):  # Its target may be one that has no loss.
                value = slope = 0.0
            value, slope = weight * value, weight * slope
        seen[0] += weight if k == 0 else 0.0
        seen[1 + k] += value
        slopes[k] = slope


def _softmax_slopes(
    loss: Softmax,
    data: Data,
    row: int,
    eta: float,
    model: Model,
    scale: float,
    slopes: Array,
    seen: Array,
) -> None:
    _, y, weights, weight_scale = data
    weight = weights[row] * weight_scale if len(weights) else 1.0
    label, largest, total = int(y[row]), -math.inf, 0.0
    if not (0 <= y[row] < loss.n_classes and label == y[row]):
        raise ValueError("For the multinomial loss, y must hold class numbers, 0 to len(coef) - 1.")
    for k in range(loss.n_classes):
        slopes[k] = scale * slopes[k] + model.values[model.size + k]
        largest = max(largest, slopes[k])
    shortfall = largest - slopes[label]
    # The exponential in lanes has 13 digits, ample for float32. It pays once half are in use.
    if _is_dense_float32(data[0]) and loss.n_classes > WIDTH // 2:
        for k in range(0, loss.n_classes, WIDTH):
            store(slopes, k, exp(at_least(load(slopes, k) - splat(largest), LEAST_EXPONENT)))
    else:
        for k in range(loss.n_classes):
            slopes[k] = math.exp(slopes[k] - largest)
    for k in range(loss.n_classes):
        total += slopes[k]
    for k in range(loss.n_classes):
        slopes[k] *= weight / total
    slopes[label] -= weight
    seen[0] += weight
    seen[1 + label] += weight * (math.log(total) + shortfall)


def _passive_aggressive_slopes(
    rule: PassiveAggressive,
    data: Data,
    row: int,
    eta: float,
    model: Model,
    scale: float,
    slopes: Array,
    seen: Array,
) -> None:
    X, y, weights, weight_scale = data
    weight = weights[row] * weight_scale if len(weights) else 1.0
    norm = eta * squared_norm(X, row, None, None)
    for k in range(n_outputs(model)):
        margin = scale * slopes[k] + model.values[model.size + k]
        value, slope, _ = loss_terms(rule.loss, _target(y, row, k), margin)
        if rule.variant == 2:
            slopes[k] = weight * slope * value / (norm + 0.5)
        else:
            slopes[k] = weight * slope * min(1.0, value / norm) if norm > 0 else 0.0
        seen[1 + k] += weight * value
    seen[0] += weight


# Replace the products in ``slopes`` by s * loss'(y, scale * product + intercept).
# Add the weight s to ``seen[0]``, and the weighted loss of output k to ``seen[1 + k]``.
differentiate = by_class(
    {
        CompiledLoss: _separate_slopes,
        Softmax: _softmax_slopes,
        PassiveAggressive: _passive_aggressive_slopes,
    }
)
