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
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import NumbaError
from numba.core.registry import CPUDispatcher, cpu_target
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


def check_jit_is_enabled() -> None:
    if numba.config.DISABLE_JIT:
        raise RuntimeError(
            "fastsgd's kernels use vector instructions that only exist compiled, so they cannot "
            "run under NUMBA_DISABLE_JIT. Unset that variable."
        )


def compile_cached(function: Any, signature: Any, **flags: Any) -> Any:
    """Compile one signature of ``function``, under a cache name of its own.

    Numba misses changes to callees in other files, and takes no lock when it
    numbers the signatures of one function. A name made from the sources, the
    signature and the processor rules out both stale and swapped machine code.
    """
    check_jit_is_enabled()
    target = cpu_target.target_context.codegen().magic_tuple(), numba.config.BOUNDSCHECK
    identity = f"{_source_digest(function.__module__)}{signature}{target}".encode()
    renamed = types.FunctionType(function.__code__, function.__globals__)
    renamed.__qualname__ += "_" + hashlib.sha256(identity).hexdigest()[:16]
    flags |= FLAGS | {"no_cfunc_wrapper": True}
    cached = numba.njit(signature, cache=True, **flags)
    with suppress(RuntimeError, OSError):  # Numba raises these where no cache folder is writable.
        try:
            return cached(renamed)
        except NumbaError:
            raise
        except Exception:  # Unpickling a damaged file can raise nearly anything.
            FunctionCache(renamed).flush()
            return cached(renamed)
    return numba.njit(signature, **flags)(renamed)


class Kernel:
    """A loop that Python calls: compiled on first use, run without the GIL.

    Arrays must be C-contiguous. Those not annotated ``Output`` are compiled as
    read-only, so that one signature serves writable and read-only data.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        _source_digest(function.__module__)  # Now, while the files are those that were imported.
        self._variants: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._routes: dict[tuple[Any, ...], Callable[..., Any]] = {}
        # Numba's own test of the types is far quicker than ours. An open dispatcher demands
        # exact types, where one with a fixed signature would cast 0.5 to an integer.
        self._dispatcher = CPUDispatcher(function)
        self._dispatcher._compile_for_args = self._route

    def __call__(self, *arguments: Any) -> Any:
        return self._dispatcher(*arguments)

    def variant(self, kinds: tuple[Any, ...]) -> Any:
        """Return the machine code for these Numba types. Compiled code can call it too."""
        parameters = inspect.signature(self.function).parameters.values()
        signature = tuple(
            _declared_type(kind, parameter.annotation)
            for kind, parameter in zip(kinds, parameters, strict=True)
        )
        if signature not in self._variants:
            flags = {"nogil": True, "_nrt": False}
            self._variants[signature] = compile_cached(self.function, signature, **flags)
        return self._variants[signature]

    @global_compiler_lock
    def _route(self, *arguments: Any) -> Callable[..., Any]:
        """Tell the dispatcher where arguments of exactly these types go."""
        exact = tuple(map(numba.typeof, arguments))
        if exact not in self._routes:
            (compiled,) = self.variant(exact).overloads.values()
            self._dispatcher._insert([kind._code for kind in exact], compiled.entry_point, False)
            self._routes[exact] = compiled.entry_point
        return self._routes[exact]


def _declared_type(kind: Any, annotation: Any) -> Any:
    if isinstance(kind, numba.types.Array):
        if kind.layout != "C":
            raise TypeError("A kernel takes C-contiguous arrays only.")
        writable = annotation in (Output, Output | None)
        if writable and not kind.mutable:
            raise TypeError("A kernel cannot write to a read-only array.")
        return numba.types.Array(kind.dtype, kind.ndim, "C", readonly=not writable)
    if isinstance(kind, numba.types.BaseAnonymousTuple):
        return numba.types.Tuple([_declared_type(part, annotation) for part in kind])
    if annotation is float and isinstance(kind, numba.types.Number | numba.types.Boolean):
        return numba.float64
    return numba.types.unliteral(kind)


def by_class(implementations: dict[type, Callable[..., Any]]) -> Any:
    """Return an operation chosen by the class of its first argument, a named tuple."""

    def operation(*arguments: Any) -> Any:
        raise NotImplementedError("This operation runs in compiled code only.")

    def select(*arguments: Any) -> Any:
        return implementations[arguments[0].instance_class]

    overload(operation, jit_options=HELPER_FLAGS, strict=False)(select)
    return operation
