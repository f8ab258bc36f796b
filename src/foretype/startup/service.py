"""The life of a service's process: logging, the event loop, and draining on a signal."""

import asyncio
import ctypes
import gc
import logging
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import uvloop

from foretype.broker.requirements import check_redis
from foretype.startup.settings import ServiceSettings
from foretype.telemetry.logs import start_logging
from foretype.telemetry.tracing import start_tracing, stop_tracing

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_OBJECTS_BETWEEN_COLLECTIONS = 10_000  # more than a full step makes, nearly all of which die with it


class Service(Protocol):
    async def run(self) -> None:
        """Serves until cancelled."""

    async def drain(self) -> None:
        """Takes no new work, and returns when the work in hand is done."""


def run_service(
    name: str, settings: ServiceSettings, build: Callable[[], Service], second_signal_stops: bool = True
) -> None:
    exit_on_sigterm_as_init()
    start_logging(name, settings)
    start_tracing(name, settings)
    asyncio.run(check_redis(settings, may_be_away=True))
    service = build()
    freeze_heap()
    try:
        uvloop.run(_run_until_signalled(service, settings.drain_s, second_signal_stops))
    finally:
        stop_tracing()


def exit_on_sigterm_as_init() -> None:
    """A container's first process ignores signals that it has no handler for, and ours come only after loading."""
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))


def freeze_heap() -> None:
    """What has been loaded stays for good. With torch, a full collection that scanned it would take over 100 ms."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # glibc keeps what loading has freed, such as a parsed tokenizer.json, unless it is asked to give it back.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


async def _run_until_signalled(service: Service, drain_s: float, second_signal_stops: bool) -> None:
    running = asyncio.create_task(service.run())
    draining: asyncio.Task[None] | None = None

    async def drain() -> None:
        log.info("draining")
        with suppress(TimeoutError):
            await asyncio.wait_for(service.drain(), drain_s)
        running.cancel()

    def on_signal() -> None:
        nonlocal draining
        if not draining:
            draining = asyncio.create_task(drain())
        elif second_signal_stops:
            running.cancel()

    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    with suppress(asyncio.CancelledError):
        await running


async def until(condition: Callable[[], object], interval_s: float = 0.05) -> None:
    """For rare waits on state that has no event of its own."""
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(interval_s)
