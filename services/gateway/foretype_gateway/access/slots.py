"""The gateway's limit of open requests, and the share of it that one key or one tenant may take."""

from foretype.keys.file import ApiKey
from foretype.protocol.errors import Fault, RequestError
from foretype_gateway import metrics
from foretype_gateway.access.authentication import Authenticator

# Where there are others, a key or a tenant gets no slot once it holds this many times as many as are free. So one key
# can fill three quarters of the gateway, and one tenant seven eighths. Several that try still leave room for the next.
_KEYS_SLOTS_PER_FREE = 3
_TENANTS_SLOTS_PER_FREE = 7


class Slots:
    """A request takes one before its body is read, so that the limit bounds memory too."""

    def __init__(self, limit: int, authenticator: Authenticator) -> None:
        self._limit = limit
        self._authenticator = authenticator
        self._held: dict[bytes | str, int] = {}  # by a key's digest, and by a tenant's name
        self.in_use = 0
        metrics.OPEN_REQUESTS.set_function(lambda: self.in_use)

    def take(self, key: ApiKey) -> None:
        free = self._limit - self.in_use
        keys_slots, tenants_slots = self._held.get(key.digest, 0), self._held.get(key.tenant, 0)
        if free <= 0:
            raise _overloaded(f"this gateway has its limit of {self.in_use} requests open")
        if self._authenticator.has_several_keys and keys_slots >= _KEYS_SLOTS_PER_FREE * free:
            raise _overloaded(f"this key has {keys_slots} requests open; the gateway keeps the rest for others")
        if self._authenticator.has_several_tenants and tenants_slots >= _TENANTS_SLOTS_PER_FREE * free:
            raise _overloaded(f"this tenant has {tenants_slots} requests open; the gateway keeps the rest for others")
        self.in_use += 1
        self._held[key.digest], self._held[key.tenant] = keys_slots + 1, tenants_slots + 1

    def release(self, key: ApiKey) -> None:
        self.in_use -= 1
        for holder in (key.digest, key.tenant):
            self._held[holder] -= 1
            if not self._held[holder]:
                del self._held[holder]


def _overloaded(reason: str) -> RequestError:
    return RequestError(Fault.OVERLOADED, reason, 0.5)
