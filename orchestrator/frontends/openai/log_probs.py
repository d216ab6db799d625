"""Log-probs in OpenAI's two shapes, and in vLLM's for a prompt."""

from collections.abc import Callable
from itertools import accumulate, islice
from typing import NamedTuple

from baton.response import LogProb
from orchestrator.frontends.openai.json_fields import Json


class _Spelling(NamedTuple):
    name: str
    data: bytes

    @property
    def num_characters(self) -> int:
        """Those that begin in this token."""
        return sum(byte & 0xC0 != 0x80 for byte in self.data)


class LogProbWriter:
    def __init__(self, token_bytes: Callable[[int], bytes | None], names_by_id: bool) -> None:
        self.token_bytes = token_bytes
        self._names_by_id = names_by_id
        self._spellings: dict[int, _Spelling] = {}

    def of_chat(self, log_probs: list[LogProb]) -> Json:
        def entry(token_id: int, log_prob: float) -> Json:
            name, data = self._spell(token_id)
            return {"token": name, "logprob": log_prob, "bytes": list(data)}

        content = [
            entry(each.token_id, each.log_prob)
            | {"top_logprobs": [entry(*top) for top in each.top.items()]}
            for each in log_probs
        ]
        return {"content": content, "refusal": None}

    def of_completion(self, log_probs: list[LogProb], num_top: int, offset: int) -> Json:
        """`offset` is where the first token begins in the choice's text."""
        spellings = [self._spell(each.token_id) for each in log_probs]
        offsets = accumulate((each.num_characters for each in spellings), initial=offset)
        return {
            "tokens": [each.name for each in spellings],
            "token_logprobs": [each.log_prob for each in log_probs],
            "top_logprobs": [
                {
                    self._spell(token_id).name: value
                    for token_id, value in _top_and_chosen(each, num_top).items()
                }
                for each in log_probs
            ],
            "text_offset": [max(0, each) for each in offsets][:-1],
        }

    def of_echo(
        self, first_id: int, log_probs: list[LogProb], num_top: int, text_length: int
    ) -> Json:
        """Offsets count back from the text's end, since a tokenizer may put a token or a space in front."""
        rest = self.of_completion(
            log_probs, num_top, text_length - self.count_characters(log_probs)
        )
        first = {
            "tokens": self._spell(first_id).name,
            "token_logprobs": None,
            "top_logprobs": None,
            "text_offset": 0,
        }
        return {key: [first[key], *values] for key, values in rest.items()}

    def of_prompt(self, log_probs: list[LogProb], num_top: int) -> list[Json | None]:
        def entries(each: LogProb) -> Json:
            ranks = {token_id: rank for rank, token_id in enumerate(each.top, 1)} | {
                each.token_id: each.rank
            }
            return {
                str(token_id): {
                    "logprob": value,
                    "rank": ranks[token_id],
                    "decoded_token": self._spell(token_id).name,
                }
                for token_id, value in _top_and_chosen(each, num_top).items()
            }

        return [None, *map(entries, log_probs)]

    def count_characters(self, log_probs: list[LogProb]) -> int:
        return sum(self._spell(each.token_id).num_characters for each in log_probs)

    def _spell(self, token_id: int) -> _Spelling:
        if token_id not in self._spellings:
            data = self.token_bytes(token_id)
            # Escapes keep the halves of different characters apart, as keys of one object.
            name = (
                f"token_id:{token_id}"
                if self._names_by_id or not data
                else data.decode(errors="backslashreplace")
            )
            self._spellings[token_id] = _Spelling(name, data or b"")
        return self._spellings[token_id]


def _top_and_chosen(log_prob: LogProb, num_top: int) -> dict[int, float]:
    return dict(islice(log_prob.top.items(), num_top)) | {log_prob.token_id: log_prob.log_prob}
