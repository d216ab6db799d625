"""Converts KV events, the cluster's status and its stats. Fields are copied by reflection."""

from typing import Any

from google.protobuf.message import Message

from baton.kv_events import KvEvent, KvEventKind
from baton.protobuf.fields import message_to_dict
from baton.v1 import baton_pb2 as pb


def proto_to_json(value: Any) -> Any:
    """Returns a message as nested dicts and lists, as the HTTP API would give it."""
    if isinstance(value, Message):
        return {name: proto_to_json(item) for name, item in message_to_dict(value).items()}
    return list(map(proto_to_json, value)) if isinstance(value, list) else value


def kv_event_to_proto(event: KvEvent) -> pb.KvEvent:
    values: dict[str, Any] = vars(event) | {"kind": event.kind.name}
    return pb.KvEvent(**values)


def kv_event_from_proto(message: pb.KvEvent) -> KvEvent:
    values = message_to_dict(message)
    values["kind"] = KvEventKind[pb.KvEvent.Kind.Name(message.kind)]
    return KvEvent(**values)
