"""An OpenAI call from its body to its reply, whether it came over HTTP or inside a gRPC call."""

from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from baton.errors import InvalidRequestError
from baton.request import Request
from baton.response import Result
from orchestrator.frontends.openai.chat_messages import image_urls
from orchestrator.frontends.openai.embeddings import EmbeddingBody, PoolingBody, RerankBody
from orchestrator.frontends.openai.errors import HttpError, as_http_error
from orchestrator.frontends.openai.image_urls import load_images
from orchestrator.frontends.openai.json_errors import quoted
from orchestrator.frontends.openai.log_probs import LogProbWriter
from orchestrator.frontends.openai.requests import Body, BodyT, ChatBody, CompletionBody, parse_body
from orchestrator.frontends.openai.responses import (
    ChatCompletionResponse,
    CompletionResponse,
    EchoedPrompt,
    OpenAIResponse,
    result_of,
)
from orchestrator.service.mailbox import log_probs_bytes
from orchestrator.service.service import ResponseStream, Service
from orchestrator.utils.thread_pools import in_lane_if_large, map_in_lane_if_large

MAX_PROMPT_VALUES = 500_000
MAX_EMBEDDING_BYTES = 64 << 20  # of one reply, as float32

BODIES: dict[str, type[CompletionBody | ChatBody]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
}
POOLING_BODIES: dict[str, type[PoolingBody]] = {
    "/v1/embeddings": EmbeddingBody,
    "/v1/rerank": RerankBody,
    "/v2/rerank": RerankBody,
    "/rerank": RerankBody,
}
TRANSCRIPTIONS = "/v1/audio/transcriptions"

# What each kind of model is, and the routes that it answers.
_KINDS = {
    "decoder": ("a decoder", [*BODIES]),
    "encoder": ("encoder-only", [*POOLING_BODIES]),
    "text_to_text": ("an encoder-decoder for text", [*BODIES]),
    "speech_to_text": ("for speech", [TRANSCRIPTIONS]),
}

Hold = Callable[[int], None]  # hears how many bytes a call keeps, and may refuse


def require_answered(service: Service, url: str) -> None:
    kind, urls = _KINDS[service.limits.kind]
    if url not in urls:
        raise InvalidRequestError(
            f"the model {service.model_name!r} is {kind}, so it cannot answer {url}; use {' or '.join(urls[:2])}"
        )


def require_served(service: Service, name: str) -> None:
    if name not in service.model_names and name not in service.adapters.named:
        others = " and the adapters that /v1/models lists" if service.adapters.named else ""
        message = f"the model {quoted(name)} does not exist; this server has {service.model_name!r}{others}"
        raise HttpError(404, message, "model_not_found")


def adapter_for(service: Service, body: Body) -> str | None:
    return None if body.model in service.model_names else body.model


async def read_body(service: Service, data: bytes | bytearray, shape: type[BodyT]) -> BodyT:
    body = await in_lane_if_large(len(data), partial(parse_body, data, shape))
    if body.model is not None:
        require_served(service, body.model)
    return body


async def with_images(
    service: Service, request: Request, messages: list[dict[str, Any]], size: int, hold: Hold
) -> Request:
    """`messages` are the body's, from which the request was made."""
    if not (urls := await in_lane_if_large(size, partial(image_urls, messages))):
        return request
    if not service.limits.takes_images:
        raise InvalidRequestError(
            f"{next(iter(urls))}: the model {service.model_name!r} takes no images"
        )
    images = await load_images(
        urls, service.allowed_media_domains, lambda fetched: hold(size + fetched)
    )
    return replace(request, images=images)


@asynccontextmanager
async def running(
    service: Service, body: CompletionBody | ChatBody, size: int, hold: Hold
) -> AsyncIterator[tuple[ResponseStream, OpenAIResponse]]:
    """Leaving cancels whatever has not finished."""
    requests = await in_lane_if_large(size, body.requests)
    if isinstance(body, ChatBody):
        requests = [await with_images(service, requests[0], body.messages, size, hold)]
    adapter = adapter_for(service, body)
    requests = [replace(each, adapter=adapter) for each in requests] if adapter else requests
    prompts = await _prompts(service, body, requests)
    async with AsyncExitStack() as stack:
        try:
            stream = await stack.enter_async_context(service.stream(requests))
        except InvalidRequestError as error:
            raise InvalidRequestError(body.in_own_words(str(error))) from None
        for prompt, length in zip(prompts, stream.prompt_lengths, strict=True):
            prompt.length = length
        writer = LogProbWriter(service.token_bytes, body.return_tokens_as_token_ids)
        reply_type = ChatCompletionResponse if isinstance(body, ChatBody) else CompletionResponse
        by_id = dict(zip(stream.global_ids, prompts, strict=True))
        yield stream, reply_type(adapter or service.model_name, by_id, body, writer)


async def _prompts(
    service: Service, body: CompletionBody | ChatBody, requests: list[Request]
) -> list[EchoedPrompt]:
    """Filled in as far as the reply needs."""
    prompts = [EchoedPrompt() for _ in requests]
    num_values = 0
    if not body.values_per_prompt_token:
        return prompts
    for prompt, request in zip(prompts, requests, strict=True):
        is_whole = request.truncate_prompt_tokens is None
        prompt.token_ids = (is_whole and request.input_token_ids) or await service.tokenize(request)
        if (
            num_values := num_values + len(prompt.token_ids) * body.values_per_prompt_token
        ) > MAX_PROMPT_VALUES:
            raise InvalidRequestError(
                f"`echo`, `prompt_logprobs` and `return_token_ids` may give {MAX_PROMPT_VALUES} prompt tokens and "
                "log-probs in one reply: send fewer or shorter prompts, or lower `n` or the number of top tokens"
            )
        if isinstance(body, CompletionBody) and body.echo:
            prompt.text = (is_whole and request.prompt) or await service.detokenize(
                prompt.token_ids
            )
    return prompts


async def whole_reply(
    stream: ResponseStream, reply: OpenAIResponse, body: CompletionBody | ChatBody
) -> bytes:
    """Encodes a large reply a sequence at a time, so that calls take turns, and one that has left costs no more."""
    results: deque[tuple[int, Result]] = deque()
    while responses := await stream.next(will_keep=True):
        results += [
            (each.global_id, result_of(each, body.allotted_time_ms is not None))
            for each in responses
        ]
    size = sum(log_probs_bytes(result) for _, result in results) * body.n
    choices: dict[int, msgspec.Raw] = {}

    def encode_next(_: int) -> None:
        global_id, result = results.popleft()  # so that each result is freed once it is JSON
        choices.update(reply.encode_choices(global_id, result))

    await map_in_lane_if_large(size, encode_next, range(len(results)))
    return await in_lane_if_large(size, lambda: msgspec.json.encode(reply.whole(choices)))


async def final_results(stream: ResponseStream) -> list[Result]:
    """Of requests that do not stream, in their order."""
    results = {}
    size = 0
    while responses := await stream.next(will_keep=True):
        for response in responses:
            results[response.global_id] = result = result_of(response, has_allotted_time=False)
            size += len(result.embeddings.data) if result.embeddings else 0
        if size > MAX_EMBEDDING_BYTES:
            raise InvalidRequestError(
                f"the embeddings pass {MAX_EMBEDDING_BYTES >> 20} MiB: send a shorter `input`"
            )
    return [results[global_id] for global_id in stream.global_ids]


def _refuse_foreign_token_ids(service: Service, requests: list[Request]) -> None:
    """LangChain sends the IDs of OpenAI's tokenizer by default, which would be embedded as other words."""
    reader = service.intake_texts
    for index, request in enumerate(requests):
        if (
            reader
            and request.input_token_ids
            and not reader.has_special_tokens(request.input_token_ids)
        ):
            raise InvalidRequestError(
                f"`input` has token IDs (at index {index}) that lack this model's opening and closing tokens, so they "
                "seem to be another tokenizer's: send text, or in LangChain set check_embedding_ctx_length=False"
            )


async def pooled_reply(service: Service, body: PoolingBody, size: int) -> bytes:
    scores = service.intake_texts and service.intake_texts.scores_by_default
    if scores and isinstance(body, EmbeddingBody) and not body.pooling:
        raise InvalidRequestError(
            f"the model {service.model_name!r} is a classifier: use /v1/rerank, or set `pooling`"
        )
    requests = await in_lane_if_large(size, partial(body.requests, service.limits.hidden_size))
    _refuse_foreign_token_ids(service, requests)
    if adapter := adapter_for(service, body):
        requests = [replace(each, adapter=adapter) for each in requests]
    async with service.stream(requests) as stream:
        results = await final_results(stream)
    outputs = [result.embeddings for result in results if result.embeddings is not None]
    assert len(outputs) == len(results)
    num_tokens = sum(result.usage.prompt_tokens for result in results if result.usage)
    rest = {
        "model": adapter or service.model_name,
        "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
    }
    size += sum(len(output.data) for output in outputs)
    return await in_lane_if_large(
        size, lambda: msgspec.json.encode(body.reply(outputs, stream.global_ids[0]) | rest)
    )


async def call(service: Service, url: str, data: bytes, hold: Hold) -> tuple[int, bytes]:
    """The status and the body that HTTP would give."""
    try:
        if url not in BODIES and url not in POOLING_BODIES:
            raise HttpError(
                404,
                f"there is no route {quoted(url)}, only {', '.join([*BODIES, *POOLING_BODIES])}",
            )
        service.require_room()  # first, so that any call tells a batch whether the cluster is up
        require_answered(service, url)
        if url in POOLING_BODIES:
            return 200, await pooled_reply(
                service, await read_body(service, data, POOLING_BODIES[url]), len(data)
            )
        body: CompletionBody | ChatBody = await read_body(service, data, BODIES[url])
        if body.stream:
            raise InvalidRequestError("request: `stream` is not possible here; leave it out")
        async with running(service, body, len(data), hold) as (stream, reply):
            return 200, await whole_reply(stream, reply, body)
    except Exception as error:
        failure = as_http_error(quoted(url), error)
        return failure.status, msgspec.json.encode(failure.body)
