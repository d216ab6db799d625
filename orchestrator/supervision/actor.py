"""A rank of a worker as a Ray actor."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray

from orchestrator.hub.weight_files import Snapshots, find_weights
from orchestrator.ipc.worker_server import WorkerServer
from orchestrator.utils.gc_tuning import reduce_gc_pauses
from worker_process.authenticated_listener import ListenerAddress
from worker_process.ranks.follower import follow
from worker_process.ranks.rank import Rank
from worker_process.settings import WorkerSettings
from worker_process.worker import Worker


class RankActor:
    def __init__(self, settings: WorkerSettings, rank: int) -> None:
        self._settings = settings
        self._rank = rank
        self._node = ray.util.get_node_ip_address()

    def __repr__(self) -> str:
        # Ray puts this before each line that the process logs
        return self._settings.name_of(self._rank)

    def prepare(self, snapshots: Snapshots) -> None:
        if folder := (engine := self._settings.engine).checkpoint:
            engine = replace(engine, checkpoint=find_weights(folder, snapshots[folder], self._node))
            if self._rank == 0 and (draft := engine.draft) and (folder := draft.checkpoint):
                found = find_weights(folder, snapshots[folder], self._node)
                engine = replace(engine, draft=draft._replace(checkpoint=found))
            self._settings = replace(self._settings, engine=engine)
        if self._rank == 0:
            self._worker = Worker(self._settings, self._node)

    def follow(self, invitation: ListenerAddress) -> None:
        """All that the other ranks do. The methods below are the leader's."""
        with reduce_gc_pauses():
            follow(Rank(self._settings, self._rank, self._node), self._rank, invitation)

    def listen(self) -> ListenerAddress:
        self._end = WorkerServer(self._node)
        return self._end.invitation

    def call(
        self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        with reduce_gc_pauses():
            return method(self._worker, *args, **kwargs)

    def serve(self) -> None:
        """Lasts as long as the worker does, so its error tells the orchestrator what happened."""
        with reduce_gc_pauses():
            self._end.serve(self._worker)
