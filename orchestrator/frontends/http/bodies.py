"""Reads an HTTP request's body, raw or as a multipart form, within limits on size and time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from baton.errors import InvalidRequestError
from orchestrator.frontends.limits import SizeReporter
from orchestrator.frontends.openai.errors import HttpError
from orchestrator.frontends.openai.json_errors import quoted
from orchestrator.utils.thread_pools import throttle_body_read

MAX_BODY_BYTES = 16 << 20
MAX_FILE_BYTES = 25 << 20  # a form's part named `file`
MAX_FIELD_BYTES = 64 << 10  # each other part
MAX_FIELDS = 64
BODY_TIMEOUT_S = 60.0
_CHUNK_BYTES = 64 << 10


async def read_bytes(http_request: web.Request, report_size: SizeReporter) -> bytearray:
    data = bytearray()
    async with _body_timeout():
        while chunk := await http_request.content.readany():
            if len(data) + len(chunk) > MAX_BODY_BYTES:
                raise HttpError(
                    413, f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB"
                )
            report_size(len(data) + len(chunk))
            data += chunk
            await throttle_body_read(len(data), len(chunk))
    return data


async def read_form(
    http_request: web.Request, report_size: SizeReporter
) -> tuple[bytes, dict[str, str]]:
    """Reads a multipart form. Returns the part named `file`, and the other parts' text by name."""
    if http_request.content_type != "multipart/form-data":
        raise InvalidRequestError("the body must be multipart/form-data, with a part named `file`")
    async with _body_timeout():
        try:
            parts = await _read_parts(http_request, report_size)
        except InvalidRequestError:
            raise
        # aiohttp raises any of these for a malformed form.
        except (ValueError, AssertionError, RuntimeError, HttpProcessingError) as error:
            raise InvalidRequestError(
                f"the body is not valid multipart/form-data: {quoted(str(error))}"
            ) from None
    if "file" not in parts:
        raise InvalidRequestError("`file` is missing")
    return parts.pop("file"), {name: _decode_field(name, data) for name, data in parts.items()}


async def _read_parts(http_request: web.Request, report_size: SizeReporter) -> dict[str, bytes]:
    parts: dict[str, bytes] = {}
    reader = await http_request.multipart()
    size = 0
    for _ in range(MAX_FIELDS + 1):
        part = await reader.next()
        if part is None:
            return parts
        if not isinstance(part, BodyPartReader) or not part.name:
            raise InvalidRequestError(
                "each part of the form must have a name, and no parts of its own"
            )
        name = part.name
        if name in parts and not name.endswith("[]"):
            raise InvalidRequestError(f"the form has {quoted(name)} twice")
        data = bytearray()
        limit = MAX_FILE_BYTES if name == "file" else MAX_FIELD_BYTES
        while not part.at_eof():
            data += await part.read_chunk(_CHUNK_BYTES)
            if len(data) > limit:
                limit_text = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
                raise HttpError(413, f"{quoted(name)} is larger than the limit of {limit_text}")
            report_size(size + len(data))
        parts[name] = bytes(data)
        size += len(data)
    raise InvalidRequestError(f"the form has more than {MAX_FIELDS} parts")


def _decode_field(name: str, data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidRequestError(f"{quoted(name)} is not UTF-8") from None


@asynccontextmanager
async def _body_timeout() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            yield
    except TimeoutError:
        raise HttpError(408, f"the body did not arrive within {BODY_TIMEOUT_S:g} s") from None
