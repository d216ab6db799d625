"""Internal: what the orchestrator and the workers say to each other."""

from dataclasses import dataclass, field
from typing import NamedTuple

from baton.response import FinishReason


class RequestKey(NamedTuple):
    """Names one try at a request. A message whose key is no longer current is dropped."""

    global_id: int
    attempt: int


@dataclass(frozen=True, slots=True)
class Sampling:
    """A SamplingConfig with every default filled in."""

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    min_tokens: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


@dataclass(frozen=True, slots=True)
class Task:
    """All that an answer's tokens depend on, besides the model, and how urgent they are."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    end_ids: list[int] = field(default_factory=list)
    stop_words: list[list[int]] = field(default_factory=list)
    cache_salt: str = ""
    priority: float = 0.5


# From the orchestrator to a worker.


@dataclass(frozen=True, slots=True)
class Prefill:
    """Compute the prompt and the first token, then hold the blocks until they are pulled."""

    key: RequestKey
    task: Task
    awaited_by: str | None = None  # that worker's Pull, or a Cancel, is sure to come, so the hold needs no lease


@dataclass(frozen=True, slots=True)
class Reserve:
    """Take blocks for a prompt that `source` is still computing, and pull its KV. A Generate or a Cancel follows."""

    key: RequestKey
    task: Task
    source: str


@dataclass(frozen=True, slots=True)
class Generate:
    """Finish the answer, with the prompt's KV pulled from `source`, or computed here if there is none."""

    key: RequestKey
    task: Task
    outputs: list[list[int]]  # each sequence's tokens so far
    source: str | None = None


@dataclass(frozen=True, slots=True)
class Cancel:
    key: RequestKey


# About the links themselves.


class LinkName(NamedTuple):
    sender: str
    receiver: str
    epoch: int  # counts the links that there have been between these two


@dataclass(frozen=True, slots=True)
class LinkMessage:
    link: LinkName


@dataclass(frozen=True, slots=True)
class OpenLink(LinkMessage):
    """To the sender, which answers with a JoinLink and waits for the receiver."""


@dataclass(frozen=True, slots=True)
class JoinLink(LinkMessage):
    """From the sender, relayed to the receiver."""

    address: bytes


@dataclass(frozen=True, slots=True)
class LinkUp(LinkMessage):
    """From each end, once it has connected."""


@dataclass(frozen=True, slots=True)
class LinkDown(LinkMessage):
    """From an end that could not connect, or whose link broke."""


@dataclass(frozen=True, slots=True)
class CloseLink(LinkMessage):
    """To both ends, when the link is down or one of them has died."""


# Between the ends of a link, relayed by the orchestrator.


@dataclass(frozen=True, slots=True)
class PeerMessage:
    sender: str
    recipient: str
    key: RequestKey


class Piece(NamedTuple):
    """Consecutive entries of one cache group's block table, which travel as one message."""

    group: int
    first_block: int
    num_blocks: int
    num_bytes: int

    @property
    def end_block(self) -> int:
        return self.first_block + self.num_blocks


@dataclass(frozen=True, slots=True)
class Pull(PeerMessage):
    """The receiver has reserved blocks, and wants the prompt's from `first_block` on, which may be none."""

    first_block: int


@dataclass(frozen=True, slots=True)
class Offer(PeerMessage):
    """The sender has a piece ready, and will post it once that is granted."""

    epoch: int
    sequence_number: int
    piece: Piece


@dataclass(frozen=True, slots=True)
class Grant(PeerMessage):
    """The answer to an offer. If it is accepted, the receive has been posted and the send must follow."""

    epoch: int
    sequence_number: int
    accepted: bool


@dataclass(frozen=True, slots=True)
class Unavailable(PeerMessage):
    """The sender cannot deliver, so the receiver computes the prompt itself."""


# From a worker to the orchestrator.


@dataclass(frozen=True, slots=True)
class Token:
    key: RequestKey
    sequence_index: int
    position: int  # in the output
    token_id: int
    finish_reason: FinishReason | None = None
    stop_word: list[int] | None = None
    cached_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Received:
    """Sent before anything is done with a task. A worker that dies without sending it did not die of that task."""

    key: RequestKey


@dataclass(frozen=True, slots=True)
class Allocated:
    """The context worker has all the blocks of a prompt that takes it several steps."""

    key: RequestKey


@dataclass(frozen=True, slots=True)
class Landed:
    """The generation worker has all the KV it asked for."""

    key: RequestKey
    kv_bytes: int


@dataclass(frozen=True, slots=True)
class CatchingUp:
    """A request that has had tokens is being computed again, over several steps. It is not idle."""

    key: RequestKey


@dataclass(frozen=True, slots=True)
class Failed:
    key: RequestKey
    reason: str


@dataclass(frozen=True, slots=True)
class BlockCounts:
    total: int = 0
    in_use: int = 0  # owned by a request, a lease or a transfer
    cached: int = 0  # free, but reusable as a prefix


@dataclass(frozen=True, slots=True)
class WorkerStats:
    kv_blocks: BlockCounts = BlockCounts()
    kv_bytes_sent: int = 0
    kv_bytes_received: int = 0
    prefill_tokens: int = 0
    steps: int = 0


@dataclass(frozen=True, kw_only=True)
class Started:
    """A worker's process, as it is when it begins to serve."""

    pid: int
    node: str
    max_seq_len: int  # as set, or what the pool holds if that is less
    kv_format: str  # KV can move only between workers for which this is equal
    memory_share: int = 0  # the bytes that its pool was sized from
    stats: WorkerStats = WorkerStats()


Command = Prefill | Reserve | Generate | Cancel | PeerMessage | LinkMessage
Event = Token | Received | Allocated | Landed | CatchingUp | Failed | PeerMessage | LinkMessage


class Report(NamedTuple):
    """A worker's news since its last report. With no events it is a heartbeat."""

    events: list[Event]
    stats: WorkerStats
