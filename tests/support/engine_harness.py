"""Drives a scheduler and a runner in one thread, and keeps the logits behind every token."""

import random
from dataclasses import dataclass, field

import torch
from transformers import AutoConfig

from baton.messages import RequestKey
from benchmarks.model_specs import build_decoder
from model_engine.kernels.cpu.backend import CpuKernels
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.kv_cache.pool_sizes import build_cache_policies
from model_engine.kv_cache.tensors import KvLayout, KvTensors
from model_engine.models.dry_run import open_checkpoint
from model_engine.models.resolve import build_model_spec
from model_engine.request import EngineRequest
from model_engine.runner.model_runner import ModelRunner
from model_engine.scheduler.scheduler import Scheduler
from tests.support.models import VOCAB_SIZE

CPU = torch.device("cpu")


def read_spec(folder, model_impl="baton"):
    return build_model_spec(AutoConfig.from_pretrained(folder), model_impl)


def load_decoder(folder, dtype, kernels=None, spec=None):
    spec = spec or read_spec(folder)
    kernels = kernels or CpuKernels(dtype, threads=1)
    return build_decoder(spec, open_checkpoint(spec, folder), kernels)


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


@dataclass
class RecordedOutput:
    """One request's tokens, with the logits that each was sampled from."""

    token_ids: list[int] = field(default_factory=list)
    logits: list[torch.Tensor] = field(default_factory=list)
    cached_tokens: int = 0

    @property
    def log_probs(self):
        return torch.stack(self.logits).log_softmax(-1)


class RecordingRunner(ModelRunner):
    def compute_logits(self, plan):
        self.last_logits = super().compute_logits(plan)
        return self.last_logits


class Harness:
    """An engine on the CPU, whose token budget for a step is `chunk`."""

    def __init__(
        self,
        decoder,
        dtype=torch.bfloat16,
        num_blocks=128,
        tokens_per_block=16,
        chunk=256,
        reuse=True,
    ):
        policies = build_cache_policies(decoder.spec.cache, tokens_per_block, 32, chunk)
        pool_sizes = [policy.pool_size(num_blocks) for policy in policies]
        self.kv = KvTensors(KvLayout(decoder.spec, dtype, tokens_per_block), pool_sizes, CPU)
        for _, blocks in self.kv.layers:
            blocks.fill_(torch.nan)  # so that reading a slot that was never written shows
        self.runner = RecordingRunner(decoder, self.kv)
        cache = KvCacheManager(pool_sizes, tokens_per_block, reuse, policies)
        self.scheduler = Scheduler(cache, max_batch_size=32, max_num_tokens=chunk)

    def add(self, tokenized, output=(), global_id=0):
        request = EngineRequest(RequestKey(global_id, 0), tokenized, [list(output)])
        self.scheduler.add(request)
        return request

    def step(self):
        return self.scheduler.apply(self.runner.run(self.scheduler.schedule()))

    def generate(self, inputs, forced=None):
        """Returns each request's output. With `forced`, decoding is fed those tokens instead."""
        requests = [self.add(tokenized, global_id=index) for index, tokenized in enumerate(inputs)]
        outputs = [RecordedOutput() for _ in inputs]
        while not all(request.is_finished for request in requests):
            for token, logits in zip(self.step(), self.runner.last_logits, strict=True):
                index = token.key.global_id
                outputs[index].token_ids.append(token.token_id)
                outputs[index].logits.append(logits)
                outputs[index].cached_tokens = token.cached_tokens
                if forced:
                    requests[index].sequences[0].token_ids[-1] = forced[index][token.position]
        assert self.scheduler.cache.counts().in_use == 0
        return outputs


@torch.inference_mode()
def oracle_log_probs(model, prompt, output):
    """Returns a transformers model's log-probs at each position of `output`, from one pass."""
    token_ids = torch.tensor([prompt + output[:-1]])
    logits = model(token_ids, logits_to_keep=len(output), use_cache=False).logits
    return logits[0].float().log_softmax(-1)
