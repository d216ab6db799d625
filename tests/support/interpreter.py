"""A process in which Triton's kernels run in its interpreter, and round as a GPU does."""

from contextlib import contextmanager

import pytest

from tests.support.processes import python_process


@contextmanager
def interpreter_process():
    """Yields a new process, which is needed because Triton reads TRITON_INTERPRET at import."""
    # Older interpreters cannot loop to a run-time bound.
    pytest.importorskip("triton", minversion="3.7")
    with python_process({"TRITON_INTERPRET": "1"}) as process:
        process.submit(prepare_interpreter).result()
        yield process


def prepare_interpreter():
    from benchmarks.standin_gpu.interpreter import patch_interpreter

    patch_interpreter()
    cache_type_checks()


def cache_type_checks():
    """Makes the interpreter build each type once, and skip needless broadcasts.

    It would redo that work for every operation of every program, which takes far longer than the
    arithmetic. Triton's own code still builds, or refuses, each type the first time.
    """
    import triton.language as tl
    from triton.language.semantic import TritonSemantic

    init_block_type = tl.block_type.__init__
    init_tensor = tl.tensor.__init__
    broadcast = TritonSemantic.broadcast_impl_value
    block_types = {}  # attributes, by element type and shape
    tensors = {}  # attributes, by the name of the type

    def init_block_type_cached(block_type, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in block_types:
            init_block_type(block_type, element_ty, shape)
            block_types[key] = vars(block_type).copy()
        vars(block_type).update(block_types[key])

    def init_tensor_cached(tensor, handle, type):
        if type.name not in tensors:
            init_tensor(tensor, handle, type)
            tensors[type.name] = vars(tensor).copy()
        vars(tensor).update(tensors[type.name], handle=handle)

    def broadcast_if_shapes_differ(semantic, left, right):
        if sizes(left) == sizes(right):
            return left, right
        return broadcast(semantic, left, right)

    def sizes(tensor):
        return tensor.type.shape.values if tensor.type.is_block() else None

    tl.block_type.__init__ = init_block_type_cached
    tl.tensor.__init__ = init_tensor_cached
    TritonSemantic.broadcast_impl_value = broadcast_if_shapes_differ
