"""The choice of workers for a request. Costs are in prompt tokens to compute."""

from dataclasses import dataclass
from enum import Enum, auto

from foretype.protocol.names import Role
from foretype.startup.settings import SchedulerSettings
from foretype_scheduler.attempt import Attempt
from foretype_scheduler.fleet import ALL_PRIORITIES, Fleet, WorkerLoad

_COST_PER_SEQUENCE = 16  # of sharing a decode worker with one more sequence
_EDITOR_DISCOUNT = 32  # an editor's worker also has the last, partial block, which the prefix index does not record


@dataclass(frozen=True)
class Route:
    decode: WorkerLoad
    prefill: WorkerLoad | None
    uncached_tokens: int  # on whichever of them computes the prompt


class NoRoom(Enum):
    DECODE = auto()  # later requests must wait too, or they would keep taking the room that a large one needs
    PREFILL = auto()  # later requests may pass: they may go straight to decode, or have a prompt of another length


def choose_route(attempt: Attempt, decoders: Fleet, prefillers: Fleet, settings: SchedulerSettings) -> Route | NoRoom:
    decode = _choose_decode_worker(attempt, decoders, prefillers)
    if decode is None:
        return NoRoom.DECODE

    direct = Route(decode, None, decoders.uncached_tokens(attempt, decode.id))
    if attempt.request.suspect:
        return direct  # it may crash the workers that run it, so give it to only one
    may_go_direct = settings.disaggregation == "auto"
    has_short_tail = direct.uncached_tokens <= settings.direct_tail_tokens
    if may_go_direct and (has_short_tail or not prefillers.accepting):
        return direct

    senders = prefillers.senders_to(decode, attempt)
    if prefillers.accepting and not senders:
        return direct  # the hand-off would fail, and the decode worker would compute the prompt a second time
    uncached = {worker: prefillers.uncached_tokens(attempt, worker.id) for worker in senders}
    if may_go_direct and all(tokens >= 2 * direct.uncached_tokens for tokens in uncached.values()):
        return direct  # a prefill worker would mostly compute again what the decode worker has cached
    prefill = _choose_prefill_worker(uncached, attempt.request.priority, settings)
    if prefill is None:
        return NoRoom.PREFILL
    return Route(decode, prefill, uncached[prefill])


def blocking_role(no_room: NoRoom, priority: int, decoders: Fleet, prefillers: Fleet) -> Role:
    """The role of which more workers would make room.

    A request takes its room on a decode worker before it is prefilled. So slow prefill can leave decode workers with
    no room and nothing to do. That is the case when more requests are queued on prefill workers than are decoding.
    """
    if no_room is NoRoom.PREFILL:
        return Role.PREFILL
    if not decoders.accepting:
        return Role.DECODE
    in_prefill = prefillers.counts[priority]
    queued_for_prefill = in_prefill - len(prefillers.accepting)  # one on each worker is being computed
    decoding = decoders.counts[priority] - in_prefill
    return Role.PREFILL if queued_for_prefill > decoding else Role.DECODE


def _choose_decode_worker(attempt: Attempt, decoders: Fleet, prefillers: Fleet) -> WorkerLoad | None:
    editors_worker = attempt.session.decode_worker
    receivers: list[str] = []

    def cost_then_load(worker: WorkerLoad) -> tuple[int, int]:
        cost = _COST_PER_SEQUENCE * worker.load_at(attempt.request.priority)
        if worker.id not in receivers:
            cost += decoders.uncached_tokens(attempt, worker.id)
        if worker.id == editors_worker:
            cost -= _EDITOR_DISCOUNT
        return cost, worker.load_at(ALL_PRIORITIES)

    # Only the editor's own worker can have a negative cost, and then no other is cheaper. Most keystrokes end here.
    own = decoders.accepting.get(editors_worker)
    if own and cost_then_load(own)[0] < 0 and own.has_room_to_decode(attempt):
        return own
    receivers += _receivers_of_same_prompt(attempt, prefillers)
    candidates = decoders.candidates(attempt, [editors_worker, *receivers])
    with_room = [worker for worker in candidates if worker.has_room_to_decode(attempt)]
    return min(with_room, key=cost_then_load, default=None)


def _receivers_of_same_prompt(attempt: Attempt, prefillers: Fleet) -> list[str]:
    """The decode workers that will soon have this prompt's KV, because another request is being prefilled with it."""
    if not attempt.prefix_hashes:
        return []
    whole_prompt = attempt.prefix_hashes[-1]
    receivers = []
    for worker_id in prefillers.best_holders(attempt):
        for other in prefillers.accepting[worker_id].placed:
            if other.prefix_hashes and other.prefix_hashes[-1] == whole_prompt:
                receivers.append(other.decode_worker)
    return receivers


def _choose_prefill_worker(
    uncached: dict[WorkerLoad, int], priority: int, settings: SchedulerSettings
) -> WorkerLoad | None:
    """`uncached` has the candidates, each with the tokens that it would compute."""

    def cost(worker: WorkerLoad) -> int:
        if uncached[worker] <= settings.direct_tail_tokens:
            return uncached[worker]  # workers compute short prompts first, so it would not wait behind the others
        return uncached[worker] + worker.sizes[priority]

    with_room = [worker for worker, tokens in uncached.items() if worker.has_room_to_prefill(priority, tokens)]
    return min(with_room, key=cost, default=None)
