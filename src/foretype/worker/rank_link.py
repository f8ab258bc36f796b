"""The connection between rank 0 and one other process of its worker, on the same host or another.

A message is a 4-byte length and a msgpack body. Both ends send heartbeats, and take a long silence for a death.
"""

import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec import Struct

from foretype.broker.link import BEAT_S
from foretype.protocol.messages import Address
from foretype.runner.parallel import Order
from foretype.runner.team import Residual, Shared

MAX_MESSAGE_BYTES = 256 << 20  # a step's residual in float32, or a plan with every slot's history
LOADING_PATIENCE_S = 600.0  # loading can keep Python's other threads, and so the heartbeats, waiting
_LEASES_OF_PATIENCE = 2  # afterwards. More than one, as giving up costs a new load of the weights.
_LENGTH = struct.Struct(">I")


class ServeKv(Struct, tag=True):
    pass


class OfferKv(Struct, tag=True):
    blocks: list[int]
    transfer: str


class WithdrawKv(Struct, tag=True):
    transfer: str


class PullKv(Struct, tag=True):
    address: Address
    transfer: str
    first_block: int
    targets: list[int]


KvRequest = ServeKv | OfferKv | WithdrawKv | PullKv


class KvCall(Struct, tag=True):
    number: int
    request: KvRequest


class Reply(Struct, tag=True):
    number: int  # of the call
    address: Address | None = None
    error: str = ""


class Collected(Struct, tag=True):
    pass


class Serving(Struct, tag=True):
    """The start is over, so heartbeats are due on time."""


class Failed(Struct, tag=True):
    reason: str


class _Beat(Struct, tag=True):
    pass


RankMessage = Order | Collected | KvCall | Reply | Shared | Residual | Serving | Failed

# Only rank 0's samples count, so healing masks and the prefix index, which msgpack cannot hold, are sent as None.
_encode = msgspec.msgpack.Encoder(enc_hook=lambda _value: None).encode
_decode = msgspec.msgpack.Decoder(RankMessage | _Beat).decode


def framed(message: RankMessage | _Beat) -> bytes:
    body = _encode(message)
    return _LENGTH.pack(len(body)) + body


class RankLink:
    def __init__(self, connection: socket.socket, lease_s: float) -> None:
        connection.settimeout(None)
        self._connection = connection
        self._lease_s = lease_s
        self._patience_s = LOADING_PATIENCE_S
        self._sending = threading.Lock()
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)

    def start(self, on_message: Callable[[RankMessage], None], on_loss: Callable[[str], None]) -> None:
        """Both are called on the link's own thread. `on_loss` is told what the other end did."""
        threading.Thread(target=self._read, args=(on_message, on_loss), name="rank-reader", daemon=True).start()
        threading.Thread(target=self._beat, name="rank-beats", daemon=True).start()

    def expect_heartbeats(self) -> None:
        self._patience_s = _LEASES_OF_PATIENCE * self._lease_s

    def send(self, message: RankMessage) -> None:
        self.send_frame(framed(message))

    def send_frame(self, frame: bytes) -> None:
        """From any thread. A broken connection is left for the reader to report, with any last words."""
        with self._sending, suppress(OSError):
            self._connection.sendall(frame)

    def close(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()

    def _beat(self) -> None:
        while self._connection.fileno() >= 0:
            self.send_frame(framed(_Beat()))
            time.sleep(BEAT_S)

    def _read(self, on_message: Callable[[RankMessage], None], on_loss: Callable[[str], None]) -> None:
        try:
            while not isinstance(message := self._receive(), Failed):
                if not isinstance(message, _Beat):
                    on_message(message)
            on_loss(f"failed ({message.reason})")
        except TimeoutError:
            on_loss(f"was silent for {self._patience_s:g} s")
        except OSError:
            on_loss("is gone")
        except Exception as error:  # nothing after it could be trusted
            on_loss(f"sent a bad message ({type(error).__name__}: {error})")

    def _receive(self) -> RankMessage | _Beat:
        (length,) = _LENGTH.unpack(self._receive_bytes(_LENGTH.size))
        if length > MAX_MESSAGE_BYTES:
            raise ValueError(f"{length} bytes exceed the limit of {MAX_MESSAGE_BYTES}")
        message: RankMessage | _Beat = _decode(self._receive_bytes(length))
        return message

    def _receive_bytes(self, count: int) -> bytearray:
        received = bytearray(count)
        rest = memoryview(received)
        while rest:
            # Counts waits, not seconds: if this process was paused too, the other has not been silent.
            if not any(self._readable.poll(1000 * BEAT_S) for _ in range(int(self._patience_s / BEAT_S))):
                raise TimeoutError
            if not (count := self._connection.recv_into(rest)):
                raise ConnectionError
            rest = rest[count:]
        return received
