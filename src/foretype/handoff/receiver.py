"""The receiving side: one connection to one sender, over the best transport that works between the two."""

import select
import threading
import time
from concurrent.futures import Future, wait

from foretype.handoff import wire
from foretype.handoff.config import HandoffConfig
from foretype.handoff.connecting import Channel, connect
from foretype.protocol.messages import Address

CONNECT_WAIT_S = 10.0  # that a pull waits for its connection. NCCL takes seconds to form a pair, or never does.
_RETRY_S = 2.0  # after a failure, transfers fail at once for this long, and do not each wait for a time-out


class Receiver:
    """Blocking, and for one thread at a time."""

    def __init__(self, config: HandoffConfig, address: Address) -> None:
        self._config = config
        self._address = address
        self._connecting: Future[Channel] | None = None
        self._failure = ""
        self._retry_at = 0.0

    @property
    def transport_name(self) -> str:
        """Empty while there is no connection. Any thread may ask."""
        channel = _channel_of(self._connecting)
        return channel.name if channel else ""

    def pull(self, transfer: str, first_block: int, targets: list[int], asked_at: float | None = None) -> str:
        """Fills `targets` with the transfer's blocks from `first_block` on, and returns the transport's name.

        If it raises, they hold garbage, and nothing is still writing to them. The wait for a connection counts from
        `asked_at`, by the monotonic clock. Connecting goes on after a pull has given up, for the sake of later ones.
        """
        now = time.monotonic()
        if now < self._retry_at:
            raise wire.HandoffError(self._failure)
        if self._connecting is None:
            self._connecting = self._start_connecting()
        deadline = (now if asked_at is None else asked_at) + CONNECT_WAIT_S
        if not wait([self._connecting], max(deadline - now, 0)).done:
            raise wire.HandoffError(f"the connection was not ready within {CONNECT_WAIT_S:g} s")
        try:
            channel = self._connecting.result()
            intact = _exchange(channel, wire.Pull(transfer, first_block, len(targets)), targets)
        except Exception as error:  # after any failure in mid-exchange, the next frame could be anything
            self.close()
            self._failure = str(error) if isinstance(error, wire.FAILURES) else f"{type(error).__name__}: {error}"
            self._retry_at = time.monotonic() + _RETRY_S
            raise wire.HandoffError(self._failure) from None
        if not intact:
            raise wire.HandoffError("the offer expired or was withdrawn")
        return channel.name

    def is_gone(self) -> bool:
        if self._connecting and not self._connecting.done():
            return False
        channel = _channel_of(self._connecting)
        if channel is None:
            return time.monotonic() >= self._retry_at
        # Between transfers a sender says nothing, so anything to read is the connection's end.
        readable = select.poll()
        readable.register(channel.connection, select.POLLIN)
        return bool(readable.poll(0))

    def close(self) -> None:
        """A connection that is still being made is closed once it is there."""
        connecting = self._connecting
        self._connecting = None
        if connecting:
            connecting.add_done_callback(_close_channel)

    def _start_connecting(self) -> Future[Channel]:
        connecting: Future[Channel] = Future()

        def run() -> None:
            try:
                connecting.set_result(connect(self._config, self._address))
            except Exception as error:
                connecting.set_exception(error)

        # Not an executor, whose thread the process would wait for when it exits.
        threading.Thread(target=run, name="handoff-connect", daemon=True).start()
        return connecting


def _channel_of(connecting: Future[Channel] | None) -> Channel | None:
    if connecting is None or not connecting.done() or connecting.exception():
        return None
    return connecting.result()


def _close_channel(connecting: Future[Channel]) -> None:
    if channel := _channel_of(connecting):
        channel.transport.close()


def _exchange(channel: Channel, pull: wire.Pull, targets: list[int]) -> bool:
    """Whether the blocks arrived intact."""
    wire.send_frame(channel.connection, pull)
    sources = wire.receive_frame(channel.connection, wire.Grant).blocks
    if sources is None:
        return False
    if len(sources) != len(targets):
        raise wire.HandoffError(f"expected {len(targets)} blocks, but was granted {len(sources)}")
    channel.transport.receive(sources, targets)
    wire.send_frame(channel.connection, wire.Copied())
    return wire.receive_frame(channel.connection, wire.Verdict).intact
