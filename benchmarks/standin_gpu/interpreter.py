"""Patches Triton's interpreter, so that it rounds as a GPU does and takes less than half the time."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

# The interpreter holds these as integers.
_NARROW_FLOATS = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
}


def patch_interpreter() -> None:
    # Overflow checks are slow, and outside debug mode their results are thrown away.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter._patch_lang = partial(_patch_language_once, interpreter._patch_lang, set())
    interpreter._get_np_dtype = partial(_cached_numpy_dtype, interpreter._get_np_dtype, {})
    InterpreterBuilder.create_dot = _dot
    InterpreterBuilder.cast_impl = _casting_by_torch(InterpreterBuilder.cast_impl)
    InterpreterBuilder.create_fp_to_fp = _casting_by_torch(InterpreterBuilder.create_fp_to_fp)


def _patch_language_once(
    patch: Callable[[Any], object], patched_modules: set[str], function: Any
) -> object:
    """The interpreter would patch `triton.language` at every call, and undo that after every launch."""
    if function.__module__ not in patched_modules:
        patched_modules.add(function.__module__)
        patch(function)
    return SimpleNamespace(restore=lambda: None)


def _cached_numpy_dtype(
    numpy_dtype_of: Callable[[Any], Any], known: dict[str, Any], dtype: Any
) -> Any:
    """The interpreter would build its table of dtypes for every operation."""
    name = dtype.scalar.name
    if name not in known:
        known[name] = numpy_dtype_of(dtype)
    return known[name]


def _dot(builder: Any, left: Any, right: Any, sums: Any, *precision: Any) -> Any:
    """The interpreter's own multiplies bfloat16 as integers, in a BLAS whose order of sums differs from row to row."""
    operands = (builder.cast_impl(each, tl.float32).data for each in (left, right))
    return TensorHandle(sums.data + np.einsum("mk,kn->mn", *operands), tl.float32)


def _casting_by_torch(own_cast: Callable[..., Any]) -> Callable[..., Any]:
    """The interpreter's own cast truncates to bfloat16, and drops the carry when it rounds to FP8."""

    def cast(builder: Any, source: Any, target: Any, *rounding: Any) -> Any:
        if source.dtype.scalar == tl.float32 and target.scalar.name in _NARROW_FLOATS:
            floats, bits = _NARROW_FLOATS[target.scalar.name]
            return TensorHandle(
                torch.tensor(source.data).to(floats).view(bits).numpy(), target.scalar
            )
        if target.scalar == tl.float32 and source.dtype.scalar.name in _NARROW_FLOATS:
            floats, _ = _NARROW_FLOATS[source.dtype.scalar.name]
            return TensorHandle(torch.tensor(source.data).view(floats).float().numpy(), tl.float32)
        return own_cast(builder, source, target, *rounding)

    return cast
