"""Receives an adapter as a stream of gRPC messages."""

import asyncio
from collections.abc import AsyncIterator

from baton import protobuf
from baton.adapter import MAX_ADAPTER_BYTES, require_loadable_size
from baton.errors import InvalidRequestError, OverloadedError
from baton.v1 import baton_pb2 as pb
from orchestrator.frontends.access import Access
from orchestrator.frontends.limits import CallBudget
from orchestrator.service.service import Service

UPLOAD_TIMEOUT_S = 600.0
_PART_BYTES = 64  # that even an empty one takes


class AdapterUploads:
    """They have a budget of their own, because one can be larger than that of all other calls."""

    def __init__(self, service: Service, access: Access) -> None:
        self._service = service
        self._access = access
        self._budget = CallBudget(MAX_ADAPTER_BYTES)

    async def receive(self, messages: AsyncIterator[pb.AdapterUpload]) -> None:
        with self._budget.open_call() as grow_to:
            try:
                async with asyncio.timeout(UPLOAD_TIMEOUT_S):
                    first = await anext(messages, pb.AdapterUpload())
                    if isinstance(key := protobuf.adapter_key(first.adapter), str):
                        self._access.require_administration()
                    grow_to(size := first.ByteSize())
                    parts = [first.adapter.weights]
                    async for message in messages:
                        parts.append(part := message.adapter.weights)
                        if message != pb.AdapterUpload(adapter=pb.Adapter(weights=part)):
                            raise InvalidRequestError(
                                "after the first message, an upload may have only weights"
                            )
                        require_loadable_size(size := size + len(part) + _PART_BYTES)
                        grow_to(size)
            except TimeoutError:
                raise OverloadedError(
                    f"the upload was cut off after {UPLOAD_TIMEOUT_S:g} s"
                ) from None
            await self._service.load_adapter(key, first.adapter.config, parts, first.cache_salt)
