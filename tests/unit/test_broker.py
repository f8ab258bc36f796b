import asyncio
from contextlib import suppress

import pytest

from foretype.broker.connection import in_time


async def test_a_cancellation_that_a_library_swallows_still_ends_the_task():
    async def keep_asking():
        for _ in range(2):
            async with in_time():
                with suppress(asyncio.CancelledError):
                    await asyncio.sleep(0.05)

    task = asyncio.create_task(keep_asking())
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
