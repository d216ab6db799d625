"""A request's way through a generation worker: queued for blocks, receiving, then decoding.

KV is only a cache. Whatever goes wrong with a transfer, the remedy is to compute the prompt here.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from baton.messages import Event, Failed, Generate, Grant, Landed, Offer, Piece, Pull, Release, RequestKey, Token
from kv_transfer.ledger import Ledger, LinkEnd, Transfer
from kv_transfer.plan import TransferPlanner
from model_engine.request import EngineRequest
from model_engine.scheduler import Scheduler


@dataclass
class _Receiving:
    request: EngineRequest
    pieces: list[Piece]
    transfers: list[Transfer] = field(default_factory=list)  # one for each piece granted so far


class GenerationRole:
    def __init__(
        self,
        name: str,
        scheduler: Scheduler,
        planner: TransferPlanner,
        emit: Callable[[Event], None],
        clock: Callable[[], float],
    ) -> None:
        self.kv_bytes_received = 0
        self.ledgers: dict[str, Ledger[_Receiving]] = {}
        self._name, self._scheduler, self._planner, self._emit, self._clock = name, scheduler, planner, emit, clock
        self._requests: dict[RequestKey, EngineRequest] = {}
        self._queued: dict[RequestKey, str] = {}  # each one's source, oldest first
        self._last_progress: dict[str, float] = {}  # by source

    def add_link(self, peer: str, link: LinkEnd) -> None:
        self.ledgers[peer] = Ledger(link)

    def generate(self, command: Generate) -> None:
        self._requests[command.key] = request = EngineRequest(command.key, command.task, command.outputs)
        if command.source is None:
            self._scheduler.add(request)
        else:
            self._queued[command.key] = command.source

    def reserve_queued(self) -> None:
        """Asks for KV only once its destination exists."""
        while self._queued:
            key, source = next(iter(self._queued.items()))
            if not self._scheduler.reserve(self._requests[key]):
                return
            del self._queued[key]
            self._pull(self._requests[key], source)

    def on_output(self, output: Token | Failed) -> None:
        if output.key in self._requests and self._requests[output.key].ended:
            del self._requests[output.key]

    def cancel(self, key: RequestKey) -> None:
        if request := self._requests.pop(key, None):
            self._queued.pop(key, None)
            for ledger in self.ledgers.values():
                _stop_receiving(ledger, key)
            self._scheduler.end(request)

    def on_offer(self, offer: Offer) -> None:
        key, peer = offer.key, offer.sender
        ledger = self.ledgers.get(peer)
        transfer = ledger and _expected(ledger, offer)
        if ledger and transfer:
            ledger.next_sequence_number = offer.sequence_number + 1
            ledger.jobs[key].transfers.append(transfer)
            ledger.link.post(transfer)
        else:
            self.compute_locally(peer, key)
        self._emit(Grant(self._name, peer, key, offer.epoch, offer.sequence_number, accepted=transfer is not None))

    def on_transferred(self, peer: str, transfer: Transfer) -> None:
        self.kv_bytes_received += transfer.piece.num_bytes
        if (ledger := self.ledgers.get(peer)) is None:
            return
        self._last_progress[peer] = self._clock()
        receiving = ledger.jobs.get(transfer.key)
        if receiving and transfer.piece == receiving.pieces[-1]:  # pieces land in order
            del ledger.jobs[transfer.key]
            self._scheduler.start_reserved(receiving.request, num_landed=len(receiving.request.task.prompt))
            self._emit(Landed(transfer.key, sum(piece.num_bytes for piece in receiving.pieces)))

    def compute_locally(self, peer: str, key: RequestKey) -> None:
        """Gives up the request's transfer from `peer`, if it has one."""
        if peer in self.ledgers and (request := _stop_receiving(self.ledgers[peer], key)):
            self._scheduler.start_reserved(request, num_landed=0)

    def give_up_stalled(self, timeout_s: float) -> list[str]:
        """Gives the sources that have stalled. Their links stay, since it may be the orchestrator that was slow."""
        waited_for = [peer for peer, ledger in self.ledgers.items() if ledger.jobs]
        stalled = [peer for peer in waited_for if self._clock() - self._last_progress[peer] > timeout_s]
        for peer in stalled:
            self._give_up_all(peer)
        return stalled

    def close_link(self, peer: str) -> None:
        if ledger := self.ledgers.get(peer):
            ledger.link.close()
            self._give_up_all(peer)
            del self.ledgers[peer]

    def _give_up_all(self, peer: str) -> None:
        for key in list(self.ledgers[peer].jobs):
            self.compute_locally(peer, key)

    def _pull(self, request: EngineRequest, source: str) -> None:
        first_block = request.sequences[0].num_computed // self._planner.tokens_per_block
        pieces = self._planner.pieces(len(request.task.prompt), first_block)
        if pieces and source in self.ledgers:
            jobs = self.ledgers[source].jobs
            if not jobs:  # otherwise a stream of new requests would hide a stall
                self._last_progress[source] = self._clock()
            jobs[request.key] = _Receiving(request, pieces)
            self._emit(Pull(self._name, source, request.key, first_block))
        else:
            self._scheduler.start_reserved(request, num_landed=0)
            self._emit(Release(self._name, source, request.key))


def _expected(ledger: Ledger[_Receiving], offer: Offer) -> Transfer | None:
    """The offer's transfer, if it is exactly what was reserved. The transports cannot survive a wrong size."""
    receiving = ledger.jobs.get(offer.key)
    if receiving is None or offer.epoch != ledger.link.epoch or offer.sequence_number < ledger.next_sequence_number:
        return None
    if receiving.pieces[len(receiving.transfers) :][:1] != [offer.piece]:
        return None
    return Transfer.of(offer.key, offer.sequence_number, offer.piece, receiving.request.sequences[0].block_tables)


def _stop_receiving(ledger: Ledger[_Receiving], key: RequestKey) -> EngineRequest | None:
    if (receiving := ledger.jobs.pop(key, None)) is None:
        return None
    for transfer in receiving.transfers:
        ledger.link.drop(transfer)
    return receiving.request
