"""The prefill workers that this worker pulls from."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from foretype.handoff.receiver import Receiver
from foretype.handoff.terms import Terms
from foretype.messages import Address


@dataclass
class _Peer:
    receiver: Receiver
    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, thread_name_prefix="handoff-pull"))
    pulls: int = 0


class Peers:
    """Each has a thread, so its transfers keep their order and a silent one holds up no other."""

    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._peers: dict[Address, _Peer] = {}

    def transports(self) -> dict[str, str]:
        names = {address.worker: peer.receiver.transport_name for address, peer in self._peers.items()}
        return {worker: name for worker, name in names.items() if name}

    async def pull(self, address: Address, transfer: str, first_block: int, targets: list[int]) -> str:
        """Returns the transport's name, or raises HandoffError."""
        peer = self._peers.get(address) or self._peers.setdefault(address, _Peer(Receiver(self._terms, address)))
        peer.pulls += 1
        try:
            return await asyncio.wrap_future(peer.thread.submit(peer.receiver.pull, transfer, first_block, targets))
        finally:
            peer.pulls -= 1

    def forget_the_gone(self) -> None:
        """A mapping would keep a dead worker's whole pool in memory."""
        for address, peer in list(self._peers.items()):
            if not peer.pulls and peer.receiver.is_gone():
                peer.receiver.close()
                peer.thread.shutdown(wait=False)
                del self._peers[address]
