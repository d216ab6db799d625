"""The table of a worker's KV links, which passes each link's events to the role that uses it."""

from collections.abc import Callable

from baton.messages import JoinLink, LinkDown, LinkName, LinkUp, WorkerEvent
from context_worker.role import ContextRole
from generation_worker.role import GenerationRole
from kv_transfer.transfer_table import LinkEnd, Transfer


class LinkTable:
    """The links that a worker has, or is making.

    Links are made and watched on other threads, so an event can arrive after its link was closed,
    and even after the next link between the same two workers is up. Such events are dropped.
    """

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
        """Records that a link is being made.

        The orchestrator closes a link before it opens the next one between the same workers.
        """
        self._current.add(link)

    def on_opened(self, join_link: JoinLink) -> None:
        """Emits the sender's addresses, which the orchestrator relays to the receiver."""
        if join_link.link in self._current:
            self._emit(join_link)

    def on_made(self, link: LinkName, end: LinkEnd) -> None:
        """Gives a connected end to its role, or closes the end if its link was closed meanwhile."""
        if link in self._current:
            role, peer = self._get_role_and_peer(link)
            role.add_link(peer, end)
            self._emit(LinkUp(link))
        else:
            end.close()

    def on_transferred(self, link: LinkName, transfer: Transfer) -> None:
        if link in self._current:
            role, peer = self._get_role_and_peer(link)
            role.on_transferred(peer, transfer)

    def on_broken(self, link: LinkName) -> None:
        """Closes a link that broke or could not be made, and tells the orchestrator."""
        if link in self._current:
            self._emit(LinkDown(link))
            self.close(link)

    def close(self, link: LinkName) -> None:
        if link in self._current:
            self._current.remove(link)
            role, peer = self._get_role_and_peer(link)
            role.close_link(peer)

    def close_all(self) -> None:
        for link in list(self._current):
            self.close(link)

    def _get_role_and_peer(self, link: LinkName) -> tuple[ContextRole | GenerationRole, str]:
        if link.sender == self._name:
            return self._context, link.receiver
        return self._generation, link.sender
