"""A tiny random model of any architecture, with requests for it and transformers as its oracle."""

import random
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from baton import EncoderInput, OutputConfig, Pooling, Request, SamplingConfig
from model_engine.models.registry import FAMILIES
from model_engine.models.resolve import build_model_spec
from tests.support import encoder_models
from tests.support.encoder_models import save_tiny
from tests.support.tiny_configs import (
    VOCAB_SIZE,
    WINDOW,
    find_causal_class,
    make_tiny_config,
    save_random_model,
)

TOLERANCE = 5e-4  # in a log-prob
_PROMPT_LENGTHS = (2 * WINDOW + 1, 5 * WINDOW, 3 * WINDOW + 5)
_OPTIONS = {
    "max_tokens": 8,
    "ignore_eos": True,
    "output": OutputConfig(generation_logits=True),
}


class Output(NamedTuple):
    """A request's tokens, and the bytes of its logits or its embeddings."""

    token_ids: list[int]
    numbers: bytes


def random_prompts(vocab_size=VOCAB_SIZE):
    """Returns prompts that are longer than any window. They avoid the special tokens."""
    rng = random.Random(0)
    return [rng.choices(range(3, vocab_size - 10), k=length) for length in _PROMPT_LENGTHS]


def make_requests(prompts, **fields):
    """Returns a request for each prompt. The first is greedy, and the others sample."""
    return [
        Request(
            input_token_ids=prompt,
            sampling=SamplingConfig(temperature=min(index, 1), seed=index),
            **_OPTIONS | fields,
        )
        for index, prompt in enumerate(prompts)
    ]


class TinyDecoder:
    """A decoder-only model, saved in `folder`."""

    def __init__(self, folder, config):
        self.oracle = save_random_model(folder, config, find_causal_class(config.model_type))
        self.requests = make_requests(random_prompts())

    def expect(self, request, output):
        """Returns transformers' logits at each position of the output, from one pass."""
        token_ids = torch.tensor([request.input_token_ids + output.token_ids[:-1]])
        return self.oracle(input_ids=token_ids, use_cache=False).logits[0, -len(output.token_ids) :]


class TinyEncoder:
    """An encoder-only model, whose output is its last hidden states."""

    def __init__(self, folder, model_type):
        self.oracle = save_tiny(folder, AutoModel, model_type, default_language="en_XX")
        self.requests = [
            Request(input_token_ids=prompt, pooling=Pooling(method="none"))
            for prompt in random_prompts(encoder_models.VOCAB_SIZE)
        ]

    def expect(self, request, output):
        return self.oracle(torch.tensor([request.input_token_ids])).last_hidden_state[0]


class TinyTextToText:
    """An encoder-decoder model that reads token IDs."""

    def __init__(self, folder, model_type):
        self.oracle = save_tiny(folder, AutoModelForSeq2SeqLM, model_type)
        self.requests = make_requests(random_prompts(encoder_models.VOCAB_SIZE))

    def expect(self, request, output):
        decoded = [self.oracle.config.decoder_start_token_id, *output.token_ids[:-1]]
        source = torch.tensor([request.input_token_ids])
        return self.oracle(source, decoder_input_ids=torch.tensor([decoded])).logits[0]


class TinySpeechToText:
    """An encoder-decoder model that reads log-mel frames."""

    _SHAPE = 1, encoder_models.MEL_BINS, 2 * encoder_models.AUDIO_ROWS

    def __init__(self, folder, model_type):
        self.oracle = save_tiny(folder, AutoModelForSpeechSeq2Seq, model_type)
        rng = np.random.default_rng(0)
        prompts = [prompt[:20] for prompt in random_prompts(encoder_models.VOCAB_SIZE)]
        self.requests = [
            replace(
                request,
                encoder_input=EncoderInput(
                    features=rng.standard_normal(self._SHAPE, np.float32).tobytes()
                ),
            )
            for request in make_requests(prompts)
        ]

    def expect(self, request, output):
        features = torch.tensor(np.frombuffer(request.encoder_input.features, np.float32))
        decoded = torch.tensor([request.input_token_ids + output.token_ids[:-1]])
        logits = self.oracle(features.view(self._SHAPE), decoder_input_ids=decoded).logits
        return logits[0, -len(output.token_ids) :]


_MODELS_WITH_AN_ENCODER = {
    "encoder": TinyEncoder,
    "text_to_text": TinyTextToText,
    "speech_to_text": TinySpeechToText,
}


def save_tiny_family(folder, model_type):
    """Saves a model of any kind. The spec of its tiny config says which kind that is."""
    config = make_tiny_config(model_type)
    if model_type in FAMILIES:
        config.is_decoder = False
        spec = build_model_spec(config, "baton")
        if spec.encoder:
            return _MODELS_WITH_AN_ENCODER[spec.kind](folder, model_type)
        if spec.vision:
            processor = (
                Idefics3ImageProcessorPil if spec.vision.is_tiled else Qwen2VLImageProcessorPil
            )
            processor().save_pretrained(folder)
    return TinyDecoder(folder, config)


def read_output(responses):
    [response] = responses
    assert response.error is None
    result = response.result
    if result.embeddings:
        return Output([], np.asarray(result.embeddings).tobytes())
    return Output(result.output_token_ids[0], np.asarray(result.generation_logits[0]).tobytes())


def generate(serving, requests):
    """Runs the requests together, and returns each one's Output."""
    return list(map(read_output, serving.serve(requests)))


@torch.no_grad()
def max_error(model, outputs):
    """Returns the largest difference from the oracle, in a log-prob or in a hidden state."""
    errors = []
    for request, output in zip(model.requests, outputs, strict=True):
        expected = model.expect(request, output)
        actual = torch.tensor(np.frombuffer(output.numbers, np.float32)).view(expected.shape)
        if output.token_ids:
            actual = actual.log_softmax(-1)
            expected = expected.log_softmax(-1)
        errors.append((actual - expected).abs().nan_to_num(np.inf).max().item())
    return max(errors)
