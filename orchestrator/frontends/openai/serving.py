"""Takes an OpenAI call from its body to its response, over HTTP or inside a gRPC call.

A completion or a chat passes through `load_body` and `generate`, and then through
`collect_full_response` unless it is streamed. Embeddings and reranking use `serve_pooling`.
`serve_call` does all of that for gRPC's CallOpenAi. vLLM's counterparts are its `OpenAIServing`
classes.

A `size` is the body's size in bytes. Work on a large body runs in a thread pool, so that it does
not stall the event loop.
"""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from baton.errors import InvalidRequestError
from baton.request import Request
from baton.response import Result
from orchestrator.frontends.limits import SizeReporter
from orchestrator.frontends.openai.chat_messages import find_image_urls
from orchestrator.frontends.openai.embeddings import (
    BasePoolingRequest,
    EmbeddingRequest,
    RerankRequest,
)
from orchestrator.frontends.openai.errors import HttpError, as_http_error
from orchestrator.frontends.openai.image_urls import load_images
from orchestrator.frontends.openai.json_errors import quoted
from orchestrator.frontends.openai.log_probs import LogProbFormatter
from orchestrator.frontends.openai.requests import (
    BodyT,
    ChatCompletionRequest,
    CompletionRequest,
    OpenAIRequest,
    parse_body,
)
from orchestrator.frontends.openai.responses import (
    ChatCompletionResponse,
    CompletionResponse,
    EchoedPrompt,
    OpenAIResponse,
    unwrap_result,
)
from orchestrator.service.mailbox import estimate_log_probs_bytes
from orchestrator.service.service import ResponseStream, Service
from orchestrator.utils.thread_pools import map_in_pool_if_large, run_in_pool_if_large

MAX_PROMPT_VALUES = 500_000  # the prompt tokens and prompt log-probs in one response
MAX_EMBEDDING_BYTES = 64 << 20  # in one response, as float32

GENERATION_ROUTES: dict[str, type[CompletionRequest | ChatCompletionRequest]] = {
    "/v1/completions": CompletionRequest,
    "/v1/chat/completions": ChatCompletionRequest,
}
POOLING_ROUTES: dict[str, type[BasePoolingRequest]] = {
    "/v1/embeddings": EmbeddingRequest,
    "/v1/rerank": RerankRequest,
    "/v2/rerank": RerankRequest,
    "/rerank": RerankRequest,
}
TRANSCRIPTION_ROUTE = "/v1/audio/transcriptions"

# Each kind of model has a description for error messages, and the routes that it supports.
_MODEL_KINDS = {
    "decoder": ("a decoder", [*GENERATION_ROUTES]),
    "encoder": ("encoder-only", [*POOLING_ROUTES]),
    "text_to_text": ("an encoder-decoder for text", [*GENERATION_ROUTES]),
    "speech_to_text": ("for speech", [TRANSCRIPTION_ROUTE]),
}


def require_supported_route(service: Service, url: str) -> None:
    """Raises InvalidRequestError if the route is for another kind of model."""
    description, urls = _MODEL_KINDS[service.limits.kind]
    if url not in urls:
        raise InvalidRequestError(
            f"the model {service.model_name!r} is {description}, so it cannot answer {url}; "
            f"use {' or '.join(urls[:2])}"
        )


def require_served_model(service: Service, name: str) -> None:
    """Raises a 404 unless `name` is one of the model's names or a named LoRA adapter."""
    if name not in service.model_names and name not in service.adapters.by_name:
        others = " and the adapters that /v1/models lists" if service.adapters.by_name else ""
        message = (
            f"the model {quoted(name)} does not exist; "
            f"this server has {service.model_name!r}{others}"
        )
        raise HttpError(404, message, "model_not_found")


def requested_adapter(service: Service, body: OpenAIRequest) -> str | None:
    """Returns the LoRA adapter that the body's `model` names, or None for the base model."""
    return None if body.model in service.model_names else body.model


async def load_body(service: Service, data: bytes | bytearray, body_type: type[BodyT]) -> BodyT:
    """Parses a JSON body, and checks that the model that it names is served."""
    body = await run_in_pool_if_large(len(data), partial(parse_body, data, body_type))
    if body.model is not None:
        require_served_model(service, body.model)
    return body


async def attach_images(
    service: Service,
    request: Request,
    messages: list[dict[str, Any]],
    size: int,
    report_size: SizeReporter,
) -> Request:
    """Returns the request with the images that its messages refer to, decoded or fetched.

    `messages` are the body's own. The request's normalised messages no longer have the URLs.
    """
    urls = await run_in_pool_if_large(size, partial(find_image_urls, messages))
    if not urls:
        return request
    if not service.limits.takes_images:
        first_path = next(iter(urls))
        raise InvalidRequestError(f"{first_path}: the model {service.model_name!r} takes no images")
    images = await load_images(
        urls, service.allowed_media_domains, lambda num_bytes: report_size(size + num_bytes)
    )
    return replace(request, images=images)


@asynccontextmanager
async def generate(
    service: Service,
    body: CompletionRequest | ChatCompletionRequest,
    size: int,
    report_size: SizeReporter,
) -> AsyncIterator[tuple[ResponseStream, OpenAIResponse]]:
    """Submits a completion or a chat. Leaving the block cancels whatever has not finished.

    Yields the stream of Baton's responses, and the object that turns them into OpenAI's JSON.
    """
    requests = await run_in_pool_if_large(size, body.to_requests)
    if isinstance(body, ChatCompletionRequest):
        request = await attach_images(
            service, requests[0], body.messages, size=size, report_size=report_size
        )
        requests = [request]
    adapter = requested_adapter(service, body)
    if adapter:
        requests = [replace(request, adapter=adapter) for request in requests]
    prompts = await _build_echoed_prompts(service, body, requests)
    async with AsyncExitStack() as stack:
        try:
            stream = await stack.enter_async_context(service.stream(requests))
        except InvalidRequestError as error:
            raise InvalidRequestError(body.translate_error(str(error))) from None
        for prompt, length in zip(prompts, stream.prompt_lengths, strict=True):
            prompt.length = length
        response_type = (
            ChatCompletionResponse
            if isinstance(body, ChatCompletionRequest)
            else CompletionResponse
        )
        openai_response = response_type(
            model=adapter or service.model_name,
            prompts=dict(zip(stream.global_ids, prompts, strict=True)),
            body=body,
            formatter=LogProbFormatter(service.token_bytes, body.return_tokens_as_token_ids),
        )
        yield stream, openai_response


async def _build_echoed_prompts(
    service: Service, body: CompletionRequest | ChatCompletionRequest, requests: list[Request]
) -> list[EchoedPrompt]:
    """Returns a prompt for each request, with token IDs and text only if the response has them."""
    prompts = [EchoedPrompt() for _ in requests]
    if not body.num_values_per_prompt_token:
        return prompts
    num_values = 0
    for prompt, request in zip(prompts, requests, strict=True):
        is_untruncated = request.truncate_prompt_tokens is None
        if is_untruncated and request.input_token_ids:
            prompt.token_ids = request.input_token_ids
        else:
            prompt.token_ids = await service.tokenize(request)
        num_values += len(prompt.token_ids) * body.num_values_per_prompt_token
        if num_values > MAX_PROMPT_VALUES:
            raise InvalidRequestError(
                f"`echo`, `prompt_logprobs` and `return_token_ids` may give {MAX_PROMPT_VALUES} "
                "prompt tokens and log-probs in one reply: send fewer or shorter prompts, or lower "
                "`n` or the number of top tokens"
            )
        if isinstance(body, CompletionRequest) and body.echo:
            if is_untruncated and request.prompt:
                prompt.text = request.prompt
            else:
                prompt.text = await service.detokenize(prompt.token_ids)
    return prompts


async def collect_full_response(
    stream: ResponseStream,
    openai_response: OpenAIResponse,
    body: CompletionRequest | ChatCompletionRequest,
) -> bytes:
    """Waits for every result of a call that does not stream, and returns the JSON response.

    A large response is encoded one sequence at a time. Calls then take turns in the thread pool,
    and the work stops if the client leaves.
    """
    has_allotted_time = body.allotted_time_ms is not None
    results: deque[tuple[int, Result]] = deque()
    while responses := await stream.next(will_keep=True):
        results += [
            (response.global_id, unwrap_result(response, has_allotted_time))
            for response in responses
        ]
    size = sum(estimate_log_probs_bytes(result) for _, result in results) * body.n
    choices: dict[int, msgspec.Raw] = {}

    def encode_next(_: int) -> None:
        global_id, result = results.popleft()  # so that each result is freed once it is JSON
        choices.update(openai_response.encode_choices(global_id, result))

    await map_in_pool_if_large(size, encode_next, range(len(results)))
    return await run_in_pool_if_large(
        size, lambda: msgspec.json.encode(openai_response.build_full_response(choices))
    )


async def collect_final_results(stream: ResponseStream) -> list[Result]:
    """Waits for requests that do not stream, and returns their results in the requests' order."""
    results = {}
    embedding_bytes = 0
    while responses := await stream.next(will_keep=True):
        for response in responses:
            result = unwrap_result(response, has_allotted_time=False)
            results[response.global_id] = result
            if result.embeddings:
                embedding_bytes += len(result.embeddings.data)
        if embedding_bytes > MAX_EMBEDDING_BYTES:
            raise InvalidRequestError(
                f"the embeddings pass {MAX_EMBEDDING_BYTES >> 20} MiB: send a shorter `input`"
            )
    return [results[global_id] for global_id in stream.global_ids]


async def serve_pooling(service: Service, body: BasePoolingRequest, size: int) -> bytes:
    """Runs an embedding or a reranking call, and returns its JSON response."""
    is_classifier = service.pooling_processor and service.pooling_processor.scores_by_default
    if is_classifier and isinstance(body, EmbeddingRequest) and not body.pooling:
        raise InvalidRequestError(
            f"the model {service.model_name!r} is a classifier: use /v1/rerank, or set `pooling`"
        )
    requests = await run_in_pool_if_large(
        size, partial(body.to_requests, service.limits.hidden_size)
    )
    _refuse_foreign_token_ids(service, requests)
    adapter = requested_adapter(service, body)
    if adapter:
        requests = [replace(request, adapter=adapter) for request in requests]
    async with service.stream(requests) as stream:
        results = await collect_final_results(stream)
    outputs = [result.embeddings for result in results if result.embeddings is not None]
    assert len(outputs) == len(results)
    num_tokens = sum(result.usage.prompt_tokens for result in results if result.usage)
    common_fields = {
        "model": adapter or service.model_name,
        "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
    }

    def encode() -> bytes:
        fields = body.build_response(outputs, stream.global_ids[0])
        return msgspec.json.encode(fields | common_fields)

    output_bytes = sum(len(output.data) for output in outputs)
    return await run_in_pool_if_large(size + output_bytes, encode)


def _refuse_foreign_token_ids(service: Service, requests: list[Request]) -> None:
    """Raises for token IDs that seem to come from another model's tokenizer.

    LangChain sends the IDs of OpenAI's tokenizer by default, and they would be embedded as other
    words.
    """
    input_processor = service.pooling_processor
    if not input_processor:
        return
    for index, request in enumerate(requests):
        token_ids = request.input_token_ids
        if token_ids and not input_processor.has_special_tokens(token_ids):
            raise InvalidRequestError(
                f"`input` has token IDs (at index {index}) that lack this model's opening and "
                "closing tokens, so they seem to be another tokenizer's: send text, or in "
                "LangChain set check_embedding_ctx_length=False"
            )


async def serve_call(
    service: Service, url: str, data: bytes, report_size: SizeReporter
) -> tuple[int, bytes]:
    """Serves a call that came over gRPC, and returns the status and body that HTTP would give."""
    try:
        if url not in GENERATION_ROUTES and url not in POOLING_ROUTES:
            routes = ", ".join([*GENERATION_ROUTES, *POOLING_ROUTES])
            raise HttpError(404, f"there is no route {quoted(url)}, only {routes}")
        # This check comes first, so that any call tells a batch job whether the cluster is up.
        service.require_capacity()
        require_supported_route(service, url)
        if url in POOLING_ROUTES:
            pooling_body = await load_body(service, data, POOLING_ROUTES[url])
            return 200, await serve_pooling(service, pooling_body, len(data))
        body: CompletionRequest | ChatCompletionRequest = await load_body(
            service, data, GENERATION_ROUTES[url]
        )
        if body.stream:
            raise InvalidRequestError("request: `stream` is not possible here; leave it out")
        async with generate(service, body, len(data), report_size) as (stream, openai_response):
            return 200, await collect_full_response(stream, openai_response, body)
    except Exception as error:
        http_error = as_http_error(quoted(url), error)
        return http_error.status, msgspec.json.encode(http_error.body)
