"""Checks a table of virtual tokens, and gives a prompt its IDs."""

import numpy as np

from baton.adapter import PromptTable
from baton.errors import InvalidRequestError
from baton.messages import VirtualTokens
from orchestrator.intake.limits import Limits

MAX_VIRTUAL_TOKENS = 16384


def virtual_tokens_of(table: PromptTable, limits: Limits) -> VirtualTokens:
    if table.width != limits.hidden_size:
        raise InvalidRequestError(f"prompt_table.width is {table.width}, but this model's is {limits.hidden_size}")
    num_rows, excess = divmod(len(table.data), 4 * table.width)
    if excess or not 0 < num_rows <= MAX_VIRTUAL_TOKENS:
        raise InvalidRequestError(
            f"prompt_table.data has {len(table.data)} bytes, which are not 1 to {MAX_VIRTUAL_TOKENS} rows of "
            f"{table.width} float32 numbers"
        )
    if not np.isfinite(np.frombuffer(table.data, np.float32)).all():
        raise InvalidRequestError("prompt_table.data may hold only finite numbers")
    return VirtualTokens(limits.vocab_size, 4 * table.width, table.data)


def with_virtual_ids(prompt: list[int], virtual: VirtualTokens, always_in_front: bool) -> list[int]:
    own = range(virtual.first_id, virtual.first_id + len(virtual.rows) // virtual.row_bytes)
    if (highest := max(prompt)) < own.start:
        return [*own, *prompt]
    if always_in_front or highest not in own:
        allowed = own.start if always_in_front else own.stop
        raise InvalidRequestError(f"token ID {highest} in the prompt is neither real nor virtual (0 to {allowed - 1})")
    return prompt
