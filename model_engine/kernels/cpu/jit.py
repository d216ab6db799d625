"""How the CPU kernels are compiled and cached.

Kernels see raw pointers, and get their arguments as a NamedTuple of 8-byte fields. They never use fast-math, so LLVM
keeps every operation and its order.
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args, get_type_hints

import numba
from numba import types
from numba.core.caching import UserProvidedCacheLocator
from numba.extending import register_jitable

from model_engine.kernels.cpu.machine import UNIT

# Numba checks only a function's own file for changes. A folder named after all the sources cannot go stale.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_CACHE_HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
_CACHE_DIR = Path(numba.config.CACHE_DIR or _CACHE_HOME / "baton" / "kernels")
numba.config.CACHE_DIR = str(
    _CACHE_DIR / f"{UNIT.name}-{hashlib.sha256(_SOURCES).hexdigest()[:16]}"
)


class SharedCacheLocator(UserProvidedCacheLocator):
    """Gives all copies of the source one kernel cache. With Numba's own, each upload of a Ray job compiles anew."""

    @classmethod
    def from_function(cls, py_func: Callable[..., Any], py_file: str) -> Any:
        """Gives None for other people's functions, whose changes the folder's name does not show."""
        return (
            super().from_function(py_func, py_file)
            if Path(py_file).parent == Path(__file__).parent
            else None
        )

    @classmethod
    def get_suitable_cache_subpath(cls, py_file: str) -> str:
        return ""

    def get_source_stamp(self) -> str:
        return ""  # the folder's name says it all


# Numba takes the first that accepts a function. The others are its own.
numba.config.CACHE_LOCATOR_CLASSES = (
    f"{__name__}.SharedCacheLocator,UserProvidedCacheLocator,InTreeCacheLocator,UserWideCacheLocator,"
    "IPythonCacheLocator,ZipCacheLocator"
)

# Numba has no floats of 16 or 8 bits, so integer types stand for them.
BFLOAT16 = types.uint16
FLOAT16 = types.int16
FLOAT8 = types.uint8

# Pointers. Python code fills such a field with an address.
FloatPtr = Annotated[Any, types.float32]
IntPtr = Annotated[Any, types.int64]
StoredPtr = Annotated[Any, "the dtype of its call's weights or KV"]

Decorator = Callable[[Callable[..., Any]], Any]

jit_helper: Decorator = numba.njit(
    error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True
)
# A helper that Python code can call too.
jit_or_python: Decorator = register_jitable(error_model="numpy", forceinline=True)
# For large bodies: a helper is compiled once by itself and once more in each caller.
jit_inlined: Decorator = numba.njit(inline="always")


def compile_cfunc(function: Callable[..., None], *parameters: types.Type) -> Any:
    return numba.cfunc(types.void(*parameters), error_model="numpy", cache=True)(function)


def struct_type(struct: type, stored: types.Type | None = None) -> types.Type:
    """Numba's type for a NamedTuple of integers, floats, pointers and other such tuples."""

    def field_type(hint: Any) -> types.Type:
        if hint in (int, float):
            return types.int64 if hint is int else types.float64
        if not get_args(hint):
            return struct_type(hint, stored)
        target: Any = stored if hint == StoredPtr else get_args(hint)[1]
        return types.CPointer(
            target if isinstance(target, types.Type) else struct_type(target, stored)
        )

    hints = get_type_hints(struct, include_extras=True)
    return types.BaseTuple.from_types([field_type(hint) for hint in hints.values()], struct)
