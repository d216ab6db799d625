"""Reads what the orchestrator needs of a model: its shape, its defaults, its tokenizer and its adapters."""

import logging
from typing import Any

from transformers import AutoConfig, AutoFeatureExtractor

from baton.adapter import read_files
from baton.config import Role
from baton.errors import ConfigError, InvalidRequestError
from model_engine.config.encoder_spec import BertSpec, WhisperSpec
from model_engine.config.engine_settings import DraftFiles
from model_engine.config.head_specs import with_room_for
from model_engine.config.model_spec import ModelSpec
from model_engine.models.registry import require_supported, spec_of
from model_engine.structured_outputs.grammar import GrammarCompiler, Vocabulary
from orchestrator.hub.fingerprints import model_fingerprint
from orchestrator.hub.model_source import ModelSource, folder_of
from orchestrator.inputs.adapters.registry import AdapterRegistry
from orchestrator.inputs.media.encoder_inputs import (
    EncoderInputProcessor,
    TextEncoderInputProcessor,
)
from orchestrator.inputs.media.images import make_image_input_processor
from orchestrator.inputs.media.speech import SpeechInputProcessor
from orchestrator.inputs.pooling import PoolingInputProcessor
from orchestrator.inputs.structured_outputs.grammar_checker import GrammarChecker
from orchestrator.model.draft_heads import read_heads
from orchestrator.model.fit import fitted_config, fitted_spec, quantized
from orchestrator.model.generation_defaults import GenerationDefaults
from orchestrator.model.pooling_files import pooling_defaults
from orchestrator.model.tokenizer_files import TokenizerFiles

log = logging.getLogger("baton")


class ModelFiles:
    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self.folder = source.folder
        with source.reading("config.json"):
            model_config = _supported_config(source)
            self.spec = fitted_spec(source.config, spec_of(model_config))
        self.config = fitted_config(source.config, self.spec)
        tokenizer_files = TokenizerFiles(source, has_processor=self.spec.vision is not None)
        self.tokenizer = tokenizer_files.tokenizer
        self.generation = GenerationDefaults(source, self.spec, model_config, tokenizer_files)
        with source.reading("preprocessor_config.json"):
            self.images = make_image_input_processor(self.spec, self.tokenizer)
        self.encoder = _encoder_reader(source, self.spec, model_config, self.generation.settings)
        self.texts = _text_reader(source, self.spec, model_config, tokenizer_files)
        self.compiler = None if self.texts else self._grammar_compiler()
        self.grammar_trials = GrammarChecker(self.compiler.vocabulary) if self.compiler else None
        # even empty, since they can be scaled
        sections = map(source.config.section, (Role.GENERATION, Role.MIXED))
        configs = (
            worker.speculative_config
            for section in sections
            for worker in (section, *section.instances)
        )
        kinds = {
            each.speculative_model: each.decoding_type
            for each in configs
            if each and each.speculative_model
        }
        self.draft_sources = {name: ModelSource(source.config, name) for name in kinds}
        self.drafts = {
            name: self._read_draft(each, kinds[name]) for name, each in self.draft_sources.items()
        }
        self.spec = with_room_for(self.spec, [draft.spec for draft in self.drafts.values()])
        self.fingerprint = model_fingerprint(source)
        self.adapters = AdapterRegistry(source.config, self.spec)
        try:
            for name, place in source.config.adapters.items():
                self.adapters.load(name, *read_files(folder_of(place)))
        except InvalidRequestError as error:
            raise ConfigError(f"adapters: {error}") from error

    def _read_draft(self, source: ModelSource, kind: str) -> DraftFiles:
        if self.spec.encoder:
            raise ConfigError(
                "a speculative_model is for decoder-only models; NGram and Lookahead need none"
            )
        spec = (
            self._read_draft_model(source)
            if kind == "DraftTarget"
            else read_heads(source, kind, self.spec)
        )
        return DraftFiles(spec, None if source.config.load_format == "dummy" else source.folder)

    def _read_draft_model(self, source: ModelSource) -> ModelSpec:
        """Tables that are padded to other sizes will do, if the tokenizers show that the IDs mean the same."""
        if (spec := read_spec(source)).encoder:
            raise ConfigError(f"the speculative_model {source.name} must be a decoder-only model")
        ours, theirs = (
            each and each.backend.get_vocab()
            for each in (self.tokenizer, TokenizerFiles(source).tokenizer)
        )
        if ours and theirs:
            token = next(
                (token for token, token_id in theirs.items() if ours.get(token) != token_id), None
            )
            difference = token is not None and f"its token {theirs[token]} is {token!r}"
        else:
            difference = (
                spec.vocab_size != self.spec.vocab_size
                and f"{spec.vocab_size} tokens, not {self.spec.vocab_size}"
            )
        if difference:
            raise ConfigError(
                f"the speculative_model {source.name} has another vocabulary than the model: {difference}"
            )
        return quantized(source.config, spec)

    def _grammar_compiler(self) -> GrammarCompiler | None:
        if self.tokenizer is None or not self.generation.chat_end_ids:
            return None
        backend = self.tokenizer.backend
        size = max(self.spec.vocab_size, backend.get_vocab_size())
        try:
            return GrammarCompiler(Vocabulary(backend.to_str(), size, self.generation.chat_end_ids))
        except ValueError as error:
            log.warning(
                "Guided decoding is off, because llguidance cannot read the tokenizer: %s", error
            )
            return None


def read_spec(source: ModelSource) -> ModelSpec:
    with source.reading("config.json"):
        return spec_of(_supported_config(source))


def _supported_config(source: ModelSource) -> Any:
    require_supported(source.read_json("config.json"))
    return AutoConfig.from_pretrained(source.folder)


def _encoder_reader(
    source: ModelSource, spec: ModelSpec, config: Any, generation: dict[str, Any]
) -> EncoderInputProcessor | None:
    if spec.kind == "text_to_text":
        start_id = (config.to_dict() | generation).get("decoder_start_token_id")
        if not isinstance(start_id, int) or not 0 <= start_id < spec.vocab_size:
            raise ConfigError(
                f"{source.name}: generation_config.json must give a token's ID as decoder_start_token_id"
            )
        return TextEncoderInputProcessor(start_id)
    if not isinstance(spec.encoder, WhisperSpec):
        return None
    with source.reading("preprocessor_config.json"):
        extractor = AutoFeatureExtractor.from_pretrained(source.folder, trust_remote_code=False)
    with source.reading("generation_config.json"):
        # transformers falls back to it
        older = {"forced_decoder_ids": getattr(config, "forced_decoder_ids", None)}
        return SpeechInputProcessor(spec, spec.encoder, older | generation, extractor)


def _text_reader(
    source: ModelSource, spec: ModelSpec, config: Any, tokenizer_files: TokenizerFiles
) -> PoolingInputProcessor | None:
    if not isinstance(shape := spec.encoder, BertSpec):
        return None
    with source.reading("the pooling settings"):
        defaults = pooling_defaults(source, spec, getattr(config, "default_language", None))
    if tokenizer_files.tokenizer is None:
        return PoolingInputProcessor(shape, defaults, None)
    defaults = defaults._replace(
        truncation_side=tokenizer_files.pretrained.truncation_side,
        uses_token_types="token_type_ids" in tokenizer_files.pretrained.model_input_names,
    )
    return PoolingInputProcessor(shape, defaults, tokenizer_files.tokenizer.backend)
