"""Lets an editor move between gateways, so that a proxy may send each keystroke to any of them.

The gateway that gets a keystroke asks the one that got the last for what it remembers. That passes through an inbox,
as prompts do, and does not stay in Redis. If anything here fails, that is counted, and the editor is treated as new.
The processes of one gateway do the same among themselves, without Redis where they can (processes/exchange.py).
"""

import asyncio
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

import msgspec
from msgspec import Struct, field

from foretype.broker.directory import EditorDirectory
from foretype.broker.errors import BrokerError
from foretype.broker.link import Link
from foretype.broker.links import Links
from foretype.protocol.messages import EditorFound, FindEditor
from foretype.protocol.names import name_of, partition_for, partition_of
from foretype_gateway import metrics
from foretype_gateway.editors.recognition import Editors, EditorState, WindowSignature
from foretype_gateway.editors.suggestions import Suggestion, Suggestions
from foretype_gateway.peers import Peers
from foretype_gateway.processes.exchange import EditorExchange
from foretype_gateway.processes.siblings import Siblings

# The share of a lease that Redis and the other gateway may take together. With the default lease, that is about the
# time that recomputing a prompt with a lost anchor would take.
_TIMEOUT_SHARE = 1 / 8
_STATES_SENT = 2


class Memories(Struct):
    """The body of an EditorFound message."""

    places: list[EditorState] = field(default_factory=list)
    suggestions: list[Suggestion] = field(default_factory=list)


_encode_memories = msgspec.msgpack.Encoder().encode
_decode_memories = msgspec.msgpack.Decoder(Memories).decode


class Elsewhere(NamedTuple):
    """What other gateways have of a window."""

    states: Sequence[EditorState]
    is_repeat: bool  # one of them has just been sent the same window
    claim_in: Link | None  # where to claim it, if the directory was read and does not lead to this gateway


_NOWHERE = Elsewhere((), False, None)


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
        self._question_numbers = count()
        self._exchange: EditorExchange | None = None

    def share_with(self, siblings: Siblings) -> None:
        self._exchange = siblings.exchange
        if self._exchange:
            self._exchange.join(self._links.name, self.on_message)

    async def fetch(self, signature: WindowSignature) -> Elsewhere:
        link = next(self._links.connected_from(partition_for(signature.owner, len(self._links))), None)
        if link is None or not (others := self._peers.names_in(link.partition)):
            return _NOWHERE
        # If the look-up fails there is no claim, since the holder would not learn that it has lost the editor.
        found = _NOWHERE
        deadline = asyncio.get_running_loop().time() + self._timeout_s
        try:
            if self._exchange and self._exchange.includes(others):
                found = Elsewhere((), self._exchange.note_window(signature.digest), None)
                holder = self._peers.find(self._exchange.other_holder(signature.fingerprints))
            else:
                async with asyncio.timeout_at(deadline):
                    holders = await self._directory.look_up(link, signature.fingerprints, signature.digest)
                found = Elsewhere((), holders.was_sent_elsewhere, None if holders.is_all_ours else link)
                alive = (each for each in holders.gateways if each == link.id or self._peers.has(each, link.partition))
                holder = next(alive, None)
            if holder and holder != link.id:
                async with asyncio.timeout_at(deadline):
                    states = await self._ask(link, holder, signature.fingerprints)
                return Elsewhere(states, found.is_repeat, found.claim_in)
        except TimeoutError:
            metrics.HANDOVERS_FAILED.labels("timeout").inc()
        except BrokerError:
            metrics.HANDOVERS_FAILED.labels("redis").inc()
        except msgspec.MsgspecError:
            metrics.HANDOVERS_FAILED.labels("unreadable").inc()
        return found

    def claim(self, signature: WindowSignature, found: Elsewhere) -> None:
        """Call it after `Editors.visit`, so that a gateway which then asks for the editor is answered at once."""
        if self._exchange:
            self._exchange.claim(signature.fingerprints)
        if found.claim_in:
            self._directory.claim(found.claim_in, signature.fingerprints)

    def on_message(self, message: FindEditor | EditorFound) -> None:
        if isinstance(message, FindEditor):
            if not (self._exchange and self._exchange.includes(self._peers.names_in(partition_of(message.gateway)))):
                self._directory.on_asked(message.gateway, message.fingerprints)  # the asker claims it in Redis
            states = self._editors.candidates(message.fingerprints)[:_STATES_SENT]
            suggestions = self._suggestions.export(key for state in states for key in state.suggestions)
            self._send(message.gateway, EditorFound(message.question, _encode_memories(Memories(states, suggestions))))
            for state in states:
                self._on_moved(state.name)
            return
        answer = self._questions.pop(message.question, None)
        if answer and not answer.done():
            answer.set_result(message.memories)

    async def _ask(self, link: Link, gateway: str, fingerprints: list[bytes]) -> list[EditorState]:
        question = f"{link.id} {next(self._question_numbers)}"  # a replacement inherits its predecessor's mailbox
        answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._questions[question] = answer
        try:
            self._send(gateway, FindEditor(question, link.id, fingerprints))
            memories = _decode_memories(await answer)
        finally:
            self._questions.pop(question, None)
        for suggestion in memories.suggestions:
            self._suggestions.adopt(suggestion)
        return memories.places

    def _send(self, gateway: str, message: FindEditor | EditorFound) -> None:
        if not (self._exchange and self._exchange.send(name_of(gateway), message)):
            self._links.send(gateway, message)
