"""The workers of one role and model revision, and what has been placed on them."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from foretype.protocol.messages import Share
from foretype.protocol.names import Role
from foretype.protocol.request import Priority
from foretype.protocol.status import WorkerStatus
from foretype.protocol.step_timer import StepTimer
from foretype_scheduler.attempt import Attempt
from foretype_scheduler.prefixes import PrefixIndex

ALL_PRIORITIES = -1  # the index in `counts` and `sizes` that covers every request

_PREFILL_STEPS_AHEAD = 2  # enough to keep a worker busy; the rest waits in the backlog, where it can be reordered
_LONG_PROMPT_STEPS = 4  # a prompt is long if it fills more steps than this
_MAX_LONG_PROMPTS = 2  # on one prefill worker
_MAX_BACKGROUND = 2  # attempts that one worker computes
_LEAST_LOADED_CANDIDATES = 2

_SortKey = tuple[bool, int, int, str]


@dataclass(eq=False)
class WorkerLoad:
    """The lists are indexed by priority. Each entry covers that priority and the more urgent ones.

    So a request is never kept out by less urgent work, which the worker can put aside. Background work is in no list.
    """

    id: str
    status: WorkerStatus
    slots: list[int]  # of its batch, that this partition may fill
    share_serial: int = 0
    others: list[int] = field(default_factory=lambda: [0] * len(Priority))  # other partitions' requests
    placed: dict[Attempt, None] = field(default_factory=dict)  # an ordered set, the oldest first
    counts: list[int] = field(default_factory=lambda: [0] * len(Priority))  # of requests
    sizes: list[int] = field(default_factory=lambda: [0] * len(Priority))  # decode: blocks; prefill: tokens

    @property
    def step_timer(self) -> StepTimer:
        return StepTimer(self.status.step_s, self.status.token_s)

    def sort_key(self, priority: int) -> _SortKey:
        """Those with a free slot first, then by the load at this priority, and then by the total load."""
        loads = self.sizes if self.status.role is Role.PREFILL else self.counts
        return self.counts[priority] >= self.slots[priority], loads[priority], loads[ALL_PRIORITIES], self.id

    def load_at(self, priority: int) -> int:
        """The requests of all partitions that one of this priority would share the worker with."""
        return self.counts[priority] + self.others[priority]

    def slots_filled(self, priority: int) -> int:
        return min(self._slots_taken(self.counts[priority], self.sizes[priority]), self.status.max_running)

    def slots_for(self, attempt: Attempt) -> int:
        """The slots that it needs. One that is larger than the pool gets all of them, and the worker refuses it."""
        return min(self._slots_taken(1, attempt.reserved_blocks), self.status.max_running)

    def _slots_taken(self, requests: int, blocks: int) -> int:
        """On a decode worker, each slot comes with an equal part of the KV pool."""
        if self.status.role is Role.PREFILL:
            return requests
        blocks += requests * self.status.working_state_blocks
        return max(requests, math.ceil(blocks * self.status.max_running / max(self.status.kv_blocks, 1)))

    def at_least_as_urgent(self, priority: int) -> list[Attempt]:
        return [each for each in self.placed if each.request.priority <= priority and not each.request.background]

    def has_room_for_background(self) -> bool:
        background = [each for each in self.placed if each.request.background]
        return sum((each.prefill_worker or each.decode_worker) == self.id for each in background) < _MAX_BACKGROUND

    def has_room_to_decode(self, attempt: Attempt) -> bool:
        priority = attempt.request.priority
        if self.counts[priority] == 0:
            return self.slots_for(attempt) <= self.slots[priority]
        blocks = self.sizes[priority] + attempt.reserved_blocks
        return self._slots_taken(self.counts[priority] + 1, blocks) <= self.slots[priority]

    def has_room_to_prefill(self, priority: int, uncached_tokens: int) -> bool:
        if self.counts[priority] >= self.slots[priority]:
            return False
        if self.counts[priority] == 0:
            return True
        part = self.slots[priority] / self.status.max_running  # of the worker, that is this partition's
        # Long and short prompts have separate limits, so that long ones never keep a short one out.
        longest_short = _LONG_PROMPT_STEPS * self.status.step_tokens
        lengths = [other.uncached_tokens for other in self.at_least_as_urgent(priority)]
        if uncached_tokens > longest_short:
            long_lengths = [length for length in lengths if length > longest_short]
            return len(long_lengths) < part * _MAX_LONG_PROMPTS
        short_lengths = [length for length in lengths if length <= longest_short]
        tokens_in_line = sum(short_lengths[1:])  # the first is probably being computed
        return tokens_in_line < part * (_PREFILL_STEPS_AHEAD + self.status.stages - 1) * self.status.step_tokens


class _Order(NamedTuple):
    """A fleet's workers by their load at one priority."""

    sorted_keys: list[_SortKey]
    keys: dict[str, _SortKey]  # by id
    stale: set[WorkerLoad]  # their loads have changed since they were last sorted


class Fleet:
    """The workers are kept sorted by load and indexed by prefix, so choosing one does not have to scan them."""

    def __init__(self) -> None:
        self.accepting: dict[str, WorkerLoad] = {}  # the workers that take new work, by id
        self.contended: set[WorkerLoad] = set()  # those of them that serve other partitions too
        self.prefix_index = PrefixIndex()
        self.counts = [0] * len(Priority)  # the sums of its workers' `counts`
        self._orders = [_Order([], {}, set()) for _ in Priority]
        self._placements: dict[Attempt, WorkerLoad] = {}

    @property
    def is_empty(self) -> bool:
        return not (self.accepting or self._placements)

    def add(self, worker: WorkerLoad) -> None:
        self.accepting[worker.id] = worker
        self._mark_for_sorting(worker)

    def set_share(self, worker: WorkerLoad, share: Share) -> None:
        worker.slots, worker.others, worker.share_serial = share.slots, share.others, share.serial
        self._mark_for_sorting(worker)
        if share.is_contended and worker.id in self.accepting:
            self.contended.add(worker)
        else:
            self.contended.discard(worker)

    def retire(self, worker: WorkerLoad) -> None:
        """The worker gets no new work. What has been placed on it stays there until it is released."""
        self.accepting.pop(worker.id, None)
        self.contended.discard(worker)
        self._mark_for_sorting(worker)
        self.prefix_index.forget(worker.id)

    def place(self, attempt: Attempt, worker: WorkerLoad) -> None:
        self._placements[attempt] = worker
        worker.placed[attempt] = None
        self._adjust_load(worker, attempt, +1)

    def release(self, attempt: Attempt) -> None:
        """Frees the request's room, if it has any in this fleet."""
        if worker := self._placements.pop(attempt, None):
            del worker.placed[attempt]
            self._adjust_load(worker, attempt, -1)

    def record_cached(self, attempt: Attempt, worker_id: str) -> None:
        if worker := self.accepting.get(worker_id):
            # KV in host memory comes back so much faster than it is computed that it counts as cached.
            capacity = worker.status.kv_blocks + worker.status.kv_host_blocks - worker.status.kv_blocks_in_states
            self.prefix_index.record(worker_id, attempt.prefix_hashes, capacity, attempt.arrived_at)

    def record_handed_off(self, attempt: Attempt) -> None:
        if attempt.prefill_worker and attempt.expendable_from is not None:
            self.prefix_index.discard(attempt.prefill_worker, attempt.prefix_hashes[attempt.expendable_from :])

    def uncached_tokens(self, attempt: Attempt, worker_id: str) -> int:
        return attempt.request.length - self.prefix_index.cached_tokens(worker_id, attempt.prefix_hashes)

    def best_holders(self, attempt: Attempt) -> list[str]:
        return self.prefix_index.best_holders(attempt.prefix_hashes)

    def least_loaded(self, priority: int, count: int = 1) -> list[WorkerLoad]:
        return [self.accepting[worker_id] for worker_id in islice(self._by_load(priority), count)]

    def candidates(self, attempt: Attempt, preferred_ids: Iterable[str] = ()) -> list[WorkerLoad]:
        """The preferred workers, those with the most of the prompt, and the least loaded, each once."""
        ids = (*preferred_ids, *self.best_holders(attempt))
        workers = [self.accepting[worker_id] for worker_id in ids if worker_id in self.accepting]
        workers += self.least_loaded(attempt.request.priority, _LEAST_LOADED_CANDIDATES)
        return list(dict.fromkeys(workers))

    def senders_to(self, receiver: WorkerLoad, attempt: Attempt) -> list[WorkerLoad]:
        """As `candidates`, from among the workers that can hand off to `receiver`."""

        def able_to_send(ids: Iterable[str]) -> Iterator[WorkerLoad]:
            workers = (self.accepting[worker_id] for worker_id in ids if worker_id in self.accepting)
            return (worker for worker in workers if worker.status.can_hand_off_to(receiver.status))

        by_load = self._by_load(attempt.request.priority)
        least_loaded = islice(able_to_send(by_load), _LEAST_LOADED_CANDIDATES)
        return list(dict.fromkeys((*able_to_send(self.best_holders(attempt)), *least_loaded)))

    def _adjust_load(self, worker: WorkerLoad, attempt: Attempt, sign: int) -> None:
        if attempt.request.background:
            return
        size = attempt.uncached_tokens if worker.status.role is Role.PREFILL else attempt.reserved_blocks
        for priority in range(attempt.request.priority, len(Priority)):
            self.counts[priority] += sign
            worker.counts[priority] += sign
            worker.sizes[priority] += sign * size
        self._mark_for_sorting(worker)

    def _by_load(self, priority: int) -> Iterator[str]:
        """The accepting workers' ids. They are sorted only when asked for, which most keystrokes never do."""
        order, keys, stale = self._orders[priority]
        for worker in stale:
            if key := keys.pop(worker.id, None):
                del order[bisect_left(order, key)]
            if worker.id in self.accepting:
                keys[worker.id] = worker.sort_key(priority)
                insort(order, keys[worker.id])
        stale.clear()
        return (worker_id for *_, worker_id in order)

    def _mark_for_sorting(self, worker: WorkerLoad) -> None:
        for priority, order in enumerate(self._orders):
            order.stale.add(worker)
            if worker.id not in self.accepting:  # drop it now, as the order of an unused priority is never read
                self._by_load(priority)
