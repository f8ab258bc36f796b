"""Which role of worker a wait or a refusal is charged to."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretype.protocol.errors import Fault
from foretype.protocol.messages import Cancel, Placed, Progress, Refused, Supersede
from foretype.protocol.names import Role
from foretype.protocol.request import Priority
from foretype_scheduler.attempt import State
from foretype_scheduler.waits import Delay
from support.scheduling import Bench, prompt


def short_of(role, **settings):
    """A bench in which `role` has no room for a long prompt, and the requests that hold its room."""
    bench = Bench(max_running=2 if role is Role.DECODE else 32, **settings)
    holders = [bench.submit(prompt(6000), max_tokens=1000) for _ in range(2)]
    bench.wait(0.02)
    if role is Role.DECODE:
        bench.tell(Progress(prefilled=holders, landed=holders))
    return bench, holders


def charged(role, seconds):
    return pytest.approx((seconds, 0) if role == Role.PREFILL else (0, seconds))


both_ways = pytest.mark.parametrize("role", [Role.PREFILL, Role.DECODE])


@both_ways
@pytest.mark.parametrize("end", ["placed", "cancelled", "superseded", "orphaned", "expired"])
def test_a_wait_is_charged_to_the_role_that_had_no_room_however_it_ends(role, end):
    bench, holders = short_of(role, max_queue_wait_s=4 if end == "expired" else 60)
    attempt = bench.submit(prompt(6000), session="s", gateway="dead" if end == "orphaned" else "gateway")
    bench.wait(3)
    assert attempt not in bench.seen.waits
    bench.now += 2
    {
        "placed": lambda: bench.finish(holders[0]),
        "cancelled": lambda: bench.tell(Cancel(attempt)),
        "superseded": lambda: bench.tell(Supersede("tenant", "s", bench.now)),
        "orphaned": bench.beat,
        "expired": lambda: bench.wait(0),
    }[end]()
    assert bench.seen.waits[attempt] == charged(role, 5)
    assert bench.seen.short_roles == ({attempt: role} if end == "expired" else {})


@both_ways
def test_requests_that_are_never_tried_are_charged_like_those_ahead_of_them(role):
    bench, _ = short_of(role)
    attempts = [bench.submit(prompt(6000), tenant=f"t{number % 3}") for number in range(40)]
    attempts.append(bench.submit(priority=Priority.BATCH))
    bench.now += 2
    for attempt in reversed(attempts):
        bench.tell(Cancel(attempt))
        assert bench.seen.waits[attempt] == charged(role, 2)


def test_a_wait_is_split_where_its_blocker_changes():
    bench, _ = short_of(Role.PREFILL)
    attempt = bench.submit(prompt(6000))
    bench.wait(2)
    streams = [bench.submit() for _ in range(30)]
    bench.wait(3)
    bench.finish(streams[0])
    bench.wait(4)
    bench.join("another", Role.PREFILL)
    bench.wait(0)
    assert bench.seen.waits[attempt] == pytest.approx((6, 3))


def test_neighbours_in_the_queue_can_have_different_blockers():
    bench, _ = short_of(Role.PREFILL)
    for _ in range(2):
        bench.submit()
    bench.members["decode0"].kv_blocks = 700
    fits, too_large, behind = (bench.submit(prompt(length)) for length in (6000, 12_000, 10))
    bench.now += 2
    for attempt in (behind, too_large, fits):
        bench.tell(Cancel(attempt))
    assert bench.seen.waits[fits] == charged(Role.PREFILL, 2)
    assert bench.seen.waits[too_large] == charged(Role.DECODE, 2)
    assert bench.seen.waits[behind] == charged(Role.DECODE, 2)


def test_a_promoted_request_keeps_what_it_has_waited():
    bench, _ = short_of(Role.DECODE, aging_s=5)
    attempt = bench.submit(priority=Priority.BATCH)
    bench.wait(6)
    bench.wait(1)
    bench.tell(Cancel(attempt))
    bench.beat()
    assert bench.seen.waits[attempt] == charged(Role.DECODE, 7)
    assert bench.seen.blocked[Priority.BATCH] == charged(Role.DECODE, 6)
    assert bench.seen.blocked[Priority.INTERACTIVE] == charged(Role.DECODE, 1)


@pytest.mark.parametrize(("prefill", "prefilled", "role"), [(1, 0, "prefill"), (1, 6, "decode"), (8, 0, "decode")])
def test_decode_slots_that_are_held_by_a_line_at_prefill_count_against_prefill(prefill, prefilled, role):
    bench = Bench(prefill=prefill, max_running=8)
    holders = [bench.submit(prompt(200)) for _ in range(8)]
    bench.wait(0.02)
    bench.tell(Progress(prefilled=holders[:prefilled]))
    attempt = bench.submit(prompt(200))
    bench.wait(1)
    bench.finish(holders[0])
    assert bench.seen.waits[attempt] == charged(role, 1)


@both_ways
def test_a_role_with_no_worker_is_short(role):
    bench = Bench(**{role.value: 0}, disaggregation="always")
    attempt = bench.submit()
    bench.wait(1)
    bench.join("first", role)
    bench.wait(0)
    assert bench.seen.waits[attempt] == charged(role, 1)


def test_the_batch_window_is_no_shortage():
    bench = Bench(max_batch_delay_ms=500)
    attempts = [bench.submit(prompt(200)) for _ in range(3)]
    bench.wait(0.4)
    assert len(bench.told(Placed)) == 1
    bench.wait(0.2)
    bench.beat()
    assert len(bench.told(Placed)) == 3 and bench.seen.waits == dict.fromkeys(attempts, Delay())
    assert set(bench.seen.blocked.values()) == {Delay()}


@both_ways
def test_a_queue_that_stands_still_is_reported_while_it_does(role):
    bench, _ = short_of(role)
    attempts = [bench.submit(prompt(6000)) for _ in range(3)]
    for seconds in (1, 2, 3):
        bench.wait(1)
        bench.beat()
        assert bench.seen.blocked[Priority.INTERACTIVE] == charged(role, seconds)
    for attempt in attempts:
        bench.tell(Cancel(attempt))
    bench.wait(10)
    bench.beat()
    assert bench.seen.blocked[Priority.INTERACTIVE] == charged(role, 3)


@both_ways
def test_a_refusal_on_arrival_names_the_role_that_is_short(role):
    bench, _ = short_of(role, max_queue=1)
    late = bench.submit(prompt(6000), deadline=bench.now + 8)
    bench.submit(prompt(6000))
    overflow = bench.submit(prompt(6000))
    assert bench.seen.short_roles == {late: role, overflow: role}


@pytest.mark.parametrize(
    ("others", "length", "deadline", "role"),
    [((8, 200), 200, 1.0, Role.PREFILL), ((30, 10), 10, 0.3, Role.DECODE), ((8, 200), 200, 0.1, None)],
)
def test_a_refusal_by_workers_that_have_room_names_the_crowded_role_unless_idle_ones_would_be_late(
    others, length, deadline, role
):
    bench, (count, others_length) = Bench(), others
    for _ in range(count):
        bench.submit(prompt(others_length))
    attempt = bench.submit(prompt(length), deadline=deadline)
    assert bench.seen.short_roles == {attempt: role}


def test_a_request_that_gets_room_too_late_is_refused_for_the_role_that_it_waited_for():
    bench = Bench(max_running=2)
    holders = [bench.submit() for _ in range(2)]
    attempt = bench.submit(prompt(200), deadline=2.0)
    bench.wait(1.9)
    bench.finish(holders[0])
    assert bench.told(Refused)[attempt].fault is Fault.OVERLOADED and bench.seen.short_roles == {attempt: Role.DECODE}


@given(
    st.lists(
        st.tuples(st.sampled_from(["submit"] * 4 + ["cancel", "prefill", "finish", "wait"]), st.integers(0, 999)),
        min_size=30,
        max_size=80,
    )
)
def test_the_parts_of_every_wait_add_up_to_its_time_in_the_backlog(events):
    bench = Bench(max_running=4, max_queue=12, aging_s=0.5, max_queue_wait_s=3)
    arrived, left, blocked_s = {}, {}, Counter()

    def pass_time(seconds):
        for priority in {
            each.request.priority for each in bench.dispatcher.attempts.values() if each.state is State.WAITING
        }:
            blocked_s[priority] += seconds
        bench.wait(seconds)

    for event, number in [*events, ("wait", 4000)]:
        if event == "submit":
            fields = {"priority": Priority(number % 3), "tenant": f"t{number % 2}", "session": "s" * (number % 7 == 0)}
            deadline = bench.now + 10 if number % 5 == 0 else None
            arrived[bench.submit(prompt(5000 if number % 4 else 10), deadline=deadline, **fields)] = bench.now
        elif event == "cancel" and arrived:
            bench.tell(Cancel(list(arrived)[number % len(arrived)]))
        elif event in ("prefill", "finish") and (placed := list(bench.told(Placed))):
            attempt = placed[number % len(placed)]
            bench.finish(attempt) if event == "finish" else bench.tell(Progress(prefilled=[attempt]))
        elif event == "wait":
            pass_time(number / 1000)
        bench.beat()
        bench.wait(0)
        waiting = {attempt for attempt, each in bench.dispatcher.attempts.items() if each.state is State.WAITING}
        left |= dict.fromkeys(arrived.keys() - waiting - left.keys(), bench.now)
    waits = {attempt: sum(parts) for attempt, parts in bench.seen.waits.items()}
    assert waits == pytest.approx({attempt: left[attempt] - arrived[attempt] for attempt in arrived})
    assert [sum(bench.seen.blocked[each]) for each in Priority] == pytest.approx([blocked_s[each] for each in Priority])
