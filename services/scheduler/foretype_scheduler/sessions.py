"""Editors: the decode worker that each was last on, and for those that name a session, its newest request."""

from collections import OrderedDict
from dataclasses import dataclass, field

from foretype_scheduler.task import Task

MAX_SESSIONS = 100_000


@dataclass(slots=True)
class Session:
    newest: float = 0.0
    decode_worker: str = ""
    tasks: set[Task] = field(default_factory=set)


class Sessions:
    def __init__(self) -> None:
        self._sessions: OrderedDict[tuple[str, str], Session] = OrderedDict()

    def get(self, tenant: str, name: str) -> Session:
        """A request without a session gets one of its own."""
        if not name:
            return Session()
        session = self._sessions.setdefault((tenant, name), Session())
        self._sessions.move_to_end((tenant, name))
        if len(self._sessions) > MAX_SESSIONS:
            self._sessions.popitem(last=False)
        return session
