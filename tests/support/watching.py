"""A scripted cluster, and what its dashboard is told."""

from baton import FinishReason
from baton.messages import Admitted, RequestKey, Token
from orchestrator.monitoring.dashboard.snapshot import Dashboard
from tests.support.dispatching import ScriptedCluster, requests

KEY = RequestKey(1, 0)
ADMITTED = Admitted(KEY, waited_s=0, num_tokens=2, cached_tokens=0, num_new_blocks=1)


class Watched(ScriptedCluster):
    """A `ScriptedCluster` with a dashboard, whose snapshots a test can read."""

    def __init__(self, task="generate", **settings):
        super().__init__(settings)
        self._dashboard = Dashboard(self._config, self, task)

    def status(self, *starting):
        workers = [worker.status() for worker in (*self.workers.values(), *starting)]
        return {"workers": workers, "model": "tiny", "draining": self.is_draining, "adapters": []}

    def snapshot(self, *starting):
        return self._dashboard.snapshot(self.status(*starting), self.now)

    def card(self, name):
        [card] = [card for card in self.snapshot()["workers"] if card["name"] == name]
        return card

    def verdict(self):
        shown = self.snapshot()["bottleneck"]
        return shown["level"], shown["headline"]

    def stream(self, worker, positions, attempt=0):
        """Reports a token every 1/64 s, which is within the gap limit and exact in binary."""
        for position in positions:
            self.now += 1 / 64
            self.token(worker, position, attempt=attempt)

    def finish(self, worker, position, attempt=0):
        self.report(worker, Token(RequestKey(1, attempt), 0, position, 7, FinishReason.LENGTH))

    def play(self, *steps):
        """Reports one (worker, event) a second. An int stands for the token at that position."""
        for worker, event in steps:
            self.wait(1)
            if isinstance(event, int):
                self.token(worker, event)
            else:
                self.report(worker, event)

    def spans(self):
        [row] = self.snapshot()["timeline"]
        return [
            (phase, round(start / 1000, 3), round(end / 1000, 3))
            for phase, start, end in row["spans"]
        ]

    def run_request(self, first_token_s, gaps_s):
        """Runs one whole request, with this time to its first token and these gaps."""
        [ticket] = self.submit(requests(1, max_tokens=1 + len(gaps_s)))
        for position, seconds in enumerate([first_token_s, *gaps_s]):
            self.now += seconds
            finish_reason = FinishReason.LENGTH if position == len(gaps_s) else None
            token = Token(RequestKey(ticket.global_id, 0), 0, position, 7, finish_reason)
            self.report("generation-0" if position else "context-0", token)


def streaming(**settings):
    """Returns two mixed workers, of which one has given a request 65 tokens, the last at 3 s."""
    cluster = Watched(mixed_servers={"num_instances": 2}, **settings)
    cluster.submit(requests(1, max_tokens=200))
    cluster.play(("mixed-0", ADMITTED), ("mixed-0", 0))
    cluster.stream("mixed-0", range(1, 65))
    return cluster
