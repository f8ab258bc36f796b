"""The receiving side: one connection to one sender, over the best transport that works between the two."""

import hashlib
import hmac
import logging
import secrets
import select
import socket
import time

from foretype.handoff import wire
from foretype.handoff.config import HandoffConfig
from foretype.handoff.transports import TRANSPORTS, Transport
from foretype.protocol.messages import Address

log = logging.getLogger(__name__)

_RETRY_S = 2.0  # after a failure, transfers fail at once for this long, and do not each wait for a time-out


class Receiver:
    """Blocking, and for one thread at a time."""

    def __init__(self, config: HandoffConfig, address: Address) -> None:
        self._config, self._address = config, address
        self._open: tuple[socket.socket, Transport] | None = None
        self._failure, self._retry_at = "", 0.0
        self.transport_name = ""

    def pull(self, transfer: str, first_block: int, targets: list[int]) -> str:
        """Fills `targets` with the transfer's blocks from `first_block` on, and returns the transport's name.

        If it raises, they hold garbage.
        """
        if time.monotonic() < self._retry_at:
            raise wire.HandoffError(self._failure)
        try:
            intact = self._exchange(wire.Pull(transfer, first_block), targets)
        except Exception as error:  # after any failure in mid-exchange, the next frame could be anything
            self.close()
            self._failure = str(error) if isinstance(error, wire.FAILURES) else f"{type(error).__name__}: {error}"
            self._retry_at = time.monotonic() + _RETRY_S
            raise wire.HandoffError(self._failure) from None
        if not intact:
            raise wire.HandoffError("the offer expired or was withdrawn")
        return self.transport_name

    def is_gone(self) -> bool:
        """Between transfers a sender says nothing, so anything to read is the connection's end."""
        if self._open is None:
            return time.monotonic() >= self._retry_at
        readable = select.poll()
        readable.register(self._open[0], select.POLLIN)
        return bool(readable.poll(0))

    def close(self) -> None:
        was_open, self._open, self.transport_name = self._open, None, ""
        if was_open:
            was_open[1].close()

    def _exchange(self, pull: wire.Pull, targets: list[int]) -> bool:
        connection, transport = self._open = self._open or self._probe()
        wire.send_frame(connection, pull)
        sources = wire.receive_frame(connection, wire.Grant).blocks
        if sources is None:
            return False
        if len(sources) != len(targets):
            raise wire.HandoffError(f"expected {len(targets)} blocks, but was granted {len(sources)}")
        transport.receive(sources, targets)
        wire.send_frame(connection, wire.Copied())
        return wire.receive_frame(connection, wire.Verdict).intact

    def _probe(self) -> tuple[socket.socket, Transport]:
        failures = []
        for name in self._config.transports:
            try:
                opened = self._connect(name)
            except Exception as error:  # such as a missing library; the next transport may still work
                failures.append(f"{name}: {error}")
            else:
                if failures:
                    log.info("using %s with %s (%s)", name, self._address.worker, "; ".join(failures))
                self.transport_name = name
                return opened
        raise wire.HandoffError(f"no transport works ({'; '.join(failures)})")

    def _connect(self, name: str) -> tuple[socket.socket, Transport]:
        kind, config, address = TRANSPORTS[name], self._config, self._address
        make_transport = kind.load()  # before the peer is kept waiting for an import
        if kind.local:
            connection = socket.socket(socket.AF_UNIX)
        else:
            connection = socket.create_connection((address.host, address.port), wire.TIMEOUT_S)
        transport = make_transport(connection, config.memory)
        try:
            wire.prepare(connection)
            if kind.local:
                connection.connect(address.socket_path)
            challenge = wire.receive_frame(connection, wire.Challenge).nonce
            nonce = secrets.token_bytes(wire.NONCE_BYTES)
            proof = wire.prove(config.secret, "receiver", challenge, nonce)
            wire.send_frame(connection, wire.Hello(nonce, proof, config.layout, name))
            welcome = wire.receive_frame(connection, wire.Welcome)
            if not hmac.compare_digest(welcome.proof, wire.prove(config.secret, "sender", challenge, nonce)):
                raise wire.HandoffError("the sender does not know the cluster secret")
            transport.open(sending=False)
            self._try_out(name, transport, welcome)
        except BaseException:
            transport.close()
            raise
        return connection, transport

    def _try_out(self, name: str, transport: Transport, welcome: wire.Welcome) -> None:
        memory = self._config.memory
        with memory.spare_lock:
            with memory.writing(memory.spare) as block:
                block[:] = bytes(len(block))
            transport.receive([welcome.trial_block], [memory.spare])
            if hashlib.sha256(memory.read(memory.spare)).digest() != welcome.trial_digest:
                log.critical("SELF-CHECK FAILED for the %s transport, which damaged a block; not using it", name)
                raise wire.HandoffError("it damaged the trial block")
