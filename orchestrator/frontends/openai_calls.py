"""An OpenAI call from its body to its reply, whether it came over HTTP or inside a gRPC call."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial

import msgspec

from baton.errors import InvalidRequestError
from baton.request import Request
from orchestrator.frontends.openai_errors import HttpError, as_http_error
from orchestrator.frontends.openai_fields import quoted
from orchestrator.frontends.openai_log_probs import LogProbWriter
from orchestrator.frontends.openai_replies import ChatReply, CompletionReply, Prompt, Reply, result_of
from orchestrator.frontends.openai_requests import BodyT, ChatBody, CompletionBody, parse_body
from orchestrator.requests.lanes import in_lane_if_large
from orchestrator.requests.mailbox import log_probs_bytes
from orchestrator.service import ResponseStream, Service

MAX_PROMPT_VALUES = 500_000

BODIES: dict[str, type[CompletionBody | ChatBody]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
}


def require_served(service: Service, name: str) -> None:
    if name not in service.model_names and name not in service.adapters.named:
        others = " and the adapters that /v1/models lists" if service.adapters.named else ""
        message = f"the model {quoted(name)} does not exist; this server has {service.model_name!r}{others}"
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
    adapter = None if body.model in service.model_names else body.model
    requests = [replace(each, adapter=adapter) for each in requests] if adapter else requests
    prompts = await _prompts(service, body, requests, options.continuous_usage_stats and body.stream)
    async with AsyncExitStack() as stack:
        try:
            stream = await stack.enter_async_context(service.stream(requests))
        except InvalidRequestError as error:
            raise InvalidRequestError(body.in_own_words(str(error))) from None
        writer = LogProbWriter(service.token_bytes, body.return_tokens_as_token_ids)
        reply_type = ChatReply if isinstance(body, ChatBody) else CompletionReply
        by_id = dict(zip(stream.global_ids, prompts, strict=True))
        yield stream, reply_type(adapter or service.model_name, by_id, body, options, writer)


async def _prompts(
    service: Service, body: CompletionBody | ChatBody, requests: list[Request], counts_continuously: bool
) -> list[Prompt]:
    """Filled in as far as the reply needs."""
    prompts, num_values = [Prompt() for _ in requests], 0
    if not (counts_continuously or body.values_per_prompt_token):
        return prompts
    for prompt, request in zip(prompts, requests, strict=True):
        prompt.token_ids = request.input_token_ids or await service.tokenize(request)
        prompt.num_virtual = service.adapters.count_virtual(request.adapter) if isinstance(request.adapter, str) else 0
        if (num_values := num_values + len(prompt.token_ids) * body.values_per_prompt_token) > MAX_PROMPT_VALUES:
            raise InvalidRequestError(
                f"`echo` and `prompt_logprobs` may give {MAX_PROMPT_VALUES} tokens and log-probs in one reply: "
                "send fewer or shorter prompts, or lower `n` or the number of top tokens"
            )
        if isinstance(body, CompletionBody) and body.echo:
            prompt.text = request.prompt or await service.detokenize(prompt.token_ids)
    return prompts


async def whole_reply(stream: ResponseStream, reply: Reply, body: CompletionBody | ChatBody) -> bytes:
    results = []
    while responses := await stream.next():
        results += [(each.global_id, result_of(each, body.allotted_time_ms is not None)) for each in responses]
    size = sum(log_probs_bytes(result) for _, result in results) * body.n
    return await in_lane_if_large(size, lambda: msgspec.json.encode(reply.whole(results)))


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
            return 200, await whole_reply(stream, reply, body)
    except Exception as error:
        failure = as_http_error(quoted(url), error)
        return failure.status, msgspec.json.encode(failure.body)
