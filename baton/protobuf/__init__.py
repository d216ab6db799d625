"""Converts the public dataclasses to and from the protobuf messages of the gRPC API. Internal.

The clients and the gRPC front end both use it. Read requests.py first.

Most fields are copied by reflection, so searching for a field's name finds nothing here:
`vars(dataclass)` becomes a message's keyword arguments, and `message_to_dict(message)` becomes a
dataclass's. A new field therefore needs only the same name in the dataclass and in
proto/baton/v1/baton.proto, and `make stubs`. It needs code here only if its two types differ, or if
it belongs to a class that is copied field by field: Result, LogProb, and on receipt Beam, Image and
Adapter.
"""

import grpc

from baton.errors import (
    AccessError,
    BatonError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
)
from baton.protobuf.fields import MAX_LIST_ENTRIES, message_to_dict
from baton.protobuf.monitoring import kv_event_from_proto, kv_event_to_proto, proto_to_json
from baton.protobuf.requests import (
    adapter_key_from_proto,
    request_from_proto,
    request_to_proto,
    request_type_from_proto,
)
from baton.protobuf.responses import response_from_proto, response_to_proto

__all__ = [
    "CLIENT_TOKEN_HEADER",
    "MAX_LIST_ENTRIES",
    "MAX_REQUEST_BYTES",
    "STATUS_CODES",
    "adapter_key_from_proto",
    "kv_event_from_proto",
    "kv_event_to_proto",
    "message_to_dict",
    "proto_to_json",
    "request_from_proto",
    "request_to_proto",
    "request_type_from_proto",
    "response_from_proto",
    "response_to_proto",
]

# The server turns each error into its status, and the clients turn the status back.
STATUS_CODES: dict[type[BatonError], grpc.StatusCode] = {
    AccessError: grpc.StatusCode.UNAUTHENTICATED,
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
}
MAX_REQUEST_BYTES = 16 << 20
CLIENT_TOKEN_HEADER = "baton-client-token"  # lets a client cancel its Generate call by global ID
