"""Lets an editor move between gateways, so that a proxy may send each keystroke to any of them.

The gateway that gets a keystroke asks the one that got the last for what it remembers. That passes through an inbox,
as prompts do, and does not stay in Redis. If anything here fails, the editor is treated as a new one.
"""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec import Struct, field

from foretype.broker.connection import BrokerError
from foretype.broker.directory import EditorDirectory
from foretype.broker.link import Link
from foretype.broker.membership import Cluster
from foretype.protocol.messages import EditorFound, FindEditor, Role
from foretype_gateway.prompt.editors import Editors, EditorState, WindowSignature
from foretype_gateway.prompt.suggestions import Suggestion, Suggestions

# The share of a lease that Redis and the other gateway may take together. With the default lease, that is about the
# time that recomputing a prompt with a lost anchor would take.
_TIMEOUT_SHARE = 1 / 8
_STATES_SENT = 2


class Memories(Struct):
    """The body of an EditorFound message."""

    places: list[EditorState] = field(default_factory=list)
    suggestions: list[Suggestion] = field(default_factory=list)


class EditorSync:
    def __init__(
        self, link: Link, lease_s: float, editors: Editors, suggestions: Suggestions, on_moved: Callable[[str], None]
    ) -> None:
        """`on_moved` gets the name of each editor that another gateway takes over."""
        self._on_moved = on_moved
        self._link = link
        self._editors = editors
        self._suggestions = suggestions
        self._timeout_s = _TIMEOUT_SHARE * lease_s
        self._directory = EditorDirectory(link)
        self._other_gateways: set[str] = set()
        self._questions: dict[str, asyncio.Future[bytes]] = {}

    async def fetch(self, signature: WindowSignature) -> tuple[list[EditorState], bool]:
        """The editor's states at another gateway, and whether another gateway has just been sent the same window."""
        states: list[EditorState] = []
        is_repeat = False
        if not (self._other_gateways and self._link.connected):
            return states, is_repeat
        with suppress(*BrokerError, msgspec.MsgspecError):
            async with asyncio.timeout(self._timeout_s):
                holders, is_repeat = await self._directory.look_up(signature.fingerprints, signature.digest)
                alive = [each for each in holders if each in self._other_gateways or each == self._link.id]
                if alive and alive[0] in self._other_gateways:
                    states = await self._ask(alive[0], signature.fingerprints)
        return states, is_repeat

    def claim(self, signature: WindowSignature) -> None:
        """Call it after `Editors.visit`, so that a gateway which then asks for the editor is answered at once."""
        if self._other_gateways:
            self._directory.claim(signature.fingerprints)

    def on_cluster(self, cluster: Cluster) -> None:
        gateways = {name for name, status in cluster.members.items() if status.role is Role.GATEWAY}
        self._other_gateways = gateways - {self._link.id}

    def on_message(self, message: FindEditor | EditorFound) -> None:
        if isinstance(message, FindEditor):
            states = self._editors.candidates(message.fingerprints)[:_STATES_SENT]
            suggestions = self._suggestions.export(key for state in states for key in state.suggestions)
            memories = msgspec.msgpack.encode(Memories(states, suggestions))
            self._link.send(message.gateway, EditorFound(message.question, memories))
            for state in states:
                self._on_moved(state.name)
            return
        answer = self._questions.pop(message.question, None)
        if answer and not answer.done():
            answer.set_result(message.memories)

    async def _ask(self, gateway: str, fingerprints: list[bytes]) -> list[EditorState]:
        question = secrets.token_hex(8)
        answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._questions[question] = answer
        try:
            self._link.send(gateway, FindEditor(question, self._link.id, fingerprints))
            memories = msgspec.msgpack.decode(await answer, type=Memories)
        finally:
            self._questions.pop(question, None)
        for suggestion in memories.suggestions:
            self._suggestions.adopt(suggestion)
        return memories.places
