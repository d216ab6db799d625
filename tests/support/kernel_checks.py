"""What every kernel back end must do, as functions of `(kernels, dtype)`: the dtype of its weights and cache.

Inputs are rounded to that dtype first, so a back end and the float32 reference start from the same numbers.
"""

import itertools
import random
from typing import NamedTuple

import torch
from torch.nn import functional

from baton.messages import SlidingWindow
from model_engine.kernels.activation import Gate
from model_engine.kernels.interface import INPUTS_EMBEDS_ID, HeadNorms, LoraCapacity, Span
from model_engine.kernels.reference import ReferenceKernels
from model_engine.step_plan import NO_LORA

REFERENCE = ReferenceKernels(torch.float32, torch.device("cpu"))

# By activation dtype, for results of about unit size. TF32 or a 16-bit intermediate would miss the float32 bound.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


class AttentionShape(NamedTuple):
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
            draw(dtype, length, heads, shape.head_size, seed=index)
            for index, length in enumerate(lengths)
        ]
        self.cos_sin = draw_cos_sin(max(lengths), shape.head_size)

        # Each table ends in a block that is reserved but never written.
        counts = [-(-length // shape.tokens_per_block) + 1 for length in lengths]
        shuffled = iter(random.Random(0).sample(range(sum(counts)), sum(counts)))
        self.tables = [list(itertools.islice(shuffled, count)) for count in counts]

        # The last block is in no table, because a back end may read a little past a block.
        cache_shape = (sum(counts) + 1, 2, shape.kv_heads, shape.tokens_per_block, shape.head_size)
        self.cache = torch.full(cache_shape, torch.nan, dtype=dtype, device=kernels.device)

    def step(self, *chunks):
        """Writes and attends to a batch of (sequence, start, end) chunks. Gives one output for each."""
        spans = [Span(start, end - start, self.tables[sequence]) for sequence, start, end in chunks]
        qkv = place(
            self.kernels,
            torch.cat([self.qkv[sequence][start:end] for sequence, start, end in chunks]),
        )
        attn_metadata = self.kernels.build_attn_metadata(spans, self.shape.tokens_per_block)
        cos_sin = torch.cat([self.cos_sin[start:end] for _, start, end in chunks]).to(
            self.kernels.device
        )
        self.kernels.rotate_and_store(qkv, cos_sin, self.cache, attn_metadata)
        return self.kernels.attend(qkv, self.cache, attn_metadata, self.shape.window).split(
            [span.length for span in spans]
        )


def draw(dtype, *shape, seed=0, scale=1.0):
    """Normal float32 values that `dtype` holds exactly."""
    return (
        (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale)
        .to(dtype)
        .float()
    )


def draw_weight(dtype, outputs, inputs):
    return draw(dtype, outputs, inputs, seed=1, scale=inputs**-0.5)


def draw_cos_sin(rows, head_size):
    """Quarter turns, which round nothing, so a 16-bit cache holds the very keys that the reference has."""
    angles = draw(torch.float32, rows, head_size // 2, seed=1, scale=3).round() * torch.pi / 2
    return torch.stack([angles.cos(), angles.sin()], dim=1).round()


def place(kernels, tensor):
    return tensor.to(kernels.device, kernels.activation_dtype, copy=True)


def assert_close(kernels, actual, expected, case):
    assert actual.dtype == kernels.activation_dtype
    assert actual.is_contiguous()
    tolerance = TOLERANCES[kernels.activation_dtype]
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
    """`compute` takes a slice of the rows of its inputs."""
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
    x = draw(dtype, rows, inputs)
    weight = draw_weight(dtype, outputs, inputs)
    biases = [None, draw(dtype, outputs, seed=2)]
    residuals = [None, draw(dtype, rows, outputs, seed=3)]
    for bias, residual in itertools.product(biases, residuals):
        case = f"{rows}x{inputs} -> {outputs}, bias {bias is not None}, residual {residual is not None}"
        placed_residual = None if residual is None else place(kernels, residual)
        actual = kernels.linear(place(kernels, x), kernels.pack(weight, bias), placed_residual)
        assert_close(
            kernels, actual, REFERENCE.linear(x, REFERENCE.pack(weight, bias), residual), case
        )
        if residual is not None:
            assert_same_bits(
                placed_residual, place(kernels, residual), f"{case}: the residual was overwritten"
            )


def compare_rms_norm(kernels, dtype, rows, width):
    weight = draw(torch.float32, width, seed=1)
    # Epsilon dominates at the small scale, and squares overflow float16 at the large one.
    for scale in (1e-3, 1, 300):
        x = draw(dtype, rows, width, scale=scale)
        actual = kernels.rms_norm(place(kernels, x), weight.to(kernels.device), 1e-5)
        assert_close(
            kernels, actual, REFERENCE.rms_norm(x, weight, 1e-5), f"{rows}x{width} at scale {scale}"
        )
    residual = draw(dtype, rows, width, seed=2)
    actual = kernels.rms_norm(
        place(kernels, x), weight.to(kernels.device), 1e-5, place(kernels, residual)
    )
    assert_close(
        kernels,
        actual,
        REFERENCE.rms_norm(x, weight, 1e-5) + residual,
        f"{rows}x{width} with a residual",
    )


def compare_attention(kernels, dtype, shape, length):
    """A prefill step, then one that mixes a decode, a later chunk and two new prompts."""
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
    # Unrounded activations: products of 16-bit values often sum exactly, which would hide a change of order.
    x = draw(torch.float32, rows, inputs)
    residual = draw(torch.float32, rows, outputs, seed=3)
    matrix = kernels.pack(draw_weight(dtype, outputs, inputs), draw(dtype, outputs, seed=2))
    assert_rows_independent(
        lambda part: kernels.linear(
            place(kernels, x[part]), matrix, place(kernels, residual[part])
        ),
        rows,
    )


def compare_chunkings(kernels, dtype, shape, length):
    def run(cuts):
        sequences = PagedSequences(kernels, dtype, shape, [length])
        return torch.cat(
            [
                sequences.step((0, start, end))[0]
                for start, end in itertools.pairwise([0, *cuts, length])
            ]
        )

    token_by_token = run(range(1, length))
    for cuts in ([], [1, 3, 32, length - 1], [length // 3, length - 5]):
        assert_same_bits(run(cuts), token_by_token, f"{shape}, cut at {cuts}")


def check_embed_matches_reference(kernels, dtype):
    table = draw(dtype, 131, 40)
    token_ids = torch.tensor([130, 0, 64, 63, 7, 7, 128])
    actual = kernels.embed(token_ids.to(kernels.device), kernels.pack(table))
    assert_same_bits(actual, place(kernels, table[token_ids]), "embedding")
    token_ids[2] = INPUTS_EMBEDS_ID
    given = draw(dtype, 7, 40, seed=1)
    on_device = token_ids.to(kernels.device)
    actual = kernels.merge_inputs_embeds(
        kernels.embed(on_device, kernels.pack(table)), 4.0, on_device, place(kernels, given)
    )
    expected = torch.cat([4 * table[token_ids[:2]], given[2:3], 4 * table[token_ids[3:]]])
    assert_same_bits(actual, place(kernels, expected), "scaled, with a given row")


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
        x = draw(dtype, rows, inputs)
        weight = draw_weight(dtype, 2 * width, inputs)
        weight[:width] *= gate_scale
        some_bias = draw(dtype, 2 * width, seed=2)
        for bias, gate in [(None, Gate.SILU), (some_bias, Gate.SILU), (some_bias, Gate.GELU)]:
            actual = kernels.linear(place(kernels, x), kernels.pack(weight, bias, gate))
            expected = REFERENCE.linear(x, REFERENCE.pack(weight, bias, gate))
            assert_close(
                kernels, actual, expected, f"{rows}x{inputs} -> {width}, bias {bias is not None}"
            )


def check_rotation_matches_reference(kernels, dtype):
    for rows, head_size in [(1, 8), (5, 80), (3, 128)]:
        qkv = draw(dtype, rows, 10, head_size)
        angles = draw(torch.float32, rows, 1, head_size // 2, seed=1, scale=3)
        results = []
        for each in (kernels, REFERENCE):
            rotated = place(each, qkv)
            cache = torch.empty(2, 2, 2, 16, head_size, dtype=dtype, device=each.device)
            cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1).to(each.device)
            each.rotate_and_store(
                rotated, cos_sin, cache, each.build_attn_metadata([Span(0, rows, [0])], 16)
            )
            results.append(rotated[:, :6].contiguous())
        assert_close(kernels, *results, f"head size {head_size}")


def check_head_norms_match_pytorch(kernels, dtype):
    """Epsilon is as large as the squares, and the values must be stored as they came."""
    rows = 3
    epsilon = 0.25
    for head_size, rotates in [(24, True), (128, False)]:
        qkv = draw(dtype, rows, 9, head_size, scale=0.5)
        weights = draw(torch.float32, 2, head_size, seed=1, scale=0.5)
        cos_sin = draw_cos_sin(rows, head_size) if rotates else None
        normed = (
            functional.rms_norm(qkv[:, :7], [head_size], eps=epsilon) * weights[[0] * 5 + [1] * 2]
        )
        if rotates:
            turned = torch.complex(*normed.chunk(2, dim=-1)) * torch.complex(
                *cos_sin.split(1, dim=1)
            )
            normed = torch.cat([turned.real, turned.imag], dim=-1)

        actual = place(kernels, qkv)
        cache = torch.zeros(
            2, 2, 2, 16, head_size, dtype=kernels.activation_dtype, device=kernels.device
        )
        norms = HeadNorms(*weights.to(kernels.device), epsilon)
        attn_metadata = kernels.build_attn_metadata([Span(0, rows, [0])], 16)
        kernels.rotate_and_store(
            actual, cos_sin.to(kernels.device) if rotates else None, cache, attn_metadata, norms
        )
        in_slab = torch.from_numpy(kernels.slab_order(16, head_size)[:, :rows]).to(kernels.device)
        keys, values = (
            cache[0, side].flatten(1)[:, in_slab[side]].transpose(0, 1).contiguous()
            for side in range(2)
        )
        assert_close(
            kernels, torch.cat([actual[:, :5], keys], dim=1), normed, f"head size {head_size}"
        )
        assert_same_bits(values, place(kernels, qkv[:, 7:]).contiguous(), "values")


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
        # Every score is 256 or -256, out of exp's range. They are equal, so each output is a mean of values.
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
    x = draw(dtype, 40, 300)
    weight = draw(torch.float32, 300, seed=1).to(kernels.device)
    assert_rows_independent(
        lambda part: kernels.rms_norm(place(kernels, x[part]), weight, 1e-5), 40
    )


def check_gated_linear_is_batch_invariant(kernels, dtype):
    x = draw(torch.float32, 70, 300)
    matrix = kernels.pack(draw_weight(dtype, 2 * 75, 300), gate=Gate.SILU)
    assert_rows_independent(lambda part: kernels.linear(place(kernels, x[part]), matrix), 70)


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
    whole = PagedSequences(kernels, dtype, AttentionShape(2, 1, 16, 5, window), [length]).step(
        (0, 0, length)
    )[0]
    sequences = PagedSequences(kernels, dtype, AttentionShape(2, 1, 16, 32, window), [length])
    places = torch.from_numpy(kernels.slab_order(32, 16)).to(kernels.device)
    for start, end in itertools.pairwise([0, 1, 21, 22, 23, 40, 41, 70, 71, length]):
        for position, side in itertools.product(window.hidden_from(start), range(2)):
            slab = sequences.cache[sequences.tables[0][position // 32], side, 0].view(-1)
            slab[places[side, position % 32]] = torch.nan
        assert_same_bits(
            sequences.step((0, start, end))[0], whole[start:end], f"from {start} to {end}"
        )


class AdaptedProduct:
    """Slot 0 has ranks 5 and 20, slot 1 lacks a projection, and slot 2 was full but is now empty."""

    def __init__(self, kernels, dtype, inputs, outputs, gate=Gate.NONE):
        def pair(part, rank):
            down = draw(dtype, rank, inputs, seed=10 * part + rank, scale=inputs**-0.5)
            return down, draw(dtype, outputs[part], rank, seed=part + rank, scale=0.5 * rank**-0.5)

        self.kernels = kernels
        self.gate = gate
        self.x = draw(dtype, 50, inputs)
        self.weight = draw_weight(dtype, sum(outputs), inputs)
        rest = [None] * (len(outputs) - 2)
        self.pairs = [
            [pair(0, 5), pair(1, 20), *rest],
            [None, *(pair(at, 16) for at in range(1, len(outputs)))],
        ]
        self.pairs.append([None] * len(outputs))
        self.matrix = kernels.pack(self.weight, gate=gate)
        self.bank = kernels.new_lora_bank(LoraCapacity(3, 20), inputs, outputs)
        self._outputs = outputs
        for slot, pairs in enumerate(self.pairs):
            self.bank.fill(
                slot,
                [tuple(each * torch.nan for each in pair(at, 20)) for at in range(len(outputs))],
            )
            self.bank.fill(slot, pairs)

    def compute(self, *runs):
        """Each run is (slot, first row, end row)."""
        attn_metadata = self.kernels.build_attn_metadata(
            [Span(0, end - first, range(4), slot) for slot, first, end in runs], 16
        )
        x = place(self.kernels, torch.cat([self.x[first:end] for _, first, end in runs]))
        return self.kernels.linear(x, self.matrix, None, (self.bank, attn_metadata)).split(
            [b - a for _, a, b in runs]
        )

    def with_merged_weights(self, slot, first, end):
        weight = self.weight.clone()
        for rows, pair in (
            zip(weight.split(self._outputs), self.pairs[slot], strict=True)
            if slot != NO_LORA
            else ()
        ):
            rows += pair[1] @ pair[0] if pair else 0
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
        product = AdaptedProduct(kernels, dtype, *shape)
        for run, actual in zip(LORA_RUNS, product.compute(*LORA_RUNS), strict=True):
            # 16-bit activations are rounded once more between A and B, and a gate multiplies two such errors.
            assert_close(
                kernels,
                actual.contiguous() / 4,
                product.with_merged_weights(*run) / 4,
                f"{shape}, {run}",
            )


def check_loras_ignore_neighbours_and_chunking(kernels, dtype):
    product = AdaptedProduct(kernels, dtype, 70, [75, 75], Gate.SILU)
    together = torch.cat(product.compute(*LORA_RUNS))
    for run in (1, 0, 1), (0, 1, 2), (0, 30, 36), (0, 35, 36), (1, 45, 50):
        assert_same_bits(product.compute(run)[0], together[run[1] : run[2]], run)
    assert_same_bits(
        together[36:41],
        kernels.linear(place(kernels, product.x[36:41]), product.matrix),
        "no adapter",
    )


ACCURACY_CHECKS = [
    check_embed_matches_reference,
    check_linear_matches_reference,
    check_rms_norm_matches_reference,
    check_gated_linear_matches_reference,
    check_loras_match_merged_weights,
    check_rotation_matches_reference,
    check_head_norms_match_pytorch,
    check_attention_matches_reference,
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
