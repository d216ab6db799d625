"""Bounds the memory of the outputs in progress, which grows with each token.

Reserving every output's worst case would turn ordinary requests away, since most end long before
`max_tokens`. So the service measures the outputs as they grow, and fails the requests of the
caller that holds most. A caller is known by its mailbox.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from orchestrator.dispatch.request_state import RequestState
from orchestrator.inputs.memory_estimate import log_prob_bytes
from orchestrator.service.mailbox import Mailbox

MAX_OUTPUT_BYTES = 1 << 30
OVER_BUDGET_ERROR = (
    f"the answers in progress passed {MAX_OUTPUT_BYTES >> 20} MiB, and this caller's were the "
    "largest: stream them and read them as they come, or ask for fewer tokens or log-probs"
)
_LARGE_SHARE = 1 / 16  # a caller that holds more of the budget than this counts as large
_TOKEN_BYTES = 60  # as Python objects


def find_callers_over_budget(
    req_states: Iterable[RequestState],
    mailboxes: Mapping[int, Mailbox],
    finished: Iterable[Mailbox] = (),
) -> dict[Mailbox, int]:
    """Returns the callers whose requests must end for the rest to fit, with the bytes of each.

    `mailboxes` has each running request's mailbox, by global ID. The `finished` callers have no
    running request, but their replies are still being written. They cannot be ended, and only
    large callers are ended on their account.
    """
    held = Counter({mailbox: _count_held_bytes(mailbox) for mailbox in set(mailboxes.values())})
    for req_state in req_states:
        if mailbox := mailboxes.get(req_state.key.global_id):
            held[mailbox] += req_state.history.count_tokens() * _bytes_per_token(req_state)
    finished_bytes = sum(map(_count_held_bytes, finished))
    running_bytes = held.total()
    if running_bytes + finished_bytes <= MAX_OUTPUT_BYTES:
        return {}
    largest = {}
    for mailbox, num_bytes in held.most_common():
        is_large = num_bytes > _LARGE_SHARE * MAX_OUTPUT_BYTES
        counted_bytes = running_bytes + finished_bytes if is_large else running_bytes
        if counted_bytes <= MAX_OUTPUT_BYTES:
            break
        largest[mailbox] = num_bytes
        running_bytes -= num_bytes
    return largest


def would_fail_again(num_bytes: int) -> bool:
    """Returns whether a caller that held this much is itself the cause, and should not retry."""
    return num_bytes > MAX_OUTPUT_BYTES // 2


def _count_held_bytes(mailbox: Mailbox) -> int:
    return mailbox.num_bytes + mailbox.kept_bytes


def _bytes_per_token(req_state: RequestState) -> int:
    """Estimates what the orchestrator keeps of each of a request's tokens, outside its mailbox."""
    request = req_state.request
    # A stream of deltas keeps no log-probs. They are counted in its mailbox until they are read.
    streams_deltas = (
        request.streaming
        and not request.return_all_generated_tokens
        and not req_state.tokenized.beam_settings
    )
    if streams_deltas or request.output.log_probs is None:
        return _TOKEN_BYTES
    return _TOKEN_BYTES + log_prob_bytes(request.output.log_probs)
