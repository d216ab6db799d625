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
        self._width = loader.spec.hidden_size
        self._is_first = loader.shard.tensor_rank == 0
        self._own = loader.row_parallel(name, self._width, inputs, has_bias and self._is_first)

    def __call__(
        self, x: Tensor, attn_metadata: AttentionMetadata, residual: Tensor | None
    ) -> Tensor:
        product = self._own(x, attn_metadata, residual if self._is_first else None)
        return (
            self._kernels.run_eager(self._communicator.sum, product, self._width)
            if self._communicator.tensor_group
            else product
        )


class VocabParallelEmbedding:
    """The embeddings or the head. Each rank has the rows of some tokens."""

    def __init__(self, loader: WeightLoader, name: str) -> None:
        self._kernels = loader.kernels
        self._communicator = loader.communicator
        self._spec = loader.spec
        self._own = loader.shard.part(self._spec.vocab_size)
        self._matrix = loader.some_tokens(name, self._own)

    def embed(self, token_ids: Tensor) -> Tensor:
        if self._communicator.tensor_group:
            return self._kernels.run_eager(self._embed_together, token_ids, self._spec.hidden_size)
        return self._kernels.embed(token_ids, self._matrix)

    def logits(self, x: Tensor) -> Tensor:
        logits = self._kernels.linear(x, self._matrix)
        width = self._spec.vocab_size
        if self._communicator.tensor_group:
            logits = self._kernels.run_eager(
                partial(self._communicator.join_columns, width=width), logits, width
            )
        return logits.float()

    def _embed_together(self, token_ids: Tensor) -> Tensor:
        rows = token_ids - self._own.start
        own_rows = rows.clamp(0, len(self._own) - 1)
        return self._communicator.sum(
            self._kernels.embed(own_rows, self._matrix).masked_fill_((rows != own_rows)[:, None], 0)
        )
