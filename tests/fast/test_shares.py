"""Real dispatchers share one worker, over a network on which each message takes its own time."""

import itertools
import random
from collections import defaultdict, deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretype.broker.queues import QueueEntry
from foretype.kv import blocks_for
from foretype.protocol.messages import Demand, Microbatch, Progress
from foretype.protocol.names import partition_of
from foretype.protocol.prompts import for_scheduler
from foretype.protocol.request import Priority
from foretype.protocol.status import DecodeStatus
from foretype.startup.settings import SchedulerSettings
from foretype.worker.shares import Shares, divide
from foretype_scheduler.dispatcher import Dispatcher
from foretype_scheduler.telemetry import Telemetry
from support.messages import make_request
from support.scheduling import prompt

TICK_S = 0.01
ANSWER_TOKENS = 12


class SharedWorker:
    def __init__(self, partitions, slots, kv_blocks=10_000, seed=0):
        self.random, self.now, self.ticks = random.Random(seed), 0.0, 0
        self.slots, self.kv_blocks = slots, kv_blocks
        self.running, self.finished, self.most_running = {}, [], 0
        self.in_transit = defaultdict(deque)  # in order for each receiver
        self.shares = Shares(slots, self.count)
        status = DecodeStatus(model="model", revision="revision", max_running=slots)
        status.kv_blocks, status.step_s, status.token_s = kv_blocks, 0.01, 0.001
        self.dispatchers = {}
        for partition in range(partitions):
            settings = SchedulerSettings(partitions=partitions, aging_s=1000, max_queue_wait_s=1000)
            dispatcher = self.dispatchers[f"scheduler@{partition}"] = Dispatcher(
                f"scheduler@{partition}", settings, self, Telemetry()
            )
            dispatcher.on_members({f"decode@{partition}": status}, 0, 0)

    def send(self, to, message):
        if not to.startswith("gateway"):
            self.in_transit[to].append(message)

    def remove_entry(self, entry):
        """There is no queue."""

    def count(self):
        counts = defaultdict(lambda: [0] * len(Priority))
        for request, _, _ in self.running.values():
            counts[partition_of(request.epoch)][request.priority] += 1
        return {partition: list(itertools.accumulate(each)) for partition, each in counts.items()}

    def submit(self, partition, tokens=10, priority=Priority.INTERACTIVE):
        epoch = f"scheduler@{partition}"
        request = make_request(prompt(tokens), ANSWER_TOKENS, epoch=epoch, gateway=f"gateway@{partition}")
        request.priority = priority
        self.dispatchers[epoch].on_request(for_scheduler(request), QueueEntry("", b""), self.now)
        return request.attempt

    def tick(self, steps=(1, 30)):
        self.now, self.ticks = self.now + TICK_S, self.ticks + 1
        for to, waiting in list(self.in_transit.items()):
            for _ in range(self.random.randint(0, len(waiting))):
                self._deliver(to, waiting.popleft(), steps)
        for attempt, (request, _, ends_at) in list(self.running.items()):
            if ends_at <= self.ticks:
                del self.running[attempt]
                self.finished.append(attempt)
                self.send(request.epoch, Progress(finished={attempt: ANSWER_TOKENS}))
        for to, share in self.shares.take_turns() if self.ticks % 20 == 0 else ():
            self.send(to, share)
        for dispatcher in self.dispatchers.values():
            dispatcher.dispatch(self.now)

    def _deliver(self, to, message, steps):
        if isinstance(message, Demand):
            for scheduler, share in self.shares.on_demand(message, to):
                self.send(scheduler, share)
        elif isinstance(message, Microbatch):
            for each in message.assignments:
                blocks = blocks_for(each.prompt.tokens + ANSWER_TOKENS)
                self.running[each.request.attempt] = each.request, blocks, self.ticks + self.random.randint(*steps)
            self.most_running = max(self.most_running, len(self.running))
        else:
            self.dispatchers[to].on_message(message, self.now)


@pytest.mark.parametrize("seed", range(24))
def test_the_worker_is_never_overfilled_and_every_request_is_served(seed):
    chance = random.Random(seed)
    partitions, slots = chance.choice([2, 3, 6]), chance.choice([1, 2, 5, 32])
    worker = SharedWorker(partitions, slots, kv_blocks=chance.choice([16, 64, 10_000]), seed=seed)
    submitted = []
    for tick in range(6000):
        if tick < 300 and chance.random() < 0.04:
            partition = chance.randrange(partitions)
            submitted += [worker.submit(partition, chance.choice([10, 100, 480])) for _ in range(chance.randint(1, 9))]
        worker.tick()
        assert len(worker.running) <= slots
        assert sum(blocks for _, blocks, _ in worker.running.values()) <= worker.kv_blocks
        if tick >= 300 and len(worker.finished) == len(submitted):
            break
    assert submitted and sorted(worker.finished) == sorted(submitted)


def test_one_busy_partition_gets_nearly_all_of_the_worker_and_gives_way_to_another():
    worker = SharedWorker(partitions=4, slots=32)
    flood = [worker.submit(0) for _ in range(600)]
    for _ in range(100):
        worker.tick()
    assert worker.most_running >= 26
    late = [worker.submit(1) for _ in range(40)]
    while not set(late) <= set(worker.finished):
        worker.tick()
    assert len(set(flood) - set(worker.finished)) > 200


def test_a_dead_schedulers_slots_are_not_given_away_while_its_requests_run():
    worker = SharedWorker(partitions=2, slots=4)
    for partition in (0, 1) * 5:
        worker.submit(partition)
    for tick in range(100):
        if tick == 50:
            del worker.dispatchers["scheduler@0"]
            worker.in_transit.pop("scheduler@0")
            worker.in_transit.pop("decode@0")
            for to, share in worker.shares.drop(0):
                worker.send(to, share)
        worker.tick(steps=(10_000, 10_000))
    assert worker.most_running == 4 and worker.count()[0][0] > 0


def test_partitions_take_turns_at_a_single_slot():
    worker = SharedWorker(partitions=3, slots=1)
    partitions = {worker.submit(partition): partition for partition in range(3) for _ in range(100)}
    while len(worker.finished) < 30:
        worker.tick()
    assert all([partitions[attempt] for attempt in worker.finished].count(each) >= 5 for each in range(3))


def test_another_partitions_less_urgent_work_counts_as_room():
    worker = SharedWorker(partitions=2, slots=2)
    for _ in range(5):
        worker.submit(0, priority=Priority.BATCH)
    for _ in range(50):
        worker.tick(steps=(10_000, 10_000))
    urgent = [worker.submit(1) for _ in range(3)]
    for _ in range(50):
        worker.tick(steps=(10_000, 10_000))
    assert len(worker.running) == 4 and set(urgent[:2]) <= worker.running.keys()


@given(st.integers(1, 300), st.lists(st.tuples(st.integers(0, 40), st.integers(0, 300)), min_size=1, max_size=12))
def test_all_slots_are_shared_out_and_the_first_in_turn_gets_what_it_needs(slots, partitions):
    needed, running = zip(*partitions, strict=True)
    due = divide(slots, needed, running)
    assert sum(due) == slots and min(due) >= 0
    first = next((index for index, least in enumerate(needed) if least), None)
    assert max(due) - min(due) <= 1 if first is None else due[first] >= min(needed[first], slots)
