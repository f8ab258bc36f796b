"""How a command asks the gateways about requests. Only they know all: Redis has just those that are queued."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from foretype.broker.cluster import Cluster
from foretype.broker.errors import BrokerError, describe_address, explain
from foretype.broker.locator import Locator
from foretype.broker.snapshot import take_snapshot
from foretype.broker.streams import entry_fields, parse, stream_entries
from foretype.protocol.errors import StartupError
from foretype.protocol.messages import EndedFound, FindRequests, Message, RequestsFound, decode
from foretype.protocol.names import Role, member_id, new_name
from foretype.protocol.open_requests import RequestSummary, Selection
from foretype.startup.settings import ServiceSettings

ANSWER_WITHIN_S = 5
_READ_BLOCK_MS = 200

_Answer = TypeVar("_Answer", bound=RequestsFound | EndedFound)

# The first key is the inbox for the answers, which expires if the command is killed. The others are the gateways'.
# allow-oom: a flood may be what has filled Redis.
_ASK = """#!lua flags=allow-oom
redis.call('XADD', KEYS[1], 'MAXLEN', 0, '*', 'kind', 'none')
redis.call('EXPIRE', KEYS[1], ARGV[1])
for index = 2, #KEYS do redis.pcall('XADD', KEYS[index], 'NOMKSTREAM', '*', unpack(ARGV, 2)) end
"""


@dataclass(frozen=True)
class Findings:
    requests: list[RequestSummary]  # the oldest first
    silent_gateways: list[str]


async def find_requests(settings: ServiceSettings, selection: Selection, cancel: bool) -> Findings:
    answers, silent = await ask_gateways(settings, lambda inbox: FindRequests(inbox, selection, cancel), RequestsFound)
    found = [request for answer in answers for request in answer.requests]
    return Findings(sorted(found, key=lambda request: -request.age_s), silent)


async def ask_gateways(
    settings: ServiceSettings, make_question: Callable[[str], Message], kind: type[_Answer]
) -> tuple[list[_Answer], list[str]]:
    """Returns the answers, and the gateways that gave none. `make_question` is given the id to reply to.

    Every gateway is a member of every partition, so it asks in the one that has the most of them.
    """
    snapshot = await take_snapshot(settings)
    gateways = {view.partition: _gateways(view) for view in snapshot.partitions}
    partition = max(gateways, key=lambda each: len(gateways[each]))
    awaited = gateways[partition]
    if not awaited:
        raise StartupError(f"no gateway has joined Redis at {describe_address(settings)}; check --redis-url")
    own_id = member_id(new_name("command"), 1, partition, snapshot.partition_count)
    answers: list[_Answer] = []
    try:
        channel, location = await Locator(settings).open(partition, snapshot.partition_count)
        with channel:
            inbox = location.keys.inbox(own_id)
            inboxes = [inbox, *map(location.keys.inbox, awaited)]
            await channel.run(_ASK, inboxes, [2 * ANSWER_WITHIN_S, *entry_fields(make_question(own_id))])
            give_up_at = time.monotonic() + ANSWER_WITHIN_S
            last_read = b"0"
            while awaited and time.monotonic() < give_up_at:
                reply = await channel.call("XREAD", "BLOCK", _READ_BLOCK_MS, "STREAMS", inbox, last_read)
                for _, entry_id, body in stream_entries(reply):
                    last_read = entry_id
                    if isinstance(answer := parse(body, decode), kind):
                        awaited.discard(answer.gateway)
                        answers.append(answer)
            await channel.call("DEL", inbox)
    except BrokerError as error:
        raise StartupError(explain(settings, error)) from None
    return answers, sorted(awaited)


def _gateways(view: Cluster) -> set[str]:
    return {member for member, status in view.members.items() if status.role is Role.GATEWAY}
