"""Images, an encoder's input and pooling to and from their gRPC form."""

from typing import Any

from baton.inputs import EncoderInput, Image, Pooling, PoolingMethod
from baton.protobuf.fields import choice_of, fields_of, not_empty, number_of, values_of
from baton.v1 import baton_pb2 as pb

# by the enum's number
_METHODS: list[PoolingMethod | None] = [None, "cls", "mean", "last", "none", "score"]
_ENCODER_LISTS = ("token_ids", "cross_attention_mask")


def image_to_proto(image: Image) -> dict[str, Any]:
    values = fields_of(Image, image)
    return (
        values
        if image.grid is None
        else values | {"grid": dict(zip(("rows", "columns"), image.grid, strict=True))}
    )


def image_from_proto(message: pb.Image) -> Image:
    grid = (message.grid.rows, message.grid.columns) if message.HasField("grid") else None
    return Image(data=message.data, embeddings=message.embeddings, grid=grid)


def encoder_input_to_proto(given: EncoderInput) -> dict[str, Any]:
    values = fields_of(EncoderInput, given)
    return values | {
        name: not_empty(values[name], name) for name in _ENCODER_LISTS if values[name] is not None
    }


def encoder_input_from_proto(message: pb.EncoderInput) -> EncoderInput:
    values = values_of(message)
    values |= {name: values[name] or None for name in _ENCODER_LISTS}
    return EncoderInput(**values)


def pooling_to_proto(pooling: Pooling) -> dict[str, Any]:
    return fields_of(Pooling, pooling) | {"method": number_of(pooling.method, _METHODS)}


def pooling_from_proto(message: pb.Pooling) -> Pooling:
    return Pooling(
        **values_of(message) | {"method": choice_of("pooling.method", message.method, _METHODS)}
    )
