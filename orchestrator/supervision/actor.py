"""The Ray actor that hosts one rank of a worker. RayWorker creates the actors and calls them."""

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
    """One rank's process. The leader's holds the Worker, and a follower's only runs `follow`."""

    def __init__(self, settings: WorkerSettings, rank: int) -> None:
        self._settings = settings
        self._rank = rank
        self._node = ray.util.get_node_ip_address()

    def __repr__(self) -> str:
        # Ray puts this before each line that the process logs.
        return self._settings.rank_name(self._rank)

    def prepare(self, snapshots: Snapshots) -> None:
        """Finds or downloads the weights on this node. On the leader it also makes the Worker."""
        is_leader = self._rank == 0
        engine = self._settings.engine
        if engine.checkpoint:
            folder = find_weights(engine.checkpoint, snapshots[engine.checkpoint], self._node)
            engine = replace(engine, checkpoint=folder)
            draft = engine.draft
            if is_leader and draft and draft.checkpoint:
                folder = find_weights(draft.checkpoint, snapshots[draft.checkpoint], self._node)
                engine = replace(engine, draft=draft._replace(checkpoint=folder))
            self._settings = replace(self._settings, engine=engine)
        if is_leader:
            self._worker = Worker(self._settings, self._node)

    def follow(self, leader_address: ListenerAddress) -> None:
        """Runs a follower until its leader has gone. The methods below are for the leader."""
        with reduce_gc_pauses():
            rank = Rank(self._settings, self._rank, self._node)
            follow(rank, self._rank, leader_address)

    def listen(self) -> ListenerAddress:
        """Opens the port for the orchestrator's direct connection, and returns its address."""
        self._server = WorkerServer(self._node)
        return self._server.address

    def call_worker(
        self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Calls a method of the Worker. `RayWorker.call` is the typed way to this."""
        with reduce_gc_pauses():
            return method(self._worker, *args, **kwargs)

    def serve(self) -> None:
        """Serves for as long as the worker lives, so its error tells the orchestrator the cause."""
        with reduce_gc_pauses():
            self._server.serve(self._worker)
