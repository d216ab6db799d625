"""Measures how much speculative decoding speeds up one stream.

Each candidate is compared with the first one, which should not use speculative decoding. All must
give the same text.
"""

import json
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.contenders import (
    Contender,
    build_comparison_parser,
    positive,
    start_contenders,
    turn_order,
)
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.reuse.chats import read_questions
from benchmarks.server import fetch_workers, get_json
from benchmarks.speculation.prompts import COPYING_PROMPTS
from benchmarks.tables import median_and_range, print_header, print_row


class DecodeStats(NamedTuple):
    """The times and token counts of one request, or their sums over several."""

    seconds: float = 0.0
    after_first_s: float = 0.0  # from the first token to the end
    output_tokens: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0


def sum_stats(runs: Sequence[DecodeStats]) -> DecodeStats:
    return DecodeStats(*map(sum, zip(*runs, strict=True)))


def count_draft_tokens(url: str) -> tuple[int, int]:
    """Returns how many draft tokens the server has verified so far, and how many it accepted."""
    statuses = fetch_workers(url)
    num_drafts = sum(worker["draft_tokens"] for worker in statuses)
    num_accepted = sum(worker["accepted_draft_tokens"] for worker in statuses)
    return num_drafts, num_accepted


def stream_chat(url: str, body: dict[str, Any]) -> tuple[str, DecodeStats]:
    """Streams one chat completion, and returns its text and its figures."""
    body = body | {
        "model": get_json(f"{url}/v1/models")["data"][0]["id"],
        "stream_options": {"include_usage": True},
        "stream": True,
    }
    headers = {"Content-Type": "application/json"}
    call = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    drafts_before, accepted_before = count_draft_tokens(url)
    began = time.perf_counter()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(call) as reply:
        # An event's line is "data: " and a JSON object.
        events = [
            (time.perf_counter(), json.loads(line[6:])) for line in reply if line[6:7] == b"{"
        ]
    ended, usage_event = events.pop()
    deltas = [(at, event["choices"][0]["delta"].get("content")) for at, event in events]
    texts = [(at, text) for at, text in deltas if text]
    first_at = texts[0][0] if texts else ended
    drafts_after, accepted_after = count_draft_tokens(url)
    stats = DecodeStats(
        seconds=ended - began,
        after_first_s=ended - first_at,
        output_tokens=usage_event["usage"]["completion_tokens"],
        draft_tokens=drafts_after - drafts_before,
        accepted_draft_tokens=accepted_after - accepted_before,
    )
    return "".join(text for _, text in texts), stats


def run_prompts(
    contenders: list[Contender], prompts: list[str], settings: dict[str, Any], repeat: int
) -> list[DecodeStats]:
    """Runs every prompt on every contender, and returns each contender's totals.

    The contenders take turns at each prompt, so that a drift in the machine's speed affects all
    alike.
    """
    runs: dict[Contender, list[DecodeStats]] = {contender: [] for contender in contenders}
    for index, prompt in enumerate(prompts):
        body = settings | {
            "messages": [{"role": "user", "content": prompt}],
            "cache_salt": f"{repeat} {index}",
        }
        texts = set()
        for contender in turn_order(contenders, repeat + index):
            with contender.turn() as url:
                text, run = stream_chat(url, body)
            texts.add(text)
            runs[contender].append(run)
        if len(texts) > 1:
            raise BenchmarkError(f"the outputs differ for {prompt[:60]!r}")
    return list(map(sum_stats, runs.values()))


def format_cells(pairs: list[tuple[DecodeStats, DecodeStats]]) -> list[str]:
    """Formats a contender's figures, from the baseline's totals and its own in each repeat."""
    total = sum_stats([run for _, run in pairs])
    speedups = [base.seconds / run.seconds for base, run in pairs]
    decode_speedups = [base.after_first_s / run.after_first_s for base, run in pairs]
    return [
        f"{total.output_tokens / total.seconds:.1f}",
        median_and_range(speedups, digits=2),
        median_and_range(decode_speedups, digits=2),
        f"{total.accepted_draft_tokens:,} of {total.draft_tokens:,}",
    ]


def main() -> None:
    parser = build_comparison_parser("speculation", __doc__)
    parser.add_argument(
        "--questions",
        type=Path,
        metavar="FILE",
        help="JSONL with `turns`, in place of the built-in prompts",
    )
    parser.add_argument(
        "--every", type=positive, default=1, metavar="N", help="takes every Nth question"
    )
    parser.add_argument("--max-tokens", type=positive, default=128, metavar="N")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T")
    arguments = parser.parse_args()
    settings = {
        "max_tokens": arguments.max_tokens,
        "temperature": arguments.temperature,
        "seed": arguments.seed,
    }
    with clean_exit():
        workloads = COPYING_PROMPTS
        if path := arguments.questions:
            workloads = {
                path.stem: [
                    question.turns[0] for question in read_questions(path)[:: arguments.every]
                ]
            }
        with start_contenders(arguments, arguments.seed) as contenders:
            print_header(
                "Prompts",
                "Server",
                "Tokens/s",
                "Ratio",
                "After the first token",
                "Draft tokens accepted",
            )
            for name, prompts in workloads.items():
                repeats = [
                    run_prompts(contenders, prompts, settings, repeat)
                    for repeat in range(arguments.repeats)
                ]
                for index, contender in enumerate(contenders):
                    pairs = [(totals[0], totals[index]) for totals in repeats]
                    print_row(name, contender.name, *format_cells(pairs))


if __name__ == "__main__":
    main()
