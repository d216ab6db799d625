"""Computes log-probs from logits, on the logits' device. Nothing here waits for that device."""

import math

from torch import Tensor

from baton.response import LogProb


class PendingLogProbs:
    """The log-probs and ranks of some tokens, and each row's top tokens, on their way to the host.

    `token_ids` has a row of one or more tokens for each row of `logits`.
    """

    def __init__(self, logits: Tensor, token_ids: Tensor, num_top: int) -> None:
        log_probs = logits.log_softmax(-1)
        values = log_probs.gather(1, token_ids)
        ranks = (log_probs[:, None] > values[:, :, None]).count_nonzero(-1) + 1
        top = log_probs.topk(min(num_top, logits.shape[1]))
        on_device = token_ids, values, ranks, top.indices, top.values
        self._on_host = [copy_to_host(tensor) for tensor in on_device]

    def read(self) -> list[list[LogProb]]:
        """Returns each row's log-probs. Call it only once the device has finished the step."""
        columns = [tensor.tolist() for tensor in self._on_host]
        rows = []
        for token_ids, values, ranks, top_ids, top_values in zip(*columns, strict=True):
            pairs = zip(top_ids, top_values, strict=True)
            best_first = sorted(pairs, key=lambda pair: (-pair[1], pair[0]))
            top = {token_id: value for token_id, value in best_first if value > -math.inf}
            row = [
                LogProb(token_id=token_id, log_prob=value, rank=rank, top=top)
                for token_id, value, rank in zip(token_ids, values, ranks, strict=True)
            ]
            rows.append(row)
        return rows


def copy_to_host(tensor: Tensor) -> Tensor:
    """Starts a copy to the host, which is complete once the device has finished the step."""
    return tensor.to("cpu", non_blocking=True, copy=True)
