"""Which links a worker has, and is making. News of any earlier link between the same two workers is dropped."""

from collections.abc import Callable

from baton.messages import JoinLink, LinkDown, LinkName, LinkUp, WorkerEvent
from context_worker.role import ContextRole
from generation_worker.role import GenerationRole
from kv_transfer.transfer_table import LinkEnd, Transfer


class LinkTable:
    def __init__(
        self,
        name: str,
        context: ContextRole,
        generation: GenerationRole,
        emit: Callable[[WorkerEvent], None],
    ) -> None:
        self._name = name
        self._context = context
        self._generation = generation
        self._emit = emit
        self._current: set[LinkName] = set()

    def expect(self, link: LinkName) -> None:
        """The orchestrator closes a link before it opens the next one between those workers."""
        self._current.add(link)

    def on_opened(self, invitation: JoinLink) -> None:
        if invitation.link in self._current:
            self._emit(invitation)

    def on_made(self, link: LinkName, end: LinkEnd) -> None:
        if link in self._current:
            role, peer = self._use_of(link)
            role.add_link(peer, end)
            self._emit(LinkUp(link))
        else:
            end.close()

    def on_transferred(self, link: LinkName, transfer: Transfer) -> None:
        if link in self._current:
            role, peer = self._use_of(link)
            role.on_transferred(peer, transfer)

    def on_broken(self, link: LinkName) -> None:
        if link in self._current:
            self._emit(LinkDown(link))
            self.close(link)

    def close(self, link: LinkName) -> None:
        if link in self._current:
            self._current.remove(link)
            role, peer = self._use_of(link)
            role.close_link(peer)

    def close_all(self) -> None:
        for link in list(self._current):
            self.close(link)

    def _use_of(self, link: LinkName) -> tuple[ContextRole | GenerationRole, str]:
        return (
            (self._context, link.receiver)
            if link.sender == self._name
            else (self._generation, link.sender)
        )
