"""Converts Image, EncoderInput and Pooling to and from protobuf.

Fields are copied by reflection, except in `image_from_proto`.
"""

from typing import Any

from baton.inputs import EncoderInput, Image, Pooling, PoolingMethod
from baton.protobuf.fields import (
    choice_from_proto,
    choice_to_proto,
    dataclass_to_dict,
    message_to_dict,
    require_not_empty,
)
from baton.v1 import baton_pb2 as pb

# A method's index is its number in the protobuf enum.
_POOLING_METHODS: list[PoolingMethod | None] = [None, "cls", "mean", "last", "none", "score"]
_ENCODER_LISTS = ("token_ids", "cross_attention_mask")


def image_to_proto(image: Image) -> dict[str, Any]:
    values = dataclass_to_dict(Image, image)
    if image.grid is None:
        return values
    return values | {"grid": dict(zip(("rows", "columns"), image.grid, strict=True))}


def image_from_proto(message: pb.Image) -> Image:
    grid = (message.grid.rows, message.grid.columns) if message.HasField("grid") else None
    return Image(data=message.data, embeddings=message.embeddings, grid=grid)


def encoder_input_to_proto(encoder_input: EncoderInput) -> dict[str, Any]:
    values = dataclass_to_dict(EncoderInput, encoder_input)
    for name in _ENCODER_LISTS:
        if values[name] is not None:
            require_not_empty(values[name], name)
    return values


def encoder_input_from_proto(message: pb.EncoderInput) -> EncoderInput:
    values = message_to_dict(message)
    values |= {name: values[name] or None for name in _ENCODER_LISTS}
    return EncoderInput(**values)


def pooling_to_proto(pooling: Pooling) -> dict[str, Any]:
    values = dataclass_to_dict(Pooling, pooling)
    return values | {"method": choice_to_proto(pooling.method, _POOLING_METHODS)}


def pooling_from_proto(message: pb.Pooling) -> Pooling:
    values = message_to_dict(message)
    values["method"] = choice_from_proto("pooling.method", message.method, _POOLING_METHODS)
    return Pooling(**values)
