"""The prefill workers that this process pulls from."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from msgspec.structs import replace

from foretype.handoff.config import HandoffConfig
from foretype.handoff.receiver import Receiver
from foretype.protocol.messages import Address


@dataclass
class _Peer:
    receiver: Receiver
    worker: str = ""  # its latest id
    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, thread_name_prefix="handoff-pull"))
    last_pull: Future[str] | None = None


class Peers:
    """Each has a thread, so its transfers keep their order and a silent one holds up no other."""

    def __init__(self, config: HandoffConfig) -> None:
        self._config = config
        self._peers: dict[Address, _Peer] = {}
        self._lock = threading.Lock()

    def transports(self) -> dict[str, str]:
        with self._lock:
            names = {peer.worker: peer.receiver.transport_name for peer in self._peers.values()}
        return {worker: name for worker, name in names.items() if name}

    def pull(self, address: Address, transfer: str, first_block: int, targets: list[int]) -> Future[str]:
        """Gives the transport's name, or raises HandoffError."""
        with self._lock:
            place = replace(address, worker="")  # a worker that joins again has a new id, and the same connection
            if place not in self._peers:
                self._peers[place] = _Peer(Receiver(self._config, address))
            peer = self._peers[place]
            peer.worker = address.worker
            peer.last_pull = peer.thread.submit(peer.receiver.pull, transfer, first_block, targets, time.monotonic())
            return peer.last_pull

    def forget_the_gone(self) -> None:
        """A mapping would keep a dead worker's whole pool in memory."""
        with self._lock:
            for address, peer in list(self._peers.items()):
                if peer.last_pull and peer.last_pull.done() and peer.receiver.is_gone():
                    peer.thread.submit(peer.receiver.close)  # aborting a group can take a while
                    peer.thread.shutdown(wait=False)
                    del self._peers[address]
