"""A gateway with made-up editors, which asks of Redis and the schedulers what a real one does."""

import asyncio
import itertools
import random
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec import Raw, msgpack
from msgspec.structs import replace

from foretype.broker.cluster import Cluster
from foretype.broker.directory import EditorDirectory
from foretype.broker.errors import BrokerError
from foretype.broker.links import Links
from foretype.broker.queues import QueueEntry, enqueue
from foretype.kv import BLOCK_TOKENS
from foretype.protocol.errors import RequestError
from foretype.protocol.messages import Message, QueuedRequest, Refused, Request, Tokens
from foretype.protocol.names import Role, partition_for
from foretype.protocol.prompts import for_scheduler
from foretype.protocol.request import Priority, SamplingParams, StopConditions
from foretype.protocol.status import GatewayStatus
from foretype.startup.settings import ServiceSettings
from foretype_studies.simulated_workers import REVISION, STEPS, TOKENS_A_STEP

_TENANTS = 20
_JUMP_SHARE = 0.05  # of the keystrokes, as in the recorded edits
_NEW_LINE_SHARE = 0.05
_VOCABULARY = 49_152
_FINGERPRINTS = 8  # of a window


@dataclass
class _Editor:
    name: str
    tenant: str
    prompt: list[int]
    fingerprints: list[bytes]
    request: QueuedRequest = field(init=False)  # for that prompt


class SimulatedGateway:
    """Its editors type at the end of long prompts, and now and then jump to a place that nobody has cached."""

    def __init__(self, settings: ServiceSettings, model: str, editors: int, prompt_tokens: int, seed: int) -> None:
        self.links = Links(settings, Role.GATEWAY, self)
        self._leaders: dict[int, str | None] = {}
        self.answered = self.refused = 0
        self.on_answer: Callable[[], None] = lambda: None
        self._model = model
        self._prompt_tokens = prompt_tokens
        self._random = random.Random(seed)
        self._text = self._random.choices(range(_VOCABULARY), k=64 * prompt_tokens)
        self._serials = (f"{seed}-{serial}" for serial in itertools.count())
        self._editors = [_Editor(f"{seed}-{each}", str(each % _TENANTS), [], []) for each in range(editors)]
        self._directory = EditorDirectory()
        self._lookups: set[asyncio.Task[None]] = set()

    @property
    def is_ready(self) -> bool:
        return all(self._leaders.get(link.partition) for link in self.links)

    def type_key(self) -> None:
        """As one of several gateways does, it first looks whether another knows the editor."""
        lookup = asyncio.create_task(self._look_up_and_submit(self._next_editor()))
        self._lookups.add(lookup)
        lookup.add_done_callback(self._lookups.discard)

    def submit(self, editor: _Editor | None = None) -> None:
        editor = editor or self._next_editor()
        link = self.links[partition_for(editor.name.encode(), len(self.links))]
        request = replace(
            editor.request,
            attempt=f"{next(self._serials)}.0.1",
            gateway=link.id,
            epoch=self._leaders[link.partition] or "",
            created=link.now(),
        )
        enqueue(link, request, self._on_submitted)

    def _next_editor(self) -> _Editor:
        editor = self._random.choice(self._editors)
        if not editor.prompt or self._random.random() < _JUMP_SHARE:
            start = self._random.randrange(len(self._text) - self._prompt_tokens)
            editor.prompt = self._text[start : start + self._prompt_tokens]
            editor.fingerprints = [self._random.randbytes(12) for _ in range(_FINGERPRINTS)]
            editor.request = self._request_of(editor)
            return editor
        if self._random.random() < _NEW_LINE_SHARE:
            editor.fingerprints = [*editor.fingerprints[1:], self._random.randbytes(12)]
        editor.prompt.append(self._random.randrange(_VOCABULARY))
        if len(editor.prompt) % BLOCK_TOKENS:
            editor.request = _extended(editor.request, editor.prompt[-1])
        else:
            editor.request = self._request_of(editor)
        return editor

    def _request_of(self, editor: _Editor) -> QueuedRequest:
        request = Request(
            attempt="",
            gateway="",
            epoch="",
            model=self._model,
            revision=REVISION,
            tenant=editor.tenant,
            priority=Priority.INTERACTIVE,
            created=0,
            editor=editor.name,
            prompt=editor.prompt,
            sampling=SamplingParams(),
            ending=StopConditions(STEPS * TOKENS_A_STEP, 1024),
        )
        return for_scheduler(request)

    async def _look_up_and_submit(self, editor: _Editor) -> None:
        link = self.links[partition_for(f"key of {editor.name}".encode(), len(self.links))]
        with suppress(*BrokerError):
            if not (await self._directory.look_up(link, editor.fingerprints, secrets.token_bytes(12))).is_all_ours:
                self._directory.claim(link, editor.fingerprints)
        self.submit(editor)

    def _on_submitted(self, result: QueueEntry | RequestError) -> None:
        self.refused += isinstance(result, RequestError)

    def on_message(self, message: Message, partition: int) -> None:
        self.refused += isinstance(message, Refused)
        for _ in range(sum(output.done for output in message.outputs) if isinstance(message, Tokens) else 0):
            self.answered += 1
            self.on_answer()

    def status(self, partition: int) -> GatewayStatus:
        return GatewayStatus(host="simulated")

    def on_cluster(self, cluster: Cluster) -> None:
        self._leaders[cluster.partition] = cluster.leader

    def on_disconnect(self, partition: int) -> None:
        self.refused += 1


def _extended(request: QueuedRequest, token: int) -> QueuedRequest:
    """By a token that completes no block. Encoding it all again would take cores from what is being measured."""
    tokens, encoded = request.prompt_tokens + 1, bytes(request.prompt)
    prompt = encoded[:1] + tokens.to_bytes(2) + encoded[3:] + msgpack.encode(token)  # an array of 16 to 65,535
    return replace(request, prompt=Raw(prompt), prompt_tokens=tokens)
