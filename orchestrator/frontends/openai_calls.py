"""An OpenAI call from its body to its reply, whether it came over HTTP or inside a gRPC call."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import msgspec

from baton.errors import InvalidRequestError
from orchestrator.frontends.openai_errors import HttpError, as_http_error
from orchestrator.frontends.openai_replies import ChatReply, CompletionReply, Json, Reply, result_of
from orchestrator.frontends.openai_requests import BodyT, ChatBody, CompletionBody, parse_body, quoted
from orchestrator.requests.lanes import in_lane_if_large
from orchestrator.service import ResponseStream, Service

BODIES: dict[str, type[CompletionBody | ChatBody]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
}


def require_served(service: Service, name: str) -> None:
    if name not in service.model_names:
        message = f"the model {quoted(name)} does not exist; this server has {service.model_name!r}"
        raise HttpError(404, message, "model_not_found")


async def read_body(service: Service, data: bytes | bytearray, shape: type[BodyT]) -> BodyT:
    body = await in_lane_if_large(len(data), partial(parse_body, data, shape))
    if body.model is not None:
        require_served(service, body.model)
    return body


@asynccontextmanager
async def running(
    service: Service, body: CompletionBody | ChatBody, size: int
) -> AsyncIterator[tuple[ResponseStream, Reply]]:
    """Leaving cancels whatever has not finished."""
    requests, options = await in_lane_if_large(size, body.requests), body.usage_options()
    async with service.stream(requests) as stream:
        reply_type = ChatReply if isinstance(body, ChatBody) else CompletionReply
        reply = reply_type(service.model_name, stream.global_ids)
        if body.stream and options.continuous_usage_stats:
            reply.report_usage_continuously(
                [len(each.input_token_ids or await service.tokenize(each)) for each in requests]
            )
        yield stream, reply


async def whole_reply(stream: ResponseStream, reply: Reply, body: CompletionBody | ChatBody) -> Json:
    results = {}
    while responses := await stream.next():
        results.update({each.global_id: result_of(each, body.allotted_time_ms is not None) for each in responses})
    return reply.whole(results)


async def call(service: Service, url: str, data: bytes) -> tuple[int, bytes]:
    """The status and the body that HTTP would give."""
    try:
        if url not in BODIES:
            raise HttpError(404, f"there is no route {quoted(url)}, only {' and '.join(BODIES)}")
        service.require_room()
        body: CompletionBody | ChatBody = await read_body(service, data, BODIES[url])
        if body.stream:
            raise InvalidRequestError("request: `stream` is not possible here; leave it out")
        async with running(service, body, len(data)) as (stream, reply):
            return 200, msgspec.json.encode(await whole_reply(stream, reply, body))
    except Exception as error:
        failure = as_http_error(quoted(url), error)
        return failure.status, msgspec.json.encode(failure.body)
