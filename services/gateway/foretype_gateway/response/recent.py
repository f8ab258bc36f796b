"""The log lines of this gateway's recent requests, kept for `foretype why` whatever the log level is."""

import heapq
from collections.abc import Iterator
from datetime import UTC, datetime
from operator import attrgetter

import msgspec
from msgspec import Struct

from foretype.protocol.ended_requests import MAX_LISTED, SLOW_MS, LogLine
from foretype.protocol.messages import EndedFound, FindEnded

CAPACITY = 4096  # of each of the two kinds, at under 1 KB a request, or 2 KB with a long error

_encode = msgspec.msgpack.Encoder().encode


class _Entry(Struct, gc=False):
    """The line stays encoded, beside what a question selects it by."""

    ended_at: float  # on the wall clock
    ms: float
    id: str
    client_request_id: str
    priority: str
    line: bytes


class _FairHistory:
    """When it is full, the keys with the most entries lose their older ones. So a flood pushes out mainly its own."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._size = 0
        self.by_key: dict[tuple[str, str], list[_Entry]] = {}  # by tenant and name; the oldest first

    def add(self, tenant: str, key: str, entry: _Entry) -> None:
        if self._size >= self._capacity:
            self._make_room()
        self.by_key.setdefault((tenant, key), []).append(entry)
        self._size += 1

    def _make_room(self) -> None:
        """It frees a quarter at least, as the keys that it spares hold half at most."""
        half_a_share = self._capacity / len(self.by_key) / 2
        for entries in self.by_key.values():
            if len(entries) > half_a_share:
                del entries[: (len(entries) + 1) // 2]
        self.by_key = {key: entries for key, entries in self.by_key.items() if entries}
        self._size = sum(map(len, self.by_key.values()))


class RecentRequests:
    """Slow, late and failed requests are kept apart, so that the many ordinary ones do not push them out."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._ordinary = _FairHistory(capacity)
        self._troubled = _FairHistory(capacity)

    def add(self, line: LogLine, ended_at: float) -> None:
        ms, priority = float(line.get("ms", 0)), str(line.get("priority", ""))
        is_ordinary = ms <= SLOW_MS and "late" not in line and "cause" not in line
        entry = _Entry(
            ended_at, ms, str(line["request_id"]), str(line.get("client_request_id", "")), priority, _encode(line)
        )
        (self._ordinary if is_ordinary else self._troubled).add(str(line["tenant"]), str(line["key"]), entry)

    def answer(self, question: FindEnded, gateway: str) -> EndedFound:
        matching = list(self._matching(question))
        rank = attrgetter("ended_at" if question.latest else "ms")
        lines = [_line_of(entry) for entry in heapq.nlargest(min(question.limit, MAX_LISTED), matching, key=rank)]
        return EndedFound(gateway, lines, len(matching))

    def _matching(self, question: FindEnded) -> Iterator[_Entry]:
        matches = question.selection.matches
        for history in (self._ordinary, self._troubled):
            for (tenant, key), entries in history.by_key.items():
                for each in entries:
                    if each.ended_at >= question.since and matches(
                        each.id, each.client_request_id, tenant, key, each.priority
                    ):
                        yield each


def _line_of(entry: _Entry) -> LogLine:
    line: LogLine = {"time": datetime.fromtimestamp(entry.ended_at, UTC).isoformat(timespec="milliseconds")}
    line.update(msgspec.msgpack.decode(entry.line))
    return line
