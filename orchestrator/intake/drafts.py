"""Checks a caller's draft."""

import numpy as np

from baton.errors import InvalidRequestError
from baton.request import Draft
from orchestrator.intake.limits import Limits

MAX_DRAFT_TOKENS = 4096


def check_draft(draft: Draft, limits: Limits) -> None:
    if not 0 < (length := len(draft.token_ids)) <= MAX_DRAFT_TOKENS:
        raise InvalidRequestError(f"draft.token_ids must have from 1 to {MAX_DRAFT_TOKENS} entries, not {length}")
    limits.check_vocabulary("draft.token_ids", draft.token_ids)
    if (threshold := draft.acceptance_threshold) is not None and not 0 < threshold <= 1:
        raise InvalidRequestError(f"draft.acceptance_threshold must be above 0 and at most 1, not {threshold}")
    if draft.logits is None:
        return
    if len(draft.logits) != 4 * length * limits.vocab_size:
        raise InvalidRequestError(
            f"draft.logits has {len(draft.logits)} bytes, but {length} rows of this model's {limits.vocab_size} "
            f"float32 numbers take {4 * length * limits.vocab_size}"
        )
    if not np.isfinite(np.frombuffer(draft.logits, np.float32).reshape(length, -1).max(axis=1)).all():
        raise InvalidRequestError("each row of draft.logits needs a finite number, and may hold neither NaN nor +inf")
