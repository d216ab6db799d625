"""Kernel checks for encoders, encoder-decoder models and draft trees. See kernel_checks.py."""

import itertools
import random
from functools import partial

import torch
from torch.nn import functional

from baton.messages import SlidingWindow
from model_engine.kernels.activation import Activation
from model_engine.kernels.attention_backend import Span
from tests.support.kernel_checks import (
    AttentionShape,
    PagedSequences,
    assert_close,
    assert_rows_independent,
    assert_same_bits,
    randn,
    randn_weight,
    to_activation,
)


def naive_attention(qkv, shape, rows, is_visible, bias=None):
    """Returns attention for some `rows` of one whole sequence, computed in float64.

    `is_visible` takes a column of query positions and a row of key positions, and returns the mask.
    """
    head_counts = [shape.query_heads, shape.kv_heads, shape.kv_heads]
    queries, keys, values = qkv.double().split(head_counts, dim=1)
    group_size = shape.query_heads // shape.kv_heads
    keys = keys.repeat_interleave(group_size, dim=1)
    values = values.repeat_interleave(group_size, dim=1)
    scores = torch.einsum("qhd,khd->hqk", queries[rows], keys) / shape.head_size**0.5
    query_positions = torch.arange(len(qkv))[rows, None]
    key_positions = torch.arange(len(qkv))[None, :]
    if bias is not None:
        max_distance = bias.shape[1] // 2
        distances = (key_positions - query_positions).clamp(-max_distance, max_distance)
        scores += bias[:, max_distance + distances]
    mask = is_visible(query_positions, key_positions)
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1).nan_to_num()
    return torch.einsum("hqk,khd->qhd", weights, values).flatten(1).float()


def _encoder_mask(num_encoded, query_positions, key_positions):
    return key_positions < num_encoded


def _decoder_mask(num_encoded, query_positions, key_positions):
    return (num_encoded <= key_positions) & (key_positions <= query_positions)


class EncodedSequences(PagedSequences):
    """Paged sequences that start with encoder slots, whose KV is stored at once. There is no RoPE.

    `sizes` has each sequence's (length, number of encoder slots). With a `max_distance`, attention
    has a random relative position bias.
    """

    def __init__(self, kernels, dtype, shape, sizes, max_distance=None):
        super().__init__(kernels, dtype, shape, [length for length, _ in sizes])
        self.num_encoded = [count for _, count in sizes]
        self.bias = None
        self._device_bias = None
        if max_distance is not None:
            self.bias = randn(torch.float32, shape.query_heads, 2 * max_distance + 1, seed=5)
            self._device_bias = self.bias.to(kernels.device)
        chunks = [(sequence, 0, count) for sequence, count in enumerate(self.num_encoded) if count]
        if chunks:
            qkv, attn_metadata, _ = self._build_batch(chunks)
            kv = qkv[:, shape.query_heads :].contiguous()
            kernels.attention.rotate_and_store(kv, None, self.cache, attn_metadata)

    def step(self, *chunks):
        qkv, attn_metadata, lengths = self._build_batch(chunks)
        self.kernels.attention.rotate_and_store(qkv, None, self.cache, attn_metadata)
        window = self.shape.window
        output = self.kernels.attention.attend(
            qkv, self.cache, attn_metadata, window, self._device_bias
        )
        return output.split(lengths)

    def attend_encoded(self, *chunks, queries_only=False):
        qkv, attn_metadata, lengths = self._build_batch(chunks)
        heads = self.shape.query_heads
        qkv = qkv[:, :heads].contiguous() if queries_only else qkv
        bias = self._device_bias
        output = self.kernels.attention.attend_encoded(qkv, heads, self.cache, attn_metadata, bias)
        return output.split(lengths)

    def _build_batch(self, chunks):
        """Returns the qkv, metadata and lengths of (sequence, start, end, *tree slots) chunks."""
        spans = [
            Span(
                start,
                end - start,
                self.tables[sequence],
                num_encoded=self.num_encoded[sequence],
                tree_slots=tuple(tree_slots),
            )
            for sequence, start, end, *tree_slots in chunks
        ]
        qkv = torch.cat([self.qkv[sequence][start:end] for sequence, start, end, *_ in chunks])
        attn_metadata = self.kernels.attention.build_metadata(spans, self.shape.tokens_per_block)
        return to_activation(self.kernels, qkv), attn_metadata, [span.length for span in spans]


def check_activations_match_pytorch(kernels, dtype):
    functions = {
        Activation.NONE: torch.clone,
        Activation.RELU: functional.relu,
        Activation.GELU: functional.gelu,
        Activation.RELU2: lambda y: (y > 0) * y * y,
    }
    for (rows, outputs, inputs), activation in itertools.product(
        [(3, 1, 240), (29, 70, 24)], Activation
    ):
        x = randn(dtype, rows, inputs, scale=2)
        residual = randn(dtype, rows, outputs, seed=3)
        weight = randn_weight(dtype, outputs, inputs)
        bias = randn(dtype, outputs, seed=2)
        matrix = kernels.pack(weight, bias, activation=activation)
        actual = kernels.linear(to_activation(kernels, x), matrix, to_activation(kernels, residual))
        expected = functions[activation](x @ weight.T + bias) + residual
        assert_close(kernels, actual, expected, f"{outputs}, {activation}")


def check_gelu_is_the_exact_form(kernels, dtype):
    x = torch.cat([torch.linspace(-9, 9, 1020), torch.tensor([-1e4, -100, 100, 1e4])]).view(-1, 32)
    x = x.to(kernels.matmul_dtype).to(kernels.activation_dtype)
    actual = kernels.linear(
        to_activation(kernels, x), kernels.pack(torch.eye(32), activation=Activation.GELU)
    ).cpu()
    rounding = torch.finfo(x.dtype).eps
    torch.testing.assert_close(
        actual.double(), functional.gelu(x.double()), rtol=rounding, atol=1e-6
    )


def check_layer_norm_and_add_match_pytorch(kernels, dtype):
    for rows, width, scale, offset in [(1, 8, 1e-3, 0), (5, 100, 1, 30), (3, 384, 300, 0)]:
        x = (randn(dtype, rows, width, scale=scale) + offset).to(dtype).float()
        weight, bias = randn(torch.float32, 2, width, seed=1)
        actual = kernels.layer_norm(
            to_activation(kernels, x), weight.to(kernels.device), bias.to(kernels.device), 1e-5
        )
        expected = functional.layer_norm(x.double(), [width], weight.double(), bias.double(), 1e-5)
        assert_close(kernels, actual, expected.float(), f"{rows}x{width}")
        first = to_activation(kernels, x)
        second = to_activation(kernels, expected)
        total = first + second
        assert_same_bits(kernels.add(first, second), total, "a sum")
        assert_same_bits(kernels.add(first, second, 0.5), first + second / 2, "a scaled sum")
        assert_same_bits(first, to_activation(kernels, x), "an operand was overwritten")


def check_layer_norm_and_activations_are_batch_invariant(kernels, dtype):
    x = randn(torch.float32, 40, 100)
    weight, bias = randn(torch.float32, 2, 100, seed=1).to(kernels.device)
    matrix = kernels.pack(randn_weight(dtype, 40, 100), activation=Activation.GELU)
    assert_rows_independent(
        lambda part: kernels.layer_norm(to_activation(kernels, x[part]), weight, bias, 1e-5), 40
    )
    assert_rows_independent(
        lambda part: kernels.linear(to_activation(kernels, x[part]), matrix), 40
    )


def check_encoded_attention_matches_pytorch(kernels, dtype):
    """Covers a whole encoder input, part of one, a decoder's rows, and no encoder slots at all."""
    sizes = [(70, 70), (37, 37), (30, 21), (4, 0)]
    chunks = [(0, 0, 70), (1, 2, 3), (2, 21, 30), (3, 0, 3), (3, 3, 4)]
    for shape, max_distance, queries_only in [
        (AttentionShape(2, 2, 32, 16), 20, False),
        (AttentionShape(2, 1, 24, 5), None, True),
    ]:
        sequences = EncodedSequences(kernels, dtype, shape, sizes, max_distance)
        outputs = sequences.attend_encoded(*chunks, queries_only=queries_only)
        for (sequence, *rows), actual in zip(chunks, outputs, strict=True):
            mask = partial(_encoder_mask, sequences.num_encoded[sequence])
            qkv = sequences.qkv[sequence]
            expected = naive_attention(qkv, shape, slice(*rows), mask, sequences.bias)
            assert_close(kernels, actual, expected, f"{shape}, rows {rows} of sequence {sequence}")


def check_attention_after_encoder_slots_matches_pytorch(kernels, dtype):
    sizes = [(110, 75), (30, 0), (18, 16)]
    for shape, max_distance in [
        (AttentionShape(1, 1, 32, 16), 20),
        (AttentionShape(2, 1, 24, 5), 3),
    ]:
        sequences = EncodedSequences(kernels, dtype, shape, sizes, max_distance)
        for chunks in [(0, 75, 109), (2, 16, 17)], [(0, 109, 110), (1, 0, 30), (2, 17, 18)]:
            for (sequence, *rows), actual in zip(chunks, sequences.step(*chunks), strict=True):
                mask = partial(_decoder_mask, sequences.num_encoded[sequence])
                qkv = sequences.qkv[sequence]
                expected = naive_attention(qkv, shape, slice(*rows), mask, sequences.bias)
                case = f"{shape}, rows {rows} of sequence {sequence}"
                assert_close(kernels, actual, expected, case)


def check_encoder_slots_ignore_chunking_neighbours_and_block_size(kernels, dtype):
    sizes = [(100, 37), (9, 9)]
    whole = EncodedSequences(kernels, dtype, AttentionShape(1, 1, 16, 16), sizes, max_distance=20)
    chunked = EncodedSequences(kernels, dtype, AttentionShape(1, 1, 16, 5), sizes, max_distance=20)
    causal = whole.step((0, 37, 100))[0]
    encoded = whole.attend_encoded((0, 0, 100))[0]
    for start, end in itertools.pairwise([37, 38, 41, 99, 100]):
        actual = chunked.step((0, start, end))[0]
        assert_same_bits(actual, causal[start - 37 : end - 37], f"causal, from {start}")
        _, actual = chunked.attend_encoded((1, 0, 9), (0, start - 20, end), queries_only=True)
        assert_same_bits(actual, encoded[start - 20 : end], f"encoded, from {start}")
    assert_same_bits(chunked.attend_encoded((0, 5, 6))[0], encoded[5:6], "one row")


def check_tree_slots_change_no_bit(kernels, dtype):
    """Runs three spans in one step, each of which reads the KV that the earlier ones write.

    Their tree slots are scattered among slots that hold NaN.
    """
    for block_size, window, num_encoded, max_distance, length, num_tree_slots in [
        (16, None, 0, None, 70, 9),
        (5, None, 19, 3, 40, 21),
        (16, SlidingWindow(4, 2), 0, None, 40, 9),
        (16, SlidingWindow(30, 3), 0, None, 64, 64),
    ]:
        shape = AttentionShape(2, 1, 16, block_size, window)
        tree_start = length - num_tree_slots
        sizes = [(length + 20, num_encoded)]
        plain = EncodedSequences(kernels, dtype, shape, sizes, max_distance)
        tree = EncodedSequences(kernels, dtype, shape, sizes, max_distance)
        expected = plain.step((0, num_encoded, length))[0][tree_start - num_encoded :]
        if tree_start > num_encoded:
            tree.step((0, num_encoded, tree_start))
        tree_slots = random.Random(0).sample(range(tree_start, length + 20), num_tree_slots)
        bounds = itertools.pairwise([tree_start, length - 4, length - 3, length])
        chunks = [(0, start, end, *tree_slots[: end - tree_start]) for start, end in bounds]
        actual = torch.cat(tree.step(*chunks[::-1])[::-1])
        assert_same_bits(actual, expected, f"{shape}, {num_tree_slots} tree slots")

        blocks = torch.tensor(tree.tables[0], device=kernels.device)
        offsets = torch.from_numpy(kernels.attention.slab_order(block_size, 16)[0, :, 0]).to(
            kernels.device
        )
        first_key_elements = tree.cache[blocks, 0, 0].flatten(1)[:, offsets].flatten()
        written_slots = first_key_elements.isfinite().nonzero().flatten()
        assert written_slots.tolist() == sorted([*range(tree_start), *tree_slots])


ENCODER_ACCURACY_CHECKS = [
    check_activations_match_pytorch,
    check_gelu_is_the_exact_form,
    check_layer_norm_and_add_match_pytorch,
    check_encoded_attention_matches_pytorch,
    check_attention_after_encoder_slots_matches_pytorch,
]
ENCODER_INVARIANCE_CHECKS = [
    check_layer_norm_and_activations_are_batch_invariant,
    check_encoder_slots_ignore_chunking_neighbours_and_block_size,
    check_tree_slots_change_no_bit,
]
ENCODER_CHECKS = ENCODER_ACCURACY_CHECKS + ENCODER_INVARIANCE_CHECKS
