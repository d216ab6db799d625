"""Serves every causal architecture of transformers, tiny and random, across the split.

    python -m tests.sweeps.architectures [--model-impl transformers] [--multimodal] [MODEL_TYPE ...]

Each must give transformers' logits, or be refused with a reason. It exits with 1 if any does
neither. One is *untested* if transformers itself cannot run its tiny config. The sweep takes
minutes, so CI does not run it.
"""

import argparse
import copy
import logging
import sys
import tempfile
import warnings
from collections import Counter

import torch
import transformers
from transformers.models.auto import modeling_auto

from baton.config import LoraConfig
from baton.errors import ConfigError
from model_engine.models.resolve import build_model_spec
from tests.support.conformance import TOLERANCE, TinyDecoder, generate, max_error
from tests.support.pipeline import worker
from tests.support.serving import Serving
from tests.support.tiny_configs import find_causal_class, make_tiny_config

_MIN_AGREEING = 85
_MAX_PARAMETERS = 200_000_000


def build_tiny_model(folder, model_type):
    """Saves a tiny model, and raises unless transformers itself can run it."""
    config = make_tiny_config(model_type)
    with torch.device("meta"):
        num_parameters = find_causal_class(model_type)._from_config(config).num_parameters()
    assert num_parameters < _MAX_PARAMETERS, f"it still has {num_parameters:,} parameters"
    model = TinyDecoder(folder, config)
    model.oracle(input_ids=torch.tensor([model.requests[0].input_token_ids]), use_cache=False)
    return model


def measure_rounding(model):
    """Returns how far the oracle's log-probs are from its own in float64."""
    token_ids = torch.tensor([model.requests[1].input_token_ids])
    single = model.oracle(input_ids=token_ids).logits.log_softmax(-1)
    double = copy.deepcopy(model.oracle).double()(input_ids=token_ids).logits.log_softmax(-1)
    return (single - double).abs().max().item()


def is_causal_by_default(model):
    """Returns whether later tokens leave the logits alone under transformers' default attention.

    The oracle has eager attention, which follows the mask even where the default does not.
    """
    oracle = model.oracle
    if oracle._supports_sdpa:
        oracle.set_attn_implementation("sdpa")
    token_ids = torch.tensor([model.requests[0].input_token_ids[:8]])
    whole = oracle(input_ids=token_ids, use_cache=False).logits[:, :4]
    return torch.allclose(
        oracle(input_ids=token_ids[:, :4], use_cache=False).logits, whole, atol=1e-2
    )


def check_architecture(model_type, model_impl):
    """Returns a verdict and its details, or raises ConfigError if Baton refuses the model."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = build_tiny_model(folder, model_type)
        except Exception as error:
            # Shrinking by the keys' names does not suit every config. Baton may still refuse the
            # architecture by its kind of layers, at full size.
            try:
                build_model_spec(transformers.AutoConfig.for_model(model_type), model_impl)
            except ConfigError as refusal:
                if "fails with" not in str(refusal):
                    raise
            except Exception:  # not even the default config is valid
                pass
            return "untested", f"transformers cannot run its tiny config: {error!r}"
        context = worker(max_num_tokens=16)
        with Serving(
            folder,
            context=[context],
            generation=[worker()],
            model_impl=model_impl,
            lora_config=LoraConfig(),
        ) as split:
            outputs = generate(split, model.requests)
            spec = split.settings[0].engine.spec
            is_invariant = split.dispatcher.workers["context-0"].info.is_batch_invariant
            # Now each prompt runs alone, and from the prefix cache.
            alone = [generate(split, [request])[0] for request in model.requests]
    error = max(max_error(model, outputs), max_error(model, alone))
    details = [
        "fallback" if spec.fallback else "own file",
        "identical answers" if is_invariant else "no promise",
        f"error {error:.1e}",
    ]
    # In a few architectures, float32's rounding alone moves transformers' result by more.
    is_close = error < TOLERANCE or error < 2 * measure_rounding(model)
    is_close = is_close and is_causal_by_default(model)
    is_right = is_close and (alone == outputs or not is_invariant)
    return "agrees" if is_right else "WRONG", ", ".join(details)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=[])
    parser.add_argument(
        "--multimodal", action="store_true", help="sweep the image-text-to-text types, as text"
    )
    parser.add_argument("--model-impl", choices=["auto", "baton", "transformers"], default="auto")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("baton").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    counts = Counter()
    model_types = set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if arguments.multimodal:
        model_types = set(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES) - model_types
    for model_type in arguments.model_types or sorted(model_types):
        try:
            verdict, details = check_architecture(model_type, arguments.model_impl)
        except ConfigError as error:
            verdict = "refused"
            details = str(error)
        except Exception as error:
            verdict = "FAILED"
            details = repr(error)
        counts[verdict] += 1
        print(f"{model_type:28} {verdict:8} {' '.join(details.split()):.300}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    is_whole_sweep = not (arguments.model_types or arguments.multimodal)
    has_too_few = is_whole_sweep and counts["agrees"] < _MIN_AGREEING
    sys.exit(bool(has_too_few or counts["WRONG"] or counts["FAILED"]))


if __name__ == "__main__":
    main()
