"""The parts of a model whose result needs every tensor rank. With one rank they are plain kernel calls."""

from functools import partial
from typing import Any

from torch import Tensor

from model_engine.loader.weight_loader import Loader


class SummedProjection:
    """Each rank has some of its inputs. The first adds the bias and the residual to its product."""

    def __init__(self, loader: Loader, name: str, inputs: int, has_bias: bool) -> None:
        self._kernels, self._peers, self._width = loader.kernels, loader.peers, loader.spec.hidden_size
        self._is_first = loader.shard.tensor_rank == 0
        self._own = loader.some_inputs(name, self._width, inputs, has_bias and self._is_first)

    def __call__(self, x: Tensor, paging: Any, residual: Tensor | None) -> Tensor:
        product = self._own(x, paging, residual if self._is_first else None)
        return self._kernels.between(self._peers.sum, product, self._width) if self._peers.tensor_group else product


class TokenTable:
    """The embeddings or the head. Each rank has the rows of some tokens."""

    def __init__(self, loader: Loader, name: str) -> None:
        self._kernels, self._peers, self._spec = loader.kernels, loader.peers, loader.spec
        self._own = loader.shard.part(self._spec.vocab_size)
        self._matrix = loader.some_tokens(name, self._own)

    def embed(self, token_ids: Tensor) -> Tensor:
        if self._peers.tensor_group:
            return self._kernels.between(self._embed_together, token_ids, self._spec.hidden_size)
        return self._kernels.embed(token_ids, self._matrix)

    def logits(self, x: Tensor) -> Tensor:
        logits, width = self._kernels.linear(x, self._matrix), self._spec.vocab_size
        if self._peers.tensor_group:
            logits = self._kernels.between(partial(self._peers.join_columns, width=width), logits, width)
        return logits.float()

    def _embed_together(self, token_ids: Tensor) -> Tensor:
        rows = token_ids - self._own.start
        own_rows = rows.clamp(0, len(self._own) - 1)
        return self._peers.sum(self._kernels.embed(own_rows, self._matrix).masked_fill_((rows != own_rows)[:, None], 0))
