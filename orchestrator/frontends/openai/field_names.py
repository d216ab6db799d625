"""Tables of the field names that clients of other servers, and of Baton's Python API, may send.

A route refuses each name in its tables that it does not act on, since ignoring it would give other
output than the caller asked for. The values listed with a name are its *neutral values*: they are
the same as leaving it out. So is an empty string, list or object, for a name that the route does
not act on. `json_fields.py` applies the tables.
"""

import dataclasses
from typing import Any

from baton.inputs import EncoderInput, Pooling
from baton.request import GuidedDecoding, OutputConfig, Request, SamplingConfig, ToolConfig

NeutralValues = dict[str, tuple[object, ...]]

EMPTY_VALUES: tuple[object, ...] = ("", [], {})
# For these, `{}` asks for a search with the default options, or for any JSON.
MEANINGFUL_WHEN_EMPTY = frozenset(
    {"web_search_options", "guided_json", "json", "json_schema", "schema"}
)


def _names(text: str, *neutral_values: object) -> NeutralValues:
    """Returns a table row with these neutral values for each space-separated name in `text`."""
    return dict.fromkeys(text.split(), neutral_values)


def _dataclass_defaults(*classes: type[Any]) -> NeutralValues:
    """Returns a table row for each field of these dataclasses. Only its default is neutral."""
    table: NeutralValues = {}
    for cls in classes:
        for field in dataclasses.fields(cls):
            if field.default_factory is dataclasses.MISSING:
                default = field.default
            else:
                default = field.default_factory()
            if dataclasses.is_dataclass(default):
                default = {}
            has_default = default is not None and default is not dataclasses.MISSING
            table[field.name] = (default,) if has_default else ()
    return table


# These names cannot change the output, on any route or in any object.
HARMLESS = frozenset(
    _names(
        """
        annotations cache_control cache_prompt client_id custom_labels disable_fallback
        guided_decoding_backend include_obfuscation keep_alive metadata parallel_tool_calls
        prediction prompt_cache_breakpoint prompt_cache_key prompt_cache_options
        prompt_cache_retention request_id rid safety_identifier service_tier session_id
        spaces_between_special_tokens store stream_interval tags user
        """
    )
)

_REQUEST_FIELDS = _dataclass_defaults(
    Request, SamplingConfig, OutputConfig, GuidedDecoding, ToolConfig, Pooling, EncoderInput
)
# `priority` has another scale over HTTP. The other words are too common to mean anything outside
# their own objects.
_EXCLUDED_FIELDS = {"priority", "name", "method", "features", "type"}
# These are the fields of Baton's own `Request`, so that one added there is never ignored here.
BATON: NeutralValues = {
    name: values for name, values in _REQUEST_FIELDS.items() if name not in _EXCLUDED_FIELDS
}

# These names choose the model, or change its input. They matter on every route.
INPUT: NeutralValues = {
    **_names("model", ""),
    # vLLM, TensorRT-LLM and SGLang
    **_names("chat_template prompt_embeds prompt_token_ids input_ids input_embeds"),
    **_names("multi_modal_data"),
    **_names("lora_request lora_path image_data audio_data video_data truncation_side"),
    **_names("add_generation_prompt", True),
    **_names("continue_final_message", False),
    **_names("mm_processor_kwargs media_io_kwargs session_params", {}),
    **_names("documents functions", []),
    **_names("suffix extra_key", ""),
    # llama.cpp, Ollama and TGI
    **_names("adapter_id inputs input_prefix input_suffix input_extra"),
    **_names("lora", []),
    **_names("system system_prompt template", ""),
    **_names("raw", False),
    # Thinking, as OpenAI, Anthropic, Qwen, Ollama and OpenRouter ask for it
    **_names("reasoning_effort", "none"),
    **_names("think enable_thinking", False),
    **_names("thinking", False, {"type": "disabled"}),
    **_names("reasoning", False, {"effort": "none"}, {"enabled": False}),
    # OpenAI's Responses API
    **_names("input previous_response_id"),
    **_names("instructions", ""),
    **_names("truncation", False, "disabled"),
    # Other APIs nest their settings in these objects. `extra_body` is an argument of OpenAI's
    # clients, which they unpack.
    **_names("extra_body generation_config model_kwargs nvext options parameters", {}),
    **_names("sampling_params", {}),
}

# These names change how the output is generated, or what the response says about it.
GENERATION: NeutralValues = {
    # OpenAI
    **_names("audio moderation web_search_options max_output_tokens max_completion_tokens"),
    **_names("best_of n", 1),
    **_names("echo logprobs stream", False),
    **_names("function_call tool_choice", "none", "auto"),
    **_names("logit_bias", {}, []),
    **_names("modalities", ["text"], []),
    **_names("response_format", {"type": "text"}, {}),
    **_names("tools", []),
    **_names("top_logprobs", 0),
    **_names("verbosity", "medium", "low", "high"),
    # vLLM
    **_names("allowed_token_ids guided_choice guided_whitespace_pattern logprob_token_ids"),
    **_names("repetition_detection structural_tag"),
    **_names("guided_grammar guided_json guided_regex", ""),
    **_names("thinking_token_budget", -1),
    **_names("include_reasoning skip_special_tokens", True),
    **_names("include_stop_str_in_output prompt_logprobs use_beam_search watermarking", False),
    **_names("return_prompt_text return_token_ids return_tokens_as_token_ids", False),
    **_names("ec_transfer_params kv_transfer_params structured_outputs vllm_xargs", {}),
    **_names("logits_processors", []),
    # TensorRT-LLM
    **_names("bad bad_token_ids disaggregated_params random_seed top_p_reset_ids"),
    **_names("detokenize exclude_input_from_output", True),
    **_names("return_context_logits return_encoder_output return_generation_logits", False),
    **_names("return_log_probs", False),
    **_names("min_length prompt_ignore_length", 0),
    # SGLang
    **_names("custom_logit_processor ebnf max_new_tokens sampling_seed stop_regex"),
    **_names("min_new_tokens", 0),
    **_names("custom_params", {}),
    **_names("no_stop_trim return_hidden_states return_logprob return_prompt_token_ids", False),
    **_names("watermark return_routed_experts", False),
    **_names("separate_reasoning", True, False),
    # llama.cpp and Ollama
    **_names("n_predict num_predict reasoning_budget thinking_budget", -1),
    **_names("repeat_penalty tfs_z typical_p n_cmpl", 1),
    **_names("dry_multiplier dynatemp_range mirostat mirostat_mode n_indent n_probs", 0),
    **_names("xtc_probability", 0),
    **_names("top_n_sigma t_max_predict_ms", -1, 0),
    **_names("repeat_last_n", -1),
    **_names("samplers", []),
    **_names("format grammar", ""),
    **_names("reasoning_format", "auto", "deepseek"),
    **_names("post_sampling_probs return_tokens", False),
    # TGI, transformers, Anthropic and OpenRouter
    **_names("do_sample", True),
    **_names("decoder_input_details return_full_text", False),
    **_names("max_length max_time eos_token_id"),
    **_names("num_beams guidance_scale", 1),
    **_names("epsilon_cutoff eta_cutoff penalty_alpha top_a top_n_tokens", 0),
    **_names("bad_words_ids stop_sequences stop_strings suppress_tokens", []),
}

# These names change embeddings and reranking.
POOLING: NeutralValues = {
    # vLLM
    **_names("add_special_tokens use_activation activation softmax", True),
    **_names("embed_dtype", "float32"),
    **_names("endianness", "little", "native"),
    **_names("stream", False),
    **_names("dimensions method pooling_type"),
    **_names("instruction", ""),
    **_names("max_tokens_per_doc max_tokens_per_query", 0),
    # TEI and sentence-transformers
    **_names("prompt_name texts truncate_dim normalize_embeddings"),
    **_names("raw_scores return_text", False),
    **_names("truncation_direction truncation_side", "right", "Right"),
    **_names("precision", "float32"),
    # Cohere, Jina, Voyage and llama.cpp
    **_names("input_type task task_type max_chunks_per_doc normalized"),
    **_names("output_dimension output_dimensionality top_k"),
    **_names("embedding_type output_dtype", "float"),
    **_names("embedding_types", ["float"]),
    **_names("late_chunking return_multivector return_embeddings", False),
    **_names("rank_fields", ["text"]),
    **_names("embd_normalize", 2),
}

# These names change transcriptions.
TRANSCRIPTION: NeutralValues = {
    # OpenAI and vLLM
    **_names("include keywords known_speaker_names known_speaker_references languages"),
    **_names("timestamp_granularities to_language hotwords"),
    **_names("chunking_strategy language", "auto"),
    **_names("top_k", 0, -1),
    **_names("top_p repetition_penalty", 1),
    **_names("min_p", 0),
    # Whisper's own package, whisper.cpp and faster-whisper
    **_names("initial_prompt prefix clip_timestamps"),
    **_names("no_speech_threshold logprob_threshold compression_ratio_threshold"),
    **_names("condition_on_previous_text diarize return_timestamps translate", False),
    **_names("vad_filter word_timestamps", False),
    **_names("beam_size", 1),
    **_names("offset_t duration temperature_inc", 0),
}

# This maps each of Baton's HTTP fields to the names that do its job elsewhere. An error about one
# of those names suggests the first such field that the route has.
_SYNONYMS = {
    "model": "adapter adapter_id lora lora_path lora_request",
    "prompt": (
        "input inputs input_ids input_token_ids prompt_token_ids messages initial_prompt hotwords "
        "keywords"
    ),
    "messages": "prompt input inputs system system_prompt instructions images image_data",
    "input": "prompt inputs texts input_ids input_token_ids",
    "documents": "texts text_pair",
    "max_tokens": "max_new_tokens max_output_tokens max_length n_predict num_predict",
    "min_tokens": "min_new_tokens min_length",
    "n": "num_return_sequences n_cmpl",
    "use_beam_search": "beam_width num_beams",
    "seed": "random_seed sampling_seed",
    "temperature": "do_sample",
    "repetition_penalty": "repeat_penalty",
    "stop": "stop_words stop_sequences stop_strings",
    "stop_token_ids": "end_id eos_token_id",
    "bad_words": "bad bad_strings bad_words_ids",
    "logit_bias": "embedding_bias bad_token_ids suppress_tokens",
    "logits_processors": "logits_post_processors custom_logit_processor",
    "logprobs": "log_probs n_probs return_log_probs return_logprob top_n_tokens top_logprobs",
    "prompt_logprobs": "prompt_log_probs decoder_input_details",
    "echo": "include_input_in_output return_full_text",
    "return_token_ids": "return_prompt_token_ids return_tokens",
    "response_format": "format json_object json_schema",
    "structured_outputs": "guided_decoding",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar ebnf",
    "tools": "functions",
    "tool_choice": "function_call",
    "parallel_tool_calls": "parallel_calls",
    "reasoning_effort": (
        "reasoning thinking think enable_thinking reasoning_budget thinking_budget "
        "thinking_token_budget"
    ),
    "stream": "streaming",
    "cache_salt": "extra_key",
    "allotted_time_ms": "max_time t_max_predict_ms",
    "truncate": "truncation max_tokens_per_doc",
    "truncate_prompt_tokens": "truncate truncation",
    "dimensions": "output_dimension output_dimensionality truncate_dim",
    "normalize": "normalized normalize_embeddings embd_normalize",
    "pooling": "method pooling_type",
    "top_n": "top_k",
    "return_documents": "return_text",
    "language": "languages",
    "json": "json_schema schema",
}
_PUT_AT_TOP_LEVEL = "put its settings at the top level of the body"
_PUT_PREFIX_IN_TEXT = (
    "put the prefix that the model was trained with, such as 'query: ', in front of each text"
)
# An error gives this advice for a name that no field of the route replaces.
ADVICE = {
    **dict.fromkeys(
        _names("extra_body generation_config model_kwargs options parameters"), _PUT_AT_TOP_LEVEL
    ),
    **dict.fromkeys(_names("sampling sampling_params"), _PUT_AT_TOP_LEVEL),
    **dict.fromkeys(_names("input_type instruction prompt_name task_type"), _PUT_PREFIX_IN_TEXT),
}


def find_replacements(name: str) -> list[str]:
    """Returns the HTTP fields that do this name's job on some route."""
    return [field for field, synonyms in _SYNONYMS.items() if name in synonyms.split()]
