"""`baton batch`: its flags, and the choice between `--server` and a cluster of its own.

It is the counterpart of `vllm run-batch`. The run itself is in job.py.
"""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from baton.errors import ConfigError
from orchestrator.cli.clusters import access_options, load_private_config, start_cluster
from orchestrator.cli.flags import (
    Subparsers,
    add_access_flags,
    add_cluster_flags,
    non_negative_float,
    positive_int,
)


def add_commands(subparsers: Subparsers) -> None:
    summary = "answer an OpenAI batch file; a rerun resumes"
    parser = subparsers.add_parser("batch", help=summary, description=summary)
    parser.set_defaults(run=run)
    parser.add_argument(
        "input", metavar="IN.jsonl", help="a path or an fsspec URL; it may be compressed"
    )
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT.jsonl", help="a path or an fsspec URL"
    )
    add_cluster_flags(parser)
    parser.add_argument(
        "--concurrency",
        type=positive_int,
        metavar="N",
        help="lines in progress (default: 128 a worker)",
    )
    parser.add_argument(
        "--wait",
        type=non_negative_float,
        default=600.0,
        metavar="S",
        help="seconds to wait for a server that has stopped working (default: 600)",
    )
    add_access_flags(parser)


def run(arguments: Namespace) -> None:
    # The other commands should not wait for fsspec.
    from orchestrator.cli.batch.grpc_caller import GrpcCaller
    from orchestrator.cli.batch.job import run_batch
    from orchestrator.cli.batch.served_model import ServedModel

    if arguments.server is not None:
        with GrpcCaller(arguments.server, is_shared=True, **access_options(arguments)) as caller:
            run_batch(arguments, lambda _: nullcontext(caller), caller.get_served_model)
        return
    config = load_private_config(arguments)

    @contextmanager
    def start_and_connect(only_model: str | None) -> Iterator[GrpcCaller]:
        if only_model not in (None, *config.model_names, *config.adapters):
            raise ConfigError(
                f"every line asks for the model {only_model!r}, but the cluster would serve "
                f"{config.model!r}; change --model, or name it in a --config file: "
                "under adapters if it is one, else as served_model_name"
            )
        with start_cluster(config) as cluster:
            caller = GrpcCaller(
                cluster.grpc_address,
                is_shared=False,
                is_live=lambda: cluster.is_live,
                api_key=config.api_key,
            )
            with caller:
                yield caller

    run_batch(arguments, start_and_connect, lambda: ServedModel.from_config(config))
