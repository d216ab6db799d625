"""What a kernel back end must do for encoders, their decoders and trees of guesses, against attention written out."""

import itertools
import random

import torch
from torch.nn import functional

from baton.messages import SlidingWindow
from model_engine.kernels.activation import Activation
from model_engine.kernels.interface import Span
from tests.support.kernel_checks import (
    AttentionShape,
    PagedSequences,
    assert_close,
    assert_rows_independent,
    assert_same_bits,
    draw,
    draw_weight,
    place,
)


def plain_attention(qkv, shape, rows, sees, bias=None):
    """Of some `rows` of one whole sequence. `sees` takes a column of query positions and a row of key positions."""
    queries, keys, values = qkv.double().split(
        [shape.query_heads, shape.kv_heads, shape.kv_heads], dim=1
    )
    keys, values = (
        each.repeat_interleave(shape.query_heads // shape.kv_heads, dim=1)
        for each in (keys, values)
    )
    scores = torch.einsum("qhd,khd->hqk", queries[rows], keys) / shape.head_size**0.5
    own = torch.arange(len(qkv))[rows, None]
    other = torch.arange(len(qkv))[None, :]
    if bias is not None:
        window_policy = bias.shape[1] // 2
        scores += bias[:, window_policy + (other - own).clamp(-window_policy, window_policy)]
    weights = scores.masked_fill(~sees(own, other), -torch.inf).softmax(-1).nan_to_num()
    return torch.einsum("hqk,khd->qhd", weights, values).flatten(1).float()


class EncodedSequences(PagedSequences):
    """Each has a length and a number of encoded places, whose keys and values are stored at once. Nothing rotates."""

    def __init__(self, kernels, dtype, shape, sizes, window_policy=None):
        super().__init__(kernels, dtype, shape, [length for length, _ in sizes])
        self.encoded = [count for _, count in sizes]
        self.bias = (
            None
            if window_policy is None
            else draw(torch.float32, shape.query_heads, 2 * window_policy + 1, seed=5)
        )
        self._bias = None if window_policy is None else self.bias.to(kernels.device)
        if chunks := [(sequence, 0, count) for sequence, count in enumerate(self.encoded) if count]:
            qkv, attn_metadata, _ = self._batch(chunks)
            kernels.rotate_and_store(
                qkv[:, shape.query_heads :].contiguous(), None, self.cache, attn_metadata
            )

    def step(self, *chunks):
        qkv, attn_metadata, lengths = self._batch(chunks)
        self.kernels.rotate_and_store(qkv, None, self.cache, attn_metadata)
        return self.kernels.attend(
            qkv, self.cache, attn_metadata, self.shape.window, self._bias
        ).split(lengths)

    def look_at_encoded(self, *chunks, queries_alone=False):
        qkv, attn_metadata, lengths = self._batch(chunks)
        heads = self.shape.query_heads
        qkv = qkv[:, :heads].contiguous() if queries_alone else qkv
        return self.kernels.attend_encoded(qkv, heads, self.cache, attn_metadata, self._bias).split(
            lengths
        )

    def _batch(self, chunks):
        """A chunk is a sequence, a start, an end and perhaps a detour."""
        spans = [
            Span(
                start,
                end - start,
                self.tables[at],
                num_encoded=self.encoded[at],
                tree_slots=tuple(tree_slots),
            )
            for at, start, end, *tree_slots in chunks
        ]
        qkv = place(
            self.kernels, torch.cat([self.qkv[at][start:end] for at, start, end, *_ in chunks])
        )
        return (
            qkv,
            self.kernels.build_attn_metadata(spans, self.shape.tokens_per_block),
            [span.length for span in spans],
        )


def check_activations_match_pytorch(kernels, dtype):
    functions = {
        Activation.NONE: torch.clone,
        Activation.RELU: functional.relu,
        Activation.GELU: functional.gelu,
    }
    for (rows, outputs, inputs), activation in itertools.product(
        [(3, 1, 240), (29, 70, 24)], Activation
    ):
        x = draw(dtype, rows, inputs, scale=2)
        residual = draw(dtype, rows, outputs, seed=3)
        weight = draw_weight(dtype, outputs, inputs)
        bias = draw(dtype, outputs, seed=2)
        matrix = kernels.pack(weight, bias, activation=activation)
        actual = kernels.linear(place(kernels, x), matrix, place(kernels, residual))
        assert_close(
            kernels,
            actual,
            functions[activation](x @ weight.T + bias) + residual,
            f"{outputs}, {activation}",
        )


def check_gelu_is_the_exact_form(kernels, dtype):
    x = torch.cat([torch.linspace(-9, 9, 1020), torch.tensor([-1e4, -100, 100, 1e4])]).view(-1, 32)
    x = x.to(kernels.activation_dtype)
    actual = kernels.linear(
        place(kernels, x), kernels.pack(torch.eye(32), activation=Activation.GELU)
    ).cpu()
    rounding = torch.finfo(x.dtype).eps
    torch.testing.assert_close(
        actual.double(), functional.gelu(x.double()), rtol=rounding, atol=1e-6
    )


def check_layer_norm_and_add_match_pytorch(kernels, dtype):
    for rows, width, scale, offset in [(1, 8, 1e-3, 0), (5, 100, 1, 30), (3, 384, 300, 0)]:
        x = (draw(dtype, rows, width, scale=scale) + offset).to(dtype).float()
        weight, bias = draw(torch.float32, 2, width, seed=1)
        actual = kernels.layer_norm(
            place(kernels, x), weight.to(kernels.device), bias.to(kernels.device), 1e-5
        )
        expected = functional.layer_norm(x.double(), [width], weight.double(), bias.double(), 1e-5)
        assert_close(kernels, actual, expected.float(), f"{rows}x{width}")
        first = place(kernels, x)
        second = place(kernels, expected)
        total = first + second
        assert_same_bits(kernels.add(first, second), total, "a sum")
        assert_same_bits(first, place(kernels, x), "an operand was overwritten")


def check_layer_norm_and_activations_are_batch_invariant(kernels, dtype):
    x = draw(torch.float32, 40, 100)
    weight, bias = draw(torch.float32, 2, 100, seed=1).to(kernels.device)
    matrix = kernels.pack(draw_weight(dtype, 40, 100), activation=Activation.GELU)
    assert_rows_independent(
        lambda part: kernels.layer_norm(place(kernels, x[part]), weight, bias, 1e-5), 40
    )
    assert_rows_independent(lambda part: kernels.linear(place(kernels, x[part]), matrix), 40)


def check_encoded_attention_matches_pytorch(kernels, dtype):
    """An encoder's whole text, a part of another's, decoders' rows, and a sequence with nothing encoded."""
    sizes = [(70, 70), (37, 37), (30, 21), (4, 0)]
    chunks = [(0, 0, 70), (1, 2, 3), (2, 21, 30), (3, 0, 3), (3, 3, 4)]
    for shape, window_policy, alone in [
        (AttentionShape(2, 2, 32, 16), 20, False),
        (AttentionShape(2, 1, 24, 5), None, True),
    ]:
        sequences = EncodedSequences(kernels, dtype, shape, sizes, window_policy)
        for (at, *rows), actual in zip(
            chunks, sequences.look_at_encoded(*chunks, queries_alone=alone), strict=True
        ):
            sees = lambda own, other: other < sizes[at][1]  # noqa: B023, E731
            expected = plain_attention(sequences.qkv[at], shape, slice(*rows), sees, sequences.bias)
            assert_close(kernels, actual, expected, f"{shape}, rows {rows} of sequence {at}")


def check_attention_after_encoded_places_matches_pytorch(kernels, dtype):
    sizes = [(110, 75), (30, 0), (18, 16)]
    for shape, window_policy in [
        (AttentionShape(1, 1, 32, 16), 20),
        (AttentionShape(2, 1, 24, 5), 3),
    ]:
        sequences = EncodedSequences(kernels, dtype, shape, sizes, window_policy)
        for chunks in [(0, 75, 109), (2, 16, 17)], [(0, 109, 110), (1, 0, 30), (2, 17, 18)]:
            for (at, *rows), actual in zip(chunks, sequences.step(*chunks), strict=True):
                sees = lambda own, other: (sizes[at][1] <= other) & (other <= own)  # noqa: B023, E731
                expected = plain_attention(
                    sequences.qkv[at], shape, slice(*rows), sees, sequences.bias
                )
                assert_close(kernels, actual, expected, f"{shape}, rows {rows} of sequence {at}")


def check_encoded_places_ignore_chunking_neighbours_and_block_size(kernels, dtype):
    sizes = [(100, 37), (9, 9)]
    whole, cut = (
        EncodedSequences(kernels, dtype, AttentionShape(1, 1, 16, size), sizes, 20)
        for size in (16, 5)
    )
    own = whole.step((0, 37, 100))[0]
    encoded = whole.look_at_encoded((0, 0, 100))[0]
    for start, end in itertools.pairwise([37, 38, 41, 99, 100]):
        assert_same_bits(
            cut.step((0, start, end))[0], own[start - 37 : end - 37], f"own, from {start}"
        )
        beside_another = cut.look_at_encoded((1, 0, 9), (0, start - 20, end), queries_alone=True)[1]
        assert_same_bits(beside_another, encoded[start - 20 : end], f"encoded, from {start}")
    assert_same_bits(cut.look_at_encoded((0, 5, 6))[0], encoded[5:6], "one row")


def check_detours_change_no_bit(kernels, dtype):
    """Three spans of one step, each reading what the ones before it write, at places all over a NaN-filled stretch."""
    for block_size, window, encoded, window_policy, length, moved in [
        (16, None, 0, None, 70, 9),
        (5, None, 19, 3, 40, 21),
        (16, SlidingWindow(4, 2), 0, None, 40, 9),
        (16, SlidingWindow(30, 3), 0, None, 64, 64),
    ]:
        shape = AttentionShape(2, 1, 16, block_size, window)
        turn = length - moved
        plain, tree = (
            EncodedSequences(kernels, dtype, shape, [(length + 20, encoded)], window_policy)
            for _ in range(2)
        )
        expected = plain.step((0, encoded, length))[0][turn - encoded :]
        if turn > encoded:
            tree.step((0, encoded, turn))
        places = random.Random(0).sample(range(turn, length + 20), moved)
        cuts = itertools.pairwise([turn, length - 4, length - 3, length])
        chunks = [(0, start, end, *places[: end - turn]) for start, end in cuts]
        assert_same_bits(
            torch.cat(tree.step(*chunks[::-1])[::-1]), expected, f"{shape}, {moved} places moved"
        )
        stored_at = torch.tensor(tree.tables[0], device=kernels.device)
        in_order = torch.from_numpy(kernels.slab_order(block_size, 16)[0, :, 0]).to(kernels.device)
        written = (
            tree.cache[stored_at, 0, 0]
            .flatten(1)[:, in_order]
            .flatten()
            .isfinite()
            .nonzero()
            .flatten()
        )
        assert written.tolist() == sorted([*range(turn), *places])


ENCODER_ACCURACY_CHECKS = [
    check_activations_match_pytorch,
    check_gelu_is_the_exact_form,
    check_layer_norm_and_add_match_pytorch,
    check_encoded_attention_matches_pytorch,
    check_attention_after_encoded_places_matches_pytorch,
]
ENCODER_INVARIANCE_CHECKS = [
    check_layer_norm_and_activations_are_batch_invariant,
    check_encoded_places_ignore_chunking_neighbours_and_block_size,
    check_detours_change_no_bit,
]
ENCODER_CHECKS = ENCODER_ACCURACY_CHECKS + ENCODER_INVARIANCE_CHECKS
