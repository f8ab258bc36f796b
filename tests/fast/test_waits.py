"""The clocks of `Waits`, against a model that visits every request at every moment."""

import sys

from hypothesis import given
from hypothesis import strategies as st

from foretype.protocol.names import Role
from foretype.protocol.prompts import for_scheduler
from foretype.protocol.request import Priority
from foretype_scheduler.attempt import Attempt
from foretype_scheduler.sessions import Session
from foretype_scheduler.waits import Delay, Waits
from support.messages import make_request

ROLES = st.sampled_from([Role.PREFILL, Role.DECODE])


def make_attempt(priority=Priority.INTERACTIVE):
    return Attempt(for_scheduler(make_request([5], priority=priority)), None, Session(), 0.0, 0, 1.0)


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["begin", "begin", "begin", "end", "promote"]),
            st.integers(0, 99),
            st.lists(ROLES, min_size=1, max_size=5),
        ),
        min_size=10,
        max_size=50,
    )
)
def test_a_request_is_charged_to_its_own_blocker_or_to_that_of_the_last_one_tried_ahead_of_it(rounds):
    waits, expected, now = Waits(), {}, 1_800_000_000.0
    for event, number, verdicts in rounds:
        if event == "begin" or not expected:
            attempt = make_attempt(Priority(number % 3))
            waits.begin(attempt, now)
            expected[attempt] = dict.fromkeys((Role.PREFILL, Role.DECODE), 0)
        elif event == "end":
            attempt = list(expected)[number % len(expected)]
            assert waits.end(attempt, now).by_role() == expected.pop(attempt)
        else:
            attempt = list(expected)[number % len(expected)]
            attempt.request.priority = Priority.INTERACTIVE
            waits.on_promoted(attempt, now)
        in_order = sorted(expected, key=lambda each: each.request.priority)
        tried = dict(zip(in_order, verdicts, strict=False))
        waits.set_blockers(tried, now)
        now += number
        blocker = None
        for attempt in in_order:
            blocker = tried.get(attempt, blocker)
            expected[attempt][blocker] += number
    assert {attempt: waits.end(attempt, now).by_role() for attempt in expected} == expected


def test_a_clock_that_is_set_back_takes_no_time_away():
    waits, attempt = Waits(), make_attempt()
    waits.begin(attempt, 100)
    waits.set_blockers({attempt: Role.DECODE}, 100)
    taken = [waits.take_blocked_time(Priority.INTERACTIVE, now).decode_s for now in (102, 101, 103)]
    assert taken == [2, 0, 1] and waits.end(attempt, 99) == Delay(decode_s=3)


def test_the_work_for_a_request_does_not_grow_with_the_backlog():
    def lines_run(count):
        waits, backlog, lines = Waits(), [make_attempt() for _ in range(count)], []
        for attempt in backlog:
            waits.begin(attempt, 0)

        def trace(frame, event, _):
            lines.append(event)
            return trace

        newest, tracer = make_attempt(), sys.gettrace()
        sys.settrace(trace)
        try:
            waits.begin(newest, 1)
            waits.set_blockers({backlog[0]: Role.PREFILL, backlog[1]: Role.DECODE}, 2)
            waits.set_blockers({backlog[0]: Role.PREFILL}, 3)
            waits.take_blocked_time(Priority.INTERACTIVE, 4)
            waits.end(newest, 5)
        finally:
            sys.settrace(tracer)
        return lines.count("line")

    assert lines_run(1000) == lines_run(2) > 0
