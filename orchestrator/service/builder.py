"""Puts a service together from a model and the workers that have started."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence

from baton.config import ClusterConfig
from baton.messages import Command, WorkerInfo
from orchestrator.dispatch.dispatcher import Dispatcher
from orchestrator.dispatch.routing.worker_record import WorkerRecord
from orchestrator.inputs.input_processor import InputProcessor
from orchestrator.inputs.limits import InputLimits
from orchestrator.model.files import ModelFiles
from orchestrator.monitoring.recorder import Recorder, Trace
from orchestrator.service.service import Service
from worker_process.settings import WorkerSettings, answer_alike

log = logging.getLogger("baton")


def build_service(
    config: ClusterConfig,
    model: ModelFiles,
    started: Sequence[WorkerInfo],
    send: Callable[[str, list[Command]], None],
    trace: Trace | None = None,
) -> Service:
    records = [
        WorkerRecord(name, role, each)
        for (name, role, _), each in zip(config.workers(), started, strict=True)
    ]
    recorder = Recorder(config)
    recorder.trace = trace
    dispatcher = Dispatcher(config, records, _global_ids(), time.monotonic, recorder)
    return Service(config, build_input_processor(config, model, records), dispatcher, send)


def build_input_processor(
    config: ClusterConfig, model: ModelFiles, records: Sequence[WorkerRecord]
) -> InputProcessor:
    limits = InputLimits(
        vocab_size=model.spec.vocab_size,
        hidden_size=model.spec.hidden_size,
        num_positions=model.spec.max_positions,
        prompt_limit=min(record.process.max_seq_len for record in records),
        generators=[record.process for record in records if record.role.generates],
        max_beam_width=min(worker.max_beam_width for _, _, worker in config.workers()),
        post_processors=frozenset(
            config.logits_post_processors | config.batched_logits_post_processors
        ),
        block_sizes=frozenset(record.process.tokens_per_block for record in records),
        kind=model.spec.kind,
        takes_images=model.images is not None,
    )
    return InputProcessor(
        tokenizer=model.tokenizer,
        compiler=model.compiler,
        trials=model.grammar_trials,
        end_ids=model.generation.end_ids,
        sampling_defaults=model.generation.sampling,
        model_bad_words=model.generation.bad_words,
        with_model_defaults=model.generation.applied_to,
        limits=limits,
        adapters=model.adapters,
        images=model.images,
        encoder=model.encoder,
        texts=model.texts,
    )


def _global_ids() -> Iterator[int]:
    """Microseconds since 1970: unique across restarts, and small enough for a JSON number."""
    global_id = 0
    while True:
        yield (global_id := max(global_id + 1, time.time_ns() // 1000))


def log_promise(settings: Sequence[WorkerSettings], service: Service) -> None:
    promise = (
        "an answer is the same, bit for bit, whatever the layout and the load"
        if answer_alike(settings)
        else "an answer can vary, because deterministic is off or the workers' dtypes or tensor sizes differ"
    )
    log.info(
        "Up to %d tokens a sequence, in %s; %s",
        service.max_seq_len,
        settings[0].engine.dtype,
        promise,
    )
