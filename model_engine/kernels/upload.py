"""How host data reaches a device without a wait."""

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray | Tensor, device: torch.device, into: Tensor | None = None) -> Tensor:
    """Through pinned memory, because a copy from any other may wait for the stream."""
    host = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
    target = (
        torch.empty(host.shape, dtype=host.dtype, device=device)
        if into is None
        else into[: len(host)]
    )
    return target.copy_(host.pin_memory() if target.is_cuda else host, non_blocking=True)
