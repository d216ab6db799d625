"""Baton's public Python API: exactly the names in `__all__`. Importing it needs neither torch nor Ray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from baton.adapter import Adapter, PromptTable
from baton.config import ClusterConfig
from baton.errors import (
    AccessError,
    BatonError,
    ConfigError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
)
from baton.inputs import EncoderInput, Image, Pooling
from baton.kv_events import KvEvent, KvEventKind
from baton.request import (
    ContextPhaseParams,
    Draft,
    GuidedDecoding,
    OutputConfig,
    Request,
    RequestType,
    Retention,
    RetentionRange,
    SamplingConfig,
    ToolConfig,
)
from baton.response import (
    Beam,
    Embeddings,
    FinishReason,
    Logits,
    LogProb,
    Response,
    Result,
    Timings,
    ToolCall,
    Usage,
)

if TYPE_CHECKING:
    from baton.async_client import AsyncClient
    from baton.client import Client
    from baton.config_file import load_config

__all__ = [
    "AccessError",
    "Adapter",
    "AsyncClient",
    "BatonError",
    "Beam",
    "Client",
    "ClusterConfig",
    "ConfigError",
    "ContextPhaseParams",
    "Draft",
    "Embeddings",
    "EncoderInput",
    "FinishReason",
    "GuidedDecoding",
    "Image",
    "InvalidRequestError",
    "KvEvent",
    "KvEventKind",
    "LogProb",
    "Logits",
    "OutputConfig",
    "OverloadedError",
    "Pooling",
    "PromptTable",
    "Request",
    "RequestType",
    "Response",
    "Result",
    "Retention",
    "RetentionRange",
    "SamplingConfig",
    "Timings",
    "ToolCall",
    "ToolConfig",
    "UnavailableError",
    "Usage",
    "load_config",
]

# Loaded on first use, so that workers, which import this package too, run without gRPC and msgspec.
_LAZY_MODULES = {
    "AsyncClient": "baton.async_client",
    "Client": "baton.client",
    "load_config": "baton.config_file",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'baton' has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name]), name)
