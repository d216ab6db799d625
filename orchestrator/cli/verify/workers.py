"""The workers that are being verified, and the order in which their pairs take turns."""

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
    """A worker that has started, and does not serve yet."""

    async def examine(
        self, step: LinkTesterMethod[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Calls its Examiner. Raises a BatonError that names the worker if that is lost."""

    async def serve(self, on_report: Callable[[WorkerReport], None]) -> str:
        """Returns once it has died, with the cause."""

    def send(self, commands: list[WorkerCommand]) -> None: ...


@dataclass(eq=False)
class WorkerUnderTest:
    settings: WorkerSettings
    process: WorkerInfo
    handle: WorkerHandle
    inventories: list[Inventory] = field(default_factory=list)  # of each rank
    loss: str = ""  # how it was lost, if it was

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(rank.node for rank in self.process.ranks))

    async def examine(
        self, step: LinkTesterMethod[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        if self.loss:
            raise UnavailableError(self.loss)
        try:
            return await self.handle.examine(step, *args, **kwargs)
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
        return all(rank.has_rdma for end in self.ends for rank in end.process.ranks)

    @property
    def nodes(self) -> str:
        return " -> ".join(dict.fromkeys(",".join(end.nodes) for end in self.ends))


def in_rounds(pairs: Sequence[WorkerPair]) -> list[list[WorkerPair]]:
    """No worker is in two pairs of a round, so the rounds number fewer than twice the most pairs that one is in."""
    rounds: list[tuple[list[WorkerPair], set[WorkerUnderTest]]] = []
    for pair in pairs:
        if (free := next((each for each in rounds if each[1].isdisjoint(pair.ends)), None)) is None:
            rounds.append(free := ([], set()))
        free[0].append(pair)
        free[1].update(pair.ends)
    return [members for members, _ in rounds]
