"""Adapters on a live cluster: by the command line, both clients and OpenAI's."""

import asyncio

import grpc
import openai
import pytest
import safetensors.torch
import torch

from baton import Adapter, AsyncClient, InvalidRequestError
from baton.v1 import baton_pb2 as pb
from baton.v1.baton_pb2_grpc import BatonStub
from benchmarks.random_lora import save_lora_files
from tests.support.clusters import text_of
from tests.support.commands import baton_here
from tests.support.features import PROMPT, completion, lora
from tests.support.pipeline import TINY_SPEC

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]


def test_an_adapter_is_a_model_from_its_loading_to_its_unloading(cluster, client, api, tmp_path):
    def ask(model):
        return api.completions.create(
            model=model, prompt=PROMPT, seed=5, temperature=1, max_tokens=14
        )

    adapter = lora(30)
    server = ("--server", cluster.grpc_address)
    folder = save_lora_files(tmp_path, adapter.config, adapter.weights)
    assert (
        baton_here("adapter", "load", "team/sql", folder, *server).stdout == "team/sql is loaded\n"
    )
    try:
        assert [(each.id, getattr(each, "parent", None)) for each in api.models.list()] == [
            ("tiny", None),
            ("team/sql", "tiny"),
        ]
        assert client.status()["adapters"] == [api.models.retrieve("team/sql").id]
        reply = ask("team/sql")
        expected = text_of(client.generate(completion(adapter=adapter)))
        assert (reply.model, reply.choices[0].text) == ("team/sql", expected)
        assert (
            text_of(client.generate(completion(adapter="team/sql")))
            == expected
            != ask("tiny").choices[0].text
        )
    finally:
        assert baton_here("adapter", "unload", "team/sql", *server).returncode == 0
    with pytest.raises(openai.NotFoundError, match="team/sql"):
        ask("team/sql")
    with pytest.raises(InvalidRequestError, match="no adapter with the name 'team/sql'"):
        client.unload_adapter("team/sql")


def test_every_count_in_a_stream_has_the_virtual_tokens(client, api, tmp_path):
    rows = safetensors.torch.save({"prompt_embeddings": torch.ones(5, TINY_SPEC.hidden_size)})
    client.load_adapter("soft", save_lora_files(tmp_path, b'{"peft_type": "PROMPT_TUNING"}', rows))
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(
        api.completions.create(
            model="soft", prompt=[5, 6], max_tokens=9, stream=True, stream_options=options
        )
    )
    client.unload_adapter("soft")
    assert {each.usage.prompt_tokens for each in chunks} == {7}


def test_a_bare_task_id_is_told_its_wrapper(client):
    with pytest.raises(InvalidRequestError, match=r"wrap the int in a baton\.Adapter"):
        client.run([completion(adapter=7)])


def test_one_too_large_for_a_request_is_uploaded_under_its_task_id(cluster, client, tmp_path):
    async def upload():
        async with AsyncClient(cluster.grpc_address) as other:
            await other.load_adapter(31, folder, cache_salt="ours")

    small = lora(31)
    header_bytes = int.from_bytes(small.weights[:8], "little")
    header = small.weights[8 : 8 + header_bytes]
    tensors = small.weights[8 + header_bytes :]
    header = header.ljust(header_bytes + (17 << 20))  # the format allows spaces after it
    folder = save_lora_files(
        tmp_path, small.config, len(header).to_bytes(8, "little") + header + tensors
    )
    with pytest.raises(InvalidRequestError, match="send the adapter with load_adapter"):
        client.run([completion(adapter=Adapter.read(folder, task_id=31))])
    asyncio.run(upload())
    by_id = completion(adapter=Adapter(task_id=31), cache_salt="ours")
    assert text_of(client.generate(by_id)) == text_of(client.generate(completion(adapter=small)))


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "needs a name or a task_id"),
        ([pb.Adapter(name="a"), pb.Adapter(name="b")], "may have only weights"),
        (
            [pb.Adapter(name="a")],
            "the adapter 'a' is refused: adapter_config.json is not valid JSON",
        ),
    ],
)
def test_a_wrong_upload_is_refused(cluster, messages, cause):
    with (
        grpc.insecure_channel(cluster.grpc_address) as channel,
        pytest.raises(grpc.RpcError, match=cause) as caught,
    ):
        BatonStub(channel).LoadAdapter(pb.AdapterUpload(adapter=each) for each in messages)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
