"""The two orders of rows in which a step's chunks become the model's input."""

import numpy as np

from baton import OutputConfig
from baton.messages import SamplingParams
from model_engine.kernels.interface import INPUTS_EMBEDS_ID
from model_engine.runner.prepare_inputs import prepare_inputs
from model_engine.step_plan import Chunk, ChunkExtras, PromptScoring, SamplingMetadata

GREEDY = SamplingMetadata(SamplingParams())
EMBEDDING = np.array([1, 2], np.float32)
SCORED = ChunkExtras(scoring=PromptScoring([21], OutputConfig(prompt_log_probs=1)))
MULTIMODAL = ChunkExtras(positions=[7, 7, 8], inputs_embeds=[None, EMBEDDING.tobytes(), None])
CHUNKS = [
    Chunk([10, 11, 12], 4, [[0]], GREEDY, extras=MULTIMODAL),
    Chunk([20, 21], 0, [[1]], GREEDY, extras=SCORED),
    Chunk([30], 9, [[2]], GREEDY),
    Chunk([31], 10, [[2]], GREEDY, is_draft=True),
    Chunk([32], 10, [[2]], GREEDY, is_draft=True, tree_slots=(11,)),
]


def starts_and_lengths(model_input):
    return [(span.start, span.length) for span in model_input.spans_by_group[0]]


def test_in_chunk_order_each_chunk_is_a_span():
    model_input = prepare_inputs(CHUNKS, logits_first=False)
    assert model_input.token_ids == [10, INPUTS_EMBEDS_ID, 12, 20, 21, 30, 31, 32]
    assert model_input.compute_positions() == [7, 7, 8, 0, 1, 9, 10, 10]
    assert starts_and_lengths(model_input) == [(4, 3), (0, 2), (9, 1), (10, 1), (10, 1)]
    assert model_input.logits_indices == [2, 4, 5, 6, 7]
    assert model_input.inputs_embeds.tolist() == [[1, 2]]


def test_with_logits_first_a_draft_token_joins_its_parents_span():
    model_input = prepare_inputs(CHUNKS, logits_first=True)
    assert model_input.token_ids == [12, 21, 30, 31, 32, 20, 10, INPUTS_EMBEDS_ID]
    assert model_input.compute_positions() == [8, 1, 9, 10, 10, 0, 7, 7]
    assert starts_and_lengths(model_input) == [(6, 1), (1, 1), (9, 2), (10, 1), (0, 1), (4, 2)]
    assert model_input.logits_indices == [0, 1, 2, 3, 4, 5]
    assert model_input.inputs_embeds.tolist() == [[1, 2]]
