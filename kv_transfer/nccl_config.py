"""Caps the CTAs of a link's NCCL communicator, and says how much GPU memory it then takes.

NCCL runs one CTA (thread block) for each of its own "channels", which are not Baton's. A CTA fills
an SM for as long as a send or receive is posted, and by default a pair of GPUs on NVLink gets 32.
"""

import ctypes
import struct
from collections.abc import Mapping
from typing import Any

from kv_transfer.transport import TransportError

MAX_LINK_CTAS = 4

# These sizes come from NCCL 2.28's source, for a receiver on NVLink, which takes the most. NCCL
# rounds each allocation up to 2 MiB. A CTA has 10 MiB of buffers and four small tables.
_BYTES_PER_CTA = 18 << 20
_FIXED_BYTES = 28 << 20  # three more small tables, and a margin

# ncclConfig_t begins with size, magic, version, blocking, cgaClusterSize, minCTAs and maxCTAs.
_CONFIG_MAGIC = struct.pack("I", 0xCAFEBEEF)
_MAGIC_TO_MAX_CTAS_BYTES = struct.calcsize("IIiii")


def build_link_config(nccl: Any) -> Any:
    """Returns a cupy NcclConfig whose maxCTAs is MAX_LINK_CTAS.

    The variable NCCL_MAX_CTAS would cap a tensor-parallel communicator too, because NCCL reads it
    once a process. cupy has no setter for the field, so this writes into the ncclConfig_t that the
    object embeds.
    """
    config = nccl.NcclConfig()
    magic_offset = ctypes.string_at(id(config), type(config).__basicsize__).find(_CONFIG_MAGIC)
    if magic_offset < 0:
        raise TransportError("this cupy's NcclConfig holds no ncclConfig_t: install cupy 14")
    max_ctas = ctypes.c_int.from_address(id(config) + magic_offset + _MAGIC_TO_MAX_CTAS_BYTES)
    max_ctas.value = MAX_LINK_CTAS
    return config


def link_communicator_bytes(nccl_env: Mapping[str, str | int]) -> int:
    """Returns the GPU memory to set aside for one route's communicator.

    `nccl_env` is the worker's NCCL environment variables, some of which override the cap.
    """

    def read_count(name: str, default: int) -> int:
        value = str(nccl_env.get(name, ""))
        return int(value) if value.isdecimal() and int(value) else default

    num_ctas = max(
        read_count("NCCL_MAX_CTAS", MAX_LINK_CTAS),
        read_count("NCCL_MIN_NCHANNELS", 1),
        read_count("NCCL_MIN_P2P_NCHANNELS", 1),
    )
    # For sends and receives, NCCL rounds the count up to a power of two.
    power_of_two = 1 << (num_ctas - 1).bit_length()
    return _FIXED_BYTES + power_of_two * _BYTES_PER_CTA
