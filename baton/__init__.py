"""The Python API of Baton, a disaggregated prefill/decode LLM server.

    from baton import Client, Request

    with Client("127.0.0.1:50051") as client:
        for response in client.generate(Request(prompt="Once upon a time", streaming=True)):
            print(response.result.text, end="")

Baton calls the prefill phase *context* and the decode phase *generation*, as TensorRT-LLM does.

The public API is exactly the names in `__all__`, and it needs neither torch nor Ray. Read
request.py first, then response.py and client.py. The package also holds what the orchestrator and
the workers share: the cluster's settings (config.py) and the protocol between them (messages.py).
"""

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

# These names are imported on first use. Workers import this package too, and must run without gRPC
# and msgspec.
_LAZY_MODULES = {
    "AsyncClient": "baton.async_client",
    "Client": "baton.client",
    "load_config": "baton.config_file",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'baton' has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name]), name)
