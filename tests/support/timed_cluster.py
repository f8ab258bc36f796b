"""A real gateway and a real scheduler in one process, before workers of a stated speed that the test steps."""

import asyncio
import math
import time
from collections import Counter

from foretype.broker.cluster import Cluster
from foretype.broker.keys import Keys
from foretype.broker.queues import QueueEntry
from foretype.kv import common_length
from foretype.protocol.messages import Cancel, Microbatch, Output, Progress, Tokens
from foretype.protocol.prompts import ReceivedPrompts, decode_queued
from foretype.protocol.status import DecodeStatus, GatewayStatus, SchedulerStatus
from foretype.startup.settings import SchedulerSettings
from foretype_gateway.main import Gateway
from foretype_gateway.request import CompletionRequest, StopOptions
from foretype_gateway.response.completion import Completion
from foretype_scheduler.dispatcher import Dispatcher
from foretype_scheduler.telemetry import Telemetry


class TimedCluster:
    """One decode worker. It answers a request at once, and keeps background work until `compute_background`."""

    def __init__(self, settings, catalog, token_s):
        self.gateway = Gateway(settings, catalog)
        [[self.model]] = catalog.models.values()
        self.model.doubling_position = math.inf  # as in the worker here, every token takes the same time
        self.scheduler = Dispatcher("scheduler", SchedulerSettings(), self, Telemetry())
        self.asked, self.background = [], {}  # requests: the answered ones, and those that the worker holds
        self.sent = Counter()  # by the gateway, of each type of message
        self._token_s, self._workers_started = token_s, 0
        self._link = link = self.gateway.links[0]
        link.keys, link.channel, link.send = Keys("foretype:"), self, self._from_gateway
        link.id, link.connected = f"{self.gateway.links.name}-1", True
        self.replace_worker()

    def replace_worker(self):
        self._workers_started += 1
        self._worker, self._cached, self._prompts = f"decode-{self._workers_started}", [], ReceivedPrompts()
        self.background.clear()
        sizes = {"context": 8192, "max_running": 8, "kv_blocks": 10_000, "step_s": 1e-3, "token_s": self._token_s}
        names = {"model": self.model.name, "revision": "r", "tokenizer": self.model.tokenizer_fingerprint}
        members = {
            self._link.id: GatewayStatus(),
            "scheduler": SchedulerStatus(gives_estimates=True),
            self._worker: DecodeStatus(pid=self._workers_started, **sizes, **names),
        }
        self.scheduler.on_members(members, self._link.now(), self._link.now())
        self.gateway.on_cluster(Cluster("scheduler", members, time.monotonic(), frozenset(members)))

    async def ask(self, given, within_ms=100_000, key="", max_tokens=1, **fields):
        """Returns the completion. The default time is long enough to be the same however slowly the test runs."""
        request = CompletionRequest(
            [given], ending=StopOptions(max_tokens=max_tokens, answer_within_ms=within_ms), **fields
        )
        gate = self.gateway.gate
        with gate.open_completion(gate.new_call("grpc", "", {"authorization": f"Bearer {key}"})) as open_call:
            await self.gateway.pipeline.complete(request, open_call, time.monotonic(), Completion.whole)
        await self.settle()
        return open_call.completion

    async def compute_background(self):
        for attempt in list(self.background):
            self._finish(self.background.pop(attempt))
        await self.settle()

    async def settle(self):
        for _ in range(10):
            await asyncio.sleep(0)

    def text_of(self, request):
        return self.model.spell_with_control_tokens(request.prompt).decode() + request.tail.decode()

    def post(self, command, on_reply):
        """Of the gateway's channel: an entry is added to a queue."""
        request = decode_queued(command[-1])
        self._soon(lambda: self.scheduler.on_request(request, QueueEntry("queue", b"1-0"), self._link.now(), True))

    def tell(self, command):
        """Of the gateway's channel: a queue's expiry is renewed."""

    def remove_entry(self, entry):
        """Of the scheduler's outbox."""

    def send(self, to, message):
        if to == self._link.id:
            self._soon(self.gateway.on_message, message, 0)
        elif to == "scheduler":
            self._soon(self.scheduler.on_message, message, self._link.now())
        elif to == self._worker and isinstance(message, Cancel):
            self.background.pop(message.attempt, None)
        elif to == self._worker and isinstance(message, Microbatch):
            for assignment in message.assignments:
                self._start(assignment)

    def _from_gateway(self, to, message):
        self.sent[type(message)] += 1
        self.send(to, message)

    def _start(self, assignment):
        request = assignment.request
        request.prompt = self._prompts.apply(request.attempt, assignment.prompt)
        if request.background:
            self.background[request.attempt] = request
        else:
            self.asked.append(request)
            self._finish(request)

    def _finish(self, request):
        scope, prompt = request.cache_scope, request.prompt
        cached = max((common_length(other, prompt) for its, other in self._cached if its == scope), default=0)
        self._cached.append((scope, prompt))
        end = self.model.end_tokens[: request.ending.max_tokens]
        output = Output(request.attempt, len(request.generated), list(end), done=True, cached_tokens=cached)
        self.send(self._link.id, Tokens(self._worker, [output]))
        self.send("scheduler", Progress(finished={request.attempt: 1}))

    def _soon(self, call, *arguments):
        asyncio.get_running_loop().call_soon(call, *arguments)
