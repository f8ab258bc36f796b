"""Lets the processes of one gateway hand editors over without Redis.

A plug-in that opens a connection for each request meets another process at nearly every keystroke. So the directory of
editors is a table in shared memory, and questions and answers go through Unix sockets.
"""

import asyncio
import mmap
import socket
import struct
import time
from collections.abc import Callable, Collection, Sequence

from foretype.broker.directory import REPEAT_MS
from foretype.protocol import messages
from foretype.protocol.messages import EditorFound, FindEditor
from foretype_gateway.processes.roster import ProcessState

_HOLDER_SLOTS = 1 << 20  # where two editors share one, the worst that follows is a needless question
_WINDOW_SLOTS = 1 << 12
_WINDOW = struct.Struct("qqd")  # its hash, the process that got it, and when
_MAX_MESSAGE_BYTES = 128 << 10
_MAILBOX_BYTES = 4 << 20  # Linux lowers it to twice net.core.wmem_max, which by default is 208 KiB


class EditorExchange:
    """The supervisor makes it, and each process calls `become`. Forked processes agree on `hash`."""

    _number: int

    def __init__(self, roster: Sequence[ProcessState]) -> None:
        self._roster = roster
        self._holders = mmap.mmap(-1, _HOLDER_SLOTS)  # by fingerprint: a process's number + 1, or 0
        self._windows = mmap.mmap(-1, _WINDOW_SLOTS * _WINDOW.size)
        self._mailboxes = [socket.socketpair(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) for _ in roster]
        for sender, _ in self._mailboxes:
            sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _MAILBOX_BYTES)
        self._on_message: Callable[[FindEditor | EditorFound], None] = lambda _: None

    def close(self) -> None:
        for sender, receiver in self._mailboxes:
            sender.close()
            receiver.close()

    def become(self, number: int) -> None:
        self._number = number

    def join(self, name: str, on_message: Callable[[FindEditor | EditorFound], None]) -> None:
        """`name` is this process's in the cluster."""
        self._roster[self._number].name = name.encode()
        self._on_message = on_message

    def start_receiving(self) -> None:
        _, receiver = self._mailboxes[self._number]
        buffer = memoryview(bytearray(_MAX_MESSAGE_BYTES))
        asyncio.get_running_loop().add_reader(
            receiver, lambda: self._on_message(messages.decode(buffer[: receiver.recv_into(buffer)]))
        )

    def includes(self, names: Collection[str]) -> bool:
        """Whether these members of the cluster are all processes of this gateway."""
        return len(names) < len(self._roster) and {each.name.decode() for each in self._roster}.issuperset(names)

    def send(self, name: str, message: FindEditor | EditorFound) -> bool:
        """False if that is no process of this gateway, if the message is too large, or if the mailbox is full."""
        wanted = name.encode()
        for state, (sender, _) in zip(self._roster, self._mailboxes, strict=True):
            if state.name == wanted and len(data := messages.encode(message)) <= _MAX_MESSAGE_BYTES:
                try:
                    return bool(sender.send(data))
                except BlockingIOError:
                    break
        return False

    def other_holder(self, fingerprints: Sequence[bytes]) -> str:
        """The name of the process that last had most of these. Empty if that is this one, or none."""
        holders = [holder for each in fingerprints if (holder := self._holders[hash(each) % _HOLDER_SLOTS])]
        number = max(holders, key=holders.count) - 1 if holders else self._number
        return "" if number == self._number else self._roster[number].name.decode()

    def claim(self, fingerprints: Sequence[bytes]) -> None:
        for each in fingerprints:
            self._holders[hash(each) % _HOLDER_SLOTS] = self._number + 1

    def note_window(self, digest: bytes) -> bool:
        """Returns whether another process has just been sent the same window."""
        window, now = hash(digest), time.monotonic()
        offset = window % _WINDOW_SLOTS * _WINDOW.size
        earlier, taker, taken_at = _WINDOW.unpack_from(self._windows, offset)
        if earlier == window and now - taken_at < REPEAT_MS / 1000:
            return bool(taker != self._number)
        _WINDOW.pack_into(self._windows, offset, window, self._number, now)
        return False
