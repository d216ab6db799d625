"""Log-probs from logits, worked out on the logits' device. Nothing here waits for that device."""

import math

from torch import Tensor

from baton.response import LogProb


class LogProbs:
    def __init__(self, logits: Tensor, token_ids: Tensor, num_top: int) -> None:
        """`token_ids` has a row of one or more for each row of logits."""
        log_probs = logits.log_softmax(-1)
        chosen = log_probs.gather(1, token_ids)
        ranks = (log_probs[:, None] > chosen[:, :, None]).count_nonzero(-1) + 1
        top = log_probs.topk(min(num_top, logits.shape[1]))
        self._parts = list(map(to_host, (token_ids, chosen, ranks, top.indices, top.values)))

    def by_row(self) -> list[list[LogProb]]:
        """Once the device has caught up."""
        rows = []
        for token_ids, chosen, ranks, top_ids, top_values in zip(
            *(part.tolist() for part in self._parts), strict=True
        ):
            pairs = sorted(
                zip(top_ids, top_values, strict=True), key=lambda pair: (-pair[1], pair[0])
            )
            top = {token_id: value for token_id, value in pairs if value > -math.inf}
            each = zip(token_ids, chosen, ranks, strict=True)
            rows.append(
                [
                    LogProb(token_id=token, log_prob=value, rank=rank, top=top)
                    for token, value, rank in each
                ]
            )
        return rows


def to_host(tensor: Tensor) -> Tensor:
    """A copy, which is complete once the device has caught up."""
    return tensor.to("cpu", non_blocking=True, copy=True)
