"""The embedding table, which is the LM head too."""

from functools import partial

from torch import Tensor

from model_engine.checkpoint.reader import MatrixShard
from model_engine.loader.weight_loader import WeightLoader


class VocabParallelEmbedding:
    """An embedding table or an LM head that is sharded by token.

    It is vLLM's ParallelLMHead too.
    """

    def __init__(self, loader: WeightLoader, name: str, width: int | None = None) -> None:
        self._width = width or loader.spec.hidden_size
        self._kernels = loader.kernels
        self._communicator = loader.communicator
        self._spec = loader.spec
        self._local_token_ids = loader.shard.local_range(self._spec.vocab_size)
        self._quant_method = loader.quant_method
        whole = MatrixShard.whole(name, self._spec.vocab_size, self._width)
        self._matrix = loader.load_matrix(
            [whole._replace(rows=self._local_token_ids, role="table")]
        )

    def embed(self, token_ids: Tensor) -> Tensor:
        if self._communicator.tp_group:
            return self._kernels.run_eager(self._embed_sharded, token_ids, self._width)
        return self._kernels.embed(token_ids, self._matrix)

    def logits(self, x: Tensor) -> Tensor:
        """Returns float32 logits over the whole vocabulary, on every tensor rank."""
        logits = self._quant_method.apply(self._kernels, x, self._matrix)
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


def load_table(
    loader: WeightLoader, name: str, tied_to: str | None = None
) -> VocabParallelEmbedding:
    """Returns a module's table, or that of the module `tied_to`. Each is loaded only once."""
    owner = loader.resolve_tied(name, tied_to) if tied_to else name
    return loader.share(("table", owner), lambda: VocabParallelEmbedding(loader, owner))
