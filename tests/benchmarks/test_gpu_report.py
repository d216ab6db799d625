"""The arithmetic of `make bench-gpu`, and the model that it serves."""

from dataclasses import replace

import pytest
from transformers import AutoConfig, AutoTokenizer

from benchmarks.gpu.figures import Figure
from benchmarks.gpu.model_folder import write_model_folder
from benchmarks.gpu.report import compute_speed_ratios
from benchmarks.gpu.workloads import LLAMA_3_8B, Timing
from benchmarks.model_specs import change_spec
from model_engine.models.resolve import build_model_spec


def test_a_step_is_timed_only_while_every_request_decodes():
    early = [1.0, 3.0, 5.0, 5.5, 6.0]  # slow while the other prompt is prefilled
    late = [5.0, 5.5, 6.0, 6.25, 6.5]  # quick once it is alone
    timing = Timing(started=0.25, token_times=[early, late])
    assert timing.step_seconds == 0.5
    assert timing.output_tokens_per_s == 10 / 6.25
    assert timing.median_ttft_s == 2.75
    assert Timing(started=1.0, token_times=[[1.25]]).step_seconds == 0.25


def test_less_time_and_more_tokens_both_count_as_faster():
    figures = [
        Figure("Decode: default", 5, "ms"),
        Figure("Decode: default", 90, "% of the bandwidth"),
        Figure("Decode: transformers", 20, "ms"),
        Figure("Prefill: default", 100, "ms"),
        Figure("Batch: mixed, through HTTP", 3000, "output tokens/s"),
        Figure("Batch: transformers", 1000, "output tokens/s"),
    ]
    ratios = {figure.measure: figure.value for figure in compute_speed_ratios(figures)}
    assert ratios == pytest.approx({"Decode: default": 4, "Batch: mixed, through HTTP": 3})


@pytest.mark.parametrize(
    ("value", "target", "verdict"),
    [
        (80, {"at_least": 80}, "at least 80: met"),
        (79.9, {"at_least": 80}, "at least 80: MISSED"),
        (-3, {"under": 10}, "under 10: met"),
        (10, {"under": 10}, "under 10: MISSED"),
    ],
)
def test_a_figure_is_held_to_its_target(value, target, verdict):
    assert Figure("A share", value, "%", **target).cells()[-1] == verdict


def test_transformers_reads_the_written_folder_as_the_same_model(tmp_path):
    spec = change_spec(LLAMA_3_8B, vocab_size=1000)
    write_model_folder(tmp_path, spec)
    read = build_model_spec(AutoConfig.from_pretrained(tmp_path))
    assert replace(read, config={key: read.config[key] for key in spec.config}) == spec
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert (len(tokenizer), tokenizer.eos_token_id) == (1000, 999)
    assert tokenizer.decode([300, 998]) == " 300 998"
