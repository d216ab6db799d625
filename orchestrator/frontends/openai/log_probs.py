"""Formats log-probs: as OpenAI does for chats and for completions, and as vLLM does for prompts."""

from collections.abc import Callable
from itertools import accumulate, islice
from typing import NamedTuple

from baton.response import LogProb
from orchestrator.frontends.openai.json_fields import Json


class _DecodedToken(NamedTuple):
    """A token's text, as a response shows it, and its bytes."""

    text: str
    data: bytes

    @property
    def num_characters(self) -> int:
        """The number of UTF-8 characters that begin in this token."""
        return sum(byte & 0xC0 != 0x80 for byte in self.data)


class LogProbFormatter:
    """The formatter of one call's log-probs, which caches the tokens that it has decoded.

    A `num_top` is how many of the likeliest tokens to show beside the sampled one.
    """

    def __init__(
        self, token_bytes: Callable[[int], bytes | None], return_tokens_as_token_ids: bool
    ) -> None:
        self.token_bytes = token_bytes
        self._return_tokens_as_token_ids = return_tokens_as_token_ids
        self._decoded_tokens: dict[int, _DecodedToken] = {}

    def format_chat(self, log_probs: list[LogProb]) -> Json:
        """Returns the `logprobs` of a chat's choice."""

        def format_token(token_id: int, value: float) -> Json:
            text, data = self._decode(token_id)
            return {"token": text, "logprob": value, "bytes": list(data)}

        content = []
        for log_prob in log_probs:
            entry = format_token(log_prob.token_id, log_prob.log_prob)
            entry["top_logprobs"] = [
                format_token(token_id, value) for token_id, value in log_prob.top.items()
            ]
            content.append(entry)
        return {"content": content, "refusal": None}

    def format_completion(self, log_probs: list[LogProb], num_top: int, text_offset: int) -> Json:
        """Returns the `logprobs` of a completion's choice.

        `text_offset` is where the first token begins in the choice's text.
        """
        tokens = [self._decode(log_prob.token_id) for log_prob in log_probs]
        offsets = accumulate((token.num_characters for token in tokens), initial=text_offset)
        top_log_probs = []
        for log_prob in log_probs:
            shown = _top_and_sampled(log_prob, num_top)
            top_log_probs.append(
                {self._decode(token_id).text: value for token_id, value in shown.items()}
            )
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [log_prob.log_prob for log_prob in log_probs],
            "top_logprobs": top_log_probs,
            "text_offset": [max(0, offset) for offset in offsets][:-1],
        }

    def format_echo(
        self, first_token_id: int, log_probs: list[LogProb], num_top: int, text_length: int
    ) -> Json:
        """Returns the `logprobs` of an echoed prompt, whose first token has no log-prob.

        Offsets count back from the end of the text, since a tokenizer may put a token or a space
        in front.
        """
        text_offset = text_length - self.count_characters(log_probs)
        rest = self.format_completion(log_probs, num_top, text_offset)
        first = {
            "tokens": self._decode(first_token_id).text,
            "token_logprobs": None,
            "top_logprobs": None,
            "text_offset": 0,
        }
        return {key: [first[key], *values] for key, values in rest.items()}

    def format_prompt(self, log_probs: list[LogProb], num_top: int) -> list[Json | None]:
        """Returns vLLM's `prompt_logprobs`, which has None for the first token."""

        def format_position(log_prob: LogProb) -> Json:
            ranks = {token_id: rank for rank, token_id in enumerate(log_prob.top, start=1)}
            ranks[log_prob.token_id] = log_prob.rank
            return {
                str(token_id): {
                    "logprob": value,
                    "rank": ranks[token_id],
                    "decoded_token": self._decode(token_id).text,
                }
                for token_id, value in _top_and_sampled(log_prob, num_top).items()
            }

        return [None, *map(format_position, log_probs)]

    def count_characters(self, log_probs: list[LogProb]) -> int:
        return sum(self._decode(log_prob.token_id).num_characters for log_prob in log_probs)

    def _decode(self, token_id: int) -> _DecodedToken:
        if token_id not in self._decoded_tokens:
            data = self.token_bytes(token_id)
            if self._return_tokens_as_token_ids or not data:
                text = f"token_id:{token_id}"
            else:
                # Escapes keep parts of different characters distinct, as keys of one JSON object.
                text = data.decode(errors="backslashreplace")
            self._decoded_tokens[token_id] = _DecodedToken(text, data or b"")
        return self._decoded_tokens[token_id]


def _top_and_sampled(log_prob: LogProb, num_top: int) -> dict[int, float]:
    """Returns the log-probs of the likeliest tokens and of the position's own token, by ID."""
    return dict(islice(log_prob.top.items(), num_top)) | {log_prob.token_id: log_prob.log_prob}
