"""The dispatcher among simulated gateways and workers, on a network that loses, repeats and reorders its messages.

As in a real cluster, a process that has lost a message leaves, and another takes its place.
"""

import itertools
import random
from collections import Counter, defaultdict

import pytest

from foretype.broker.queues import QueueEntry
from foretype.protocol.messages import (
    Adopt,
    Cancel,
    Demand,
    Microbatch,
    Placed,
    Progress,
    QueuedRequest,
    Refused,
    Share,
    Supersede,
    Superseded,
)
from foretype.protocol.names import Role
from foretype.protocol.prompts import for_scheduler
from foretype.protocol.request import Priority
from foretype.protocol.status import GatewayStatus
from foretype_scheduler.attempt import IllegalTransition, State
from support.messages import make_request
from support.scheduling import Bench, prompt

SLOTS = 2
FILES = [prompt(length) for length in (10, 40, 200, 200, 700)]


class Simulation(Bench):
    """What it expects follows from the messages alone, and never from the dispatcher's own records."""

    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        self.serials = itertools.count()
        self.in_flight = []  # to the scheduler, each with its sender
        self.must_leave = set()
        self.requests = {}
        self.arrived = set()  # the attempts whose request the scheduler has read
        self.ended = set()  # those that it has refused or superseded, or knows to be over
        self.placed = {}
        self.adopted = {}  # each with its decode worker
        self.running = {}  # on the workers: the attempt's next report
        self.stopped = set()  # a worker and an attempt, for each Cancel from the scheduler
        self.newest = defaultdict(float)  # by session: the latest creation time that the scheduler has heard of
        self.partitions = draw.choice([1, 1, 2])
        super().__init__(
            prefill=draw.choice([0, 1, 2]),
            decode=2,
            max_running=SLOTS,
            partitions=self.partitions,
            max_queue=draw.choice([3, 50]),
            max_batch_size=draw.choice([1, 4]),
            max_queue_wait_s=draw.choice([2, 20]),
            aging_s=1,
        )

    def names(self, *roles):
        return [name for name, status in self.members.items() if status.role in roles]

    def post(self, sender, message):
        self.in_flight.append((sender, message))

    # What the scheduler sends

    def send(self, to, message):
        if isinstance(message, Placed):
            assert message.attempt not in self.placed and message.attempt not in self.ended
            self.placed[message.attempt] = message
        elif isinstance(message, Refused | Superseded):
            assert message.attempt not in self.ended
            assert isinstance(message, Superseded) or message.attempt not in self.placed
            self.ended.add(message.attempt)
        elif isinstance(message, Microbatch):
            for assignment in message.assignments:
                self.start(to, assignment.request)
        elif isinstance(message, Cancel):
            self.stopped.add((to, message.attempt))
            self.running.pop(message.attempt, None)
        elif isinstance(message, Demand) and message.serial == 0:
            self.share(to, SLOTS)

    def start(self, worker, request):
        placed = self.placed[request.attempt]
        assert worker == (placed.prefill_worker or placed.decode_worker) and request.attempt not in self.running
        self.running[request.attempt] = "prefilled" if placed.prefill_worker else "finished"
        self.requests[request.attempt].priority = request.priority  # it may have been promoted
        if not placed.prefill_worker:  # so its room was reserved just now
            sharing = [each for each, other in self.placed.items() if other.decode_worker == worker]
            urgent = [each for each in sharing if self.requests[each].priority <= request.priority]
            assert len(set(urgent) - self.ended) <= SLOTS

    def remove_entry(self, entry):
        self.entries.discard(entry)  # a repeated one is removed again

    # What the others do

    def new_request(self, **fields):
        draw, file = self.random, self.random.choice(FILES)
        request = make_request(
            file if draw.random() < 0.5 else prompt(len(file)),
            gateway=draw.choice(self.names(Role.GATEWAY)),
            tenant=draw.choice(["a", "a", "b"]),
            session=draw.choice(["", "", "", "s"]),
            priority=draw.choice([Priority.INTERACTIVE, *Priority]),
            created=self.now,
            deadline=draw.choice([None, None, self.now + 0.2, self.now + 3]),
            **fields,
        )
        self.requests[request.attempt] = request
        return request

    def ask(self):
        request = self.new_request(resumed=self.random.random() < 0.1)
        self.post(None, for_scheduler(request))

    def adopt(self):
        request, worker = self.new_request(epoch="earlier"), self.random.choice(self.names(Role.DECODE))
        self.adopted[request.attempt] = worker
        self.post(request.gateway, Adopt(for_scheduler(request), worker))

    def cancel(self, attempt=None):
        if attempt := attempt or self.random.choice([*self.requests][-8:] or [None]):
            self.post(self.requests[attempt].gateway, Cancel(attempt))

    def supersede(self):
        self.post(self.random.choice(self.names(Role.GATEWAY)), Supersede("a", "s", self.now))

    def share(self, worker=None, slots=None):
        worker = worker or self.random.choice(self.names(Role.PREFILL, Role.DECODE))
        slots = self.random.randint(0, SLOTS) if slots is None else slots
        self.post(worker, Share(worker, 1 + next(self.serials), [slots] * 3, [0] * 3, is_contended=slots < SLOTS))

    def work(self, attempt=None):
        if not self.running:
            return
        attempt = attempt or self.random.choice(list(self.running))
        placed, report = self.placed[attempt], self.running.pop(attempt)
        worker = placed.prefill_worker if report == "prefilled" else placed.decode_worker
        if worker not in self.members:
            self.cancel(attempt)  # its gateway has noticed
        elif report == "finished":
            self.post(worker, Progress(finished={attempt: 5}))
        else:
            self.post(worker, Progress(**{report: [attempt]}))
            self.running[attempt] = "landed" if report == "prefilled" else "finished"

    def replace(self, name=None):
        name = name or self.random.choice(list(self.members))
        role = self.members.pop(name).role
        successor = f"{role}-{next(self.serials)}"
        if role is Role.GATEWAY:
            self.members[successor] = GatewayStatus()
            self.beat()
        else:
            self.join(successor, role, SLOTS)
        self.ended |= {each for each, placed in self.placed.items() if placed.decode_worker == name}

    def drain(self):
        name = self.random.choice(self.names(Role.PREFILL, Role.DECODE))
        self.members[name].draining = True
        self.must_leave.add(name)
        self.beat()

    def pass_time(self):
        self.now += self.random.choice([0.005, 0.02, 0.02, 0.7])
        self.beat()

    def beat(self):
        self.now += 1e-6
        super().beat()
        self.ended |= {each for each in self.arrived if self.requests[each].gateway not in self.members}

    # The network

    def deliver(self, is_reliable=False):
        if not self.in_flight:
            return
        draw = self.random
        sender, message = self.in_flight.pop(0 if draw.random() < 0.6 else draw.randrange(len(self.in_flight)))
        fate = "delivered" if is_reliable else draw.choices(["delivered", "repeated", "lost"], [16, 3, 1])[0]
        if fate == "lost":
            self.must_leave.add(sender)
            return
        if fate == "repeated":
            self.post(sender, message)
        if isinstance(message, QueuedRequest):
            self.entries.add(entry := QueueEntry("queue", message.attempt.encode()))
            self.arrived.add(message.attempt)
            self.hear_of(message)
            self.dispatcher.on_request(message, entry, self.now, is_alone=draw.random() < 0.6)
            return
        if isinstance(message, Supersede):
            self.hear_of(message)
        self.dispatcher.on_message(message, self.now)
        if isinstance(message, Cancel):
            self.check_workers_were_told(message.attempt)
            self.ended.add(message.attempt)
        elif isinstance(message, Progress):
            self.ended.update(message.finished)

    def hear_of(self, message):
        session = message.tenant, message.session
        self.newest[session] = max(self.newest[session], message.created)

    # What must hold

    def check_workers_were_told(self, attempt):
        if (placed := self.placed.get(attempt)) and attempt not in self.ended:
            workers = filter(None, (placed.prefill_worker, placed.decode_worker))
            assert {(worker, attempt) for worker in workers} <= self.stopped

    def check_records(self):
        attempts = self.dispatcher.attempts.values()
        states = Counter(attempt.state for attempt in attempts)
        assert not states[State.ARRIVED] and not states[State.ENDED]
        assert self.ended.isdisjoint(self.dispatcher.attempts)
        backlogs = [each.backlog for each in self.dispatcher.deployments]
        in_backlogs = sum(backlog.count(priority) for backlog in backlogs for priority in Priority)
        assert self.dispatcher.waiting == in_backlogs == states[State.WAITING]
        unsent = {attempt.id for attempt in attempts if attempt.state is not State.RUNNING}
        assert {entry.entry_id.decode() for entry in self.entries} == unsent
        assert self.dispatcher.needs_a_round or not unsent
        for attempt in attempts:
            request = attempt.request
            assert (attempt.state is State.RUNNING) == (attempt.id in self.placed or attempt.id in self.adopted)
            if request.session and attempt.id not in self.adopted:
                assert request.created >= self.newest[request.tenant, request.session]
        for name, worker in self.dispatcher.deployments.workers.items():
            if worker.status.role is Role.DECODE:
                assert set(worker.placed) == {attempt for attempt in attempts if attempt.decode_worker == name}
            assert worker.counts == [len(worker.at_least_as_urgent(priority)) for priority in Priority]

    def check_nothing_waits_for_idle_workers(self):
        workers = self.dispatcher.deployments.workers.values()
        if all(not each.placed and min(each.slots) and not each.status.draining for each in workers):
            assert not self.dispatcher.waiting

    def step(self):
        weights = {
            self.deliver: 40,
            self.ask: 14,
            self.work: 14,
            self.pass_time: 6,
            self.cancel: 3,
            self.adopt: 1,
            self.supersede: 1,
            self.share: 1,
            self.replace: 0.5,
            self.drain: 0.3,
        }
        [action] = self.random.choices(list(weights), list(weights.values()))
        action()
        self.now += 1e-4
        if self.dispatcher.needs_a_round and self.random.random() < 0.7:
            self.wait(0)
            self.check_nothing_waits_for_idle_workers()
        self.check_records()

    def settle(self):
        """The network heals and the workers finish. Nothing is cancelled that a real gateway would not cancel."""
        for name in sorted(self.must_leave & self.members.keys()):
            self.replace(name)
        for attempt in self.adopted:
            self.cancel(attempt)  # their workers report to the earlier scheduler
        while self.in_flight:
            self.deliver(is_reliable=True)
        for name in self.names(Role.PREFILL, Role.DECODE):
            self.share(name, SLOTS)
        for _ in range(200):
            while self.in_flight:
                self.deliver(is_reliable=True)
            self.beat()
            self.wait(0.02)
            self.check_records()
            for attempt in list(self.running):
                self.work(attempt)
            if not self.in_flight and not self.dispatcher.attempts:
                return


@pytest.mark.parametrize("seed", range(120))
def test_every_attempt_ends_once_and_leaves_nothing_behind(seed):
    cluster = Simulation(seed)
    for _ in range(400):
        cluster.step()
    cluster.settle()

    assert cluster.placed and cluster.arrived <= cluster.ended
    assert not cluster.dispatcher.attempts and not cluster.dispatcher.waiting and not cluster.entries
    cluster.wait(1)
    assert not cluster.dispatcher.needs_a_round
    for worker in cluster.dispatcher.deployments.workers.values():
        assert not worker.placed and worker.counts == worker.sizes == [0, 0, 0]
    for deployment in cluster.dispatcher.deployments:
        assert deployment.decoders.counts == deployment.prefillers.counts == [0, 0, 0]
        assert not deployment.backlog.sheddable


def test_a_report_of_progress_does_not_end_an_attempt_that_no_worker_has():
    bench = Bench(max_running=1)
    running, waiting = bench.submit(), bench.submit()
    bench.finish(waiting)
    bench.finish(running)
    assert list(bench.told(Placed)) == [running, waiting]


def test_an_attempt_cannot_go_back():
    bench = Bench()
    attempt = bench.dispatcher.attempts[bench.submit()]
    with pytest.raises(IllegalTransition, match="from running to waiting"):
        attempt.move_to(State.WAITING)
