"""Keeps a poison request, one that kills every worker it runs on, from failing other requests.

When a worker dies, any request that it had may be the cause, so each uses up one of its
`max_request_tries`. A request's last attempt starts only when no other possibly poison request is
running. So a request is not given up for sharing its workers with the poison one every time.
"""

from baton.config import MAX_DRAFT_LENGTH, ClusterConfig, Role
from baton.messages import BeamStep, Token
from orchestrator.dispatch.request_state import RequestState

# One token would not do: a request that kills every decode step still gets one from each prefill.
TOKENS_TO_CLEAR = 8


class PoisonRequestGuard:
    """Watches the requests that have failed an attempt, and queues their last attempts.

    A request is cleared, and gets all its attempts back, once each of its sequences is past the
    point that the failed worker can have reached. That is TOKENS_TO_CLEAR more tokens, plus the
    draft tokens that one step can verify, because a step that fails reports none of its tokens.
    """

    def __init__(self, config: ClusterConfig) -> None:
        self._max_request_tries = config.max_request_tries
        self._max_draft_len = _find_max_draft_len(config)
        # For each running request that is not cleared: the tokens that each sequence still needs.
        self._tokens_left: dict[RequestState, dict[int, int]] = {}
        self._last_attempt_queue: dict[int, RequestState] = {}  # by global ID, oldest first

    def is_on_last_attempt(self, req_state: RequestState) -> bool:
        return 0 < req_state.num_failed_attempts == self._max_request_tries - 1

    def enqueue_last_attempt(self, req_state: RequestState) -> None:
        self._last_attempt_queue[req_state.key.global_id] = req_state

    def take_last_attempt(self) -> RequestState | None:
        """Takes the queue's first request, unless a possibly poison request is running."""
        if self._tokens_left or not self._last_attempt_queue:
            return None
        return self._last_attempt_queue.pop(next(iter(self._last_attempt_queue)))

    def on_start(self, req_state: RequestState) -> None:
        """Begins to count the tokens of a new attempt, if the request has failed before."""
        if not req_state.num_failed_attempts:
            return
        draft = req_state.tokenized.draft
        own_draft_len = min(len(draft.token_ids), MAX_DRAFT_LENGTH) if draft else 0
        num_tokens = TOKENS_TO_CLEAR + max(own_draft_len, self._max_draft_len)
        self._tokens_left[req_state] = dict.fromkeys(_unfinished_sequences(req_state), num_tokens)

    def on_token(self, req_state: RequestState, token: Token | BeamStep) -> None:
        """Counts a token towards clearing its request. Call it once the history has the token."""
        tokens_left = self._tokens_left[req_state]
        index = token.sequence_index if isinstance(token, Token) else 0
        if index not in tokens_left:
            return
        tokens_left[index] -= 1
        if index in req_state.history.finished_sequences or not tokens_left[index]:
            del tokens_left[index]
        if not tokens_left:
            self.clear(req_state)

    def clear(self, req_state: RequestState) -> None:
        """Forgets a request's failed attempts, now that it has shown that it is not poison."""
        req_state.num_failed_attempts = 0
        req_state.failed_on.clear()
        self.discard(req_state)

    def discard(self, req_state: RequestState) -> None:
        """Stops watching a request's current attempt. Its failed attempts still count."""
        self._tokens_left.pop(req_state, None)
        self._last_attempt_queue.pop(req_state.key.global_id, None)


def _find_max_draft_len(config: ClusterConfig) -> int:
    """Returns the most draft tokens in a step of any worker, or of one that may be added later."""
    sections = [config.section(role) for role in Role]
    instances = [instance for section in sections for instance in section.instances]
    speculative_configs = [worker.speculative_config for worker in (*sections, *instances)]
    lengths = [
        speculative.resolved_max_draft_len for speculative in speculative_configs if speculative
    ]
    return max(lengths, default=0)


def _unfinished_sequences(req_state: RequestState) -> set[int]:
    """Returns their indices. The beams of a search advance together, and count as one sequence."""
    if req_state.tokenized.beam_settings or req_state.tokenized.num_sequences == 1:
        return {0}
    return set(range(req_state.tokenized.num_sequences)) - req_state.history.finished_sequences
