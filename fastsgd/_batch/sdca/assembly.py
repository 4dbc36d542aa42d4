"""Which form of SDCA an output gets, and when Newton's method takes over from it."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from fastsgd._batch import tuning
from fastsgd._batch.costs import Costs
from fastsgd._batch.fallback import ThenNewton
from fastsgd._batch.plan import newton_cost
from fastsgd._batch.sdca.group import Group, GroupMember
from fastsgd._batch.sdca.group_kernel import LANES
from fastsgd._batch.sdca.metric import ProximalMetric
from fastsgd._batch.sdca.multinomial import MultinomialSDCA
from fastsgd._batch.sdca.solver import ProxSDCA
from fastsgd._jit.compilation import Array
from fastsgd._objective.datafit import Datafit
from fastsgd._objective.objective import Objective
from fastsgd._objective.passes import Task
from fastsgd._objective.tolerance import Tolerance

_MOST_SDCA_EPOCHS = 500  # Half the default max_iter, so that Newton's method has room to take over.


class SDCAAssembly:
    """What the outputs with one penalty share: the metric of each level, and their groups."""

    def __init__(
        self, objective: Objective, costs: Costs, dominant: Array, natural_width: float, seed: int
    ) -> None:
        self._objective, self._costs, self._seed = objective, costs, seed
        self._metric = cache(partial(ProximalMetric, objective, dominant, natural_width))
        self._groups: WeakValueDictionary[int, Group] = WeakValueDictionary()  # Members hold them.

    @property
    def can_run(self) -> bool:
        """False if X is not finite. Under the multinomial loss the first epoch shows that."""
        return self._costs.n_coupled > 1 or self._metric(0).is_finite

    def solver(
        self,
        k: int,
        datafit: Datafit,
        tolerance: Tolerance,
        start: Array | None,
        duals: Array | None,
    ) -> Task[MultinomialSDCA | ProxSDCA | GroupMember]:
        if self._costs.n_coupled > 1:
            (coupled := MultinomialSDCA(self._objective, tolerance, self._seed)).start(start)
            return coupled
        is_grouped = self._costs.suits_groups and not self._metric(0).has_columns_in_head
        if is_grouped and start is None and duals is None:
            member = self._member(k, datafit, tolerance)
            member.start_cold(self._objective.dataset.table.targets(datafit.output, slice(None)))
            return member
        alone = ProxSDCA(self._objective, datafit, self._metric, tolerance, self._seed)
        yield from alone.start(start, duals)
        if not is_grouped:
            return alone
        (member := self._member(k, datafit, tolerance)).start_from(alone)
        return member

    def _member(self, k: int, datafit: Datafit, tolerance: Tolerance) -> GroupMember:
        number, lane = divmod(k, LANES)
        if (group := self._groups.get(number)) is None:
            group = Group(self._objective, datafit.loss, self._metric(0), (self._seed, number))
            self._groups[number] = group
        return GroupMember(group, lane, tolerance)


class SDCAThenNewton(ThenNewton):
    """SDCA also gives way once it has used its passes."""

    def __init__(
        self, sdca: Any, most_passes: float, costs: Costs, newton: Callable[..., Task[Any]]
    ) -> None:
        super().__init__(sdca, newton)
        self._costs, self._most_passes = costs, most_passes

    def _is_spent(self) -> bool:
        costs, most_passes, may_run_out = self._costs, self._most_passes, True
        if costs.problem.penalty.has_l1:  # What Newton's method costs follows the support.
            working_set = 2 * int(np.count_nonzero(self.model))
            most_passes *= newton_cost(costs, working_set) / newton_cost(costs)
            may_run_out = working_set <= tuning.MOST_FACTORED
        return self.n_passes > most_passes or (may_run_out and self._n_epochs >= _MOST_SDCA_EPOCHS)
