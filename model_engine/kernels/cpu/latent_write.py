"""The kernels that make a latent cache's entries: the pooling of tokens, and the write."""

from typing import Any, NamedTuple

import numpy as np
import torch

from model_engine.kernels.cpu.attention_metadata import KvSlotPtr, StepSize
from model_engine.kernels.cpu.dtypes import narrow
from model_engine.kernels.cpu.jit import FloatPtr, StoredPtr
from model_engine.kernels.cpu.jobs import Job, KernelCall, claim
from model_engine.kernels.cpu.latent_chunks import PagedEntries, locate_entry
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.rowwise import claim_rows
from model_engine.kernels.cpu.vectors import (
    LOG2_E,
    at_least,
    exp2,
    fma,
    load_up_to,
    splat,
    store_up_to,
)


class StoreLatentArgs(NamedTuple):
    """The arguments of the `store_latent` kernel."""

    num_rows: int
    latent: FloatPtr
    latent_size: int
    rope_keys: FloatPtr
    rope_size: int
    blocks: StoredPtr
    slots: KvSlotPtr
    entries_per_block: int
    tokens_per_entry: int


def store_latent(args_ptr: Any, job: Job) -> None:
    """Stores those of the job's rows that end an entry."""
    args = args_ptr[0]
    for row in claim_rows(job, args.num_rows):
        block, token = args.slots[row]
        if (token + 1) % args.tokens_per_entry:
            continue
        index = block * args.entries_per_block + token // args.tokens_per_entry
        entry = args.blocks + index * (args.latent_size + args.rope_size)
        latent = args.latent + row * args.latent_size
        for column in range(args.latent_size):
            entry[column] = narrow(latent[column], entry)
        rope_key = args.rope_keys + row * args.rope_size
        for column in range(args.rope_size):
            entry[args.latent_size + column] = narrow(rope_key[column], entry)


class CompressArgs(NamedTuple):
    """The arguments of the kernel that pools groups of tokens."""

    cache: PagedEntries
    position_bias: FloatPtr
    out: FloatPtr
    group_size: int
    size: int  # of an output
    overlaps: int


def make_compress_call(args: CompressArgs, step_size: StepSize) -> KernelCall:
    """Returns a call with a job for each query tile."""
    return KernelCall(_compress, args, step_size.num_tiles, stored_dtype=torch.float32)


def _compress(args_ptr: Any, job: Job) -> None:
    """Pools the groups that the tile's rows end, with an online softmax in each column."""
    args = args_ptr[0]
    tile = args.cache.tiles[job.number]
    width = args.cache.size // 2
    for token in range(tile.num_tokens if claim(job) else 0):
        out = args.out + (tile.first_row + token) * args.size
        end = tile.first_position + token + 1
        if end % args.group_size:
            for column in range(args.size):
                out[column] = 0
            continue
        own_start = end - args.group_size
        first = max(0, own_start - args.overlaps * args.group_size)
        for column in range(0, args.size, LANES):
            count = args.size - column
            max_gate = splat(-np.inf)
            total = splat(0)
            pooled = splat(0)
            for position in range(first, end):
                offset = column + (width - args.size if position >= own_start else 0)
                values = locate_entry(args.cache, tile, position) + offset
                bias = args.position_bias + (position % args.group_size * width + offset)
                gate = load_up_to(values + width, count) + load_up_to(bias, count)
                new_max = at_least(max_gate, gate)
                factor = exp2((max_gate - new_max) * LOG2_E)
                weight = exp2((gate - new_max) * LOG2_E)
                total = fma(total, factor, weight)
                pooled = fma(pooled, factor, weight * load_up_to(values, count))
                max_gate = new_max
            store_up_to(out + column, count, pooled / total)
