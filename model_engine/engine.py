"""Builds an engine in two stages: the model first, then a pool in the memory that is left."""

import operator
import time
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

import psutil
import torch

from baton.config import SpeculativeConfig
from baton.errors import ConfigError
from baton.messages import MemoryUsage
from model_engine.config.engine_settings import EngineSettings
from model_engine.config.head_specs import MEDUSA_FILE, HeadSpec
from model_engine.config.model_spec import ModelSpec
from model_engine.distributed.communicator import ALONE, Communicator
from model_engine.free_memory import return_free_memory
from model_engine.kernels.interface import Kernels, LoraRoom
from model_engine.kernels.select import kernels_for
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.kv_cache.slices import kv_format_of
from model_engine.kv_cache.sliding_window import window_policies_of
from model_engine.kv_cache.tensors import KvLayout, KvTensors
from model_engine.layers.debug_tensors import DebugTensorRecorder
from model_engine.loader.checkpoint import Checkpoint, Weights, random_weights
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.bert import Bert
from model_engine.models.decoder import Decoder, LanguageModel
from model_engine.models.hidden_states import FeatureDecoder
from model_engine.models.seq2seq import CrossDecoder, Seq2SeqArchitecture
from model_engine.models.t5 import T5
from model_engine.models.whisper import Whisper
from model_engine.multimodal.encoder_loader import WithTower, prepare_tower
from model_engine.quantization.scaled_weight import FP8
from model_engine.runner.model_runner import ModelRunner
from model_engine.runner.warm_up import warm_up
from model_engine.sampling.logits_processors import PostProcessors
from model_engine.scheduler.scheduler import Scheduler
from model_engine.scheduler.token_budget import Chunking
from model_engine.spec_decode.draft_model import DraftModelProposer
from model_engine.spec_decode.head_loader import LoadedHeads
from model_engine.spec_decode.lookahead import LookaheadProposer
from model_engine.spec_decode.prompt_lookup import PromptLookupProposer
from model_engine.spec_decode.proposer import Proposer
from model_engine.spec_decode.runners import TargetAndDraftRunner, time_steps
from model_engine.spec_decode.speculator import Speculator, most_drawing_rows
from model_engine.step_plan import StepRunner
from model_engine.structured_outputs.grammar import GrammarCompiler
from model_engine.structured_outputs.grammar_manager import GrammarManager

# the CUDA modules need Triton, which a machine with no GPU may lack, so they are imported late
if TYPE_CHECKING:
    from model_engine.runner.cuda_model_runner import CudaModelRunner

Model = TypeVar("Model", bound=LanguageModel | Bert)

_DIALECTS: dict[str, Callable[[WeightLoader], Seq2SeqArchitecture]] = {
    "text_to_text": T5,
    "speech_to_text": Whisper,
}


class PoolRunner(StepRunner, Protocol):
    kv: KvTensors


class LoadedModel:
    """One rank's part. A worker's ranks must make their runners together, because each runs steps as it warms up."""

    _chunking: Chunking | None = None  # if the model has a say

    def __init__(
        self,
        settings: EngineSettings,
        communicator: Communicator = ALONE,
        kernels: Kernels | None = None,
    ) -> None:
        self._settings = settings
        self._num_stages = communicator.shard.num_stages
        self._post_processors = PostProcessors(
            settings.post_processors, settings.batched_post_processors
        )
        self.guides = (
            GrammarManager(GrammarCompiler(settings.vocabulary)) if settings.vocabulary else None
        )
        self.device = torch.device(settings.device)
        dtype = getattr(torch, settings.dtype)
        kv_dtype = FP8 if settings.kv_cache.dtype == "fp8" else dtype
        self.layout = KvLayout(
            communicator.shard.local_spec(settings.spec),
            kv_dtype,
            settings.kv_cache.tokens_per_block,
        )
        self.kv_format = kv_format_of(replace(self.layout, spec=settings.spec), communicator.shard)
        limits = settings.max_batch_size, settings.max_num_tokens
        self._guesses_trees = bool(settings.speculation and settings.speculation.guesses_trees)
        self._most_rows = most_drawing_rows(settings.max_batch_size)
        self._window_policies = window_policies_of(
            settings.spec.windows, settings.kv_cache.tokens_per_block, *limits
        )
        if self.device.type == "cpu":
            torch.set_num_threads(1)  # the kernels have threads of their own
        self.kernels = kernels = kernels or kernels_for(
            self.device, dtype, settings.deterministic, settings.threads
        )
        self.on_progress: Callable[[], None] = lambda: None  # within a long step
        self._with_tower: WithTower = lambda runner, kv: runner
        self._draft: LoadedModel | None = None
        self._heads: LoadedHeads | None = None
        self._draft_runner: StepRunner | None = None
        try:
            self._load(self._weights_in(settings.checkpoint), kernels, communicator)
            if settings.draft:
                self._load_draft(*settings.draft)
            self._profile_run()
        except torch.OutOfMemoryError as error:
            raise ConfigError(f"the model does not fit the GPU: {error}") from error
        return_free_memory()  # the copies that packing made are a third of a small model's size

    def free_memory(self) -> tuple[str, int]:
        """A name for the memory that the pool will come from, unique on this machine, and its free bytes."""
        if self.device.type == "cpu":
            return "host", psutil.virtual_memory().available
        return str(torch.cuda.get_device_properties(self.device).uuid), torch.cuda.mem_get_info(
            self.device
        )[0]

    def memory_in_use(self) -> MemoryUsage:
        on_gpu = torch.cuda.memory_reserved(self.device) if self.device.type == "cuda" else 0
        return MemoryUsage(psutil.Process().memory_info().rss, on_gpu)

    def count_blocks(self, free_bytes: int) -> int:
        """`free_bytes` is this rank's part of the free memory. Gives those of the widest cache group."""
        config = self._settings.kv_cache
        room = int(free_bytes * config.free_gpu_memory_fraction)
        num_blocks = bisect_right(range(1, room), room, key=self._pool_bytes)
        if config.max_tokens is not None:
            num_blocks = min(num_blocks, config.max_tokens // config.tokens_per_block)
        if num_blocks * config.tokens_per_block < 2:
            raise ConfigError(
                f"no memory is left for KV blocks: {max(free_bytes, 0) >> 20} MiB are free after weights and links, "
                f"and free_gpu_memory_fraction is {config.free_gpu_memory_fraction}"
            )
        return num_blocks

    def build_runner(self, num_blocks: int) -> PoolRunner:
        del self._profile_runner
        torch.cuda.empty_cache()
        sizes = self.pool_sizes(num_blocks)
        runner = self._cpu_runner(sizes) if self.device.type == "cpu" else self._cuda_runner(sizes)
        if self._settings.speculation:
            self._costs = time_steps(
                runner, self.layout, min(self._most_rows, self._settings.max_num_tokens)
            )
        if self._draft:
            self._draft_runner = self._draft.build_runner(num_blocks)
        if self._heads:
            self._draft_runner = self._heads.build_runner(runner.kv)
        self.taps.clear()
        return runner

    def leading_runner(self, runner: StepRunner, kv: KvTensors) -> StepRunner:
        """Adds what only the leader runs: a tower, and a draft model or heads."""
        runner = self._with_tower(runner, kv)
        return TargetAndDraftRunner(runner, self._draft_runner) if self._draft_runner else runner

    def build_scheduler(self, num_blocks: int, num_host_blocks: int = 0) -> Scheduler:
        settings = self._settings
        config = self._settings.kv_cache
        cache = KvCacheManager(
            num_blocks,
            config.tokens_per_block,
            config.enable_block_reuse,
            self._window_policies,
            num_host_blocks=num_host_blocks,
            offload_min_priority=config.secondary_offload_min_priority,
            clock=time.monotonic,
        )
        # In a pipeline, a token is drawn on another device than the one that needs it next.
        overlap_scheduling = self.device.type == "cuda" and self._num_stages == 1
        return Scheduler(
            cache,
            settings.max_batch_size,
            settings.max_num_tokens,
            overlap_scheduling,
            settings.scheduler,
            self.guides,
            self._num_stages,
            self._speculator(cache),
            settings.max_loras,
            self._chunking,
        )

    def pool_sizes(self, num_blocks: int) -> list[int]:
        return [window_policy.pool_size(num_blocks) for window_policy in self._window_policies]

    def _load(self, weights: Weights, kernels: Kernels, communicator: Communicator) -> None:
        settings = self._settings
        spec = self._settings.spec
        lora_room = LoraRoom(settings.max_loras, settings.max_lora_rank)
        new_decoder = FeatureDecoder if spec.num_extra_layers else Decoder
        self.decoder: LanguageModel = self._adopt(
            CrossDecoder(_DIALECTS[spec.kind](WeightLoader(spec, weights, kernels)))
            if spec.encoder
            else new_decoder(spec, weights, kernels, communicator, lora_room, settings.device_share)
        )
        self._with_tower = prepare_tower(
            settings, self.decoder, weights, self.layout, lambda: self.on_progress()
        )

    def _load_draft(self, spec: ModelSpec | HeadSpec, checkpoint: Path | None) -> None:
        if isinstance(spec, ModelSpec):
            self._draft = LoadedModel(
                self._settings.of_draft(spec, checkpoint), kernels=self.kernels
            )
        else:
            assert isinstance(self.decoder, FeatureDecoder)
            self._heads = LoadedHeads(
                self._settings, spec, self._weights_in(checkpoint, MEDUSA_FILE), self.decoder
            )

    def _profile_run(self) -> None:
        """Runs the largest steps over a tiny pool, so that the real one is sized from the memory that they leave.

        It comes after all the weights, which would otherwise be put in the memory that torch keeps for those steps.
        """
        self._profile_runner = (
            self._cpu_runner(1) if self.device.type == "cpu" else self._checked_cuda_runner()
        )
        if self.device.type == "cuda":
            # which warms the tower up
            self._with_tower(self._profile_runner, self._profile_runner.kv)
            if self._heads:
                self._heads.build_runner(KvTensors(self.layout, 1, self.device))

    def _weights_in(self, folder: Path | None, other_file: str | None = None) -> Weights:
        return (
            Checkpoint(folder, other_file)
            if folder
            else partial(random_weights, device=self.device)
        )

    def _adopt(self, model: Model) -> Model:
        if debug := self._settings.debug:
            model.taps = DebugTensorRecorder.checked(debug, model.tap_names)
        self.taps = model.taps
        self.checksums = model.checksums
        return model

    def _pool_bytes(self, num_blocks: int) -> int:
        own = sum(map(operator.mul, self.pool_sizes(num_blocks), self.layout.block_bytes))
        return own + self._draft._pool_bytes(num_blocks) if self._draft else own

    def _speculator(self, cache: KvCacheManager) -> Speculator | None:
        if (config := self._settings.speculation) is None:
            return None
        costs = self._costs if config.adaptive else None
        return Speculator(cache, self._settings.max_batch_size, self._drafter(config, cache), costs)

    def _drafter(self, config: SpeculativeConfig, cache: KvCacheManager) -> Proposer:
        vocab_size = self._settings.spec.vocab_size
        draft = self._draft
        if self._heads:
            return self._heads.build_drafter(cache)
        if draft is None:
            return (LookaheadProposer if config.guesses_trees else PromptLookupProposer)(
                config, vocab_size
            )
        own_cache = KvCacheManager(
            cache.num_blocks, cache.tokens_per_block, cache.reuses_blocks, draft._window_policies
        )
        spec = draft.layout.spec
        limits = min(vocab_size, spec.vocab_size), spec.max_positions, self._settings.max_num_tokens
        return DraftModelProposer(config, own_cache, draft._costs, self._costs, *limits)

    def _checked_cuda_runner(self) -> "CudaModelRunner":
        from model_engine.runner import cuda_self_check
        from model_engine.runner.cuda_model_runner import SCORED_ROWS

        cuda_self_check.require_agreement_with_pytorch(self.layout, self.kernels)
        cuda_self_check.require_agreement_with_host_sampler(
            self.layout.spec.vocab_size, self.device
        )
        cuda_self_check.require_exact_block_copies(self.layout, self.device)
        if self.layout.spec.encoder or self._guesses_trees:
            cuda_self_check.require_right_encoders_and_trees(self.layout, self.kernels)
        if self.layout.spec.experts or self.layout.spec.quantization:
            cuda_self_check.require_right_experts_and_fp8(self.layout, self.kernels)
        if self._settings.max_loras:
            cuda_self_check.require_right_adapters(self.layout, self.kernels)
        torch.cuda.empty_cache()  # of those checks, and of the weights' copies on their way in
        runner = self._cuda_runner(-(-cuda_self_check.PROBE_TOKENS // self.layout.tokens_per_block))
        if self._settings.deterministic:
            max_num_tokens = self._settings.max_num_tokens
            max_logit_rows = min(max(self._most_rows, SCORED_ROWS), max_num_tokens)
            cuda_self_check.require_batch_invariance(runner, max_num_tokens, max_logit_rows)
        return runner

    def _cuda_runner(self, num_blocks: int | list[int]) -> "CudaModelRunner":
        from model_engine.runner.cuda_graphs import graph_shapes
        from model_engine.runner.cuda_model_runner import CudaModelRunner

        limits = self._most_rows, self._settings.max_num_tokens
        shapes = (
            []
            if self.taps.names
            else graph_shapes(*limits, self.layout.tokens_per_block, self._guesses_trees)
        )
        try:
            kv = KvTensors(self.layout, num_blocks, self.device)
            runner = CudaModelRunner(self.decoder, kv, shapes, self._post_processors)
            warm_up(runner, kv, *limits)
        except torch.OutOfMemoryError as error:
            raise ConfigError(
                f"the largest step and {num_blocks} KV blocks do not fit the GPU: {error}"
            ) from error
        # links have streams of their own, and may write to any block next
        torch.cuda.current_stream().synchronize()
        return runner

    def _cpu_runner(self, num_blocks: int | list[int]) -> ModelRunner:
        runner = ModelRunner(
            self.decoder, KvTensors(self.layout, num_blocks, self.device), self._post_processors
        )
        # one set of kernels serves every size
        warm_up(runner, runner.kv, max_batch_size=1, max_num_tokens=1)
        return runner
