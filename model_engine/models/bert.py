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

_WORDS = "embeddings.word_embeddings.weight"


class BertInput(NamedTuple):
    token_ids: list[int]
    pooling: PoolingParams


class LanguageRun(NamedTuple):
    language: int
    num_rows: int


class BertMlp:
    def __init__(self, loader: WeightLoader, inner_name: str, outer_name: str, size: int) -> None:
        assert loader.spec.encoder
        width = loader.spec.hidden_size
        self._inner = Linear.named(
            loader, [inner_name], size, width, activation=loader.spec.encoder.activation
        )
        self._outer = Linear.named(loader, [outer_name], width, size)

    def __call__(self, x: Tensor) -> Tensor:
        return self._outer(self._inner(x), x)


class BertLayer:
    def __init__(self, loader: WeightLoader, shape: BertSpec, name: str) -> None:
        width = loader.spec.hidden_size
        qkv = Linear.named(
            loader,
            [f"{name}.attention.self.{each}" for each in ("query", "key", "value")],
            width,
            width,
        )
        output = Linear.named(loader, [f"{name}.attention.output.dense"], width, width)
        self._attention = SelfAttention(loader, qkv, output, is_causal=False)
        self._attention_norm = LayerNorm(loader, f"{name}.attention.output.LayerNorm")
        self._mlp = BertMlp(
            loader, f"{name}.intermediate.dense", f"{name}.output.dense", shape.intermediate_size
        )
        self._mlp_norm = LayerNorm(loader, f"{name}.output.LayerNorm")
        adapters = [f"{name}.output.adapter_modules.{language}" for language in shape.languages]
        self._adapters = [
            BertMlp(loader, f"{each}.dense1", f"{each}.dense2", shape.adapter_size)
            for each in adapters
        ]

    def __call__(self, x: Tensor, cache: LayerCache, runs: Sequence[LanguageRun]) -> Tensor:
        x = self._mlp_norm(self._mlp(self._attention_norm(self._attention(x, x, cache))))
        if not self._adapters:
            return x
        parts = zip(runs, x.split([run.num_rows for run in runs]), strict=True)
        return self._mlp_norm(
            torch.cat([self._adapters[run.language](rows) for run, rows in parts])
        )


class Bert:
    def __init__(self, spec: ModelSpec, weights: Weights, kernels: Kernels) -> None:
        shape = cast(BertSpec, spec.encoder)
        self.spec = spec
        self.kernels = kernels
        self.taps = DebugTensorRecorder()
        self._shape = shape
        loader = WeightLoader(spec, weights, kernels)
        width = spec.hidden_size
        prefix = loader.first_of(f"bert.{_WORDS}", f"roberta.{_WORDS}", _WORDS).removesuffix(_WORDS)
        sizes = {
            "word": spec.vocab_size,
            "token_type": shape.num_token_types,
            "position": shape.first_position + shape.max_length,
        }
        self._tables = [
            loader.whole(f"{prefix}embeddings.{kind}_embeddings.weight", size, width).to(
                kernels.device, copy=True
            )
            for kind, size in sizes.items()
        ]
        self._norm = LayerNorm(loader, f"{prefix}embeddings.LayerNorm")
        self._layers = [
            BertLayer(loader, shape, f"{prefix}encoder.layer.{index}")
            for index in range(shape.num_layers)
        ]
        if shape.num_labels:
            is_bert = shape.padding_id is None
            names = (
                (f"{prefix}pooler.dense", "classifier")
                if is_bert
                else ("classifier.dense", "classifier.out_proj")
            )
            self._pooler = Linear.named(loader, names[:1], width, width)
            self._classifier = Linear.named(loader, names[1:], shape.num_labels, width)
        self.checksums = loader.checksums
        self.tap_names = [
            "token_ids",
            "positions",
            "embeddings",
            *(f"layers.{at}" for at in range(shape.num_layers)),
        ]

    def hidden_states(self, texts: Sequence[BertInput], cache: LayerCache) -> Tensor:
        """Their rows, end to end."""
        indices = upload(
            np.concatenate(list(map(self._indices_of, texts)), axis=1), self.kernels.device
        )
        self.taps.begin_step(token_ids=indices[0], positions=indices[2])
        words, types, positions = (
            table[rows].float() for table, rows in zip(self._tables, indices, strict=True)
        )
        x = self.taps(
            "embeddings", self._norm((words + types + positions).to(self.kernels.activation_dtype))
        )
        runs = [
            LanguageRun(language, sum(len(text.token_ids) for text in run))
            for language, run in groupby(texts, lambda text: text.pooling.language_index)
        ]
        for index, layer in enumerate(self._layers):
            x = self.taps(f"layers.{index}", layer(x, cache, runs))
        return x

    def classify(self, first_row: Tensor) -> Tensor:
        return self._classifier(self._pooler(first_row).tanh())

    def _indices_of(self, text: BertInput) -> np.ndarray:
        """Into each of the tables."""
        token_ids = np.array(text.token_ids)
        padding_id = self._shape.padding_id
        if padding_id is None:
            positions = np.arange(len(token_ids))
        else:
            positions = np.cumsum(token_ids != padding_id) * (token_ids != padding_id) + padding_id
        return np.stack(
            [token_ids, text.pooling.token_type_ids or np.zeros_like(token_ids), positions]
        )
