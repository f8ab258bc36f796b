"""Predictions of time, so that a request which would be late is refused before it costs anything."""

from foretype_scheduler.fleet import Fleet
from foretype_scheduler.routing import Route
from foretype_scheduler.task import Task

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
    seconds = task.steps * decode.pace.seconds(decode.counts[priority] + 1)
    if route.prefill is None:
        return seconds + route.uncached * decode.card.token_s
    # Workers do short prompts first, so a longer one delays this by about this one's own length.
    delays = (min(other.uncached, route.uncached) for other in route.prefill.rivals(priority))
    return seconds + route.prefill.pace.seconds(route.uncached + sum(delays))


def is_idle(task: Task, route: Route) -> bool:
    """Then a request is tried whatever the prediction: it displaces nothing, and the next one finds its KV."""
    return not any(worker.counts[task.request.priority] for worker in (route.decode, route.prefill) if worker)


def seconds_to_drain(tokens: float, decoders: Fleet, prefillers: Fleet) -> float:
    """With every worker busy. One worker's pace stands for its fleet's."""
    rate = sum(
        len(fleet.open) / worker.card.token_s for fleet in (decoders, prefillers) for worker in fleet.least_loaded(0)
    )
    return tokens / rate if rate else 0.0
