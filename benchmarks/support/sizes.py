"""Full sizes, or a twentieth of the rows for a quick check that everything runs."""

import os
import sys
from collections.abc import Iterable
from typing import TypeVar

import psutil

T = TypeVar("T")

_VARIABLE = "FASTSGD_QUICK_BENCHMARKS"  # In the environment, so that child processes follow.


def use_quick_sizes() -> None:
    os.environ[_VARIABLE] = "1"


def is_quick() -> bool:
    return os.environ.get(_VARIABLE) == "1"


def rows(full_size: int) -> int:
    return full_size // 20 if is_quick() else full_size


def asv_cases(cases: Iterable[T]) -> list[T]:
    """Return all cases, or in a quick run the first: asv starts a process for each."""
    return list(cases)[: 1 if is_quick() else None]


def label(n_rows: int, n_columns: int) -> str:
    """Return a shape such as "4Mx10"."""
    return f"{_short(n_rows)}x{_short(n_columns)}"


def _short(count: int) -> str:
    if count >= 10**6:
        return f"{count / 10**6:.3g}M"
    return f"{count / 1000:.3g}k" if count > 1000 else str(count)


# asv does not tell a benchmark about --quick, and would run every tracker at full size.
if "asv_runner" in sys.modules and {"--quick", "-q"} & set(psutil.Process(os.getppid()).cmdline()):
    use_quick_sizes()
