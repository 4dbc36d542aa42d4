"""Testing a caller's gradient against finite differences of the loss, on a few rows."""

import math

import numpy as np

from fastsgd._jit.compilation import Array
from fastsgd._jit.user_code import SHRINKING_STEPS, contradicting_slope
from fastsgd._sgd.examples import OUTSIDE_ACTIVE, Examples

# A row's parameters are tested singly, or in this many groups. So many are tested in all.
_GROUPS, _TESTS = 8, 64
_QUICK_STEP, _QUICK_AGREEMENT = 1e-5, 1e-4  # A gradient that passes this needs no closer look.


@np.errstate(all="ignore")
def check_gradient(examples: Examples, start: Array, units: Array) -> None:
    """Raise a ValueError if it is wrong at the start, or nearby, where zeros hide no factor."""
    generator, scratch = np.random.default_rng(0), np.zeros(start.shape)
    params, width, n_active = start.copy(), start.size // len(start), examples.active.shape[1]
    n_groups = min(n_active * width or start.size, _GROUPS)
    flat, origin = params.reshape(-1), start.reshape(-1)
    for turn, row in enumerate(generator.integers(examples.n_rows, size=_TESTS // n_groups)):
        entries = np.unique(examples.active[row]) if n_active else np.arange(len(start))
        used = generator.permutation((entries[:, None] * width + np.arange(width)).ravel())
        flat[used] += turn % 2 * generator.uniform(-0.5, 0.5, len(used)) * units[used]
        scratch.reshape(-1)[used] = 0.0
        loss, slopes = _loss(examples, row, params, scratch), scratch.reshape(-1)[used]
        if n_active and turn < 2:
            _check_others_unused(examples, row, params, entries, scratch, loss)
        for group in range(min(n_groups, len(used))):
            places = used[group::n_groups]
            direction = units[places] * generator.choice([-1, 1], len(places))
            _check_along(examples, row, params, scratch, places, direction, slopes[group::n_groups])
        flat[used] = origin[used]


def _loss(examples: Examples, row: int, params: Array, gradient: Array) -> float:
    try:
        return examples.loss_of(row, params, gradient)
    except Exception:  # The function may refuse parameters that no descent would reach.
        return math.nan


def _check_others_unused(
    examples: Examples, row: int, params: Array, entries: Array, scratch: Array, loss: float
) -> None:
    moved = 2 * params + 1
    moved[entries] = params[entries]
    if abs(_loss(examples, row, moved, scratch) - loss) > 0:
        raise ValueError(OUTSIDE_ACTIVE)


def _check_along(
    examples: Examples,
    row: int,
    params: Array,
    scratch: Array,
    places: Array,
    direction: Array,
    slopes: Array,
) -> None:
    flat, slope = params.reshape(-1), float(slopes @ direction)
    centre = flat[places]

    def loss_at(step: float) -> float:
        flat[places] = centre + step * direction
        loss, flat[places] = _loss(examples, row, params, scratch), centre
        return loss

    quotient = (loss_at(_QUICK_STEP) - loss_at(-_QUICK_STEP)) / (2 * _QUICK_STEP)
    if abs(quotient - slope) <= _QUICK_AGREEMENT * abs(slope):
        return
    values = np.array([*map(loss_at, (0.0, *-SHRINKING_STEPS, *SHRINKING_STEPS))])
    if (measured := contradicting_slope(slope, values, SHRINKING_STEPS)) is None:
        return
    if len(places) > 1:  # Find a parameter to name. If each is right alone, a kink was crossed.
        for half in slice(len(places) // 2), slice(len(places) // 2, None):
            _check_along(
                examples, row, params, scratch, places[half], direction[half], slopes[half]
            )
        return
    index = ", ".join(map(str, np.unravel_index(places[0], params.shape)))
    raise ValueError(
        f"The gradient of example_loss is not that of its loss. In row {row}, at "
        f"params[{index}] = {centre[0]:.6g}, it adds {slopes[0]:.6g} to gradient[{index}], but the "
        f"loss changes at the rate {measured / direction[0]:.6g}. Check its sign and its factors."
    )
