"""Sends requests through a layout in the simulator, and keeps their timelines as `baton bench` would."""

import sys
from collections.abc import Sequence
from typing import Any

from baton.config_file import load_config
from baton.messages import Token, TokenizedRequest, WorkerReport
from baton.request import Request
from orchestrator.cli.bench.timing import RequestTiming
from orchestrator.cli.bench.workload import RandomPrompts, RequestShape
from orchestrator.cli.plan.layout import ClusterLayout
from orchestrator.cli.plan.profile import Profile
from orchestrator.cli.plan.timed_hardware import TimedHardware
from orchestrator.outputs.factory import build_new_request
from orchestrator.simulator.clock import Clock
from orchestrator.simulator.cluster import ClusterHooks, SimulatedCluster

_NO_QUEUE_LIMITS = {"max_queue_size": sys.maxsize, "max_queue_tokens": sys.maxsize}
_REQUEST = Request()


class Replay:
    """Run its `clock`. A request that is too long for the workers keeps its timeline's failure."""

    def __init__(
        self,
        profile: Profile,
        layout: ClusterLayout,
        shapes: Sequence[RequestShape],
        **settings: Any,
    ) -> None:
        reuses = {
            "kv_cache_config": {"enable_block_reuse": any(each.prefix_ids for each in shapes)}
        }
        config = load_config(layout.settings(profile.device) | _NO_QUEUE_LIMITS | reuses | settings)
        of_role = {side.role: side.costs for side in layout.pools}
        costs = {name: of_role[role] for name, role, _ in config.workers()}
        self.clock = Clock()
        hooks = ClusterHooks()
        hooks.reported.add(self._on_report)
        hardware = TimedHardware(profile, config, costs, self.clock)
        self.cluster = SimulatedCluster(config, hardware, self.clock, hooks, encodes=False)
        self.timelines: list[RequestTiming] = []
        self._by_id: dict[int, RequestTiming] = {}
        self._prompts = RandomPrompts(seed=0)
        self._max_seq_len = min(each.engine.max_seq_len for each in self.cluster.workers.values())
        for shape in shapes:
            self.clock.at(shape.arrival_s + hardware.front_end_s(), self._send, shape)

    def _send(self, shape: RequestShape) -> None:
        self.timelines.append(
            timeline := RequestTiming(shape, sent_at=shape.arrival_s, ended_at=self.clock.now)
        )
        if shape.input_tokens + shape.output_tokens <= self._max_seq_len:
            tokenized = TokenizedRequest(self._prompts.generate(shape), shape.output_tokens)
            global_id = self.cluster.submit(build_new_request(_REQUEST, tokenized))
            assert global_id
            self._by_id[global_id] = timeline
            timeline.failure = None

    def _on_report(self, worker_name: str, report: WorkerReport) -> None:
        now = self.clock.now
        for event in report.events:
            if (
                type(event) is Token
                and event.position == (timeline := self._by_id[event.key.global_id]).output_tokens
            ):
                timeline.token_times.append(now)
                timeline.output_tokens = event.position + 1
                timeline.ended_at = now
