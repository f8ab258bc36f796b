"""What is done to the cluster. Each fault is undone before the next, so that every service has a spare."""

import asyncio
import itertools
import random
import secrets
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

from foretype.broker.cluster import Cluster
from foretype.broker.keys import Keys, keys_of
from foretype.broker.locator import Locator
from foretype.model.spec import parse_model
from foretype.protocol.errors import StartupError
from foretype.protocol.names import Role
from foretype.protocol.request import Priority
from foretype.stack.processes import Child
from foretype.stack.stack import Stack
from foretype_studies.chaos.namespaces import Host
from foretype_studies.chaos.traffic import Gateway, Traffic

WORKERS = ("prefill-worker", "decode-worker")
SERVICES = ("gateway", "scheduler", *WORKERS)
Fault = tuple[str, Callable[[], Awaitable[None]]]


class Faults:
    """Only the first process of each service is ever killed. The second keeps running, so that a leak shows."""

    def __init__(self, stack: Stack, traffic: Traffic, gateway: Gateway, hosts: list[Host], seed: int) -> None:
        self._stack = stack
        self._traffic = traffic
        self._gateway = gateway
        self._hosts = hosts
        self._random = random.Random(seed)
        self._model = parse_model(stack.settings.model).name
        self._outage_s = 1.5 * stack.settings.lease_s

    def endless(self) -> Iterator[Fault]:
        """Every kind once, in a seeded order, and then again."""
        kinds: list[Fault] = [
            ("restart Redis", self._restart_redis),
            ("fill Redis", self._fill_redis),
            ("delete a key", self._delete_a_key),
            ("trim unread entries", self._trim_unread),
            ("trim a gateway's inboxes", self._trim_gateways_inboxes),
            ("fail the hand-offs", self._fail_handoffs),
        ]
        for service in SERVICES:
            kinds += [
                (f"kill a {service}", partial(self._kill, service)),
                (f"pause a {service}", partial(self._pause, service)),
            ]
        kinds += [(f"drain a {service}", partial(self._kill, service, signal.SIGTERM)) for service in WORKERS]
        if self._hosts:
            kinds += [("cut a worker off", self._cut_off), ("part the workers from each other", self._isolate)]
        return itertools.chain.from_iterable(self._random.sample(kinds, len(kinds)) for _ in itertools.count())

    async def wait_for_recovery(self) -> None:
        while True:
            try:
                await asyncio.to_thread(self._stack.wait_until_joined)
                break
            except StartupError:  # Redis is still starting, unless something has died
                if not all(child.is_running for child in self._stack.group.children):
                    raise
                await asyncio.sleep(0.1)
        if not self._gateway.is_up:
            await self._gateway.connect()

    async def _kill(self, service: str, how: signal.Signals = signal.SIGKILL) -> None:
        victim, spare = self._stack.children(service)
        if service == "scheduler" and all(_leader_in(self._stack, view) is spare for view in await self._views()):
            await self._freeze(spare, self._outage_s)  # so that the victim takes the lead
            await self.wait_for_recovery()
        elif service == "gateway":
            self._gateway.is_up = False
            self._gateway.kills += 1
        elif service in WORKERS and how == signal.SIGKILL:
            self._traffic.worker_killed_at = time.monotonic()
        victim.signal(how)
        await asyncio.to_thread(victim.process.wait)
        if how == signal.SIGKILL:
            await asyncio.sleep(self._outage_s)
        await asyncio.to_thread(victim.start)

    async def _pause(self, service: str) -> None:
        if service == "scheduler":
            child = _leader_in(self._stack, self._random.choice(await self._views()))
        else:
            child = self._random.choice(self._stack.children(service))
        await self._freeze(child, self._outage_s * self._random.choice([0.3, 1, 1]))  # within its lease, or beyond

    async def _freeze(self, child: Child, seconds: float) -> None:
        child.signal(signal.SIGSTOP)
        await asyncio.sleep(seconds)
        child.signal(signal.SIGCONT)

    async def _restart_redis(self) -> None:
        [redis] = self._stack.children("redis")
        await asyncio.to_thread(redis.kill)
        await asyncio.sleep(self._random.uniform(0, 1))
        await asyncio.to_thread(redis.start)

    async def _fill_redis(self) -> None:
        _, limit = await self._redis("CONFIG", "GET", "maxmemory")
        await self._redis("CONFIG", "SET", "maxmemory", 1)
        await asyncio.sleep(self._outage_s)
        await self._redis("CONFIG", "SET", "maxmemory", limit)

    async def _delete_a_key(self) -> None:
        view = self._random.choice(await self._views())
        keys = self._keys_of(view)
        await self._redis("HSET", keys.members, "note", "not a heartbeat")
        inbox = keys.inbox(self._random.choice(sorted(view.members)))
        await self._remove(
            "DEL", self._random.choice([inbox, inbox, inbox, keys.members, keys.leader, self._queue(view)])
        )
        await asyncio.sleep(1)

    async def _trim_unread(self) -> None:
        """Empties a queue, or the inbox of a scheduler or a worker."""
        view = self._random.choice(await self._views())
        if self._random.random() < 0.5:
            await self._trim_while_paused(_leader_in(self._stack, view), [self._queue(view)])
            return
        members = [member for member, status in sorted(view.members.items()) if status.role is not Role.GATEWAY]
        member = self._random.choice(members)
        pid = view.members[member].pid
        reader = next(child for child in self._stack.group.children if child.process.pid == pid)
        await self._trim_while_paused(reader, [self._keys_of(view).inbox(member)])

    async def _trim_gateways_inboxes(self) -> None:
        gateway = self._random.choice(self._stack.children("gateway"))
        inboxes = [
            self._keys_of(view).inbox(member)
            for view in await self._views()
            for member, status in view.members.items()
            if status.pid == gateway.process.pid
        ]
        await self._trim_while_paused(gateway, inboxes)

    async def _trim_while_paused(self, reader: Child, streams: list[str]) -> None:
        """The pause is shorter than the lease. It outlasts the trim, so the reader finds what followed the loss."""
        pause_s = self._outage_s / 4
        before_s = self._random.uniform(0, pause_s)
        reader.signal(signal.SIGSTOP)
        await asyncio.sleep(before_s)
        for stream in streams:
            await self._remove("XTRIM", stream, "MAXLEN", 0)
        await asyncio.sleep(pause_s - before_s)
        reader.signal(signal.SIGCONT)
        await asyncio.sleep(2)

    async def _fail_handoffs(self) -> None:
        """A prefill worker comes back with the wrong secret, so every receiver gives up on it."""
        victim = self._stack.children("prefill-worker")[0]
        variables = victim.variables
        victim.variables = variables | {"FORETYPE_CLUSTER_SECRET": secrets.token_hex(16)}
        await self._kill(victim.name, signal.SIGTERM)
        await self.wait_for_recovery()
        await asyncio.sleep(2 * self._outage_s)
        victim.variables = variables
        await self._kill(victim.name, signal.SIGTERM)

    async def _views(self) -> list[Cluster]:
        return (await asyncio.to_thread(self._stack.snapshot)).partitions

    def _keys_of(self, view: Cluster) -> Keys:
        return keys_of(view.partition, self._stack.settings.partitions, is_cluster=False)

    def _queue(self, view: Cluster) -> str:
        return self._keys_of(view).queue(self._model, Priority.INTERACTIVE)

    async def _remove(self, command: str, key: str, *arguments: str | int) -> None:
        if key.endswith(f"{self._model}:{Priority.INTERACTIVE.label}"):
            self._traffic.purged_at = time.monotonic()
        await self._redis(command, key, *arguments)

    async def _redis(self, *command: str | int) -> Any:
        channel, _ = await Locator(self._stack.settings).open(0, self._stack.settings.partitions)
        with channel:
            return await channel.call(*command)

    async def _cut_off(self) -> None:
        host = self._random.choice(self._hosts)
        await asyncio.to_thread(host.set_connected, False)
        await asyncio.sleep(2 * self._outage_s)
        await asyncio.to_thread(host.set_connected, True)

    async def _isolate(self) -> None:
        for host in self._hosts:
            await asyncio.to_thread(host.set_isolated, True)
        await asyncio.sleep(2 * self._outage_s)
        for host in self._hosts:
            await asyncio.to_thread(host.set_isolated, False)


async def leader_of(stack: Stack) -> Child:
    return _leader_in(stack, (await asyncio.to_thread(stack.snapshot)).cluster)


def _leader_in(stack: Stack, view: Cluster) -> Child:
    pid = view.members[view.leader].pid if view.leader else 0
    schedulers = stack.children("scheduler")
    return next((child for child in schedulers if child.process.pid == pid), schedulers[0])
