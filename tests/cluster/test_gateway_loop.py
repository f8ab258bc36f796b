"""What runs on the gateway's event loop. The gateway runs in this process, so each call's thread can be seen."""

import asyncio
import os
import socket
import threading
from collections import defaultdict
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import prometheus_client
import pytest

from foretype.client import AsyncClient
from foretype.startup.service import until
from foretype.startup.settings import GatewaySettings
from foretype_gateway.access import admission
from foretype_gateway.editors.recognition import WindowSignature
from foretype_gateway.http import openai
from foretype_gateway.main import Gateway
from foretype_gateway.models.catalog import Catalog
from foretype_gateway.models.served_model import ServedModel
from foretype_gateway.prompt import preparation
from foretype_gateway.rpc import service as rpc_service
from support.cluster import running_cluster

KEY = "s3cret"


@pytest.fixture(scope="module")
def cluster(tiny):
    with running_cluster(model=f"tiny={tiny}", prefill=0) as cluster:
        yield cluster


@pytest.fixture
def settings(cluster, tiny, tmp_path, reserve_port):
    (tmp_path / "keys.toml").write_text(f'[[key]]\ntenant = "team"\nsecret = "{KEY}"\n')
    return GatewaySettings(
        model=f"tiny={tiny}",
        redis_url=cluster.settings.redis_url,
        lease_s=cluster.settings.lease_s,
        api_keys=tmp_path / "keys.toml",
        grpc_port=reserve_port(),
        http_port=reserve_port(),
    )


class Calls:
    """Records, for each watched function, whether it ran on the loop or on a thread."""

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch
        self.seen = defaultdict(set)

    def watch(self, owner, name, only=lambda *_: True):
        original = getattr(owner, name)

        def watched(*arguments, **options):
            if only(*arguments):
                self.seen[name].add("loop" if threading.current_thread() is threading.main_thread() else "thread")
            return original(*arguments, **options)

        self._monkeypatch.setattr(owner, name, watched)

    def take(self):
        seen = dict(self.seen)
        self.seen.clear()
        return seen


@asynccontextmanager
async def serving(gateway, settings):
    """Yields an HTTP session once the gateway is healthy."""
    running = asyncio.create_task(gateway.run())
    url = f"http://127.0.0.1:{settings.http_port}"
    try:
        async with aiohttp.ClientSession(url, headers={"X-Api-Key": KEY}, raise_for_status=True) as http:
            while not running.done():
                with suppress(aiohttp.ClientError):
                    await fetch(http.get("/health"))
                    break
                await asyncio.sleep(0.05)
            yield http
    finally:
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running


async def fetch(request):
    async with request as response:
        return await response.read()


async def test_files_and_addresses_are_never_read_on_the_loop(settings, monkeypatch):
    gateway = Gateway(settings, Catalog(settings))
    calls = Calls(monkeypatch)
    calls.watch(Path, "stat", only=lambda path: path == settings.api_keys)
    calls.watch(Path, "read_text", only=lambda path, *_: path.parent.name == "playground")
    calls.watch(os, "listdir", only=lambda *path: path == ("/dev/fd",))
    calls.watch(socket, "create_server")
    calls.watch(prometheus_client, "generate_latest")
    async with serving(gateway, settings) as http:
        await fetch(http.get("/"))
        await fetch(http.get("/metrics"))
        await until(lambda: "stat" in calls.seen)
        await gateway.drain()
    assert calls.take() == {
        name: {"thread"} for name in ("stat", "read_text", "listdir", "create_server", "generate_latest")
    }


async def test_a_large_request_is_handled_on_threads_and_a_keystroke_on_the_loop(settings, monkeypatch):
    gateway = Gateway(settings, Catalog(settings))
    calls = Calls(monkeypatch)
    calls.watch(openai, "parse_body")
    calls.watch(rpc_service, "parse_request")
    calls.watch(admission, "validate")
    calls.watch(ServedModel, "parse_raw_fim")
    calls.watch(WindowSignature, "__init__")
    calls.watch(preparation, "tokenize")
    steps = ("parse_body", "parse_request", "validate", "parse_raw_fim", "__init__", "tokenize")
    async with serving(gateway, settings) as http, AsyncClient(f"127.0.0.1:{settings.grpc_port}", KEY) as client:
        for lines, where in ((10, "loop"), (40_000, "thread")):
            # Nearly all of it is in another file, which is part of the request's size too.
            prompt = "<|file_sep|>a.py\n" + "x = 1\n" * lines + "<|file_sep|>b.py\n"
            prompt += "<|fim_prefix|>y = <|fim_suffix|>\n<|fim_middle|>"
            await fetch(http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1}))
            await client.complete(prompt, max_tokens=1)
            assert calls.take() == {name: {where} for name in steps}


@pytest.mark.parametrize("stream", [False, True])
async def test_the_scores_of_a_long_prompt_are_formatted_on_a_thread(settings, monkeypatch, stream):
    gateway = Gateway(settings, Catalog(settings))
    calls = Calls(monkeypatch)
    calls.watch(openai.Completions, "choice")
    async with serving(gateway, settings) as http:
        for tokens, where in ((5, "loop"), (500, "thread")):
            body = {"prompt": [7] * tokens, "max_tokens": 1, "echo": True, "logprobs": 20, "stream": stream}
            await fetch(http.post("/v1/completions", json=body))
            assert calls.take() == {"choice": {where}}
