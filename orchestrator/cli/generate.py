"""`baton generate`: streams one chat completion, from a cluster of its own or from `--server`."""

import sys
import time
from argparse import Namespace
from contextlib import ExitStack

from baton import InvalidRequestError, Request, SamplingConfig, Usage
from orchestrator.cli.clusters import connect_client, load_private_config, start_cluster
from orchestrator.cli.flags import Subparsers, add_access_flags, add_cluster_flags


def add_commands(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("generate", help="stream one chat answer")
    parser.set_defaults(run=run)
    parser.add_argument("prompt", metavar="PROMPT")
    add_cluster_flags(parser)
    parser.add_argument("--adapter", metavar="NAME", help="one that the cluster has")
    parser.add_argument("--max-tokens", type=int, default=512, metavar="N", help="default: 512")
    parser.add_argument(
        "--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="makes a sampled answer repeatable")
    add_access_flags(parser)


def run(arguments: Namespace) -> None:
    """Prints the completion to stdout as it streams, and then a line of statistics to stderr."""
    if not arguments.prompt.strip():
        raise InvalidRequestError("the prompt is empty")
    request = Request(
        messages=[{"role": "user", "content": arguments.prompt}],
        max_tokens=arguments.max_tokens,
        sampling=SamplingConfig(temperature=arguments.temperature, seed=arguments.seed),
        adapter=arguments.adapter,
        streaming=True,
    )
    with ExitStack() as stack:
        if arguments.server is None:
            cluster = stack.enter_context(start_cluster(load_private_config(arguments)))
            client = stack.enter_context(cluster.client())
        else:
            client = stack.enter_context(connect_client(arguments))
        sent_at = time.monotonic()
        token_times = []
        for response in client.generate(request):
            token_times.append(time.monotonic())
            assert response.result  # `generate` raises errors, and does not yield them
            print(response.result.text, end="\n" if response.is_final else "", flush=True)
            if response.result.usage:
                print(_format_stats(response.result.usage, sent_at, token_times), file=sys.stderr)


def _format_stats(usage: Usage, sent_at: float, token_times: list[float]) -> str:
    # A mixed worker has both roles, and is named once.
    workers = dict.fromkeys(filter(None, (usage.context_worker, usage.generation_worker)))
    parts = [
        " -> ".join(workers),
        f"{usage.kv_bytes_moved:,} KV bytes moved",
        f"first token in {(token_times[0] - sent_at) * 1e3:.0f} ms",
    ]
    if usage.output_tokens > 1:
        decode_s = token_times[-1] - token_times[0]
        parts.append(f"{(usage.output_tokens - 1) / decode_s:.1f} tokens/s")
    return " | ".join(parts)
