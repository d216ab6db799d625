"""Which experts each row takes, and the sum of what they give.

A *pair* is a row and one of its experts, numbered row by row. A *batch* is some pairs of one expert.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np

from model_engine.kernels.cpu.jit import FloatPtr, IntPtr, jit_helper
from model_engine.kernels.cpu.jobs import Job, KernelCall, claim
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.rowwise import claim_rows, make_rowwise_call
from model_engine.kernels.cpu.vectors import LOG2_E, exp2, fma, lane, load_up_to, splat, store_up_to
from model_engine.kernels.interface import RouterConfig

ROWS_PER_BATCH = 48


class ExpertBatch(NamedTuple):
    expert: int
    first: int  # in the list of pairs that is sorted by expert
    size: int  # 0 if the step has no use for it


ExpertBatchPtr = Annotated[Any, ExpertBatch]


class CpuMoeRouting:
    """One layer's. A job that lost a race may still follow these indices, so their memory is never put to other use."""

    def __init__(self, max_rows: int, num_experts: int, router_config: RouterConfig) -> None:
        self.num_experts = num_experts
        self.router_config = router_config
        self.experts, self.sorted_pairs = np.zeros((2, max_rows * router_config.top_k), np.int64)
        self.shares = np.zeros(max_rows * router_config.top_k, np.float32)
        self.batches = np.zeros((self.max_batches(max_rows), len(ExpertBatch._fields)), np.int64)
        self._ends = np.zeros(num_experts, np.int64)

    def max_batches(self, rows: int) -> int:
        pairs = rows * self.router_config.top_k
        experts = min(pairs, self.num_experts)
        return experts + ((pairs - experts) // ROWS_PER_BATCH if rows > ROWS_PER_BATCH else 0)

    def make_top_k_call(self, rows: int, logits: int) -> KernelCall:
        results = self.experts.ctypes.data, self.shares.ctypes.data
        return make_rowwise_call(
            _choose, TopKArgs(rows, logits, *results, self.num_experts, *self.router_config)
        )

    def make_sort_call(self, rows: int) -> KernelCall:
        places = (
            each.ctypes.data for each in (self.experts, self._ends, self.sorted_pairs, self.batches)
        )
        return KernelCall(
            _sort,
            SortPairsArgs(
                rows * self.router_config.top_k, self.num_experts, self.max_batches(rows), *places
            ),
            1,
        )

    def make_combine_call(
        self, rows: int, products: int, residual: int, out: int, width: int
    ) -> KernelCall:
        places = products, self.shares.ctypes.data, residual, residual != 0, out
        return make_rowwise_call(_sum, CombineArgs(rows, *places, width, self.router_config.top_k))


class TopKArgs(NamedTuple):
    rows: int
    logits: FloatPtr
    experts: IntPtr
    shares: FloatPtr
    num_experts: int
    per_row: int
    normalizes: int


def _choose(arguments: Any, job: Job) -> None:
    rows, all_logits, all_experts, all_shares, num_experts, per_row, normalizes = arguments[0]
    for row in claim_rows(job, rows):
        logits = all_logits + row * num_experts
        experts = all_experts + row * per_row
        # an insertion, which gives different experts even if a logit is NaN
        for expert in range(num_experts):
            rank = min(expert, per_row)
            while rank and logits[expert] > logits[experts[rank - 1]]:
                if rank < per_row:
                    experts[rank] = experts[rank - 1]
                rank -= 1
            if rank < per_row:
                experts[rank] = expert
        highest = logits[experts[0]]
        total = np.float32(0)
        for index in range(per_row if normalizes else num_experts):
            total += _exp(logits[experts[index] if normalizes else index] - highest)
        for rank in range(per_row):
            all_shares[row * per_row + rank] = _exp(logits[experts[rank]] - highest) / total


@jit_helper
def _exp(x: float) -> np.float32:
    """Ours, because the C library's last bits differ between machines."""
    return lane(exp2(splat(x) * LOG2_E), 0)


class SortPairsArgs(NamedTuple):
    num_pairs: int
    num_experts: int
    num_batches: int
    experts: IntPtr
    ends: IntPtr
    sorted_pairs: IntPtr
    batches: ExpertBatchPtr


def _sort(arguments: Any, job: Job) -> None:
    num_pairs, num_experts, num_batches, experts, ends, sorted_pairs, batches = arguments[0]
    if not claim(job):
        return
    for expert in range(num_experts):
        ends[expert] = 0
    for pair in range(num_pairs):
        ends[experts[pair]] += 1
    first = used = 0
    for expert in range(num_experts):
        count = ends[expert]
        ends[expert] = first
        for start in range(0, count, ROWS_PER_BATCH):
            batches[used] = ExpertBatch(expert, first + start, min(ROWS_PER_BATCH, count - start))
            used += 1
        first += count
    for unused in range(used, num_batches):
        batches[unused] = ExpertBatch(0, 0, 0)
    for pair in range(num_pairs):
        sorted_pairs[ends[experts[pair]]] = pair
        ends[experts[pair]] += 1


class CombineArgs(NamedTuple):
    rows: int
    products: FloatPtr  # a row for each pair
    shares: FloatPtr
    residual: FloatPtr
    has_residual: int
    out: FloatPtr
    width: int
    per_row: int


def _sum(arguments: Any, job: Job) -> None:
    rows, products, shares, residual, has_residual, out, width, per_row = arguments[0]
    for row in claim_rows(job, rows):
        for column in range(0, width, LANES):
            count = width - column
            total = splat(0)
            for pair in range(row * per_row, (row + 1) * per_row):
                total = fma(
                    load_up_to(products + (pair * width + column), count), shares[pair], total
                )
            if has_residual:
                total = total + load_up_to(residual + (row * width + column), count)
            store_up_to(out + (row * width + column), count, total)
