"""Lets an editor move between gateways, so that a proxy may send each keystroke to any of them.

The gateway that gets a keystroke asks the one that got the last for what it remembers. That passes through an inbox,
as prompts do, and does not stay in Redis. If anything here fails, the editor is merely taken for a new one.
"""

import asyncio
import secrets
from contextlib import suppress

import msgspec
from msgspec import Struct, field

from foretype.broker.connection import BrokerError
from foretype.broker.directory import EditorDirectory
from foretype.broker.link import Link
from foretype.broker.membership import Cluster
from foretype.protocol.messages import EditorFound, FindEditor, Role
from foretype_gateway.editors import Editors, Place, Sighting
from foretype_gateway.suggestions import Suggestion, Suggestions

_PATIENCE = 1 / 8  # of a lease, for Redis and the other gateway together; by default about what a lost anchor costs
_PLACES_SENT = 2


class Memories(Struct):
    places: list[Place] = field(default_factory=list)
    suggestions: list[Suggestion] = field(default_factory=list)


class Roaming:
    def __init__(self, link: Link, lease_s: float, editors: Editors, suggestions: Suggestions) -> None:
        self._link, self._editors, self._suggestions = link, editors, suggestions
        self._patience_s = _PATIENCE * lease_s
        self._directory = EditorDirectory(link)
        self._others: set[str] = set()
        self._questions: dict[str, asyncio.Future[bytes]] = {}

    async def fetch(self, sighting: Sighting) -> tuple[list[Place], bool]:
        """The editor's places at another gateway, and whether another has just been sent the same window."""
        places: list[Place] = []
        is_repeat = False
        if self._others and self._link.connected:  # a lone gateway pays nothing for this
            with suppress(*BrokerError, msgspec.MsgspecError):
                async with asyncio.timeout(self._patience_s):
                    holders, is_repeat = await self._directory.look_up(sighting.fingerprints, sighting.digest)
                    holder = next((each for each in holders if each in self._others or each == self._link.id), None)
                    if holder in self._others:
                        places = await self._ask(str(holder), sighting.fingerprints)
        return places, is_repeat

    def claim(self, sighting: Sighting) -> None:
        """Only once the editor is known here, so that an answer to another gateway never has to wait."""
        if self._others:
            self._directory.claim(sighting.fingerprints)

    def on_cluster(self, cluster: Cluster) -> None:
        self._others = {name for name, status in cluster.members.items() if status.role is Role.GATEWAY} - {
            self._link.id
        }

    def on_message(self, message: FindEditor | EditorFound) -> None:
        if isinstance(message, FindEditor):
            places = self._editors.candidates(message.fingerprints)[:_PLACES_SENT]
            suggestions = self._suggestions.export(key for place in places for key in place.suggestions)
            memories = msgspec.msgpack.encode(Memories(places, suggestions))
            self._link.send(message.gateway, EditorFound(message.question, memories))
        elif (answer := self._questions.pop(message.question, None)) and not answer.done():
            answer.set_result(message.memories)

    async def _ask(self, gateway: str, fingerprints: list[bytes]) -> list[Place]:
        question = secrets.token_hex(8)
        answer = self._questions[question] = asyncio.get_running_loop().create_future()
        try:
            self._link.send(gateway, FindEditor(question, self._link.id, fingerprints))
            memories = msgspec.msgpack.decode(await answer, type=Memories)
        finally:
            self._questions.pop(question, None)
        for suggestion in memories.suggestions:
            self._suggestions.adopt(suggestion)
        return memories.places
