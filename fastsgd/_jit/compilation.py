"""How compiled code is built and kept on disk."""

import hashlib
import inspect
import re
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, TypeAlias

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.errors import NumbaError
from numba.extending import overload
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Output: TypeAlias = Annotated[NDArray[Any], "written in place"]

# Enough to vectorise sums. Full fastmath would make isfinite(nan) true.
FLAGS: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}

# Compiled code never allocates, so it runs without reference counts, which
# would otherwise cost two atomic operations for each array in each row.
HELPER_FLAGS: dict[str, Any] = {
    **FLAGS,
    "_nrt": False,
    "forceinline": True,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}

_IMPORTED = re.compile(r"^from (fastsgd\S*) import", re.MULTILINE)


@cache
def _source_digest(name: str) -> str:
    """Return a hash of a module's source, and of all fastsgd modules that it imports."""
    module = sys.modules[name]
    if hasattr(module, "__path__"):  # A package holds no compiled code itself.
        return ""
    source = inspect.getsource(module)
    modules = (value.__name__ for value in vars(module).values() if inspect.ismodule(value))
    imported = {*_IMPORTED.findall(source), *(m for m in modules if m.startswith("fastsgd."))}
    digests = "".join(map(_source_digest, sorted(imported)))
    return hashlib.sha256((source + digests).encode()).hexdigest()


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that is inlined into the kernels that call it."""
    return numba.njit(**HELPER_FLAGS)(function)


def compile_cached(
    compiler: Callable[..., Any], function: Any, signature: Any, **flags: Any
) -> Any:
    """Compile one signature of ``function``, under a cache name of its own.

    Numba misses changes to callees in other files, and takes no lock when it
    numbers the signatures of one function. A name made from the sources, the
    signature and the target rules out both stale and swapped machine code.
    """
    config = numba.config
    target = (config.CPU_NAME, config.CPU_FEATURES, config.BOUNDSCHECK)
    identity = f"{_source_digest(function.__module__)}{signature}{target}".encode()
    renamed = types.FunctionType(function.__code__, function.__globals__)
    renamed.__qualname__ += "_" + hashlib.sha256(identity).hexdigest()[:16]
    cached = compiler(signature, cache=True, **FLAGS, **flags)
    with suppress(RuntimeError, OSError):  # Numba raises these where no cache folder is writable.
        try:
            return cached(renamed)
        except NumbaError:
            raise
        except Exception:  # Unpickling a damaged file can raise nearly anything.
            FunctionCache(renamed).flush()
            return cached(renamed)
    return compiler(signature, **FLAGS, **flags)(renamed)


class Kernel:
    """A loop that Python calls: compiled on first use, run without the GIL.

    Arrays must be C-contiguous. Those not annotated ``Output`` are compiled as
    read-only, so that one signature serves writable and read-only data.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        _source_digest(function.__module__)  # Now, while the files are those that were imported.
        self._variants: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._latest: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._latest is not None:
            try:
                return self._latest(*arguments)
            except TypeError:  # Numba's own test of the types is far quicker than ours.
                pass
        kinds = _kind(arguments)
        if kinds not in self._variants:
            self._variants[kinds] = self.compile_for(*arguments)
        variant = self._latest = self._variants[kinds]
        return variant(*arguments)

    def compile_for(self, *arguments: Any) -> Callable[..., Any]:
        """Return the machine code for arguments of these types."""
        parameters = inspect.signature(self.function).parameters.values()
        signature = tuple(
            _numba_type(argument, parameter.annotation in (Output, Output | None))
            for argument, parameter in zip(arguments, parameters, strict=True)
        )
        return compile_cached(
            numba.njit, self.function, signature, nogil=True, _nrt=False, no_cfunc_wrapper=True
        )


def _kind(argument: Any) -> Any:
    if isinstance(argument, np.ndarray):
        return argument.dtype.char, argument.ndim
    if isinstance(argument, tuple):
        return type(argument), *map(_kind, argument)
    return type(argument)


def _numba_type(argument: Any, writable: bool) -> Any:
    if isinstance(argument, np.ndarray):
        element = numba.from_dtype(argument.dtype)
        return numba.types.Array(element, argument.ndim, "C", readonly=not writable)
    if type(argument) is tuple:
        return numba.types.Tuple([_numba_type(part, writable) for part in argument])
    return numba.typeof(argument)


def by_class(implementations: dict[type, Callable[..., Any]]) -> Any:
    """Return an operation chosen by the class of its first argument, a named tuple."""

    def operation(*arguments: Any) -> Any:
        raise NotImplementedError("This operation runs in compiled code only.")

    def select(*arguments: Any) -> Any:
        return implementations[arguments[0].instance_class]

    overload(operation, jit_options=HELPER_FLAGS, strict=False)(select)
    return operation
