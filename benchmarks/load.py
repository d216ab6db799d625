"""Sends streaming completion requests to any OpenAI-compatible server, and times them."""

import asyncio
import json
import random
import time
from dataclasses import dataclass
from typing import Any

import aiohttp

from benchmarks.errors import BenchmarkError

# Ordinary tokens in every supported family: special ones lie at either end of a vocabulary.
TOKEN_IDS = range(1000, 30000)
GET_TIMEOUT = aiohttp.ClientTimeout(total=10)
COMPLETION_TIMEOUT = aiohttp.ClientTimeout(total=300)


@dataclass(frozen=True, kw_only=True)
class Load:
    """Requests that are all sent at once."""

    streams: int
    prompt_tokens: int
    output_tokens: int

    def prompts(self, rng: random.Random) -> list[list[int]]:
        return [rng.choices(TOKEN_IDS, k=self.prompt_tokens) for _ in range(self.streams)]


@dataclass(frozen=True, kw_only=True)
class Completion:
    prompt_tokens: int
    output_tokens: int
    first_chunk_tokens: int
    sent_at: float
    first_chunk_at: float
    last_chunk_at: float


def is_healthy(url: str) -> bool:
    try:
        _get(f"{url}/health")
    except BenchmarkError:
        return False
    return True


def get_json(url: str) -> Any:
    return json.loads(_get(url))


def complete_all(url: str, prompts: list[list[int]], output_tokens: int) -> list[Completion]:
    """Sends every prompt at once, and checks that the server did all the work for each."""
    model = get_json(f"{url}/v1/models")["data"][0]["id"]

    async def send() -> list[Completion]:
        async with aiohttp.ClientSession(timeout=COMPLETION_TIMEOUT) as session:
            return await asyncio.gather(*(_complete(session, url, model, prompt, output_tokens) for prompt in prompts))

    try:
        return asyncio.run(send())
    except (aiohttp.ClientError, TimeoutError) as error:
        raise BenchmarkError(f"a request to {url} failed: {str(error) or 'no answer'}") from error


def _get(url: str) -> bytes:
    async def get() -> bytes:
        async with aiohttp.request("GET", url, raise_for_status=True, timeout=GET_TIMEOUT) as reply:
            return await reply.read()

    try:
        return asyncio.run(get())
    except (aiohttp.ClientError, TimeoutError) as error:
        raise BenchmarkError(f"cannot read {url}: {str(error) or 'no answer'}") from error


async def _complete(
    session: aiohttp.ClientSession, url: str, model: str, prompt: list[int], output_tokens: int
) -> Completion:
    body = {
        "model": model,
        "prompt": prompt,
        "max_tokens": output_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }
    usage: dict[str, Any] = {}
    chunk_times: list[float] = []
    first_chunk_tokens = 1
    sent_at = time.perf_counter()
    async with session.post(f"{url}/v1/completions", json=body) as reply:
        if reply.status != 200:
            raise BenchmarkError(f"{url} answered {reply.status}: {await reply.text()}")
        async for line in reply.content:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            event = json.loads(line[5:])
            if "error" in event:
                raise BenchmarkError(f"{url} sent an error: {event['error']}")
            usage = event.get("usage") or usage
            if event.get("choices"):
                if not chunk_times:
                    first_chunk_tokens = usage.get("completion_tokens", 1)
                chunk_times.append(time.perf_counter())
    if not chunk_times:
        raise BenchmarkError(f"{url} streamed no tokens")
    _check_usage(url, usage, len(prompt), output_tokens)
    return Completion(
        prompt_tokens=len(prompt),
        output_tokens=output_tokens,
        first_chunk_tokens=first_chunk_tokens,
        sent_at=sent_at,
        first_chunk_at=chunk_times[0],
        last_chunk_at=chunk_times[-1],
    )


def _check_usage(url: str, usage: dict[str, Any], prompt_tokens: int, output_tokens: int) -> None:
    for name, asked in (("prompt_tokens", prompt_tokens), ("completion_tokens", output_tokens)):
        if usage.get(name) != asked:
            raise BenchmarkError(f"{url} reports {name} = {usage.get(name)}, but was asked for {asked}")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    if cached > 1:  # two random prompts may begin with the same token
        raise BenchmarkError(f"{url} had {cached} tokens of a prompt cached: restart it, or use another --seed")
