"""Latent attention: the reference against the definition, and the CPU against the reference."""

import pytest
import torch
from torch.nn import functional

from model_engine.kernels.attention_backend import Span
from model_engine.kernels.cpu.backend import CpuKernels
from model_engine.kernels.interface import ModelInput
from model_engine.kernels.latent_backend import LatentCache, LatentKeys
from tests.support import latent_checks
from tests.support.kernel_checks import REFERENCE, assert_close, assert_same_bits, randn
from tests.support.latent_checks import LATENT_CHECKS, SMALL_SHAPES, LatentSequences

F32 = torch.float32


def test_the_reference_is_expanded_attention_with_its_projections_absorbed():
    rows, heads, rank, head_size, rope_size = 13, 3, 10, 6, 4
    latent = randn(F32, rows, rank)
    rope_keys = randn(F32, rows, rope_size, seed=1)
    queries = randn(F32, heads, rows, head_size + rope_size, seed=2)
    up_keys, up_values = randn(F32, 2, heads, rank, head_size, seed=3, scale=rank**-0.5)
    keys = torch.cat([latent @ up_keys, rope_keys.expand(heads, -1, -1)], dim=2)
    expected = functional.scaled_dot_product_attention(
        queries.double(), keys.double(), (latent @ up_values).double(), is_causal=True, scale=0.3
    )

    attn_metadata = REFERENCE.attention.build_metadata([Span(0, rows, [3, 0, 2, 1])], 4)
    cache = LatentCache(torch.full((4, 1, 1, 4, rank + rope_size), torch.nan), attn_metadata)
    REFERENCE.latent.store(latent, rope_keys, cache)
    absorbed = torch.cat([queries[..., :head_size] @ up_keys.mT, queries[..., head_size:]], dim=2)
    attended = REFERENCE.latent.attend(absorbed.transpose(0, 1), [LatentKeys(cache)], rank, 0.3)
    assert_close(REFERENCE, attended.transpose(0, 1) @ up_values, expected.float(), "absorbed")


@pytest.mark.parametrize("shape", SMALL_SHAPES)
def test_the_reference_attends_to_the_entries_that_a_row_sees(shape):
    sequences = LatentSequences(REFERENCE, F32, shape, [60])
    (actual,) = sequences.step((0, 0, 60))
    for row in range(60):
        tokens = list(range(shape.tokens_per_entry - 1, row + 1, shape.tokens_per_entry))
        if shape.top_k:
            products = sequences.index_queries[row] @ sequences.index_keys.T
            scores = (sequences.head_weights[row] @ products.relu()).tolist()
            tokens = sorted(tokens, key=scores.__getitem__, reverse=True)[: shape.top_k]
        in_window = sequences.window_entries[max(0, row + 1 - (shape.window or 0)) : row + 1]
        entries = torch.cat([in_window, sequences.entries[tokens]]).double()
        weights = (sequences.queries[row].double() @ entries.T / shape.size**0.5).exp()
        totals = weights.sum(1) + (sequences.sinks.exp() if shape.has_sinks else 0)
        expected = weights @ entries[:, : shape.value_size] / totals[:, None]
        assert_close(REFERENCE, actual[row], expected.float(), row)


def test_the_reference_pools_groups():
    latent_checks.check_compress(REFERENCE, F32)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, F32], ids=str)
@pytest.mark.parametrize("check", LATENT_CHECKS, ids=lambda check: check.__name__)
def test_cpu_kernels(check, dtype):
    check(CpuKernels(dtype, threads=2, may_use_dot_products=False), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("heads", [6, 72])
def test_large_steps_have_wider_jobs_and_the_same_bits(heads):
    shape = latent_checks.DENSE._replace(heads=heads, size=120, value_size=104)
    kernels = CpuKernels(F32, threads=2)
    latent_checks.compare_attention(kernels, F32, shape)
    latent_checks.compare_batches(kernels, F32, shape, context=200, num_rows=180)


@pytest.mark.slow
def test_a_replayed_step_has_the_bits_of_an_eager_one():
    kernels = CpuKernels(F32, threads=2)
    latent = kernels.latent
    embeddings = randn(F32, 50, 32)
    position_bias = randn(F32, 2, 16, seed=1)

    def new_forward():
        token_blocks = torch.full((12, 1, 1, 4, 32), torch.nan)
        entry_blocks = torch.full((12, 1, 1, 2, 8), torch.nan)

        def forward(token_ids, positions, inputs_embeds, attn_metadatas, num_logits):
            x = embeddings[token_ids]
            tokens = LatentCache(token_blocks, attn_metadatas[0])
            entries = LatentCache(entry_blocks, attn_metadatas[0], tokens_per_entry=2)
            latent.store(x, None, tokens)
            latent.store(latent.compress(tokens, position_bias, overlaps=True), None, entries)
            queries = x.view(-1, 4, 8)
            selected = latent.select_top_k(queries, x[:, :4].contiguous(), entries, top_k=4)
            keys = [LatentKeys(entries, selected=selected)]
            return latent.attend(queries, keys, 8, 0.5).flatten(1)[:num_logits]

        return forward

    replay = kernels.replayer(new_forward(), tokens_per_block=4, hidden_size=32)
    forward = new_forward()
    # The first span's rows are those whose logits are needed.
    for first, rest in [((5, 1), (0, 5)), ((17, 2), (6, 11)), ((20, 1), (19, 1))]:
        spans = [Span(*first, range(12)), Span(*rest, range(12))]
        token_ids = [position for span in spans for position in span.row_slots()]
        actual = replay(ModelInput(token_ids, [spans], list(range(first[1])), None, None))
        attn_metadata = kernels.attention.build_metadata(spans, tokens_per_block=4)
        expected = forward(torch.tensor(token_ids), None, None, [attn_metadata], first[1])
        assert_same_bits(actual, expected, spans)
