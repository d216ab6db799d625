"""Runs the intake's work off the event loop."""

import asyncio
from collections.abc import Sequence

from baton.request import Request
from orchestrator.requests.flight import NewRequest
from orchestrator.requests.intake import Intake


class Reception:
    def __init__(self, intake: Intake) -> None:
        self._intake = intake

    async def admit(self, requests: Sequence[Request]) -> list[NewRequest | Request]:
        return await asyncio.to_thread(lambda: [self._intake.admit(request) for request in requests])

    async def tokenize(self, request: Request, add_special_tokens: bool) -> list[int]:
        return await asyncio.to_thread(self._intake.tokenize, request, add_special_tokens)

    async def detokenize(self, token_ids: list[int]) -> str:
        return await asyncio.to_thread(self._intake.detokenize, token_ids)
