"""Editors: the decode worker that each was last on, and for those that name a session, its open requests."""

from collections import OrderedDict
from dataclasses import dataclass, field

from foretype_scheduler.scheduled_request import ScheduledRequest

MAX_SESSIONS = 100_000


@dataclass(slots=True)
class Session:
    newest_created: float = 0.0  # requests that were created before this are superseded
    decode_worker: str = ""
    open_requests: set[ScheduledRequest] = field(default_factory=set)

    def supersede_before(self, created: float) -> list[ScheduledRequest]:
        """Returns the open requests that are no longer wanted."""
        self.newest_created = max(self.newest_created, created)
        return [scheduled for scheduled in self.open_requests if scheduled.request.created < self.newest_created]


class Sessions:
    """The least recently used are forgotten first."""

    def __init__(self) -> None:
        self._sessions: OrderedDict[tuple[str, str], Session] = OrderedDict()

    def get(self, tenant: str, name: str) -> Session:
        """An empty name gives a new session that is not kept."""
        if not name:
            return Session()
        if session := self._sessions.get((tenant, name)):
            self._sessions.move_to_end((tenant, name))
            return session
        session = self._sessions[tenant, name] = Session()
        if len(self._sessions) > MAX_SESSIONS:
            self._sessions.popitem(last=False)
        return session
