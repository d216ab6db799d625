"""What a GPU worker makes sure of as it starts, since users' cards and Triton versions outnumber the tested ones."""

from dataclasses import replace
from functools import partial
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from baton.errors import ConfigError
from baton.messages import SamplingParams
from model_engine.kernels.activation import Activation, Gate
from model_engine.kernels.interface import (
    ExpertChoice,
    Kernels,
    LayerCache,
    LoraRoom,
    Span,
    as_kernels,
)
from model_engine.kernels.reference import ReferenceKernels
from model_engine.kv_cache.tensors import KvLayout, KvTensors
from model_engine.loader.checkpoint import random_weights
from model_engine.models.decoder import Decoder
from model_engine.quantization.scaled_weight import FP8, Weight, quantize
from model_engine.runner.cuda_graphs import graph_shapes
from model_engine.runner.cuda_model_runner import CudaModelRunner
from model_engine.runner.warm_up import doubling_to
from model_engine.sampling.cuda_sampler import CudaSampler
from model_engine.sampling.sampler import sample
from model_engine.step_plan import NO_LORA, Chunk, SamplingMetadata, StepPlan, TokenHistory

PROBE_TOKENS = 1100  # several attention segments, and more rows than any CUDA graph has
_LARGEST_ERROR = 0.1  # of a row of logits, relative to its norm; bfloat16 rounds to about 0.01
_GRAPH_ROWS = 16
_GREEDY = SamplingMetadata(SamplingParams())


def require_agreement_with_pytorch(layout: KvLayout, kernels: Kernels) -> None:
    """On one random layer of the model's shape: two sequences, through each kind of step, into blocks full of NaN."""
    narrowest = (layout.spec.windows[-1],)
    spec = replace(
        layout.spec, num_layers=1, num_extra_layers=0, vocab_size=1024, window_pattern=narrowest
    )
    # Rounding may tip a choice of experts, and FP8 products are coarse, so those have a check of their own.
    layout = replace(layout, spec=replace(spec, experts=None, quantization=None))
    weights = partial(random_weights, device=kernels.device)
    prompt, table = _probe(layout)
    kv = KvTensors(layout, 2 * len(table), kernels.device)
    kv.layers[0][1].fill_(torch.nan)
    shapes = graph_shapes(2, _GRAPH_ROWS, layout.tokens_per_block)
    runner = CudaModelRunner(Decoder(layout.spec, weights, kernels), kv, shapes)
    plain = Decoder(
        layout.spec, weights, as_kernels(ReferenceKernels(kernels.activation_dtype, kernels.device))
    )
    long = prompt[:-3]
    short = prompt[:-6:-1]
    other_table = [block + len(table) for block in table]

    def check(step: str, chunks: list[Chunk], sequences: list[list[int]]) -> None:
        for actual, sequence in zip(runner.logits(StepPlan(chunks)), sequences, strict=True):
            expected = _plain_logits(plain, layout, sequence)
            if not (actual - expected).norm() < _LARGEST_ERROR * expected.norm():
                raise ConfigError(f"the CUDA kernels disagree with PyTorch on this GPU, for {step}")

    check("a long chunk", [Chunk(long[:-1], 0, [table], _GREEDY)], [long[:-1]])
    mixed = [
        Chunk(long[-1:], len(long) - 1, [table], _GREEDY),
        Chunk(short, 0, [other_table], _GREEDY),
    ]
    check("a decode beside a prompt", mixed, [long, short])
    runner.launch(StepPlan(mixed))
    after_long, after_short = (token if isinstance(token, int) else 0 for token in runner.collect())
    carried = [
        Chunk([0], len(short), [other_table], _GREEDY, 1),
        Chunk([0], len(long), [table], _GREEDY, 0),
    ]
    check("decodes of carried tokens", carried, [[*short, after_short], [*long, after_long]])


def require_right_adapters(layout: KvLayout, kernels: Kernels) -> None:
    """On a gated product whose adapters weigh as much as its matrix: a prompt, a decode, and a row that has none."""
    width = layout.spec.hidden_size
    draw = partial(random_weights, device=kernels.device)
    spans = [Span(0, 40, range(40), 1), Span(0, 1, [0], NO_LORA), Span(0, 1, [0], 0)]
    x = (draw("x", (42, width)) * width**0.5).to(kernels.activation_dtype)
    results = []
    both: list[Kernels] = [
        kernels,
        as_kernels(ReferenceKernels(kernels.activation_dtype, kernels.device)),
    ]
    for each in both:
        bank = each.new_lora_bank(LoraRoom(2, 24), width, [200, 200])
        for slot, rank in enumerate([8, 24]):
            pairs = [
                (random_weights(f"a{at}", (rank, width)), random_weights(f"b{at}", (200, rank)))
                for at in (0, 1)
            ]
            bank.fill(slot, pairs)
        matrix = each.pack(draw("w", (400, width)), gate=Gate.SILU)
        attn_metadata = each.build_attn_metadata(spans, 16)
        results.append(each.linear(x, matrix, None, (bank, attn_metadata)).float())
    _require_close(results, "LoRA")


def require_right_encoders_and_trees(layout: KvLayout, kernels: Kernels) -> None:
    """A layer norm, GELU, and attention with a bias: over encoded places, after them, and along a side branch."""
    spec = layout.spec
    device = kernels.device
    num_encoded = 70
    heads = spec.num_heads + 2 * spec.num_kv_heads
    draw = partial(random_weights, device=device)
    table = range(-(-(num_encoded + 9) // layout.tokens_per_block))
    bias = 9 * draw("bias", (spec.num_heads, 41))
    rows = [(0, num_encoded, ()), (num_encoded, 3, ()), (num_encoded + 2, 1, (num_encoded + 8,))]
    spans = [
        Span(start, length, table, NO_LORA, num_encoded, tree_slots)
        for start, length, tree_slots in rows
    ]
    both: list[Kernels] = [kernels, as_kernels(ReferenceKernels(kernels.activation_dtype, device))]
    results = []
    for each in both:
        cache = torch.full(
            (len(table), *layout.block_shape), torch.nan, dtype=layout.dtype, device=device
        )
        scales, shifts = 9 * draw("norm", (2, 64))
        x = each.layer_norm(
            draw("x", (num_encoded + 4, 64)).to(kernels.activation_dtype), scales, shifts, 1e-5
        )
        matrix = each.pack(draw("w", (heads * spec.head_size, 64)), activation=Activation.GELU)
        qkv = each.linear(x, matrix).view(len(x), heads, -1)
        whole, own = (
            each.build_attn_metadata(part, layout.tokens_per_block) for part in (spans, spans[1:])
        )
        each.rotate_and_store(qkv, None, cache, whole)
        encoded = each.attend_encoded(qkv, spec.num_heads, cache, whole, bias)
        results.append(
            torch.cat(
                [encoded, each.attend(qkv[num_encoded:].clone(), cache, own, bias=bias)]
            ).float()
        )
    _require_close(results, "encoders and trees")


def require_right_experts_and_fp8(layout: KvLayout, kernels: Kernels) -> None:
    """A gated product, and a mixture in which one expert has more rows than a tile, with weights as the model's are."""
    draw = partial(random_weights, device=kernels.device)
    quantization = layout.spec.quantization

    def weight(name: str, outputs: int, inputs: int) -> Weight:
        floats = draw(name, (outputs, inputs))
        return (
            quantize(floats, FP8, quantization.blocks[0][1] or inputs) if quantization else floats
        )

    x = (16 * draw("x", (70, 256))).to(kernels.activation_dtype)
    logits = draw("logits", (70, 5))
    logits[:, 3] = 0.5
    results = []
    both: list[Kernels] = [
        kernels,
        as_kernels(ReferenceKernels(kernels.activation_dtype, kernels.device)),
    ]
    for each in both:
        inner = each.pack_experts((weight(f"inner {at}", 768, 256) for at in range(5)), Gate.SILU)
        outer = each.pack_experts(weight(f"outer {at}", 256, 384) for at in range(5))
        mixed = each.mix_experts(x, logits.to(x.dtype), ExpertChoice(2, True), inner, outer, None)
        results.append(
            torch.cat(
                [mixed, each.linear(x, each.pack(weight("w", 512, 256), gate=Gate.SILU))]
            ).float()
        )
    _require_close(results, "experts and FP8")


def require_exact_block_copies(layout: KvLayout, device: torch.device) -> None:
    kv = KvTensors(layout, 5, device)
    for _, blocks in kv.layers:
        blocks.view(torch.uint8).random_()
    before = [blocks.view(torch.uint8).clone() for _, blocks in kv.layers]
    for group, block_bytes in enumerate(layout.block_bytes):
        staging = torch.empty(2 * block_bytes, dtype=torch.uint8, device=device)
        kv.gather(group, [2, 0], staging)
        kv.scatter(group, [1, 4], staging)
    after = (blocks.view(torch.uint8) for _, blocks in kv.layers)
    if not all(
        torch.equal(now[:5], old[[0, 2, 2, 3, 0]]) for now, old in zip(after, before, strict=True)
    ):
        raise ConfigError("KV blocks are not copied exactly on this GPU")


def require_agreement_with_host_sampler(vocab_size: int, device: torch.device) -> None:
    sampled = SamplingParams(
        temperature=2, top_k=40, top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.001
    )
    logits = np.random.default_rng(0).standard_normal((8, vocab_size), np.float32)
    draws = []
    for index, row in enumerate(logits):
        # Many threads count each of these at once.
        token_ids = np.argsort(row)[-3:].tolist() * 700
        history = TokenHistory(token_ids, prompt_length=100, num_final=len(token_ids))
        draws.append(
            SamplingMetadata(
                sampled if index else SamplingParams(), position=index, history=history
            )
        )
    tokens = CudaSampler(device).sample(
        torch.tensor(logits, device=device), draws, [None] * len(draws)
    )
    if tokens.tolist() != list(map(sample, logits, draws)):
        raise ConfigError("the CUDA sampler disagrees with the host's on this GPU")


def require_batch_invariance(
    runner: CudaModelRunner, max_num_tokens: int, max_logit_rows: int
) -> None:
    """Computes the end of one prompt in chunks of many sizes, and the LM head on batches of many sizes.

    The pool must hold PROBE_TOKENS.
    """
    prompt, table = _probe(runner.kv.layout)
    for start in range(0, len(prompt), max_num_tokens):
        expected = _last_logits(runner, prompt[: start + max_num_tokens], start, table).view(
            torch.int32
        )
    for size in doubling_to(min(len(prompt), max_num_tokens)):
        if not torch.equal(
            _last_logits(runner, prompt, len(prompt) - size, table).view(torch.int32), expected
        ):
            _refuse_variance(f"a chunk of {size} tokens")
    model = runner.model
    hidden = random_weights("hidden", (1, model.spec.hidden_size), runner.kv.device).to(
        model.kernels.activation_dtype
    )
    alone = model.logits(hidden)[0].view(torch.int32)
    for size in doubling_to(max_logit_rows):
        if not torch.equal(model.logits(hidden.repeat(size, 1))[-1].view(torch.int32), alone):
            _refuse_variance(f"a batch of {size} rows in the LM head")


def _refuse_variance(cause: str) -> NoReturn:
    raise ConfigError(
        f"on this GPU {cause} changes the logits, so answers would depend on the batch: "
        "set deterministic to false to accept that"
    )


def _require_close(results: list[Tensor], purpose: str) -> None:
    actual, expected = results
    if not ((actual - expected).norm(dim=1) < _LARGEST_ERROR * expected.norm(dim=1)).all():
        raise ConfigError(f"the CUDA kernels for {purpose} disagree with PyTorch on this GPU")


def _probe(layout: KvLayout) -> tuple[list[int], list[int]]:
    """A prompt and its block table."""
    prompt = [
        index**2 % layout.spec.vocab_size
        for index in range(min(PROBE_TOKENS, layout.spec.max_positions))
    ]
    return prompt, list(reversed(range(-(-len(prompt) // layout.tokens_per_block))))


def _last_logits(
    runner: CudaModelRunner, prompt: list[int], start: int, table: list[int]
) -> Tensor:
    """The chunk's slots are first filled with NaN, so that it cannot pass on what an earlier one stored."""
    layout = runner.kv.layout
    positions = torch.arange(start, len(prompt), device=runner.kv.device)
    places = torch.tensor(table, device=runner.kv.device)[positions // layout.tokens_per_block]
    for _, blocks in runner.kv.layers:
        # NaN in every dtype
        blocks.view(torch.uint8)[places, :, :, positions % layout.tokens_per_block] = 0xFF
    return runner.logits(
        StepPlan([Chunk(prompt[start:], start, [table] * len(layout.spec.layer_groups), _GREEDY)])
    )[0]


def _plain_logits(model: Decoder, layout: KvLayout, sequence: list[int]) -> Tensor:
    device = model.kernels.device
    table = range(-(-len(sequence) // layout.tokens_per_block))
    cache = LayerCache(
        KvTensors(layout, len(table), device).layers[0][1],
        model.kernels.build_attn_metadata([Span(0, len(sequence), table)], layout.tokens_per_block),
    )
    token_ids = torch.tensor(sequence, device=device)
    positions = torch.arange(len(sequence), device=device)
    none_given = token_ids.new_zeros(1, 1, dtype=model.kernels.activation_dtype)
    return model.logits(model.hidden_states(token_ids, positions, none_given, [cache])[-1:])[0]
