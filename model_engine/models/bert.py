"""The encoder of BERT, RoBERTa and X-MOD, and the classifier that makes it a reranker."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from baton.messages import PoolingParams
from model_engine.config.encoder_spec import BertSpec
from model_engine.config.model_spec import ModelSpec
from model_engine.kernels.interface import Kernels, LayerCache
from model_engine.kernels.upload import upload
from model_engine.layers.debug_tensors import DebugTensorRecorder
from model_engine.layers.encoder_layers import LayerNorm, Linear, SelfAttention
from model_engine.loader.checkpoint import Weights
from model_engine.loader.weight_loader import WeightLoader

_WORD_EMBEDDINGS = "embeddings.word_embeddings.weight"


class BertInput(NamedTuple):
    """One tokenised text of a batch."""

    token_ids: list[int]
    pooling: PoolingParams


class LanguageRun(NamedTuple):
    """Consecutive rows of a batch that use the same X-MOD language adapter."""

    language: int
    num_rows: int


class BertMlp:
    """A two-layer MLP with a residual connection. X-MOD's language adapters have this form too."""

    def __init__(self, loader: WeightLoader, up_name: str, down_name: str, size: int) -> None:
        assert loader.spec.encoder
        hidden_size = loader.spec.hidden_size
        self.up_proj = Linear.load(
            loader, [up_name], size, hidden_size, activation=loader.spec.encoder.activation
        )
        self.down_proj = Linear.load(loader, [down_name], hidden_size, size)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.up_proj(x), x)


class BertLayer:
    """A post-norm encoder layer, followed in X-MOD by each row's language adapter."""

    def __init__(self, loader: WeightLoader, encoder_spec: BertSpec, name: str) -> None:
        hidden_size = loader.spec.hidden_size
        qkv_names = [f"{name}.attention.self.{part}" for part in ("query", "key", "value")]
        qkv_proj = Linear.load(loader, qkv_names, hidden_size, hidden_size)
        o_proj = Linear.load(loader, [f"{name}.attention.output.dense"], hidden_size, hidden_size)
        self.self_attn = SelfAttention(loader, qkv_proj, o_proj, is_causal=False)
        self._attention_norm = LayerNorm(loader, f"{name}.attention.output.LayerNorm")
        self.mlp = BertMlp(
            loader,
            f"{name}.intermediate.dense",
            f"{name}.output.dense",
            encoder_spec.intermediate_size,
        )
        self._mlp_norm = LayerNorm(loader, f"{name}.output.LayerNorm")
        adapters = [
            f"{name}.output.adapter_modules.{language}" for language in encoder_spec.languages
        ]
        self._adapters = [
            BertMlp(loader, f"{adapter}.dense1", f"{adapter}.dense2", encoder_spec.adapter_size)
            for adapter in adapters
        ]

    def __call__(self, x: Tensor, cache: LayerCache, runs: Sequence[LanguageRun]) -> Tensor:
        x = self._attention_norm(self.self_attn(x, x, cache))
        x = self._mlp_norm(self.mlp(x))
        if not self._adapters:
            return x
        parts = zip(runs, x.split([run.num_rows for run in runs]), strict=True)
        return self._mlp_norm(
            torch.cat([self._adapters[run.language](rows) for run, rows in parts])
        )


class Bert:
    """An encoder-only model, for embeddings and scores."""

    def __init__(self, spec: ModelSpec, weights: Weights, kernels: Kernels) -> None:
        encoder_spec = cast(BertSpec, spec.encoder)
        self.spec = spec
        self.kernels = kernels
        self.debug_tensors = DebugTensorRecorder()
        self._encoder_spec = encoder_spec
        loader = WeightLoader(spec, weights, kernels)
        hidden_size = spec.hidden_size
        candidates = [prefix + _WORD_EMBEDDINGS for prefix in ("bert.", "roberta.", "")]
        prefix = loader.find_name(*candidates).removesuffix(_WORD_EMBEDDINGS)
        sizes = {
            "word": spec.vocab_size,
            "token_type": encoder_spec.num_token_types,
            "position": encoder_spec.first_position + encoder_spec.max_length,
        }
        self._tables = [
            loader.read_full(f"{prefix}embeddings.{kind}_embeddings.weight", size, hidden_size).to(
                kernels.device, copy=True
            )
            for kind, size in sizes.items()
        ]
        self._norm = LayerNorm(loader, f"{prefix}embeddings.LayerNorm")
        self.layers = [
            BertLayer(loader, encoder_spec, f"{prefix}encoder.layer.{index}")
            for index in range(encoder_spec.num_layers)
        ]
        if encoder_spec.num_labels:
            is_bert = encoder_spec.padding_id is None
            names = (
                (f"{prefix}pooler.dense", "classifier")
                if is_bert
                else ("classifier.dense", "classifier.out_proj")
            )
            self._pooler = Linear.load(loader, names[:1], hidden_size, hidden_size)
            self._classifier = Linear.load(loader, names[1:], encoder_spec.num_labels, hidden_size)
        self.checksums = loader.checksums
        self.debug_tensor_names = [
            "token_ids",
            "positions",
            "embeddings",
            *(f"layers.{index}" for index in range(encoder_spec.num_layers)),
        ]

    def hidden_states(self, texts: Sequence[BertInput], cache: LayerCache) -> Tensor:
        """Returns the last layer's hidden states for all the texts' tokens, end to end."""
        host_indices = np.concatenate(list(map(self._build_table_indices, texts)), axis=1)
        indices = upload(host_indices, self.kernels.device)
        self.debug_tensors.begin_step(token_ids=indices[0], positions=indices[2])
        words, types, positions = (
            table[rows].float() for table, rows in zip(self._tables, indices, strict=True)
        )
        embeddings = (words + types + positions).to(self.kernels.activation_dtype)
        x = self.debug_tensors("embeddings", self._norm(embeddings))
        runs = [
            LanguageRun(language, sum(len(text.token_ids) for text in run))
            for language, run in groupby(texts, lambda text: text.pooling.language_index)
        ]
        for index, layer in enumerate(self.layers):
            x = self.debug_tensors(f"layers.{index}", layer(x, cache, runs))
        return x

    def classify(self, first_row: Tensor) -> Tensor:
        """Returns the classifier's logits for the hidden state of a text's first token."""
        return self._classifier(self._pooler(first_row).tanh())

    def _build_table_indices(self, text: BertInput) -> np.ndarray:
        """Returns [3, tokens]: the indices into the word, token type and position embeddings."""
        token_ids = np.array(text.token_ids)
        padding_id = self._encoder_spec.padding_id
        if padding_id is None:
            positions = np.arange(len(token_ids))
        else:
            positions = np.cumsum(token_ids != padding_id) * (token_ids != padding_id) + padding_id
        return np.stack(
            [token_ids, text.pooling.token_type_ids or np.zeros_like(token_ids), positions]
        )
