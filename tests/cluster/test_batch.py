"""`baton batch` against a real cluster."""

import json

import pytest
from openai import OpenAI
from openai.types.chat import ChatCompletion

from orchestrator.cli.batch.served_model import ServedModel
from tests.support.commands import baton_here

pytestmark = pytest.mark.slow


def test_a_batch_responds_as_http_does(cluster, tmp_path):
    chat = {
        "model": "tiny",
        "messages": [{"role": "user", "content": "hi"}],
        "max_tokens": 6,
        "temperature": 0,
    }
    completion = {"model": "tiny", "prompt": [1, 2, 3], "max_tokens": 6, "seed": 3}
    calls = {
        "chat": ("/chat/completions", chat),
        "other-model": ("/v1/completions", completion | {"model": "gpt-4o"}),
        "no-route": ("/v1/images/generations", {"prompt": "a baton"}),
        "too-long": ("/v1/completions", {"prompt": [1] * 20000}),
        "completion": ("/v1/completions", completion),
    }
    lines = [
        {"custom_id": name, "method": "POST", "url": url, "body": body}
        for name, (url, body) in calls.items()
    ]
    source = tmp_path / "in.jsonl"
    target = tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, lines)))
    result = baton_here("batch", source, "-o", target, "--server", cluster.grpc_address)
    assert result.returncode == 0, result.stderr
    assert "5/5" in result.stderr
    assert "2 succeeded, 3 failed" in result.stderr

    rows = [json.loads(each) for each in target.read_text().splitlines()]
    assert [row["custom_id"] for row in rows] == list(calls)
    assert [row["response"]["status_code"] for row in rows] == [200, 404, 404, 400, 200]
    assert rows[3]["response"]["body"]["error"]["code"] == "context_length_exceeded"
    assert [row["error"] for row in rows] == [None] * 5
    with OpenAI(base_url=f"{cluster.http_url}/v1", api_key="none") as client:
        reply = ChatCompletion.model_validate(rows[0]["response"]["body"])
        assert (
            reply.choices[0].message.content
            == client.chat.completions.create(**chat).choices[0].message.content
        )
    assert rows[4]["response"]["body"]["usage"]["prompt_tokens"] == 3
    assert rows[0]["response"]["request_id"].endswith(
        f"_{ServedModel.from_config(cluster.config).fingerprint}"
    )
