"""Converts a Response to and from protobuf. This runs for every streamed token.

Result and LogProb are copied field by field, as is a Beam on receipt, so a new field of those must
be added here. The fields of the other classes are copied by reflection.
"""

from typing import Any

from baton.protobuf.fields import context_params_from_proto, message_to_dict, token_lists_to_proto
from baton.response import (
    Beam,
    Embeddings,
    FinishReason,
    Logits,
    LogProb,
    Response,
    Result,
    Timings,
    ToolCall,
    Usage,
)
from baton.v1 import baton_pb2 as pb


def response_to_proto(response: Response) -> pb.Response:
    result = _result_to_proto(response.result) if response.result else None
    values: dict[str, Any] = vars(response) | {"result": result}
    return pb.Response(**values)


def response_from_proto(message: pb.Response) -> Response:
    values = message_to_dict(message)
    values["result"] = _result_from_proto(message.result) if message.HasField("result") else None
    return Response(**values)


def _result_to_proto(result: Result) -> pb.Result:
    stop = result.stop_reason
    params = result.context_phase_params
    message = pb.Result(
        output_token_ids=token_lists_to_proto(result.output_token_ids),
        text=result.text,
        is_final=result.is_final,
        finish_reason=_reason_to_proto(result.finish_reason),
        stop_string=stop if isinstance(stop, str) else None,
        stop_word=pb.TokenIds(ids=stop) if isinstance(stop, list) else None,
        context_phase_params=vars(params) if params else None,
        usage=vars(result.usage) if result.usage else None,
        timings=vars(result.timings) if result.timings else None,
        sequence_index=result.sequence_index,
        is_sequence_final=result.is_sequence_final,
        decoding_iterations=result.decoding_iterations,
        reasoning=result.reasoning,
        cum_log_probs=result.cum_log_probs or None,
        context_logits=None if result.context_logits is None else vars(result.context_logits),
        embeddings=None if result.embeddings is None else vars(result.embeddings),
    )
    for beam in result.beams:
        message.beams.add(**vars(beam) | {"finish_reason": _reason_to_proto(beam.finish_reason)})
    for call in result.tool_calls:
        message.tool_calls.add(**vars(call))
    for log_probs in result.log_probs:
        message.log_probs.add(tokens=map(_log_prob_to_proto, log_probs))
    for logits in result.generation_logits:
        message.generation_logits.add(**vars(logits))
    for log_prob in result.prompt_log_probs:
        message.prompt_log_probs.append(_log_prob_to_proto(log_prob))
    return message


def _result_from_proto(message: pb.Result) -> Result:
    context_logits = None
    if message.HasField("context_logits"):
        context_logits = Logits(**message_to_dict(message.context_logits))
    embeddings = None
    if message.HasField("embeddings"):
        embeddings = Embeddings(**message_to_dict(message.embeddings))
    return Result(
        output_token_ids=[list(beam.ids) for beam in message.output_token_ids],
        text=message.text,
        is_final=message.is_final,
        finish_reason=_reason_from_proto(message.finish_reason),
        stop_reason=message.stop_string or list(message.stop_word.ids) or None,
        context_phase_params=context_params_from_proto(message),
        usage=Usage(**message_to_dict(message.usage)) if message.HasField("usage") else None,
        timings=Timings(**message_to_dict(message.timings))
        if message.HasField("timings")
        else None,
        sequence_index=message.sequence_index,
        is_sequence_final=message.is_sequence_final,
        decoding_iterations=message.decoding_iterations,
        beams=list(map(_beam_from_proto, message.beams)),
        reasoning=message.reasoning,
        tool_calls=[ToolCall(**message_to_dict(call)) for call in message.tool_calls],
        log_probs=[list(map(_log_prob_from_proto, beam.tokens)) for beam in message.log_probs],
        cum_log_probs=list(message.cum_log_probs),
        generation_logits=[
            Logits(**message_to_dict(logits)) for logits in message.generation_logits
        ],
        prompt_log_probs=list(map(_log_prob_from_proto, message.prompt_log_probs)),
        context_logits=context_logits,
        embeddings=embeddings,
    )


def _reason_to_proto(reason: FinishReason | None) -> str | None:
    return reason.name if reason else None


def _reason_from_proto(number: int) -> FinishReason | None:
    return FinishReason[pb.FinishReason.Name(number)] if number else None


def _beam_from_proto(message: pb.Beam) -> Beam:
    reason = _reason_from_proto(message.finish_reason)
    stop = list(message.stop_reason) or None
    return Beam(text=message.text, score=message.score, finish_reason=reason, stop_reason=stop)


def _log_prob_to_proto(log_prob: LogProb) -> pb.LogProb:
    return pb.LogProb(
        token_id=log_prob.token_id,
        log_prob=log_prob.log_prob,
        rank=log_prob.rank,
        top_token_ids=log_prob.top.keys(),
        top_log_probs=log_prob.top.values(),
    )


def _log_prob_from_proto(message: pb.LogProb) -> LogProb:
    top = dict(zip(message.top_token_ids, message.top_log_probs, strict=True))
    return LogProb(token_id=message.token_id, log_prob=message.log_prob, rank=message.rank, top=top)
