"""The sending side: serves offered blocks to receivers, on threads of its own, while the engine goes on."""

import hashlib
import hmac
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from foretype.handoff import wire
from foretype.handoff.config import HandoffConfig
from foretype.handoff.transports import TRANSPORTS, Transport
from foretype.protocol.errors import StartupError
from foretype.protocol.messages import Address
from foretype.startup.network import listen

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 512


class Sender:
    """Offered blocks must stay as they are until `on_taken` names the transfer, or it is withdrawn."""

    def __init__(
        self, config: HandoffConfig, host: str, port: int, run_dir: Path, on_taken: Callable[[str], None]
    ) -> None:
        self._config = config
        self._on_taken = on_taken
        self._offers: dict[str, list[int]] = {}  # single dict operations are atomic, which is all the locking needed
        self._slots = threading.Semaphore(MAX_CONNECTIONS)
        tcp_listener = listen(host, port, "--handoff-port")
        unix_listener = _listen_locally(run_dir)
        self._listeners = [tcp_listener, unix_listener]
        self.address = Address("", host, tcp_listener.getsockname()[1], unix_listener.getsockname())
        with config.memory.writing(config.memory.spare) as trial:
            trial[:] = secrets.token_bytes(len(trial))
            self._trial_digest = hashlib.sha256(trial).digest()
        for listener in self._listeners:
            threading.Thread(target=self._accept, args=(listener,), name="handoff-accept", daemon=True).start()

    def offer(self, blocks: list[int], transfer: str = "") -> str:
        transfer = transfer or secrets.token_hex(12)
        self._offers[transfer] = blocks
        return transfer

    def withdraw(self, transfer: str) -> None:
        """The blocks may be reused at once: a receiver in mid-copy will be told to discard what it got."""
        self._offers.pop(transfer, None)

    def close(self) -> None:
        Path(self.address.socket_path).unlink(missing_ok=True)
        for listener in self._listeners:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def _accept(self, listener: socket.socket) -> None:
        while listener.fileno() >= 0:
            try:
                connection, _ = listener.accept()
            except OSError:
                time.sleep(0.05)  # closed, or out of descriptors for the moment
                continue
            if self._slots.acquire(blocking=False):
                threading.Thread(target=self._serve, args=(connection,), name="handoff-send", daemon=True).start()
            else:
                connection.close()

    def _serve(self, connection: socket.socket) -> None:
        transport = None
        try:
            wire.prepare(connection)
            transport = self._greet(connection)
            transport.open(sending=True)
            transport.send([self._config.memory.spare])
            while True:
                connection.settimeout(None)  # a receiver may be idle for any time; keep-alives notice a dead one
                if not connection.recv(1, socket.MSG_PEEK):
                    return
                connection.settimeout(wire.TIMEOUT_S)
                self._transfer(connection, transport, wire.receive_frame(connection, wire.Pull))
        except wire.FAILURES as error:
            log.info("closed a hand-off connection: %s", error)
            with suppress(OSError):
                if transport is None:
                    wire.send_frame(connection, wire.Denied(str(error)))
        finally:
            (transport or connection).close()
            self._slots.release()

    def _greet(self, connection: socket.socket) -> Transport:
        config = self._config
        challenge = secrets.token_bytes(wire.NONCE_BYTES)
        wire.send_frame(connection, wire.Challenge(challenge))
        hello = wire.receive_frame(connection, wire.Hello)
        if not hmac.compare_digest(hello.proof, wire.prove(config.secret, "receiver", challenge, hello.nonce)):
            raise wire.HandoffError("the workers have different cluster secrets")
        if hello.layout != config.layout:
            raise wire.HandoffError("the workers have different weights, back ends or parallelism")
        kind = TRANSPORTS[hello.transport] if hello.transport in config.transports else None
        if kind is None or (kind.local and connection.family != socket.AF_UNIX):
            raise wire.HandoffError(f"the sender offers only {', '.join(config.transports)}")
        proof = wire.prove(config.secret, "sender", challenge, hello.nonce)
        wire.send_frame(connection, wire.Welcome(proof, config.memory.spare, self._trial_digest))
        return kind.load()(connection, config.memory)

    def _transfer(self, connection: socket.socket, transport: Transport, pull: wire.Pull) -> None:
        blocks = self._offers.get(pull.transfer)
        if blocks is None or not 0 <= pull.first_block <= len(blocks):
            wire.send_frame(connection, wire.Grant(None))
            return
        granted = blocks[pull.first_block :][: pull.most_blocks]
        wire.send_frame(connection, wire.Grant(granted))
        transport.send(granted)
        wire.receive_frame(connection, wire.Copied)
        intact = self._offers.pop(pull.transfer, None) is not None
        if intact:
            self._on_taken(pull.transfer)
        wire.send_frame(connection, wire.Verdict(intact))


def _listen_locally(run_dir: Path) -> socket.socket:
    for path in run_dir.glob("kv-*.sock"):
        with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
            probe.setblocking(False)
            try:
                probe.connect(str(path))
            except ConnectionRefusedError:
                path.unlink()  # left by a worker that was killed
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(str(run_dir / f"kv-{secrets.token_hex(5)}.sock"))
    except OSError as error:
        raise StartupError(
            f"cannot make a socket in {run_dir} ({error}); give --run-dir a short, writable path"
        ) from None
    listener.listen()
    return listener
