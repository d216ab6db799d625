"""Reads a request's body, within limits on its size and its time."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from baton.errors import InvalidRequestError
from orchestrator.frontends.openai.errors import HttpError
from orchestrator.frontends.openai.json_errors import quoted
from orchestrator.utils.thread_pools import pace_reading

MAX_BODY_BYTES = 16 << 20
MAX_FILE_BYTES = 25 << 20
MAX_FIELD_BYTES = 64 << 10
MAX_FIELDS = 64
BODY_TIMEOUT_S = 60.0
_CHUNK_BYTES = 64 << 10


async def read_bytes(http: web.Request, grow_to: Callable[[int], None]) -> bytearray:
    data = bytearray()
    async with _in_time():
        while chunk := await http.content.readany():
            if len(data) + len(chunk) > MAX_BODY_BYTES:
                raise HttpError(
                    413, f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB"
                )
            grow_to(len(data) + len(chunk))
            data += chunk
            await pace_reading(len(data), len(chunk))
    return data


async def read_form(
    http: web.Request, grow_to: Callable[[int], None]
) -> tuple[bytes, dict[str, str]]:
    """The part that is named `file`, and the text of the others."""
    if http.content_type != "multipart/form-data":
        raise InvalidRequestError("the body must be multipart/form-data, with a part named `file`")
    async with _in_time():
        try:
            parts = await _read_parts(http, grow_to)
        except InvalidRequestError:
            raise
        # aiohttp raises all of these
        except (ValueError, AssertionError, RuntimeError, HttpProcessingError) as error:
            raise InvalidRequestError(
                f"the body is not valid multipart/form-data: {quoted(str(error))}"
            ) from None
    if "file" not in parts:
        raise InvalidRequestError("`file` is missing")
    return parts.pop("file"), {name: _text(name, data) for name, data in parts.items()}


async def _read_parts(http: web.Request, grow_to: Callable[[int], None]) -> dict[str, bytes]:
    parts: dict[str, bytes] = {}
    reader = await http.multipart()
    size = 0
    for _ in range(MAX_FIELDS + 1):
        if (part := await reader.next()) is None:
            return parts
        if not isinstance(part, BodyPartReader) or not (name := part.name):
            raise InvalidRequestError(
                "each part of the form must have a name, and no parts of its own"
            )
        if name in parts and not name.endswith("[]"):
            raise InvalidRequestError(f"the form has {quoted(name)} twice")
        data = bytearray()
        limit = MAX_FILE_BYTES if name == "file" else MAX_FIELD_BYTES
        while not part.at_eof():
            data += await part.read_chunk(_CHUNK_BYTES)
            if len(data) > limit:
                shown = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
                raise HttpError(413, f"{quoted(name)} is larger than the limit of {shown}")
            grow_to(size + len(data))
        parts[name] = bytes(data)
        size = size + len(data)
    raise InvalidRequestError(f"the form has more than {MAX_FIELDS} parts")


def _text(name: str, data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidRequestError(f"{quoted(name)} is not UTF-8") from None


@asynccontextmanager
async def _in_time() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            yield
    except TimeoutError:
        raise HttpError(408, f"the body did not arrive within {BODY_TIMEOUT_S:g} s") from None
