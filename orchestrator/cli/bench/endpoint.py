"""The HTTP client of the load generator: finds a model on a server, and streams completions.

`connect` is the way in. It sends a tiny request first, to learn which extensions of OpenAI's API
the server accepts.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from urllib.parse import urlsplit

import aiohttp
import msgspec

from baton.credentials import redact_key
from baton.errors import BatonError, ConfigError, UnavailableError
from orchestrator.cli.bench.stream import CompletionStreamReader, parse_error_message
from orchestrator.cli.bench.timing import Failure, RequestTiming
from orchestrator.cli.bench.workload import TOKEN_IDS, RequestShape

CONNECT_TIMEOUT_S = 30
SILENCE_TIMEOUT_S = 600
_PROBE_SHAPE = RequestShape(input_tokens=2, output_tokens=2)
_UNSUPPORTED_STATUSES = (400, 422, 500)  # how servers refuse a field that they do not know
# With its leading space, each of these is one token in common vocabularies.
_COMMON_WORDS = (
    "the of and to in is it you that he was for on are with as his they be at one have this from "
    "or had by"
)
_WORDS = [f" {word}" for word in _COMMON_WORDS.split()]


@dataclass(frozen=True)
class ApiFeatures:
    """Which of the two things that make a request's lengths exact a server accepts.

    The field names are in the JSON report, and so are promised.
    """

    token_ids: bool  # as the prompt
    ignore_eos: bool


_FEATURES_MOST_EXACT_FIRST = (
    ApiFeatures(token_ids=True, ignore_eos=True),
    ApiFeatures(token_ids=False, ignore_eos=True),
    ApiFeatures(token_ids=True, ignore_eos=False),
    ApiFeatures(token_ids=False, ignore_eos=False),
)


class _ListedModel(msgspec.Struct):
    """An entry of `GET /v1/models`."""

    id: str
    parent: str | None = None  # set for an adapter


class _ModelList(msgspec.Struct):
    """The body of `GET /v1/models`."""

    data: list[_ListedModel]


def now() -> float:
    """Returns the event loop's time, which is the clock of every `RequestTiming`."""
    return asyncio.get_running_loop().time()


@dataclass(frozen=True)
class CompletionsEndpoint:
    """One model behind a server's `/v1/completions`."""

    session: aiohttp.ClientSession
    url: str
    model: str
    features: ApiFeatures
    # The session sends the key. This copy serves only to hide it in the messages of failures.
    api_key: str | None = field(default=None, repr=False)

    async def complete(self, prompt: list[int], timing: RequestTiming) -> None:
        """Sends one request and fills in its `timing`. A failure is recorded there, not raised."""
        body = self._encode_body(prompt, timing.shape.output_tokens)
        payload = aiohttp.BytesPayload(body, content_type="application/json")
        route = f"{self.url}/completions"
        clock = asyncio.get_running_loop().time  # looked up once, and not for every token
        try:
            async with self.session.post(route, data=payload, allow_redirects=False) as response:
                if response.status != HTTPStatus.OK:
                    timing.failure = await _read_http_failure(response, self.api_key)
                    return
                reader = CompletionStreamReader(timing, self.api_key)
                async for data in response.content.iter_any():
                    reader.feed(data, clock())
                timing.failure = reader.finish(clock())
        except (aiohttp.ClientError, TimeoutError) as error:
            timing.failure = _connection_failure(error)
        finally:
            timing.ended_at = clock()

    def _encode_body(self, prompt: list[int], output_tokens: int) -> bytes:
        stream_options = {"include_usage": True}
        body = {
            "model": self.model,
            "prompt": prompt if self.features.token_ids else _to_words(prompt),
            "max_tokens": output_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": stream_options,
        }
        # Both are vLLM's extensions, and a strict server refuses either.
        if self.features.ignore_eos:
            body["ignore_eos"] = True
            stream_options["continuous_usage_stats"] = True
        return msgspec.json.encode(body)


@asynccontextmanager
async def connect(
    url: str, model: str | None = None, api_key: str | None = None
) -> AsyncIterator[CompletionsEndpoint]:
    """Opens an endpoint, once the server has completed a tiny request.

    Without `model`, the server must list exactly one, not counting adapters.
    """
    url = parse_api_url(url)
    headers = {"Accept-Encoding": "identity"}
    if api_key:
        if not (api_key.isascii() and api_key.isprintable()):
            raise ConfigError(
                "the API key has a line break or another character that a header cannot hold"
            )
        headers["Authorization"] = f"Bearer {api_key}"
    # Each request gets its own connection. A kept one may be closed under the request, or hold one
    # of the server's threads.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S, sock_read=SILENCE_TIMEOUT_S)
    session = aiohttp.ClientSession(connector=connector, timeout=timeout, headers=headers)
    async with session:
        model = model or await _fetch_only_model(session, url, api_key)
        yield await _probe_features(session, url, model, api_key)


def parse_api_url(url: str) -> str:
    """Returns the base URL of OpenAI's routes, given a server's address or that of a route."""
    # These two kinds of URL may hold a secret, so their messages do not show them.
    if re.match(r"([^/]*//)?[^/]*@", url):
        raise ConfigError("a name or password in the URL is not supported; use --api-key")
    if "?" in url:
        raise ConfigError("a query in the URL is not supported; give a key with --api-key")
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError(url)
        parts.hostname.encode("idna")
    except ValueError as error:
        shown = url.rpartition("@")[2]  # a password with a slash passes the check above
        raise ConfigError(
            f"{shown!r} is not a server's address, such as http://127.0.0.1:8000"
        ) from error
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


def failure_to_error(what: str, failure: Failure) -> BatonError:
    """Returns the error to raise for a failed request, which decides the exit status.

    A status below 500, but for 429, is the user's to mend, and gives ConfigError. Anything else is
    the server's or the network's fault, and gives UnavailableError.
    """
    status = failure.status
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return ConfigError(f"{what}: {failure} (give the server's key with --api-key)")
    if status and status < 500 and status != HTTPStatus.TOO_MANY_REQUESTS:
        return ConfigError(f"{what}: {failure}")
    return UnavailableError(f"{what}: {failure}")


async def _fetch_only_model(session: aiohttp.ClientSession, url: str, api_key: str | None) -> str:
    route = f"{url}/models"
    try:
        async with (
            asyncio.timeout(CONNECT_TIMEOUT_S),
            session.get(route, allow_redirects=False) as response,
        ):
            if response.status not in (HTTPStatus.OK, HTTPStatus.NOT_FOUND):
                raise failure_to_error(route, await _read_http_failure(response, api_key))
            models = msgspec.json.decode(await response.read(), type=_ModelList).data
            names = [model.id for model in models if not model.parent]
    except (aiohttp.ClientError, TimeoutError) as error:
        raise failure_to_error(route, _connection_failure(error)) from error
    except (msgspec.DecodeError, UnicodeDecodeError):
        names = []
    if not names:
        raise ConfigError(f"{route} lists no models: check the URL, or name the model with --model")
    if len(names) > 1:
        raise ConfigError(
            f"{route} lists {len(names)} models; choose one with --model: {', '.join(names[:20])}"
        )
    return names[0]


async def _probe_features(
    session: aiohttp.ClientSession, url: str, model: str, api_key: str | None
) -> CompletionsEndpoint:
    """Returns an endpoint with the most exact features that the server accepts."""
    for features in _FEATURES_MOST_EXACT_FIRST:
        endpoint = CompletionsEndpoint(
            session=session, url=url, model=model, features=features, api_key=api_key
        )
        timing = RequestTiming(_PROBE_SHAPE, sent_at=now(), ended_at=now())
        await endpoint.complete([TOKEN_IDS[0], TOKEN_IDS[-1]], timing)
        if timing.failure is None:
            return endpoint
        failure = timing.failure
        if failure.status not in _UNSUPPORTED_STATUSES:
            break
    raise failure_to_error(f"{url}/completions", failure)


def _to_words(prompt: list[int]) -> str:
    """Returns a text of about as many tokens as `prompt`, for a server that refuses token IDs."""
    return "".join(_WORDS[token_id % len(_WORDS)] for token_id in prompt)


async def _read_http_failure(response: aiohttp.ClientResponse, api_key: str | None) -> Failure:
    if location := response.headers.get("Location"):
        message = f"moved to {redact_key(location, api_key)!r}"
    else:
        message = parse_error_message(await response.read(), api_key)
    return Failure(f"HTTP {response.status}", message, response.status)


def _connection_failure(error: Exception) -> Failure:
    if isinstance(error, TimeoutError):
        return Failure("timeout", "the server did not answer in time")
    if isinstance(error, aiohttp.ClientResponseError):
        return Failure("connection failed", "the reply is not HTTP/1.1; is this a gRPC port?")
    return Failure("connection failed", " ".join(str(error).split()))
