import asyncio
import importlib.metadata
from contextlib import suppress

import pytest

from foretype.broker.connection import connect, in_time
from foretype.startup.settings import ServiceSettings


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


@pytest.mark.parametrize("url", ["redis://127.0.0.1:1", "redis+sentinel://127.0.0.1:1/main"])
def test_a_new_connection_reads_no_package_metadata_from_disk(url, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: pytest.fail(f"the version of {name} was read"))
    connect(ServiceSettings(redis_url=url)).connection_pool.make_connection()
