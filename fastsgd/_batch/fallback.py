"""Newton's method takes over from one that stalls."""

from collections.abc import Callable
from typing import Any

from fastsgd._batch.newton.loop import Newton
from fastsgd._batch.options import Verdict
from fastsgd._jit.compilation import Array
from fastsgd._objective.passes import Task


class ThenNewton:
    """It has the attributes of the solver that runs."""

    def __init__(self, first: Any, newton: Callable[[Array | None], Task[Any]]) -> None:
        self._running, self._newton, self._n_epochs = first, newton, 0

    def _is_spent(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._running, name)

    def epoch(self) -> Task[None]:
        yield from self._running.epoch()
        if isinstance(self._running, Newton | ThenNewton) or self.verdict is Verdict.CONVERGED:
            return
        self._n_epochs += 1
        if self.verdict is Verdict.STALLED or self._is_spent():
            start = self.model if self.objective < self.constant_loss else None
            self._running = None  # Its duals would double the memory.
            self._running = yield from self._newton(start)
