"""Estimates of how long a request will take, from the speeds that the workers report."""

import math

from foretype_scheduler.attempt import Attempt, Work
from foretype_scheduler.fleet import Fleet, WorkerLoad
from foretype_scheduler.routing import Route
from foretype_scheduler.waits import Delay

_INITIAL_ANSWER_TOKENS = 16.0
_LEARNING_RATE = 0.05
_MOST_FOR_DECODING = 0.4  # of a time to aim for; a long answer is ended rather than given no context
_PROMPT_MARGIN = 1.25  # on a prompt's time, for the work that arrives after it
_MOST_AFFORDABLE = 1 << 30  # tokens


class AnswerLengths:
    """A moving average. An answer with stop conditions usually ends long before max_tokens."""

    def __init__(self) -> None:
        self._average = _INITIAL_ANSWER_TOKENS

    def expected(self, tokens_left: int, may_stop: bool) -> float:
        return min(tokens_left, self._average) if may_stop else tokens_left

    def observe(self, tokens: int) -> None:
        self._average += _LEARNING_RATE * (tokens - self._average)


def seconds_on_route(attempt: Attempt, route: Route) -> float:
    """Until the answer is complete, for a request that is placed now."""
    return seconds_alone(attempt, route) + sum(delay_on_route(attempt, route))


def seconds_alone(attempt: Attempt, route: Route) -> float:
    """Until the answer is complete, if the route's workers had nothing else to do."""
    decode_s = attempt.expected_steps * route.decode.step_timer.seconds(1)
    if route.prefill is None:
        return decode_s + route.uncached_tokens * route.decode.status.token_s
    return decode_s + route.prefill.step_timer.seconds(route.uncached_tokens)


def delay_on_route(attempt: Attempt, route: Route) -> Delay:
    """What the other requests on the route's workers add to that."""
    priority = attempt.request.priority
    timer = route.decode.step_timer
    decode_s = attempt.expected_steps * (timer.seconds(route.decode.load_at(priority) + 1) - timer.seconds(1))
    if route.prefill is None:
        return Delay(decode_s=decode_s)
    # Workers compute short prompts first, so a longer prompt delays this one by about this one's own length.
    own_tokens = route.uncached_tokens
    others = route.prefill.at_least_as_urgent(priority)
    tokens_ahead = sum(min(other.uncached_tokens, own_tokens) for other in others)
    tokens_ahead += own_tokens * route.prefill.others[priority]  # the lengths of other partitions' are not known
    timer = route.prefill.step_timer
    return Delay(timer.seconds(own_tokens + tokens_ahead) - timer.seconds(own_tokens), decode_s)


def affordable_tokens(
    seconds: float, steps: float, priority: int, decoders: Fleet, prefillers: Fleet, now: float
) -> int:
    """How many tokens of a prompt could be computed, if they and `steps` of decoding are to end within `seconds`."""
    if not decoders.accepting:
        return _MOST_AFFORDABLE
    [decoder] = decoders.least_loaded(priority)
    [worker] = prefillers.least_loaded(priority) or [decoder]
    if not worker.status.token_s:
        return _MOST_AFFORDABLE
    decode_s = min(steps * decoder.step_timer.seconds(decoder.load_at(priority) + 1), _MOST_FOR_DECODING * seconds)
    tokens = worker.step_timer.tokens_within((seconds - decode_s) / _PROMPT_MARGIN)
    # Prompts that have a time of their own were sized to need it, so this one must fit behind them. Short prompts go
    # first, so each of the others takes its own length or an equal part, whichever is less.
    others = worker.at_least_as_urgent(priority)
    timed = [other for other in others if other.request.timed]
    if timed:
        done = (now - timed[0].placed_at) / worker.status.token_s
        tokens -= max(sum(other.uncached_tokens for other in timed) - done, 0)
    lengths = [other.uncached_tokens for other in others if not other.request.timed]
    equal_part = tokens / (1 + len(lengths) + worker.others[priority])
    left = tokens - sum(lengths) - equal_part * worker.others[priority]
    return int(min(max(left, equal_part, 0), _MOST_AFFORDABLE))


def seconds_from_backlog(attempt: Attempt, ahead: Work, decoders: Fleet, prefillers: Fleet, now: float) -> float:
    """Until the answer is complete, for a request that waits behind the work `ahead`.

    Each stage is modelled by its least loaded worker, with an equal share of that work. The slower stage decides.
    """
    if not decoders.accepting:
        return 0.0
    priority = attempt.request.priority
    own = attempt.work

    [decoder] = decoders.least_loaded(priority)
    batch_size = min(decoder.status.max_running, decoder.load_at(priority) + 1)
    step_s = decoder.step_timer.seconds(batch_size)
    steps_ahead = ahead.decode_steps / len(decoders.accepting)
    steps = _steps_until_a_free_slot(decoder, steps_ahead, priority, step_s, now) + own.decode_steps
    direct_tokens = ahead.direct_tokens / len(decoders.accepting) + own.direct_tokens
    decode_s = steps * step_s + direct_tokens * decoder.status.token_s
    if not prefillers.accepting or ahead.prefill_tokens + own.prefill_tokens == 0:
        return decode_s

    [prefiller] = prefillers.least_loaded(priority)
    tokens_ahead = prefiller.sizes[priority] + ahead.prefill_tokens / len(prefillers.accepting)
    prefill_s = (tokens_ahead + own.prefill_tokens) * prefiller.status.token_s
    share_cores = prefiller.status.backend == "cpu" and prefiller.status.host == decoder.status.host
    if share_cores:
        # The stages' times add up. Prompts reach the decode worker one by one, so its steps are hardly batched, and
        # take up to half of the time.
        unbatched_decode_s = min(ahead.decode_steps * step_s, prefill_s)
        return prefill_s + max(decode_s, unbatched_decode_s)
    own_s = own.decode_steps * step_s
    if attempt.needs_prefill:
        own_s += prefill_s
    return max(own_s, decode_s)


def _steps_until_a_free_slot(
    decoder: WorkerLoad, steps_ahead: float, priority: int, step_s: float, now: float
) -> float:
    """The steps ahead are shared out over the slots of the worker's batch as those become free."""
    steps_left = []
    for running in decoder.at_least_as_urgent(priority):
        steps_done = (now - running.placed_at) / step_s if step_s else 0
        steps_left.append(max(running.expected_steps - steps_done, 0))
    free_slots = max(decoder.status.max_running - decoder.others[priority] - len(steps_left), not steps_left)
    free_after = [0.0] * free_slots + sorted(steps_left)

    total_steps = steps_ahead
    soonest = math.inf
    for slots, steps in enumerate(free_after, start=1):
        total_steps += steps
        soonest = min(soonest, total_steps / slots)
    return soonest
