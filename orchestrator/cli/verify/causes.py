"""The likely cause of a link's fault, from what went wrong and from where its ends are."""

from enum import Enum, auto

from orchestrator.cli.verify.workers import WorkerPair

LOST_WORKER = (
    "its node ran out of memory, its device failed, or an NCCL abort stuck; see the log above"
)

_LIMITS = {
    "out of memory": "no memory is left for staging and communicators: lower free_gpu_memory_fraction or max_links",
    "too many open files": "the limit on open files (ulimit -n) is too low on the node",
}
_NCCL_LOG = "; NCCL_DEBUG: INFO in nccl_env shows what NCCL chose"
_PEER_ACCESS = "peer-to-peer copies between the GPUs, which PCIe ACS or an IOMMU breaks (try NCCL_P2P_DISABLE: 1)"
_FIREWALL = "a firewall between the nodes, which must reach each other on any TCP port"


class Trouble(Enum):
    UNMADE = auto()
    STALLED = auto()  # once it was made
    CORRUPT = auto()


def likely_cause(pair: WorkerPair, trouble: Trouble, error: str = "") -> str:
    if limit := next((cause for sign, cause in _LIMITS.items() if sign in error.lower()), None):
        return limit
    if pair.first.settings.engine.device == "cpu":
        return _over_gloo(pair, trouble)
    if len({inventory["NCCL"] for end in pair.ends for inventory in end.inventories}) > 1:
        return "the ends have different versions of NCCL"
    return _over_nccl(pair, trouble) + _NCCL_LOG


def _over_gloo(pair: WorkerPair, trouble: Trouble) -> str:
    if pair.crosses_nodes:
        return {
            Trouble.UNMADE: f"{_FIREWALL}, or Ray knows a node by an address that the other cannot reach",
            Trouble.STALLED: "the network drops large packets (unequal MTUs), or a firewall cuts connections",
            Trouble.CORRUPT: "a network card or its checksum offload, a switch, or either node's memory",
        }[trouble]
    return {
        Trouble.UNMADE: "a firewall rule keeps the node from reaching its own address, or it has no free port",
        Trouble.STALLED: "the node is swapping or overloaded, or transfer_timeout_seconds is too short",
        Trouble.CORRUPT: "the node's memory, or a damaged installation of torch",
    }[trouble]


def _over_nccl(pair: WorkerPair, trouble: Trouble) -> str:
    if pair.crosses_nodes:
        if pair.has_rdma:
            fabric = "the RDMA fabric's settings (check NCCL_IB_HCA and NCCL_IB_GID_INDEX, or try NCCL_IB_DISABLE: 1)"
            direct = (
                "GPUDirect RDMA, which PCIe ACS or an IOMMU breaks (try NCCL_NET_GDR_LEVEL: LOC)"
            )
            return {
                Trouble.UNMADE: f"{_FIREWALL}, the wrong NCCL_SOCKET_IFNAME, or {fabric}",
                Trouble.STALLED: f"{fabric}, or {direct}",
                Trouble.CORRUPT: f"{direct}, or either GPU's memory",
            }[trouble]
        return {
            Trouble.UNMADE: f"{_FIREWALL}, or the wrong NCCL_SOCKET_IFNAME",
            Trouble.STALLED: "the network drops large packets (unequal MTUs), or a firewall cuts connections",
            Trouble.CORRUPT: "a network card or its checksum offload, or either GPU's memory",
        }[trouble]
    if pair.first.settings.shares_gpu:
        if trouble is Trouble.CORRUPT:
            return "the GPU's memory (nvidia-smi -q -d ECC)"
        return "workers that share a GPU talk through sockets, and NCCL_SOCKET_IFNAME or a firewall rule blocks those"
    return {
        Trouble.UNMADE: f"too little shared memory (enlarge /dev/shm, or try NCCL_SHM_DISABLE: 1), or {_PEER_ACCESS}",
        Trouble.STALLED: _PEER_ACCESS,
        Trouble.CORRUPT: f"{_PEER_ACCESS}, or either GPU's memory",
    }[trouble]
