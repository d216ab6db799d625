"""KV cache events: changes to the workers' prefix caches, which `Client.kv_events` streams."""

from dataclasses import dataclass, field
from enum import StrEnum

from baton.request import DEFAULT_RETENTION_PRIORITY


class KvEventKind(StrEnum):
    """What a KvEvent says has happened."""

    CREATED = "created"  # forget this worker's blocks; the ones that it has now follow
    STORED = "stored"
    REMOVED = "removed"
    UPDATED = "updated"  # the blocks have moved to another tier, or have another priority
    MISSED = "missed"  # the reader fell behind; CREATED comes next


@dataclass(frozen=True, kw_only=True)
class KvEvent:
    """One change to a worker's prefix cache. Its `kind` decides which other fields are set."""

    worker: str
    kind: KvEventKind

    block_hashes: list[bytes] = field(default_factory=list)
    on_host: bool = False  # whether stored or updated blocks are now in the host tier
    priority: int = DEFAULT_RETENTION_PRIORITY  # the retention priority of those blocks

    # The block size and the sizes of the two pools come with CREATED.
    tokens_per_block: int = 0
    num_blocks: int = 0
    num_host_blocks: int = 0

    num_missed: int = 0  # with MISSED, how many events the reader lost
