"""Internal: what the orchestrator and the workers say to each other."""

import sys
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from baton.inputs import PoolingMethod
from baton.kv_events import KvEventKind
from baton.request import DEFAULT_RETENTION_PRIORITY, Draft, OutputConfig, Retention
from baton.response import Embeddings, FinishReason, LogProb

BlockHash = bytes
# stands in a prompt for a row of an encoder's output; above every vocabulary
ENCODED_ID = sys.maxunicode
_MAX_HASHES_PER_CHANGE = 4096


# --- 1. A request, as a worker sees it ---


class RequestKey(NamedTuple):
    """Names one try at a request. A message whose key is no longer current is dropped."""

    global_id: int
    attempt: int


@dataclass(frozen=True, slots=True)
class SamplingParams:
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

    @property
    def has_penalties(self) -> bool:
        return (
            self.repetition_penalty != 1
            or self.presence_penalty != 0
            or self.frequency_penalty != 0
        )


class LogitBias(NamedTuple):
    """As arrays, because it can name every token."""

    token_ids: bytes  # int64, each at most once
    values: bytes  # float32


class TopPDecay(NamedTuple):
    factor: float
    minimum: float
    reset_id: int | None


@dataclass(frozen=True, slots=True)
class LogitsRules:
    """The rarer ways to steer a draw."""

    bias: LogitBias | None = None
    bad_words: list[list[int]] = field(default_factory=list)
    no_repeat_ngram_size: int = 0
    top_p_decay: TopPDecay | None = None
    post_processors: tuple[str, ...] = ()
    grammar: str | None = None  # for llguidance
    # for each token in turn, a bit for each ID that it may be; the last goes on
    allowed: tuple[bytes, ...] = ()


class BeamSettings(NamedTuple):
    length_penalty: float = 1.0
    diversity_rate: float = 0.0
    # The search ends when enough beams have finished, and no live one is likely, or is able, to beat them.
    early_stopping: Literal["enough", "likely", "certain"] = "likely"


class BeamScores(NamedTuple):
    live: list[float]
    finished: list[float]


class LoraWeights(NamedTuple):
    """An adapter that is known to fit the model. A worker that has it is sent the digest alone."""

    digest: bytes  # of the rest
    scales: dict[str, float]  # by module
    weights: bytes  # safetensors, under PEFT's names


class VirtualTokens(NamedTuple):
    first_id: int  # the vocabulary's size
    row_bytes: int
    rows: bytes  # float32

    def row(self, token_id: int) -> bytes | None:
        start = (token_id - self.first_id) * self.row_bytes
        return self.rows[start : start + self.row_bytes] if start >= 0 else None


class MultiModalItem(NamedTuple):
    """An image, or an encoder's input. The model's tower turns it into rows, which have places in the prompt."""

    # a file, float32 that needs no tower, int32, or float32
    kind: Literal["image", "rows", "tokens", "features"]
    data: bytes
    digest: bytes  # of all that its rows depend on
    places: tuple[tuple[int, int], ...]  # starts and ends, which its rows fill in order
    kept: bytes | None = None  # a byte for each row that the tower gives: those with 0 are left out
    grid: tuple[int, int] | None = None  # its rows' rows and columns, for M-RoPE

    def overlaps(self, start: int, end: int) -> bool:
        return self.places[0][0] < end and start < self.places[-1][1]


class PoolingParams(NamedTuple):
    method: PoolingMethod
    normalize: bool = False
    token_types: list[int] | None = None
    language: int = 0  # among the model's adapters


@dataclass(frozen=True, slots=True)
class TokenizedRequest:
    """All that an answer's tokens depend on, besides the model, and how a worker is to treat it."""

    prompt: list[int]
    max_tokens: int
    sampling: SamplingParams = SamplingParams()
    end_ids: list[int] = field(default_factory=list)
    stop_words: list[list[int]] = field(default_factory=list)
    cache_salt: str = ""
    priority: float = 0.5
    width: int = 1  # the number of sequences, or of beams
    beams: BeamSettings | None = None
    rules: LogitsRules | None = None
    output: OutputConfig | None = None
    position_ids: list[int] | None = None
    retention: Retention | None = None
    counts_blocks: bool = False  # those that it takes as it grows, too
    draft: Draft | None = None
    lora: LoraWeights | None = None
    virtual: VirtualTokens | None = None
    media: tuple[MultiModalItem, ...] = ()
    # the prompt's first places, which are ENCODED_ID and hold the KV of cross-attention
    num_encoded: int = 0
    pooling: PoolingParams | None = None

    def without_virtual(self, token_ids: list[int]) -> list[int]:
        if not (self.virtual or self.num_encoded):
            return token_ids
        first_virtual_id = self.virtual.first_id if self.virtual else ENCODED_ID
        # This keeps the IDs below that one, with no Python call for each token.
        return list(filter(first_virtual_id.__gt__, token_ids))

    @property
    def scores_prompt(self) -> bool:
        """Whether it needs an output for every prompt token, and so can use no cached block."""
        output = self.output
        return output is not None and (
            output.prompt_log_probs is not None or output.context_logits or output.encoder_output
        )


# --- 2. Commands: from the orchestrator to a worker ---


@dataclass(frozen=True, slots=True)
class Prefill:
    """Compute the prompt and the first token, then hold the blocks until they are pulled."""

    key: RequestKey
    tokenized: TokenizedRequest
    # that worker's Pull, or a Cancel, is sure to come, so the hold needs no lease
    awaited_by: str | None = None


@dataclass(frozen=True, slots=True)
class Reserve:
    """Take blocks for a prompt that `source` is still computing, and pull its KV. A Generate or a Cancel follows."""

    key: RequestKey
    tokenized: TokenizedRequest
    source: str


@dataclass(frozen=True, slots=True)
class Generate:
    """Finish the answer, with the prompt's KV pulled from `source`, or computed here if there is none."""

    key: RequestKey
    tokenized: TokenizedRequest
    outputs: list[list[int]]  # each sequence's or live beam's tokens so far
    source: str | None = None
    finished: tuple[int, ...] = ()  # the sequences that need no more
    beam_scores: BeamScores | None = None


@dataclass(frozen=True, slots=True)
class StopSequence:
    """A stop string has ended one sequence of several."""

    key: RequestKey
    sequence_index: int


@dataclass(frozen=True, slots=True)
class Cancel:
    key: RequestKey


@dataclass(frozen=True, slots=True)
class ListBlocks:
    """A KvChange was lost. The worker answers with CREATED and all that it has."""


@dataclass(frozen=True, slots=True)
class DropLora:
    """The next task that needs it will bring it again."""

    digest: bytes


@dataclass(frozen=True, slots=True)
class SendTensors:
    """The worker answers in a report's `tensors`."""


# --- 3. Events: from a worker to the orchestrator ---


@dataclass(frozen=True, slots=True)
class Token:
    key: RequestKey
    sequence_index: int
    position: int  # in the output
    token_id: int
    finish_reason: FinishReason | None = None
    stop_word: list[int] | None = None
    cached_tokens: int = 0
    log_prob: LogProb | None = None
    logits: bytes | None = None
    follows_draft: bool = False  # it came in the same step as the token before it


class BeamExtension(NamedTuple):
    parent: int  # among the live beams of the step before
    score: float  # if the token finishes the beam, after the length penalty
    token: Token


@dataclass(frozen=True, slots=True)
class BeamStep:
    """The extensions whose tokens finish nothing are the new live beams, in this order."""

    key: RequestKey
    position: int
    extensions: list[BeamExtension]
    is_last: bool
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Failed:
    key: RequestKey
    reason: str
    # the request's own rules are the cause, so another try would fail alike
    is_invalid: bool = False


@dataclass(frozen=True, slots=True)
class PromptScores:
    """What the model said at a chunk of the prompt. Whenever a prompt is computed again, they begin again at 0."""

    key: RequestKey
    start: int
    log_probs: list[LogProb]
    logits: bytes
    embeddings: Embeddings | None = None


@dataclass(frozen=True, slots=True)
class Received:
    """Sent before anything is done with a task. A worker that dies without sending it did not die of that task."""

    key: RequestKey


@dataclass(frozen=True, slots=True)
class Allocated:
    """The context worker has all the blocks of a prompt that takes it several steps."""

    key: RequestKey


@dataclass(frozen=True, slots=True)
class KvReceived:
    """The generation worker has all the KV it asked for."""

    key: RequestKey
    kv_bytes: int


@dataclass(frozen=True, slots=True)
class CatchingUp:
    """A request that has had tokens is being computed again, over several steps. It is not idle."""

    key: RequestKey


@dataclass(frozen=True, slots=True)
class ProgressEvent:
    """News of how far a request is. No answer depends on it."""

    key: RequestKey


@dataclass(frozen=True, slots=True)
class Admitted(ProgressEvent):
    """It has blocks and a place in the batch."""

    waited_s: float
    num_tokens: int
    cached_tokens: int
    new_blocks: int


@dataclass(frozen=True, slots=True)
class Prefilled(ProgressEvent):
    """After each chunk of a prompt but the last."""

    position: int


@dataclass(frozen=True, slots=True)
class BlocksAdded(ProgressEvent):
    new_blocks: int


@dataclass(frozen=True, slots=True)
class Preempted(ProgressEvent):
    """It has lost its blocks to others, and waits to be admitted again."""


# --- 4. KV transfer: from one worker to another, relayed by the orchestrator ---


class KvChunk(NamedTuple):
    """Consecutive tokens of one cache group, which travel as one message on each route."""

    group: int
    start: int
    end: int
    num_bytes: int  # on all the routes


@dataclass(frozen=True, slots=True)
class PeerMessage:
    sender: str
    recipient: str
    key: RequestKey


@dataclass(frozen=True, slots=True)
class Pull(PeerMessage):
    """The receiver has reserved blocks, and wants the prompt's KV from token `start` on, which may be none."""

    start: int


@dataclass(frozen=True, slots=True)
class Offer(PeerMessage):
    """The sender has a piece ready, and will post it once that is granted."""

    epoch: int
    sequence_number: int
    piece: KvChunk


@dataclass(frozen=True, slots=True)
class Grant(PeerMessage):
    """The answer to an offer. If it is accepted, the receive has been posted and the send must follow."""

    epoch: int
    sequence_number: int
    accepted: bool


@dataclass(frozen=True, slots=True)
class KvUnavailable(PeerMessage):
    """The sender cannot deliver, so the receiver computes the prompt itself."""


# --- 5. Links: the connections between workers that carry KV ---


class KvPart(NamedTuple):
    """Consecutive layers and KV heads."""

    first_layer: int
    end_layer: int
    first_head: int
    end_head: int

    def within(self, outer: "KvPart") -> "KvPart":
        """Counted from the start of that one."""
        layer = outer.first_layer
        head = outer.first_head
        return KvPart(
            self.first_layer - layer,
            self.end_layer - layer,
            self.first_head - head,
            self.end_head - head,
        )

    def overlap(self, other: "KvPart") -> "KvPart | None":
        common = KvPart(
            first_layer=max(self.first_layer, other.first_layer),
            end_layer=min(self.end_layer, other.end_layer),
            first_head=max(self.first_head, other.first_head),
            end_head=min(self.end_head, other.end_head),
        )
        if common.first_layer < common.end_layer and common.first_head < common.end_head:
            return common
        return None


class SlidingWindow(NamedTuple):
    """A token attends to the last `size` tokens, itself included, and to the sequence's first `sinks`."""

    size: int
    sinks: int = 0

    def hidden_from(self, position: int) -> range:
        """The tokens that neither this one nor any later one sees."""
        return range(self.sinks, max(self.sinks, position + 1 - self.size))


class KvFormat(NamedTuple):
    """How a worker holds KV."""

    tokens_per_block: int = 1
    parts: tuple[KvPart, ...] = (KvPart(0, 1, 0, 1),)  # of each rank
    layer_groups: tuple[tuple[int, ...], ...] = ((0,),)
    head_bytes: int = 1  # of one token's key and value, in one layer
    staging_bytes: int = sys.maxsize  # that a rank may stage of one piece
    dtype: str = ""
    weights: str = ""  # their fingerprint
    windows: tuple[SlidingWindow | None, ...] = (None,)  # of each layer group

    def token_bytes(self, part: KvPart, group: int) -> int:
        num_layers = sum(
            part.first_layer <= layer < part.end_layer for layer in self.layer_groups[group]
        )
        return num_layers * (part.end_head - part.first_head) * self.head_bytes

    def difference_from(self, other: "KvFormat") -> str:
        """What keeps KV from moving between the two, if anything does."""
        if self.weights != other.weights:
            return f"their weights differ (fingerprints {self.weights} and {other.weights})"
        if self.dtype != other.dtype:
            return f"their dtypes are {self.dtype} and {other.dtype}"
        return ""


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

    peer: KvFormat


@dataclass(frozen=True, slots=True)
class JoinLink(LinkMessage):
    """From the sender, relayed to the receiver."""

    peer: KvFormat
    addresses: list[bytes]  # one for each route


@dataclass(frozen=True, slots=True)
class LinkUp(LinkMessage):
    """From each end, once it has connected."""


@dataclass(frozen=True, slots=True)
class LinkDown(LinkMessage):
    """From an end that could not connect, or whose link broke."""


@dataclass(frozen=True, slots=True)
class CloseLink(LinkMessage):
    """To both ends, when the link is down or one of them has died."""


# --- 6. A worker's state: its stats, its prefix cache and its limits ---


class IterationStats(NamedTuple):
    """A step that has ended."""

    seconds: float
    num_sequences: int
    num_tokens: int
    max_batch_size: int
    max_num_tokens: int


@dataclass(frozen=True, slots=True)
class RequestCounts:
    queued: int = 0
    context: int = 0  # computing a prompt, or catching up
    transfer: int = 0  # holding KV for another worker, or waiting for its own
    generation: int = 0


@dataclass(frozen=True, slots=True)
class MemoryUsage:
    host_bytes: int = 0  # resident
    gpu_bytes: int = 0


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
    host_blocks: BlockCounts = BlockCounts()
    kv_changes: int = 0  # reported since the last CREATED
    requests: RequestCounts = RequestCounts()
    memory: MemoryUsage = MemoryUsage()
    draft_tokens: int = 0  # that the model has checked
    accepted_draft_tokens: int = 0
    # the Prefill, Reserve and Generate commands whose effects these figures include
    commands_handled: int = 0
    # that have not ended here, with or without blocks; unlike `requests`, always counted
    open_requests: int = 0


class KvChange(NamedTuple):
    kind: KvEventKind
    hashes: list[BlockHash]
    on_host: bool = False
    priority: int = DEFAULT_RETENTION_PRIORITY


def kv_changes_of(
    kind: KvEventKind,
    hashes: list[BlockHash],
    on_host: bool = False,
    priority: int = DEFAULT_RETENTION_PRIORITY,
) -> list[KvChange]:
    """Each is small enough for a gRPC message."""
    starts = range(0, len(hashes), _MAX_HASHES_PER_CHANGE)
    return [
        KvChange(kind, hashes[start : start + _MAX_HASHES_PER_CHANGE], on_host, priority)
        for start in starts
    ]


class RankProcess(NamedTuple):
    pid: int
    node: str
    has_rdma: bool = False  # its links can leave the node without sockets


class NarrowerPool(NamedTuple):
    """Of a cache group other than the widest."""

    num_blocks: int
    prompt_blocks: int  # the most that one prompt holds


@dataclass(frozen=True, kw_only=True)
class WorkerInfo:
    """A worker's processes, as they are when it begins to serve."""

    ranks: tuple[RankProcess, ...] = (RankProcess(0, ""),)  # the leader first
    max_seq_len: int  # as set, or what the pool holds if that is less
    kv_format: KvFormat = field(default_factory=KvFormat)
    memory_shares: tuple[int, ...] = ()  # the bytes that its pool was sized from, for each rank
    stats: WorkerStats = WorkerStats()
    num_blocks: int = sys.maxsize
    reuses_blocks: bool = True
    narrower_pools: tuple[NarrowerPool, ...] = ()
    max_batch_size: int = 64
    is_gpu: bool = False

    @property
    def tokens_per_block(self) -> int:
        return self.kv_format.tokens_per_block

    def room_after(self, prompt_length: int, width: int) -> int:
        """How many tokens each of so many sequences can have here. They share the prompt's full blocks."""
        num_shared = prompt_length // self.tokens_per_block
        num_spare = self.num_blocks - num_shared
        if width > 1:
            # When the sequences are recomputed, each needs blocks for all of its own tokens,
            # whatever the window.
            for pool in self.narrower_pools:
                num_spare = min(num_spare, pool.num_blocks - min(num_shared, pool.prompt_blocks))
        blocks_per_sequence = num_shared + num_spare // width
        return min(self.max_seq_len, blocks_per_sequence * self.tokens_per_block) - prompt_length


# --- 7. What goes over the connection: lists of commands one way, and reports the other ---


RequestCommand = Prefill | Reserve | Generate
Command = (
    RequestCommand
    | StopSequence
    | Cancel
    | ListBlocks
    | DropLora
    | SendTensors
    | PeerMessage
    | LinkMessage
)
Output = Token | BeamStep | Failed  # what a draw leads to
Event = (
    Output
    | PromptScores
    | Received
    | Allocated
    | KvReceived
    | CatchingUp
    | ProgressEvent
    | PeerMessage
    | LinkMessage
)


class Report(NamedTuple):
    """A worker's news since its last report. With none it is a heartbeat."""

    events: list[Event]
    stats: WorkerStats
    kv_changes: list[KvChange] | None = None
    iteration: IterationStats | None = None  # the step that has just ended, if steps are timed
    tensors: bytes | None = None  # those that `debug_config` names, as a safetensors file

    def has_news_after(self, earlier: WorkerStats | None) -> bool:
        return bool(self.events or self.kv_changes or self.tensors) or self.stats != earlier
