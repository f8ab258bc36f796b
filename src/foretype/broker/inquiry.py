"""How a command asks the gateways for their open requests. Only they know all: Redis has just those that are queued."""

import secrets
import time
from dataclasses import dataclass

from foretype.broker import keys
from foretype.broker.connection import BrokerError, StreamReader, connect, describe_address, explain, in_time
from foretype.broker.link import entry_fields, parse
from foretype.broker.scripts import ScriptRunner
from foretype.broker.snapshot import take_snapshot
from foretype.protocol.errors import StartupError
from foretype.protocol.messages import FindRequests, RequestsFound, Role
from foretype.protocol.open_requests import RequestSummary, Selection
from foretype.startup.settings import ServiceSettings

ANSWER_WITHIN_S = 5
_READ_BLOCK_MS = 200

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
    members = (await take_snapshot(settings)).cluster.members
    awaited = {name for name, status in members.items() if status.role is Role.GATEWAY}
    if not awaited:
        raise StartupError(f"no gateway has joined Redis at {describe_address(settings)}; check --redis-url")
    question = FindRequests(f"command-{secrets.token_hex(5)}", selection, cancel)
    inbox = keys.inbox(question.reply_to)
    found: list[RequestSummary] = []
    try:
        async with connect(settings) as client, StreamReader(client) as reader:
            inboxes = [inbox, *map(keys.inbox, awaited)]
            await ScriptRunner(client).run(_ASK, inboxes, [2 * ANSWER_WITHIN_S, *entry_fields(question)])
            give_up_at = time.monotonic() + ANSWER_WITHIN_S
            last_read = b"0"
            while awaited and time.monotonic() < give_up_at:
                entries = await reader.read(("XREAD", "BLOCK", _READ_BLOCK_MS, "STREAMS", inbox, last_read))
                for _, entry_id, body in entries:
                    last_read = entry_id
                    if isinstance(answer := parse(body), RequestsFound):
                        awaited.discard(answer.gateway)
                        found += answer.requests
            async with in_time():
                await client.delete(inbox)
    except BrokerError as error:
        raise StartupError(explain(settings, error)) from None
    return Findings(sorted(found, key=lambda request: -request.age_s), sorted(awaited))
