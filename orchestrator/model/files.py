"""Loads what the orchestrator needs of the served model, which is all but its weights."""

import logging
from typing import Any

from transformers import AutoConfig, AutoFeatureExtractor

from baton.adapter import read_adapter_files
from baton.config import ClusterConfig, ModelImpl, Role
from baton.errors import ConfigError, InvalidRequestError
from model_engine.config.encoder_spec import BertSpec, WhisperSpec
from model_engine.config.engine_settings import DraftFiles
from model_engine.config.head_specs import HeadSpec, with_draft_head_caches
from model_engine.config.model_spec import ModelSpec
from model_engine.models.resolve import build_model_spec, require_known_type
from model_engine.structured_outputs.grammar import GrammarCompiler, Vocabulary
from orchestrator.hub.fingerprints import model_fingerprint
from orchestrator.hub.model_source import ModelSource, find_adapter_folder
from orchestrator.inputs.adapters.registry import AdapterRegistry
from orchestrator.inputs.media.encoder_inputs import (
    EncoderInputProcessor,
    TextEncoderInputProcessor,
)
from orchestrator.inputs.media.images import make_image_input_processor
from orchestrator.inputs.media.speech import SpeechInputProcessor
from orchestrator.inputs.pooling import PoolingInputProcessor
from orchestrator.inputs.structured_outputs.grammar_checker import GrammarChecker
from orchestrator.model.draft_heads import read_head_spec
from orchestrator.model.fit import (
    apply_quantization,
    choose_max_positions,
    describe_arithmetic,
    fit_config_to_model,
    fit_spec_to_config,
)
from orchestrator.model.generation_defaults import GenerationDefaults
from orchestrator.model.pooling_files import read_pooling_defaults
from orchestrator.model.tokenizer_files import TokenizerFiles

log = logging.getLogger("baton")


class ModelFiles:
    """The served model as the orchestrator sees it: spec, tokenizer, defaults, drafts and adapters.

    The constructor reads all of them, and raises ConfigError for any that cannot be served.
    """

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self.folder = source.folder
        with source.explain_errors("config.json"):
            hf_config = _read_hf_config(source)
            self.spec = fit_spec_to_config(
                source.config, build_model_spec(hf_config, source.config.model_impl)
            )
        self.config = fit_config_to_model(source.config, self.spec)
        tokenizer_files = TokenizerFiles(source, has_processor=self.spec.vision is not None)
        self.tokenizer = tokenizer_files.tokenizer
        self.generation_defaults = GenerationDefaults(source, self.spec, hf_config, tokenizer_files)

        # A model has at most one of these three input processors. A text-only decoder has none.
        with source.explain_errors("preprocessor_config.json"):
            self.image_processor = make_image_input_processor(self.spec, self.tokenizer)
        generation_config = self.generation_defaults.raw_config
        self.encoder_processor = _make_encoder_processor(
            source, self.spec, hf_config, generation_config
        )
        self.pooling_processor = _make_pooling_processor(
            source, self.spec, hf_config, tokenizer_files
        )

        self.grammar_compiler = None if self.pooling_processor else self._make_grammar_compiler()
        self.grammar_checker = (
            GrammarChecker(self.grammar_compiler.vocabulary) if self.grammar_compiler else None
        )

        # The draft models and heads for speculative decoding are keyed by `speculative_model`.
        decoding_types = _find_speculative_models(source.config)
        self.draft_sources = {name: ModelSource(source.config, name) for name in decoding_types}
        self.drafts = {
            name: self._read_draft(draft_source, decoding_types[name])
            for name, draft_source in self.draft_sources.items()
        }
        self.spec = with_draft_head_caches(
            self.spec, [draft.spec for draft in self.drafts.values()]
        )

        self.fingerprint = model_fingerprint(source, describe_arithmetic(self.spec))
        self.adapters = AdapterRegistry(source.config, self.spec)
        try:
            for name, location in source.config.adapters.items():
                config_file, weights = read_adapter_files(find_adapter_folder(location))
                self.adapters.load(name, config_file, weights)
        except InvalidRequestError as error:
            raise ConfigError(f"adapters: {error}") from error

    def _read_draft(self, source: ModelSource, decoding_type: str) -> DraftFiles:
        """Reads one `speculative_model`, which is a whole draft model or Medusa or EAGLE heads."""
        if self.spec.encoder:
            raise ConfigError(
                "a speculative_model is for decoder-only models; NGram and Lookahead need none"
            )
        spec: ModelSpec | HeadSpec
        if decoding_type == "DraftTarget":
            spec = self._read_draft_model_spec(source)
        else:
            spec = read_head_spec(source, decoding_type, self.spec)
        checkpoint = None if source.config.load_format == "dummy" else source.folder
        return DraftFiles(spec, checkpoint)

    def _read_draft_model_spec(self, source: ModelSource) -> ModelSpec:
        # `model_impl: transformers` is for the target model, and would only slow a draft down.
        spec = read_spec(source, "baton" if source.config.model_impl == "baton" else "auto")
        if spec.encoder:
            raise ConfigError(f"the speculative_model {source.name} must be a decoder-only model")
        if spec.cache.state_group is not None:
            raise ConfigError(
                f"the speculative_model {source.name} has recurrent layers, "
                "whose state cannot take back a rejected draft token"
            )
        if (
            spec.cache.block_size_step > 1
            and spec.cache.block_size_step != self.spec.cache.block_size_step
        ):
            raise ConfigError(
                f"the speculative_model {source.name} has a compressed cache, "
                "which needs other block sizes than the model's"
            )
        if difference := self._describe_vocabulary_difference(source, spec):
            raise ConfigError(
                f"the speculative_model {source.name} has another vocabulary than the model: "
                f"{difference}"
            )
        return apply_quantization(source.config, choose_max_positions(source.config, spec))

    def _describe_vocabulary_difference(
        self, draft_source: ModelSource, draft_spec: ModelSpec
    ) -> str | None:
        """Says how a draft model's vocabulary differs from the target's, or returns None.

        Their embedding tables may be padded to different sizes, if the two tokenizers show that
        the token IDs mean the same. Without both tokenizers, the sizes must be equal.
        """
        draft_tokenizer = TokenizerFiles(draft_source).tokenizer
        target_vocab = self.tokenizer.backend.get_vocab() if self.tokenizer else None
        draft_vocab = draft_tokenizer.backend.get_vocab() if draft_tokenizer else None
        if target_vocab and draft_vocab:
            for token, token_id in draft_vocab.items():
                if target_vocab.get(token) != token_id:
                    return f"its token {token_id} is {token!r}"
        elif draft_spec.vocab_size != self.spec.vocab_size:
            return f"{draft_spec.vocab_size} tokens, not {self.spec.vocab_size}"
        return None

    def _make_grammar_compiler(self) -> GrammarCompiler | None:
        """Returns the compiler for guided decoding, or None if this model cannot have one."""
        if self.tokenizer is None or not self.generation_defaults.chat_end_ids:
            return None
        backend = self.tokenizer.backend
        size = max(self.spec.vocab_size, backend.get_vocab_size())
        try:
            return GrammarCompiler(
                Vocabulary(backend.to_str(), size, self.generation_defaults.chat_end_ids)
            )
        except ValueError as error:
            log.warning(
                "Guided decoding is off, because llguidance cannot read the tokenizer: %s", error
            )
            return None


def read_spec(source: ModelSource, model_impl: ModelImpl = "auto") -> ModelSpec:
    """Reads a model's architecture from config.json, with none of the cluster's overrides."""
    with source.explain_errors("config.json"):
        return build_model_spec(_read_hf_config(source), model_impl)


def _read_hf_config(source: ModelSource) -> Any:
    """Returns transformers' config of the model, after refusing a type that it does not have."""
    raw_config = source.read_json("config.json")
    if raw_config.get("model_type") == "kimi_k2":  # DeepSeek V3, under a name of its own
        config = AutoConfig.for_model(**raw_config | {"model_type": "deepseek_v3"})
    else:
        require_known_type(raw_config)
        config = AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    # NVIDIA's ModelOpt may describe its quantisation only in a file of its own.
    modelopt = source.read_json("hf_quant_config.json", {}).get("quantization")
    if modelopt and not raw_config.get("quantization_config"):
        config.quantization_config = {**modelopt, "quant_method": "modelopt"}
    return config


def _find_speculative_models(config: ClusterConfig) -> dict[str, str]:
    """Returns the `decoding_type` of each `speculative_model` that a generating worker may use."""
    decoding_types: dict[str, str] = {}
    for role in (Role.GENERATION, Role.MIXED):
        section = config.section(role)
        # A section counts even if it has no workers yet, because it can be scaled up.
        for worker in (section, *section.instances):
            speculative = worker.speculative_config
            if speculative and speculative.speculative_model:
                decoding_types[speculative.speculative_model] = speculative.decoding_type
    return decoding_types


def _make_encoder_processor(
    source: ModelSource, spec: ModelSpec, hf_config: Any, generation_config: dict[str, Any]
) -> EncoderInputProcessor | None:
    """Returns the input processor of an encoder-decoder model, or None for any other model."""
    if spec.kind == "text_to_text":
        start_id = (hf_config.to_dict() | generation_config).get("decoder_start_token_id")
        if not isinstance(start_id, int) or not 0 <= start_id < spec.vocab_size:
            raise ConfigError(
                f"{source.name}: generation_config.json must give a token's ID as "
                "decoder_start_token_id"
            )
        return TextEncoderInputProcessor(start_id)
    if not isinstance(spec.encoder, WhisperSpec):
        return None
    with source.explain_errors("preprocessor_config.json"):
        extractor = AutoFeatureExtractor.from_pretrained(source.folder, trust_remote_code=False)
    with source.explain_errors("generation_config.json"):
        # As in transformers, config.json gives this key if generation_config.json does not.
        fallback = {"forced_decoder_ids": getattr(hf_config, "forced_decoder_ids", None)}
        return SpeechInputProcessor(spec, spec.encoder, fallback | generation_config, extractor)


def _make_pooling_processor(
    source: ModelSource, spec: ModelSpec, hf_config: Any, tokenizer_files: TokenizerFiles
) -> PoolingInputProcessor | None:
    """Returns the input processor of an encoder-only model, or None for any other model."""
    if not isinstance(spec.encoder, BertSpec):
        return None
    with source.explain_errors("the pooling settings"):
        language = getattr(hf_config, "default_language", None)
        defaults = read_pooling_defaults(source, spec, language)
    if tokenizer_files.tokenizer is None:
        return PoolingInputProcessor(spec.encoder, defaults, tokenizer=None)
    hf_tokenizer = tokenizer_files.hf_tokenizer
    defaults = defaults._replace(
        truncation_side=hf_tokenizer.truncation_side,
        uses_token_types="token_type_ids" in hf_tokenizer.model_input_names,
    )
    return PoolingInputProcessor(spec.encoder, defaults, tokenizer_files.tokenizer.backend)
