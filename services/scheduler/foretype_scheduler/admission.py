"""Predictions of time, so that a request which would be late is refused before it costs anything."""

import math

from foretype_scheduler.fleet import Fleet, WorkerLoad
from foretype_scheduler.routing import Route
from foretype_scheduler.task import Task, Work

MARGIN = 1.25  # on predictions: what is admitted next will slow this request down too
_LEARNING_RATE = 0.05


class AnswerLengths:
    """max_tokens says little about an answer that has stops, so recent answers say the rest."""

    def __init__(self) -> None:
        self._typical = 16.0

    def expected(self, tokens_left: int, may_stop: bool) -> float:
        return min(tokens_left, self._typical) if may_stop else tokens_left

    def observe(self, tokens: int) -> None:
        self._typical += _LEARNING_RATE * (tokens - self._typical)


def seconds_to_answer(task: Task, route: Route) -> float:
    priority, decode = task.request.priority, route.decode
    seconds = task.steps * decode.step_timer.seconds(decode.counts[priority] + 1)
    if route.prefill is None:
        return seconds + route.uncached * decode.status.token_s
    # Workers do short prompts first, so a longer one delays this by about this one's own length.
    delays = (min(other.uncached, route.uncached) for other in route.prefill.rivals(priority))
    return seconds + route.prefill.step_timer.seconds(route.uncached + sum(delays))


def is_idle(task: Task, route: Route) -> bool:
    """Then a request is tried whatever the prediction: it displaces nothing, and the next one finds its KV."""
    return not any(worker.counts[task.request.priority] for worker in (route.decode, route.prefill) if worker)


def seconds_until_answered(task: Task, ahead: Work, decoders: Fleet, prefillers: Fleet, now: float) -> float:
    """For a request that has to wait, by whichever stage is short. One worker stands for its fleet."""
    priority = task.request.priority
    if not decoders.open:
        return 0.0
    [decoder] = decoders.least_loaded(priority)
    step_s = decoder.step_timer.seconds(min(decoder.status.max_running, decoder.counts[priority] + 1))
    steps = _steps_until_a_free_slot(decoder, ahead.steps / len(decoders.open), priority, step_s, now) + task.steps
    decode_s = steps * step_s + (ahead.direct / len(decoders.open) + task.work.direct) * decoder.status.token_s
    if not (prefillers.open and ahead.prefilled + task.work.prefilled):
        return decode_s

    [prefiller] = prefillers.least_loaded(priority)
    tokens = prefiller.sizes[priority] + ahead.prefilled / len(prefillers.open) + task.work.prefilled
    prefill_s = tokens * prefiller.status.token_s
    if prefiller.status.backend == "cpu" and prefiller.status.host == decoder.status.host:
        # They share their cores. Prompts then reach the decode worker one by one, so its steps are hardly batched, and
        # take up to half of the time.
        return prefill_s + max(decode_s, min(ahead.steps * step_s, prefill_s))
    return max(prefill_s * task.needs_prefill + task.steps * step_s, decode_s)


def _steps_until_a_free_slot(
    decoder: WorkerLoad, steps_ahead: float, priority: int, step_s: float, now: float
) -> float:
    """The steps ahead are shared out over the slots as those become free."""
    running = [max(task.steps - (now - task.placed_at) / step_s, 0) for task in decoder.rivals(priority)]
    free_at = [0.0] * max(decoder.status.max_running - len(running), 0) + sorted(running)
    total, soonest = steps_ahead, math.inf
    for slots, steps in enumerate(free_at, start=1):
        total += steps
        soonest = min(soonest, total / slots)
    return soonest
