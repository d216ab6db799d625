"""A dispatcher with no workers behind it: a test sets the clock and writes their reports."""

import sys
from itertools import count

from baton import load_config
from baton.messages import (
    Generate,
    LinkUp,
    OpenLink,
    Prefill,
    Received,
    Report,
    RequestKey,
    Token,
    TokenizedRequest,
    WorkerInfo,
    WorkerStats,
)
from orchestrator.dispatch.dispatcher import Dispatcher
from orchestrator.dispatch.routing.partners import partners
from orchestrator.dispatch.routing.worker_record import WorkerRecord
from orchestrator.monitoring.recorder import Recorder
from tests.support.pipeline import new_request


def requests(number, prompt=(1, 2), max_tokens=4, **options):
    return [
        new_request(TokenizedRequest(list(prompt), max_tokens), **options) for _ in range(number)
    ]


class ScriptedCluster(Dispatcher):
    """If it `is_linked`, all partners begin with a link of epoch 0."""

    def __init__(self, settings=None, max_seq_lens=None, is_linked=True):
        self.now = 0.0
        config = load_config(settings or {})
        limits = max_seq_lens or {}
        records = [
            WorkerRecord(name, role, WorkerInfo(max_seq_len=limits.get(name, sys.maxsize)))
            for name, role, _ in config.workers()
        ]
        super().__init__(config, records, count(1), lambda: self.now, Recorder(config))
        for pair in (
            partners([(each, each.role) for each in records], config.max_links) if is_linked else ()
        ):
            self._links.want(*pair, global_id=0)
            self._links.release(*pair, global_id=0)
            self.make_links()

    def make_links(self):
        """Takes the decisions, and has both ends confirm each link that is asked for. Gives their names."""
        made = []
        while opened := [each.link for _, each in self.sent(OpenLink)]:
            made += opened
            for link in opened:
                self.report(link.sender, LinkUp(link))
                self.report(link.receiver, LinkUp(link))
        return made

    def report(self, worker, *events):
        """With the stats of a worker that has handled every task, and holds nothing."""
        self.on_report(
            worker,
            Report(list(events), WorkerStats(commands_handled=self.workers[worker].commands_sent)),
        )

    def token(self, worker, position, global_id=1, attempt=0):
        self.report(worker, Token(RequestKey(global_id, attempt), 0, position, 10 + position))

    def acknowledge(self):
        """The workers confirm every task that has been sent since the last look. Gives those tasks' keys."""
        tasks = self.sent(Prefill, Generate)
        for worker, each in tasks:
            self.report(worker, Received(each.key))
        return [each.key for _, each in tasks]

    def replace(self, worker):
        self.on_worker_replaced(worker, self.workers[worker].process)

    def wait(self, seconds):
        self.now += seconds
        self.check_deadlines()

    def sent(self, *kinds):
        """Takes the decisions, and gives each worker and command of these kinds."""
        commands = self.take_decisions().commands
        return [
            (name, each)
            for name, batch in commands.items()
            for each in batch
            if isinstance(each, kinds)
        ]
