"""Requests to and from their gRPC form."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from baton.adapter import Adapter, PromptTable
from baton.errors import InvalidRequestError
from baton.protobuf import inputs
from baton.protobuf.fields import (
    MAX_LIST_ENTRIES,
    choice_of,
    fields_of,
    not_empty,
    number_of,
    params_from_proto,
    runs_to_proto,
    values_of,
)
from baton.request import (
    Draft,
    GuidedDecoding,
    OutputConfig,
    Request,
    RequestType,
    Retention,
    RetentionRange,
    SamplingConfig,
    ToolConfig,
)
from baton.v1 import baton_pb2 as pb

_EARLY_STOPPING: list[bool | Literal["never"]] = [False, True, "never"]  # by the enum's number
_TOOL_CHOICES: list[Literal["auto", "none", "required"]] = ["auto", "none", "required"]  # likewise


def request_to_proto(request: Request) -> pb.Request:
    forms: dict[str, Callable[[Any], Any]] = {
        "sampling": lambda config: (
            vars(config) | {"early_stopping": number_of(config.early_stopping, _EARLY_STOPPING)}
        ),
        "output": vars,
        "messages": lambda turns: list(map(_turn_to_proto, turns)),
        "images": lambda images: list(map(inputs.image_to_proto, images)),
        "encoder_input": inputs.encoder_input_to_proto,
        "pooling": inputs.pooling_to_proto,
        "guided_decoding": _guidance_to_proto,
        "tools": _tools_to_proto,
        "retention": lambda retention: (
            vars(retention) | {"ranges": list(map(vars, retention.ranges))}
        ),
        "draft": vars,
        "adapter": lambda adapter: (
            {"name": adapter} if isinstance(adapter, str) else fields_of(Adapter, adapter)
        ),
        "prompt_table": partial(fields_of, PromptTable),
        "context_phase_params": vars,
        "stop": _listed,
        "bad_strings": _listed,
        "logits_post_processors": _listed,
        "stop_words": runs_to_proto,
        "bad_words": runs_to_proto,
        "embedding_bias": not_empty,
        "position_ids": not_empty,
        "token_type_ids": not_empty,
        "type": lambda kind: RequestType(kind).name,
    }
    message = pb.Request()
    for name, value in vars(request).items():
        try:
            if value is not None:
                message.MergeFrom(
                    pb.Request(**{name: forms[name](value) if name in forms else value})
                )
        except (TypeError, ValueError, AttributeError, RecursionError) as error:
            raise InvalidRequestError(f"{name} cannot be sent: {error}") from error
    return message


def request_from_proto(message: pb.Request) -> Request:
    # Millions of them would fit a call, and take a minute to convert.
    lists = {
        name: len(getattr(message, name))
        for name in ("messages", "images", "stop_words", "bad_words")
    }
    lists |= {"tools": len(message.tools.tools), "retention.ranges": len(message.retention.ranges)}
    lists["tools.allowed_names"] = len(message.tools.allowed_names)
    for name, length in lists.items():
        if length > MAX_LIST_ENTRIES:
            raise InvalidRequestError(f"{name} has more than {MAX_LIST_ENTRIES} entries")
    for name in ("tool_calls", "parts"):
        if sum(len(getattr(turn, name)) for turn in message.messages) > MAX_LIST_ENTRIES:
            raise InvalidRequestError(f"messages have more than {MAX_LIST_ENTRIES} {name}")
    values = values_of(message)
    for name in ("input_token_ids", "position_ids", "token_type_ids", "embedding_bias"):
        values[name] = values[name] or None
    for name in ("stop_words", "bad_words"):
        values[name] = [list(word.ids) for word in values[name]]
    values["messages"] = list(map(_turn_from_proto, message.messages)) or None
    values["chat_template_kwargs"] = _struct_from_proto(message.chat_template_kwargs)
    values["images"] = list(map(inputs.image_from_proto, message.images))
    values["encoder_input"] = values["encoder_input"] and inputs.encoder_input_from_proto(
        message.encoder_input
    )
    values["pooling"] = values["pooling"] and inputs.pooling_from_proto(message.pooling)
    values["sampling"] = _sampling_from_proto(message.sampling)
    values["output"] = OutputConfig(**values_of(message.output))
    values["guided_decoding"] = values["guided_decoding"] and _guidance_from_proto(
        message.guided_decoding
    )
    values["tools"] = values["tools"] and _tools_from_proto(message.tools)
    values["retention"] = values["retention"] and _retention_from_proto(message.retention)
    values["draft"] = values["draft"] and Draft(**values_of(message.draft))
    values["adapter"] = values["adapter"] and _adapter_from_proto(message.adapter)
    values["prompt_table"] = values["prompt_table"] and PromptTable(
        **values_of(message.prompt_table)
    )
    values["priority"] = message.priority if message.HasField("priority") else Request.priority
    values["type"] = type_from_proto(message.type)
    values["context_phase_params"] = params_from_proto(message)
    return Request(**values)


def type_from_proto(number: int) -> RequestType:
    if number not in pb.RequestType.values():
        raise InvalidRequestError(f"type {number} is not a RequestType")
    return RequestType[pb.RequestType.Name(number)]


def adapter_key(message: pb.Adapter) -> str | int:
    if (field := message.WhichOneof("key")) is None:
        raise InvalidRequestError("an adapter needs a name or a task_id")
    return getattr(message, field)


def _adapter_from_proto(message: pb.Adapter) -> str | Adapter:
    if isinstance(key := adapter_key(message), int):
        return Adapter(task_id=key, config=message.config, weights=message.weights)
    if message.config or message.weights:
        raise InvalidRequestError(
            "a request's adapter can bring its files only under a task_id, not under a name"
        )
    return key


def _listed(strings: str | list[str]) -> list[str]:
    return [strings] if isinstance(strings, str) else strings


def _without_unset(message: Message) -> dict[str, Any]:
    return {name: value for name, value in values_of(message).items() if value is not None}


def _json_object(name: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{name} must be a JSON object")
    return value


def _sampling_from_proto(message: pb.SamplingConfig) -> SamplingConfig:
    early_stopping = choice_of("early_stopping", message.early_stopping, _EARLY_STOPPING)
    return SamplingConfig(**_without_unset(message) | {"early_stopping": early_stopping})


def _turn_to_proto(turn: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the nulls and empty lists that OpenAI's SDK gives a message for the fields that it does not use."""
    fields = {name: value for name, value in turn.items() if value is not None and value != []}
    if isinstance(fields.get("content"), list):
        fields["parts"] = fields.pop("content")
    if "tool_calls" in fields:
        fields["tool_calls"] = list(map(_call_to_proto, fields["tool_calls"]))
    return fields


def _call_to_proto(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function") or {}
    arguments = function.get("arguments")
    if isinstance(arguments, dict):
        arguments = json.dumps(arguments)
    return {
        "id": call.get("id"),
        "type": call.get("type"),
        "function": {"name": function.get("name"), "arguments": arguments},
    }


def _turn_from_proto(message: pb.ChatMessage) -> dict[str, Any]:
    turn = _without_unset(message)
    if parts := turn.pop("parts"):
        if message.content:
            raise InvalidRequestError("a message may have content or parts, not both")
        turn["content"] = list(map(_without_unset, parts))
    calls = [
        values_of(call) | {"function": values_of(call.function)} for call in turn.pop("tool_calls")
    ]
    return turn | {"tool_calls": calls} if calls else turn


def _guidance_to_proto(guidance: GuidedDecoding) -> dict[str, Any]:
    schema = guidance.json_schema
    if isinstance(guidance.choice, str):
        raise TypeError("choice must be a list of strings")
    return vars(guidance) | {
        "json_schema": schema if schema is None or isinstance(schema, str) else json.dumps(schema)
    }


def _guidance_from_proto(message: pb.GuidedDecoding) -> GuidedDecoding:
    schema = (
        _json_object("json_schema", message.json_schema)
        if message.HasField("json_schema")
        else None
    )
    return replace(
        GuidedDecoding(**values_of(message)),
        json_schema=schema,
        choice=list(message.choice) or None,
    )


def _tools_to_proto(config: ToolConfig) -> dict[str, Any]:
    names = config.allowed_names
    return vars(config) | {
        "allowed_names": None if names is None else not_empty(_listed(names), "allowed_names"),
        "tools": list(map(json.dumps, config.tools)),
        "choice": number_of(config.choice, _TOOL_CHOICES),
    }


def _tools_from_proto(message: pb.ToolConfig) -> ToolConfig:
    tools = [_json_object(f"tools[{index}]", text) for index, text in enumerate(message.tools)]
    choice = choice_of("tools.choice", message.choice, _TOOL_CHOICES)
    allowed_names = list(message.allowed_names) or None
    return replace(
        ToolConfig(**_without_unset(message)),
        tools=tools,
        choice=choice,
        allowed_names=allowed_names,
    )


def _retention_from_proto(message: pb.Retention) -> Retention:
    ranges = [RetentionRange(**_without_unset(each)) for each in message.ranges]
    return replace(Retention(**values_of(message)), ranges=ranges)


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
