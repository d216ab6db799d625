"""Exports each request that has ended as an OpenTelemetry trace, with a span for each phase."""

from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton.proxies import proxy_options
from orchestrator.dispatch.request_state import RequestState
from orchestrator.monitoring.summary import has_failed

_EXPORT_TIMEOUT_S = 3  # stopping waits for the last export


class Tracer:
    """The exporter of request traces, over OTLP.

    It makes the spans from the timeline at the end, so a running request pays nothing for them.
    """

    def __init__(self, endpoint: str, model_name: str) -> None:
        resource = Resource.create({SERVICE_NAME: "baton"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        url = urlsplit(endpoint)
        options: Any = tuple(proxy_options(url.netloc, has_tls=url.scheme == "https"))
        exporter = OTLPSpanExporter(endpoint, timeout=_EXPORT_TIMEOUT_S, channel_options=options)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("baton")
        self._model_name = model_name

    def close(self) -> None:
        self._provider.shutdown()

    def trace(self, req_state: RequestState, ending: str, now: float) -> None:
        """Exports one request that has ended. The Recorder calls this."""
        timeline = req_state.timeline
        usage = req_state.usage()
        arrival = req_state.timeline.arrival

        def to_unix_ns(timestamp: float) -> int:
            return round(1e9 * arrival.unix_time) + round(1e9 * (timestamp - arrival.at))

        parent = TraceContextTextMapPropagator().extract({"traceparent": arrival.trace_parent})
        attributes = {
            "baton.global_id": req_state.key.global_id,
            "baton.cached_tokens": usage.cached_tokens,
            "baton.kv_bytes_moved": usage.kv_bytes_moved,
            "gen_ai.request.model": self._model_name,
            "gen_ai.response.finish_reasons": [ending],
            "gen_ai.usage.input_tokens": usage.prompt_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
        }
        root = self._tracer.start_span(
            "request", parent, trace.SpanKind.SERVER, start_time=to_unix_ns(arrival.at)
        )
        root.set_attributes(attributes)  # type: ignore[arg-type]
        for timestamp, details in timeline.failovers:
            root.add_event("failover", {"baton.cause": details}, to_unix_ns(timestamp))
        if has_failed(req_state, ending, now):
            root.set_status(trace.StatusCode.ERROR)
        decodes_from = timeline.first_token if timeline.last_position else None
        phases = {
            "queue": (arrival.at, timeline.first_scheduled, usage.context_worker),
            "prefill": (timeline.first_scheduled, timeline.first_token, usage.context_worker),
            "transfer": (timeline.transfer_start, timeline.transfer_end, usage.generation_worker),
            "decode": (decodes_from, timeline.last_token, usage.generation_worker),
        }
        for name, (start, end, worker) in phases.items():
            if start is not None:
                span = self._tracer.start_span(
                    name, trace.set_span_in_context(root), start_time=to_unix_ns(start)
                )
                span.set_attributes(
                    {"baton.global_id": req_state.key.global_id, "baton.worker": worker}
                )
                span.end(to_unix_ns(now if end is None else end))
        root.end(to_unix_ns(now))
