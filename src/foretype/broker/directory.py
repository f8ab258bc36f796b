"""Which gateway last served an editor, looked up by the fingerprints of its window.

It is a table of fixed size, so it needs no cleaning and holds nothing of the text. Where two editors share a slot, the
worst that follows is a question to a gateway that knows nothing.
"""

import asyncio
from collections import Counter
from typing import NamedTuple

from cachetools import TTLCache

from foretype.broker.link import Link

SLOTS = 1 << 18
_IDLE_S = 3600
REPEAT_MS = 250  # the same window, sent to another gateway within this time, is a repeat
_MOST_REMEMBERED = 1 << 15  # fingerprints
_REMEMBERED_S = 30


class Holders(NamedTuple):
    gateways: list[str]  # the likeliest first
    is_all_ours: bool  # every fingerprint leads to this gateway, so it need not claim them
    was_sent_elsewhere: bool  # another gateway has just been sent the same window


class EditorDirectory:
    """A gateway that takes an editor over asks its last one. So until a gateway is asked, it need not look again.

    The asker's claim reaches Redis after its question. Until then the table still names the gateway that was asked,
    which must not believe it: nobody would ask it a second time, and both would keep the editor.
    """

    def __init__(self) -> None:
        # By fingerprint: this gateway's id when the table named it, or the id of one that has asked for it since.
        self._known_holders: TTLCache[bytes, str] = TTLCache(_MOST_REMEMBERED, _REMEMBERED_S)

    async def look_up(self, link: Link, fingerprints: list[bytes], window_digest: bytes) -> Holders:
        gateway = link.id
        if all(self._known_holders.get(fingerprint) == gateway for fingerprint in fingerprints):
            return Holders([gateway], is_all_ours=True, was_sent_elsewhere=False)
        stored, first_taker = await asyncio.gather(
            link.channel.call("HMGET", link.keys.editors, *map(_slot, fingerprints)),
            link.channel.call("SET", link.keys.window(window_digest), gateway, "NX", "GET", "PX", REPEAT_MS),
        )
        votes: Counter[str] = Counter()
        for fingerprint, holder in zip(fingerprints, stored, strict=True):
            if holder == gateway.encode():
                votes[self._known_holders.get(fingerprint, gateway)] += 1
            elif holder:
                votes[holder.decode(errors="replace")] += 1
        is_all_ours = votes[gateway] == len(fingerprints)
        if is_all_ours:
            self._known_holders.update(dict.fromkeys(fingerprints, gateway))
        likeliest = [holder for holder, _ in votes.most_common()]
        return Holders(likeliest, is_all_ours, first_taker not in (None, gateway.encode()))

    def on_asked(self, asker: str, fingerprints: list[bytes]) -> None:
        self._known_holders.update(dict.fromkeys(fingerprints, asker))

    def claim(self, link: Link, fingerprints: list[bytes]) -> None:
        slots_and_values: list[int | str] = []
        for fingerprint in fingerprints:
            self._known_holders.pop(fingerprint, None)
            slots_and_values += (_slot(fingerprint), link.id)
        link.execute(("HSET", link.keys.editors, *slots_and_values))
        link.execute(("EXPIRE", link.keys.editors, _IDLE_S))


def _slot(fingerprint: bytes) -> int:
    return int.from_bytes(fingerprint) % SLOTS
