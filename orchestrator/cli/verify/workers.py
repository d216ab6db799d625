"""The workers that are being verified, their pairs, and the order in which pairs are checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, ParamSpec, Protocol, TypeVar

from baton.errors import BatonError, UnavailableError
from baton.messages import WorkerCommand, WorkerInfo, WorkerReport
from worker_process.link_tester import LinkTesterMethod
from worker_process.ranks.inventory import Inventory
from worker_process.settings import WorkerSettings

P = ParamSpec("P")
T = TypeVar("T")


class WorkerHandle(Protocol):
    """What the checks need of a RayWorker that has started, and does not serve yet."""

    async def call_link_tester(
        self, step: LinkTesterMethod[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Runs a step of the link test. Raises a BatonError that names the worker if it is lost."""

    def start_serving(self, on_report: Callable[[WorkerReport], None]) -> None: ...

    async def wait_for_death(self) -> str:
        """Returns once the worker has died, with the cause."""

    def send(self, commands: list[WorkerCommand]) -> None: ...


@dataclass(eq=False)
class WorkerUnderTest:
    """A started worker, with what the checks have learnt of it."""

    settings: WorkerSettings
    info: WorkerInfo
    handle: WorkerHandle
    inventories: list[Inventory] = field(default_factory=list)  # one for each rank
    loss: str = ""  # how it was lost, if it was

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(rank.node for rank in self.info.ranks))

    async def call_link_tester(
        self, step: LinkTesterMethod[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Runs a step of the link test, and remembers if the worker is lost."""
        if self.loss:
            raise UnavailableError(self.loss)
        try:
            return await self.handle.call_link_tester(step, *args, **kwargs)
        except BatonError as error:
            self.loss = str(error)
            raise


class WorkerPair(NamedTuple):
    """The ends of a link, or a worker that has none and the one that it is compared with."""

    first: WorkerUnderTest
    second: WorkerUnderTest
    is_link: bool = True

    def __str__(self) -> str:
        return f"{self.first.name} {'->' if self.is_link else 'against'} {self.second.name}"

    @property
    def ends(self) -> tuple[WorkerUnderTest, WorkerUnderTest]:
        return self.first, self.second

    @property
    def loss(self) -> str:
        return self.first.loss or self.second.loss

    @property
    def crosses_nodes(self) -> bool:
        return len({*self.first.nodes, *self.second.nodes}) > 1

    @property
    def has_rdma(self) -> bool:
        return all(rank.has_rdma for end in self.ends for rank in end.info.ranks)

    @property
    def nodes(self) -> str:
        return " -> ".join(dict.fromkeys(",".join(end.nodes) for end in self.ends))


def group_into_rounds(pairs: Sequence[WorkerPair]) -> list[list[WorkerPair]]:
    """Groups the pairs into rounds, in which no worker is in two pairs.

    Each pair takes the first round that it can, so there are fewer than twice as many rounds as the
    busiest worker has pairs.
    """
    rounds: list[tuple[list[WorkerPair], set[WorkerUnderTest]]] = []
    for pair in pairs:
        for round_pairs, busy_workers in rounds:
            if busy_workers.isdisjoint(pair.ends):
                round_pairs.append(pair)
                busy_workers.update(pair.ends)
                break
        else:
            rounds.append(([pair], set(pair.ends)))
    return [round_pairs for round_pairs, _ in rounds]
