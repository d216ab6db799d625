"""The encoder of BERT, RoBERTa and X-MOD, and the classifier that makes it a reranker."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import ClassVar, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from baton.messages import PoolingParams
from model_engine.config.encoder_spec import BertSpec
from model_engine.config.model_config import ModelConfig
from model_engine.config.model_spec import ModelSpec
from model_engine.kernels.attention_backend import LayerCache
from model_engine.kernels.upload import upload
from model_engine.layers.attention import Attention, SelfAttention
from model_engine.layers.forward_context import ForwardContext
from model_engine.layers.linear import QKVParallelLinear, ReplicatedLinear, RowParallelLinear
from model_engine.layers.mlp import ACTIVATIONS, Mlp, load_plain_mlp
from model_engine.layers.norm import LayerNorm
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.encoder_config import read_encoder_model_spec
from model_engine.models.interface import Model

_WORD_EMBEDDINGS = "embeddings.word_embeddings.weight"


class BertInput(NamedTuple):
    """One tokenised text of a batch."""

    token_ids: list[int]
    pooling: PoolingParams


class LanguageRun(NamedTuple):
    """Consecutive rows of a batch that use the same X-MOD language adapter."""

    language: int
    num_rows: int


class BertLayer:
    """A post-norm encoder layer, followed in X-MOD by each row's language adapter."""

    def __init__(self, loader: WeightLoader, encoder_spec: BertSpec, name: str) -> None:
        config = loader.config
        hidden_size = loader.spec.hidden_size
        epsilon = config.layer_norm_eps
        activation = config.look_up("hidden_act", ACTIVATIONS)
        self.self_attn = SelfAttention(
            QKVParallelLinear(
                loader, f"{name}.attention.self", ("query", "key", "value"), bias=True
            ),
            Attention(loader, layer=0, is_causal=False),
            RowParallelLinear(
                loader, f"{name}.attention.output.dense", hidden_size, hidden_size, bias=True
            ),
        )
        self._attention_norm = LayerNorm(loader, f"{name}.attention.output.LayerNorm", epsilon)

        def load_mlp(up_name: str, down_name: str, size: int) -> Mlp:
            return load_plain_mlp(loader, up_name, down_name, size, activation, bias=True)

        self.mlp = load_mlp(
            f"{name}.intermediate.dense", f"{name}.output.dense", encoder_spec.intermediate_size
        )
        self._mlp_norm = LayerNorm(loader, f"{name}.output.LayerNorm", epsilon)
        self._adapters = []
        for language in encoder_spec.languages:
            adapter = f"{name}.output.adapter_modules.{language}"
            size = hidden_size // config.adapter_reduction_factor
            self._adapters.append(load_mlp(f"{adapter}.dense1", f"{adapter}.dense2", size))

    def __call__(self, x: Tensor, context: ForwardContext, runs: Sequence[LanguageRun]) -> Tensor:
        x = self._attention_norm(self.self_attn(x, context, residual=x))
        x = self._mlp_norm(self.mlp(x, residual=x))
        if not self._adapters:
            return x
        parts = zip(runs, x.split([run.num_rows for run in runs]), strict=True)
        adapted = [self._adapters[run.language](rows, residual=rows) for run, rows in parts]
        return self._mlp_norm(torch.cat(adapted))


class BertModel(Model):
    """An encoder-only model, for embeddings and scores."""

    title = "BERT, and the embedding models and rerankers that are built on it"
    unused_keys: ClassVar[tuple[str, ...]] = ("tie_word_embeddings",)
    # These are the heads of pretraining, and constants that older checkpoints stored.
    unused_tensors = ("cls.*", "lm_head.*", "*pooler.dense.*", "*.position_ids", "*.token_type_ids")

    @classmethod
    def list_architectures(cls) -> list[str]:
        family = cls.__name__.removesuffix("Model")
        return [cls.__name__, f"{family}ForSequenceClassification", f"{family}ForMaskedLM"]

    @classmethod
    def read_spec(cls, config: ModelConfig) -> ModelSpec:
        config.require("position_embedding_type", "absolute")
        config.require("is_decoder", False)
        encoder = cls.read_encoder_spec(config)
        return read_encoder_model_spec(
            config,
            encoder,
            # This counts layers of KV. No layer reads another's, so they all reuse the same blocks.
            num_layers=1,
            intermediate_size=config.intermediate_size,
            head_dim=config.hidden_size // config.num_attention_heads,
            max_positions=encoder.max_length + 1,  # the engine counts the result as a token
        )

    @classmethod
    def read_encoder_spec(cls, config: ModelConfig) -> BertSpec:
        architectures = config.get("architectures", ())
        has_classifier = any(name.endswith("ForSequenceClassification") for name in architectures)
        return BertSpec(
            num_layers=config.num_hidden_layers,
            intermediate_size=config.intermediate_size,
            max_length=config.max_position_embeddings,
            num_token_types=config.type_vocab_size,
            num_labels=len(config.id2label) if has_classifier else 0,
        )

    def __init__(self, loader: WeightLoader) -> None:
        super().__init__(loader)
        spec = loader.spec
        encoder_spec = cast(BertSpec, spec.encoder)
        self._encoder_spec = encoder_spec
        hidden_size = spec.hidden_size
        candidates = [prefix + _WORD_EMBEDDINGS for prefix in ("bert.", "roberta.", "")]
        prefix = loader.find_name(*candidates).removesuffix(_WORD_EMBEDDINGS)
        sizes = {
            "word": spec.vocab_size,
            "token_type": encoder_spec.num_token_types,
            "position": encoder_spec.first_position + encoder_spec.max_length,
        }
        self._tables = [
            loader.load_tensor(f"{prefix}embeddings.{kind}_embeddings.weight", size, hidden_size)
            for kind, size in sizes.items()
        ]
        self._norm = LayerNorm(
            loader, f"{prefix}embeddings.LayerNorm", loader.config.layer_norm_eps
        )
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
            self._pooler = ReplicatedLinear(loader, names[0], hidden_size, hidden_size, bias=True)
            self._classifier = ReplicatedLinear(
                loader, names[1], hidden_size, encoder_spec.num_labels, bias=True
            )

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
        context = ForwardContext([cache])
        for index, layer in enumerate(self.layers):
            x = self.debug_tensors(f"layers.{index}", layer(x, context, runs))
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


class RobertaModel(BertModel):
    """BERT that counts positions from just after its padding ID."""

    title = "RoBERTa"

    @classmethod
    def read_encoder_spec(cls, config: ModelConfig) -> BertSpec:
        encoder = super().read_encoder_spec(config)
        padding_id = config.pad_token_id
        return replace(
            encoder, padding_id=padding_id, max_length=encoder.max_length - padding_id - 1
        )


class XLMRobertaModel(RobertaModel):
    """RoBERTa under another name."""

    title = "XLM-RoBERTa"


class XmodModel(RobertaModel):
    """RoBERTa with an adapter for each language in every layer."""

    title = "X-MOD"
    unused_keys = (*RobertaModel.unused_keys, "default_language")  # the orchestrator reads it

    @classmethod
    def read_encoder_spec(cls, config: ModelConfig) -> BertSpec:
        # Baton runs only this arrangement of the norms and the adapters.
        config.require("pre_norm", False)
        config.require("adapter_layer_norm", False)
        config.require("adapter_reuse_layer_norm", True)
        config.require("ln_before_adapter", True)
        return replace(
            super().read_encoder_spec(config), languages=tuple(map(str, config.languages))
        )
