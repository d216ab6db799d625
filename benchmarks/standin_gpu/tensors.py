"""Two torch modes that make tensors which are marked as device memory behave like a GPU's.

`DeviceArguments` works at the level of Python calls, and hides the word "cuda" from torch.
`DeviceOperators` works on ATen's operators, and does what a GPU would with each: runs it, records
it in a graph, or makes the host wait.
"""

import threading
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from benchmarks.standin_gpu import device
from benchmarks.standin_gpu.device import StandinError
from benchmarks.standin_gpu.memory import (
    HAS_DATA,
    MemoryKind,
    allocate_on_device,
    fill_with_garbage,
    mark_memory,
    memory_of,
)

aten = torch.ops.aten

_CUDA = torch.device("cuda", 0)
_CPU = torch.device("cpu")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_TENSOR_MEMBERS = vars(torch._C.TensorBase)
_FROM_PYTHON_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_ALLOCATORS = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
}
_INDEXERS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# cuBLAS has a kernel for each shape, so a new shape counts as a kernel load.
_CUBLAS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._scaled_mm}
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _CurrentCall(threading.local):
    """The device that this thread's Python call in progress asked for, which ATen is not told."""

    wants_device: bool | None = None  # None if its result goes where its inputs are


_current_call = _CurrentCall()
# These are operators' outputs on the meta device, by operator and `_cache_key` of the arguments.
_meta_outputs: dict[Hashable, Any] = {}


class DeviceArguments(TorchFunctionMode):
    """The torch mode that handles `device` and `pin_memory` arguments, `.to()` and the like."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if override := _OVERRIDES.get(function):
            return override(*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            return _pin_memory(function(*args, **kwargs))
        if function is Tensor.new_tensor:
            kwargs.setdefault("device", _device_of(args[0]))
        if kwargs.get("device") is None or function is torch.device:
            return function(*args, **kwargs)
        target = torch.device(kwargs["device"])
        if target.type == "meta":
            return function(*args, **kwargs)
        kwargs["device"] = _CPU
        if function in _FROM_PYTHON_DATA:
            return _to(function(*args, **kwargs), target)
        _current_call.wants_device = target.type == "cuda"
        try:
            return function(*args, **kwargs)
        finally:
            _current_call.wants_device = None


class DeviceOperators(TorchDispatchMode):
    """The torch mode that treats each ATen operator on device tensors as a kernel launch."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping dynamo would import it.

    def __torch_dispatch__(
        self, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if _is_composite(operator):  # Only in inference mode do these arrive undecomposed.
                with self:
                    return operator._op_dk(_COMPOSITE, *args, **kwargs)
            if operator.is_view or torch.Tag.inplace_view in operator.tags:
                return operator(*args, **kwargs)
            inputs = _tensors_in([*args, *kwargs.values()])
            on_device = [tensor for tensor in inputs if memory_of(tensor) is MemoryKind.DEVICE]
            uses_device = _current_call.wants_device
            if uses_device is None:
                uses_device = bool(on_device)
            if not uses_device:
                return operator(*args, **kwargs)
            if operator is aten.copy_.default and len(on_device) == 1:
                return _copy_across(*args, **kwargs)
            _check_inputs(operator, args, inputs)
            return _launch(operator, args, kwargs, inputs)


def _launch(operator: OpOverload, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
    """Runs an operator on the device or records it in a capture, and returns its outputs."""
    stream = device.current_stream()
    if operator.overloadpacket in _ALLOCATORS:
        return _new_outputs(operator, args, kwargs)
    shapes = None
    if operator.overloadpacket in _CUBLAS:
        shapes = tuple(tensor.shape for tensor in inputs)
    dtypes = dict.fromkeys(tensor.dtype for tensor in inputs)
    device.check_launch((str(operator), *dtypes, shapes))
    needs_values = _needs_values(operator, args)
    if needs_values:
        device.wait_for_device(str(operator))
    if needs_values or (HAS_DATA and not stream.capturing):
        if not HAS_DATA:
            args = tree_map_only(Tensor, torch.zeros_like, args)
        outputs = operator(*args, **kwargs)
        return tree_map_only(Tensor, partial(mark_memory, memory=MemoryKind.DEVICE), outputs)
    if operator._schema.is_mutable:
        if HAS_DATA:
            stream.run(partial(operator, *args, **kwargs))
        out_names = [argument.name for argument in operator._schema.arguments if argument.is_out]
        written = [kwargs[name] for name in out_names] or [args[0]]
        return written[0] if len(written) == 1 else tuple(written)
    outputs = _new_outputs(operator, args, kwargs)
    if HAS_DATA:
        stream.run(lambda: tree_map(Tensor.copy_, outputs, operator(*args, **kwargs)))
    return outputs


def _new_outputs(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns device tensors shaped like the operator's outputs, with nothing computed in them."""
    key = operator, _cache_key(args), _cache_key(list(kwargs.items()))
    if key not in _meta_outputs:
        meta_args, meta_kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
        if any(argument.name == "device" for argument in operator._schema.arguments):
            meta_kwargs["device"] = torch.device("meta")
        _meta_outputs[key] = operator(*meta_args, **meta_kwargs)
    like = _meta_outputs[key]
    if isinstance(like, Tensor):
        return _new_output(like)
    return tree_map_only(Tensor, _new_output, like)


def _new_output(like: Tensor) -> Tensor:
    """Allocates a device tensor. In a capture it belongs to the graph, and starts as garbage."""
    output = allocate_on_device(like.shape, like.stride(), like.dtype)
    if graph := device.current_stream().capturing:
        fill_with_garbage(output)
        if HAS_DATA:
            graph.allocations.append(output)
    return output


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _cache_key(value: Any) -> tuple[Any, ...]:
    """Returns a hashable form of an operator's arguments, with tensors reduced to their layout."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_cache_key, value))
    return type(value), value


def _copy_across(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Copies between the host and the device. Only pinned, dense memory needs no wait."""
    to_host = memory_of(source) is MemoryKind.DEVICE
    on_host = target if to_host else source
    stream = device.current_stream()
    if not on_host.numel():
        return target
    is_async = non_blocking and memory_of(on_host) is MemoryKind.PINNED and on_host.is_contiguous()
    if not is_async:
        direction = "to" if to_host else "from"
        device.wait_for_device(f"a copy {direction} {memory_of(on_host).value} memory")
    if not HAS_DATA:
        return target.zero_() if to_host else target
    if to_host and is_async:
        stream.defer_copy_to_host(partial(target.copy_, source.clone()))
        target.fill_(torch.nan if target.is_floating_point() else -1)
    else:
        stream.run(partial(target.copy_, source))
    return target


def _check_inputs(operator: OpOverload, args: Any, inputs: list[Tensor]) -> None:
    """Treats host inputs as torch would: an index costs a wait, and any other non-scalar raises."""
    if _current_call.wants_device:  # as in `zeros_like(on_host, device="cuda")`
        return
    for tensor in inputs:
        if memory_of(tensor) is MemoryKind.DEVICE:
            continue
        if operator.overloadpacket in _INDEXERS and tensor is not args[0]:
            device.wait_for_device(f"{operator} with an index or value on the host")
        elif tensor.dim():
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {operator} has cuda:0 and cpu"
            )


def _needs_values(operator: OpOverload, args: Any) -> bool:
    """Says whether the host must read the inputs, to give a Python number or to size the result."""
    if operator.overloadpacket in _INDEXERS:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not _NEEDS_VALUES.isdisjoint(operator.tags)


@cache
def _is_composite(operator: OpOverload) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE)


def _tensors_in(values: list[Any]) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += [item for item in value if isinstance(item, Tensor)]
    return tensors


def _device_of(tensor: Tensor) -> torch.device:
    return _CUDA if memory_of(tensor) is MemoryKind.DEVICE else tensor.device


def _to(tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    """Replaces `Tensor.to`, and makes a real copy when a tensor changes between host and device."""
    if args and isinstance(args[0], Tensor):
        args = _device_of(args[0]), args[0].dtype, *args[1:]
    target, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    dtype = dtype or tensor.dtype
    if target is None or target.type in ("meta", _device_of(tensor).type):
        # torch sees a change of device only if the target is "meta".
        real_target = target if target is not None and target.type == "meta" else None
        memory_format = memory_format or torch.preserve_format
        return tensor.to(real_target, dtype, copy=copy, memory_format=memory_format)
    with torch._C._DisableTorchDispatch():
        like = torch.empty_like(tensor, dtype=dtype, device="meta")
        result = _new_output(like) if target.type == "cuda" else torch.empty_like(like, device=_CPU)
    if non_blocking and target.type == "cpu":
        device.refuse_in_capture("pinned memory is allocated")
        mark_memory(result, MemoryKind.PINNED)
    return result.copy_(tensor, non_blocking)


def _pin_memory(tensor: Tensor) -> Tensor:
    if memory_of(tensor) is MemoryKind.DEVICE:
        raise StandinError("only a tensor on the host can be pinned")
    device.refuse_in_capture("pinned memory is allocated")
    with torch._C._DisableTorchDispatch():
        if memory_of(tensor) is MemoryKind.PINNED:
            return tensor
        return mark_memory(tensor.clone(), MemoryKind.PINNED)


def _on_host_only(method: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if memory_of(tensor) is MemoryKind.DEVICE:
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    return method(tensor, *args, **kwargs)


def _cuda(tensor: Tensor, device: object = None, non_blocking: bool = False) -> Tensor:
    return _to(tensor, _CUDA, non_blocking=non_blocking)


# DeviceArguments calls these in place of tensor methods and properties that depend on the device.
_OVERRIDES: dict[Any, Callable[..., Any]] = {
    Tensor.to: _to,
    Tensor.cpu: lambda tensor: _to(tensor, _CPU),
    Tensor.cuda: _cuda,
    Tensor.tolist: lambda tensor: _to(tensor, _CPU).tolist(),
    Tensor.__repr__: lambda tensor, **options: _to(tensor, _CPU).__repr__(**options),
    Tensor.numpy: partial(_on_host_only, Tensor.numpy),
    Tensor.__array__: partial(_on_host_only, Tensor.__array__),
    Tensor.pin_memory: _pin_memory,
    Tensor.is_pinned: lambda tensor: memory_of(tensor) is MemoryKind.PINNED,
    _TENSOR_MEMBERS["device"].__get__: _device_of,
    _TENSOR_MEMBERS["is_cuda"].__get__: lambda tensor: memory_of(tensor) is MemoryKind.DEVICE,
    _TENSOR_MEMBERS["is_cpu"].__get__: lambda tensor: _device_of(tensor) == _CPU,
}
