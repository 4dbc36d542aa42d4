"""Update rules that turn one coordinate of a gradient into a step."""

import math
from typing import TYPE_CHECKING, NamedTuple

from fastsgd._jit.compilation import Array, helper
from fastsgd._sgd.averaging import Average, averaging_weight, move
from fastsgd._sgd.layouts import Model, n_outputs
from fastsgd._sgd.truncation import truncation

if TYPE_CHECKING:
    from fastsgd._sgd.descent import Rule

OPTIMIZERS = ("sgd", "momentum", "nesterov", "adagrad", "adam")
SGD, MOMENTUM, NESTEROV, ADAGRAD, ADAM = range(len(OPTIMIZERS))

_ADAGRAD_EPSILON = 1e-10
_ADAM_EPSILON = 1e-8
_ADAM_DECAY = 0.999


class Moments(NamedTuple):
    values: Array  # the first and the second moment of each weight's gradient
    gradient: Array  # of the mean loss of a batch
    steps_before: int  # this call


@helper
def optimizer_update(
    moments: Moments, rule: "Rule", step: int, eta: float, model: Model, average: Average | None
) -> None:
    """Step every weight: these rules move one even where its column is zero."""
    (values, gradient, steps_before), weight = moments, averaging_weight(average)
    corrections = bias_corrections(rule.optimizer, rule.momentum, steps_before + step)
    for j in range(model.size + rule.fit_intercept * n_outputs(model)):
        old, penalised = model.values[j], j < model.size
        slope, gradient[j] = gradient[j] + (rule.l2 * old if penalised else 0.0), 0.0
        direction, gain = optimizer_step(
            rule.optimizer, rule.momentum, corrections, values, j, slope
        )
        new = old - eta * direction
        if penalised:
            new += truncation(new, 0.0, eta * gain * rule.l1, 1.0)
            move(model, j, new - old, average, weight * (new - old))
        model.values[j] = new


@helper
def bias_corrections(optimizer: int, momentum: float, step: int) -> tuple[float, float]:
    """Return what Adam multiplies its two moments by at ``step``, counted from zero."""
    if optimizer != ADAM:
        return 1.0, 1.0
    return 1 / (1 - momentum ** (step + 1.0)), 1 / (1 - _ADAM_DECAY ** (step + 1.0))


@helper
def optimizer_step(
    optimizer: int,
    momentum: float,
    corrections: tuple[float, float],
    moments: Array,
    j: int,
    gradient: float,
) -> tuple[float, float]:
    """Update ``moments[:, j]``; return the step and the gain, both per unit of rate.

    The gain is the step that a steady gradient of one would bring about. An L1
    threshold is scaled by it, so that every rule settles on the same optimum.
    """
    if optimizer == ADAGRAD:  # Duchi, Hazan and Singer (2011)
        moments[1, j] += gradient**2
        gain = 1 / (math.sqrt(moments[1, j]) + _ADAGRAD_EPSILON)
        return gain * gradient, gain
    if optimizer == ADAM:  # Kingma and Ba (2015)
        moments[0, j] = momentum * moments[0, j] + (1 - momentum) * gradient
        moments[1, j] = _ADAM_DECAY * moments[1, j] + (1 - _ADAM_DECAY) * gradient**2
        gain = 1 / (math.sqrt(corrections[1] * moments[1, j]) + _ADAM_EPSILON)
        return gain * corrections[0] * moments[0, j], gain
    if optimizer == SGD:
        return gradient, 1.0
    velocity = moments[0, j] = momentum * moments[0, j] + gradient
    step = gradient + momentum * velocity if optimizer == NESTEROV else velocity
    return step, 1 / (1 - momentum)
