"""A real gateway with no ports and no Redis. The test plays the cluster, and decides what arrives and when."""

import asyncio
import itertools
import time
from dataclasses import dataclass, field
from functools import partial

from foretype.broker.cluster import Cluster
from foretype.broker.keys import Keys
from foretype.protocol.messages import Adopt, Cancel, Output, Placed, Request, Tokens, decode
from foretype.protocol.request import Logprob
from foretype.protocol.status import DecodeStatus, GatewayStatus, SchedulerStatus
from foretype_gateway.main import Gateway


@dataclass
class Work:
    """An attempt as the cluster has it."""

    request: Request
    scheduler: str
    worker: str = ""
    tokens: list[int] = field(default_factory=list)


class Network:
    def __init__(self, settings, catalog, chance):
        self.gateway = Gateway(settings, catalog)
        self.chance = chance
        [[self.model]] = catalog.models.values()
        pieces = self.model.vocabulary.pieces
        self._letters = [token for token, piece in enumerate(pieces) if len(piece) == 1 and piece.isalpha()]
        self._serials = itertools.count()
        self.submitted = []  # every attempt's id
        self.work = {}  # what the cluster still has, by attempt
        self.in_transit = []  # to the gateway; each is delivered by calling it
        self.has_lost_messages = False
        self._link = link = self.gateway.links[0]
        link.keys, link.channel, link.send = Keys("foretype:"), self, self._on_sent
        self.leader = self._new("scheduler")
        self.workers = [self._new("decode"), self._new("decode")]
        self._connect()

    def answer(self, prompt, length):
        """What the model says. Each token depends on the prompt and on its position."""
        return [self._letters[hash((*prompt, position)) % len(self._letters)] for position in range(length)]

    def place(self, work):
        work.worker = self.chance.choice(self.workers)
        self._tell_gateway(Placed(work.request.attempt, work.worker))

    def step(self, work):
        request, start = work.request, len(work.tokens)
        work.tokens = self.answer(request.prompt, min(start + self.chance.randint(1, 3), request.ending.max_tokens))
        done = len(work.tokens) == request.ending.max_tokens
        new = work.tokens[start:]
        logprobs = None if request.alternatives is None else [Logprob(-(token % 7), []) for token in new]
        self._tell_gateway(Tokens(work.worker, [Output(request.attempt, start, new, logprobs, done=done)]))
        if done:
            del self.work[request.attempt]

    def advance(self):
        if self.work:
            work = self.chance.choice(list(self.work.values()))
            self.step(work) if work.worker else self.place(work)

    def deliver(self):
        if self.in_transit:
            self.in_transit.pop(0)()

    def deliver_out_of_order(self):
        if self.in_transit:
            self.in_transit.pop(self.chance.randrange(len(self.in_transit)))()

    def repeat(self):
        if self.in_transit:
            self.in_transit.append(self.chance.choice(self.in_transit))

    def lose(self):
        if self.in_transit:
            self.in_transit.pop(self.chance.randrange(len(self.in_transit)))
            self.has_lost_messages = True

    def kill_worker(self):
        dead = self.workers.pop(self.chance.randrange(len(self.workers)))
        self.workers.append(self._new("decode"))
        self.work = {attempt: work for attempt, work in self.work.items() if work.worker != dead}

    def kill_scheduler(self):
        self.leader = self._new("scheduler")
        self.work = {attempt: work for attempt, work in self.work.items() if work.worker}

    def heartbeat(self):
        """As a real one does, it notices lost messages, and the gateway then joins again."""
        if self.has_lost_messages:
            self._link.connected = False
            self.gateway.on_disconnect(0)
            self.work, self.in_transit, self.has_lost_messages = {}, [], False  # the cluster drops a dead gateway's
            self._connect()
            return
        worker = DecodeStatus(
            model=self.model.name, revision="r", tokenizer=self.model.tokenizer_fingerprint, context=512
        )
        members = {
            self._link.id: GatewayStatus(),
            self.leader: SchedulerStatus(),
            **dict.fromkeys(self.workers, worker),
        }
        self.gateway.on_cluster(Cluster(self.leader, members, time.monotonic(), frozenset(members)))

    async def settle(self, tasks):
        """A reliable network, until the tasks are done."""
        for _ in range(2000):
            self.heartbeat()
            self.advance()
            while self.in_transit:
                self.deliver()
            await asyncio.sleep(0)
            if all(task.done() for task in tasks):
                return
        raise AssertionError("a request waits for ever")

    def post(self, command, on_reply):
        """Of the link's channel: an entry is added to a queue."""
        request = decode(command[-1])
        self.submitted.append(request.attempt)
        if request.epoch == self.leader:
            self.work[request.attempt] = Work(request, request.epoch, tokens=request.generated)
        self.in_transit.append(partial(on_reply, b"1-0"))

    def tell(self, command):
        """Of the link's channel: a queue's expiry is renewed."""

    def _on_sent(self, to, message):
        work = self.work.get(message.request.attempt if isinstance(message, Adopt) else getattr(message, "attempt", ""))
        if not (work and self._link.connected):
            return
        if isinstance(message, Adopt):
            work.scheduler = to
        elif isinstance(message, Cancel) and to in (
            work.worker,
            work.scheduler if work.scheduler == self.leader else "",
        ):
            del self.work[message.attempt]

    def _tell_gateway(self, message):
        self.in_transit.append(partial(self.gateway.on_message, message, 0))

    def _connect(self):
        self._link.id, self._link.connected = f"{self.gateway.links.name}-{next(self._serials)}", True
        self.heartbeat()

    def _new(self, role):
        return f"{role}-{next(self._serials)}"
