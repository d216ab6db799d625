"""Receives a LoRA adapter as a stream of gRPC messages, for the LoadAdapter call."""

import asyncio
from collections.abc import AsyncIterator

from baton import protobuf
from baton.adapter import MAX_ADAPTER_BYTES, require_loadable_size
from baton.errors import InvalidRequestError, OverloadedError
from baton.v1 import baton_pb2 as pb
from orchestrator.frontends.access import AccessPolicy
from orchestrator.frontends.limits import CallBudget
from orchestrator.service.service import Service

UPLOAD_TIMEOUT_S = 600.0
_PART_OVERHEAD_BYTES = 64  # the memory that even an empty part takes


class AdapterUploads:
    """The receiver of adapter uploads.

    Uploads have their own memory budget, because one can exceed the budget of all other calls.
    """

    def __init__(self, service: Service, access: AccessPolicy) -> None:
        self._service = service
        self._access = access
        self._budget = CallBudget(MAX_ADAPTER_BYTES)

    async def receive(self, messages: AsyncIterator[pb.AdapterUpload]) -> None:
        """Collects one upload and loads its adapter.

        The first message describes the adapter, and any others carry more of its weights. Loading
        an adapter under a name, rather than an ID, counts as administration.
        """
        with self._budget.open_call() as report_size:
            try:
                async with asyncio.timeout(UPLOAD_TIMEOUT_S):
                    first = await anext(messages, pb.AdapterUpload())
                    key = protobuf.adapter_key_from_proto(first.adapter)
                    if isinstance(key, str):
                        self._access.require_administration()
                    size = first.ByteSize()
                    report_size(size)
                    parts = [first.adapter.weights]
                    async for message in messages:
                        part = message.adapter.weights
                        parts.append(part)
                        if message != pb.AdapterUpload(adapter=pb.Adapter(weights=part)):
                            raise InvalidRequestError(
                                "after the first message, an upload may have only weights"
                            )
                        size += len(part) + _PART_OVERHEAD_BYTES
                        require_loadable_size(size)
                        report_size(size)
            except TimeoutError:
                raise OverloadedError(
                    f"the upload was cut off after {UPLOAD_TIMEOUT_S:g} s"
                ) from None
            await self._service.load_adapter(key, first.adapter.config, parts, first.cache_salt)
