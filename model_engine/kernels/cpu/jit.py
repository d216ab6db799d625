"""How the CPU kernels are compiled and cached."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

# Numba checks only a function's own file for changes. A folder named after all the sources cannot go stale.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_CACHE_HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
_CACHE_DIR = Path(numba.config.CACHE_DIR or _CACHE_HOME / "baton" / "kernels")
numba.config.CACHE_DIR = str(_CACHE_DIR / hashlib.sha256(_SOURCES).hexdigest()[:16])

Decorator = Callable[[Callable[..., Any]], Any]

# Without fastmath LLVM keeps every operation and its order, in a loop's vector body and scalar tail alike.
helper: Decorator = numba.njit(nogil=True, error_model="numpy")
kernel: Decorator = numba.njit(nogil=True, error_model="numpy", cache=True, parallel=True)
# For a sum or maximum over one row. LLVM may vectorise it, in an order that depends on the row's length alone.
reduction: Decorator = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc", "nsz"})
