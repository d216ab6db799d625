"""Checks that every kernel back end must pass, and the helpers that they share.

A check takes `(kernels, dtype)`, where `dtype` is that of the weights and the KV cache. Inputs are
rounded to it first, so that the back end and the float32 reference start from the same numbers.
"""

import itertools
import random
from typing import NamedTuple

import torch
from torch.nn import functional

from baton.messages import SlidingWindow
from model_engine.kernels.activation import Gate
from model_engine.kernels.attention_backend import HeadNorms, Span
from model_engine.kernels.interface import INPUTS_EMBEDS_ID, LoraCapacity
from model_engine.kernels.reference import ReferenceKernels
from model_engine.step_plan import NO_LORA

REFERENCE = ReferenceKernels(torch.float32, torch.device("cpu"))

# These go by the dtype of a matmul's inputs, and are for results of about unit size. TF32 or a
# 16-bit intermediate would miss the float32 bound.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


class AttentionShape(NamedTuple):
    """The heads, block size and sliding window of an attention layer under test."""

    query_heads: int
    kv_heads: int
    head_size: int
    tokens_per_block: int
    window: SlidingWindow | None = None


class PagedSequences:
    """Random sequences whose blocks are scattered over a cache full of NaN."""

    def __init__(self, kernels, dtype, shape, lengths):
        self.kernels = kernels
        self.shape = shape
        heads = shape.query_heads + 2 * shape.kv_heads
        self.qkv = [
            randn(dtype, length, heads, shape.head_size, seed=index)
            for index, length in enumerate(lengths)
        ]
        self.cos_sin = random_cos_sin(max(lengths), shape.head_size)

        # Each table ends in a block that is reserved but never written.
        counts = [-(-length // shape.tokens_per_block) + 1 for length in lengths]
        shuffled = iter(random.Random(0).sample(range(sum(counts)), sum(counts)))
        self.tables = [list(itertools.islice(shuffled, count)) for count in counts]

        # The last block is in no table, because a back end may read a little past a block.
        cache_shape = (sum(counts) + 1, 2, shape.kv_heads, shape.tokens_per_block, shape.head_size)
        self.cache = torch.full(cache_shape, torch.nan, dtype=dtype, device=kernels.device)

    def step(self, *chunks, **options):
        """Stores and attends to (sequence, start, end) chunks. Returns an output for each.

        `options` are for `attend`.
        """
        kernels = self.kernels
        spans = [Span(start, end - start, self.tables[sequence]) for sequence, start, end in chunks]
        qkv = torch.cat([self.qkv[sequence][start:end] for sequence, start, end in chunks])
        qkv = to_activation(kernels, qkv)
        attn_metadata = kernels.attention.build_metadata(spans, self.shape.tokens_per_block)
        cos_sin = torch.cat([self.cos_sin[start:end] for _, start, end in chunks])
        kernels.attention.rotate_and_store(
            qkv, cos_sin.to(kernels.device), self.cache, attn_metadata
        )
        output = kernels.attention.attend(
            qkv, self.cache, attn_metadata, self.shape.window, **options
        )
        return output.split([span.length for span in spans])

    def attend_to_stored(self, sequence, start, end, **options):
        """Attends with a chunk's queries alone, unrotated, to the KV of an earlier `step`."""
        backend = self.kernels.attention
        query_heads, _, _, tokens_per_block, window = self.shape
        queries = self.qkv[sequence][start:end, :query_heads].contiguous()
        span = Span(start, end - start, self.tables[sequence])
        return backend.attend(
            to_activation(self.kernels, queries),
            self.cache,
            backend.build_metadata([span], tokens_per_block),
            window,
            query_heads=query_heads,
            **options,
        )


def randn(dtype, *shape, seed=0, scale=1.0):
    """Returns normally distributed float32 values that `dtype` holds exactly."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale
    return values.to(dtype).float()


def randn_weight(dtype, outputs, inputs):
    return randn(dtype, outputs, inputs, seed=1, scale=inputs**-0.5)


def random_cos_sin(rows, head_size):
    """Returns rotations by quarter turns.

    These round nothing, so a 16-bit cache holds exactly the keys that the reference has.
    """
    angles = randn(torch.float32, rows, head_size // 2, seed=1, scale=3).round() * torch.pi / 2
    return torch.stack([angles.cos(), angles.sin()], dim=1).round()


def to_activation(kernels, tensor):
    """Returns a copy on the back end's device, in its activation dtype."""
    return tensor.to(kernels.device, kernels.activation_dtype, copy=True)


def assert_close(kernels, actual, expected, case):
    assert actual.dtype == kernels.activation_dtype
    assert actual.is_contiguous()
    tolerance = TOLERANCES[kernels.matmul_dtype]
    torch.testing.assert_close(
        actual.float().cpu(),
        expected,
        rtol=tolerance,
        atol=tolerance,
        msg=lambda details: f"{case}: {details}",
    )


def assert_same_bits(actual, expected, case):
    assert expected.isfinite().all(), case
    assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8)), case


def assert_rows_independent(compute, rows):
    """Asserts batch invariance. `compute` takes a slice, and computes those rows of its inputs."""
    together = compute(slice(0, rows))
    for part in (
        slice(0, 1),
        slice(rows - 1, rows),
        slice(5, 7),
        slice(9, 14),
        slice(20, 37),
        slice(3, rows),
    ):
        assert_same_bits(compute(part), together[part], part)


def compare_linear(kernels, dtype, rows, outputs, inputs):
    """Compares `linear` with the reference, with and without a bias and a residual."""
    x = randn(dtype, rows, inputs)
    weight = randn_weight(dtype, outputs, inputs)
    biases = [None, randn(dtype, outputs, seed=2)]
    residuals = [None, randn(dtype, rows, outputs, seed=3)]
    for bias, residual in itertools.product(biases, residuals):
        has_residual = residual is not None
        case = f"{rows}x{inputs} -> {outputs}, bias {bias is not None}, residual {has_residual}"
        residual_in = to_activation(kernels, residual) if has_residual else None
        actual = kernels.linear(to_activation(kernels, x), kernels.pack(weight, bias), residual_in)
        expected = REFERENCE.linear(x, REFERENCE.pack(weight, bias), residual)
        assert_close(kernels, actual, expected, case)
        if has_residual:
            original = to_activation(kernels, residual)
            assert_same_bits(residual_in, original, f"{case}: the residual was overwritten")


def compare_rms_norm(kernels, dtype, rows, width):
    weight = randn(torch.float32, width, seed=1)
    device_weight = weight.to(kernels.device)
    # Epsilon dominates at the small scale, and squares overflow float16 at the large one.
    for scale in (1e-3, 1, 300):
        x = randn(dtype, rows, width, scale=scale)
        actual = kernels.rms_norm(to_activation(kernels, x), device_weight, 1e-5)
        expected = REFERENCE.rms_norm(x, weight, 1e-5)
        assert_close(kernels, actual, expected, f"{rows}x{width} at scale {scale}")
    residual = randn(dtype, rows, width, seed=2)
    residual_in = to_activation(kernels, residual)
    actual = kernels.rms_norm(to_activation(kernels, x), device_weight, 1e-5, residual_in)
    expected = REFERENCE.rms_norm(x, weight, 1e-5) + residual
    assert_close(kernels, actual, expected, f"{rows}x{width} with a residual")


def compare_attention(kernels, dtype, shape, length):
    """Compares attention with the reference over two steps.

    The first is a prefill. The second mixes a decode, a later prefill chunk and two new prompts.
    """
    lengths = [length, 30, 1, 5]
    tested = PagedSequences(kernels, dtype, shape, lengths)
    reference = PagedSequences(REFERENCE, torch.float32, shape, lengths)
    reference.qkv = tested.qkv
    for chunks in (
        [(0, 0, length - 1), (1, 0, 11)],
        [(2, 0, 1), (1, 11, 30), (0, length - 1, length), (3, 0, 5)],
    ):
        for chunk, actual, expected in zip(
            chunks, tested.step(*chunks), reference.step(*chunks), strict=True
        ):
            assert_close(kernels, actual, expected, f"{shape}, chunk {chunk}")


def compare_linear_batches(kernels, dtype, rows, outputs, inputs):
    """Asserts that `linear` is batch-invariant at this shape."""
    # The activations are not rounded. Products of 16-bit values often sum exactly, which would hide
    # a change of order.
    x = randn(torch.float32, rows, inputs)
    residual = randn(torch.float32, rows, outputs, seed=3)
    matrix = kernels.pack(randn_weight(dtype, outputs, inputs), randn(dtype, outputs, seed=2))

    def linear(part):
        residual_in = to_activation(kernels, residual[part])
        return kernels.linear(to_activation(kernels, x[part]), matrix, residual_in)

    assert_rows_independent(linear, rows)


def compare_chunkings(kernels, dtype, shape, length):
    """Asserts that attention gives the same bits however a sequence is cut into chunks."""

    def run(cuts):
        sequences = PagedSequences(kernels, dtype, shape, [length])
        bounds = itertools.pairwise([0, *cuts, length])
        return torch.cat([sequences.step((0, start, end))[0] for start, end in bounds])

    token_by_token = run(range(1, length))
    for cuts in ([], [1, 3, 32, length - 1], [length // 3, length - 5]):
        assert_same_bits(run(cuts), token_by_token, f"{shape}, cut at {cuts}")


def check_embed_matches_reference(kernels, dtype):
    table = randn(dtype, 131, 40)
    token_ids = torch.tensor([130, 0, 64, 63, 7, 7, 128])
    actual = kernels.embed(token_ids.to(kernels.device), kernels.pack(table))
    assert_same_bits(actual, to_activation(kernels, table[token_ids]), "embedding")
    token_ids[2] = INPUTS_EMBEDS_ID
    inputs_embeds = randn(dtype, 7, 40, seed=1)
    device_ids = token_ids.to(kernels.device)
    x = kernels.embed(device_ids, kernels.pack(table))
    actual = kernels.merge_inputs_embeds(x, 4.0, device_ids, to_activation(kernels, inputs_embeds))
    expected = torch.cat([4 * table[token_ids[:2]], inputs_embeds[2:3], 4 * table[token_ids[3:]]])
    assert_same_bits(actual, to_activation(kernels, expected), "scaled, with inputs_embeds")


def check_linear_matches_reference(kernels, dtype):
    for rows, outputs, inputs in [(1, 1, 1), (1, 128, 64), (7, 33, 17), (67, 131, 150)]:
        compare_linear(kernels, dtype, rows, outputs, inputs)


def check_rms_norm_matches_reference(kernels, dtype):
    for rows, width in [(1, 8), (5, 100), (3, 576), (2, 5000)]:
        compare_rms_norm(kernels, dtype, rows, width)


def check_gated_linear_matches_reference(kernels, dtype):
    # At the large scale, exp overflows for some gates.
    for rows, width, inputs, gate_scale in [
        (1, 1, 1, 1),
        (5, 37, 17, 1),
        (67, 144, 64, 1),
        (3, 256, 1, 64),
    ]:
        x = randn(dtype, rows, inputs)
        weight = randn_weight(dtype, 2 * width, inputs)
        weight[:width] *= gate_scale
        some_bias = randn(dtype, 2 * width, seed=2)
        for bias, gate in [(None, Gate.SILU), (some_bias, Gate.SILU), (some_bias, Gate.GELU)]:
            actual = kernels.linear(to_activation(kernels, x), kernels.pack(weight, bias, gate))
            expected = REFERENCE.linear(x, REFERENCE.pack(weight, bias, gate))
            assert_close(
                kernels, actual, expected, f"{rows}x{inputs} -> {width}, bias {bias is not None}"
            )


def check_rotation_matches_reference(kernels, dtype):
    for rows, head_size, rotary_size in [(1, 8, 8), (5, 80, 80), (3, 128, 128), (2, 80, 20)]:
        qkv = randn(dtype, rows, 10, head_size)
        angles = randn(torch.float32, rows, 1, rotary_size // 2, seed=1, scale=3)
        results = []
        for backend in (kernels, REFERENCE):
            rotated = to_activation(backend, qkv)
            cache = torch.empty(2, 2, 2, 16, head_size, dtype=dtype, device=backend.device)
            cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1).to(backend.device)
            attn_metadata = backend.attention.build_metadata([Span(0, rows, [0])], 16)
            backend.attention.rotate_and_store(rotated, cos_sin, cache, attn_metadata)
            results.append(rotated[:, :6].contiguous())
        assert_close(kernels, *results, f"head size {head_size}")


def check_head_norms_match_pytorch(kernels, dtype):
    """Epsilon is as large as the squares, and the values must be stored as they came."""
    rows = 3
    epsilon = 0.25
    for head_size, rotates in [(24, True), (128, False)]:
        qkv = randn(dtype, rows, 9, head_size, scale=0.5)
        weights = randn(torch.float32, 2, head_size, seed=1, scale=0.5)
        cos_sin = random_cos_sin(rows, head_size) if rotates else None
        head_weights = weights[[0] * 5 + [1] * 2]  # for 5 query heads and 2 key heads
        normed = functional.rms_norm(qkv[:, :7], [head_size], eps=epsilon) * head_weights
        if rotates:
            rotation = torch.complex(*cos_sin.split(1, dim=1))
            rotated = torch.complex(*normed.chunk(2, dim=-1)) * rotation
            normed = torch.cat([rotated.real, rotated.imag], dim=-1)

        actual = to_activation(kernels, qkv)
        cache = torch.zeros(
            2, 2, 2, 16, head_size, dtype=kernels.activation_dtype, device=kernels.device
        )
        norms = HeadNorms(*weights.to(kernels.device), epsilon)
        attn_metadata = kernels.attention.build_metadata([Span(0, rows, [0])], 16)
        kernels.attention.rotate_and_store(
            actual, cos_sin.to(kernels.device) if rotates else None, cache, attn_metadata, norms
        )
        in_slab = torch.from_numpy(kernels.attention.slab_order(16, head_size)[:, :rows]).to(
            kernels.device
        )
        keys, values = (
            cache[0, side].flatten(1)[:, in_slab[side]].transpose(0, 1).contiguous()
            for side in range(2)
        )
        assert_close(
            kernels, torch.cat([actual[:, :5], keys], dim=1), normed, f"head size {head_size}"
        )
        assert_same_bits(values, to_activation(kernels, qkv[:, 7:]).contiguous(), "values")


def check_attention_matches_reference(kernels, dtype):
    for shape, length in [
        (AttentionShape(query_heads=2, kv_heads=2, head_size=8, tokens_per_block=1), 37),
        (AttentionShape(query_heads=7, kv_heads=1, head_size=16, tokens_per_block=5), 37),
        (AttentionShape(query_heads=9, kv_heads=3, head_size=64, tokens_per_block=16), 20),
        (AttentionShape(query_heads=3, kv_heads=1, head_size=80, tokens_per_block=7), 70),
        (AttentionShape(query_heads=2, kv_heads=1, head_size=96, tokens_per_block=100), 37),
        (AttentionShape(query_heads=4, kv_heads=1, head_size=128, tokens_per_block=16), 65),
        (AttentionShape(query_heads=1, kv_heads=1, head_size=256, tokens_per_block=32), 150),
    ]:
        compare_attention(kernels, dtype, shape, length)


def check_scale_soft_cap_and_partial_rotation_match_the_formula(kernels, dtype):
    """Many scores are far past the cap, and only 6 of each head's 16 elements are rotated."""
    rows = 20
    scale = 0.7
    cap = 2.0
    qkv = randn(dtype, rows, 3, 16)
    cos_sin = random_cos_sin(rows, 6)
    queries, keys, values = qkv.clone().unbind(1)
    for heads in (queries, keys):
        rotated = torch.complex(heads[:, :3], heads[:, 3:6]) * torch.complex(*cos_sin.unbind(1))
        heads[:, :6] = torch.cat([rotated.real, rotated.imag], dim=1)
    scores = cap * (scale * queries @ keys.T / cap).tanh()
    expected = (
        scores.masked_fill(torch.ones(rows, rows).triu(1) > 0, -torch.inf).softmax(1) @ values
    )

    backend = kernels.attention
    cache = torch.zeros(3, 2, 1, 16, 16, dtype=dtype, device=kernels.device)
    attn_metadata = backend.build_metadata(
        [Span(0, rows - 1, [1, 0]), Span(rows - 1, 1, [1, 0])], 16
    )
    qkv = to_activation(kernels, qkv)
    backend.rotate_and_store(qkv, cos_sin.to(kernels.device), cache, attn_metadata)
    actual = backend.attend(qkv, cache, attn_metadata, scale=scale, softcap=cap)
    assert_close(kernels, actual, expected, "a prefill and a decode")


def check_windows_match_reference(kernels, dtype):
    for tokens_per_block, window in [
        (16, SlidingWindow(1)),
        (5, SlidingWindow(9, 2)),
        (40, SlidingWindow(21, 17)),
    ]:
        compare_attention(kernels, dtype, AttentionShape(2, 1, 16, tokens_per_block, window), 70)


def check_attention_survives_large_scores(kernels, dtype):
    shape = AttentionShape(query_heads=1, kv_heads=1, head_size=16, tokens_per_block=16)
    for sign in (1, -1):
        sequences = PagedSequences(kernels, dtype, shape, [70])
        # Every score is 256 or -256, out of exp's range. They are equal, so each output is a mean
        # of values.
        queries, keys, values = sequences.qkv[0].unbind(1)
        queries.fill_(8 * sign)
        keys.fill_(8)
        sequences.cos_sin[:, 0] = 1
        sequences.cos_sin[:, 1] = 0
        means = values.cumsum(0) / torch.arange(1, 71)[:, None]
        assert_close(kernels, sequences.step((0, 0, 70))[0], means, f"scores of {256 * sign}")


def check_linear_is_batch_invariant(kernels, dtype):
    compare_linear_batches(kernels, dtype, rows=70, outputs=131, inputs=300)


def check_rms_norm_is_batch_invariant(kernels, dtype):
    x = randn(dtype, 40, 300)
    weight = randn(torch.float32, 300, seed=1).to(kernels.device)
    assert_rows_independent(
        lambda part: kernels.rms_norm(to_activation(kernels, x[part]), weight, 1e-5), 40
    )


def check_gated_linear_is_batch_invariant(kernels, dtype):
    x = randn(torch.float32, 70, 300)
    matrix = kernels.pack(randn_weight(dtype, 2 * 75, 300), gate=Gate.SILU)
    assert_rows_independent(
        lambda part: kernels.linear(to_activation(kernels, x[part]), matrix), 70
    )


def check_attention_ignores_neighbours(kernels, dtype):
    shape = AttentionShape(query_heads=6, kv_heads=2, head_size=16, tokens_per_block=4)
    alone, together = (PagedSequences(kernels, dtype, shape, [70, 9, 21]) for _ in range(2))
    for chunks in ([(1, 0, 8), (0, 0, 69)], [(0, 69, 70), (2, 0, 21), (1, 8, 9)]):
        for chunk, among_others in zip(chunks, together.step(*chunks), strict=True):
            assert_same_bits(among_others, alone.step(chunk)[0], f"chunk {chunk}")


def check_attention_ignores_chunking(kernels, dtype):
    shape = AttentionShape(query_heads=3, kv_heads=1, head_size=24, tokens_per_block=5)
    compare_chunkings(kernels, dtype, shape, length=75)


def check_windows_ignore_chunking_block_size_and_what_they_hide(kernels, dtype):
    window = SlidingWindow(19, 3)
    length = 75
    unchunked = PagedSequences(kernels, dtype, AttentionShape(2, 1, 16, 5, window), [length])
    expected = unchunked.step((0, 0, length))[0]
    sequences = PagedSequences(kernels, dtype, AttentionShape(2, 1, 16, 32, window), [length])
    offsets = torch.from_numpy(kernels.attention.slab_order(32, 16)).to(kernels.device)
    for start, end in itertools.pairwise([0, 1, 21, 22, 23, 40, 41, 70, 71, length]):
        for position, side in itertools.product(window.hidden_from(start), range(2)):
            slab = sequences.cache[sequences.tables[0][position // 32], side, 0].view(-1)
            slab[offsets[side, position % 32]] = torch.nan
        actual = sequences.step((0, start, end))[0]
        assert_same_bits(actual, expected[start:end], f"from {start} to {end}")


class LoraLinearCase:
    """A fused linear layer with three LoRA slots, each of which held NaN before its adapter.

    Slot 0 has ranks 5 and 20, slot 1 leaves the first projection alone, and slot 2 is empty.
    """

    def __init__(self, kernels, dtype, inputs, outputs, gate=Gate.NONE):
        def pair(projection, rank):
            lora_a = randn(dtype, rank, inputs, seed=10 * projection + rank, scale=inputs**-0.5)
            b_scale = 0.5 * rank**-0.5
            lora_b = randn(dtype, outputs[projection], rank, seed=projection + rank, scale=b_scale)
            return lora_a, lora_b

        self.kernels = kernels
        self.gate = gate
        self.x = randn(dtype, 50, inputs)
        self.weight = randn_weight(dtype, sum(outputs), inputs)
        projections = range(len(outputs))
        self.pairs = [
            [pair(0, 5), pair(1, 20), *(None for _ in projections[2:])],
            [None, *(pair(projection, 16) for projection in projections[1:])],
            [None for _ in projections],
        ]
        self.matrix = kernels.pack(self.weight, gate=gate)
        self.bank = kernels.new_lora_bank(LoraCapacity(3, 20), inputs, outputs)
        self._outputs = outputs
        full_pairs = [pair(projection, 20) for projection in projections]
        nan_pairs = [(lora_a * torch.nan, lora_b * torch.nan) for lora_a, lora_b in full_pairs]
        for slot, pairs in enumerate(self.pairs):
            self.bank.fill(slot, nan_pairs)
            self.bank.fill(slot, pairs)

    def compute(self, *runs):
        """Computes a batch of (LoRA slot, first row, end row) runs. Returns an output for each."""
        spans = [Span(0, end - first, range(4), slot) for slot, first, end in runs]
        attn_metadata = self.kernels.attention.build_metadata(spans, 16)
        x = to_activation(self.kernels, torch.cat([self.x[first:end] for _, first, end in runs]))
        output = self.kernels.linear(x, self.matrix, None, (self.bank, attn_metadata))
        return output.split([span.length for span in spans])

    def with_merged_weights(self, slot, first, end):
        """Returns the reference's output for one run, with `B @ A` merged into the weight."""
        weight = self.weight.clone()
        if slot != NO_LORA:
            for rows, pair in zip(weight.split(self._outputs), self.pairs[slot], strict=True):
                if pair:
                    rows += pair[1] @ pair[0]
        return REFERENCE.linear(self.x[first:end], REFERENCE.pack(weight, gate=self.gate))


LORA_RUNS = [
    (1, 0, 1),
    (0, 1, 36),
    (NO_LORA, 36, 39),
    (2, 39, 41),
    (0, 41, 42),
    (NO_LORA, 42, 43),
    (1, 43, 50),
]


def check_loras_match_merged_weights(kernels, dtype):
    for shape in (1100, [140, 24, 24]), (70, [75, 75], Gate.SILU):
        layer = LoraLinearCase(kernels, dtype, *shape)
        for run, actual in zip(LORA_RUNS, layer.compute(*LORA_RUNS), strict=True):
            expected = layer.with_merged_weights(*run)
            # The tolerance is looser because 16-bit activations are rounded once more between A and
            # B, and a gate multiplies two such errors.
            assert_close(kernels, actual.contiguous() / 4, expected / 4, f"{shape}, {run}")


def check_loras_ignore_neighbours_and_chunking(kernels, dtype):
    layer = LoraLinearCase(kernels, dtype, 70, [75, 75], Gate.SILU)
    together = torch.cat(layer.compute(*LORA_RUNS))
    for run in (1, 0, 1), (0, 1, 2), (0, 30, 36), (0, 35, 36), (1, 45, 50):
        assert_same_bits(layer.compute(run)[0], together[run[1] : run[2]], run)
    without_loras = kernels.linear(to_activation(kernels, layer.x[36:41]), layer.matrix)
    assert_same_bits(together[36:41], without_loras, "no adapter")


ACCURACY_CHECKS = [
    check_embed_matches_reference,
    check_linear_matches_reference,
    check_rms_norm_matches_reference,
    check_gated_linear_matches_reference,
    check_loras_match_merged_weights,
    check_rotation_matches_reference,
    check_head_norms_match_pytorch,
    check_attention_matches_reference,
    check_scale_soft_cap_and_partial_rotation_match_the_formula,
    check_windows_match_reference,
    check_attention_survives_large_scores,
]
INVARIANCE_CHECKS = [
    check_linear_is_batch_invariant,
    check_rms_norm_is_batch_invariant,
    check_gated_linear_is_batch_invariant,
    check_loras_ignore_neighbours_and_chunking,
    check_attention_ignores_neighbours,
    check_attention_ignores_chunking,
    check_windows_ignore_chunking_block_size_and_what_they_hide,
]
CHECKS = ACCURACY_CHECKS + INVARIANCE_CHECKS
