"""Where every call enters, on either protocol. It gets an id, is authenticated, takes a slot, and is listed."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from foretype.keys.file import ApiKey
from foretype.protocol.errors import RequestError
from foretype.protocol.open_requests import Stage
from foretype_gateway.acceptance import new_request_id
from foretype_gateway.access.authentication import Authenticator
from foretype_gateway.access.call import Call
from foretype_gateway.access.quotas import Quotas
from foretype_gateway.access.slots import Slots
from foretype_gateway.open_calls import OpenCall, OpenCalls
from foretype_gateway.request_log import RequestRecord, for_client, log_refusal
from foretype_gateway.usage import UsageMetrics


class Gate:
    def __init__(
        self,
        gateway_name: str,
        authenticator: Authenticator,
        slots: Slots,
        quotas: Quotas,
        open_calls: OpenCalls,
        usage: UsageMetrics,
    ) -> None:
        self._gateway_name = gateway_name
        self._authenticator = authenticator
        self._slots = slots
        self._quotas = quotas
        self._open_calls = open_calls
        self._usage = usage

    def new_call(self, protocol: str, peer: str, headers: Mapping[str, Any], timeout_s: float | None = None) -> Call:
        return Call(new_request_id(self._gateway_name), protocol, peer, headers, timeout_s)

    def authenticate(self, call: Call) -> ApiKey:
        """All that a call with no body to read needs."""
        return self._authenticator.authenticate(call)

    def viewer(self, call: Call) -> ApiKey:
        return self._authenticator.viewer(call)

    def log_refusal(self, call: Call, method: str, error: RequestError) -> None:
        """Not for what `open_completion` raises, which it has logged. `foretype why` lists both kinds."""
        line = log_refusal(call, self._authenticator.identify(call), method, error)
        self._open_calls.ended.add(line, time.time())

    @contextmanager
    def open(self, call: Call) -> Iterator[OpenCall]:
        """Goes around a call from before its body is read. An operator or a revocation may end it at any wait."""
        key = self._authenticator.authenticate(call)
        task = asyncio.current_task()
        assert task
        open_call = OpenCall(call, key, Stage.WAITING, lambda _: task.cancel())
        self._slots.take(key)
        self._open_calls.add(open_call)
        try:
            yield open_call
        except asyncio.CancelledError:
            if open_call.ended_by and open_call.completion is None and not task.uncancel():
                raise open_call.ended_by from None
            raise
        finally:
            self._open_calls.remove(open_call)
            self._slots.release(key)

    @asynccontextmanager
    async def open_counted(self, call: Call) -> AsyncIterator[ApiKey]:
        """As `open`, for work such as tokenizing, which counts against the key's limits as a completion does."""
        with self.open(call) as open_call:
            async with self._quotas.counting(open_call.key):
                yield open_call.key

    @contextmanager
    def open_completion(self, call: Call) -> Iterator[OpenCall]:
        """As `open`, and its outcome is counted, logged and traced."""
        record = RequestRecord(call, self._usage, self._open_calls.ended)
        open_call = None
        try:
            with self.open(call) as open_call:
                open_call.traceparent = record.traceparent
                yield open_call
        except BaseException as raised:
            error = for_client(call, raised)
            record.write(open_call.key if open_call else self._authenticator.identify(call), open_call, error)
            raise error from None
        record.write(open_call.key, open_call, None)

    @contextmanager
    def open_stream(self, call: Call, key: ApiKey, close: Callable[[RequestError], None]) -> Iterator[OpenCall]:
        """An editing stream takes no slot: documents have a limit of their own, and each suggestion is a completion."""
        open_call = OpenCall(call, key, Stage.EDITING, close)
        self._open_calls.add(open_call)
        try:
            yield open_call
        finally:
            self._open_calls.remove(open_call)
