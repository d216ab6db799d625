import json

import pytest

from baton import ConfigError, Request, SamplingConfig, load_config
from baton.messages import Started
from orchestrator.intake.intake import Intake
from orchestrator.intake.limits import Limits
from orchestrator.model_files import ModelFiles
from orchestrator.model_source import ModelSource


def task_with(folder, generation_config, **sampling):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 100, "eos_token_id": 9}))
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    model = ModelFiles(ModelSource(load_config({"model": str(folder)})))
    worker = Started(max_seq_len=8)
    limits = Limits(vocab_size=100, hidden_size=8, num_positions=8, prompt_limit=8, generators=[worker])
    intake = Intake(
        tokenizer=None,
        compiler=None,
        trials=None,
        end_ids=model.end_ids,
        sampling_defaults=model.sampling_defaults,
        limits=limits,
        adapters=model.adapters,
    )
    return intake.admit(Request(input_token_ids=[1], sampling=SamplingConfig(**sampling))).task


@pytest.mark.parametrize(
    ("generation_config", "end_ids"),
    [({"eos_token_id": [3, 0]}, [3, 0]), ({"eos_token_id": 0}, [0]), ({"eos_token_id": None}, [9]), ({}, [9])],
)
def test_every_end_id_counts(tmp_path, generation_config, end_ids):
    assert task_with(tmp_path, generation_config).end_ids == end_ids


def test_sampling_defaults_come_from_the_model(tmp_path):
    sampling = task_with(tmp_path, {"temperature": 0.6, "top_k": 20.0, "top_p": 0.8}, top_p=0.5).sampling
    assert (sampling.temperature, repr(sampling.top_k), sampling.top_p) == (0.6, "20", 0.5)
    assert task_with(tmp_path, {}).sampling.temperature == 1
    assert task_with(tmp_path, {"do_sample": False, "temperature": 0.6}).sampling.temperature == 0


@pytest.mark.parametrize("wrong", [{"repetition_penalty": 0}, {"top_k": "many"}])
def test_a_bad_default_is_refused_at_start(tmp_path, wrong):
    with pytest.raises(ConfigError, match=f"generation_config.json.*{next(iter(wrong))}"):
        task_with(tmp_path, wrong)
