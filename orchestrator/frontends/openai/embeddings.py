"""The calls that an encoder-only model answers: OpenAI's embeddings, and reranking as Jina and Cohere have it."""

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
from orchestrator.frontends.openai.requests import INPUT_NEUTRAL, Body, priority_from_rank

MAX_INPUTS = 2048
MAX_QUERY_CHARS = 16 << 20  # over all its pairs, each of which is tokenised by itself


class PoolingBody(Body, kw_only=True):
    """What embeddings and reranking share."""

    neutral: ClassVar[NeutralValues] = (
        INPUT_NEUTRAL | field_names.POOLING | {"allotted_time_ms": (), "return_timings": (False,)}
    )

    truncate: bool | Literal["END", "NONE"] = False  # the words are Cohere's
    truncate_prompt_tokens: int | None = None
    language: str | None = None
    cache_salt: str = ""
    priority: int = 0

    def requests(self, width: int) -> list[Request]:
        """One for each input. `width` is the model's."""
        raise NotImplementedError

    def reply(self, outputs: list[Embeddings], global_id: int) -> Json:
        """Without the model and the usage."""
        raise NotImplementedError

    def _shared_arguments(self) -> dict[str, Any]:
        return {
            "truncate_prompt_tokens": self.truncate_prompt_tokens,
            "language": self.language,
            "cache_salt": self.cache_salt,
            "priority": priority_from_rank(self.priority),
        }

    def _truncates(self) -> bool:
        return self.truncate in (True, "END")


class EmbeddingBody(PoolingBody, kw_only=True):
    input: str | list[int | str | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    pooling: Literal["cls", "mean", "last", "none"] | None = None
    normalize: bool | None = None

    def requests(self, width: int) -> list[Request]:
        if self.dimensions is not None and not 1 <= self.dimensions <= width:
            raise InvalidRequestError(f"`dimensions` must be from 1 to the model's {width}")
        shared = self._shared_arguments()
        shared["pooling"] = Pooling(
            method=self.pooling, normalize=self.normalize, truncate=self._truncates()
        )
        return [
            Request(prompt=each, **shared)
            if isinstance(each, str)
            else Request(input_token_ids=each, **shared)
            for each in self._inputs()
        ]

    def reply(self, outputs: list[Embeddings], global_id: int) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._written(output)}
            for index, output in enumerate(outputs)
        ]
        return {"id": f"embd-{global_id}", "object": "list", "data": data}

    def _inputs(self) -> list[Any]:
        if isinstance(self.input, str) or (kinds := set(map(type, self.input))) == {int}:
            return [self.input]
        if int in kinds:
            raise InvalidRequestError(
                "`input` must be a string, a list of token IDs, or a list of either"
            )
        _require_count("input", len(self.input))
        return self.input

    def _written(self, output: Embeddings) -> str | msgspec.Raw:
        """Encoded at once, so that millions of Python floats never exist together."""
        if self.dimensions is None and self.encoding_format == "base64":
            return b64encode(output.data).decode()
        rows = np.frombuffer(output.data, "<f4").reshape(-1, output.width)[:, : self.dimensions]
        if self.dimensions is not None and self.normalize is not False:
            rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        if self.encoding_format == "base64":
            return b64encode(rows.tobytes()).decode()
        return msgspec.Raw(
            msgspec.json.encode((rows if self.pooling == "none" else rows[0]).tolist())
        )


class Document(JsonObject, forbid_unknown_fields=True):
    text: str


class RerankBody(PoolingBody, kw_only=True):
    query: str
    documents: list[str | Document] = msgspec.field(default_factory=list)
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0  # 0 is all
    return_documents: bool = True

    def requests(self, width: int) -> list[Request]:
        _require_count("documents", len(self.documents))
        if len(self.query) * len(self.documents) > MAX_QUERY_CHARS:
            raise InvalidRequestError(
                f"`query`'s length times the number of documents may be at most {MAX_QUERY_CHARS}"
            )
        pooling = Pooling(method="score", truncate=self._truncates())
        shared = self._shared_arguments()
        return [
            Request(prompt=self.query, text_pair=_text_of(each), pooling=pooling, **shared)
            for each in self.documents
        ]

    def reply(self, outputs: list[Embeddings], global_id: int) -> Json:
        if (num_labels := outputs[0].width) != 1:
            raise InvalidRequestError(
                f"reranking needs a model with one label, and this one has {num_labels}"
            )
        logits = [output[0][0] for output in outputs]
        order = sorted(range(len(logits)), key=lambda index: -logits[index])[: self.top_n or None]
        return {
            "id": f"rerank-{global_id}",
            "results": [self._result(index, logits[index]) for index in order],
        }

    def _result(self, index: int, logit: float) -> Json:
        # a sigmoid with no overflow
        result = {"index": index, "relevance_score": math.exp(-np.logaddexp(0, -logit))}
        return (
            result | {"document": {"text": _text_of(self.documents[index])}}
            if self.return_documents
            else result
        )


def _text_of(document: str | Document) -> str:
    return document if isinstance(document, str) else document.text


def _require_count(name: str, count: int) -> None:
    if not 1 <= count <= MAX_INPUTS:
        raise InvalidRequestError(f"`{name}` must have from 1 to {MAX_INPUTS} entries, not {count}")
