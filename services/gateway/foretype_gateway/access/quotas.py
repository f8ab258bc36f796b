"""The rate and concurrency of keys and tenants, which all gateways count together in Redis."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from foretype.broker import limits
from foretype.broker.links import Links
from foretype.keys.file import ApiKey
from foretype_gateway.access.admission import Deadline

_UNLIMITED = nullcontext()


class Quotas:
    def __init__(self, links: Links, recovery_s: float) -> None:
        self._limiter = limits.Limiter(links)
        self._recovery_s = recovery_s

    def counting(
        self, key: ApiKey, session: str = "", deadline: Deadline | None = None
    ) -> AbstractAsyncContextManager[None]:
        """Counts one request for as long as the block lasts, or raises RequestError."""
        if not (any(key.quota) or any(key.tenant_quota)):
            return _UNLIMITED
        accounts = [
            limits.Account("this key", key.digest, key.quota),
            limits.Account("this key's tenant", f"tenant {key.tenant}".encode(), key.tenant_quota),
        ]
        patience_s = min(deadline.seconds_left, self._recovery_s) if deadline else self._recovery_s
        return self._counting([account for account in accounts if any(account.quota)], session, patience_s)

    @asynccontextmanager
    async def _counting(self, accounts: list[limits.Account], session: str, patience_s: float) -> AsyncIterator[None]:
        entering = asyncio.create_task(self._limiter.enter(accounts, session, patience_s))

        def leave(entered: asyncio.Task[limits.CountedRequest]) -> None:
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
