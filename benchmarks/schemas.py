"""Asks for an answer to each JSON schema of a file, and checks the finished ones with the jsonschema package."""

import argparse
import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validate

from baton import Client, FinishReason, GuidedDecoding, InvalidRequestError, Request, SamplingConfig
from baton.config import DEFAULT_MODEL
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.tables import print_header, print_row
from orchestrator import Cluster

MAX_TOKENS = 400
STREAMS = 16
VERDICTS = ("Refused", "Cut off", "Valid", "Invalid")


def verdict(client: Client, line_number: int, schema: dict[str, Any]) -> str:
    request = Request(
        messages=[{"role": "user", "content": f"Write a short example for this JSON schema: {json.dumps(schema)}"}],
        guided_decoding=GuidedDecoding(json_schema=schema),
        sampling=SamplingConfig(temperature=0.7, seed=line_number),
        max_tokens=MAX_TOKENS,
    )
    try:
        [result] = (response.result for response in client.generate(request))
        if result is None or result.finish_reason is not FinishReason.END_ID:
            return "Cut off"
        validate(json.loads(result.text), schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    except (InvalidRequestError, ValidationError, json.JSONDecodeError) as error:
        print(f"Line {line_number}: {str(error).splitlines()[0]}", file=sys.stderr)
        return "Refused" if isinstance(error, InvalidRequestError) else "Invalid"
    return "Valid"


def read_schemas(path: Path) -> dict[int, dict[str, Any]]:
    """By line number."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise BenchmarkError(f"cannot read {path} as UTF-8: {error}") from None
    schemas = {}
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                schemas[number] = dict(json.loads(line)["schema"])
        except (ValueError, LookupError, TypeError) as error:
            raise BenchmarkError(f"line {number} is not a JSON object with a `schema`: {error!r}") from None
    return schemas


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.schemas", description=__doc__)
    parser.add_argument("file", type=Path, help="JSON lines, each an object with a `schema`")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    arguments = parser.parse_args()
    with clean_exit():
        schemas = read_schemas(arguments.file)
    settings = {"model": arguments.model, "port": 0, "grpc_port": 0}
    with clean_exit(), Cluster(settings) as cluster, cluster.client() as client, ThreadPoolExecutor(STREAMS) as pool:
        counts = Counter(pool.map(partial(verdict, client), schemas.keys(), schemas.values()))
    print_header("Schemas", *VERDICTS)
    print_row(str(len(schemas)), *(str(counts[each]) for each in VERDICTS))
    sys.exit(bool(counts["Invalid"]))


if __name__ == "__main__":
    main()
