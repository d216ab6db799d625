"""Gets the files that a chat's image URLs stand for. Only hosts that the operator lists are ever contacted."""

import asyncio
import base64
from collections.abc import Callable, Collection, Mapping
from functools import partial

import aiohttp
from yarl import URL

from baton.errors import BatonError, InvalidRequestError
from baton.inputs import Image
from baton.version import VERSION
from orchestrator.frontends.openai.json_errors import quoted
from orchestrator.utils.thread_pools import in_lane_if_large

MAX_FETCHES = 16
MAX_FETCHED_BYTES = 16 << 20  # for a request's images together
FETCH_TIMEOUT_S = 10.0  # likewise
MAX_REDIRECTS = 3
MAX_URL_CHARS = 8000
_REDIRECTS = frozenset({301, 302, 303, 307, 308})


async def load_images(
    urls: Mapping[str, str], hosts: Collection[str], on_fetched: Callable[[int], None]
) -> list[Image]:
    """`urls` are by their places in the body. `on_fetched` hears how many bytes have come so far, and may refuse."""
    inline = {where: url for where, url in urls.items() if url[:5].lower() == "data:"}
    if len(urls) - len(inline) > MAX_FETCHES and hosts:
        raise InvalidRequestError(f"`messages` may have at most {MAX_FETCHES} images to fetch")
    remote = {
        where: _allowed(where, url, hosts) for where, url in urls.items() if where not in inline
    }
    files = await in_lane_if_large(sum(map(len, inline.values())), partial(_decoded, inline))
    if remote:
        files |= await _Fetch(on_fetched).all(remote)
    return [Image(data=files[where]) for where in urls]


def _decoded(urls: Mapping[str, str]) -> dict[str, bytes]:
    files = {}
    for where, url in urls.items():
        header, _, text = url.partition(",")
        if not header.lower().endswith(";base64"):
            raise InvalidRequestError(f"{where}: a data URL must begin like data:image/png;base64,")
        text = text.replace("\r", "").replace("\n", "")  # many encoders wrap their lines
        try:
            files[where] = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
        except ValueError:
            raise InvalidRequestError(f"{where}: the data URL is not valid base64") from None
        if not files[where]:
            raise InvalidRequestError(f"{where}: the data URL is empty")
    return files


def _allowed(where: str, text: str, hosts: Collection[str]) -> URL:
    if len(text) > MAX_URL_CHARS:
        raise InvalidRequestError(
            f"{where}: only a data: URL may have more than {MAX_URL_CHARS} characters"
        )
    try:
        url = URL(text)
        names = {url.host, url.raw_host}
    except ValueError:
        raise InvalidRequestError(f"{where}: the URL is malformed") from None
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise InvalidRequestError(f"{where}: the URL must begin with data:, http:// or https://")
    if names.isdisjoint(host.lower() for host in hosts):
        raise InvalidRequestError(
            f"{where}: the host {quoted(url.raw_host)} is not in the server's allowed_media_domains; send a data: URL"
        )
    if url.raw_user is not None or url.raw_password is not None:
        raise InvalidRequestError(f"{where}: the URL may not have a user or a password")
    return url


class _Fetch:
    """Of one request's images, which share its limits."""

    def __init__(self, on_fetched: Callable[[int], None]) -> None:
        self._on_fetched = on_fetched
        self._num_bytes = 0
        self._deadline = asyncio.get_running_loop().time() + FETCH_TIMEOUT_S

    async def all(self, urls: Mapping[str, URL]) -> dict[str, bytes]:
        session = aiohttp.ClientSession(
            headers={"Accept-Encoding": "identity", "User-Agent": f"baton/{VERSION}"},
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            trust_env=False,  # no proxy, and no passwords from .netrc
        )
        try:
            async with session, asyncio.TaskGroup() as group:
                tasks = {
                    where: group.create_task(self._one(session, where, url))
                    for where, url in urls.items()
                }
        except* BatonError as errors:
            raise errors.exceptions[0] from None
        return {where: task.result() for where, task in tasks.items()}

    async def _one(self, session: aiohttp.ClientSession, where: str, url: URL) -> bytes:
        try:
            async with asyncio.timeout_at(self._deadline):
                return await self._follow(session, url)
        except InvalidRequestError as error:
            cause = str(error)
        except TimeoutError:
            cause = f"it did not arrive within {FETCH_TIMEOUT_S:g} s"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            cause = type(error).__name__  # its text would show the server's network
        raise InvalidRequestError(f"{where}: cannot fetch the image from {url.raw_host}: {cause}")

    async def _follow(self, session: aiohttp.ClientSession, url: URL) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            async with session.get(url, allow_redirects=False) as response:
                if response.status not in _REDIRECTS:
                    return await self._read(response)
                target = url.join(URL(response.headers.get("Location", "")))
            if target.raw_host != url.raw_host or target.scheme not in (url.scheme, "https"):
                raise InvalidRequestError("it redirects to another host, or away from https")
            url = target
        raise InvalidRequestError(f"it redirects more than {MAX_REDIRECTS} times")

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        if response.status != 200:
            raise InvalidRequestError(f"the status is {response.status}")
        chunks = []
        async for chunk in response.content.iter_any():
            self._num_bytes += len(chunk)
            if max(self._num_bytes, response.content_length or 0) > MAX_FETCHED_BYTES:
                raise InvalidRequestError(
                    f"a request may fetch at most {MAX_FETCHED_BYTES >> 20} MiB"
                )
            self._on_fetched(self._num_bytes)
            chunks.append(chunk)
        if not chunks:
            raise InvalidRequestError("the file is empty")
        return b"".join(chunks)
