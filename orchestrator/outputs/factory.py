"""Equips a validated request with the decoding history and the output processor that suit it."""

from functools import partial

from baton.messages import TokenizedRequest
from baton.request import Request
from orchestrator.dispatch.decoding_history import (
    BeamHistory,
    DecodingHistory,
    PoolingHistory,
    SamplingHistory,
)
from orchestrator.dispatch.request_state import NewRequest
from orchestrator.dispatch.routing.hashed_prompt import HashedPrompt
from orchestrator.outputs.beams import BeamOutputProcessor
from orchestrator.outputs.output_processor import OutputProcessor
from orchestrator.outputs.pooling import PoolingOutputProcessor
from orchestrator.outputs.sampling import SamplingOutputProcessor
from orchestrator.outputs.sequence_output import SequenceOutput, SequenceOutputFactory


def build_new_request(
    request: Request,
    tokenized: TokenizedRequest,
    new_sequence_output: SequenceOutputFactory | None = None,
    bulk_bytes: int = 0,
) -> NewRequest:
    """Builds what `Dispatcher.submit` takes. With no `new_sequence_output` there is no text."""
    new_sequence_output = new_sequence_output or partial(SequenceOutput, request, tokenized)
    history: DecodingHistory
    processor: OutputProcessor
    if tokenized.pooling:
        history = PoolingHistory(tokenized)
        processor = PoolingOutputProcessor(request, tokenized, history)
    elif tokenized.beam_settings:
        num_returned = request.sampling.num_return_sequences or tokenized.num_sequences
        history = BeamHistory(tokenized, num_returned)
        processor = BeamOutputProcessor(request, tokenized, history, new_sequence_output)
    else:
        history = SamplingHistory(tokenized)
        processor = SamplingOutputProcessor(request, tokenized, history, new_sequence_output)
    return NewRequest(
        request=request,
        tokenized=tokenized,
        prompt=HashedPrompt(tokenized),
        history=history,
        output_sink=processor,
        bulk_bytes=bulk_bytes,
    )
