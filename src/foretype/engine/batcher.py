"""Decides who holds blocks and whose tokens go into the next step. No tensor and no I/O."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from foretype.engine.sequence import Sequence, State
from foretype.kv import BLOCK_TOKENS
from foretype.kv.pool import BlockPool
from foretype.protocol.messages import Priority
from foretype.protocol.step_timer import StepTimer

_WORTH_WAITING_FOR = 4  # tokens that another sequence is about to compute anyway
_BACKGROUND_STRETCH = 1.25  # less urgent work may make a step take this much longer
_LEAST_BACKGROUND = 2  # tokens
_OLDEST_SHARE = 4  # the oldest prompt gets a quarter of each step, however many shorter ones arrive


class Features(NamedTuple):
    """Each changes the speed, and no token."""

    speculate: bool = True
    prefix_cache: bool = True
    continuous: bool = True


class Batcher:
    def __init__(
        self, pool: BlockPool, step_tokens: int, max_running: int, features: Features, counters: Counter[str]
    ) -> None:
        self._features = features
        self._pool = pool
        self.step_tokens = step_tokens
        self._max_running = max_running
        self._counters = counters
        self.sequences: dict[str, Sequence] = {}  # by attempt, in order of arrival

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.request.attempt] = sequence

    def remove(self, sequence: Sequence) -> None:
        """Its KV stays cached."""
        del self.sequences[sequence.request.attempt]
        self._release(sequence)

    def age(self, now: float, patience_s: float) -> None:
        """The oldest sequence of each class becomes urgent once it has stood still for too long."""
        oldest = {sequence.request.priority: sequence for sequence in reversed(self.sequences.values())}
        for sequence in oldest.values():
            if sequence.still_since is None:
                sequence.still_since = now
            elif now - sequence.still_since > patience_s:
                sequence.priority = Priority.INTERACTIVE

    def admit(self) -> list[Sequence]:
        """Gives blocks to waiting sequences, most urgent first. Returns those that now await their KV."""
        admitted: list[Sequence] = []
        if not self._features.continuous and self._ranked(State.RUNNING):
            return admitted
        for sequence in self._ranked(State.WAITING):
            if self._features.prefix_cache and self._can_follow_another(sequence):
                continue
            while not self._try_to_admit(sequence):
                running = self._ranked(State.RUNNING)
                if not running or _rank(running[-1]) <= _rank(sequence):
                    return admitted  # nobody passes it, or a long prompt would wait for ever
                self._preempt(running[-1])
            if sequence.state is State.AWAITING_KV:
                admitted.append(sequence)
        return admitted

    def next_step(self, step_timer: StepTimer) -> dict[Sequence, int]:
        """How many of its pending tokens each sequence computes."""
        running = list(self._with_room_to_grow())
        if not running:
            return {}
        if running[0].suspect:
            return _share([running[0]], self.step_tokens)
        urgent = [sequence for sequence in running if _rank(sequence) == _rank(running[0])]
        counts = _share(urgent, self.step_tokens)
        used = sum(counts.values())
        # A small step's time goes into reading the weights, so it carries several more tokens almost for free.
        spare = int(step_timer.tokens_within(_BACKGROUND_STRETCH * step_timer.seconds(used))) - used
        budget = min(max(spare, _LEAST_BACKGROUND), self.step_tokens - used)
        for _, equals in groupby(running[len(urgent) :], _rank):
            if budget > 0:
                shares = _share(list(equals), budget)
                counts |= shares
                budget -= sum(shares.values())
        return counts

    def _ranked(self, state: State) -> list[Sequence]:
        return sorted((sequence for sequence in self.sequences.values() if sequence.state is state), key=_rank)

    def _try_to_admit(self, sequence: Sequence) -> bool:
        if sum(other.state is not State.WAITING for other in self.sequences.values()) >= self._max_running:
            return False
        tenant, reusable = sequence.request.tenant, sequence.tokens[: sequence.reusable]
        if not self._features.prefix_cache:
            reusable = []
        elif sequence.offered_tokens:  # a hand-off brings whole blocks
            reusable = reusable[: self._pool.cached_length(tenant, reusable) // BLOCK_TOKENS * BLOCK_TOKENS]
        table = self._pool.acquire(tenant, reusable, len(sequence.tokens))
        if table is None:
            return False
        sequence.table, sequence.uncommitted = table, 0
        sequence.state = State.AWAITING_KV if sequence.offered_tokens else State.RUNNING
        if sequence.cached_tokens is None and not sequence.offered_tokens:
            sequence.cached_tokens = table.length
            self._counters["repeated_tokens" if sequence.request.repeat else "cached_tokens"] += table.length
        return True

    def _can_follow_another(self, sequence: Sequence) -> bool:
        """Whether its next tokens are on their way into the cache, so that identical prompts share one prefill."""
        tenant = sequence.request.tenant
        leaders = [
            other
            for other in self.sequences.values()
            if other.table and other.pending > 1 and other.request.tenant == tenant and _rank(other) <= _rank(sequence)
        ]
        if not leaders:
            return False
        end = self._pool.cached_length(tenant, sequence.tokens) + _WORTH_WAITING_FOR
        return end < len(sequence.tokens) and any(other.tokens[:end] == sequence.tokens[:end] for other in leaders)

    def _with_room_to_grow(self) -> Iterator[Sequence]:
        """When blocks run out, the least urgent and youngest give theirs up, so the oldest always gets on."""
        running = self._ranked(State.RUNNING)
        for sequence in running:
            while sequence.table and not self._pool.grow(sequence.table, len(sequence.tokens)):
                self._preempt(running.pop())
            if sequence.table:
                yield sequence

    def _preempt(self, sequence: Sequence) -> None:
        """It resumes from whatever the cache still has, and computes the rest again."""
        self._release(sequence)
        sequence.state = State.WAITING
        self._counters["preemptions"] += 1

    def _release(self, sequence: Sequence) -> None:
        if sequence.table:
            self._pool.release(sequence.table, len(sequence.request.prompt))
            sequence.table = None


def _rank(sequence: Sequence) -> int:
    return -1 if sequence.suspect else sequence.priority


def _share(sequences: list[Sequence], budget: int) -> dict[Sequence, int]:
    """Shortest first, which puts decoding before prompts and short prompts before long ones."""
    oldest_prompt = next((sequence for sequence in sequences if sequence.pending > 1), None)
    counts = {oldest_prompt: min(oldest_prompt.pending, max(budget // _OLDEST_SHARE, 1))} if oldest_prompt else {}
    budget -= sum(counts.values())
    for sequence in sorted(sequences, key=lambda sequence: sequence.pending):
        if more := min(sequence.pending - counts.get(sequence, 0), budget):
            counts[sequence] = counts.get(sequence, 0) + more
            budget -= more
    return counts
