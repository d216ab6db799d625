"""MoE routing: each row's top-k experts, the sort by expert, and the weighted sum of their outputs.

A *pair* is a row and one of its experts, and has the index `row * top_k + rank`. An *expert batch*
is up to ROWS_PER_BATCH pairs of one expert, which `moe.py` multiplies together.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np

from model_engine.kernels.cpu.jit import FloatPtr, IntPtr, jit_helper
from model_engine.kernels.cpu.jobs import Job, KernelCall, claim
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.rowwise import claim_rows, make_rowwise_call
from model_engine.kernels.cpu.vectors import LOG2_E, exp2, fma, lane, load_up_to, splat, store_up_to
from model_engine.kernels.interface import MoeRouterConfig

ROWS_PER_BATCH = 48


class ExpertBatch(NamedTuple):
    """Consecutive entries of `sorted_pairs` that have one expert."""

    expert: int
    first: int  # an index into `sorted_pairs`
    size: int  # 0 for a batch that the step does not need


ExpertBatchPtr = Annotated[Any, ExpertBatch]


class CpuMoeRouting:
    """One MoE layer's routing tables, and the kernel calls that fill and use them.

    A thread that lost the race for a job may still follow these indices, so their memory must never
    be reused for anything else, as that of activations is.
    """

    def __init__(self, max_rows: int, num_experts: int, router_config: MoeRouterConfig) -> None:
        self.num_experts = num_experts
        self.router_config = router_config
        max_pairs = max_rows * router_config.top_k
        self.topk_ids, self.sorted_pairs = np.zeros((2, max_pairs), np.int64)
        self.topk_weights = np.zeros(max_pairs, np.float32)
        self.batches = np.zeros((self.max_batches(max_rows), len(ExpertBatch._fields)), np.int64)
        self._cursors = np.zeros(num_experts, np.int64)

    def max_batches(self, num_rows: int) -> int:
        """Returns the most expert batches that any routing of `num_rows` rows can need."""
        num_pairs = num_rows * self.router_config.top_k
        max_experts = min(num_pairs, self.num_experts)
        if num_rows <= ROWS_PER_BATCH:
            return max_experts
        return max_experts + (num_pairs - max_experts) // ROWS_PER_BATCH

    def make_top_k_call(self, num_rows: int, logits: int) -> KernelCall:
        """Returns the call that fills `topk_ids` and `topk_weights`. `logits` is an address."""
        args = TopKArgs(
            num_rows=num_rows,
            logits=logits,
            topk_ids=self.topk_ids.ctypes.data,
            topk_weights=self.topk_weights.ctypes.data,
            num_experts=self.num_experts,
            top_k=self.router_config.top_k,
            renormalize=self.router_config.renormalize,
        )
        return make_rowwise_call(_top_k, args)

    def make_sort_call(self, num_rows: int) -> KernelCall:
        """Returns the call that fills `sorted_pairs` and `batches`."""
        args = SortPairsArgs(
            num_pairs=num_rows * self.router_config.top_k,
            num_experts=self.num_experts,
            num_batches=self.max_batches(num_rows),
            topk_ids=self.topk_ids.ctypes.data,
            cursors=self._cursors.ctypes.data,
            sorted_pairs=self.sorted_pairs.ctypes.data,
            batches=self.batches.ctypes.data,
        )
        return KernelCall(_sort_pairs, args, num_jobs=1)

    def make_combine_call(
        self, num_rows: int, expert_outputs: int, residual: int, out: int, width: int
    ) -> KernelCall:
        """Returns the call that sums each row's expert outputs.

        `expert_outputs`, `residual` and `out` are addresses. `residual` is 0 if there is none.
        """
        args = CombineArgs(
            num_rows=num_rows,
            expert_outputs=expert_outputs,
            topk_weights=self.topk_weights.ctypes.data,
            residual=residual,
            has_residual=residual != 0,
            out=out,
            width=width,
            top_k=self.router_config.top_k,
        )
        return make_rowwise_call(_combine, args)


class TopKArgs(NamedTuple):
    """The arguments of the `_top_k` kernel."""

    num_rows: int
    logits: FloatPtr
    topk_ids: IntPtr  # each pair's expert
    topk_weights: FloatPtr  # each pair's routing weight
    num_experts: int
    top_k: int
    renormalize: int


def _top_k(args_ptr: Any, job: Job) -> None:
    """Chooses each row's experts, and weights them by the softmax of the router's logits."""
    num_rows, all_logits, topk_ids, topk_weights, num_experts, top_k, renormalize = args_ptr[0]
    for row in claim_rows(job, num_rows):
        logits = all_logits + row * num_experts
        experts = topk_ids + row * top_k
        # This is an insertion sort, which gives distinct experts even if a logit is NaN.
        for expert in range(num_experts):
            rank = min(expert, top_k)
            while rank and logits[expert] > logits[experts[rank - 1]]:
                if rank < top_k:
                    experts[rank] = experts[rank - 1]
                rank -= 1
            if rank < top_k:
                experts[rank] = expert
        max_logit = logits[experts[0]]
        total = np.float32(0)
        for index in range(top_k if renormalize else num_experts):
            total += _exp(logits[experts[index] if renormalize else index] - max_logit)
        for rank in range(top_k):
            topk_weights[row * top_k + rank] = _exp(logits[experts[rank]] - max_logit) / total


@jit_helper
def _exp(x: float) -> np.float32:
    """Returns e^x by our own `exp2`, because the C library's last bits differ between machines."""
    return lane(exp2(splat(x) * LOG2_E), 0)


class SortPairsArgs(NamedTuple):
    """The arguments of the `_sort_pairs` kernel."""

    num_pairs: int
    num_experts: int
    num_batches: int
    topk_ids: IntPtr
    cursors: IntPtr  # working memory: each expert's count, then its next index in `sorted_pairs`
    sorted_pairs: IntPtr
    batches: ExpertBatchPtr


def _sort_pairs(args_ptr: Any, job: Job) -> None:
    """Sorts the pairs by expert with a counting sort, and cuts each expert's into batches."""
    num_pairs, num_experts, num_batches, topk_ids, cursors, sorted_pairs, batches = args_ptr[0]
    if not claim(job):
        return
    for expert in range(num_experts):
        cursors[expert] = 0
    for pair in range(num_pairs):
        cursors[topk_ids[pair]] += 1
    first = num_used = 0
    for expert in range(num_experts):
        count = cursors[expert]
        cursors[expert] = first
        for start in range(0, count, ROWS_PER_BATCH):
            size = min(ROWS_PER_BATCH, count - start)
            batches[num_used] = ExpertBatch(expert, first + start, size)
            num_used += 1
        first += count
    for unused in range(num_used, num_batches):
        batches[unused] = ExpertBatch(0, 0, 0)
    for pair in range(num_pairs):
        sorted_pairs[cursors[topk_ids[pair]]] = pair
        cursors[topk_ids[pair]] += 1


class CombineArgs(NamedTuple):
    """The arguments of the `_combine` kernel."""

    num_rows: int
    expert_outputs: FloatPtr  # a row for each pair
    topk_weights: FloatPtr
    residual: FloatPtr
    has_residual: int
    out: FloatPtr
    width: int
    top_k: int


def _combine(args_ptr: Any, job: Job) -> None:
    """Writes the weighted sum of each row's expert outputs, plus any residual."""
    num_rows, expert_outputs, topk_weights, residual, has_residual, out, width, top_k = args_ptr[0]
    for row in claim_rows(job, num_rows):
        for column in range(0, width, LANES):
            count = width - column
            total = splat(0)
            for pair in range(row * top_k, (row + 1) * top_k):
                expert_output = load_up_to(expert_outputs + (pair * width + column), count)
                total = fma(expert_output, topk_weights[pair], total)
            if has_residual:
                total = total + load_up_to(residual + (row * width + column), count)
            store_up_to(out + (row * width + column), count, total)
