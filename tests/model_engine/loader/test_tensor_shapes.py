"""The list of tensors that a checkpoint is checked against is exactly what the models load."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from model_engine.config.head_specs import EagleSpec, MedusaSpec
from model_engine.kernels.reference import ReferenceKernels
from model_engine.kv_cache.tensors import KvLayout
from model_engine.loader.tensor_shapes import head_shapes, tensor_shapes
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.bert import Bert
from model_engine.models.decoder import Decoder
from model_engine.models.eagle import Eagle
from model_engine.models.medusa import Medusa
from model_engine.models.registry import build_model_spec
from model_engine.models.seq2seq import Seq2SeqDecoder
from model_engine.models.t5 import T5
from model_engine.models.whisper import Whisper
from tests.support.engine_harness import CPU
from tests.support.models import GEMMA, MIXTRAL, QWEN_MOE

KERNELS = ReferenceKernels(torch.float32, CPU)
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 6, "max_position_embeddings": 64}
T5_SIZES = {
    "d_model": 32,
    "d_kv": 6,
    "num_heads": 4,
    "d_ff": 48,
    "num_layers": 1,
    "num_decoder_layers": 2,
}
WHISPER = {
    "d_model": 32,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "num_mel_bins": 10,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 40,
}


class RecordedWeights(dict):
    def __call__(self, name, shape):
        self[name] = shape
        return torch.zeros(shape)


def spec_for(family, settings):
    return build_model_spec(AutoConfig.for_model(family, vocab_size=50, **settings))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", DECODER | {"attention_bias": True, "mlp_bias": True}),
        ("qwen2", DECODER | {"tie_word_embeddings": True}),
        ("gemma3_text", DECODER | GEMMA),
        ("mixtral", DECODER | MIXTRAL),
        ("qwen3_moe", DECODER | QWEN_MOE | {"mlp_only_layers": [0]}),
        ("bert", SIZES | {"architectures": ["BertForSequenceClassification"]}),
        (
            "xmod",
            SIZES
            | {"architectures": ["XmodForSequenceClassification"], "languages": ["de_DE", "en_XX"]},
        ),
        ("t5", T5_SIZES),
        ("t5", T5_SIZES | {"feed_forward_proj": "gated-gelu"}),
        ("whisper", WHISPER),
    ],
)
def test_the_listed_shapes_are_those_that_each_family_loads(family, settings):
    spec = spec_for(family, settings)
    loaded = RecordedWeights()
    if spec.kind in ("decoder", "encoder"):
        (Decoder if spec.kind == "decoder" else Bert)(spec, loaded, KERNELS)
    else:
        architecture = (T5 if family == "t5" else Whisper)(WeightLoader(spec, loaded, KERNELS))
        Seq2SeqDecoder(architecture).load_encoder(KvLayout(spec, torch.float32, 16), 16)
    assert dict(tensor_shapes(spec, ())) == loaded


def test_the_listed_shapes_are_those_that_draft_heads_load():
    spec = spec_for("llama", DECODER)
    medusa = MedusaSpec(max_depth=3, num_blocks=2, num_parameters=0)
    loaded = RecordedWeights()
    Medusa(WeightLoader(spec, loaded, KERNELS), medusa)
    assert dict(head_shapes(medusa, spec, ())) == loaded

    eagle = EagleSpec(replace(spec, num_layers=1, qkv_bias=True), has_bias=True)
    loaded = RecordedWeights()
    Eagle(WeightLoader(eagle.layer, loaded, KERNELS), eagle.has_bias, model=None)
    assert dict(head_shapes(eagle, spec, ())) == loaded
