"""One model on an OpenAI-compatible server: finding it, and streaming completions from it."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from urllib.parse import urlsplit

import aiohttp
import msgspec

from baton.credentials import without_key
from baton.errors import BatonError, ConfigError, UnavailableError
from orchestrator.cli.bench.stream import StreamReader, error_message
from orchestrator.cli.bench.timeline import Failure, RequestTiming
from orchestrator.cli.bench.workload import TOKEN_IDS, RequestShape

CONNECT_TIMEOUT_S = 30
SILENCE_TIMEOUT_S = 600
_PROBE = RequestShape(input_tokens=2, output_tokens=2)
_NOT_UNDERSTOOD = (400, 422, 500)
# After a space, each is one token in common vocabularies.
_WORDS = "the of and to in is it you that he was for on are with as his they be at one have this from or had by"
_WORD_LIST = [f" {word}" for word in _WORDS.split()]


@dataclass(frozen=True)
class ApiFeatures:
    """What a server understands, of the two things that make a request's lengths exact."""

    token_ids: bool
    ignore_eos: bool


_DIALECTS = [
    ApiFeatures(token_ids, ignore_eos)
    for ignore_eos in (True, False)
    for token_ids in (True, False)
]


class _Model(msgspec.Struct):
    id: str
    parent: str | None = None  # of an adapter


class _ModelList(msgspec.Struct):
    data: list[_Model]


def now() -> float:
    return asyncio.get_running_loop().time()


@dataclass(frozen=True)
class Endpoint:
    session: aiohttp.ClientSession
    url: str
    model: str
    dialect: ApiFeatures
    # the session sends it; this copy is to hide it in failures
    api_key: str | None = field(default=None, repr=False)

    async def complete(self, prompt: list[int], timeline: RequestTiming) -> None:
        """Sends one request and fills in its timeline. A failure is recorded there, and not raised."""
        body = aiohttp.BytesPayload(
            self._body(prompt, timeline.shape.output_tokens), content_type="application/json"
        )
        clock = asyncio.get_running_loop().time
        try:
            async with self.session.post(
                f"{self.url}/completions", data=body, allow_redirects=False
            ) as reply:
                if reply.status != HTTPStatus.OK:
                    timeline.failure = await _refusal(reply, self.api_key)
                    return
                reader = StreamReader(timeline, self.api_key)
                async for data in reply.content.iter_any():
                    reader.feed(data, clock())
                timeline.failure = reader.end(clock())
        except (aiohttp.ClientError, TimeoutError) as error:
            timeline.failure = _broken_connection(error)
        finally:
            timeline.ended_at = clock()

    def _body(self, prompt: list[int], output_tokens: int) -> bytes:
        stream_options = {"include_usage": True}
        body = {
            "model": self.model,
            "prompt": prompt
            if self.dialect.token_ids
            else "".join(_WORD_LIST[i % len(_WORD_LIST)] for i in prompt),
            "max_tokens": output_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": stream_options,
        }
        # both are vLLM's extensions, and a strict server refuses either
        if self.dialect.ignore_eos:
            body["ignore_eos"] = stream_options["continuous_usage_stats"] = True
        return msgspec.json.encode(body)


@asynccontextmanager
async def connect(
    url: str, model: str | None = None, api_key: str | None = None
) -> AsyncIterator[Endpoint]:
    """Yields once the server has answered a tiny request. Without `model`, it must serve exactly one."""
    url = api_url(url)
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise ConfigError(
            "the API key has a line break or another character that a header cannot hold"
        )
    async with aiohttp.ClientSession(
        # A connection for each request: a kept one may be closed under it, or hold one of the server's threads.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S, sock_read=SILENCE_TIMEOUT_S),
        headers={"Accept-Encoding": "identity"}
        | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
    ) as session:
        yield await _probe(session, url, model or await _only_model(session, url, api_key), api_key)


def api_url(url: str) -> str:
    """The address that OpenAI's routes are under, from a server's address or that of a route."""
    # These two may hold a secret, so their messages do not show the URL.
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
        shown = url.rpartition("@")[2]  # a password may have a slash
        raise ConfigError(
            f"{shown!r} is not a server's address, such as http://127.0.0.1:8000"
        ) from error
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


def as_error(what: str, failure: Failure) -> BatonError:
    """A refusal is the caller's to mend. Anything else is the server's or the network's."""
    if failure.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return ConfigError(f"{what}: {failure} (give the server's key with --api-key)")
    is_refusal = (
        failure.status and failure.status < 500 and failure.status != HTTPStatus.TOO_MANY_REQUESTS
    )
    return (ConfigError if is_refusal else UnavailableError)(f"{what}: {failure}")


async def _only_model(session: aiohttp.ClientSession, url: str, api_key: str | None) -> str:
    route = f"{url}/models"
    try:
        async with (
            asyncio.timeout(CONNECT_TIMEOUT_S),
            session.get(route, allow_redirects=False) as reply,
        ):
            if reply.status not in (HTTPStatus.OK, HTTPStatus.NOT_FOUND):
                raise as_error(route, await _refusal(reply, api_key))
            models = msgspec.json.decode(await reply.read(), type=_ModelList).data
            names = [each.id for each in models if not each.parent]
    except (aiohttp.ClientError, TimeoutError) as error:
        raise as_error(route, _broken_connection(error)) from error
    except (msgspec.DecodeError, UnicodeDecodeError):
        names = []
    if not names:
        raise ConfigError(f"{route} lists no models: check the URL, or name the model with --model")
    if len(names) > 1:
        raise ConfigError(
            f"{route} lists {len(names)} models; choose one with --model: {', '.join(names[:20])}"
        )
    return names[0]


async def _probe(
    session: aiohttp.ClientSession, url: str, model: str, api_key: str | None
) -> Endpoint:
    """Takes the most exact dialect that the server answers."""
    for dialect in _DIALECTS:
        endpoint = Endpoint(session, url, model, dialect, api_key)
        timeline = RequestTiming(_PROBE, now(), now())
        await endpoint.complete([TOKEN_IDS[0], TOKEN_IDS[-1]], timeline)
        if timeline.failure is None:
            return endpoint
        failure = timeline.failure
        if failure.status not in _NOT_UNDERSTOOD:
            break
    raise as_error(f"{url}/completions", failure)


async def _refusal(reply: aiohttp.ClientResponse, api_key: str | None) -> Failure:
    location = reply.headers.get("Location")
    message = (
        f"moved to {without_key(location, api_key)!r}"
        if location
        else error_message(await reply.read(), api_key)
    )
    return Failure(f"HTTP {reply.status}", message, reply.status)


def _broken_connection(error: Exception) -> Failure:
    if isinstance(error, TimeoutError):
        return Failure("timeout", "the server did not answer in time")
    if isinstance(error, aiohttp.ClientResponseError):
        return Failure("connection failed", "the reply is not HTTP/1.1; is this a gRPC port?")
    return Failure("connection failed", " ".join(str(error).split()))
