import asyncio
import importlib.metadata
from contextlib import suppress

import pytest

from foretype.broker.connection import connect, in_time
from foretype.broker.scripts import ScriptRunner
from foretype.startup.settings import ServiceSettings
from support.cluster import running_cluster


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


async def test_scripts_outlast_a_flush_and_a_cancelled_call_and_get_their_own_replies():
    with running_cluster(own_redis=True, start=False) as cluster:
        async with connect(cluster.settings) as client:
            scripts = ScriptRunner(client)

            def echo(text):
                return scripts.run("return ARGV[1]", [], [text])

            assert await asyncio.gather(echo("a"), echo(b"b"), echo(3)) == [b"a", b"b", b"3"]
            await client.script_flush()
            assert await echo("loaded again") == b"loaded again"
            await client.client_pause(300)
            unanswered = asyncio.create_task(echo("stale"))
            await asyncio.sleep(0)
            unanswered.cancel()
            assert await echo("fresh") == b"fresh"
