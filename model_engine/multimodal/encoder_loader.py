"""Gives a worker's leader the tower that its model has, if it has one."""

from collections.abc import Callable
from functools import partial
from io import BytesIO

import torch
from PIL import Image

from baton.messages import MultiModalItem
from model_engine.config.engine_settings import EngineSettings
from model_engine.config.vision_spec import VisionSpec
from model_engine.kernels.interface import Kernels, Span
from model_engine.kv_cache.tensors import KvLayout, KvTensors
from model_engine.loader.checkpoint import Weights
from model_engine.models.decoder import LanguageModel
from model_engine.models.seq2seq import CrossDecoder, Encoder
from model_engine.multimodal.encoder_cache import EncoderCache
from model_engine.multimodal.encoder_runner import EncoderRunner
from model_engine.multimodal.image_runner import ImageRunner, ImageTower
from model_engine.runner.warm_up import doubling_to
from model_engine.step_plan import StepRunner

WithTower = Callable[[StepRunner, KvTensors], StepRunner]

_WARM_UP_PICTURE_SIZE = 640, 480


def prepare_tower(
    settings: EngineSettings,
    model: LanguageModel,
    weights: Weights,
    layout: KvLayout,
    on_progress: Callable[[], None],
) -> WithTower:
    """Gives a function that adds the model's encoder or vision tower, if any, to a runner.

    With `preloads_tower` the tower is loaded now, before the pool takes the memory that is left.
    On a GPU, the function that this gives also warms the tower up, so that its kernels are loaded and torch holds the
    memory of its activations.
    """
    kernels = model.kernels
    warms_up = settings.preloads_tower and kernels.device.type == "cuda"

    def load_vision_tower(vision: VisionSpec) -> ImageTower:
        # no other worker needs transformers
        from model_engine.multimodal.vision_towers import VisionTower

        loaded = VisionTower(
            vision, weights, kernels.activation_dtype, kernels.device, settings.threads
        )
        loaded.tell_of_progress(on_progress)
        return loaded

    def with_encoder(runner: StepRunner, kv: KvTensors) -> StepRunner:
        if warms_up:
            _warm_up_encoder(encoder.tower, layout, kernels)
        return EncoderRunner(runner, kv, encoder)

    def with_vision_tower(runner: StepRunner, kv: KvTensors) -> StepRunner:
        if warms_up:
            tower.tower([_blank_picture()])
        return ImageRunner(runner, model.spec.hidden_size, tower)

    if isinstance(model, CrossDecoder):
        encoder = EncoderCache(
            partial(model.load_encoder, layout, settings.max_num_tokens), settings.preloads_tower
        )
        return with_encoder
    if model.spec.vision:
        tower = EncoderCache(partial(load_vision_tower, model.spec.vision), settings.preloads_tower)
        return with_vision_tower
    return lambda runner, kv: runner


def _warm_up_encoder(encoder: Encoder, layout: KvLayout, kernels: Kernels) -> None:
    [rows] = encoder([encoder.blank_input])
    kv = KvTensors(layout, 1, kernels.device)
    for num_rows in doubling_to(encoder.max_rows):
        inputs = rows.new_zeros(num_rows, rows.shape[1]).split(encoder.max_length)
        spans = [
            Span(0, len(each), [0] * -(-len(each) // layout.tokens_per_block)) for each in inputs
        ]
        encoder.store(torch.cat(encoder.encode(inputs)), spans, kv)


def _blank_picture() -> MultiModalItem:
    file = BytesIO()
    Image.new("RGB", _WARM_UP_PICTURE_SIZE).save(file, "PNG")
    return MultiModalItem("image", file.getvalue(), digest=b"", places=())
