"""A dispatcher with no workers behind it: a test sets the clock and writes their reports."""

import sys
from itertools import count

from baton import load_config
from baton.messages import (
    Generate,
    LinkUp,
    OpenLink,
    Prefill,
    RequestKey,
    RequestReceived,
    Token,
    TokenizedRequest,
    WorkerInfo,
    WorkerReport,
    WorkerStats,
)
from orchestrator.dispatch.dispatcher import Dispatcher
from orchestrator.dispatch.routing.partners import choose_link_partners
from orchestrator.dispatch.routing.worker_record import WorkerRecord
from orchestrator.monitoring.recorder import Recorder
from tests.support.pipeline import new_request


def requests(number, prompt=(1, 2), max_tokens=4, **options):
    return [
        new_request(TokenizedRequest(list(prompt), max_tokens), **options) for _ in range(number)
    ]


class ScriptedCluster(Dispatcher):
    """A dispatcher that a test drives. If `is_linked`, all partners begin with their links up."""

    def __init__(self, settings=None, max_seq_lens=None, is_linked=True):
        self.now = 0.0
        config = load_config(settings or {})
        limits = max_seq_lens or {}
        records = [
            WorkerRecord(name, role, WorkerInfo(max_seq_len=limits.get(name, sys.maxsize)))
            for name, role, _ in config.workers()
        ]
        super().__init__(config, records, count(1), lambda: self.now, Recorder(config))
        if not is_linked:
            return
        with_roles = [(record, record.role) for record in records]
        for sender, receiver in choose_link_partners(with_roles, config.max_links):
            self._links.acquire(sender, receiver, global_id=0)
            self._links.release(sender, receiver, global_id=0)
            self.make_links()

    def make_links(self):
        """Takes the decisions, has both ends confirm each link asked for, and returns the links."""
        made = []
        while opened := [command.link for _, command in self.sent(OpenLink)]:
            made += opened
            for link in opened:
                self.report(link.sender, LinkUp(link))
                self.report(link.receiver, LinkUp(link))
        return made

    def report(self, worker, *events):
        """Reports events, with the stats of a worker that is up to date and holds nothing."""
        stats = WorkerStats(commands_handled=self.workers[worker].commands_sent)
        self.on_report(worker, WorkerReport(list(events), stats))

    def token(self, worker, position, global_id=1, attempt=0):
        self.report(worker, Token(RequestKey(global_id, attempt), 0, position, 10 + position))

    def acknowledge(self):
        """Takes the decisions, has the workers confirm each request sent, and returns the keys."""
        commands = self.sent(Prefill, Generate)
        for worker, command in commands:
            self.report(worker, RequestReceived(command.key))
        return [command.key for _, command in commands]

    def replace(self, worker):
        self.on_worker_replaced(worker, self.workers[worker].info)

    def wait(self, seconds):
        self.now += seconds
        self.check_deadlines()

    def sent(self, *kinds):
        """Takes the decisions, and returns each command of these kinds with its worker's name."""
        commands = self.take_decisions().commands
        return [
            (name, command)
            for name, batch in commands.items()
            for command in batch
            if isinstance(command, kinds)
        ]
