"""When a request is refused, and what its client is told. One that would be late is refused before it is computed."""

import math
from enum import StrEnum, auto
from typing import NamedTuple

from foretype.protocol.errors import Fault
from foretype.protocol.messages import QueuedRequest, Refused, Request
from foretype.startup.settings import SchedulerSettings
from foretype_scheduler import estimates
from foretype_scheduler.attempt import Attempt, Work
from foretype_scheduler.deployments import Deployment
from foretype_scheduler.routing import Route
from foretype_scheduler.waits import Delay

# Factors on estimated times.
MARGIN = 1.25  # requests that are admitted later will slow this one down too
RECHECK_MARGIN = 1 / MARGIN  # a request that has been admitted is refused only if it will clearly be late
_MOST_TOKENS = 2**32  # far beyond any context; with more, a backlog's running totals would lose the others' part


class Reason(StrEnum):
    """A label for metrics and logs."""

    QUEUE_FULL = auto()
    WOULD_BE_LATE = auto()
    DEADLINE = auto()
    QUEUE_TIMEOUT = auto()


class Refusal(NamedTuple):
    reason: Reason
    text: str  # for the client
    retry_after_s: float | None
    fault: Fault = Fault.OVERLOADED
    delay_on_route: Delay = Delay()  # if it had a route: what the workers' other requests would have added
    is_shortage: bool = True  # whether more workers would have helped


def check_numbers(request: QueuedRequest) -> Refused | None:
    """Refuses a request whose numbers could not be put in order, or added up."""
    if request.prompt_tokens < 1:
        return Refused(request.attempt, Fault.INVALID, "the request must state the length of its prompt")
    if not (math.isfinite(request.created) and math.isfinite(request.deadline or 0)):
        return Refused(request.attempt, Fault.INVALID, "the request's times must be finite")
    if max(request.prompt_tokens, request.ending.max_tokens) >= _MOST_TOKENS:
        return Refused(request.attempt, Fault.INVALID, f"the prompt and max_tokens must be under {_MOST_TOKENS} tokens")
    return None


def expires_at(attempt: Attempt, settings: SchedulerSettings) -> float:
    """When a request that is still waiting is given up."""
    deadline = attempt.request.deadline or math.inf
    if attempt.request.resumed:
        return deadline
    return min(deadline, attempt.arrived_at + settings.max_queue_wait_s)


def expired(request: Request, settings: SchedulerSettings, now: float) -> Refusal:
    if request.deadline and request.deadline <= now:
        return Refusal(Reason.DEADLINE, "the deadline passed while the request was queued", None, Fault.DEADLINE)
    text = f"no worker had room within {settings.max_queue_wait_s:g} s"
    return Refusal(Reason.QUEUE_TIMEOUT, text, settings.aging_s)


def queue_full(attempt: Attempt, deployment: Deployment, settings: SchedulerSettings, now: float) -> Refusal:
    wait_s = estimates.seconds_from_backlog(attempt, Work(), deployment.decoders, deployment.prefillers, now)
    return Refusal(Reason.QUEUE_FULL, f"the queue is full, with {settings.max_queue} requests", wait_s)


def check_waiting(attempt: Attempt, deployment: Deployment, margin: float, now: float) -> Refusal | None:
    """Refuses a request that would miss its deadline behind the work that is ahead of it in the backlog."""
    request = attempt.request
    if not request.deadline or request.resumed:
        return None
    ahead = deployment.backlog.work_ahead(attempt)
    seconds = estimates.seconds_from_backlog(attempt, ahead, deployment.decoders, deployment.prefillers, now)
    return _if_late(seconds * margin, request.deadline - now)


def check_route(attempt: Attempt, route: Route, now: float) -> Refusal | None:
    """Refuses a request that would miss its deadline on the workers that were chosen for it."""
    request = attempt.request
    if not request.deadline or request.resumed:
        return None
    if _is_idle(route, request.priority):
        return None  # try it whatever the estimate: it delays nobody, and the next keystroke will find its KV
    refusal = _if_late(estimates.seconds_on_route(attempt, route) * MARGIN, request.deadline - now)
    if refusal is None:
        return None
    in_time_alone = estimates.seconds_alone(attempt, route) * MARGIN <= request.deadline - attempt.arrived_at
    return refusal._replace(delay_on_route=estimates.delay_on_route(attempt, route), is_shortage=in_time_alone)


def _is_idle(route: Route, priority: int) -> bool:
    return all(worker.load_at(priority) == 0 for worker in (route.decode, route.prefill) if worker)


def _if_late(needed_s: float, left_s: float) -> Refusal | None:
    if needed_s <= left_s:
        return None
    text = f"the answer would take about {needed_s * 1000:.0f} ms, and the deadline is in {left_s * 1000:.0f} ms"
    return Refusal(Reason.WOULD_BE_LATE, text, needed_s - left_s)
