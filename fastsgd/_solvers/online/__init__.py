"""The automatic methods for rows that are seen once: `partial_fit`."""

from fastsgd._solvers.online.select import NEWTON_LIMIT

__all__ = ["NEWTON_LIMIT"]
