"""Mixed requests, each judged against what the undisturbed cluster answered."""

import asyncio
import math
import random
import time
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass, field

import grpc

from foretype.bench.plugins import Layout
from foretype.bench.workloads import Workloads
from foretype.client import AsyncClient, ForetypeError, Options
from foretype.stack.private import key_of

TENANTS = 8  # no cache is shared between them, which keeps prefill and the hand-off busy
GOOD = ("exact", "cancelled", "shed", "purged", "own_gateway_killed")
BAD = ("wrong", "hung", "failed", "refused_after_admission")
_QUESTIONS = 40
_HUNG_S = 120.0
_MAX_COMPLAINTS = 20
_PURGE_NOTICED_S = 10.0
_IN_FLIGHT_S = 0.1  # a chunk may arrive this long after its worker was killed


@dataclass
class Question:
    prompt: str
    options: Options
    answer: str = ""


@dataclass
class Gateway:
    port: int
    is_up: bool = True
    kills: int = 0
    clients: list[AsyncClient] = field(default_factory=list)

    def connect(self) -> None:
        """Call it again after a restart: the old channels would wait out their back-off."""
        self.clients = [AsyncClient(f"127.0.0.1:{self.port}", key_of(tenant)) for tenant in range(TENANTS)]
        self.is_up = True


class Traffic:
    def __init__(self, gateways: list[Gateway], workloads: Workloads, seed: int) -> None:
        self.purged_at = -math.inf  # when a queue was last emptied, which ends its requests
        self._gateways = gateways
        self._random = random.Random(seed)
        self._questions = [self._question(workloads) for _ in range(_QUESTIONS)]
        self.outcomes: Counter[str] = Counter()
        self.complaints: list[str] = []
        self.worker_killed_at = 0.0
        self.longest_pause_s = 0.0  # between two chunks, with a worker's kill between them

    async def learn_answers(self) -> None:
        client = self._gateways[0].clients[0]
        for question in self._questions:
            response = await client.complete(question.prompt, **question.options)
            question.answer = response.text

    async def keep_asking(self, stop: asyncio.Event) -> None:
        while not stop.is_set():
            gateway = self._random.choice([gateway for gateway in self._gateways if gateway.is_up])
            outcome, detail = await self._ask(gateway, self._random.choice(self._questions))
            self.outcomes[outcome] += 1
            if outcome in BAD and len(self.complaints) < _MAX_COMPLAINTS:
                self.complaints.append(f"{outcome}: {detail}")
            await asyncio.sleep(self._random.uniform(0, 0.05))

    async def _ask(self, gateway: Gateway, question: Question) -> tuple[str, str]:
        """The outcome, and a detail for the complaint if it is a bad one."""
        chance = self._random
        kills_before = gateway.kills
        text = ""
        detail = ""
        heard_at = None
        options = question.options | Options(priority=chance.choice(["interactive"] * 4 + ["standard", "batch"]))
        if chance.random() < 0.05:
            options["deadline_ms"] = 2000
        cancels = chance.random() < 0.15
        try:
            async with asyncio.timeout(chance.expovariate(10) if cancels else _HUNG_S):
                async with aclosing(chance.choice(gateway.clients).stream(question.prompt, **options)) as responses:
                    async for response in responses:
                        now = time.monotonic()
                        text += response.text
                        if heard_at and options["priority"] == "interactive":
                            self._note_pause(heard_at, now)
                        heard_at = now
            outcome = "exact" if text == question.answer and response.finish_reason else "wrong"
        except TimeoutError:
            outcome = "cancelled" if cancels else "hung"
            detail = f"no end within {_HUNG_S:g} s"
        except ForetypeError as error:
            detail = f"{error.code.name}: {error}"
            if error.code is grpc.StatusCode.RESOURCE_EXHAUSTED and heard_at:
                outcome = "refused_after_admission"
            elif error.code in (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.DEADLINE_EXCEEDED):
                outcome = "shed"
            elif error.reason == "cancelled_by_operator" and time.monotonic() - self.purged_at < _PURGE_NOTICED_S:
                outcome = "purged"
            elif gateway.kills != kills_before:
                outcome = "own_gateway_killed"
            else:
                outcome = "failed"
        if outcome == "wrong" or not question.answer.startswith(text):
            return "wrong", f"{text!r} instead of {question.answer!r}"
        return outcome, detail

    def _note_pause(self, start: float, end: float) -> None:
        if start - _IN_FLIGHT_S < self.worker_killed_at < end:
            self.longest_pause_s = max(self.longest_pause_s, end - start)

    def _question(self, workloads: Workloads) -> Question:
        chance = self._random
        options = Options(max_tokens=chance.choice([2, 6, 12, 24]), ignore_eos=True, seed=chance.randrange(1000))
        options["temperature"] = chance.choice([0, 0, 0.2, 1])
        if chance.random() < 0.3:
            options["stop"] = ["\n"]
        layout = chance.choice(list(Layout))
        length = chance.choice([4, 12, 24, 40, 60, 120])
        ask = workloads.in_layout(layout).unrelated_ask(length, 0)
        return Question(ask.prompt, options | Options(suffix=ask.suffix))
