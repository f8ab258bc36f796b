"""What a worker says of its sequences: tokens to their gateways, and progress to their schedulers."""

import asyncio
import math
import time
from collections import defaultdict
from typing import Protocol

from foretype.engine.sequence import Sequence
from foretype.protocol.errors import Fault
from foretype.protocol.messages import Isolated, Message, Output, Progress, Refused, Request, Tokens


class Sender(Protocol):
    """The part of Links that the step loop needs."""

    def id_beside(self, member: str) -> str: ...

    def now(self) -> float: ...

    def send(self, to: str, message: Message) -> None: ...

    async def flush(self) -> None: ...


class Outbox:
    """Each message wakes Redis, a gateway and a client, so the middle of an answer is sent only every `interval_s`."""

    def __init__(self, sender: Sender, interval_s: float) -> None:
        self._sender = sender
        self._interval_s = interval_s
        self._held: defaultdict[str, list[Output]] = defaultdict(list)  # by gateway
        self._sent_at = -math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._progress: defaultdict[str, Progress] = defaultdict(Progress)

    def progress_of(self, request: Request) -> Progress:
        """The next report to the scheduler that placed it."""
        return self._progress[request.epoch]

    def send_progress(self) -> None:
        for scheduler, progress in self._progress.items():
            self._sender.send(scheduler, progress)
        self._progress.clear()

    def send_tokens(self, outputs: list[tuple[Sequence, Output]]) -> None:
        """An answer's first text and its end go at once, and take along whatever has been held."""
        is_urgent = False
        for sequence, output in outputs:
            self._held[sequence.request.gateway].append(output)
            if output.done or not sequence.has_sent_text:
                is_urgent = True
                sequence.has_sent_text = sequence.transcript.settled() > 0
        wait_s = self._sent_at + self._interval_s - time.monotonic()
        if is_urgent or wait_s <= 0:
            self._send_held()
        elif self._held and not self._timer:  # the next step may be long in coming
            self._timer = asyncio.get_running_loop().call_later(wait_s, self._send_held)

    def _send_held(self) -> None:
        """One message for each gateway."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        for gateway, outputs in self._held.items():
            self._sender.send(gateway, Tokens(self._sender.id_beside(gateway), outputs))
            self._sent_at = time.monotonic()
        self._held.clear()

    def refuse(self, request: Request, fault: Fault, reason: str, retry_after_s: float | None = None) -> None:
        self._send_held()
        self._sender.send(request.gateway, Refused(request.attempt, fault, reason, retry_after_s))

    async def announce_isolated(self, request: Request) -> None:
        """Waits until Redis has it, as the step that follows may kill this process."""
        self._sender.send(request.gateway, Isolated(request.attempt))
        await self._sender.flush()
