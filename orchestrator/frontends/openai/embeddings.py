"""The requests and responses of the pooling routes, which an encoder-only model serves.

Embeddings follow OpenAI's API, and reranking follows Jina's and Cohere's.
"""

import math
from base64 import b64encode
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np

from baton.errors import InvalidRequestError
from baton.inputs import Pooling
from baton.request import Request
from baton.response import Embeddings
from orchestrator.frontends.openai import field_names
from orchestrator.frontends.openai.field_names import NeutralValues
from orchestrator.frontends.openai.json_fields import Json, JsonObject
from orchestrator.frontends.openai.requests import (
    INPUT_NEUTRAL_VALUES,
    OpenAIRequest,
    build_request,
    convert_vllm_priority,
)

MAX_INPUTS = 2048
# This bounds a reranking query summed over its documents, since each pair is tokenised separately.
MAX_QUERY_CHARS = 16 << 20


class BasePoolingRequest(OpenAIRequest, kw_only=True):
    """The fields that embedding and reranking share."""

    neutral_values: ClassVar[NeutralValues] = {
        **INPUT_NEUTRAL_VALUES,
        **field_names.POOLING,
        "allotted_time_ms": (),
        "return_timings": (False,),
    }

    truncate: bool | Literal["END", "NONE"] = False  # the strings are Cohere's
    truncate_prompt_tokens: int | None = None
    language: str | None = None
    cache_salt: str = ""
    priority: int = 0

    def to_requests(self, hidden_size: int) -> list[Request]:
        """Returns a `Request` for each input."""
        raise NotImplementedError

    def build_response(self, outputs: list[Embeddings], global_id: int) -> Json:
        """Builds the response's fields, apart from `model` and `usage`."""
        raise NotImplementedError

    def _request_kwargs(self) -> dict[str, Any]:
        return {
            "truncate_prompt_tokens": self.truncate_prompt_tokens,
            "language": self.language,
            "cache_salt": self.cache_salt,
            "priority": convert_vllm_priority(self.priority),
        }

    def _should_truncate(self) -> bool:
        return self.truncate in (True, "END")


class EmbeddingRequest(BasePoolingRequest, kw_only=True):
    """The body of /v1/embeddings."""

    input: str | list[int | str | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    pooling: Literal["cls", "mean", "last", "none"] | None = None
    normalize: bool | None = None

    def to_requests(self, hidden_size: int) -> list[Request]:
        if self.dimensions is not None and not 1 <= self.dimensions <= hidden_size:
            raise InvalidRequestError(f"`dimensions` must be from 1 to the model's {hidden_size}")
        kwargs = self._request_kwargs()
        kwargs["pooling"] = Pooling(
            method=self.pooling, normalize=self.normalize, truncate=self._should_truncate()
        )
        return [build_request(prompt, kwargs) for prompt in self._split_inputs()]

    def build_response(self, outputs: list[Embeddings], global_id: int) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encode_embedding(output)}
            for index, output in enumerate(outputs)
        ]
        return {"id": f"embd-{global_id}", "object": "list", "data": data}

    def _split_inputs(self) -> list[Any]:
        """Returns `input` as a list of inputs, each a string or a list of token IDs."""
        if isinstance(self.input, str):
            return [self.input]
        entry_types = set(map(type, self.input))
        if entry_types == {int}:
            return [self.input]
        if int in entry_types:
            raise InvalidRequestError(
                "`input` must be a string, a list of token IDs, or a list of either"
            )
        _require_count("input", len(self.input))
        return self.input

    def _encode_embedding(self, output: Embeddings) -> str | msgspec.Raw:
        """Encodes one embedding as base64 or as JSON, cut to `dimensions` if that is set.

        Each is encoded at once, so that millions of Python floats never exist together.
        """
        if self.dimensions is None and self.encoding_format == "base64":
            return b64encode(output.data).decode()
        rows = np.frombuffer(output.data, "<f4").reshape(-1, output.width)[:, : self.dimensions]
        if self.dimensions is not None and self.normalize is not False:
            rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        if self.encoding_format == "base64":
            return b64encode(rows.tobytes()).decode()
        values = rows if self.pooling == "none" else rows[0]
        return msgspec.Raw(msgspec.json.encode(values.tolist()))


class RerankDocument(JsonObject, forbid_unknown_fields=True):
    """An entry of `documents` that is an object, and not a plain string."""

    text: str


class RerankRequest(BasePoolingRequest, kw_only=True):
    """The body of /v1/rerank and its aliases. The model scores the query with each document."""

    query: str
    documents: list[str | RerankDocument] = msgspec.field(default_factory=list)
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0  # 0 is all
    return_documents: bool = True

    def to_requests(self, hidden_size: int) -> list[Request]:
        _require_count("documents", len(self.documents))
        if len(self.query) * len(self.documents) > MAX_QUERY_CHARS:
            raise InvalidRequestError(
                f"`query`'s length times the number of documents may be at most {MAX_QUERY_CHARS}"
            )
        kwargs = self._request_kwargs()
        kwargs["pooling"] = Pooling(method="score", truncate=self._should_truncate())
        return [
            Request(prompt=self.query, text_pair=_document_text(document), **kwargs)
            for document in self.documents
        ]

    def build_response(self, outputs: list[Embeddings], global_id: int) -> Json:
        num_labels = outputs[0].width
        if num_labels != 1:
            raise InvalidRequestError(
                f"reranking needs a model with one label, and this one has {num_labels}"
            )
        logits = [output[0][0] for output in outputs]
        order = sorted(range(len(logits)), key=lambda index: -logits[index])[: self.top_n or None]
        return {
            "id": f"rerank-{global_id}",
            "results": [self._build_result(index, logits[index]) for index in order],
        }

    def _build_result(self, index: int, logit: float) -> Json:
        score = math.exp(-np.logaddexp(0, -logit))  # a sigmoid that cannot overflow
        result: Json = {"index": index, "relevance_score": score}
        if self.return_documents:
            result["document"] = {"text": _document_text(self.documents[index])}
        return result


def _document_text(document: str | RerankDocument) -> str:
    return document if isinstance(document, str) else document.text


def _require_count(name: str, count: int) -> None:
    if not 1 <= count <= MAX_INPUTS:
        raise InvalidRequestError(f"`{name}` must have from 1 to {MAX_INPUTS} entries, not {count}")
