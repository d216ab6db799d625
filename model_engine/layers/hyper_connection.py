"""DeepSeek V4's hyper-connections (mHC), which replace the residual with several *streams*.

A row has its streams end to end. A block reads a weighted sum of them, and its output is added to
each as they are mixed anew. All those weights are computed from the streams.
"""

import torch
from torch import Tensor

from model_engine.config.model_config import UnsupportedModelError
from model_engine.kernels.hyper_connection_backend import MAX_STREAMS, StreamWeights
from model_engine.loader.weight_loader import WeightLoader


class HyperConnection:
    """The way into one block, and out of it. The tensors' names start with `prefix`.

    The one before the LM head only collapses the streams.
    """

    def __init__(self, loader: WeightLoader, prefix: str, is_head: bool = False) -> None:
        config = loader.config
        num_streams = config.hc_mult
        if num_streams > MAX_STREAMS:
            raise UnsupportedModelError(f"an hc_mult above {MAX_STREAMS} is not supported")
        # The projection's outputs weight the streams, then the block's output, then the mixing.
        sizes = [num_streams] if is_head else [num_streams, num_streams, num_streams**2]
        inputs = num_streams * loader.spec.hidden_size

        def load(name: str, *shape: int) -> Tensor:
            return loader.load_tensor(f"{prefix}_{name}", *shape, dtype=torch.float32)

        scales = load("scale", len(sizes))
        self._backend = loader.kernels.hyper_connections
        self._weights = StreamWeights(
            projection=load("fn", sum(sizes), inputs),
            scales=torch.cat([scales[part].expand(size) for part, size in enumerate(sizes)]),
            bias=load("base", sum(sizes)),
            num_streams=num_streams,
            norm_epsilon=float(config.rms_norm_eps),
            epsilon=float(config.hc_eps),
            sinkhorn_iterations=config.hc_sinkhorn_iters,
        )

    def collapse(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the block's input, and the coefficients for `expand`."""
        return self._backend.collapse(streams, self._weights)

    def expand(self, output: Tensor, streams: Tensor, coefficients: Tensor) -> Tensor:
        """Returns the streams after the block."""
        return self._backend.expand(output, streams, coefficients)
