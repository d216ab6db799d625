"""Exports the metrics to Prometheus.

After the prefix, a metric has vLLM's name wherever it has vLLM's meaning.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from baton.config import ClusterConfig
from orchestrator.dispatch.dispatcher import Dispatcher
from orchestrator.dispatch.routing.worker_record import WorkerRecord, WorkerState
from orchestrator.monitoring.cluster_load import ClusterLoad, measure_load
from orchestrator.monitoring.metrics import ClusterMetrics, Histogram, WorkerMetrics

_Family = type[CounterMetricFamily | GaugeMetricFamily | HistogramMetricFamily]
_Sample = tuple[_Family, str, str, Any]  # a metric's type, name, help text and value
_COUNTER = CounterMetricFamily
_GAUGE = GaugeMetricFamily
_HISTOGRAM = HistogramMetricFamily


def _cluster_samples(metrics: ClusterMetrics, load: ClusterLoad) -> list[_Sample]:
    """Lists the metrics that have one series for the whole cluster.

    vLLM's gauges must be among these, because the Kubernetes inference gateway reads only the first
    series of each.
    """
    return [
        (
            _GAUGE,
            "queue_size",
            "Requests in flight, as max_queue_size counts them",
            load.running + load.waiting,
        ),
        (_GAUGE, "num_requests_running", "Requests in a batch or in transfer", load.running),
        (
            _GAUGE,
            "num_requests_waiting",
            "Requests that wait for a worker or for blocks",
            load.waiting,
        ),
        (
            _GAUGE,
            "kv_cache_usage_perc",
            "Share of the fuller side's pools in use, from 0 to 1",
            load.kv_usage,
        ),
        (_COUNTER, "prompt_tokens", "Prompt tokens, cached or not", metrics.prompt_tokens),
        (
            _COUNTER,
            "prompt_tokens_cached",
            "Prompt tokens that did not have to be computed",
            metrics.cached_tokens,
        ),
        (_COUNTER, "generation_tokens", "Generated tokens", metrics.output_tokens),
        (_COUNTER, "kv_transfer_bytes", "KV bytes of finished transfers", metrics.transfer_bytes),
        (
            _HISTOGRAM,
            "kv_transfer_seconds",
            "From a transfer's first grant to its last block",
            metrics.transfers,
        ),
        (
            _HISTOGRAM,
            "time_to_first_token_seconds",
            "From arrival to the first token",
            metrics.first_token,
        ),
        (
            _HISTOGRAM,
            "inter_token_latency_seconds",
            "Gaps between a request's tokens",
            metrics.gaps,
        ),
        (
            _HISTOGRAM,
            "request_time_per_output_token_seconds",
            "Each request's mean gap",
            metrics.time_per_output_token,
        ),
        (_HISTOGRAM, "e2e_request_latency_seconds", "From arrival to the end", metrics.e2e_latency),
        (
            _HISTOGRAM,
            "request_queue_time_seconds",
            "From arrival to a place in a batch",
            metrics.queued,
        ),
        (
            _HISTOGRAM,
            "request_prefill_time_seconds",
            "From a place in a batch to the first token",
            metrics.prefill,
        ),
        (
            _HISTOGRAM,
            "request_decode_time_seconds",
            "From the first token to the last",
            metrics.decode,
        ),
        (_HISTOGRAM, "request_prompt_tokens", "Lengths of prompts", metrics.prompt_lengths),
        (_HISTOGRAM, "request_generation_tokens", "Lengths of answers", metrics.output_lengths),
    ]


def _worker_samples(
    worker: WorkerRecord, metrics: WorkerMetrics, is_cluster_draining: bool
) -> list[_Sample]:
    """Lists the metrics that have a series for each worker."""
    stats = worker.stats
    requests = stats.requests
    blocks = stats.kv_blocks
    host = stats.host_blocks
    takes_requests = worker.state is WorkerState.READY and not is_cluster_draining
    kv_usage = blocks.in_use / (blocks.total or 1)
    return [
        (_GAUGE, "worker_ready", "1 while the worker takes requests", takes_requests),
        (_COUNTER, "worker_restarts", "Replacements that were started", worker.restarts),
        (
            _GAUGE,
            "worker_num_requests_running",
            "Requests in the batch",
            requests.context + requests.generation,
        ),
        (
            _GAUGE,
            "worker_num_requests_waiting",
            "Requests that have no blocks yet",
            requests.queued,
        ),
        (
            _GAUGE,
            "num_requests_in_transfer",
            "Requests that hold KV for another worker or await it",
            requests.transfer,
        ),
        (
            _COUNTER,
            "num_preemptions",
            "Requests paused for lack of blocks",
            metrics.num_preemptions,
        ),
        (_GAUGE, "worker_kv_cache_usage_perc", "Share of the pool in use, from 0 to 1", kv_usage),
        (_GAUGE, "kv_cached_blocks", "Free blocks that a prompt can hit", blocks.cached),
        (
            _GAUGE,
            "kv_host_usage_ratio",
            "Share of the host tier that holds blocks",
            host.cached / (host.total or 1),
        ),
        (
            _COUNTER,
            "prefix_cache_queries",
            "Tokens looked up in the prefix cache",
            metrics.queried_tokens,
        ),
        (
            _COUNTER,
            "prefix_cache_hits",
            "Tokens found in the prefix cache, on either tier",
            metrics.hit_tokens,
        ),
        (
            _COUNTER,
            "prefill_tokens",
            "Prompt tokens that the worker computed itself",
            stats.prefill_tokens,
        ),
        (
            _COUNTER,
            "spec_decode_num_draft_tokens",
            "Draft tokens that were checked",
            stats.draft_tokens,
        ),
        (
            _COUNTER,
            "spec_decode_num_accepted_tokens",
            "Draft tokens that were right",
            stats.accepted_draft_tokens,
        ),
        (_COUNTER, "kv_sent_bytes", "KV bytes sent", stats.kv_bytes_sent),
        (_COUNTER, "kv_received_bytes", "KV bytes received", stats.kv_bytes_received),
        (_GAUGE, "host_memory_bytes", "The worker's resident memory", stats.memory.host_bytes),
        (
            _GAUGE,
            "gpu_memory_bytes",
            "GPU memory that torch holds for the worker",
            stats.memory.gpu_bytes,
        ),
        (_HISTOGRAM, "iteration_seconds", "Duration of a step", metrics.step_seconds),
        (_HISTOGRAM, "iteration_batch_size", "Sequences in a step", metrics.step_sequences),
        (_HISTOGRAM, "iteration_tokens", "Tokens in a step", metrics.step_tokens),
    ]


class ClusterCollector(Collector):
    """The collector for one scrape. Make it on the event loop; `collect` may run on any thread."""

    def __init__(
        self,
        config: ClusterConfig,
        dispatcher: Dispatcher,
        metrics: ClusterMetrics,
        model_name: str,
    ) -> None:
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._model_name = model_name
        self._prefix = config.metrics_prefix
        self._max_loras = config.max_loras
        self._load = measure_load(dispatcher)

    def collect(self) -> Iterator[Metric]:
        metrics = self._metrics
        families: dict[str, Any] = {}

        def add(sample: _Sample, **labels: str) -> None:
            kind, name, help_text, value = sample
            if name not in families:
                families[name] = kind(
                    self._prefix + name, help_text, labels=["model_name", *labels]
                )
            _add_sample(families[name].add_metric, [self._model_name, *labels.values()], value)

        def add_by_label(name: str, help_text: str, label: str, counts: Mapping[str, int]) -> None:
            for key, count in counts.items():
                add((_COUNTER, name, help_text, count), **{label: key})

        add_by_label(
            "request_success", "Requests that have ended", "finished_reason", metrics.finished
        )
        add_by_label(
            "requests_dropped",
            "Requests that were refused or cut short",
            "reason",
            metrics.dropped,
        )
        add_by_label("failovers", "Requests that started again", "cause", metrics.failovers)
        load = self._load
        for sample in _cluster_samples(metrics, load):
            add(sample)
        add(
            (_GAUGE, "cache_config_info", "The pools that hold prompts, in its labels", 1),
            block_size=str(load.block_size),
            num_gpu_blocks=str(load.num_blocks),
        )
        if self._max_loras:
            add(
                (
                    _GAUGE,
                    "lora_requests_info",
                    "The time, with the adapters in use in its labels",
                    time.time(),
                ),
                max_lora=str(self._max_loras),
                running_lora_adapters=",".join(load.running_adapters),
                waiting_lora_adapters=",".join(load.waiting_adapters),
            )
        for name, worker in self._dispatcher.workers.items():
            for sample in _worker_samples(
                worker, metrics.workers[name], self._dispatcher.is_draining
            ):
                add(sample, worker=name, role=worker.role.value)
        return iter(families.values())


def _add_sample(
    add_metric: Callable[..., None], labels: list[str], value: float | Histogram
) -> None:
    if isinstance(value, Histogram):
        bounds = [*map(floatToGoString, value.bounds), "+Inf"]
        buckets = list(zip(bounds, accumulate(value.counts.copy()), strict=True))
        add_metric(labels, buckets, value.total)
    else:
        add_metric(labels, value)
