"""Compares the speed of one stream on servers that speculate with that of the first candidate, which should not."""

import json
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.contenders import Contender, comparison_parser, in_turn, positive, started
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.reuse.chats import read_questions
from benchmarks.server import get_json, workers
from benchmarks.speculation.prompts import COPYING_PROMPTS
from benchmarks.tables import median_and_range, print_header, print_row


class Run(NamedTuple):
    seconds: float = 0.0
    after_first_s: float = 0.0
    tokens: int = 0
    checked: int = 0
    accepted: int = 0


def total(runs: Sequence[Run]) -> Run:
    return Run(*map(sum, zip(*runs, strict=True)))


def ask(url: str, body: dict[str, Any]) -> tuple[str, Run]:
    def counts() -> list[int]:
        return [
            sum(each[key] for each in workers(url))
            for key in ("draft_tokens", "accepted_draft_tokens")
        ]

    body = body | {
        "model": get_json(f"{url}/v1/models")["data"][0]["id"],
        "stream_options": {"include_usage": True},
    }
    headers = {"Content-Type": "application/json"}
    call = urllib.request.Request(
        f"{url}/v1/chat/completions", json.dumps(body | {"stream": True}).encode(), headers
    )
    before = counts()
    began = time.perf_counter()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(call) as reply:
        *events, (ended, last) = (
            (time.perf_counter(), json.loads(line[6:])) for line in reply if line[6:7] == b"{"
        )
    pieces = [
        (at, text) for at, event in events if (text := event["choices"][0]["delta"].get("content"))
    ]
    first_at = pieces[0][0] if pieces else ended
    guesses = (now - then for now, then in zip(counts(), before, strict=True))
    run = Run(ended - began, ended - first_at, last["usage"]["completion_tokens"], *guesses)
    return "".join(text for _, text in pieces), run


def run_all(
    contenders: list[Contender], prompts: list[str], settings: dict[str, Any], repeat: int
) -> list[Run]:
    """They take turns at each prompt, so that the machine's moods hit all alike."""
    runs: dict[Contender, list[Run]] = {each: [] for each in contenders}
    for index, prompt in enumerate(prompts):
        body = settings | {
            "messages": [{"role": "user", "content": prompt}],
            "cache_salt": f"{repeat} {index}",
        }
        texts = set()
        for contender in in_turn(contenders, repeat + index):
            with contender.turn() as url:
                text, run = ask(url, body)
            texts.add(text)
            runs[contender].append(run)
        if len(texts) > 1:
            raise BenchmarkError(f"the answers differ for {prompt[:60]!r}")
    return list(map(total, runs.values()))


def main() -> None:
    parser = comparison_parser("speculation", __doc__)
    parser.add_argument(
        "--questions",
        type=Path,
        metavar="FILE",
        help="JSONL with `turns`, in place of the built-in",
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
                path.stem: [each.turns[0] for each in read_questions(path)[:: arguments.every]]
            }
        with started(arguments, arguments.seed) as contenders:
            print_header(
                "Prompts",
                "Server",
                "Tokens/s",
                "Ratio",
                "After the first token",
                "Guesses accepted",
            )
            for name, prompts in workloads.items():
                repeats = [
                    run_all(contenders, prompts, settings, repeat)
                    for repeat in range(arguments.repeats)
                ]
                for index, contender in enumerate(contenders):
                    pairs = [(each[0], each[index]) for each in repeats]
                    own = total([each[index] for each in repeats])
                    print_row(
                        name,
                        contender.name,
                        f"{own.tokens / own.seconds:.1f}",
                        median_and_range(
                            [base.seconds / run.seconds for base, run in pairs], digits=2
                        ),
                        median_and_range(
                            [base.after_first_s / run.after_first_s for base, run in pairs],
                            digits=2,
                        ),
                        f"{own.accepted:,} of {own.checked:,}",
                    )


if __name__ == "__main__":
    main()
