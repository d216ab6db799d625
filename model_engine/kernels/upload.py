"""Host-to-device copies that do not wait for the device."""

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray | Tensor, device: torch.device, into: Tensor | None = None) -> Tensor:
    """Copies `array` to a new tensor on `device`, or to the first rows of `into`, and returns that.

    A copy to a GPU goes through pinned memory, because one from pageable memory may wait for the
    stream.
    """
    host = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
    if into is None:
        target = torch.empty(host.shape, dtype=host.dtype, device=device)
    else:
        target = into[: len(host)]
    return target.copy_(host.pin_memory() if target.is_cuda else host, non_blocking=True)
