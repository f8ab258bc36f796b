"""A process's connection to one partition: its heartbeat, its inbox, and everything it sends there.

After any trouble with Redis, a message may have been lost in either direction. So the process forgets its work in that
partition and joins again under a new id. The others see the old id die, and the gateways submit its requests again.
"""

import asyncio
import logging
import math
import time
import zlib
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Protocol

import msgspec
from redis.exceptions import ResponseError

from foretype.broker.channel import Argument, Channel, Command, script_call
from foretype.broker.cluster import Cluster
from foretype.broker.diagnosis import describe_isolation
from foretype.broker.errors import (
    BrokerError,
    Lapsed,
    OtherVersion,
    SteppingDown,
    as_refusal,
    describe_address,
    explain,
)
from foretype.broker.keys import Keys
from foretype.broker.locator import Locator, partitions_in_use
from foretype.broker.membership import Heartbeat, Membership, look_at, refuse_other_version
from foretype.broker.streams import Entry, StreamReader, entry_fields, parse
from foretype.protocol import messages
from foretype.protocol.errors import StartupError
from foretype.protocol.messages import Message
from foretype.protocol.names import Role, member_id
from foretype.protocol.status import MemberStatus
from foretype.startup.settings import ServiceSettings

log = logging.getLogger(__name__)

BEAT_S = 0.2
_BEATS_PER_S = 50  # of all a partition's members. With more members each beats less often, down to _SLOWEST_BEAT_S.
_SLOWEST_BEAT_S = 0.65
_REJOIN_S = 0.1
_OTHER_VERSION_PAUSE_S = 0.5
_FAULT_PAUSE_S = 1.0
_READ_BLOCK_MS = 2000
_ISOLATED_FOR_LEASES = 3  # before isolation is logged, as services rarely start at the same moment
_SEARCH_S = 2.0
_MAX_UNSENT_BYTES = 256 << 20

# Runs a batch of commands, and has no reply. Each member numbers its batches, and Redis counts them in `sends_key`.
# If the two disagree, a batch was lost. The count is then deleted, so later batches are dropped too, and the sender's
# next heartbeat tells it to join again. Removing a member also deletes its count, so a former leader cannot write.
# The other KEYS are those that the commands use. From ARGV[3] on, each command follows its number of words.
# allow-oom: at its maxmemory, Redis refuses only new work. Running work must go on, since finishing it frees memory.
_SEND = """#!lua flags=allow-oom
local sends_key, member, batch_number = KEYS[1], ARGV[1], tonumber(ARGV[2])
if redis.call('HINCRBY', sends_key, member, 1) ~= batch_number then return redis.call('HDEL', sends_key, member) end
local at = 3
while at <= #ARGV do
    local last = at + ARGV[at]
    local reply = redis.pcall(unpack(ARGV, at + 1, last))
    -- A failed XADD is a lost message. But if the inbox has the wrong type, it is the receiver that must join again.
    if type(reply) == 'table' and reply.err and ARGV[at + 1] == 'XADD' and not string.find(reply.err, 'WRONGTYPE') then
        return redis.call('HDEL', sends_key, member)
    end
    at = last + 1
end
"""

Companion = Callable[[], Coroutine[Any, Any, None]]


class Member(Protocol):
    def status(self, partition: int) -> MemberStatus: ...

    def on_message(self, message: Message, partition: int) -> None: ...

    def on_cluster(self, cluster: Cluster) -> None:
        """Called after every heartbeat."""

    def on_disconnect(self, partition: int) -> None:
        """Messages to and from the old id may have been lost, so the work in this partition must be dropped."""


class Link:
    # These two are set while it is connected.
    channel: Channel
    keys: Keys

    def __init__(self, settings: ServiceSettings, locator: Locator, name: str, partition: int, member: Member) -> None:
        self._settings = settings
        self._locator = locator
        self._name = name
        self._member = member
        self._membership = Membership(partition, settings.lease_s)
        self._joinings = 0
        self._unsent: list[Command] = []
        self._entries_read = 0
        self._last_read = b""  # the id of the last entry read from the inbox, until a heartbeat deletes it
        self._readers = ExitStack()
        self._member_count = 0
        self._isolated_since = 0.0
        self._other_partitions, self._searched_at = 0, -math.inf
        self._log_suffix = f" (partition {partition})" if settings.partitions > 1 else ""
        self.partition = partition
        self.id = ""
        self.connected = False
        self.has_failed = False  # at any time. A link that a worker never uses is disconnected, but has not failed.
        self.is_leaving = False  # it takes no new work from this partition
        self.problem = "Redis is unreachable"  # why it is not connected, in words that a client may see
        self.isolation = ""  # the explanation, while it is connected but finds no leader or no other member

    def now(self) -> float:
        return self.cluster_time(time.monotonic())

    def cluster_time(self, monotonic: float) -> float:
        """Converts a time from this host's monotonic clock to the clock of the partition's Redis."""
        return monotonic + self._membership.clock_offset

    def send(self, to: str, message: Message) -> None:
        """Sends in order, without waiting. NOMKSTREAM keeps a dead member's inbox from being created again."""
        if self.connected:
            self.execute(("XADD", self.keys.inbox(to), "NOMKSTREAM", "*", *entry_fields(message)))

    def execute(self, command: Command) -> None:
        """Queues a command. Those of one turn of the event loop are sent as one batch."""
        if self.connected:
            if not self._unsent:
                asyncio.get_running_loop().call_soon(self._send_unsent)
            self._unsent.append(command)

    async def flush(self) -> None:
        """Waits until Redis has all that was sent, or the connection is lost."""
        if self.connected:
            self._send_unsent()
            with suppress(*BrokerError):
                await self.channel.call("TIME")

    async def open_reader(self) -> Channel:
        """Another connection to the same server, for blocking reads. If it breaks, the link joins again."""
        channel = await self._locator.connect(self._location.address)
        self._readers.enter_context(channel)
        self._tasks.create_task(channel.watch())
        return channel

    async def run(self, *companions: Companion) -> None:
        """Stays a member until cancelled. Companions are tasks that start at each joining, and end with it."""
        last_complaint = ""
        while True:
            pause_s, former = _REJOIN_S, self.id
            try:
                self.channel, self._location = await self._locator.open(self.partition, self._settings.partitions)
                self.keys = self._location.keys
                with self.channel:
                    try:
                        await self._join_and_serve(companions)
                    finally:
                        await self._leave()
            except* SteppingDown as step:
                log.info("%s%s", step.exceptions[0], self._log_suffix)
            except* (*BrokerError, Lapsed) as trouble:
                cause = trouble.exceptions[0]
                self.has_failed = True
                self.problem = str(cause if isinstance(cause, OtherVersion) else as_refusal(cause))
                pause_s = _OTHER_VERSION_PAUSE_S if isinstance(cause, OtherVersion) else pause_s
                if self.id != former or self.problem != last_complaint:
                    reason = cause if isinstance(cause, Lapsed) else explain(self._settings, cause)
                    log.warning("out of the cluster%s, and trying to join: %s", self._log_suffix, reason)
                last_complaint = self.problem
            except* StartupError:
                raise
            except* Exception:
                # A handler may have left its work half done. Joining again drops all work, which gateways resubmit.
                self.has_failed, pause_s = True, _FAULT_PAUSE_S
                self.problem = "this service had an internal error, and is joining again; its log has the cause"
                log.exception("out of the cluster after an internal error%s, and trying to join", self._log_suffix)
            await asyncio.sleep(pause_s)

    async def _join_and_serve(self, companions: tuple[Companion, ...]) -> None:
        with suppress(ResponseError):  # a key of the wrong type, which the join below reports by name
            cluster, _ = await look_at(self.channel, self.keys)
            refuse_other_version(cluster, is_starting=not self.id)
        await self.channel.call("SCRIPT", "LOAD", _SEND)
        await self.channel.try_skipping_replies()
        self._joinings += 1
        new_id = member_id(self._name, self._joinings, self.partition, self._settings.partitions)
        beat = await self._membership.join(self.channel, self.keys, new_id, self._status(), former_member=self.id)
        self.id, self.connected = new_id, True
        self._entries_read, self._last_read = 0, b""
        log.info("joined the cluster as %s, in Redis at %s", self.id, describe_address(self._settings))
        await self._on_beat(beat, entries_read=0)
        with self._readers:
            async with asyncio.TaskGroup() as self._tasks:
                for task in (self.channel.watch, self._keep_beating, *companions):
                    self._tasks.create_task(task())
                inbox = StreamReader(await self.open_reader(), "owner", _READ_BLOCK_MS, self._on_entries)
                inbox.follow([self.keys.inbox(self.id)])

    async def _leave(self) -> None:
        """Tells Redis if it still can, so that the others need not wait for the lease to run out."""
        if self.connected:
            self._send_unsent()
            self.connected = False
            self.isolation = ""
            self._member.on_disconnect(self.partition)
            with suppress(*BrokerError):
                await self._membership.leave(self.channel, self.keys, self.id)

    def _status(self) -> MemberStatus:
        status = self._member.status(self.partition)
        return msgspec.structs.replace(status, draining=status.draining or self.is_leaving)

    async def _keep_beating(self) -> None:
        slowest_s = min(_SLOWEST_BEAT_S, self._settings.lease_s / 3)
        tick_s = min(BEAT_S, self._settings.lease_s / 4)
        phase_s = zlib.crc32(self._name.encode()) / 1000
        due = 0.0
        while True:
            # All links of a process share one phase, so it wakes once a tick, however many partitions it has.
            await asyncio.sleep(tick_s / 2 + (phase_s - time.monotonic() - tick_s / 2) % tick_s)
            if self.channel.unsent_bytes > _MAX_UNSENT_BYTES:
                raise Lapsed("Redis does not keep up with what this process sends")
            status = self._status()
            is_due = time.monotonic() + tick_s > due  # the next tick would be too late
            if is_due or status.role is Role.SCHEDULER or self._membership.has_changed(status):
                due = time.monotonic() + min(self._member_count / _BEATS_PER_S, slowest_s)
                last_read, self._last_read = self._last_read, b""
                entries_read = self._entries_read
                beat = await self._membership.renew(self.channel, self.keys, self.id, status, last_read)
                await self._on_beat(beat, entries_read)

    async def _on_beat(self, beat: Heartbeat, entries_read: int) -> None:
        """`entries_read` is the count when the heartbeat was sent. A later, higher count could hide lost entries."""
        cluster = beat.cluster
        for member in beat.expired_members:
            self.execute(("DEL", self.keys.inbox_prefix.encode() + member))
        if beat.deleted_from_inbox > entries_read:
            raise Lapsed("unread entries were removed from its inbox")
        refuse_other_version(cluster)
        if not cluster.leader and self.partition == 0:
            cluster = replace(cluster, other_partitions=await self._find_other_partitions())
        self._member_count = len(cluster.alive)
        self._note_isolation(cluster)
        self._member.on_cluster(cluster)

    async def _find_other_partitions(self) -> int:
        """Finds another --partitions in use, or 0. Services that differ in it use other keys, and so never meet."""
        if time.monotonic() - self._searched_at > _SEARCH_S:
            self._searched_at = time.monotonic()
            counts = await partitions_in_use(self.channel, self._location.is_cluster)
            self._other_partitions = max(set(counts) - {self._settings.partitions}, default=0)
        return self._other_partitions

    def _note_isolation(self, cluster: Cluster) -> None:
        is_isolated = not cluster.leader or len(cluster.alive) == 1
        isolation = describe_isolation(cluster, describe_address(self._settings)) if is_isolated else ""
        if isolation != self.isolation:
            self.isolation, self._isolated_since = isolation, cluster.as_of
        if isolation and cluster.as_of - self._isolated_since > _ISOLATED_FOR_LEASES * self._settings.lease_s:
            log.warning("%s%s", isolation, self._log_suffix)
            self._isolated_since = math.inf  # once is enough

    def _on_entries(self, entries: list[Entry]) -> None:
        self._last_read = entries[-1][1]  # the next heartbeat deletes the entries up to this one
        self._entries_read += len(entries)
        for _, _, body in entries:
            if message := parse(body, messages.decode):
                self._member.on_message(message, self.partition)

    def _send_unsent(self) -> None:
        commands, self._unsent = self._unsent, []
        if not commands:
            return
        self._membership.last_send += 1
        names: dict[Any, None] = {self.keys.sends: None}
        arguments: list[Argument] = [self.id, self._membership.last_send]
        for command in commands:
            names[command[2 if command[0] == "XGROUP" else 1]] = None
            arguments += (len(command), *command)
        self.channel.tell(script_call(_SEND, list(names), arguments))
        self.channel.flush()
