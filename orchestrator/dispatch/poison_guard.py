"""The requests that workers have failed under. Any of them may be the cause, so a last try runs beside no other."""

from baton.config import MAX_DRAFT_LENGTH, ClusterConfig, Role
from baton.messages import BeamStep, Token
from orchestrator.dispatch.request_state import RequestState

# more than one, which a request that kills every decode step still gets from each prefill
TOKENS_TO_CLEAR = 8


class PoisonRequestGuard:
    """A request is cleared once each of its sequences is past the point that a failed worker can have reached.

    That is TOKENS_TO_CLEAR more tokens, plus the draft tokens that one step can check: a step that fails reports none.
    """

    def __init__(self, config: ClusterConfig) -> None:
        self._max_tries = config.max_request_tries
        self._max_draft_len = _longest_draft(config)
        # until each running try is cleared, by sequence
        self._tokens_left: dict[RequestState, dict[int, int]] = {}
        self._in_line: dict[int, RequestState] = {}  # for their last try

    def is_on_last_try(self, req_state: RequestState) -> bool:
        return 0 < req_state.failed_tries == self._max_tries - 1

    def line_up(self, req_state: RequestState) -> None:
        self._in_line[req_state.key.global_id] = req_state

    def take_next(self) -> RequestState | None:
        """One whose last try may start now."""
        if self._tokens_left or not self._in_line:
            return None
        return self._in_line.pop(next(iter(self._in_line)))

    def on_start(self, req_state: RequestState) -> None:
        if not req_state.failed_tries:
            return
        own_draft_len = (
            min(len(req_state.tokenized.draft.token_ids), MAX_DRAFT_LENGTH)
            if req_state.tokenized.draft
            else 0
        )
        num_tokens = TOKENS_TO_CLEAR + max(own_draft_len, self._max_draft_len)
        self._tokens_left[req_state] = dict.fromkeys(_unfinished_sequences(req_state), num_tokens)

    def on_token(self, req_state: RequestState, token: Token | BeamStep) -> None:
        """Call it for each token that the answer has taken."""
        tokens_left = self._tokens_left[req_state]
        index = token.sequence_index if isinstance(token, Token) else 0
        if index not in tokens_left:
            return
        tokens_left[index] -= 1
        if index in req_state.history.finished or not tokens_left[index]:
            del tokens_left[index]
        if not tokens_left:
            self.clear(req_state)

    def clear(self, req_state: RequestState) -> None:
        req_state.failed_tries = 0
        req_state.failed_on.clear()
        self.discard(req_state)

    def discard(self, req_state: RequestState) -> None:
        self._tokens_left.pop(req_state, None)
        self._in_line.pop(req_state.key.global_id, None)


def _longest_draft(config: ClusterConfig) -> int:
    """The most tokens that any worker's drafter guesses in a step, also on workers that may be added later."""
    sections = [config.section(role) for role in Role]
    workers = [*sections, *(instance for section in sections for instance in section.instances)]
    return max(
        (each.speculative_config.max_length for each in workers if each.speculative_config),
        default=0,
    )


def _unfinished_sequences(req_state: RequestState) -> set[int]:
    """By index. The beams of a search advance together, so they count as one sequence."""
    if req_state.tokenized.beams or req_state.tokenized.width == 1:
        return {0}
    return set(range(req_state.tokenized.width)) - req_state.history.finished
