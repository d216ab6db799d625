"""Measures how many prompt tokens the second turn of real chats computes, against how many are new.

The new tokens are those after the longest prefix that the second prompt shares with the first turn.
The chats run with conditional disaggregation and without it.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import msgspec

from baton import Client, ConfigError, Request, Result, SamplingConfig
from baton.config import DEFAULT_MODEL, DEFAULT_TOKENS_PER_BLOCK
from benchmarks.contenders import positive
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.tables import print_header, print_row
from orchestrator import Cluster

MAX_LOCAL_PREFILL_LENGTH = 512
MAX_OUTPUT_TOKENS = 192


class Question(msgspec.Struct):
    """One line of the input file: the user's two turns."""

    turns: tuple[str, str]


class ChatResult(NamedTuple):
    """A two-turn chat's outputs and counts. All counts but the last are the second turn's."""

    outputs: list[str]
    prompt_tokens: int
    new_tokens: int  # after the longest prefix shared with the first turn's prompt and output
    computed_tokens: int
    moved_bytes: int
    first_turn_computed_tokens: int


def read_questions(path: Path) -> list[Question]:
    try:
        return msgspec.json.Decoder(Question).decode_lines(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise ConfigError(
            f"{path} must be UTF-8 JSONL, with two `turns` in each line: {error}"
        ) from error


def run_chat(client: Client, question: Question) -> ChatResult:
    messages: list[dict[str, str]] = []
    results: list[Result] = []
    for turn in question.turns:
        messages.append({"role": "user", "content": turn})
        sampling = SamplingConfig(temperature=0)
        request = Request(
            messages=messages,
            max_tokens=MAX_OUTPUT_TOKENS,
            sampling=sampling,
            include_input_in_output=True,
        )
        [response] = client.generate(request)
        assert response.result
        results.append(response.result)
        messages.append({"role": "assistant", "content": response.result.text})
    first, second = results
    assert first.usage
    assert second.usage
    pairs = zip(
        first.output_token_ids[0],
        second.output_token_ids[0][: second.usage.prompt_tokens],
        strict=False,
    )
    num_common = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return ChatResult(
        outputs=[first.text, second.text],
        prompt_tokens=second.usage.prompt_tokens,
        new_tokens=second.usage.prompt_tokens - num_common,
        computed_tokens=second.usage.prompt_tokens - second.usage.cached_tokens,
        moved_bytes=second.usage.kv_bytes_moved,
        first_turn_computed_tokens=first.usage.prompt_tokens - first.usage.cached_tokens,
    )


def run_chats(
    arguments: argparse.Namespace, questions: list[Question], max_local_prefill_length: int
) -> list[ChatResult]:
    """Runs the chats on a new cluster, and checks `cached_tokens` against the workers' counts."""
    settings = {
        "model": arguments.model,
        "port": 0,
        "grpc_port": 0,
        "generation_servers": {"num_instances": 2},
        "conditional_disagg_config": {"max_local_prefill_length": max_local_prefill_length},
    }
    with (
        Cluster(settings) as cluster,
        cluster.client() as client,
        ThreadPoolExecutor(arguments.streams) as pool,
    ):
        chats = list(pool.map(partial(run_chat, client), questions))
        computed = sum(worker["prefill_tokens"] for worker in client.status()["workers"])
    missed = sum(chat.computed_tokens + chat.first_turn_computed_tokens for chat in chats)
    if computed != missed:
        raise BenchmarkError(
            f"cached_tokens leave {missed} tokens to compute, and the workers computed {computed}"
        )
    return chats


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reuse.chats", description=__doc__)
    parser.add_argument(
        "questions", type=Path, help="as MT-Bench's: JSONL with two `turns` in each line"
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument(
        "--streams", type=positive, default=16, help="chats at a time; default: %(default)s"
    )
    arguments = parser.parse_args()
    with clean_exit():
        questions = read_questions(arguments.questions)
        if not questions:
            raise ConfigError(f"{arguments.questions} holds no chats")
        runs = {
            length: run_chats(arguments, questions, length)
            for length in (MAX_LOCAL_PREFILL_LENGTH, 0)
        }
        if len({str([chat.outputs for chat in chats]) for chats in runs.values()}) > 1:
            raise BenchmarkError("the outputs depend on max_local_prefill_length")
    print_header(
        "`max_local_prefill_length`",
        "Prompt tokens",
        "New",
        "Computed",
        "Within a block",
        "KV moved, MB",
    )
    for length, chats in runs.items():
        sums = (
            sum(getattr(chat, name) for chat in chats)
            for name in ("prompt_tokens", "new_tokens", "computed_tokens")
        )
        num_within_a_block = sum(
            chat.computed_tokens <= chat.new_tokens + DEFAULT_TOKENS_PER_BLOCK for chat in chats
        )
        moved = sum(chat.moved_bytes for chat in chats)
        print_row(
            str(length),
            *(f"{total:,}" for total in sums),
            f"{num_within_a_block} of {len(chats)}",
            f"{moved / 1e6:.0f}",
        )


if __name__ == "__main__":
    main()
