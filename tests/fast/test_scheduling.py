"""How the dispatcher batches, routes, orders and refuses requests."""

import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretype.protocol.errors import Fault
from foretype.protocol.messages import Adopt, Cancel, Placed, Progress, Refused, Supersede, Superseded
from foretype.protocol.names import Role
from foretype.protocol.prompts import for_scheduler
from foretype.protocol.request import Priority
from support.messages import make_request
from support.scheduling import Bench, prompt


def test_a_batch_closes_at_once_for_an_idle_worker_and_else_at_its_delay():
    bench = Bench()
    first, second, third = (bench.submit(prompt(200)) for _ in range(3))
    bench.wait(0.009)
    assert bench.batches("prefill0") == [[first]] and len(bench.entries) == 2
    bench.wait(0.002)
    assert bench.batches("prefill0") == [[first], [second, third]] and not bench.entries


@pytest.mark.parametrize("limit", [{"max_batch_size": 2}, {"max_batch_tokens": 400}, {"max_batch_tokens": 450}])
def test_a_batch_closes_at_its_size_or_budget(limit):
    bench = Bench(**limit)
    attempts = [bench.submit(prompt(200)) for _ in range(4)]
    assert bench.batches("prefill0") == [attempts[:1], attempts[1:3]]


def test_a_batch_closes_when_its_worker_becomes_idle():
    bench = Bench()
    first, second = bench.submit(prompt(200)), bench.submit(prompt(200))
    bench.tell(Progress(prefilled=[first]))
    assert bench.batches("prefill0") == [[first], [second]]


def test_batches_share_a_revision_and_a_length_bucket():
    bench = Bench()
    bench.join("new prefill", Role.PREFILL, revision="new")
    bench.join("new decode", Role.DECODE, revision="new")
    short, long, also_short = (bench.submit(prompt(length), dispatch=False) for length in (100, 900, 120))
    other = bench.submit(prompt(100), revision="new")
    assert sorted(bench.batches("prefill0")) == sorted([[short, also_short], [long]])
    assert bench.batches("new prefill") == [[other]]


@pytest.mark.parametrize("mode", ["auto", "always"])
def test_only_workers_with_a_common_transport_are_paired(mode):
    bench = Bench(prefill=0, decode=0, disaggregation=mode)
    for name in ("a", "b", "c"):  # idle, and so the least loaded
        bench.join(name, Role.PREFILL, usable_transports=("gloo",))
    bench.join("sender", Role.PREFILL, usable_transports=("shm", "tcp"))
    bench.join("paired", Role.DECODE, usable_transports=("nccl", "tcp"))
    bench.join("alone", Role.DECODE, usable_transports=("cuda-ipc",))
    for _ in range(6):
        bench.submit(prompt(200))
    bench.wait(1)
    pairs = Counter((placed.prefill_worker, placed.decode_worker) for placed in bench.told(Placed).values())
    assert pairs == {("sender", "paired"): 3, (None, "alone"): 3}


def test_a_cached_prompt_does_not_draw_a_request_to_a_worker_that_cannot_hand_off():
    bench, file = Bench(prefill=0, decode=0), prompt(600)
    bench.join("holder", Role.PREFILL, usable_transports=("shm",))
    bench.join("first", Role.DECODE, usable_transports=("shm",))
    bench.finish(bench.submit(file))
    del bench.members["first"]
    bench.join("other", Role.PREFILL, usable_transports=("tcp",))
    bench.join("second", Role.DECODE, usable_transports=("tcp",))
    bench.submit(file)
    assert [placed.prefill_worker for placed in bench.told(Placed).values()] == ["holder", "other"]


def test_a_prefill_worker_of_another_revision_gets_no_work():
    bench = Bench(prefill=0)
    bench.join("prefill", Role.PREFILL, revision="revision-exact")
    attempt = bench.submit(prompt(600))
    assert not bench.told(Placed)[attempt].prefill_worker and bench.batches("decode0") == [[attempt]]


@pytest.mark.parametrize(("mode", "through_prefill"), [("auto", False), ("always", True)])
def test_a_keystroke_returns_to_the_worker_that_has_its_prefix(mode, through_prefill):
    bench, files = Bench(prefill=2, decode=4, disaggregation=mode), [prompt(600) for _ in range(4)]
    openings = [bench.submit(file) for file in files]
    bench.wait(1)
    homes = [bench.told(Placed)[attempt] for attempt in openings]
    assert len({home.decode_worker for home in homes}) == 4 and len({home.prefill_worker for home in homes}) == 2
    for attempt in openings:
        bench.finish(attempt)
    for file, home in reversed(list(zip(files, homes, strict=True))):
        attempt = bench.submit([*file, 1, 2, 3])
        bench.wait(1)
        placed = bench.told(Placed)[attempt]
        assert (placed.decode_worker, placed.prefill_worker) == (
            home.decode_worker,
            home.prefill_worker if through_prefill else None,
        )
    other_tenant = bench.submit(files[0], tenant="other")
    bench.wait(1)
    assert bench.dispatcher.attempts[other_tenant].uncached_tokens == 600


def test_a_tail_goes_direct_when_prefill_would_have_to_compute_the_whole_prompt():
    bench, file = Bench(), prompt(3000)
    bench.finish(bench.submit(file))
    del bench.members["prefill0"]
    bench.join("fresh", Role.PREFILL)
    attempt = bench.submit(file + prompt(300))
    assert bench.told(Placed)[attempt].prefill_worker is None


def test_identical_prompts_go_to_the_same_pair():
    bench, file = Bench(prefill=3, decode=3), prompt(600)
    for _ in range(3):
        bench.submit(file)
    bench.wait(1)
    assert len({(each.prefill_worker, each.decode_worker) for each in bench.told(Placed).values()}) == 1


def test_a_session_stays_on_its_worker():
    bench = Bench(decode=3)
    busy = [bench.submit() for _ in range(2)]
    first = bench.submit(session="s")
    for attempt in (*busy, first):
        bench.finish(attempt)
    second = bench.submit(session="s")
    assert bench.told(Placed)[second].decode_worker == bench.told(Placed)[first].decode_worker == "decode2"


def test_an_inferred_editor_stays_on_its_worker_and_supersedes_nothing():
    bench = Bench(decode=3)
    busy = [bench.submit() for _ in range(2)]
    first = bench.submit(editor="e", created=1)
    for attempt in busy:
        bench.finish(attempt)
    second = bench.submit(editor="e", created=2)
    assert bench.told(Placed)[second].decode_worker == bench.told(Placed)[first].decode_worker == "decode2"
    assert not bench.told(Superseded)


def test_long_prompts_leave_room_for_a_short_one():
    bench = Bench()
    for _ in range(4):
        bench.submit(prompt(6000))
    short = bench.submit(prompt(200))
    bench.wait(1)
    assert short in bench.told(Placed) and len(bench.entries) == 2


def test_work_waits_for_room_and_a_new_worker_takes_it():
    bench = Bench(max_running=1)
    bench.submit()
    waiting = bench.submit()
    assert waiting not in bench.told(Placed) and len(bench.entries) == 1
    bench.join("late", Role.DECODE)
    bench.wait(0)
    assert bench.told(Placed)[waiting].decode_worker == "late"


def test_less_urgent_work_counts_as_room():
    bench = Bench(max_running=1)
    attempts = [bench.submit(priority=priority) for priority in (Priority.BATCH, Priority.BATCH, Priority.INTERACTIVE)]
    assert list(bench.told(Placed)) == [attempts[0], attempts[2]]


@pytest.mark.parametrize(("order", "expected"), [("deadline", [1, 2, 0]), ("fifo", [0, 1, 2]), ("sjf", [2, 0, 1])])
def test_classes_come_first_and_then_the_chosen_order(order, expected):
    bench = Bench(max_running=1, order=order)
    running, bulk, standard = (
        bench.submit(priority=priority) for priority in (Priority.INTERACTIVE, Priority.BATCH, Priority.STANDARD)
    )
    urgent = [bench.submit(prompt(length), deadline=deadline) for length, deadline in ((20, 9), (30, 3), (10, 6))]
    assert bench.serve_one_by_one() == [running, *(urgent[index] for index in expected), standard, bulk]


def test_tenants_get_equal_shares_of_tokens():
    bench, tenants = Bench(max_running=1), {}
    for tenant, length, count in (("large", 88, 40), ("small", 13, 160)):
        tenants |= {bench.submit(prompt(length), tenant=tenant): tenant for _ in range(count)}
    served = Counter(tenants[attempt] for attempt in bench.serve_one_by_one()[:100])
    assert served["small"] == pytest.approx(4 * served["large"], abs=6)  # 25 tokens each against 100


def test_a_starved_class_is_promoted_one_request_at_a_time():
    bench = Bench(max_running=1, aging_s=5)
    running = bench.submit()
    bulk = [bench.submit(priority=Priority.BATCH) for _ in range(10)]
    served_at = []
    for _ in range(14):
        bench.submit()
        bench.wait(1)
        bench.finish(running)
        running = list(bench.told(Placed))[-1]
        served_at += [bench.now] * (running in bulk)
    assert served_at == [6, 12]


def test_a_full_queue_sheds_the_lowest_class_and_then_the_greediest_tenant():
    bench = Bench(max_running=1, max_queue=4)
    bench.submit()
    bulk = bench.submit(priority=Priority.BATCH, tenant="quiet")
    flood = [bench.submit(tenant="flood") for _ in range(4)]
    bench.submit(tenant="quiet")
    assert list(bench.told(Refused)) == [bulk, flood[-1]]
    assert all(
        refusal.fault is Fault.OVERLOADED and refusal.retry_after_s > 0 for refusal in bench.told(Refused).values()
    )


def test_a_request_that_would_be_late_is_refused_on_arrival():
    bench = Bench(max_running=1, order="fifo")
    for _ in range(60):
        bench.submit(prompt(90))
    late, in_time = bench.submit(deadline=1.0), bench.submit(deadline=60.0)
    assert list(bench.told(Refused)) == [late] and bench.told(Refused)[late].retry_after_s > 0
    assert in_time in bench.dispatcher.attempts


@pytest.mark.parametrize("shared_cores", [False, True])
def test_a_burst_that_prefill_cannot_serve_in_time_is_refused_on_arrival(shared_cores):
    bench = Bench(decode=8)
    for worker in bench.dispatcher.deployments.workers.values():
        worker.status.backend = "cpu" if shared_cores else "cuda"
    for _ in range(100):
        bench.submit(prompt(1000), deadline=30.0)
    refused = len(bench.told(Refused))
    for done in itertools.count():
        bench.wait(0.02)
        bench.beat()
        if done == len(placed := list(bench.told(Placed))):
            break
        bench.wait(0.98)
        bench.finish(placed[done])
    assert len(bench.told(Refused)) == refused and 20 <= done == 100 - refused < 30


def test_a_request_that_would_wait_behind_long_streams_is_refused_on_arrival():
    bench = Bench(max_running=2)
    for _ in range(2):
        bench.submit(max_tokens=400)
    late, in_time = bench.submit(deadline=2.0), bench.submit(deadline=9.0)
    assert list(bench.told(Refused)) == [late] and in_time in bench.dispatcher.attempts


def test_resumed_work_goes_first_and_is_never_shed():
    bench = Bench(max_running=1, max_queue=2, max_queue_wait_s=5)
    running, new = bench.submit(), [bench.submit() for _ in range(3)]
    resumed = [bench.submit(resumed=True, deadline=1000.0) for _ in range(10)]
    assert list(bench.told(Refused)) == new[2:]
    bench.wait(6)
    assert bench.serve_one_by_one() == [running, *resumed]


def test_adopted_work_holds_its_place_and_its_session_until_it_ends():
    bench, requests = Bench(max_running=2), [make_request(prompt(10), epoch="older", session=name) for name in "ab"]
    for request in requests:
        bench.tell(Adopt(for_scheduler(request), "decode0"))
    waiting = [bench.submit() for _ in range(2)]
    assert not bench.told(Placed)
    bench.tell(Cancel(requests[0].attempt, reached_workers=True))
    bench.tell(Supersede("tenant", "b", 1))
    assert list(bench.told(Placed)) == waiting
    assert [each for each in bench.sent["decode0"] if isinstance(each, Cancel)] == [Cancel(requests[1].attempt)]


def test_expired_cancelled_and_orphaned_work_is_never_placed():
    bench = Bench(max_running=1, max_queue_wait_s=20)
    running, forgotten = bench.submit(), bench.submit()
    bench.wait(15)
    bench.tell(Cancel("overtaken"))
    expired, cancelled = bench.submit(deadline=17.0), bench.submit()
    bench.submit(attempt="overtaken")
    bench.submit(epoch="older")
    bench.submit(gateway="dead")
    bench.tell(Cancel(cancelled))
    bench.wait(6)
    bench.beat()
    bench.finish(running)
    assert bench.batches("decode0") == [[running]] and not bench.entries
    assert {name: each.fault for name, each in bench.told(Refused).items()} == {
        expired: Fault.DEADLINE,
        forgotten: Fault.OVERLOADED,
    }


def test_a_newer_request_supersedes_its_session_in_any_order_of_arrival():
    bench = Bench()
    older, other_tenant = (
        bench.submit(prompt(300), session="s", created=1),
        bench.submit(session="s", created=1, tenant="b"),
    )
    bench.tell(Supersede("tenant", "s", 3))
    overtaken, newest = bench.submit(session="s", created=2), bench.submit(session="s", created=3)
    assert list(bench.told(Superseded)) == [older, overtaken]
    assert Cancel(older) in bench.sent["prefill0"] and Cancel(older) in bench.sent["decode0"]
    assert set(bench.dispatcher.attempts) == {other_tenant, newest}


def test_a_retry_avoids_the_worker_that_its_gateway_saw_die():
    bench, file = Bench(decode=2), prompt(90)
    home = bench.submit(file)
    dead = bench.told(Placed)[home].decode_worker
    retry = bench.submit(file, lost_workers=[dead])
    assert bench.told(Placed)[retry].decode_worker != dead


@given(
    st.lists(
        st.tuples(st.sampled_from(["submit"] * 4 + ["cancel", "finish", "wait", "kill", "drain"]), st.integers(0, 999)),
        max_size=80,
    )
)
def test_every_request_is_placed_once_or_ended_and_nothing_is_left(events):
    bench, attempts, ended = Bench(prefill=2, decode=2, max_running=2, max_queue=6), [], set()
    for event, number in events:
        if event == "submit":
            fields = {"priority": Priority(number % 3), "tenant": f"t{number % 2}", "session": "s" * (number % 7 == 0)}
            attempts.append(
                bench.submit(prompt(1 + number), deadline=bench.now + 1 if number % 5 == 0 else None, **fields)
            )
        elif event == "cancel" and attempts:
            ended.add(attempts[number % len(attempts)])
            bench.tell(Cancel(attempts[number % len(attempts)]))
        elif event == "finish" and (placed := list(bench.told(Placed))):
            bench.finish(placed[number % len(placed)])
        elif event in ("kill", "drain"):
            name = list(bench.members)[1:][number % (len(bench.members) - 1)]
            bench.members[name].draining = True
            status = bench.members.pop(name) if event == "kill" else bench.members[name]
            bench.join(f"{name}+{bench.now}", status.role, 2)
        bench.wait(number / 1000 if event == "wait" else 0.001)
    for _ in attempts:
        bench.wait(0.02)
        for attempt in bench.told(Placed).keys() & bench.dispatcher.attempts.keys():
            bench.finish(attempt)
    placements = Counter(message.attempt for message in bench.sent["gateway"] if isinstance(message, Placed))
    assert set(placements.values()) <= {1}
    assert set(attempts) == ended.union(placements, bench.told(Refused), bench.told(Superseded))
    assert not bench.entries and not bench.dispatcher.attempts


@pytest.mark.parametrize(("stages", "placed"), [(1, 3), (4, 6)])
def test_a_pipeline_is_sent_a_further_step_of_prompts_for_each_stage(stages, placed):
    bench = Bench(prefill=0, disaggregation="always")
    bench.join("pipeline", Role.PREFILL, stages=stages)
    for _ in range(10):
        bench.submit(prompt(1024))
    bench.wait(1)
    assert len(bench.told(Placed)) == placed


@pytest.mark.parametrize(("host_blocks", "goes_direct"), [(0, False), (100, True)])
def test_what_a_worker_has_in_host_memory_counts_as_cached(host_blocks, goes_direct):
    bench = Bench(decode=0)
    bench.join("decode0", Role.DECODE, kv_blocks=16, kv_host_blocks=host_blocks)
    paused, *others = (prompt(320) for _ in range(4))
    for tokens in (paused, *others):
        bench.finish(bench.submit(tokens))
    keystroke = bench.submit([*paused, 5])
    assert (bench.told(Placed)[keystroke].prefill_worker is None) == goes_direct


@pytest.mark.parametrize(("state_blocks", "goes_direct"), [(0, True), (100, False)])
def test_saved_states_leave_less_room_for_cached_prompts(state_blocks, goes_direct):
    bench = Bench(decode=0)
    bench.join("decode0", Role.DECODE, kv_blocks=116, kv_blocks_in_states=state_blocks)
    paused, *others = (prompt(320) for _ in range(4))
    for tokens in (paused, *others):
        bench.finish(bench.submit(tokens))
    keystroke = bench.submit([*paused, 5])
    assert (bench.told(Placed)[keystroke].prefill_worker is None) == goes_direct


@pytest.mark.parametrize(("state_blocks", "placed"), [(0, 6), (40, 2)])
def test_each_running_request_needs_room_for_its_state(state_blocks, placed):
    bench = Bench(prefill=0, decode=0)
    bench.join("decode0", Role.DECODE, kv_blocks=100, working_state_blocks=state_blocks)
    for _ in range(6):
        bench.submit(prompt(20))
    assert len(bench.told(Placed)) == placed


def test_a_request_whose_cancellation_overtook_it_still_supersedes_its_session():
    bench = Bench()
    older = bench.submit(session="s")
    bench.wait(1)
    bench.tell(Cancel("newer"))
    bench.submit(attempt="newer", session="s")
    assert bench.told(Superseded).keys() == {older}
