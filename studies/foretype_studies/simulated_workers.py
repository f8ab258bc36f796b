"""Workers that speak the cluster's real protocol through Redis, and compute nothing."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

from foretype.broker.cluster import Cluster
from foretype.protocol.messages import Message, Microbatch, Offer, Output, Progress, Request, Tokens
from foretype.protocol.names import Role, partition_of
from foretype.protocol.status import WORKER_STATUS_TYPES, DecodeStatus, PrefillStatus
from foretype.startup.settings import ServiceSettings
from foretype.worker.member import WorkerMember

REVISION = "simulated"
STEPS, TOKENS_A_STEP = 4, 2  # of every answer
SLOTS = 8  # of every worker
_CONTEXT = 8192


class SimulatedWorker:
    """While it has work, it sends a step's messages every `step_s`, as a real worker does."""

    def __init__(
        self, settings: ServiceSettings, role: Role, model: str, tokenizer: str, token: int, step_s: float
    ) -> None:
        self.role = role
        self._member = WorkerMember(settings, role, SLOTS, handler=self)
        self.links = self._member.links
        self._status = WORKER_STATUS_TYPES[role](
            host="simulated",
            model=model,
            revision=REVISION,
            tokenizer=tokenizer,
            backend="simulated",
            context=_CONTEXT,
            max_running=SLOTS,
            step_tokens=2048,
            step_s=step_s,
            token_s=step_s / 2048,
            kv_blocks=8192,
        )
        self._token = token
        self._running: list[tuple[Request, str]] = []  # each with its decode worker
        self._progress: defaultdict[str, Progress] = defaultdict(Progress)  # by scheduler
        self._is_stepping = False

    async def serve(self) -> None:
        await self._member.serve()

    def _start(self, request: Request, decode_worker: str) -> None:
        self._running.append((request, decode_worker))
        self._plan_step()

    def _plan_step(self) -> None:
        if self._running and not self._is_stepping:
            self._is_stepping = True
            asyncio.get_running_loop().call_later(self._status.step_s, self._step)

    def _step(self) -> None:
        running, self._running = self._running, []
        outputs: defaultdict[str, list[Output]] = defaultdict(list)  # by gateway
        for request, decode_worker in running:
            tokens = [self._token] * TOKENS_A_STEP
            done = len(request.generated) + len(tokens) >= STEPS * TOKENS_A_STEP
            outputs[request.gateway].append(Output(request.attempt, len(request.generated), tokens, done=done))
            request.generated = request.generated + tokens
            if done:
                self._progress[request.epoch].finished[request.attempt] = len(request.generated)
            elif self._status.role is Role.DECODE:
                self._running.append((request, decode_worker))
        for gateway, its_outputs in outputs.items():
            self.links.send(gateway, Tokens(self.links.id_beside(gateway), its_outputs))
        for request, decode_worker in running if self._status.role is Role.PREFILL else ():
            self._member.send_offer(decode_worker, Offer(request, [], "", len(request.prompt)))
            self._progress[request.epoch].prefilled.append(request.attempt)
        for scheduler, progress in self._progress.items():
            self.links.send(scheduler, progress)
        self._progress.clear()
        self._is_stepping = False
        self._plan_step()

    def requests(self) -> Iterable[Request]:
        return (request for request, _ in self._running)

    def is_done_with(self, partition: int) -> bool:
        return all(partition_of(request.gateway) != partition for request in self.requests())

    def on_message(self, message: Message, partition: int) -> None:
        if isinstance(message, Microbatch):
            for assignment in message.assignments:
                # Only a prefill worker passes the prompt on. Decoding the others would take time from what is measured.
                is_needed = self.role is Role.PREFILL
                assignment.request.prompt = self._member.prompt_of(assignment, partition) if is_needed else []
                self._start(assignment.request, assignment.decode_worker)
        elif isinstance(message, Offer):
            self._start(message.request, "")
            self._progress[message.request.epoch].landed.append(message.request.attempt)

    def on_cluster(self, cluster: Cluster) -> None:
        """Its requests end within a few steps, so it need not cancel those of a lost gateway."""

    def on_disconnect(self, partition: int) -> None:
        """Nor those of a lost partition."""

    def on_tick(self) -> None:
        """It has no deadlines or watchdog."""

    def status(self, partition: int) -> PrefillStatus | DecodeStatus:
        return self._status
