"""How much may be asked: the gateway's limit of open requests, and the rate and concurrency of keys and tenants."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from foretype.broker.limits import Account, Admission, Limiter
from foretype.broker.links import Links
from foretype.keys.file import ApiKey
from foretype.protocol.errors import Fault, RequestError
from foretype_gateway import metrics


class Limits:
    def __init__(self, max_open_requests: int, links: Links, recovery_s: float) -> None:
        self._recovery_s = recovery_s
        self._max_open_requests = max_open_requests
        self._limiter = Limiter(links)
        self.open_requests = 0
        metrics.OPEN_REQUESTS.set_function(lambda: self.open_requests)

    @contextmanager
    def slot(self) -> Iterator[None]:
        """Taken before a request's body is read, so that the limit bounds memory too."""
        if self.open_requests >= self._max_open_requests:
            message = f"this gateway has its limit of {self.open_requests} requests open"
            raise RequestError(Fault.OVERLOADED, message, 0.5)
        self.open_requests += 1
        try:
            yield
        finally:
            self.open_requests -= 1

    @asynccontextmanager
    async def for_key(self, key: ApiKey, session: str, seconds_left: float | None = None) -> AsyncIterator[None]:
        """Counts a request against its key's and its tenant's limits, which all gateways share through Redis."""
        accounts = [
            Account("this key", key.digest, key.quota),
            Account("this key's tenant", f"tenant {key.tenant}".encode(), key.tenant_quota),
        ]
        limited = [account for account in accounts if any(account.quota)]
        if not limited:
            yield
            return
        patience_s = self._recovery_s if seconds_left is None else min(seconds_left, self._recovery_s)
        entering = asyncio.create_task(self._limiter.enter(limited, session, patience_s))

        def leave(entered: asyncio.Task[Admission]) -> None:
            if not entered.cancelled() and entered.exception() is None:
                self._limiter.leave(entered.result())

        try:
            # Shielded: if the client hangs up now, Redis may still count the request, and it must then be released.
            await asyncio.shield(entering)
            yield
        finally:
            if entering.done():
                leave(entering)
            else:
                entering.add_done_callback(leave)
