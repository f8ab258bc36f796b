"""The hand-off protocol's frames, and the handshake in which both sides prove that they know the secret.

    sender    Challenge         Welcome, then a trial block         Grant, then the blocks           Verdict
    receiver             Hello                                Pull                           Copied

A frame is a 4-byte length and a msgpack body. A connection carries one transfer at a time.
"""

import hmac
import socket
import struct
from typing import TypeVar

import msgspec

MAX_FRAME_BYTES = 1 << 20
NONCE_BYTES = 16
TIMEOUT_S = 3.0  # of silence in mid-exchange
_LENGTH = struct.Struct(">I")


class HandoffError(Exception):
    """The transfer failed. The receiver computes the prompt itself."""


FAILURES = (HandoffError, OSError, RuntimeError)  # torch raises the last


class Frame(msgspec.Struct, tag=True):
    pass


class Challenge(Frame):
    nonce: bytes


class Hello(Frame):
    nonce: bytes
    proof: bytes
    layout: str  # the model's fingerprint and the back end's block layout
    transport: str


class Welcome(Frame):
    proof: bytes
    trial_block: int  # moved first, to show that the transport delivers what was sent
    trial_digest: bytes


class Export(Frame):
    """CUDA IPC only."""

    gpu: str
    handle: tuple[bytes, int, int, bytes, int, bytes | None, bool]


class Rendezvous(Frame):
    """NCCL and gloo only."""

    key: str | None  # None after the last
    value: bytes


class Pull(Frame):
    transfer: str
    first_block: int  # the receiver has those before it
    most_blocks: int | None = None  # it may have a hybrid model's earlier states too, or lack the room


class Grant(Frame):
    blocks: list[int] | None  # None if the offer has expired


class Copied(Frame):
    pass


class Verdict(Frame):
    """Sent after the copy, as only then is it certain that the blocks were not reused during it."""

    intact: bool


class Join(Frame):
    """In place of Hello, from a stage to the worker of its pipeline."""

    nonce: bytes
    proof: bytes
    number: int
    terms: dict[str, str]


class Joined(Frame):
    proof: bytes
    refusal: str = ""


class Denied(Frame):
    reason: str


_Expected = TypeVar("_Expected", bound=Frame)
_decode = msgspec.msgpack.Decoder(
    Challenge | Hello | Welcome | Export | Rendezvous | Pull | Grant | Copied | Verdict | Join | Joined | Denied
).decode


def prepare(connection: socket.socket) -> None:
    connection.settimeout(TIMEOUT_S)
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def prove(secret: bytes, side: str, challenge: bytes, hello_nonce: bytes) -> bytes:
    return hmac.digest(secret, msgspec.msgpack.encode([side, challenge, hello_nonce]), "sha256")


def send_frame(connection: socket.socket, frame: Frame) -> None:
    body = msgspec.msgpack.encode(frame)
    connection.sendall(_LENGTH.pack(len(body)) + body)


def receive_frame(connection: socket.socket, expected: type[_Expected]) -> _Expected:
    header = bytearray(_LENGTH.size)
    receive_into(connection, memoryview(header))
    (length,) = _LENGTH.unpack(header)
    if length > MAX_FRAME_BYTES:
        raise HandoffError(f"a frame of {length} bytes exceeds the limit of {MAX_FRAME_BYTES}")
    body = bytearray(length)
    receive_into(connection, memoryview(body))
    try:
        frame = _decode(body)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
        raise HandoffError("a frame is malformed") from None
    if isinstance(frame, Denied):
        raise HandoffError(frame.reason)
    if not isinstance(frame, expected):
        raise HandoffError(f"expected {expected.__name__}, not {type(frame).__name__}")
    return frame


def receive_into(connection: socket.socket, buffer: memoryview) -> None:
    while buffer:
        received = connection.recv_into(buffer)
        if not received:
            raise HandoffError("the peer closed the connection")
        buffer = buffer[received:]
