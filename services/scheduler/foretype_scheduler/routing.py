"""The choice of workers for a request."""

from dataclasses import dataclass
from enum import Enum, auto

from foretype.startup.settings import SchedulerSettings
from foretype_scheduler.fleet import Fleet, WorkerLoad
from foretype_scheduler.task import Task

_SEQUENCE_TOKENS = 16  # sharing a decode worker with one more sequence is as bad as computing this many tokens
_EDITOR_TOKENS = 32  # an editor's worker also has the last, partial block, which the index cannot see


@dataclass(frozen=True)
class Route:
    decode: WorkerLoad
    prefill: WorkerLoad | None
    uncached: int  # on whichever of them computes the prompt


class NoRoom(Enum):
    DECODE = auto()  # nothing behind this request may pass it, or a large one would never fit
    PREFILL = auto()  # others may go straight to decode, or have a prompt of another length


def route(
    task: Task, decoders: Fleet, prefillers: Fleet, editors_worker: str, settings: SchedulerSettings
) -> Route | NoRoom:
    priority = task.request.priority
    # Where a prefill worker is computing this very prompt, its KV is bound for some decode worker already.
    bound_for = {
        other.decode.id: other
        for name in prefillers.cache.best_holders(task.prefixes)
        for other in prefillers.open[name].tasks
        if other.decode and task.prefixes and other.prefixes[-1:] == task.prefixes[-1:]
    }

    def decode_cost(worker: WorkerLoad) -> int:
        uncached = 0 if worker.id in bound_for else decoders.uncached(worker, task)
        return uncached + _SEQUENCE_TOKENS * worker.counts[priority] - _EDITOR_TOKENS * (worker.id == editors_worker)

    roomy = [worker for worker in decoders.candidates(task, [editors_worker, *bound_for]) if worker.has_room(task, 0)]
    if not roomy:
        return NoRoom.DECODE
    decode = min(roomy, key=lambda worker: (decode_cost(worker), worker.counts[-1]))
    direct = Route(decode, None, decoders.uncached(decode, task))
    may_go_direct = settings.disaggregation == "auto"
    if task.request.suspect:
        return direct  # it should endanger one worker, not two
    if may_go_direct and (direct.uncached <= settings.direct_tail_tokens or not prefillers.open):
        return direct

    routes = [Route(decode, worker, prefillers.uncached(worker, task)) for worker in prefillers.candidates(task)]
    if may_go_direct and all(2 * direct.uncached <= other.uncached for other in routes):
        return direct  # a prefill worker would mostly compute what the decode worker has
    costs = {
        other: other.uncached + other.prefill.sizes[priority] * (other.uncached > settings.direct_tail_tokens)
        for other in routes
        if other.prefill and other.prefill.has_room(task, other.uncached)
    }
    return min(costs, key=costs.__getitem__) if costs else NoRoom.PREFILL
