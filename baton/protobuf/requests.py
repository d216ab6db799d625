"""Converts a Request to and from protobuf.

The fields of Request, SamplingConfig, OutputConfig and the other options are copied by reflection,
under the same names. Only those whose two types differ are named here.
"""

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
    choice_from_proto,
    choice_to_proto,
    context_params_from_proto,
    dataclass_to_dict,
    message_to_dict,
    require_not_empty,
    token_lists_to_proto,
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

# In both lists, a choice's index is its number in the protobuf enum.
_EARLY_STOPPING: list[bool | Literal["never"]] = [False, True, "never"]
_TOOL_CHOICES: list[Literal["auto", "none", "required"]] = ["auto", "none", "required"]


def request_to_proto(request: Request) -> pb.Request:
    """Converts a Request, or raises InvalidRequestError for a field that cannot be sent."""
    message = pb.Request()
    # The fields are merged one at a time, so that an error can name its field.
    for name, value in vars(request).items():
        if value is None:
            continue
        try:
            if name in _FIELD_CONVERTERS:
                value = _FIELD_CONVERTERS[name](value)
            message.MergeFrom(pb.Request(**{name: value}))
        except (TypeError, ValueError, AttributeError, RecursionError) as error:
            raise InvalidRequestError(f"{name} cannot be sent: {error}") from error
    return message


def request_from_proto(message: pb.Request) -> Request:
    """Converts a received message to a Request. The InputProcessor checks its values later."""
    _check_list_lengths(message)
    values = message_to_dict(message)
    for name in ("input_token_ids", "position_ids", "token_type_ids", "embedding_bias"):
        values[name] = values[name] or None
    for name in ("stop_words", "bad_words"):
        values[name] = [list(word.ids) for word in values[name]]
    values["messages"] = list(map(_chat_message_from_proto, message.messages)) or None
    values["chat_template_kwargs"] = _struct_from_proto(message.chat_template_kwargs)
    values["images"] = list(map(inputs.image_from_proto, message.images))
    if message.HasField("encoder_input"):
        values["encoder_input"] = inputs.encoder_input_from_proto(message.encoder_input)
    if message.HasField("pooling"):
        values["pooling"] = inputs.pooling_from_proto(message.pooling)
    values["sampling"] = _sampling_from_proto(message.sampling)
    values["output"] = OutputConfig(**message_to_dict(message.output))
    if message.HasField("guided_decoding"):
        values["guided_decoding"] = _guided_decoding_from_proto(message.guided_decoding)
    if message.HasField("tools"):
        values["tools"] = _tools_from_proto(message.tools)
    if message.HasField("retention"):
        values["retention"] = _retention_from_proto(message.retention)
    if message.HasField("draft"):
        values["draft"] = Draft(**message_to_dict(message.draft))
    if message.HasField("adapter"):
        values["adapter"] = _adapter_from_proto(message.adapter)
    if message.HasField("prompt_table"):
        values["prompt_table"] = PromptTable(**message_to_dict(message.prompt_table))
    values["priority"] = message.priority if message.HasField("priority") else Request.priority
    values["type"] = request_type_from_proto(message.type)
    values["context_phase_params"] = context_params_from_proto(message)
    return Request(**values)


def request_type_from_proto(number: int) -> RequestType:
    if number not in pb.RequestType.values():
        raise InvalidRequestError(f"type {number} is not a RequestType")
    return RequestType[pb.RequestType.Name(number)]


def adapter_key_from_proto(message: pb.Adapter) -> str | int:
    """Returns the adapter's name or its task ID, whichever is set."""
    field = message.WhichOneof("key")
    if field is None:
        raise InvalidRequestError("an adapter needs a name or a task_id")
    return getattr(message, field)


def _check_list_lengths(message: pb.Request) -> None:
    """Refuses overlong lists: millions of entries fit in a call, and take a minute to convert."""
    lengths = {
        "messages": len(message.messages),
        "images": len(message.images),
        "stop_words": len(message.stop_words),
        "bad_words": len(message.bad_words),
        "tools": len(message.tools.tools),
        "retention.ranges": len(message.retention.ranges),
        "tools.allowed_names": len(message.tools.allowed_names),
    }
    for name, length in lengths.items():
        if length > MAX_LIST_ENTRIES:
            raise InvalidRequestError(f"{name} has more than {MAX_LIST_ENTRIES} entries")
    for name in ("tool_calls", "parts"):
        if sum(len(getattr(turn, name)) for turn in message.messages) > MAX_LIST_ENTRIES:
            raise InvalidRequestError(f"messages have more than {MAX_LIST_ENTRIES} {name}")


def _adapter_to_proto(adapter: str | Adapter) -> dict[str, Any]:
    return {"name": adapter} if isinstance(adapter, str) else dataclass_to_dict(Adapter, adapter)


def _adapter_from_proto(message: pb.Adapter) -> str | Adapter:
    key = adapter_key_from_proto(message)
    if isinstance(key, int):
        return Adapter(task_id=key, config=message.config, weights=message.weights)
    if message.config or message.weights:
        raise InvalidRequestError(
            "a request's adapter can bring its files only under a task_id, not under a name"
        )
    return key


def _as_string_list(strings: str | list[str]) -> list[str]:
    return [strings] if isinstance(strings, str) else strings


def _set_fields(message: Message) -> dict[str, Any]:
    """Returns the fields that are set, so that the dataclass's defaults apply to the others."""
    return {name: value for name, value in message_to_dict(message).items() if value is not None}


def _parse_json_object(name: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{name} must be a JSON object")
    return value


def _sampling_to_proto(config: SamplingConfig) -> dict[str, Any]:
    values = vars(config)
    return values | {"early_stopping": choice_to_proto(config.early_stopping, _EARLY_STOPPING)}


def _sampling_from_proto(message: pb.SamplingConfig) -> SamplingConfig:
    early_stopping = choice_from_proto("early_stopping", message.early_stopping, _EARLY_STOPPING)
    return SamplingConfig(**_set_fields(message) | {"early_stopping": early_stopping})


def _chat_message_to_proto(turn: dict[str, Any]) -> dict[str, Any]:
    """Converts a chat message, without the nulls and empty lists that OpenAI's SDK adds to it."""
    fields = {name: value for name, value in turn.items() if value is not None and value != []}
    if isinstance(fields.get("content"), list):
        fields["parts"] = fields.pop("content")
    if "tool_calls" in fields:
        fields["tool_calls"] = list(map(_tool_call_to_proto, fields["tool_calls"]))
    return fields


def _tool_call_to_proto(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function") or {}
    arguments = function.get("arguments")
    if isinstance(arguments, dict):
        arguments = json.dumps(arguments)
    return {
        "id": call.get("id"),
        "type": call.get("type"),
        "function": {"name": function.get("name"), "arguments": arguments},
    }


def _chat_message_from_proto(message: pb.ChatMessage) -> dict[str, Any]:
    turn = _set_fields(message)
    parts = turn.pop("parts")
    if parts:
        if message.content:
            raise InvalidRequestError("a message may have content or parts, not both")
        turn["content"] = list(map(_set_fields, parts))
    calls = [
        message_to_dict(call) | {"function": message_to_dict(call.function)}
        for call in turn.pop("tool_calls")
    ]
    if calls:
        turn["tool_calls"] = calls
    return turn


def _guided_decoding_to_proto(guided_decoding: GuidedDecoding) -> dict[str, Any]:
    schema = guided_decoding.json_schema
    if isinstance(guided_decoding.choice, str):
        raise TypeError("choice must be a list of strings")
    if schema is None or isinstance(schema, str):
        return vars(guided_decoding)
    return vars(guided_decoding) | {"json_schema": json.dumps(schema)}


def _guided_decoding_from_proto(message: pb.GuidedDecoding) -> GuidedDecoding:
    schema = None
    if message.HasField("json_schema"):
        schema = _parse_json_object("json_schema", message.json_schema)
    return replace(
        GuidedDecoding(**message_to_dict(message)),
        json_schema=schema,
        choice=list(message.choice) or None,
    )


def _tools_to_proto(config: ToolConfig) -> dict[str, Any]:
    allowed_names = config.allowed_names
    if allowed_names is not None:
        allowed_names = require_not_empty(_as_string_list(allowed_names), "allowed_names")
    return vars(config) | {
        "allowed_names": allowed_names,
        "tools": list(map(json.dumps, config.tools)),
        "choice": choice_to_proto(config.choice, _TOOL_CHOICES),
    }


def _tools_from_proto(message: pb.ToolConfig) -> ToolConfig:
    tools = [
        _parse_json_object(f"tools[{index}]", text) for index, text in enumerate(message.tools)
    ]
    choice = choice_from_proto("tools.choice", message.choice, _TOOL_CHOICES)
    allowed_names = list(message.allowed_names) or None
    return replace(
        ToolConfig(**_set_fields(message)),
        tools=tools,
        choice=choice,
        allowed_names=allowed_names,
    )


def _retention_to_proto(retention: Retention) -> dict[str, Any]:
    return vars(retention) | {"ranges": list(map(vars, retention.ranges))}


def _retention_from_proto(message: pb.Retention) -> Retention:
    ranges = [RetentionRange(**_set_fields(token_range)) for token_range in message.ranges]
    return replace(Retention(**message_to_dict(message)), ranges=ranges)


def _struct_from_proto(struct: Message) -> dict[str, Any]:
    try:
        return _restore_integers(MessageToDict(struct))
    except ValueError as error:
        raise InvalidRequestError(f"chat_template_kwargs: {error}") from error


def _restore_integers(value: Any) -> Any:
    """Turns whole floats into ints: a Struct has only doubles, so a template would print 3.0."""
    if isinstance(value, dict):
        return {key: _restore_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_restore_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


# These convert the fields of Request that protobuf cannot take as they are. For a nested message
# they return a dict of its fields.
_FIELD_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "sampling": _sampling_to_proto,
    "output": vars,
    "messages": lambda turns: list(map(_chat_message_to_proto, turns)),
    "images": lambda images: list(map(inputs.image_to_proto, images)),
    "encoder_input": inputs.encoder_input_to_proto,
    "pooling": inputs.pooling_to_proto,
    "guided_decoding": _guided_decoding_to_proto,
    "tools": _tools_to_proto,
    "retention": _retention_to_proto,
    "draft": vars,
    "adapter": _adapter_to_proto,
    "prompt_table": partial(dataclass_to_dict, PromptTable),
    "context_phase_params": vars,
    "stop": _as_string_list,
    "bad_strings": _as_string_list,
    "logits_post_processors": _as_string_list,
    "stop_words": token_lists_to_proto,
    "bad_words": token_lists_to_proto,
    "embedding_bias": require_not_empty,
    "position_ids": require_not_empty,
    "token_type_ids": require_not_empty,
    "type": lambda request_type: RequestType(request_type).name,
}
