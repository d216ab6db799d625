"""Bounds the memory of the answers in progress, which grows with each token.

Reserving every answer's worst case would turn ordinary requests away, since most end long before `max_tokens`.
So the answers are measured as they grow, and the caller that holds most gives way.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from orchestrator.dispatch.request_state import RequestState
from orchestrator.inputs.memory_estimate import log_prob_bytes
from orchestrator.service.mailbox import Mailbox

MAX_ANSWER_BYTES = 1 << 30
OVER_BUDGET = (
    f"the answers in progress passed {MAX_ANSWER_BYTES >> 20} MiB, and this caller's were the largest: stream them and "
    "read them as they come, or ask for fewer tokens or log-probs"
)
_LARGE_SHARE = 1 / 16

# As Python objects:
_TOKEN_BYTES = 60


def callers_over_budget(
    req_states: Iterable[RequestState],
    mailboxes: Mapping[int, Mailbox],
    finished: Iterable[Mailbox] = (),
) -> dict[Mailbox, int]:
    """The callers whose requests must end for the rest to fit the budget, with the bytes that each holds.

    `mailboxes` has each running request's, by its global ID. The `finished` callers' replies are still being written.
    They cannot be ended, and only large callers end on their account.
    """
    held = Counter(
        {mailbox: mailbox.num_bytes + mailbox.kept_bytes for mailbox in set(mailboxes.values())}
    )
    for req_state in req_states:
        if mailbox := mailboxes.get(req_state.key.global_id):
            held[mailbox] += req_state.history.count_tokens() * _bytes_per_token(req_state)
    finished_bytes = sum(mailbox.num_bytes + mailbox.kept_bytes for mailbox in finished)
    running_bytes = held.total()
    if running_bytes + finished_bytes <= MAX_ANSWER_BYTES:
        return {}
    largest = {}
    for mailbox, num_bytes in held.most_common():
        is_large = num_bytes > _LARGE_SHARE * MAX_ANSWER_BYTES
        counted_bytes = running_bytes + finished_bytes if is_large else running_bytes
        if counted_bytes <= MAX_ANSWER_BYTES:
            break
        largest[mailbox] = num_bytes
        running_bytes -= num_bytes
    return largest


def would_fail_again(num_bytes: int) -> bool:
    """Whether a caller that was ended at this size is itself the cause, so that its client should not try again."""
    return num_bytes > MAX_ANSWER_BYTES // 2


def _bytes_per_token(req_state: RequestState) -> int:
    request = req_state.request
    passes_on = (
        request.streaming
        and not request.return_all_generated_tokens
        and not req_state.tokenized.beams
    )
    # what a stream has passed on is counted in its mailbox
    if passes_on or request.output.log_probs is None:
        return _TOKEN_BYTES
    return _TOKEN_BYTES + log_prob_bytes(request.output.log_probs)
