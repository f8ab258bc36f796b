"""A time-out for waits that are many and nearly always short, such as for a client to take one message."""

import asyncio
import time
from itertools import takewhile
from typing import Any

WRITE_TIMEOUT_S = 30.0  # for a client to take one chunk


class SharedTimeout:
    """`with timeout:` acts as `async with asyncio.timeout(seconds):`, in any number of tasks at once.

    asyncio's own sets and cancels a timer each time, several times for each request. These waits all have one length,
    so they expire in the order in which they began, and one timer serves them all.
    """

    _loop: asyncio.AbstractEventLoop  # while the timer is set. Looking it up for each wait would take a system call.

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._deadlines: dict[Any, float] = {}  # by task, the earliest first
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> None:
        if self._timer is None:
            self._loop = asyncio.get_running_loop()
            self._timer = self._loop.call_later(self.seconds, self._expire)
        self._deadlines[asyncio.current_task(self._loop)] = time.monotonic() + self.seconds

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        task = asyncio.current_task(self._loop)
        assert task
        has_expired = self._deadlines.pop(task, None) is None
        # If something else has cancelled the task as well, that cancellation goes on.
        if has_expired and not task.uncancel() and kind is asyncio.CancelledError:
            raise TimeoutError from None

    def _expire(self) -> None:
        now = time.monotonic()
        for task, _ in list(takewhile(lambda each: each[1] <= now, self._deadlines.items())):
            del self._deadlines[task]
            task.cancel()
        self._timer = None
        if self._deadlines:
            earliest = next(iter(self._deadlines.values()))
            self._timer = self._loop.call_later(earliest - now, self._expire)
