"""The dispatcher, with a clock and an outbox in the test's hands."""

import itertools
from collections import defaultdict

from foretype.broker.queues import QueueEntry
from foretype.protocol.messages import Microbatch, Placed, Progress
from foretype.protocol.names import Role
from foretype.protocol.prompts import for_scheduler
from foretype.protocol.status import WORKER_STATUS_TYPES, GatewayStatus
from foretype.startup.settings import SchedulerSettings
from foretype_scheduler.dispatcher import Dispatcher
from foretype_scheduler.telemetry import Telemetry
from foretype_scheduler.waits import Delay
from support.messages import make_request

_starts = itertools.count(0, 10_000)


def prompt(length):
    start = next(_starts)
    return list(range(start, start + length))


class Recorder(Telemetry):
    """Keeps what the real telemetry is told about waits."""

    def __init__(self):
        super().__init__()
        self.waits, self.short_roles, self.blocked = {}, {}, defaultdict(Delay)

    def on_wait_ended(self, attempt, waited):
        super().on_wait_ended(attempt, waited)
        assert attempt.id not in self.waits
        self.waits[attempt.id] = waited

    def on_refused(self, attempt, reason, short_role, now):
        super().on_refused(attempt, reason, short_role, now)
        self.short_roles[attempt.id] = short_role

    def on_blocked(self, model, priority, blocked):
        super().on_blocked(model, priority, blocked)
        self.blocked[priority] = self.blocked[priority].plus(blocked)


class Bench:
    def __init__(self, prefill=1, decode=1, max_running=32, **settings):
        self.sent, self.entries, self.now = defaultdict(list), set(), 0.0
        self.seen = Recorder()
        self.dispatcher = Dispatcher("epoch", SchedulerSettings(**settings), self, self.seen)
        self.members = {"gateway": GatewayStatus()}
        for role, count in ((Role.PREFILL, prefill), (Role.DECODE, decode)):
            for number in range(count):
                self.join(f"{role}{number}", role, max_running if role is Role.DECODE else 32)

    def join(self, name, role, max_running=32, revision="revision", **fields):
        sizes = {"max_running": max_running, "step_tokens": 1024, "kv_blocks": 10_000, "step_s": 0.01, "token_s": 0.001}
        self.members[name] = WORKER_STATUS_TYPES[role](model="model", revision=revision, **sizes | fields)
        self.beat()

    def beat(self):
        self.dispatcher.on_members(dict(self.members), self.now, self.now)

    def send(self, to, message):
        self.sent[to].append(message)

    def remove_entry(self, entry):
        self.entries.remove(entry)

    def submit(self, tokens=None, dispatch=True, **fields):
        request = make_request(tokens or prompt(10), **{"created": self.now} | fields)
        self.entries.add(entry := QueueEntry("queue", request.attempt.encode()))
        self.dispatcher.on_request(for_scheduler(request), entry, self.now, is_alone=dispatch)
        if dispatch:
            self.wait(0)
        return request.attempt

    def tell(self, message):
        self.dispatcher.on_message(message, self.now)
        self.wait(0)

    def finish(self, attempt):
        self.tell(Progress(prefilled=[attempt], landed=[attempt], finished={attempt: 12}))

    def wait(self, seconds):
        self.now += seconds
        self.dispatcher.dispatch(self.now)

    def told(self, kind):
        return {message.attempt: message for message in self.sent["gateway"] if isinstance(message, kind)}

    def batches(self, worker):
        return [
            [one.request.attempt for one in each.assignments]
            for each in self.sent[worker]
            if isinstance(each, Microbatch) and each.assignments
        ]

    def serve_one_by_one(self):
        """The order in which a single place on a single worker is given out."""
        for done in itertools.count():
            placed = list(self.told(Placed))
            if done == len(placed):
                return placed
            self.finish(placed[done])
