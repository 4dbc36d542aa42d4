"""What SGD carries from one call to the next, beside the model."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np

from fastsgd._jit.compilation import Array
from fastsgd._sgd.optimizers import FIRST, LAST_STEP, MOMENTUM, N_MOMENTS, OPTIMIZERS, SECOND, SGD

STEPS, N_AVERAGED = range(2)  # the columns of `counts`
NO_AVERAGE = 2**62  # a step that no descent reaches
_ARRAYS = "counts", "paid", "moments", "total"


class StateFields(NamedTuple):
    """Numba reads a named tuple as it is. Its arrays are updated in place; unused ones are None.

    The last three have a first axis for the outputs, and a last for the columns and the intercept.
    """

    optimizer_number: int
    momentum: float
    average_from: int  # the first step that counts towards the average
    shape: tuple[int, ...]  # of coef
    counts: Array  # (n_outputs, 2)
    paid: Any  # the L1 penalty that each weight has paid, then the total that each owes
    moments: Any  # (n_outputs, 3, n_features + 1), in Fortran order
    total: Any  # the sum of the iterates


class State(StateFields):
    """What lasts between calls of the kernels. Calls that share one equal one long call.

    It holds the step count, the optimizer's moments, the L1 debt and the average.
    The kernels update it in place, also inside an ``@njit`` function. It pickles.

    Parameters
    ----------
    coef : array of shape (n_features,) or (n_outputs, n_features)
        Only its shape is read.
    optimizer : {"sgd", "momentum", "nesterov", "adagrad", "adam"}, default="sgd"
    momentum : float, default=0.9
        The decay of the velocity, or of Adam's first moment; from 0 to below 1.
    average : bool or int, default=False
        Whether to keep the mean of the iterates, which `average` returns.
        A number is the update at which it begins, counted from one.
    """

    __module__, __slots__ = "fastsgd.kernels", ()

    def __new__(
        cls, coef: Any, optimizer: str = "sgd", momentum: float = 0.9, average: bool | int = False
    ) -> Self:
        shape = np.shape(coef)
        if len(shape) not in (1, 2) or 0 in shape:
            raise ValueError(
                f"coef must have shape (n_features,) or (n_outputs, n_features); got {shape}."
            )
        if optimizer not in OPTIMIZERS:
            raise ValueError(f"optimizer must be one of {OPTIMIZERS}; got {optimizer!r}.")
        if not (isinstance(momentum, Real) and 0 <= float(momentum) < 1):
            raise ValueError(f"momentum must be from 0 to below 1; got {momentum!r}.")
        if not (isinstance(average, Integral | np.bool_) and int(average) >= 0):
            raise ValueError(f"average must be True, False or an update's number; got {average!r}.")
        first = int(average) - 1 if average else NO_AVERAGE
        return cls._blank(shape, OPTIMIZERS.index(optimizer), float(momentum), first, True)

    @classmethod
    def _blank(
        cls, shape: tuple[int, ...], optimizer: int, momentum: float, first: int, has_l1: bool
    ) -> Self:
        n_outputs, width = shape[0] if len(shape) == 2 else 1, shape[-1] + 1
        counts = np.zeros((n_outputs, 2), np.int64)
        paid = np.zeros((n_outputs, width)) if has_l1 and optimizer == SGD else None
        moments = np.zeros((n_outputs, N_MOMENTS, width), order="F") if optimizer != SGD else None
        total = np.zeros((n_outputs, width)) if first != NO_AVERAGE else None
        return cls._make((optimizer, momentum, first, shape, counts, paid, moments, total))

    def __reduce__(self) -> tuple[Any, ...]:
        return self._make, (tuple(self),)

    def __repr__(self) -> str:
        return f"State(shape={self.shape}, optimizer={self.optimizer!r}, steps={self.steps})"

    @property
    def optimizer(self) -> str:
        return OPTIMIZERS[self.optimizer_number]

    @property
    def steps(self) -> int:
        """The number of updates so far, at which a schedule goes on."""
        return self.counts.item(STEPS)

    def average(self) -> tuple[Array, Array]:
        """Return the mean of ``coef``, and that of ``intercept``, over the updates so far."""
        if self.total is None or not self.counts[:, N_AVERAGED].all():
            raise ValueError("No update has been averaged. Pass average=True to State, and train.")
        mean = self.total / self.counts[:, [N_AVERAGED]]
        return mean[:, :-1].reshape(self.shape), mean[:, -1]

    def copy(self) -> Self:
        """Return a state that goes on independently of this one."""
        optimizer, momentum, average_from, shape, counts, paid, moments, total = self
        arrays = [array if array is None else array.copy("K") for array in (paid, moments, total)]
        fields = optimizer, momentum, average_from, shape, counts.copy(), *arrays
        return tuple.__new__(type(self), fields)


def arrays_of(state: State) -> dict[str, Array]:
    """Return the arrays in use. The first axis of each is that of the outputs."""
    return {name: array for name in _ARRAYS if (array := getattr(state, name)) is not None}


def carry_over(old: State, new: State) -> None:
    """Fill a blank state with what it shares with an older one, which may have fewer columns."""
    new.counts[:, STEPS] = old.counts[:, STEPS]
    if new.total is not None:
        new.counts[:, N_AVERAGED] = old.counts[:, N_AVERAGED]
    if new.moments is not None:
        new.moments[:, LAST_STEP] = old.counts[:, [STEPS]]
    for name in (arrays_of(old).keys() & arrays_of(new).keys()) - {"counts"}:
        source, target = getattr(old, name), getattr(new, name)
        target[..., : old.shape[-1]], target[..., -1] = source[..., :-1], source[..., -1]


@np.errstate(all="ignore")
def merge_states(state: State, branches: Sequence[State], shares: Sequence[float]) -> None:
    """Join copies of ``state`` that went on with rows of their own.

    What counts or sums over steps gains what each branch added. The rest is their weighted mean.
    """
    for name, array in arrays_of(state).items():
        changes = [getattr(branch, name) - array for branch in branches]
        if name in ("counts", "total"):
            array += sum(changes)
            continue
        change = np.average(changes, axis=0, weights=shares)
        if name == "moments":
            latest = state.counts[:, [STEPS]] - array[:, LAST_STEP]
            change[:, LAST_STEP] = np.minimum(sum(c[:, LAST_STEP] for c in changes), latest)
        array += change


def state_from_format_2(saved: list[dict[str, Any]], averages: bool) -> State:
    """Join the progress that release 0.1 or 0.2 saved for each output, or for a multinomial."""
    shape = np.vstack([part["model"] for part in saved])[:, :-1].shape
    optimizer = SGD if saved[0]["moments"] is None else MOMENTUM  # Only its arrays are read.
    has_l1 = saved[0]["paid"] is not None
    state = State._blank(shape, optimizer, 0.0, 0 if averages else NO_AVERAGE, has_l1)
    for outputs, part in zip(np.split(np.arange(shape[0]), len(saved)), saved, strict=True):
        state.counts[outputs] = part["steps"], part["n_averaged"] * averages
        if state.paid is not None:
            state.paid[outputs] = part["paid"]
        if state.moments is not None:
            state.moments[outputs, FIRST], state.moments[outputs, SECOND] = part["moments"]
            state.moments[outputs, LAST_STEP] = part["steps"]
        if state.total is not None and part["average"] is not None:
            state.total[outputs] = part["average"] * part["n_averaged"]
    return state
