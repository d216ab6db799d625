"""The tiny Llama checkpoints that the engine's tests share."""

import pytest
from transformers import AutoModelForCausalLM

from tests.support.models import save_tiny_model


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def sharded_folder(llama_folder, tmp_path):
    AutoModelForCausalLM.from_pretrained(llama_folder).save_pretrained(
        tmp_path, max_shard_size="50KB"
    )
    return tmp_path
