"""Measures how often guided decoding gives valid JSON, over many JSON schemas.

The schemas come from a file, or from generated pydantic models. Each output that finishes is
validated with jsonschema, and with its pydantic model if it has one.
"""

import argparse
import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from transformers import AutoTokenizer

from baton import Client, FinishReason, GuidedDecoding, InvalidRequestError, Request, SamplingConfig
from baton.config import DEFAULT_MODEL
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.pydantic_models import random_model, validate_output
from benchmarks.tables import print_header, print_row
from orchestrator import Cluster

STREAMS = 32
VERDICTS = ("Refused", "Cut off", "Valid", "Valid for the schema only", "Invalid")


def generate_and_check(
    client: Client,
    base: Request,
    number: int,
    schema: dict[str, Any],
    model: type[BaseModel] | None,
) -> str:
    """Generates one output for the schema, and returns which of VERDICTS it gets.

    A pydantic model's schema is not put in the prompt, where it would take most of the run's time.
    """
    if model:
        prompt = "Write a short JSON object."
    else:
        prompt = f"Write a short example for this JSON schema: {json.dumps(schema)}"
    request = replace(
        base,
        messages=[{"role": "user", "content": prompt}],
        guided_decoding=GuidedDecoding(json_schema=schema),
        sampling=SamplingConfig(temperature=0.7, seed=number),
    )
    try:
        [response] = client.generate(request)
    except InvalidRequestError as error:
        print(f"Schema {number}: {error}", file=sys.stderr)
        return "Refused"
    if response.result is None:
        print(f"Schema {number}: {response.error}", file=sys.stderr)
        return "Invalid"
    if response.result.finish_reason is not FinishReason.END_ID:
        return "Cut off"
    kind, cause = validate_output(response.result.text, schema, model)
    if cause:
        print(f"Schema {number}: {' '.join(cause.splitlines()[:3])}", file=sys.stderr)
    return kind


def build_closing_bias(model: str) -> dict[int, float]:
    """Returns a logit bias towards the tokens that end a string, an array or an object.

    With it, more outputs finish and can be checked.
    """
    endings = ('"', '",', '"]', '"}', "]", "],", "}", "},")
    tokenizer = AutoTokenizer.from_pretrained(model)
    return {tokenizer.encode(ending, add_special_tokens=False)[-1]: 4.0 for ending in endings}


def read_schemas(path: Path) -> dict[int, dict[str, Any]]:
    """Reads a JSONL file's schemas, and returns them by line number."""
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
            raise BenchmarkError(
                f"line {number} is not a JSON object with a `schema`: {error!r}"
            ) from None
    return schemas


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.schemas", description=__doc__)
    parser.add_argument(
        "file", type=Path, nargs="?", help="JSON lines, each an object with a `schema`"
    )
    parser.add_argument(
        "--count",
        type=int,
        default=200,
        help="without a file: how many pydantic models to generate",
    )
    parser.add_argument("--max-tokens", type=int, default=400)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    arguments = parser.parse_args()
    models = {} if arguments.file else {seed: random_model(seed) for seed in range(arguments.count)}
    schemas = {seed: model.model_json_schema() for seed, model in models.items()}
    if arguments.file:
        with clean_exit():
            schemas = read_schemas(arguments.file)
    settings = {"model": arguments.model, "port": 0, "grpc_port": 0}
    with (
        clean_exit(),
        Cluster(settings) as cluster,
        cluster.client() as client,
        ThreadPoolExecutor(STREAMS) as pool,
    ):
        bias = build_closing_bias(arguments.model) if models else {}
        ask = partial(
            generate_and_check, client, Request(max_tokens=arguments.max_tokens, logit_bias=bias)
        )
        counts = Counter(pool.map(ask, schemas.keys(), schemas.values(), map(models.get, schemas)))
    print_header("Schemas", *VERDICTS)
    print_row(str(len(schemas)), *(str(counts[verdict]) for verdict in VERDICTS))
    sys.exit(bool(counts["Invalid"]))


if __name__ == "__main__":
    main()
