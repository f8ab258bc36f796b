"""The scheduler over a long life: what it forgets, and well-formed messages that no service would send."""

import math
import random

from msgspec.structs import replace
from prometheus_client import generate_latest

from foretype.broker.cluster import Cluster
from foretype.broker.queues import QueueEntry
from foretype.protocol.errors import Fault
from foretype.protocol.messages import Adopt, Cancel, Placed, Progress, QueuedRequest, Refused, Share, Supersede
from foretype.protocol.names import Role
from foretype.protocol.prompts import for_scheduler
from foretype.protocol.request import Priority, StopConditions
from foretype_scheduler import backlog
from support.messages import make_request
from support.scheduling import Bench, prompt


def test_a_revision_is_forgotten_once_its_workers_and_requests_have_gone():
    bench = Bench(prefill=0)
    for number in range(50):
        bench.join(f"new{number}", Role.DECODE, revision=str(number))
        running, stray = bench.submit(revision=str(number)), bench.submit(revision=f"never {number}")
        bench.members[f"new{number}"].draining = True
        bench.beat()
        assert len(list(bench.dispatcher.deployments)) == 3
        bench.finish(running)
        bench.tell(Cancel(stray))
        del bench.members[f"new{number}"]
        bench.beat()
        assert len(list(bench.dispatcher.deployments)) == 1
    assert len(bench.told(Placed)) == 50 and not bench.dispatcher.attempts


def test_a_request_that_came_before_its_revisions_first_worker_is_kept():
    bench = Bench()
    early = bench.submit(revision="new")
    bench.beat()
    bench.join("new", Role.DECODE, revision="new")
    bench.wait(0)
    assert bench.told(Placed)[early].decode_worker == "new"


def test_only_so_many_idle_tenants_are_remembered(monkeypatch):
    monkeypatch.setattr(backlog, "MAX_IDLE_TENANTS", 8)
    bench = Bench()
    for number in range(40):
        bench.finish(bench.submit(tenant=str(number)))
    [deployment] = bench.dispatcher.deployments
    assert len(deployment.backlog._classes[Priority.INTERACTIVE].served_of_idle) == 8


def test_the_series_of_a_model_go_even_if_a_request_outlasts_its_last_worker():
    bench = Bench(max_queue_wait_s=20)
    late = bench.submit(model="long gone")
    bench.wait(21)
    assert late in bench.told(Refused) and b"long gone" in generate_latest()
    bench.seen.on_cluster([Cluster(members=bench.members, as_of=100)], [bench.dispatcher])
    assert b"long gone" not in generate_latest()
    bench.seen.on_cluster([Cluster(as_of=200)], [])


def test_a_request_that_is_cancelled_after_its_batch_has_closed_is_not_sent():
    bench = Bench(max_batch_size=1)
    request = for_scheduler(make_request(prompt(200)))
    bench.entries.add(entry := QueueEntry("queue", b"1"))
    bench.dispatcher.on_request(request, entry, bench.now, is_alone=True)
    bench.tell(Cancel(request.attempt))
    assert not bench.batches("prefill0") and not bench.told(Placed) and not bench.entries


def test_a_request_whose_times_cannot_be_ordered_is_refused():
    bench = Bench()
    odd = [bench.submit(deadline=math.nan), bench.submit(created=math.nan)]
    assert [bench.told(Refused)[each].fault for each in odd] == [Fault.INVALID] * 2 and not bench.entries


ATTEMPTS = [str(number) for number in range(24)]
WORKERS = ["decode0", "decode1", "prefill0", "odd", "gateway", "unknown"]
NUMBERS = [1, 1, 10, 10, 200, 200, 0, -1, 2**31, 2**64 - 1]
TIMES = [0.0, 0.0, 1.0, 50.0, 50.0, 50.0, -1.0, 1e300, math.inf, math.nan]


def odd_event(draw):
    """A queue's entry, a message, or seconds that pass."""
    one_of, attempt = draw.choice, draw.choice(ATTEMPTS)

    def numbers():
        return draw.choices(range(-1, 5), k=one_of([3, 3, 3, 0, 4]))

    request = make_request(
        [5] * 40,
        attempt=attempt,
        revision=one_of(["revision"] * 3 + ["other"]),
        priority=one_of(list(Priority)),
        created=one_of(TIMES),
        deadline=one_of([None, one_of(TIMES)]),
        session=one_of(["", "", "s"]),
        ending=StopConditions(one_of(NUMBERS), room=10),
        resumed=one_of([False, False, True]),
        lost_workers=one_of([[]] * 50 + [[each] for each in WORKERS]),
    )
    queued = replace(for_scheduler(request), prompt_tokens=one_of(NUMBERS), prefix_hashes=numbers())
    others = [
        Adopt(queued, one_of(WORKERS)),
        Cancel(attempt),
        Supersede("tenant", one_of(["", "s"]), one_of(TIMES)),
        Progress(draw.sample(ATTEMPTS, 3), draw.sample(ATTEMPTS, 3), {attempt: one_of(NUMBERS)}),
        Share(one_of(WORKERS), one_of(NUMBERS), numbers(), numbers(), one_of([False, True])),
        Placed(attempt, one_of(WORKERS)),
        one_of([0.001, 6.0]),
    ]
    return one_of([queued, one_of(others)])


def check_odd_run(seed):
    draw = random.Random(seed)
    bench = Bench(decode=2, max_running=2, max_queue=3, partitions=draw.choice([1, 2]))
    zeros = draw.sample(["max_running", "step_s", "token_s", "kv_blocks", "step_tokens"], 2)
    bench.join("odd", draw.choice([Role.PREFILL, Role.DECODE]), **dict.fromkeys(zeros, 0))
    for number in range(80):
        event = odd_event(draw)
        if isinstance(event, float):
            bench.wait(event)
            bench.beat()
        elif isinstance(event, QueuedRequest):
            bench.entries.add(entry := QueueEntry("queue", b"%d" % number))
            bench.dispatcher.on_request(event, entry, bench.now, is_alone=number % 2 == 0)
        else:
            bench.tell(event)
    for attempt in ATTEMPTS:
        bench.tell(Cancel(attempt))
    assert not bench.entries and not bench.dispatcher.attempts

    bench.join("fresh", Role.DECODE, revision="fresh")
    bench.tell(Share("fresh", 1, [4] * 3, [0] * 3, is_contended=False))
    assert bench.submit(revision="fresh") in bench.told(Placed)


def test_no_message_in_any_order_breaks_the_dispatcher():
    for seed in range(150):
        check_odd_run(seed)
