"""Internal: requests, responses and errors to and from their gRPC forms."""

from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from baton.errors import AccessError, BatonError, InvalidRequestError, OverloadedError, UnavailableError
from baton.request import ContextPhaseParams, Request, RequestType, SamplingConfig
from baton.response import FinishReason, Response, Result, Usage
from baton.v1 import baton_pb2 as pb

STATUS_CODES: dict[type[BatonError], grpc.StatusCode] = {
    AccessError: grpc.StatusCode.UNAUTHENTICATED,
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
}
MAX_REQUEST_BYTES = 16 << 20
MAX_LIST_ENTRIES = 10_000
CLIENT_TOKEN_HEADER = "baton-client-token"  # lets a client cancel its Generate call by global ID
_SLICE_LENGTH = 1 << 15


def request_to_proto(request: Request) -> pb.Request:
    forms: dict[str, Callable[[Any], Any]] = {
        "sampling": vars,
        "context_phase_params": vars,
        "stop": lambda stop: [stop] if isinstance(stop, str) else stop,
        "stop_words": lambda words: [pb.TokenIds(ids=word) for word in words],
        "type": lambda kind: RequestType(kind).name,
    }
    message = pb.Request()
    for name, value in vars(request).items():
        try:
            if value is not None:
                message.MergeFrom(pb.Request(**{name: forms[name](value) if name in forms else value}))
        except (TypeError, ValueError, AttributeError) as error:
            raise InvalidRequestError(f"{name} cannot be sent: {error}") from error
    return message


def request_from_proto(message: pb.Request) -> Request:
    for name in ("messages", "stop_words"):  # millions of them would fit a call, and take a minute to convert
        if len(getattr(message, name)) > MAX_LIST_ENTRIES:
            raise InvalidRequestError(f"{name} has more than {MAX_LIST_ENTRIES} entries")
    values = values_of(message)
    values["input_token_ids"] = values["input_token_ids"] or None
    values["messages"] = [
        {name: value for name, value in values_of(turn).items() if value is not None} for turn in message.messages
    ] or None
    values["chat_template_kwargs"] = _struct_from_proto(message.chat_template_kwargs)
    values["sampling"] = SamplingConfig(**values_of(message.sampling))
    values["stop_words"] = [list(word.ids) for word in message.stop_words]
    values["priority"] = message.priority if message.HasField("priority") else Request.priority
    values["type"] = type_from_proto(message.type)
    values["context_phase_params"] = _params_from_proto(message)
    return Request(**values)


def type_from_proto(number: int) -> RequestType:
    if number not in pb.RequestType.values():
        raise InvalidRequestError(f"type {number} is not a RequestType")
    return RequestType[pb.RequestType.Name(number)]


def response_to_proto(response: Response) -> pb.Response:
    result = _result_to_proto(response.result) if response.result else None
    return pb.Response(global_id=response.global_id, client_id=response.client_id, result=result, error=response.error)


def response_from_proto(message: pb.Response) -> Response:
    values = values_of(message)
    values["result"] = _result_from_proto(message.result) if message.HasField("result") else None
    return Response(**values)


def status_from_proto(message: pb.ClusterStatus) -> dict[str, Any]:
    workers = [values_of(worker) | {"kv_blocks": values_of(worker.kv_blocks)} for worker in message.workers]
    return values_of(message) | {"workers": workers}


def values_of(message: Message) -> dict[str, Any]:
    """A message's fields by name, with lists for repeated fields and None for unset optional ones."""
    values: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.has_presence and not message.HasField(field.name):
            value = None
        values[field.name] = _as_list(value) if field.is_repeated else value
    return values


def _as_list(repeated: Any) -> list[Any]:
    """In slices, between which other threads can run."""
    values = []
    for start in range(0, len(repeated), _SLICE_LENGTH):
        values += repeated[start : start + _SLICE_LENGTH]
    return values


def _result_to_proto(result: Result) -> pb.Result:
    stop = result.stop_reason
    params = result.context_phase_params
    return pb.Result(
        output_token_ids=[pb.TokenIds(ids=beam) for beam in result.output_token_ids],
        text=result.text,
        is_final=result.is_final,
        finish_reason=result.finish_reason.name if result.finish_reason else None,
        stop_string=stop if isinstance(stop, str) else None,
        stop_word=pb.TokenIds(ids=stop) if isinstance(stop, list) else None,
        context_phase_params=vars(params) if params else None,
        usage=vars(result.usage) if result.usage else None,
    )


def _result_from_proto(message: pb.Result) -> Result:
    return Result(
        output_token_ids=[list(beam.ids) for beam in message.output_token_ids],
        text=message.text,
        is_final=message.is_final,
        finish_reason=FinishReason[pb.FinishReason.Name(message.finish_reason)] if message.finish_reason else None,
        stop_reason=message.stop_string or list(message.stop_word.ids) or None,
        context_phase_params=_params_from_proto(message),
        usage=Usage(**values_of(message.usage)) if message.HasField("usage") else None,
    )


def _params_from_proto(message: pb.Request | pb.Result) -> ContextPhaseParams | None:
    if not message.HasField("context_phase_params"):
        return None
    return ContextPhaseParams(**values_of(message.context_phase_params))


def _struct_from_proto(struct: Message) -> dict[str, Any]:
    try:
        return _with_integers(MessageToDict(struct))
    except ValueError as error:
        raise InvalidRequestError(f"chat_template_kwargs: {error}") from error


def _with_integers(value: Any) -> Any:
    """A Struct has only doubles, and a template would print 3 as 3.0."""
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
