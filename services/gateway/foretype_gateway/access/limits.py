"""How much may be asked: the gateway's limit of open requests, and each key's rate and concurrency."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from foretype.broker.limits import Admission, KeyLimiter
from foretype.broker.link import Link
from foretype.protocol.errors import Fault, RequestError
from foretype_gateway import metrics
from foretype_gateway.access.keys_file import ApiKey


class Limits:
    def __init__(self, max_open_requests: int, link: Link) -> None:
        self._max_open_requests = max_open_requests
        self._limiter = KeyLimiter(link)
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
    async def for_key(self, key: ApiKey, session: str) -> AsyncIterator[None]:
        """Counts a request against its key's limits, which all gateways share through Redis."""
        if not (key.requests_per_second or key.max_concurrent):
            yield
            return
        entering = asyncio.create_task(
            self._limiter.enter(key.digest, key.requests_per_second, key.burst, key.max_concurrent, session)
        )

        def leave(entered: asyncio.Task[Admission]) -> None:
            if not entered.cancelled() and entered.exception() is None and key.max_concurrent:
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
