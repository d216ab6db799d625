"""Loads a model's encoder or vision tower, if it has one, and adds it to the leader's runner."""

import math
from collections.abc import Callable
from functools import partial
from io import BytesIO

import torch
from PIL import Image

from baton.messages import MultiModalItem
from model_engine.checkpoint.files import Weights
from model_engine.config.engine_settings import EngineSettings
from model_engine.config.vision_spec import VisionSpec
from model_engine.kernels.attention_backend import Span
from model_engine.kernels.interface import Kernels
from model_engine.kv_cache.tensors import KvLayout, KvTensors
from model_engine.models.interface import LanguageModel
from model_engine.models.seq2seq import Encoder, Seq2SeqModel
from model_engine.multimodal.encoder_cache import EncodeFn, EncoderCache
from model_engine.multimodal.encoder_runner import EncoderRunner
from model_engine.multimodal.image_runner import ImageRunner
from model_engine.runner.warm_up import doubling_sizes
from model_engine.step_plan import StepRunner

# This wraps a runner, given its KV pool, in one that runs the encoder first.
AddEncoder = Callable[[StepRunner, KvTensors], StepRunner]

_WARM_UP_IMAGE_SIZE = 640, 480


def prepare_encoder(
    settings: EngineSettings,
    model: LanguageModel,
    weights: Weights,
    layout: KvLayout,
    on_progress: Callable[[], None],
) -> AddEncoder:
    """Returns a function that adds the model's encoder or vision tower, if any, to a runner.

    With `preload_encoder`, the encoder is loaded now, before the KV pool takes the memory that is
    left. On a GPU the returned function then also warms it up, so that its kernels are loaded and
    torch holds the memory of its activations.
    """
    kernels = model.kernels
    preload = settings.preload_encoder
    should_warm_up = preload and kernels.device.type == "cuda"

    def load_vision_tower(vision: VisionSpec) -> EncodeFn:
        # The import is here because no other kind of worker needs transformers.
        from model_engine.multimodal.vision_towers import VisionTower

        tower = VisionTower(
            vision,
            weights,
            dtype=kernels.activation_dtype,
            device=kernels.device,
            threads=settings.threads,
        )
        tower.register_progress_hook(on_progress)
        return tower

    def add_encoder(runner: StepRunner, kv: KvTensors) -> StepRunner:
        if should_warm_up:
            _warm_up_encoder(encoder_cache.encoder, layout, kernels)
        return EncoderRunner(runner, kv, encoder_cache)

    def add_vision_tower(runner: StepRunner, kv: KvTensors) -> StepRunner:
        if should_warm_up:
            vision_cache.encoder([_make_blank_image()])
        return ImageRunner(runner, model.spec.hidden_size, vision_cache)

    if isinstance(model, Seq2SeqModel):
        load_encoder = partial(model.load_encoder, layout.dtype, settings.max_num_tokens)
        encoder_cache = EncoderCache(load_encoder, preload)
        return add_encoder
    if model.spec.vision:
        vision_cache = EncoderCache(partial(load_vision_tower, model.spec.vision), preload)
        return add_vision_tower
    return lambda runner, kv: runner


def _warm_up_encoder(encoder: Encoder, layout: KvLayout, kernels: Kernels) -> None:
    """Encodes batches of doubling sizes, and stores their KV in a pool of one block."""
    [blank_output] = encoder([encoder.blank_input])
    kv = KvTensors(layout, 1, kernels.device)
    for num_rows in doubling_sizes(encoder.max_rows):
        inputs = blank_output.new_zeros(num_rows, blank_output.shape[1]).split(encoder.max_length)
        spans = [
            Span(0, len(rows), [0] * math.ceil(len(rows) / layout.tokens_per_block))
            for rows in inputs
        ]
        encoder.store(torch.cat(encoder.encode(inputs)), spans, kv)


def _make_blank_image() -> MultiModalItem:
    file = BytesIO()
    Image.new("RGB", _WARM_UP_IMAGE_SIZE).save(file, "PNG")
    return MultiModalItem("image", file.getvalue(), digest=b"", prompt_ranges=())
