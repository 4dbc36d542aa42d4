"""Not for use: it lets pickles of release 0.1 open.

Those refer to a loss's formula as a function of this module. A loss now holds the name alone.
"""


def __getattr__(name: str) -> str:
    if name.startswith("_"):
        raise AttributeError(name)
    return name
