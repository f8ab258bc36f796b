"""Below the gateway's own limits, nothing underneath it turns a client away."""

import asyncio
import resource
import signal
import socket
from collections import Counter
from contextlib import ExitStack

import grpc
import pytest

from support.cluster import running_cluster

FEW_FILES = 256


@pytest.fixture(scope="module")
def cluster(tiny):
    with running_cluster(model=f"tiny={tiny}", prefill=0, start=False, log_level="warning") as cluster:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (FEW_FILES, limits[1]))  # for the services to inherit
        try:
            cluster.stack.start_services()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        cluster.wait_until_ready()
        yield cluster


def test_every_call_of_a_burst_reaches_the_gateway(cluster):
    [gateway] = cluster.stack.children("gateway")

    async def burst():
        async with cluster.async_client() as client:
            await client.complete("x", max_tokens=1)
            gateway.signal(signal.SIGSTOP)  # so that they all arrive at once
            calls = [asyncio.create_task(client.complete("x", model="unknown")) for _ in range(3500)]
            await asyncio.sleep(2)
            gateway.signal(signal.SIGCONT)
            return await asyncio.gather(*calls, return_exceptions=True)

    assert Counter(error.code for error in asyncio.run(burst())) == {grpc.StatusCode.NOT_FOUND: 3500}


def test_connections_may_outnumber_the_soft_limit_on_open_files(cluster):
    with ExitStack() as idle:
        for _ in range(FEW_FILES + 50):
            idle.enter_context(socket.create_connection(("127.0.0.1", cluster.settings.http_port)))
        assert cluster.post("x", max_tokens=1).status == 200
