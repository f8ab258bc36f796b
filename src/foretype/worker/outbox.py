"""What a worker says of its sequences: tokens to their gateways, and progress to their schedulers."""

from collections import defaultdict
from typing import Protocol

from foretype.engine.sequence import Sequence
from foretype.protocol.errors import Fault
from foretype.protocol.messages import Isolated, Message, Output, Progress, Refused, Request, Tokens


class Sender(Protocol):
    """The part of a Link that the step loop needs."""

    id: str

    def now(self) -> float: ...

    def send(self, to: str, message: Message) -> None: ...

    async def flush(self) -> None: ...


class Outbox:
    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._progress: defaultdict[str, Progress] = defaultdict(Progress)

    def progress_of(self, request: Request) -> Progress:
        """The next report to the scheduler that placed it."""
        return self._progress[request.epoch]

    def send_progress(self) -> None:
        for scheduler, progress in self._progress.items():
            self._sender.send(scheduler, progress)
        self._progress.clear()

    def send_tokens(self, outputs: list[tuple[Sequence, Output]]) -> None:
        """One message for each gateway."""
        by_gateway = defaultdict(list)
        for sequence, output in outputs:
            by_gateway[sequence.request.gateway].append(output)
        for gateway, its_outputs in by_gateway.items():
            self._sender.send(gateway, Tokens(self._sender.id, its_outputs))

    def refuse(self, request: Request, fault: Fault, reason: str, retry_after_s: float | None = None) -> None:
        self._sender.send(request.gateway, Refused(request.attempt, fault, reason, retry_after_s))

    async def announce_isolated(self, request: Request) -> None:
        """Waits until Redis has it, as the step that follows may kill this process."""
        self._sender.send(request.gateway, Isolated(request.attempt))
        await self._sender.flush()
