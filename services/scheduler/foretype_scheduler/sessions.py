"""What the scheduler remembers of each editor."""

from dataclasses import dataclass, field

from cachetools import LRUCache

from foretype.protocol.messages import Request

MAX_SESSIONS = 100_000


@dataclass(slots=True)
class Session:
    decode_worker: str = ""  # where its latest request was placed
    # These two are used only if the client names its session.
    newest_created: float = 0.0  # requests that were created before this are superseded
    open_attempts: dict[str, float] = field(default_factory=dict)  # by id: when each was created

    def supersede_before(self, created: float) -> list[str]:
        """Returns the open attempts that are no longer wanted."""
        newest = self.newest_created = max(self.newest_created, created)
        return [attempt_id for attempt_id, its_created in self.open_attempts.items() if its_created < newest]


class Sessions:
    def __init__(self) -> None:
        self._named: LRUCache[tuple[str, str], Session] = LRUCache(MAX_SESSIONS)
        self._inferred: LRUCache[tuple[str, str], Session] = LRUCache(MAX_SESSIONS)

    def named(self, tenant: str, name: str) -> Session:
        return _get_or_create(self._named, tenant, name)

    def of(self, request: Request) -> Session:
        """The session that it names, or else that of the editor which its gateway has inferred."""
        if request.session:
            return _get_or_create(self._named, request.tenant, request.session)
        return _get_or_create(self._inferred, request.tenant, request.editor)


def _get_or_create(sessions: LRUCache[tuple[str, str], Session], tenant: str, name: str) -> Session:
    """An empty name gives a new session that is not kept."""
    if not name:
        return Session()
    try:
        return sessions[tenant, name]
    except KeyError:
        session = sessions[tenant, name] = Session()
        return session
