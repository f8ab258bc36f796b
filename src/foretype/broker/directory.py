"""Which gateway last served an editor, looked up by the fingerprints of its window.

It is a table of fixed size, so it needs no cleaning and holds nothing of the text. Where two editors share a slot, the
worst that follows is a question to a gateway that knows nothing.
"""

import asyncio
from collections import Counter
from typing import NamedTuple

from foretype.broker.link import Link

SLOTS = 1 << 18
_IDLE_S = 3600
_REPEAT_MS = 250


class Holders(NamedTuple):
    gateways: list[str]  # the likeliest first
    is_all_ours: bool  # every fingerprint leads to this gateway, so it need not claim them
    was_sent_elsewhere: bool  # another gateway has just been sent the same window


async def look_up(link: Link, fingerprints: list[bytes], window_digest: bytes) -> Holders:
    holders, first_taker = await asyncio.gather(
        link.channel.call("HMGET", link.keys.editors, *map(_slot, fingerprints)),
        link.channel.call("SET", link.keys.window(window_digest), link.id, "NX", "GET", "PX", _REPEAT_MS),
    )
    own_id = link.id.encode()
    votes = Counter(filter(None, holders))
    likeliest = [gateway.decode(errors="replace") for gateway, _ in votes.most_common()]
    return Holders(likeliest, votes[own_id] == len(fingerprints), first_taker not in (None, own_id))


def claim(link: Link, fingerprints: list[bytes]) -> None:
    slots_and_values: list[int | str] = []
    for fingerprint in fingerprints:
        slots_and_values += (_slot(fingerprint), link.id)
    link.execute(("HSET", link.keys.editors, *slots_and_values))
    link.execute(("EXPIRE", link.keys.editors, _IDLE_S))


def _slot(fingerprint: bytes) -> int:
    return int.from_bytes(fingerprint) % SLOTS
