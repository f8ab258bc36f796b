"""Mixed requests, each judged against what the undisturbed cluster answered."""

import asyncio
import itertools
import math
import random
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Unpack

import grpc

from foretype.bench.plugins import Layout
from foretype.bench.workloads import Workloads
from foretype.client import AsyncClient, ForetypeError, Options
from foretype.text.document import DEFAULT_AFTER
from foretype.v1 import completion_pb2 as pb
from foretype_studies.private_stack import key_of

TENANTS = 8  # no cache is shared between them, which keeps prefill and the hand-off busy
GOOD = ("exact", "cancelled", "shed", "purged", "own_gateway_killed")
BAD = ("wrong", "hung", "failed", "refused_after_admission")
_QUESTIONS = 40
_DOCUMENTS = 8
_TYPED = " = f("  # in a document, a character at a time
_DOCUMENT_SHARE = 0.1  # of a client's turns. A document's turn has several requests.
_HUNG_S = 120.0
_MAX_COMPLAINTS = 20
_PURGE_NOTICED_S = 10.0
_IN_FLIGHT_S = 0.1  # a chunk may arrive this long after its worker was killed

Responses = AsyncGenerator[pb.CompleteResponse, None]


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

    async def connect(self) -> None:
        """After a restart, it waits out the back-off of the channels, which would refuse calls meanwhile."""
        address = f"127.0.0.1:{self.port}"
        self.clients = self.clients or [AsyncClient(address, key_of(tenant)) for tenant in range(TENANTS)]
        async with asyncio.timeout(_HUNG_S):
            for client in self.clients:
                while not await _answers(client):  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
        self.is_up = True


async def _answers(client: AsyncClient) -> bool:
    try:
        return bool(await client.models())
    except ForetypeError:
        return False


class Traffic:
    def __init__(self, gateways: list[Gateway], workloads: Workloads, seed: int) -> None:
        self.purged_at = -math.inf  # when a queue was last emptied, which ends its requests
        self._gateways = gateways
        self._random = random.Random(seed)
        self._questions = [self._question(workloads) for _ in range(_QUESTIONS)]
        self._documents = [self._keystrokes(workloads) for _ in range(_DOCUMENTS)]
        self.outcomes: Counter[str] = Counter()
        self.on_editing_streams = 0
        self.complaints: list[str] = []
        self.worker_killed_at = 0.0
        self.longest_pause_s = 0.0  # between two chunks, with a worker's kill between them

    async def learn_answers(self) -> None:
        client = self._gateways[0].clients[0]
        for question in itertools.chain(self._questions, *self._documents):
            response = await client.complete(question.prompt, **question.options)
            question.answer = response.text

    async def keep_asking(self, stop: asyncio.Event) -> None:
        chance = self._random
        while not stop.is_set():
            gateway = chance.choice([gateway for gateway in self._gateways if gateway.is_up])
            if chance.random() < _DOCUMENT_SHARE:
                await self._type(gateway, chance.choice(self._documents))
            else:
                question = chance.choice(self._questions)
                send = partial(chance.choice(gateway.clients).stream, question.prompt, **question.options)
                await self._count(gateway, question, send)

    async def _type(self, gateway: Gateway, keystrokes: list[Question]) -> None:
        """On an editing stream, whose answers must be those that Complete gave for the whole document."""
        options = keystrokes[0].options.copy()
        suffix = options.pop("suffix") or ""
        options["answer_within_ms"] = 0  # or a fault would shorten them
        options["workspace"] = False  # a stream that is opened again has lost its recent edits
        kills_before = gateway.kills
        async with self._random.choice(gateway.clients).open_document("", **options) as document:

            def send(question: Question, **urgency: Unpack[Options]) -> Responses:
                document.set_text(question.prompt + suffix)
                document.set_options(**urgency)
                return document.stream(len(question.prompt))

            for question in keystrokes:
                if gateway.kills == kills_before:
                    self.on_editing_streams += 1
                    await self._count(gateway, question, partial(send, question))

    async def _count(self, gateway: Gateway, question: Question, send: Callable[..., Responses]) -> None:
        outcome, detail = await self._ask(gateway, question, send)
        self.outcomes[outcome] += 1
        if outcome in BAD and len(self.complaints) < _MAX_COMPLAINTS:
            self.complaints.append(f"{outcome}: {detail}")
        await asyncio.sleep(self._random.uniform(0, 0.05))

    async def _ask(self, gateway: Gateway, question: Question, send: Callable[..., Responses]) -> tuple[str, str]:
        """The outcome, and a detail for the complaint if it is a bad one."""
        chance = self._random
        kills_before = gateway.kills
        text = ""
        detail = ""
        heard_at = None
        priority = chance.choice(["interactive"] * 4 + ["standard", "batch"])
        deadline_ms = 2000 if chance.random() < 0.05 else 0
        cancels = chance.random() < 0.15
        try:
            async with asyncio.timeout(chance.expovariate(10) if cancels else _HUNG_S):
                async with aclosing(send(priority=priority, deadline_ms=deadline_ms)) as responses:
                    async for response in responses:
                        now = time.monotonic()
                        text += response.text
                        if heard_at and priority == "interactive":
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

    def _keystrokes(self, workloads: Workloads) -> list[Question]:
        """The document is small enough to be its own window."""
        start = self._question(workloads, Layout.SUFFIX)
        options = start.options | Options(suffix=(start.options["suffix"] or "")[:DEFAULT_AFTER], anchoring=False)
        return [Question(start.prompt + _TYPED[:count], options) for count in range(1, len(_TYPED) + 1)]

    def _question(self, workloads: Workloads, layout: Layout | None = None) -> Question:
        chance = self._random
        options = Options(max_tokens=chance.choice([2, 6, 12, 24]), ignore_eos=True, seed=chance.randrange(1000))
        options["temperature"] = chance.choice([0, 0, 0.2, 1])
        if chance.random() < 0.3:
            options["stop"] = ["\n"]
        layout = layout or chance.choice(list(Layout))
        length = chance.choice([4, 12, 24, 40, 60, 120])
        ask = workloads.in_layout(layout).unrelated_ask(length, 0)
        return Question(ask.prompt, options | Options(suffix=ask.suffix))
