"""Flags, help texts and argument types that several commands share."""

import argparse
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

from baton.config import DEFAULT_MODEL, SloConfig

Subparsers: TypeAlias = "argparse._SubParsersAction"

MODEL_HELP = f"a Hugging Face name or a folder (default: {DEFAULT_MODEL})"
RAY_ADDRESS_HELP = "a Ray cluster to join (default: RAY_ADDRESS, or a private one)"
ADAPTER_SOURCE_HELP = "a PEFT adapter, from a folder or a Hugging Face name"


def add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the choice between a cluster that the command starts and one that is running."""
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", metavar="M", help=MODEL_HELP)
    source.add_argument("--config", metavar="FILE", help="a cluster YAML")
    source.add_argument("--server", metavar="HOST:PORT", help="a running cluster's gRPC address")


def add_access_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the API key and TLS flags for `--server`. `clusters.access_options` reads them."""
    access = parser.add_argument_group("access to --server")
    access.add_argument("--api-key", metavar="KEY", help="default: BATON_API_KEY")
    access.add_argument(
        "--tls", action="store_true", help="trusts the public authorities; the next two imply it"
    )
    access.add_argument("--ca-file", metavar="FILE", help="PEM certificates to trust instead")
    access.add_argument(
        "--server-name", metavar="NAME", help="the name in the certificate, if it is not HOST"
    )


def add_latency_limit_flags(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--ttft-ms",
        type=positive_float,
        default=SloConfig.ttft_ms,
        metavar="T",
        help="goodput's limit on the time to first token (default: %(default)g)",
    )
    group.add_argument(
        "--gap-ms",
        type=positive_float,
        default=SloConfig.gap_ms,
        metavar="G",
        help="goodput's limit on a request's p95 gap between tokens (default: %(default)g)",
    )


def _number_type(
    convert: Callable[[str], float], expected: str, is_valid: Callable[[float], bool]
) -> Callable[[str], float]:
    """Makes an argparse `type` whose error says that the value must be `expected`."""

    def parse(text: str) -> float:
        with suppress(ValueError):
            value = convert(text)
            if is_valid(value):
                return value
        raise argparse.ArgumentTypeError(f"must be {expected}, not {text!r}")

    return parse


positive_int = _number_type(int, "a whole number above 0", lambda value: 0 < value <= sys.maxsize)
positive_float = _number_type(float, "a number above 0", lambda value: 0 < value < math.inf)
non_negative_int = _number_type(int, "a whole number from 0", lambda value: value >= 0)
non_negative_float = _number_type(float, "a number from 0", lambda value: value >= 0)
