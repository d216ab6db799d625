"""Loads the images of a chat: decodes `data:` URLs, and fetches http and https URLs.

Only the hosts in `allowed_media_domains` are ever contacted. URLs are keyed by their path in the
body, such as `messages[0].content[1].image_url`, which error messages name.
"""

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
from orchestrator.utils.thread_pools import run_in_pool_if_large

MAX_FETCHES = 16
MAX_FETCHED_BYTES = 16 << 20  # for a request's images together
FETCH_TIMEOUT_S = 10.0  # for a request's images together
MAX_REDIRECTS = 3
MAX_URL_CHARS = 8000
_REDIRECT_STATUSES = frozenset({301, 302, 303, 307, 308})


async def load_images(
    urls: Mapping[str, str],
    allowed_media_domains: Collection[str],
    on_fetched: Callable[[int], None],
) -> list[Image]:
    """Returns the image of each URL, in order. Every URL is checked before any is fetched.

    `on_fetched` is told how many bytes have been fetched so far, and may raise to stop.
    """
    inline = {path: url for path, url in urls.items() if url[:5].lower() == "data:"}
    if len(urls) - len(inline) > MAX_FETCHES and allowed_media_domains:
        raise InvalidRequestError(f"`messages` may have at most {MAX_FETCHES} images to fetch")
    remote = {
        path: _parse_allowed_url(path, url, allowed_media_domains)
        for path, url in urls.items()
        if path not in inline
    }
    inline_size = sum(map(len, inline.values()))
    files = await run_in_pool_if_large(inline_size, partial(_decode_data_urls, inline))
    if remote:
        files |= await _ImageFetcher(on_fetched).fetch_all(remote)
    return [Image(data=files[path]) for path in urls]


def _decode_data_urls(urls: Mapping[str, str]) -> dict[str, bytes]:
    files = {}
    for path, url in urls.items():
        header, _, text = url.partition(",")
        if not header.lower().endswith(";base64"):
            raise InvalidRequestError(f"{path}: a data URL must begin like data:image/png;base64,")
        text = text.replace("\r", "").replace("\n", "")  # many encoders wrap their lines
        padding = "=" * (-len(text) % 4)
        try:
            files[path] = base64.b64decode(text + padding, validate=True)
        except ValueError:
            raise InvalidRequestError(f"{path}: the data URL is not valid base64") from None
        if not files[path]:
            raise InvalidRequestError(f"{path}: the data URL is empty")
    return files


def _parse_allowed_url(path: str, text: str, allowed_media_domains: Collection[str]) -> URL:
    """Parses a URL. Raises InvalidRequestError unless the server may fetch it."""
    if len(text) > MAX_URL_CHARS:
        raise InvalidRequestError(
            f"{path}: only a data: URL may have more than {MAX_URL_CHARS} characters"
        )
    try:
        url = URL(text)
        names = {url.host, url.raw_host}
    except ValueError:
        raise InvalidRequestError(f"{path}: the URL is malformed") from None
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise InvalidRequestError(f"{path}: the URL must begin with data:, http:// or https://")
    if names.isdisjoint(host.lower() for host in allowed_media_domains):
        raise InvalidRequestError(
            f"{path}: the host {quoted(url.raw_host)} is not in the server's "
            "allowed_media_domains; send a data: URL"
        )
    if url.raw_user is not None or url.raw_password is not None:
        raise InvalidRequestError(f"{path}: the URL may not have a user or a password")
    return url


class _ImageFetcher:
    """The fetcher of one request's images, which share one deadline and one size limit."""

    def __init__(self, on_fetched: Callable[[int], None]) -> None:
        self._on_fetched = on_fetched
        self._num_bytes = 0
        self._deadline = asyncio.get_running_loop().time() + FETCH_TIMEOUT_S

    async def fetch_all(self, urls: Mapping[str, URL]) -> dict[str, bytes]:
        """Fetches the URLs concurrently. The first failure cancels the rest, and is raised."""
        session = aiohttp.ClientSession(
            headers={"Accept-Encoding": "identity", "User-Agent": f"baton/{VERSION}"},
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            trust_env=False,  # no proxy, and no passwords from .netrc
        )
        try:
            async with session, asyncio.TaskGroup() as group:
                tasks = {
                    path: group.create_task(self._fetch_one(session, path, url))
                    for path, url in urls.items()
                }
        except* BatonError as errors:
            raise errors.exceptions[0] from None
        return {path: task.result() for path, task in tasks.items()}

    async def _fetch_one(self, session: aiohttp.ClientSession, path: str, url: URL) -> bytes:
        try:
            async with asyncio.timeout_at(self._deadline):
                return await self._get_with_redirects(session, url)
        except InvalidRequestError as error:
            cause = str(error)
        except TimeoutError:
            cause = f"it did not arrive within {FETCH_TIMEOUT_S:g} s"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            cause = type(error).__name__  # the error's text would reveal the server's network
        raise InvalidRequestError(f"{path}: cannot fetch the image from {url.raw_host}: {cause}")

    async def _get_with_redirects(self, session: aiohttp.ClientSession, url: URL) -> bytes:
        """Fetches a URL. A redirect must stay on the same host, and must not leave https."""
        for _ in range(1 + MAX_REDIRECTS):
            async with session.get(url, allow_redirects=False) as response:
                if response.status not in _REDIRECT_STATUSES:
                    return await self._read_response(response)
                target = url.join(URL(response.headers.get("Location", "")))
            if target.raw_host != url.raw_host or target.scheme not in (url.scheme, "https"):
                raise InvalidRequestError("it redirects to another host, or away from https")
            url = target
        raise InvalidRequestError(f"it redirects more than {MAX_REDIRECTS} times")

    async def _read_response(self, response: aiohttp.ClientResponse) -> bytes:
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
