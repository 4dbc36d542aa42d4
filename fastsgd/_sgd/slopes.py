"""From a row's products with the model to the slopes of its loss."""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numba import types
from numba.extending import overload

from fastsgd._jit.compilation import HELPER_FLAGS, Array, by_class, helper
from fastsgd._jit.lanes import prefetch
from fastsgd._jit.loss_calls import CompiledLoss, loss_terms
from fastsgd._jit.rows import Rows, squared_norm
from fastsgd._sgd.layouts import Model, n_outputs
from fastsgd.losses import Loss

# X, y, the sample weights (empty if all are one), and a factor on those. For several
# outputs y has a column each, or holds integers: the number of each row's class.
Data: TypeAlias = tuple[Rows, Array, Array, float]


class Softmax(NamedTuple):
    """log(sum(exp(z))) - z[class]"""

    n_classes: int


class PassiveAggressive(NamedTuple):
    """The steps PA-I and PA-II of Crammer et al. (2006), with C = eta."""

    loss: CompiledLoss
    variant: int


RowLoss: TypeAlias = CompiledLoss | Softmax | PassiveAggressive


def row_loss(loss: Loss, model_shape: tuple[int, ...], y: Array) -> RowLoss:
    """Return a loss as the loop takes it. A multinomial of one margin is the log loss."""
    if not loss.is_multiclass or len(model_shape) == 1:
        return loss.compiled
    if y.max(initial=0) >= model_shape[0]:  # The loop uses it as an index.
        raise ValueError("y holds a new label. A source must give the same rows in every pass.")
    return Softmax(model_shape[0])


@helper
def prefetch_targets(data: Data, row: int) -> None:
    _, y, weights, _ = data
    prefetch(y, row * y.shape[-1] if y.ndim == 2 else row)
    if len(weights):
        prefetch(weights, row)


def _target(y: Array, row: int, output: int) -> float:
    raise NotImplementedError("This operation runs in compiled code only.")


@overload(_target, jit_options=HELPER_FLAGS, strict=False)
def _select_target(y: Any, row: Any, output: Any) -> Any:
    if y.ndim == 2:
        return lambda y, row, output: y[row, output]
    if y.dtype in types.integer_domain:
        return lambda y, row, output: 1.0 if y[row] == output else -1.0
    return lambda y, row, output: y[row]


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
    largest, total = -math.inf, 0.0
    for k in range(loss.n_classes):
        slopes[k] = scale * slopes[k] + model.values[model.size + k]
        largest = max(largest, slopes[k])
    shortfall = largest - slopes[y[row]]
    for k in range(loss.n_classes):
        slopes[k] = math.exp(slopes[k] - largest)
        total += slopes[k]
    for k in range(loss.n_classes):
        slopes[k] *= weight / total
    slopes[y[row]] -= weight
    seen[0] += weight
    seen[1 + y[row]] += weight * (math.log(total) + shortfall)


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
