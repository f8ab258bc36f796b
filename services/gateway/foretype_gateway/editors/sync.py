"""Lets an editor move between gateways, so that a proxy may send each keystroke to any of them.

The gateway that gets a keystroke asks the one that got the last for what it remembers. That passes through an inbox,
as prompts do, and does not stay in Redis. If anything here fails, that is counted, and the editor is treated as new.
"""

import asyncio
import secrets
from collections.abc import Callable
from typing import NamedTuple

import msgspec
from msgspec import Struct, field

from foretype.broker.directory import EditorDirectory
from foretype.broker.errors import BrokerError
from foretype.broker.link import Link
from foretype.broker.links import Links
from foretype.protocol.messages import EditorFound, FindEditor
from foretype.protocol.names import partition_for
from foretype_gateway import metrics
from foretype_gateway.editors.recognition import Editors, EditorState, WindowSignature
from foretype_gateway.editors.suggestions import Suggestion, Suggestions
from foretype_gateway.peers import Peers
from foretype_gateway.processes.siblings import NO_SIBLINGS, Siblings

# The share of a lease that Redis and the other gateway may take together. With the default lease, that is about the
# time that recomputing a prompt with a lost anchor would take.
_TIMEOUT_SHARE = 1 / 8
_STATES_SENT = 2


class Memories(Struct):
    """The body of an EditorFound message."""

    places: list[EditorState] = field(default_factory=list)
    suggestions: list[Suggestion] = field(default_factory=list)


class Elsewhere(NamedTuple):
    """What other gateways have of a window."""

    states: list[EditorState]
    is_repeat: bool  # one of them has just been sent the same
    claim_in: Link | None  # where to claim it, if the directory was read and does not lead to this gateway


class EditorSync:
    """An editor is not known until it has been looked up, so its owner decides which partition's directory has it."""

    def __init__(
        self,
        links: Links,
        peers: Peers,
        lease_s: float,
        editors: Editors,
        suggestions: Suggestions,
        on_moved: Callable[[str], None],
    ) -> None:
        """`on_moved` gets the name of each editor that another gateway takes over."""
        self._on_moved = on_moved
        self._links = links
        self._peers = peers
        self._editors = editors
        self._suggestions = suggestions
        self._timeout_s = _TIMEOUT_SHARE * lease_s
        self._directory = EditorDirectory()
        self._questions: dict[str, asyncio.Future[bytes]] = {}
        self._siblings = NO_SIBLINGS

    def share_with(self, siblings: Siblings) -> None:
        self._siblings = siblings

    async def fetch(self, signature: WindowSignature) -> Elsewhere:
        link = next(self._links.connected_from(partition_for(signature.owner, len(self._links))), None)
        # If the look-up fails there is no claim, since the holder would not learn that it has lost the editor.
        found = Elsewhere([], False, None)
        if link is None or not self._peers.are_in(link.partition):
            return found
        try:
            async with asyncio.timeout(self._timeout_s):
                holders = await self._directory.look_up(link, signature.fingerprints, signature.digest)
                found = Elsewhere([], holders.was_sent_elsewhere, None if holders.is_all_ours else link)
                alive = [each for each in holders.gateways if self._peers.has(each, link.partition) or each == link.id]
                if alive and alive[0] != link.id:
                    found.states.extend(await self._ask(link, alive[0], signature.fingerprints))
        except TimeoutError:
            metrics.HANDOVERS_FAILED.labels("timeout").inc()
        except BrokerError:
            metrics.HANDOVERS_FAILED.labels("redis").inc()
        except msgspec.MsgspecError:
            metrics.HANDOVERS_FAILED.labels("unreadable").inc()
        return found

    def claim(self, signature: WindowSignature, found: Elsewhere) -> None:
        """Call it after `Editors.visit`, so that a gateway which then asks for the editor is answered at once."""
        if found.claim_in:
            self._directory.claim(found.claim_in, signature.fingerprints)

    def on_message(self, message: FindEditor | EditorFound) -> None:
        if isinstance(message, FindEditor):
            self._directory.on_asked(message.gateway, message.fingerprints)
            states = self._editors.candidates(message.fingerprints)[:_STATES_SENT]
            suggestions = self._suggestions.export(key for state in states for key in state.suggestions)
            memories = msgspec.msgpack.encode(Memories(states, suggestions))
            self._links.send(message.gateway, EditorFound(message.question, memories))
            for state in states:
                self._on_moved(state.name)
            return
        answer = self._questions.pop(message.question, None)
        if answer and not answer.done():
            answer.set_result(message.memories)

    async def _ask(self, link: Link, gateway: str, fingerprints: list[bytes]) -> list[EditorState]:
        question = secrets.token_hex(8)
        answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._questions[question] = answer
        try:
            link.send(gateway, FindEditor(question, link.id, fingerprints))
            memories = msgspec.msgpack.decode(await answer, type=Memories)
        finally:
            self._questions.pop(question, None)
        for suggestion in memories.suggestions:
            self._suggestions.adopt(suggestion)
        return memories.places
