"""The tensor-parallel layers that end in a collective. With one rank they are plain kernel calls.

A column-parallel layer needs no collective, so it has no class here: see
`WeightLoader.column_parallel`.
"""

from functools import partial

from torch import Tensor

from model_engine.kernels.interface import AttentionMetadata
from model_engine.loader.weight_loader import WeightLoader


class RowParallelLinear:
    """A linear layer that is sharded by input, and all-reduces its output of `hidden_size`.

    Only tensor rank 0 adds the bias and the residual, so that the sum has them once.
    """

    def __init__(self, loader: WeightLoader, name: str, inputs: int, has_bias: bool) -> None:
        self._kernels = loader.kernels
        self._communicator = loader.communicator
        self._hidden_size = loader.spec.hidden_size
        self._is_first_rank = loader.shard.tp_rank == 0
        self._linear = loader.row_parallel(
            name, self._hidden_size, inputs, has_bias and self._is_first_rank
        )

    def __call__(
        self, x: Tensor, attn_metadata: AttentionMetadata, residual: Tensor | None
    ) -> Tensor:
        output = self._linear(x, attn_metadata, residual if self._is_first_rank else None)
        if self._communicator.tp_group:
            return self._kernels.run_eager(self._communicator.all_reduce, output, self._hidden_size)
        return output


class VocabParallelEmbedding:
    """An embedding table or an LM head that is sharded by token.

    It is vLLM's ParallelLMHead too.
    """

    def __init__(self, loader: WeightLoader, name: str) -> None:
        self._kernels = loader.kernels
        self._communicator = loader.communicator
        self._spec = loader.spec
        self._local_token_ids = loader.shard.local_range(self._spec.vocab_size)
        self._matrix = loader.vocab_parallel(name, self._local_token_ids)

    def embed(self, token_ids: Tensor) -> Tensor:
        if self._communicator.tp_group:
            return self._kernels.run_eager(self._embed_sharded, token_ids, self._spec.hidden_size)
        return self._kernels.embed(token_ids, self._matrix)

    def logits(self, x: Tensor) -> Tensor:
        """Returns float32 logits over the whole vocabulary, on every tensor rank."""
        logits = self._kernels.linear(x, self._matrix)
        vocab_size = self._spec.vocab_size
        if self._communicator.tp_group:
            all_gather = partial(self._communicator.all_gather, width=vocab_size)
            logits = self._kernels.run_eager(all_gather, logits, vocab_size)
        return logits.float()

    def _embed_sharded(self, token_ids: Tensor) -> Tensor:
        """Looks up this rank's tokens, zeroes the other tokens' rows, and all-reduces."""
        rows = token_ids - self._local_token_ids.start
        local_rows = rows.clamp(0, len(self._local_token_ids) - 1)
        embeddings = self._kernels.embed(local_rows, self._matrix)
        return self._communicator.all_reduce(
            embeddings.masked_fill_((rows != local_rows)[:, None], 0)
        )
