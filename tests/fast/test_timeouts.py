"""One timer for many waits."""

import asyncio

import pytest

from foretype_gateway.timeouts import SharedTimeout


async def wait(shared, event):
    with shared:
        await event.wait()


async def test_only_the_waits_that_last_too_long_expire():
    shared, never, at_once = SharedTimeout(0.01), asyncio.Event(), asyncio.Event()
    at_once.set()
    for _ in range(2):  # the timer starts again after it has run out
        first = asyncio.create_task(wait(shared, never))
        await wait(shared, at_once)
        await asyncio.sleep(0.005)
        with pytest.raises(TimeoutError):
            await wait(shared, never)
        assert isinstance(first.exception(), TimeoutError) and not asyncio.current_task().cancelling()


@pytest.mark.parametrize("expires_too", [False, True])
async def test_a_cancellation_stays_one(expires_too):
    shared = SharedTimeout(0 if expires_too else 60)
    task = asyncio.create_task(wait(shared, asyncio.Event()))
    await asyncio.sleep(0)
    shared._expire()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
