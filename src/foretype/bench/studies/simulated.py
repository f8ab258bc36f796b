"""Stand-ins that speak the cluster's real protocol through Redis, and compute nothing."""

import asyncio
import itertools
import random
from collections.abc import Iterator

from foretype.broker.link import Link
from foretype.broker.membership import Cluster
from foretype.broker.queues import enqueue
from foretype.protocol.errors import RequestError
from foretype.protocol.messages import (
    Message,
    Microbatch,
    Offer,
    Output,
    Priority,
    Progress,
    Refused,
    Request,
    Role,
    SamplingParams,
    StopConditions,
    Tokens,
)
from foretype.protocol.status import MemberStatus
from foretype.startup.settings import ServiceSettings

REVISION = "simulated"
STEPS, TOKENS_A_STEP = 4, 2  # of every answer
SLOTS = 8  # of every worker


class SimulatedWorker:
    """Sends a step's messages every `step_s`, as a real worker does."""

    def __init__(
        self, settings: ServiceSettings, role: Role, model: str, tokenizer: str, token: int, step_s: float
    ) -> None:
        self.link = Link(settings, role, self)
        self._status = MemberStatus(
            role=role,
            host="simulated",
            model=model,
            revision=REVISION,
            tokenizer=tokenizer,
            backend="simulated",
            context=8192,
            max_running=SLOTS,
            step_tokens=2048,
            step_s=step_s,
            token_s=step_s / 2048,
            kv_blocks=8192,
        )
        self._token = token
        self._running: list[tuple[Request, str]] = []  # each with its decode worker
        self._progress = Progress()

    async def keep_stepping(self) -> None:
        clock = asyncio.get_running_loop().time
        due = clock() + random.random() * self._status.step_s
        while True:
            due = max(due + self._status.step_s, clock())
            await asyncio.sleep(due - clock())
            if self._running:
                self._step()

    def _step(self) -> None:
        running, self._running, outputs = self._running, [], []
        for request, decode_worker in running:
            tokens = [self._token] * TOKENS_A_STEP
            done = len(request.generated) + len(tokens) >= STEPS * TOKENS_A_STEP
            outputs.append(Output(request.attempt, len(request.generated), tokens, done=done))
            request.generated = request.generated + tokens
            if done:
                self._progress.finished[request.attempt] = len(request.generated)
            elif self._status.role is Role.DECODE:
                self._running.append((request, decode_worker))
        self.link.send(running[0][0].gateway, Tokens(self.link.id, outputs))
        for request, decode_worker in running if self._status.role is Role.PREFILL else ():
            self.link.send(decode_worker, Offer(request, [], "", len(request.prompt)))
            self._progress.prefilled.append(request.attempt)
        if self._progress != Progress():
            self.link.send(running[0][0].epoch, self._progress)
            self._progress = Progress()

    def on_message(self, message: Message) -> None:
        if isinstance(message, Microbatch):
            self._running += [(each.request, each.decode_worker) for each in message.assignments]
        elif isinstance(message, Offer):
            self._running.append((message.request, ""))
            self._progress.landed.append(message.request.attempt)

    def status(self) -> MemberStatus:
        return self._status

    def on_cluster(self, cluster: Cluster) -> None:
        """It has no use for the news."""

    def on_disconnect(self) -> None:
        self._running.clear()


class SimulatedGateway:
    """Keeps a fixed number of requests open, from 200 editors of 20 tenants."""

    def __init__(self, settings: ServiceSettings, model: str) -> None:
        self.link = Link(settings, Role.GATEWAY, self)
        self.leader = ""
        self.answered = self.refused = 0
        self._requests = self._keystrokes(model)

    def submit(self) -> None:
        enqueue(self.link, next(self._requests), self._on_submitted)

    def _on_submitted(self, result: bytes | RequestError) -> None:
        if isinstance(result, RequestError):
            self.on_disconnect()

    def _keystrokes(self, model: str) -> Iterator[Request]:
        chance, files = random.Random(0), dict[int, list[int]]()
        for serial in itertools.count():
            editor = chance.randrange(200)
            if editor not in files or chance.random() < 0.05:  # it opens another file
                files[editor] = chance.choices(range(40_000), k=512)
            yield Request(
                attempt=f"{serial}.0.1",
                gateway=self.link.id,
                epoch=self.leader,
                model=model,
                revision=REVISION,
                tenant=str(editor % 20),
                priority=Priority.INTERACTIVE,
                created=self.link.now(),
                prompt=[*files[editor], serial % 40_000],
                sampling=SamplingParams(),
                stopping=StopConditions(STEPS * TOKENS_A_STEP, 1024),
            )

    def on_message(self, message: Message) -> None:
        self.refused += isinstance(message, Refused)
        for _ in range(sum(output.done for output in message.outputs) if isinstance(message, Tokens) else 0):
            self.answered += 1
            self.submit()

    def status(self) -> MemberStatus:
        return MemberStatus(role=Role.GATEWAY, host="simulated")

    def on_cluster(self, cluster: Cluster) -> None:
        self.leader = cluster.leader or ""

    def on_disconnect(self) -> None:
        self.refused += 1
