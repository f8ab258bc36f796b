"""A process's connection to the cluster: its heartbeat, its inbox, and everything it sends.

After any trouble with Redis, a message may have been lost in either direction. So the process forgets its work and
joins again under a new id. To the others that looks like a death, and the one recovery path takes over.
"""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import lru_cache
from typing import Any, Protocol

import msgspec
from redis.exceptions import OutOfMemoryError

from foretype.broker import keys
from foretype.broker.connection import (
    BODY_FIELD,
    BrokerError,
    Command,
    StreamReader,
    as_refusal,
    connect,
    describe_address,
    explain,
    in_time,
)
from foretype.broker.diagnosis import describe_isolation
from foretype.broker.membership import Cluster, Lapsed, Membership
from foretype.broker.scripts import ScriptRunner
from foretype.protocol import messages
from foretype.protocol.errors import RequestError
from foretype.protocol.messages import Message, Role
from foretype.protocol.status import MemberStatus
from foretype.startup.settings import ServiceSettings

log = logging.getLogger(__name__)

BEAT_S = 0.2
_REJOIN_S = 0.1
_READ_ENTRIES = 512
_READ_BLOCK_MS = 1000
_DELETE_WITHIN_MS = 100
_ISOLATED_FOR_LEASES = 3  # before it is logged, as services rarely start at the same moment
_MAX_UNSENT = 200_000  # commands

# Only a member may write. A leader keeps its lead for as long as it is a member, so a former leader cannot write.
# After the sender's id, the arguments are the commands, each preceded by its length.
# A command that fails does not stop the others. The reply has the number and the error of each that did,
# and then the results of all, if they are wanted.
_RUN_COMMANDS = """
if not redis.call('ZSCORE', KEYS[1], ARGV[1]) then return false end
local at, number, failures, results = 2, 0, {}, {}
while at <= #ARGV do
    local last = at + ARGV[at]
    local reply = redis.pcall(unpack(ARGV, at + 1, last))
    if type(reply) == 'table' and reply.err then table.insert(failures, {number, reply.err}) end
    if wants_results then table.insert(results, type(reply) == 'string' and reply or '') end
    at, number = last + 1, number + 1
end
return {failures, results}
"""
# At its maxmemory, Redis refuses only new work. Running work must go on, since finishing it frees memory.
_SEND = "#!lua flags=allow-oom\nlocal wants_results = false" + _RUN_COMMANDS
_SUBMIT = "#!lua\nlocal wants_results = true" + _RUN_COMMANDS
OnSubmitted = Callable[
    [bytes | RequestError], None
]  # gets the command's result if that is a string, or Redis's refusal


class Member(Protocol):
    def status(self) -> MemberStatus: ...

    def on_message(self, message: Message) -> None: ...

    def on_cluster(self, cluster: Cluster) -> None:
        """After every heartbeat."""

    def on_disconnect(self) -> None:
        """Everything sent or expected under the old id is void."""


class Link:
    def __init__(self, settings: ServiceSettings, role: Role, member: Member) -> None:
        self._settings = settings
        self._role = role
        self._member = member
        self.client = connect(settings)
        self.scripts = ScriptRunner(self.client)
        self._membership = Membership(self.scripts, settings.lease_s)
        self._unsent: list[Command] = []
        self._unsubmitted: list[tuple[Command, OnSubmitted]] = []
        self._entries_read = 0
        self._has_unsent = asyncio.Event()
        self._all_sent = asyncio.Event()
        self._all_sent.set()
        self.id = ""
        self.connected = False
        self.problem = "Redis is unreachable"  # why it is not connected, in words that a client may see
        self.redis_address = describe_address(settings)
        self.isolation = ""  # set while it is connected, but has found no scheduler there
        self._isolated_since = 0.0

    def now(self) -> float:
        return self.cluster_time(time.monotonic())

    def cluster_time(self, monotonic: float) -> float:
        """A moment of this host's monotonic clock, on Redis's."""
        return monotonic + self._membership.clock_offset

    def send(self, to: str, message: Message) -> None:
        """In order, and without waiting. NOMKSTREAM keeps a dead member's inbox from being created again."""
        self.execute(("XADD", keys.inbox(to), "NOMKSTREAM", "*", *entry_fields(message)))

    def execute(self, command: Command) -> None:
        if self.connected:
            self._unsent.append(command)
            self._has_unsent.set()
            self._all_sent.clear()

    def submit(self, command: Command, on_submitted: OnSubmitted) -> None:
        """For new work, which Redis may refuse."""
        if self.connected:
            self._unsubmitted.append((command, on_submitted))
            self._has_unsent.set()
            self._all_sent.clear()

    async def flush(self) -> None:
        await self._all_sent.wait()

    async def run(self, *companions: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Stays a member until cancelled. Companions run for as long as each id lasts, and may use Redis too."""
        last_complaint = ""
        try:
            while True:
                try:
                    await self._join_and_serve(companions)
                except* (*BrokerError, Lapsed) as trouble:
                    cause = trouble.exceptions[0]
                    self.problem = str(as_refusal(cause))
                    if self.connected or self.problem != last_complaint:
                        reason = cause if isinstance(cause, Lapsed) else explain(self._settings, cause)
                        log.warning("out of the cluster, and trying to join: %s", reason)
                    last_complaint = self.problem
                self._disconnect()
                # The address may lead to another server by now, while the old one still answers as a replica.
                with suppress(*BrokerError):
                    async with in_time():
                        await self.client.connection_pool.disconnect()
                await asyncio.sleep(_REJOIN_S)
        finally:
            with suppress(*BrokerError):
                await self._send_unsent_and_leave()

    async def _join_and_serve(self, companions: tuple[Callable[[], Coroutine[Any, Any, None]], ...]) -> None:
        new_id = f"{self._role}-{secrets.token_hex(5)}"
        cluster = await self._membership.beat(new_id, self._member.status(), replacing=self.id)
        self.id = new_id
        self.connected = True
        self._entries_read = 0
        log.info("joined the cluster as %s, in Redis at %s", self.id, self.redis_address)
        self._on_cluster(cluster)
        async with asyncio.TaskGroup() as tasks:
            for task in (self._keep_beating, self._keep_reading, self._keep_sending, *companions):
                tasks.create_task(task())

    def _disconnect(self) -> None:
        was_connected = self.connected
        self.connected = False
        self.isolation = ""
        self._unsent.clear()
        self._unsubmitted.clear()
        self._all_sent.set()
        if was_connected:
            self._member.on_disconnect()

    async def _keep_beating(self) -> None:
        while True:
            await asyncio.sleep(min(BEAT_S, self._settings.lease_s / 4))
            if len(self._unsent) + len(self._unsubmitted) > _MAX_UNSENT:
                raise Lapsed("Redis does not keep up with what this process sends")
            cluster = await self._membership.beat(self.id, self._member.status())
            if self._membership.removed_from_inbox > self._entries_read:
                raise Lapsed("unread entries were removed from its inbox")
            self._on_cluster(cluster)

    def _on_cluster(self, cluster: Cluster) -> None:
        isolation = describe_isolation(cluster, self.redis_address)
        if isolation != self.isolation:
            self.isolation, self._isolated_since = isolation, cluster.as_of
        if isolation and cluster.as_of - self._isolated_since > _ISOLATED_FOR_LEASES * self._settings.lease_s:
            log.warning("%s", isolation)
            self._isolated_since = math.inf  # once is enough
        self._member.on_cluster(cluster)

    async def _keep_reading(self) -> None:
        inbox = keys.inbox(self.id)
        read = ("XREAD", "COUNT", _READ_ENTRIES, "BLOCK")
        async with StreamReader(self.client) as reader:
            handled: list[bytes] = []
            while True:
                # What the last read brought is deleted after this one, so that both replies wake this process once.
                if handled:
                    following = (*read, _DELETE_WITHIN_MS, "STREAMS", inbox, handled[-1])
                    entries = await reader.read(following, ("XDEL", inbox, *handled))
                else:
                    entries = await reader.read((*read, _READ_BLOCK_MS, "STREAMS", inbox, 0))
                handled = [entry_id for _, entry_id, _ in entries]
                self._entries_read += len(entries)
                for _, _, body in entries:
                    if message := parse(body):
                        self._member.on_message(message)

    async def _keep_sending(self) -> None:
        while await self._has_unsent.wait():
            self._has_unsent.clear()
            await self._send_unsent()

    async def _send_unsent(self) -> None:
        commands, self._unsent = self._unsent, []
        submissions, self._unsubmitted = self._unsubmitted, []
        failures, _ = await self._run_commands(_SEND, commands)
        for number, error in failures.items():
            name = commands[number][0]
            # An inbox of the wrong type is left to its owner, who notices it and joins again.
            if name == "XADD" and not error.startswith("WRONGTYPE"):
                raise Lapsed(f"a message was lost: {error}")
            _complain_once(f"Redis refuses {name!s}: {error}")
        try:
            failures, results = await self._run_commands(_SUBMIT, [command for command, _ in submissions])
        except OutOfMemoryError as error:
            for _, on_submitted in submissions:
                on_submitted(as_refusal(error))
        else:
            for number, (command, on_submitted) in enumerate(submissions):
                key = command[1]
                on_submitted(as_refusal(f"{failures[number]} ({key!s})") if number in failures else results[number])
        if not (self._unsent or self._unsubmitted):
            self._all_sent.set()

    async def _run_commands(self, script: str, commands: list[Command]) -> tuple[dict[int, str], list[bytes]]:
        if not commands:
            return {}, []
        arguments = [part for command in commands for part in (len(command), *command)]
        reply = await self.scripts.run(script, [keys.LEASES], [self.id, *arguments])
        if reply is None:
            raise Lapsed("its lease ran out, or Redis restarted")
        failures, results = reply
        return {number: error.decode(errors="replace") for number, error in failures}, results

    async def _send_unsent_and_leave(self) -> None:
        if self.connected:
            with suppress(Lapsed):
                await self._send_unsent()
            await self._membership.leave(self.id)
        await self.client.aclose()


@lru_cache(maxsize=256)
def _complain_once(text: str) -> None:
    log.warning("%s", text)


def entry_fields(message: Message) -> Command:
    return "kind", type(message).__name__.lower(), BODY_FIELD, messages.encode(message)


def parse(body: bytes | None) -> Message | None:
    try:
        message: Message = messages.decode(body or b"")
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
        log.warning("dropped an entry that is not a version %d message", messages.VERSION)
        return None
    return message
