"""`baton status`, `drain`, `scale` and `adapter`: the commands that manage a running cluster.

Each makes one call of `baton.Client` to the gRPC port at `--server`.
"""

import json
from argparse import ArgumentParser, Namespace

from baton import ConfigError
from baton.client_base import DEFAULT_ADDRESS
from baton.config import Role
from orchestrator.cli.clusters import connect_client
from orchestrator.cli.flags import ADAPTER_SOURCE_HELP, Subparsers, add_access_flags
from orchestrator.monitoring.status_table import format_status_table


def add_commands(subparsers: Subparsers) -> None:
    _add_status(subparsers)
    _add_drain(subparsers)
    _add_scale(subparsers)
    _add_adapter(subparsers)


def _add_status(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("status", help="show a running cluster's workers")
    parser.set_defaults(run=_run_status)
    parser.add_argument("--json", action="store_true", help="the body of GET /v1/cluster")
    _add_server_flags(parser)


def _run_status(arguments: Namespace) -> None:
    with connect_client(arguments) as client:
        status = client.status()
    print(json.dumps(status, indent=2) if arguments.json else format_status_table(status))


def _add_drain(subparsers: Subparsers) -> None:
    summary = "take a worker, or the whole cluster, out of service"
    parser = subparsers.add_parser("drain", help=summary)
    parser.set_defaults(run=_run_drain)
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument(
        "worker",
        nargs="?",
        metavar="WORKER",
        help="its requests go on from their tokens on other workers",
    )
    target.add_argument(
        "--all", action="store_true", help="running requests finish, and new ones are refused"
    )
    parser.add_argument("--undo", action="store_true", help="puts it back in service")
    _add_server_flags(parser)


def _run_drain(arguments: Namespace) -> None:
    name = "The cluster" if arguments.all else arguments.worker
    with connect_client(arguments) as client:
        if arguments.undo:
            client.resume(arguments.worker)
            print(f"{name} is no longer drained")
        else:
            client.drain(arguments.worker)
            print(f"{name} is drained")


def _add_scale(subparsers: Subparsers) -> None:
    summary = "change a running cluster's number of workers"
    description = f"{summary}; a role left out keeps its workers"
    parser = subparsers.add_parser("scale", help=summary, description=description)
    parser.set_defaults(run=_run_scale)
    for role in Role:
        parser.add_argument(
            f"--{role}", type=int, metavar="N", help=f"how many {role} workers there should be"
        )
    _add_server_flags(parser)


def _run_scale(arguments: Namespace) -> None:
    counts = {role.value: getattr(arguments, role) for role in Role}
    if all(count is None for count in counts.values()):
        raise ConfigError("give at least one of --context, --generation and --mixed")
    with connect_client(arguments) as client:
        print(format_status_table(client.scale(**counts)))


def _add_adapter(subparsers: Subparsers) -> None:
    summary = "load or unload an adapter on a running cluster"
    parser = subparsers.add_parser("adapter", help=summary)
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    name_help = "what requests give as their model"

    load_help = "upload one from this machine; it replaces one of that name"
    load = actions.add_parser("load", help=load_help)
    load.set_defaults(run=_run_load_adapter)
    load.add_argument("name", metavar="NAME", help=name_help)
    load.add_argument("source", metavar="SOURCE", help=ADAPTER_SOURCE_HELP)
    _add_server_flags(load)

    unload = actions.add_parser("unload", help="requests that have begun with it still finish")
    unload.set_defaults(run=_run_unload_adapter)
    unload.add_argument("name", metavar="NAME", help=name_help)
    _add_server_flags(unload)


def _run_load_adapter(arguments: Namespace) -> None:
    # The other commands should not wait for the Hub's library.
    from orchestrator.hub.model_source import find_adapter_folder

    with connect_client(arguments) as client:
        client.load_adapter(arguments.name, find_adapter_folder(arguments.source))
    print(f"{arguments.name} is loaded")


def _run_unload_adapter(arguments: Namespace) -> None:
    with connect_client(arguments) as client:
        client.unload_adapter(arguments.name)
    print(f"{arguments.name} is unloaded")


def _add_server_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--server", default=DEFAULT_ADDRESS, metavar="HOST:PORT", help="gRPC (default: %(default)s)"
    )
    add_access_flags(parser)
