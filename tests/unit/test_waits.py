"""The clocks of `Waits`, against a model that visits every request at every moment."""

import sys

from hypothesis import given
from hypothesis import strategies as st

from foretype.protocol.names import Role
from foretype.protocol.prompts import for_scheduler
from foretype.protocol.request import Priority
from foretype_scheduler.scheduled_request import ScheduledRequest
from foretype_scheduler.waits import Delay, Waits
from support.engines import make_request

ROLES = st.sampled_from([Role.PREFILL, Role.DECODE])


def scheduled_request(priority=Priority.INTERACTIVE):
    return ScheduledRequest(for_scheduler(make_request([5], priority=priority)), None, 0.0, 0, 1.0)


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
            scheduled = scheduled_request(Priority(number % 3))
            waits.begin(scheduled, now)
            expected[scheduled] = dict.fromkeys((Role.PREFILL, Role.DECODE), 0)
        elif event == "end":
            scheduled = list(expected)[number % len(expected)]
            assert waits.end(scheduled, now).by_role() == expected.pop(scheduled)
        else:
            scheduled = list(expected)[number % len(expected)]
            scheduled.request.priority = Priority.INTERACTIVE
            waits.on_promoted(scheduled, now)
        in_order = sorted(expected, key=lambda each: each.request.priority)
        tried = dict(zip(in_order, verdicts, strict=False))
        waits.set_blockers(tried, now)
        now += number
        blocker = None
        for scheduled in in_order:
            blocker = tried.get(scheduled, blocker)
            expected[scheduled][blocker] += number
    assert {scheduled: waits.end(scheduled, now).by_role() for scheduled in expected} == expected


def test_a_clock_that_is_set_back_takes_no_time_away():
    waits, scheduled = Waits(), scheduled_request()
    waits.begin(scheduled, 100)
    waits.set_blockers({scheduled: Role.DECODE}, 100)
    taken = [waits.take_blocked_time(Priority.INTERACTIVE, now).decode_s for now in (102, 101, 103)]
    assert taken == [2, 0, 1] and waits.end(scheduled, 99) == Delay(decode_s=3)


def test_the_work_for_a_request_does_not_grow_with_the_backlog():
    def lines_run(count):
        waits, backlog, lines = Waits(), [scheduled_request() for _ in range(count)], []
        for scheduled in backlog:
            waits.begin(scheduled, 0)

        def trace(frame, event, _):
            lines.append(event)
            return trace

        newest, tracer = scheduled_request(), sys.gettrace()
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
