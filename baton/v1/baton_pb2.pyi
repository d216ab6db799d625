from google.protobuf import struct_pb2 as _struct_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RequestType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CONTEXT_AND_GENERATION: _ClassVar[RequestType]
    CONTEXT_ONLY: _ClassVar[RequestType]
    GENERATION_ONLY: _ClassVar[RequestType]

class FinishReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NOT_FINISHED: _ClassVar[FinishReason]
    LENGTH: _ClassVar[FinishReason]
    END_ID: _ClassVar[FinishReason]
    STOP_WORDS: _ClassVar[FinishReason]
    TIMED_OUT: _ClassVar[FinishReason]
    CANCELLED: _ClassVar[FinishReason]

class EarlyStopping(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    WHEN_UNLIKELY_TO_IMPROVE: _ClassVar[EarlyStopping]
    WHEN_ENOUGH_HAVE_FINISHED: _ClassVar[EarlyStopping]
    WHEN_UNABLE_TO_IMPROVE: _ClassVar[EarlyStopping]
CONTEXT_AND_GENERATION: RequestType
CONTEXT_ONLY: RequestType
GENERATION_ONLY: RequestType
NOT_FINISHED: FinishReason
LENGTH: FinishReason
END_ID: FinishReason
STOP_WORDS: FinishReason
TIMED_OUT: FinishReason
CANCELLED: FinishReason
WHEN_UNLIKELY_TO_IMPROVE: EarlyStopping
WHEN_ENOUGH_HAVE_FINISHED: EarlyStopping
WHEN_UNABLE_TO_IMPROVE: EarlyStopping

class TokenIds(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class ChatMessage(_message.Message):
    __slots__ = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content", "parts")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALL_ID_FIELD_NUMBER: _ClassVar[int]
    REASONING_CONTENT_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    role: str
    content: str
    name: str
    tool_calls: _containers.RepeatedCompositeFieldContainer[EarlierToolCall]
    tool_call_id: str
    reasoning_content: str
    parts: _containers.RepeatedCompositeFieldContainer[ContentPart]
    def __init__(self, role: _Optional[str] = ..., content: _Optional[str] = ..., name: _Optional[str] = ..., tool_calls: _Optional[_Iterable[_Union[EarlierToolCall, _Mapping]]] = ..., tool_call_id: _Optional[str] = ..., reasoning_content: _Optional[str] = ..., parts: _Optional[_Iterable[_Union[ContentPart, _Mapping]]] = ...) -> None: ...

class ContentPart(_message.Message):
    __slots__ = ("type", "text")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    type: str
    text: str
    def __init__(self, type: _Optional[str] = ..., text: _Optional[str] = ...) -> None: ...

class EarlierToolCall(_message.Message):
    __slots__ = ("id", "type", "function")
    class Function(_message.Message):
        __slots__ = ("name", "arguments")
        NAME_FIELD_NUMBER: _ClassVar[int]
        ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
        name: str
        arguments: str
        def __init__(self, name: _Optional[str] = ..., arguments: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    id: str
    type: str
    function: EarlierToolCall.Function
    def __init__(self, id: _Optional[str] = ..., type: _Optional[str] = ..., function: _Optional[_Union[EarlierToolCall.Function, _Mapping]] = ...) -> None: ...

class ToolConfig(_message.Message):
    __slots__ = ("tools", "choice", "name", "parallel_calls", "allowed_names")
    class Choice(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        AUTO: _ClassVar[ToolConfig.Choice]
        NONE: _ClassVar[ToolConfig.Choice]
        REQUIRED: _ClassVar[ToolConfig.Choice]
    AUTO: ToolConfig.Choice
    NONE: ToolConfig.Choice
    REQUIRED: ToolConfig.Choice
    TOOLS_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PARALLEL_CALLS_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_NAMES_FIELD_NUMBER: _ClassVar[int]
    tools: _containers.RepeatedScalarFieldContainer[str]
    choice: ToolConfig.Choice
    name: str
    parallel_calls: bool
    allowed_names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, tools: _Optional[_Iterable[str]] = ..., choice: _Optional[_Union[ToolConfig.Choice, str]] = ..., name: _Optional[str] = ..., parallel_calls: bool = ..., allowed_names: _Optional[_Iterable[str]] = ...) -> None: ...

class GuidedDecoding(_message.Message):
    __slots__ = ("json_object", "json_schema", "regex", "choice", "grammar")
    JSON_OBJECT_FIELD_NUMBER: _ClassVar[int]
    JSON_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    REGEX_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    json_object: bool
    json_schema: str
    regex: str
    choice: _containers.RepeatedScalarFieldContainer[str]
    grammar: str
    def __init__(self, json_object: bool = ..., json_schema: _Optional[str] = ..., regex: _Optional[str] = ..., choice: _Optional[_Iterable[str]] = ..., grammar: _Optional[str] = ...) -> None: ...

class OutputConfig(_message.Message):
    __slots__ = ("log_probs", "prompt_log_probs", "normalize_log_probs", "context_logits", "generation_logits", "encoder_output")
    LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    NORMALIZE_LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_LOGITS_FIELD_NUMBER: _ClassVar[int]
    GENERATION_LOGITS_FIELD_NUMBER: _ClassVar[int]
    ENCODER_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    log_probs: int
    prompt_log_probs: int
    normalize_log_probs: bool
    context_logits: bool
    generation_logits: bool
    encoder_output: bool
    def __init__(self, log_probs: _Optional[int] = ..., prompt_log_probs: _Optional[int] = ..., normalize_log_probs: bool = ..., context_logits: bool = ..., generation_logits: bool = ..., encoder_output: bool = ...) -> None: ...

class SamplingConfig(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "min_p", "seed", "min_tokens", "repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size", "top_p_decay", "top_p_min", "top_p_reset_id", "num_return_sequences", "beam_width", "length_penalty", "beam_search_diversity_rate", "early_stopping")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    NO_REPEAT_NGRAM_SIZE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_DECAY_FIELD_NUMBER: _ClassVar[int]
    TOP_P_MIN_FIELD_NUMBER: _ClassVar[int]
    TOP_P_RESET_ID_FIELD_NUMBER: _ClassVar[int]
    NUM_RETURN_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    BEAM_WIDTH_FIELD_NUMBER: _ClassVar[int]
    LENGTH_PENALTY_FIELD_NUMBER: _ClassVar[int]
    BEAM_SEARCH_DIVERSITY_RATE_FIELD_NUMBER: _ClassVar[int]
    EARLY_STOPPING_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    min_tokens: int
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    no_repeat_ngram_size: int
    top_p_decay: float
    top_p_min: float
    top_p_reset_id: int
    num_return_sequences: int
    beam_width: int
    length_penalty: float
    beam_search_diversity_rate: float
    early_stopping: EarlyStopping
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., seed: _Optional[int] = ..., min_tokens: _Optional[int] = ..., repetition_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., no_repeat_ngram_size: _Optional[int] = ..., top_p_decay: _Optional[float] = ..., top_p_min: _Optional[float] = ..., top_p_reset_id: _Optional[int] = ..., num_return_sequences: _Optional[int] = ..., beam_width: _Optional[int] = ..., length_penalty: _Optional[float] = ..., beam_search_diversity_rate: _Optional[float] = ..., early_stopping: _Optional[_Union[EarlyStopping, str]] = ...) -> None: ...

class Retention(_message.Message):
    __slots__ = ("ranges", "generated_priority", "generated_duration_ms")
    class Range(_message.Message):
        __slots__ = ("start", "end", "priority", "duration_ms")
        START_FIELD_NUMBER: _ClassVar[int]
        END_FIELD_NUMBER: _ClassVar[int]
        PRIORITY_FIELD_NUMBER: _ClassVar[int]
        DURATION_MS_FIELD_NUMBER: _ClassVar[int]
        start: int
        end: int
        priority: int
        duration_ms: float
        def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ..., priority: _Optional[int] = ..., duration_ms: _Optional[float] = ...) -> None: ...
    RANGES_FIELD_NUMBER: _ClassVar[int]
    GENERATED_PRIORITY_FIELD_NUMBER: _ClassVar[int]
    GENERATED_DURATION_MS_FIELD_NUMBER: _ClassVar[int]
    ranges: _containers.RepeatedCompositeFieldContainer[Retention.Range]
    generated_priority: int
    generated_duration_ms: float
    def __init__(self, ranges: _Optional[_Iterable[_Union[Retention.Range, _Mapping]]] = ..., generated_priority: _Optional[int] = ..., generated_duration_ms: _Optional[float] = ...) -> None: ...

class Draft(_message.Message):
    __slots__ = ("token_ids", "verify_only", "logits", "acceptance_threshold")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    VERIFY_ONLY_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTANCE_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    verify_only: bool
    logits: bytes
    acceptance_threshold: float
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., verify_only: bool = ..., logits: _Optional[bytes] = ..., acceptance_threshold: _Optional[float] = ...) -> None: ...

class Adapter(_message.Message):
    __slots__ = ("name", "task_id", "config", "weights")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    task_id: int
    config: bytes
    weights: bytes
    def __init__(self, name: _Optional[str] = ..., task_id: _Optional[int] = ..., config: _Optional[bytes] = ..., weights: _Optional[bytes] = ...) -> None: ...

class AdapterUpload(_message.Message):
    __slots__ = ("adapter", "cache_salt")
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    adapter: Adapter
    cache_salt: str
    def __init__(self, adapter: _Optional[_Union[Adapter, _Mapping]] = ..., cache_salt: _Optional[str] = ...) -> None: ...

class LoadAdapterReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class UnloadAdapterRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class UnloadAdapterReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PromptTable(_message.Message):
    __slots__ = ("width", "data")
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    width: int
    data: bytes
    def __init__(self, width: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Image(_message.Message):
    __slots__ = ("data", "embeddings", "grid")
    class Grid(_message.Message):
        __slots__ = ("rows", "columns")
        ROWS_FIELD_NUMBER: _ClassVar[int]
        COLUMNS_FIELD_NUMBER: _ClassVar[int]
        rows: int
        columns: int
        def __init__(self, rows: _Optional[int] = ..., columns: _Optional[int] = ...) -> None: ...
    DATA_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    GRID_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    embeddings: bytes
    grid: Image.Grid
    def __init__(self, data: _Optional[bytes] = ..., embeddings: _Optional[bytes] = ..., grid: _Optional[_Union[Image.Grid, _Mapping]] = ...) -> None: ...

class EncoderInput(_message.Message):
    __slots__ = ("token_ids", "features", "output_length", "cross_attention_mask", "skip_cross_attention")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    CROSS_ATTENTION_MASK_FIELD_NUMBER: _ClassVar[int]
    SKIP_CROSS_ATTENTION_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    features: bytes
    output_length: int
    cross_attention_mask: _containers.RepeatedScalarFieldContainer[bool]
    skip_cross_attention: bool
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., features: _Optional[bytes] = ..., output_length: _Optional[int] = ..., cross_attention_mask: _Optional[_Iterable[bool]] = ..., skip_cross_attention: bool = ...) -> None: ...

class Pooling(_message.Message):
    __slots__ = ("method", "normalize", "truncate")
    class Method(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        MODEL_DEFAULT: _ClassVar[Pooling.Method]
        CLS: _ClassVar[Pooling.Method]
        MEAN: _ClassVar[Pooling.Method]
        LAST: _ClassVar[Pooling.Method]
        NONE: _ClassVar[Pooling.Method]
        SCORE: _ClassVar[Pooling.Method]
    MODEL_DEFAULT: Pooling.Method
    CLS: Pooling.Method
    MEAN: Pooling.Method
    LAST: Pooling.Method
    NONE: Pooling.Method
    SCORE: Pooling.Method
    METHOD_FIELD_NUMBER: _ClassVar[int]
    NORMALIZE_FIELD_NUMBER: _ClassVar[int]
    TRUNCATE_FIELD_NUMBER: _ClassVar[int]
    method: Pooling.Method
    normalize: bool
    truncate: bool
    def __init__(self, method: _Optional[_Union[Pooling.Method, str]] = ..., normalize: bool = ..., truncate: bool = ...) -> None: ...

class ContextPhaseParams(_message.Message):
    __slots__ = ("global_id", "first_tokens", "opaque_state")
    GLOBAL_ID_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OPAQUE_STATE_FIELD_NUMBER: _ClassVar[int]
    global_id: int
    first_tokens: _containers.RepeatedScalarFieldContainer[int]
    opaque_state: bytes
    def __init__(self, global_id: _Optional[int] = ..., first_tokens: _Optional[_Iterable[int]] = ..., opaque_state: _Optional[bytes] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("input_token_ids", "prompt", "messages", "chat_template_kwargs", "tools", "separate_reasoning", "position_ids", "truncate_prompt_tokens", "images", "encoder_input", "language", "pooling", "text_pair", "token_type_ids", "max_tokens", "sampling", "output", "guided_decoding", "bad_words", "bad_strings", "embedding_bias", "logit_bias", "logits_post_processors", "draft", "adapter", "prompt_table", "end_id", "pad_id", "ignore_eos", "stop", "stop_token_ids", "stop_words", "streaming", "return_all_generated_tokens", "include_input_in_output", "client_id", "cache_salt", "retention", "return_timings", "priority", "allotted_time_ms", "type", "context_phase_params")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    INPUT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_KWARGS_FIELD_NUMBER: _ClassVar[int]
    TOOLS_FIELD_NUMBER: _ClassVar[int]
    SEPARATE_REASONING_FIELD_NUMBER: _ClassVar[int]
    POSITION_IDS_FIELD_NUMBER: _ClassVar[int]
    TRUNCATE_PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    ENCODER_INPUT_FIELD_NUMBER: _ClassVar[int]
    LANGUAGE_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    TEXT_PAIR_FIELD_NUMBER: _ClassVar[int]
    TOKEN_TYPE_IDS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    GUIDED_DECODING_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_FIELD_NUMBER: _ClassVar[int]
    BAD_STRINGS_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_BIAS_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    LOGITS_POST_PROCESSORS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TABLE_FIELD_NUMBER: _ClassVar[int]
    END_ID_FIELD_NUMBER: _ClassVar[int]
    PAD_ID_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    STOP_WORDS_FIELD_NUMBER: _ClassVar[int]
    STREAMING_FIELD_NUMBER: _ClassVar[int]
    RETURN_ALL_GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_INPUT_IN_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    RETENTION_FIELD_NUMBER: _ClassVar[int]
    RETURN_TIMINGS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    ALLOTTED_TIME_MS_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_PHASE_PARAMS_FIELD_NUMBER: _ClassVar[int]
    input_token_ids: _containers.RepeatedScalarFieldContainer[int]
    prompt: str
    messages: _containers.RepeatedCompositeFieldContainer[ChatMessage]
    chat_template_kwargs: _struct_pb2.Struct
    tools: ToolConfig
    separate_reasoning: bool
    position_ids: _containers.RepeatedScalarFieldContainer[int]
    truncate_prompt_tokens: int
    images: _containers.RepeatedCompositeFieldContainer[Image]
    encoder_input: EncoderInput
    language: str
    pooling: Pooling
    text_pair: str
    token_type_ids: _containers.RepeatedScalarFieldContainer[int]
    max_tokens: int
    sampling: SamplingConfig
    output: OutputConfig
    guided_decoding: GuidedDecoding
    bad_words: _containers.RepeatedCompositeFieldContainer[TokenIds]
    bad_strings: _containers.RepeatedScalarFieldContainer[str]
    embedding_bias: _containers.RepeatedScalarFieldContainer[float]
    logit_bias: _containers.ScalarMap[int, float]
    logits_post_processors: _containers.RepeatedScalarFieldContainer[str]
    draft: Draft
    adapter: Adapter
    prompt_table: PromptTable
    end_id: int
    pad_id: int
    ignore_eos: bool
    stop: _containers.RepeatedScalarFieldContainer[str]
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    stop_words: _containers.RepeatedCompositeFieldContainer[TokenIds]
    streaming: bool
    return_all_generated_tokens: bool
    include_input_in_output: bool
    client_id: int
    cache_salt: str
    retention: Retention
    return_timings: bool
    priority: float
    allotted_time_ms: float
    type: RequestType
    context_phase_params: ContextPhaseParams
    def __init__(self, input_token_ids: _Optional[_Iterable[int]] = ..., prompt: _Optional[str] = ..., messages: _Optional[_Iterable[_Union[ChatMessage, _Mapping]]] = ..., chat_template_kwargs: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., tools: _Optional[_Union[ToolConfig, _Mapping]] = ..., separate_reasoning: bool = ..., position_ids: _Optional[_Iterable[int]] = ..., truncate_prompt_tokens: _Optional[int] = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ..., encoder_input: _Optional[_Union[EncoderInput, _Mapping]] = ..., language: _Optional[str] = ..., pooling: _Optional[_Union[Pooling, _Mapping]] = ..., text_pair: _Optional[str] = ..., token_type_ids: _Optional[_Iterable[int]] = ..., max_tokens: _Optional[int] = ..., sampling: _Optional[_Union[SamplingConfig, _Mapping]] = ..., output: _Optional[_Union[OutputConfig, _Mapping]] = ..., guided_decoding: _Optional[_Union[GuidedDecoding, _Mapping]] = ..., bad_words: _Optional[_Iterable[_Union[TokenIds, _Mapping]]] = ..., bad_strings: _Optional[_Iterable[str]] = ..., embedding_bias: _Optional[_Iterable[float]] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., logits_post_processors: _Optional[_Iterable[str]] = ..., draft: _Optional[_Union[Draft, _Mapping]] = ..., adapter: _Optional[_Union[Adapter, _Mapping]] = ..., prompt_table: _Optional[_Union[PromptTable, _Mapping]] = ..., end_id: _Optional[int] = ..., pad_id: _Optional[int] = ..., ignore_eos: bool = ..., stop: _Optional[_Iterable[str]] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., stop_words: _Optional[_Iterable[_Union[TokenIds, _Mapping]]] = ..., streaming: bool = ..., return_all_generated_tokens: bool = ..., include_input_in_output: bool = ..., client_id: _Optional[int] = ..., cache_salt: _Optional[str] = ..., retention: _Optional[_Union[Retention, _Mapping]] = ..., return_timings: bool = ..., priority: _Optional[float] = ..., allotted_time_ms: _Optional[float] = ..., type: _Optional[_Union[RequestType, str]] = ..., context_phase_params: _Optional[_Union[ContextPhaseParams, _Mapping]] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("prompt_tokens", "cached_tokens", "output_tokens", "kv_bytes_moved", "context_worker", "generation_worker")
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_MOVED_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_WORKER_FIELD_NUMBER: _ClassVar[int]
    GENERATION_WORKER_FIELD_NUMBER: _ClassVar[int]
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    kv_bytes_moved: int
    context_worker: str
    generation_worker: str
    def __init__(self, prompt_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., output_tokens: _Optional[int] = ..., kv_bytes_moved: _Optional[int] = ..., context_worker: _Optional[str] = ..., generation_worker: _Optional[str] = ...) -> None: ...

class Timings(_message.Message):
    __slots__ = ("arrival_time", "first_scheduled_ms", "first_token_ms", "transfer_start_ms", "transfer_end_ms", "last_token_ms", "allocated_blocks", "reused_blocks", "missed_blocks")
    ARRIVAL_TIME_FIELD_NUMBER: _ClassVar[int]
    FIRST_SCHEDULED_MS_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKEN_MS_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_START_MS_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_END_MS_FIELD_NUMBER: _ClassVar[int]
    LAST_TOKEN_MS_FIELD_NUMBER: _ClassVar[int]
    ALLOCATED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    REUSED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    MISSED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    arrival_time: float
    first_scheduled_ms: float
    first_token_ms: float
    transfer_start_ms: float
    transfer_end_ms: float
    last_token_ms: float
    allocated_blocks: int
    reused_blocks: int
    missed_blocks: int
    def __init__(self, arrival_time: _Optional[float] = ..., first_scheduled_ms: _Optional[float] = ..., first_token_ms: _Optional[float] = ..., transfer_start_ms: _Optional[float] = ..., transfer_end_ms: _Optional[float] = ..., last_token_ms: _Optional[float] = ..., allocated_blocks: _Optional[int] = ..., reused_blocks: _Optional[int] = ..., missed_blocks: _Optional[int] = ...) -> None: ...

class LogProb(_message.Message):
    __slots__ = ("token_id", "log_prob", "rank", "top_token_ids", "top_log_probs")
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    LOG_PROB_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    token_id: int
    log_prob: float
    rank: int
    top_token_ids: _containers.RepeatedScalarFieldContainer[int]
    top_log_probs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, token_id: _Optional[int] = ..., log_prob: _Optional[float] = ..., rank: _Optional[int] = ..., top_token_ids: _Optional[_Iterable[int]] = ..., top_log_probs: _Optional[_Iterable[float]] = ...) -> None: ...

class LogProbs(_message.Message):
    __slots__ = ("tokens",)
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedCompositeFieldContainer[LogProb]
    def __init__(self, tokens: _Optional[_Iterable[_Union[LogProb, _Mapping]]] = ...) -> None: ...

class Logits(_message.Message):
    __slots__ = ("vocab_size", "data")
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    vocab_size: int
    data: bytes
    def __init__(self, vocab_size: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Embeddings(_message.Message):
    __slots__ = ("width", "data")
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    width: int
    data: bytes
    def __init__(self, width: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Beam(_message.Message):
    __slots__ = ("text", "score", "finish_reason", "stop_reason")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    STOP_REASON_FIELD_NUMBER: _ClassVar[int]
    text: str
    score: float
    finish_reason: FinishReason
    stop_reason: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, text: _Optional[str] = ..., score: _Optional[float] = ..., finish_reason: _Optional[_Union[FinishReason, str]] = ..., stop_reason: _Optional[_Iterable[int]] = ...) -> None: ...

class ToolCall(_message.Message):
    __slots__ = ("index", "id", "name", "arguments")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    index: int
    id: str
    name: str
    arguments: str
    def __init__(self, index: _Optional[int] = ..., id: _Optional[str] = ..., name: _Optional[str] = ..., arguments: _Optional[str] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("output_token_ids", "text", "is_final", "finish_reason", "stop_string", "stop_word", "context_phase_params", "usage", "timings", "sequence_index", "is_sequence_final", "decoding_iterations", "beams", "reasoning", "tool_calls", "log_probs", "cum_log_probs", "generation_logits", "prompt_log_probs", "context_logits", "embeddings")
    OUTPUT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    IS_FINAL_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    STOP_STRING_FIELD_NUMBER: _ClassVar[int]
    STOP_WORD_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_PHASE_PARAMS_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_INDEX_FIELD_NUMBER: _ClassVar[int]
    IS_SEQUENCE_FINAL_FIELD_NUMBER: _ClassVar[int]
    DECODING_ITERATIONS_FIELD_NUMBER: _ClassVar[int]
    BEAMS_FIELD_NUMBER: _ClassVar[int]
    REASONING_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    CUM_LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    GENERATION_LOGITS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_LOGITS_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    output_token_ids: _containers.RepeatedCompositeFieldContainer[TokenIds]
    text: str
    is_final: bool
    finish_reason: FinishReason
    stop_string: str
    stop_word: TokenIds
    context_phase_params: ContextPhaseParams
    usage: Usage
    timings: Timings
    sequence_index: int
    is_sequence_final: bool
    decoding_iterations: int
    beams: _containers.RepeatedCompositeFieldContainer[Beam]
    reasoning: str
    tool_calls: _containers.RepeatedCompositeFieldContainer[ToolCall]
    log_probs: _containers.RepeatedCompositeFieldContainer[LogProbs]
    cum_log_probs: _containers.RepeatedScalarFieldContainer[float]
    generation_logits: _containers.RepeatedCompositeFieldContainer[Logits]
    prompt_log_probs: _containers.RepeatedCompositeFieldContainer[LogProb]
    context_logits: Logits
    embeddings: Embeddings
    def __init__(self, output_token_ids: _Optional[_Iterable[_Union[TokenIds, _Mapping]]] = ..., text: _Optional[str] = ..., is_final: bool = ..., finish_reason: _Optional[_Union[FinishReason, str]] = ..., stop_string: _Optional[str] = ..., stop_word: _Optional[_Union[TokenIds, _Mapping]] = ..., context_phase_params: _Optional[_Union[ContextPhaseParams, _Mapping]] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., sequence_index: _Optional[int] = ..., is_sequence_final: bool = ..., decoding_iterations: _Optional[int] = ..., beams: _Optional[_Iterable[_Union[Beam, _Mapping]]] = ..., reasoning: _Optional[str] = ..., tool_calls: _Optional[_Iterable[_Union[ToolCall, _Mapping]]] = ..., log_probs: _Optional[_Iterable[_Union[LogProbs, _Mapping]]] = ..., cum_log_probs: _Optional[_Iterable[float]] = ..., generation_logits: _Optional[_Iterable[_Union[Logits, _Mapping]]] = ..., prompt_log_probs: _Optional[_Iterable[_Union[LogProb, _Mapping]]] = ..., context_logits: _Optional[_Union[Logits, _Mapping]] = ..., embeddings: _Optional[_Union[Embeddings, _Mapping]] = ...) -> None: ...

class Response(_message.Message):
    __slots__ = ("global_id", "client_id", "result", "error", "is_invalid")
    GLOBAL_ID_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    IS_INVALID_FIELD_NUMBER: _ClassVar[int]
    global_id: int
    client_id: int
    result: Result
    error: str
    is_invalid: bool
    def __init__(self, global_id: _Optional[int] = ..., client_id: _Optional[int] = ..., result: _Optional[_Union[Result, _Mapping]] = ..., error: _Optional[str] = ..., is_invalid: bool = ...) -> None: ...

class EnqueueRequest(_message.Message):
    __slots__ = ("client_token", "requests", "worker", "batch")
    CLIENT_TOKEN_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    client_token: str
    requests: _containers.RepeatedCompositeFieldContainer[Request]
    worker: int
    batch: bool
    def __init__(self, client_token: _Optional[str] = ..., requests: _Optional[_Iterable[_Union[Request, _Mapping]]] = ..., worker: _Optional[int] = ..., batch: bool = ...) -> None: ...

class EnqueueReply(_message.Message):
    __slots__ = ("global_ids",)
    GLOBAL_IDS_FIELD_NUMBER: _ClassVar[int]
    global_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, global_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class ResponseFilter(_message.Message):
    __slots__ = ("client_token", "global_ids", "type", "worker")
    CLIENT_TOKEN_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_IDS_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    client_token: str
    global_ids: _containers.RepeatedScalarFieldContainer[int]
    type: RequestType
    worker: int
    def __init__(self, client_token: _Optional[str] = ..., global_ids: _Optional[_Iterable[int]] = ..., type: _Optional[_Union[RequestType, str]] = ..., worker: _Optional[int] = ...) -> None: ...

class AwaitRequest(_message.Message):
    __slots__ = ("filter", "timeout_seconds")
    FILTER_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    filter: ResponseFilter
    timeout_seconds: float
    def __init__(self, filter: _Optional[_Union[ResponseFilter, _Mapping]] = ..., timeout_seconds: _Optional[float] = ...) -> None: ...

class AwaitReply(_message.Message):
    __slots__ = ("responses",)
    RESPONSES_FIELD_NUMBER: _ClassVar[int]
    responses: _containers.RepeatedCompositeFieldContainer[Response]
    def __init__(self, responses: _Optional[_Iterable[_Union[Response, _Mapping]]] = ...) -> None: ...

class NumResponsesReadyReply(_message.Message):
    __slots__ = ("count",)
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: int
    def __init__(self, count: _Optional[int] = ...) -> None: ...

class CancelRequest(_message.Message):
    __slots__ = ("client_token", "global_id")
    CLIENT_TOKEN_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_ID_FIELD_NUMBER: _ClassVar[int]
    client_token: str
    global_id: int
    def __init__(self, client_token: _Optional[str] = ..., global_id: _Optional[int] = ...) -> None: ...

class CancelReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CloseClientRequest(_message.Message):
    __slots__ = ("client_token",)
    CLIENT_TOKEN_FIELD_NUMBER: _ClassVar[int]
    client_token: str
    def __init__(self, client_token: _Optional[str] = ...) -> None: ...

class CloseClientReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CanEnqueueRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CanEnqueueReply(_message.Message):
    __slots__ = ("can_enqueue",)
    CAN_ENQUEUE_FIELD_NUMBER: _ClassVar[int]
    can_enqueue: bool
    def __init__(self, can_enqueue: bool = ...) -> None: ...

class OpenAiCall(_message.Message):
    __slots__ = ("url", "body")
    URL_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    url: str
    body: bytes
    def __init__(self, url: _Optional[str] = ..., body: _Optional[bytes] = ...) -> None: ...

class OpenAiReply(_message.Message):
    __slots__ = ("status_code", "body")
    STATUS_CODE_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    status_code: int
    body: bytes
    def __init__(self, status_code: _Optional[int] = ..., body: _Optional[bytes] = ...) -> None: ...

class GetClusterRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DrainTarget(_message.Message):
    __slots__ = ("worker", "all")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    ALL_FIELD_NUMBER: _ClassVar[int]
    worker: str
    all: bool
    def __init__(self, worker: _Optional[str] = ..., all: bool = ...) -> None: ...

class DrainReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ResumeReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WorkerCounts(_message.Message):
    __slots__ = ("context", "generation", "mixed")
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    MIXED_FIELD_NUMBER: _ClassVar[int]
    context: int
    generation: int
    mixed: int
    def __init__(self, context: _Optional[int] = ..., generation: _Optional[int] = ..., mixed: _Optional[int] = ...) -> None: ...

class RankStatus(_message.Message):
    __slots__ = ("pid", "node")
    PID_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    pid: int
    node: str
    def __init__(self, pid: _Optional[int] = ..., node: _Optional[str] = ...) -> None: ...

class BlockCounts(_message.Message):
    __slots__ = ("total", "in_use", "cached")
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    IN_USE_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    total: int
    in_use: int
    cached: int
    def __init__(self, total: _Optional[int] = ..., in_use: _Optional[int] = ..., cached: _Optional[int] = ...) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("name", "role", "state", "pid", "node", "requests", "kv_blocks", "kv_bytes_sent", "kv_bytes_received", "prefill_tokens", "restarts", "last_death", "host_blocks", "ranks", "draft_tokens", "accepted_draft_tokens")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    KV_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_SENT_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RESTARTS_FIELD_NUMBER: _ClassVar[int]
    LAST_DEATH_FIELD_NUMBER: _ClassVar[int]
    HOST_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    name: str
    role: str
    state: str
    pid: int
    node: str
    requests: int
    kv_blocks: BlockCounts
    kv_bytes_sent: int
    kv_bytes_received: int
    prefill_tokens: int
    restarts: int
    last_death: str
    host_blocks: BlockCounts
    ranks: _containers.RepeatedCompositeFieldContainer[RankStatus]
    draft_tokens: int
    accepted_draft_tokens: int
    def __init__(self, name: _Optional[str] = ..., role: _Optional[str] = ..., state: _Optional[str] = ..., pid: _Optional[int] = ..., node: _Optional[str] = ..., requests: _Optional[int] = ..., kv_blocks: _Optional[_Union[BlockCounts, _Mapping]] = ..., kv_bytes_sent: _Optional[int] = ..., kv_bytes_received: _Optional[int] = ..., prefill_tokens: _Optional[int] = ..., restarts: _Optional[int] = ..., last_death: _Optional[str] = ..., host_blocks: _Optional[_Union[BlockCounts, _Mapping]] = ..., ranks: _Optional[_Iterable[_Union[RankStatus, _Mapping]]] = ..., draft_tokens: _Optional[int] = ..., accepted_draft_tokens: _Optional[int] = ...) -> None: ...

class ClusterStatus(_message.Message):
    __slots__ = ("workers", "model", "draining", "adapters", "model_fingerprint", "adapter_fingerprints")
    class AdapterFingerprintsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FINGERPRINTS_FIELD_NUMBER: _ClassVar[int]
    workers: _containers.RepeatedCompositeFieldContainer[WorkerStatus]
    model: str
    draining: bool
    adapters: _containers.RepeatedScalarFieldContainer[str]
    model_fingerprint: str
    adapter_fingerprints: _containers.ScalarMap[str, str]
    def __init__(self, workers: _Optional[_Iterable[_Union[WorkerStatus, _Mapping]]] = ..., model: _Optional[str] = ..., draining: bool = ..., adapters: _Optional[_Iterable[str]] = ..., model_fingerprint: _Optional[str] = ..., adapter_fingerprints: _Optional[_Mapping[str, str]] = ...) -> None: ...

class GetStatsRequest(_message.Message):
    __slots__ = ("iterations",)
    ITERATIONS_FIELD_NUMBER: _ClassVar[int]
    iterations: int
    def __init__(self, iterations: _Optional[int] = ...) -> None: ...

class IterationStats(_message.Message):
    __slots__ = ("worker", "iteration", "time", "latency_ms", "new_requests", "queue_wait_ms", "requests", "batch_size", "batch_tokens", "context_tokens", "max_batch_size", "max_num_tokens", "kv_blocks", "host_blocks", "kv_hit_rate", "host_memory_bytes", "gpu_memory_bytes")
    class RequestCounts(_message.Message):
        __slots__ = ("queued", "context", "transfer", "generation")
        QUEUED_FIELD_NUMBER: _ClassVar[int]
        CONTEXT_FIELD_NUMBER: _ClassVar[int]
        TRANSFER_FIELD_NUMBER: _ClassVar[int]
        GENERATION_FIELD_NUMBER: _ClassVar[int]
        queued: int
        context: int
        transfer: int
        generation: int
        def __init__(self, queued: _Optional[int] = ..., context: _Optional[int] = ..., transfer: _Optional[int] = ..., generation: _Optional[int] = ...) -> None: ...
    WORKER_FIELD_NUMBER: _ClassVar[int]
    ITERATION_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    LATENCY_MS_FIELD_NUMBER: _ClassVar[int]
    NEW_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_WAIT_MS_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    BATCH_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KV_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HOST_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    KV_HIT_RATE_FIELD_NUMBER: _ClassVar[int]
    HOST_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    GPU_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    worker: str
    iteration: int
    time: float
    latency_ms: float
    new_requests: int
    queue_wait_ms: float
    requests: IterationStats.RequestCounts
    batch_size: int
    batch_tokens: int
    context_tokens: int
    max_batch_size: int
    max_num_tokens: int
    kv_blocks: BlockCounts
    host_blocks: BlockCounts
    kv_hit_rate: float
    host_memory_bytes: int
    gpu_memory_bytes: int
    def __init__(self, worker: _Optional[str] = ..., iteration: _Optional[int] = ..., time: _Optional[float] = ..., latency_ms: _Optional[float] = ..., new_requests: _Optional[int] = ..., queue_wait_ms: _Optional[float] = ..., requests: _Optional[_Union[IterationStats.RequestCounts, _Mapping]] = ..., batch_size: _Optional[int] = ..., batch_tokens: _Optional[int] = ..., context_tokens: _Optional[int] = ..., max_batch_size: _Optional[int] = ..., max_num_tokens: _Optional[int] = ..., kv_blocks: _Optional[_Union[BlockCounts, _Mapping]] = ..., host_blocks: _Optional[_Union[BlockCounts, _Mapping]] = ..., kv_hit_rate: _Optional[float] = ..., host_memory_bytes: _Optional[int] = ..., gpu_memory_bytes: _Optional[int] = ...) -> None: ...

class RequestStats(_message.Message):
    __slots__ = ("global_id", "stage", "age_ms", "context_worker", "generation_worker", "prompt_tokens", "prefill_position", "output_tokens", "paused", "transfer_ms", "failovers")
    GLOBAL_ID_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    AGE_MS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_WORKER_FIELD_NUMBER: _ClassVar[int]
    GENERATION_WORKER_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_POSITION_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_MS_FIELD_NUMBER: _ClassVar[int]
    FAILOVERS_FIELD_NUMBER: _ClassVar[int]
    global_id: int
    stage: str
    age_ms: float
    context_worker: str
    generation_worker: str
    prompt_tokens: int
    prefill_position: int
    output_tokens: int
    paused: bool
    transfer_ms: float
    failovers: int
    def __init__(self, global_id: _Optional[int] = ..., stage: _Optional[str] = ..., age_ms: _Optional[float] = ..., context_worker: _Optional[str] = ..., generation_worker: _Optional[str] = ..., prompt_tokens: _Optional[int] = ..., prefill_position: _Optional[int] = ..., output_tokens: _Optional[int] = ..., paused: bool = ..., transfer_ms: _Optional[float] = ..., failovers: _Optional[int] = ...) -> None: ...

class Stats(_message.Message):
    __slots__ = ("iterations", "requests")
    ITERATIONS_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    iterations: _containers.RepeatedCompositeFieldContainer[IterationStats]
    requests: _containers.RepeatedCompositeFieldContainer[RequestStats]
    def __init__(self, iterations: _Optional[_Iterable[_Union[IterationStats, _Mapping]]] = ..., requests: _Optional[_Iterable[_Union[RequestStats, _Mapping]]] = ...) -> None: ...

class GetDebugTensorsRequest(_message.Message):
    __slots__ = ("worker",)
    WORKER_FIELD_NUMBER: _ClassVar[int]
    worker: str
    def __init__(self, worker: _Optional[str] = ...) -> None: ...

class DebugTensors(_message.Message):
    __slots__ = ("safetensors",)
    SAFETENSORS_FIELD_NUMBER: _ClassVar[int]
    safetensors: bytes
    def __init__(self, safetensors: _Optional[bytes] = ...) -> None: ...

class WatchKvEventsRequest(_message.Message):
    __slots__ = ("worker",)
    WORKER_FIELD_NUMBER: _ClassVar[int]
    worker: str
    def __init__(self, worker: _Optional[str] = ...) -> None: ...

class KvEvent(_message.Message):
    __slots__ = ("worker", "kind", "block_hashes", "on_host", "priority", "tokens_per_block", "num_blocks", "num_host_blocks", "num_missed")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        CREATED: _ClassVar[KvEvent.Kind]
        STORED: _ClassVar[KvEvent.Kind]
        REMOVED: _ClassVar[KvEvent.Kind]
        UPDATED: _ClassVar[KvEvent.Kind]
        MISSED: _ClassVar[KvEvent.Kind]
    CREATED: KvEvent.Kind
    STORED: KvEvent.Kind
    REMOVED: KvEvent.Kind
    UPDATED: KvEvent.Kind
    MISSED: KvEvent.Kind
    WORKER_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    BLOCK_HASHES_FIELD_NUMBER: _ClassVar[int]
    ON_HOST_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_BLOCK_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    NUM_HOST_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    NUM_MISSED_FIELD_NUMBER: _ClassVar[int]
    worker: str
    kind: KvEvent.Kind
    block_hashes: _containers.RepeatedScalarFieldContainer[bytes]
    on_host: bool
    priority: int
    tokens_per_block: int
    num_blocks: int
    num_host_blocks: int
    num_missed: int
    def __init__(self, worker: _Optional[str] = ..., kind: _Optional[_Union[KvEvent.Kind, str]] = ..., block_hashes: _Optional[_Iterable[bytes]] = ..., on_host: bool = ..., priority: _Optional[int] = ..., tokens_per_block: _Optional[int] = ..., num_blocks: _Optional[int] = ..., num_host_blocks: _Optional[int] = ..., num_missed: _Optional[int] = ...) -> None: ...
