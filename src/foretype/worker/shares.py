"""Shares a worker's batch out among the partitions that it serves, so that their schedulers cannot overfill it.

Each scheduler fills only the slots of its share. A slot goes to another only after the first has confirmed that it no
longer fills it. The shares are even until a scheduler says that requests wait; then the slots that the others do not
use go to it. Each priority is shared out by itself, since less urgent work counts as room.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from foretype.protocol.messages import Demand, Message, Share
from foretype.protocol.names import partition_of
from foretype.protocol.request import Priority

_SPARE_SHARE = 4  # while others are short, a partition keeps this part of its even share beyond what it uses


def _zeros() -> list[int]:
    return [0] * len(Priority)


@dataclass
class _Claim:
    scheduler: str
    held: list[int]  # the most that the scheduler may be filling
    share: Share
    needed: list[int] = field(default_factory=_zeros)
    is_confirmed: bool = True  # its latest share is


class Shares:
    def __init__(self, slots: int, running: Callable[[], dict[int, list[int]]]) -> None:
        """`running` gives the worker's sequences for each partition that has any, by priority as in a Share."""
        self._slots = slots
        self._running = running
        self._claims: dict[int, _Claim] = {}  # by partition, in the order of their turns

    def on_demand(self, demand: Demand, own_id: str) -> list[tuple[str, Message]]:
        """This and the other methods return the messages to send."""
        partition = partition_of(demand.scheduler)
        claim = self._claims.get(partition)
        if claim is None or claim.scheduler != demand.scheduler:
            claim = _Claim(demand.scheduler, _zeros(), Share(own_id, 0, _zeros(), _zeros(), is_contended=False))
            self._claims[partition] = claim
        if demand.serial == claim.share.serial:
            claim.held = list(map(max, demand.held, claim.share.slots))
            claim.is_confirmed = True
        claim.needed = demand.needed
        return self._share_out()

    def drop(self, partition: int) -> list[tuple[str, Message]]:
        return self._share_out() if self._claims.pop(partition, None) else []

    def scheduler_of(self, partition: int) -> str | None:
        claim = self._claims.get(partition)
        return claim.scheduler if claim else None

    def take_turns(self) -> list[tuple[str, Message]]:
        """Call it regularly. Where there are too few slots for all that wait, those that have had theirs go last."""
        for partition, claim in list(self._claims.items()):
            has_had_room = all(slots >= needed for slots, needed in zip(claim.share.slots, claim.needed, strict=True))
            if any(claim.needed) and has_had_room and claim.is_confirmed:
                self._claims[partition] = self._claims.pop(partition)
        return self._share_out(with_load=True)

    def _share_out(self, with_load: bool = False) -> list[tuple[str, Message]]:
        claims = list(self._claims.values())
        if not claims:
            return []
        by_partition = self._running()
        running = [by_partition.get(partition) or _zeros() for partition in self._claims]
        totals = [sum(each[priority] for each in by_partition.values()) for priority in Priority]
        granted = [self._grant(claims, [each[level] for each in running], totals[level], level) for level in Priority]
        messages: list[tuple[str, Message]] = []
        for claim, own, *slots in zip(claims, running, *granted, strict=True):
            last, is_contended = claim.share, len(claims) > 1
            others = [total - count for total, count in zip(totals, own, strict=True)]
            is_new = last.serial == 0 or slots != last.slots or is_contended != last.is_contended
            if is_new or (with_load and others != last.others):
                claim.share = Share(last.worker, last.serial + 1, slots, others, is_contended)
                claim.is_confirmed = False
                messages.append((claim.scheduler, claim.share))
        return messages

    def _grant(self, claims: list[_Claim], running: list[int], total: int, priority: Priority) -> list[int]:
        """As near to each one's due as the slots that nobody may be filling allow."""
        due = divide(self._slots, [claim.needed[priority] for claim in claims], running)
        leaderless = total - sum(running)  # requests of partitions that have no claim just now
        free = max(self._slots - leaderless - sum(claim.held[priority] for claim in claims), 0)
        granted = []
        for claim, slots in zip(claims, due, strict=True):
            more = min(max(slots - claim.held[priority], 0), free)
            free -= more
            claim.held[priority] += more
            granted.append(min(slots, claim.held[priority]))
        return granted


def divide(slots: int, needed: Sequence[int], running: Sequence[int]) -> list[int]:
    """What each partition is due, in the order of their turns. `needed` is 0 for those that have nothing waiting."""
    even, rest = divmod(slots, len(needed))
    short = [index for index, least in enumerate(needed) if least]
    if not short:
        return [even + (index < rest) for index in range(len(needed))]
    due = [0] * len(needed)
    first = short[0]
    due[first] = min(needed[first], slots)
    left = slots - due[first]
    for index, least in enumerate(needed):
        if not least:
            due[index] = min(even, running[index] + even // _SPARE_SHARE, left)
        elif index != first and least <= left:
            due[index] = least
        else:
            continue
        left -= due[index]
    served = [index for index in short if due[index]]
    for _ in range(left):
        due[min(served, key=due.__getitem__)] += 1
    return due
