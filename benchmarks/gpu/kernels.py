"""The benchmark rows that time each kernel beside a library's that does the same work."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu.figures import Figure
from benchmarks.gpu.kernel_cases import (
    DTYPE,
    TOKENS_PER_BLOCK,
    AttentionCase,
    MatmulCase,
    Storage,
    is_near,
    list_matmul_shapes,
)
from benchmarks.gpu.limits import device_seconds
from benchmarks.gpu.workloads import BenchmarkSize
from model_engine.kernels.scaled_weight import FP8

_GPU = torch.device("cuda", 0)
_FLASHINFER_WORKSPACE_BYTES = 128 << 20

Operation = Callable[[], Tensor]


def measure_matmuls(storage: Storage, size: BenchmarkSize) -> Iterator[Figure]:
    """Times each of the decoder's matmuls beside cuBLAS's, with the card's tiles.

    Both sides include the gate or the residual, and in FP8 the quantisation of the inputs.
    """
    row_counts = [
        size.lone_decode.batch,
        size.batched_decode.batch,
        size.throughput.batch,
        size.prefill.prompt_tokens,
    ]
    library_name = "cuBLAS" if storage == "bfloat16" else "torch._scaled_mm"
    for shape in list_matmul_shapes(size.spec, storage):
        case = MatmulCase(shape, max(row_counts), _GPU)
        library = case.library()
        for rows in row_counts:
            ours = case.operation(case.kernels(), rows)
            measure = f"{shape.name} in {storage}, {rows:,} rows"
            theirs = case.operation(library, rows)
            yield from _compare(measure, ours, library_name, theirs, in_fp8=bool(shape.group))


def measure_attention(size: BenchmarkSize) -> Iterator[Figure]:
    """Times attention beside PyTorch's, and FlashInfer's if it is installed.

    PyTorch gets contiguous K and V in bfloat16, so it has no block table and no FP8 to widen.
    """
    libraries = {"PyTorch": _pytorch_attention}
    if importlib.util.find_spec("flashinfer"):
        libraries["FlashInfer"] = _flashinfer_attention
    for kv_name, kv_dtype in ("bfloat16", DTYPE), ("FP8", FP8):
        for workload in size.step_workloads:
            case = AttentionCase(size.spec, kv_dtype, workload.batch, workload.prompt_tokens, _GPU)
            ours = case.operation(case.kernels(), case.whole_step(workload.decodes))
            for name, build_operation in libraries.items():
                measure = f"Attention over {kv_name} KV, {workload.name}"
                yield from _compare(measure, ours, name, build_operation(case, workload.decodes))


def _compare(
    measure: str, ours: Operation, name: str, theirs: Operation, in_fp8: bool = False
) -> Iterator[Figure]:
    """Yields our time and our speed relative to the library `name`, whose result must agree."""
    our_seconds = device_seconds(ours)
    yield Figure(measure, 1e6 * our_seconds, "µs")
    try:
        their_result = theirs()
    except (RuntimeError, ValueError) as error:
        # Which FP8 scales a library accepts depends on the card and on its build.
        print(f"{measure}: {name} refuses it: {error}")
        return
    our_result = ours()
    if not is_near(our_result, their_result.reshape(our_result.shape), in_fp8):
        raise RuntimeError(f"{measure}: the result differs from that of {name}")
    yield Figure(measure, device_seconds(theirs) / our_seconds, f"times as fast as {name}")


def _pytorch_attention(case: AttentionCase, decodes: bool) -> Operation:
    """Returns a call of PyTorch's SDPA, over a contiguous copy of the case's KV."""
    num_sequences = len(case.block_tables)
    queries = case.qkv(case.whole_step(decodes))[:, : case.query_heads].contiguous()
    queries = queries.unflatten(0, (num_sequences, -1)).transpose(1, 2)
    blocks = case.cache.to(DTYPE)[torch.tensor(case.block_tables, device=case.device)]
    # `blocks` is [sequences, blocks, K or V, heads, tokens, head size].
    keys, values = (
        blocks.permute(2, 0, 3, 1, 4, 5).flatten(3, 4)[:, :, :, : case.length].contiguous()
    )
    attend = partial(
        functional.scaled_dot_product_attention, is_causal=not decodes, enable_gqa=True
    )
    return lambda: attend(queries, keys, values).transpose(1, 2)


def _flashinfer_attention(case: AttentionCase, decodes: bool) -> Operation:
    """Returns a call of FlashInfer's paged attention, over the same cache (its HND layout)."""
    import flashinfer

    queries = case.qkv(case.whole_step(decodes))[:, : case.query_heads].contiguous()
    tables = torch.tensor(case.block_tables, dtype=torch.int32, device=case.device)
    starts = torch.arange(len(tables) + 1, dtype=torch.int32, device=case.device)
    last_block_tokens = torch.full_like(starts[1:], (case.length - 1) % TOKENS_PER_BLOCK + 1)
    pages = starts * tables.shape[1], tables.flatten(), last_block_tokens
    shape = case.query_heads, case.cache.shape[2], queries.shape[2], TOKENS_PER_BLOCK
    dtypes = {"q_data_type": DTYPE, "kv_data_type": case.cache.dtype}
    workspace = torch.zeros(_FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=case.device)
    if decodes:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "HND", use_tensor_cores=True
        )
        wrapper.plan(*pages, *shape, **dtypes)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND")
        wrapper.plan(starts * case.length, *pages, *shape, causal=True, **dtypes)
    return lambda: wrapper.run(queries, case.cache)
