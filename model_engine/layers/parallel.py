"""The parts of a model whose result needs every tensor rank. With one rank they are plain kernel calls."""

from functools import partial

from torch import Tensor

from model_engine.kernels.interface import AttentionMetadata
from model_engine.loader.weight_loader import WeightLoader


class RowParallelLinear:
    """Each rank has some of its inputs. The first adds the bias and the residual to its product."""

    def __init__(self, loader: WeightLoader, name: str, inputs: int, has_bias: bool) -> None:
        self._kernels = loader.kernels
        self._communicator = loader.communicator
        self._hidden_size = loader.spec.hidden_size
        self._is_first_rank = loader.shard.tensor_rank == 0
        self._linear = loader.row_parallel(
            name, self._hidden_size, inputs, has_bias and self._is_first_rank
        )

    def __call__(
        self, x: Tensor, attn_metadata: AttentionMetadata, residual: Tensor | None
    ) -> Tensor:
        output = self._linear(x, attn_metadata, residual if self._is_first_rank else None)
        if self._communicator.tp_group:
            return self._kernels.run_eager(self._communicator.sum, output, self._hidden_size)
        return output


class VocabParallelEmbedding:
    """The embeddings or the head. Each rank has the rows of some tokens."""

    def __init__(self, loader: WeightLoader, name: str) -> None:
        self._kernels = loader.kernels
        self._communicator = loader.communicator
        self._spec = loader.spec
        self._local_token_ids = loader.shard.part(self._spec.vocab_size)
        self._matrix = loader.vocab_parallel(name, self._local_token_ids)

    def embed(self, token_ids: Tensor) -> Tensor:
        if self._communicator.tp_group:
            return self._kernels.run_eager(self._embed_sharded, token_ids, self._spec.hidden_size)
        return self._kernels.embed(token_ids, self._matrix)

    def logits(self, x: Tensor) -> Tensor:
        logits = self._kernels.linear(x, self._matrix)
        vocab_size = self._spec.vocab_size
        if self._communicator.tp_group:
            all_gather = partial(self._communicator.all_gather, width=vocab_size)
            logits = self._kernels.run_eager(all_gather, logits, vocab_size)
        return logits.float()

    def _embed_sharded(self, token_ids: Tensor) -> Tensor:
        rows = token_ids - self._local_token_ids.start
        local_rows = rows.clamp(0, len(self._local_token_ids) - 1)
        embeddings = self._kernels.embed(local_rows, self._matrix)
        return self._communicator.sum(embeddings.masked_fill_((rows != local_rows)[:, None], 0))
