"""Names the likely cause of a link's fault, from what went wrong and where its ends are."""

from enum import Enum, auto

from orchestrator.cli.verify.workers import WorkerPair

LOST_WORKER = (
    "its node ran out of memory, its device failed, or an NCCL abort stuck; see the log above"
)

# These are keyed by words in an error's text.
_CAUSES_BY_ERROR = {
    "out of memory": (
        "no memory is left for staging and communicators: "
        "lower free_gpu_memory_fraction or max_links"
    ),
    "too many open files": "the limit on open files (ulimit -n) is too low on the node",
}
_NCCL_LOG = "; NCCL_DEBUG: INFO in nccl_env shows what NCCL chose"
_PEER_ACCESS = (
    "peer-to-peer copies between the GPUs, which PCIe ACS or an IOMMU breaks "
    "(try NCCL_P2P_DISABLE: 1)"
)
_FIREWALL = "a firewall between the nodes, which must reach each other on any TCP port"
_DROPPED_PACKETS = "the network drops large packets (unequal MTUs), or a firewall cuts connections"
_RDMA_FABRIC = (
    "the RDMA fabric's settings "
    "(check NCCL_IB_HCA and NCCL_IB_GID_INDEX, or try NCCL_IB_DISABLE: 1)"
)
_GPU_DIRECT = "GPUDirect RDMA, which PCIe ACS or an IOMMU breaks (try NCCL_NET_GDR_LEVEL: LOC)"


class LinkFault(Enum):
    """The way in which a link went wrong."""

    NOT_MADE = auto()
    STALLED = auto()  # it hung or broke after it was made
    CORRUPT = auto()


_GLOO_BETWEEN_NODES = {
    LinkFault.NOT_MADE: (
        f"{_FIREWALL}, or Ray knows a node by an address that the other cannot reach"
    ),
    LinkFault.STALLED: _DROPPED_PACKETS,
    LinkFault.CORRUPT: "a network card or its checksum offload, a switch, or either node's memory",
}
_GLOO_ON_ONE_NODE = {
    LinkFault.NOT_MADE: (
        "a firewall rule keeps the node from reaching its own address, or it has no free port"
    ),
    LinkFault.STALLED: (
        "the node is swapping or overloaded, or transfer_timeout_seconds is too short"
    ),
    LinkFault.CORRUPT: "the node's memory, or a damaged installation of torch",
}
_NCCL_OVER_RDMA = {
    LinkFault.NOT_MADE: f"{_FIREWALL}, the wrong NCCL_SOCKET_IFNAME, or {_RDMA_FABRIC}",
    LinkFault.STALLED: f"{_RDMA_FABRIC}, or {_GPU_DIRECT}",
    LinkFault.CORRUPT: f"{_GPU_DIRECT}, or either GPU's memory",
}
_NCCL_OVER_SOCKETS = {
    LinkFault.NOT_MADE: f"{_FIREWALL}, or the wrong NCCL_SOCKET_IFNAME",
    LinkFault.STALLED: _DROPPED_PACKETS,
    LinkFault.CORRUPT: "a network card or its checksum offload, or either GPU's memory",
}
_BLOCKED_SOCKETS = (
    "workers that share a GPU talk through sockets, "
    "and NCCL_SOCKET_IFNAME or a firewall rule blocks those"
)
_NCCL_ON_ONE_GPU = {
    LinkFault.NOT_MADE: _BLOCKED_SOCKETS,
    LinkFault.STALLED: _BLOCKED_SOCKETS,
    LinkFault.CORRUPT: "the GPU's memory (nvidia-smi -q -d ECC)",
}
_NCCL_ON_ONE_NODE = {
    LinkFault.NOT_MADE: (
        "too little shared memory (enlarge /dev/shm, or try NCCL_SHM_DISABLE: 1), "
        f"or {_PEER_ACCESS}"
    ),
    LinkFault.STALLED: _PEER_ACCESS,
    LinkFault.CORRUPT: f"{_PEER_ACCESS}, or either GPU's memory",
}


def likely_cause(pair: WorkerPair, fault: LinkFault, error: str = "") -> str:
    """Returns the words that follow "Likely cause:" in the report."""
    for words, cause in _CAUSES_BY_ERROR.items():
        if words in error.lower():
            return cause
    if pair.first.settings.engine.device == "cpu":
        causes = _GLOO_BETWEEN_NODES if pair.crosses_nodes else _GLOO_ON_ONE_NODE
        return causes[fault]
    nccl_versions = {inventory["NCCL"] for end in pair.ends for inventory in end.inventories}
    if len(nccl_versions) > 1:
        return "the ends have different versions of NCCL"
    if pair.crosses_nodes:
        causes = _NCCL_OVER_RDMA if pair.has_rdma else _NCCL_OVER_SOCKETS
    else:
        causes = _NCCL_ON_ONE_GPU if pair.first.settings.shares_gpu else _NCCL_ON_ONE_NODE
    return causes[fault] + _NCCL_LOG
