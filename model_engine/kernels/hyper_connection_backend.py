"""The interface of a back end for DeepSeek V4's manifold-constrained hyper-connections (mHC).

They replace the residual connection with S residual *streams*. A block's input is a weighted sum of
the streams. Its output is added to each, and they are mixed. The weights differ for each row:

    logits = projection @ rms_norm(all streams) * scales + bias
    pre    = sigmoid(the first S logits) + epsilon
    post   = 2 * sigmoid(the next S)
    comb   = sinkhorn(softmax(each row of the other S by S) + epsilon)

    collapse:  the block's input = sum over i of pre[i] * streams[i]
    expand:    new streams[j]    = post[j] * the block's output + sum of comb[i, j] * streams[i]

An iteration of Sinkhorn's algorithm divides each row by its sum plus epsilon, and then each column.
The first iteration leaves the rows alone. The arithmetic is float32 in every dtype.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

MAX_STREAMS = 4


class StreamWeights(NamedTuple):
    """The float32 weights of one hyper-connection.

    A block's has (2 + S) * S logits. The *head*, which comes before the final norm, has only S.
    """

    projection: Tensor  # [logits, S * hidden size]
    scales: Tensor  # [logits]
    bias: Tensor  # [logits]
    num_streams: int
    norm_epsilon: float
    epsilon: float
    sinkhorn_iterations: int

    @property
    def is_head(self) -> bool:
        return len(self.projection) == self.num_streams

    def check_shapes(self, streams: Tensor) -> None:
        """Raises ValueError for what a kernel would misread, since the kernels check no bounds."""
        count = self.num_streams
        if not 1 <= count <= MAX_STREAMS:
            raise ValueError(f"hyper-connections have 1 to {MAX_STREAMS} streams, and not {count}")
        num_logits = count if self.is_head else (2 + count) * count
        shapes = [tuple(tensor.shape) for tensor in (self.projection, self.scales, self.bias)]
        expected = [(num_logits, streams.shape[1]), (num_logits,), (num_logits,)]
        if shapes != expected:
            raise ValueError(f"a hyper-connection's weights are {shapes}, and not {expected}")


class HyperConnectionBackend(Protocol):
    """Hyper-connections on one kind of device. `streams` is contiguous [rows, S * hidden size]."""

    def collapse(self, streams: Tensor, weights: StreamWeights) -> tuple[Tensor, Tensor]:
        """Returns the block's input, [rows, hidden size], and the coefficients for `expand`.

        The coefficients are in the back end's own form. Those of the head are of no use.
        """

    def expand(self, output: Tensor, streams: Tensor, coefficients: Tensor) -> Tensor:
        """Returns new streams, given the block's output and the streams that were collapsed."""
