"""What happens to the blocks in the workers' prefix caches."""

from dataclasses import dataclass, field
from enum import StrEnum

from baton.request import DEFAULT_RETENTION_PRIORITY


class KvEventKind(StrEnum):
    CREATED = "created"  # forget this worker's blocks; those that it has follow
    STORED = "stored"
    REMOVED = "removed"
    UPDATED = "updated"  # the blocks have another tier or priority
    MISSED = "missed"  # the reader fell behind; CREATED comes next


@dataclass(frozen=True, kw_only=True)
class KvEvent:
    worker: str
    kind: KvEventKind

    block_hashes: list[bytes] = field(default_factory=list)
    on_host: bool = False  # where stored or updated blocks are now
    priority: int = DEFAULT_RETENTION_PRIORITY  # likewise

    tokens_per_block: int = 0  # this and the pools' sizes come with CREATED
    num_blocks: int = 0
    num_host_blocks: int = 0

    num_missed: int = 0
