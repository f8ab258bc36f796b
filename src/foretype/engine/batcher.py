"""Decides who holds a slot and blocks, and whose tokens go into the next step. No tensor and no I/O."""

from collections import Counter
from collections.abc import Reversible
from itertools import groupby
from typing import NamedTuple

from foretype.engine.microbatches import microbatch
from foretype.engine.recurrence import Recurrence
from foretype.engine.sequence import Sequence, State
from foretype.kv import BLOCK_TOKENS
from foretype.kv.pool import BlockPool, BlockTable
from foretype.protocol.request import Priority
from foretype.protocol.step_timer import StepTimer
from foretype.runner.base import Capacity

_WORTH_WAITING_FOR = 4  # tokens that another sequence is about to compute anyway
_LESS_URGENT_STRETCH = 1.25  # less urgent work may make a step take this much longer
_LEAST_LESS_URGENT = 2  # tokens
_BACKGROUND_RANK = len(Priority)
_BACKGROUND_STEPS = 2  # a step of background work alone takes this many times the shortest step
# It joins other work only on a device that has many rows to spare for next to no time, which a CPU does not.
_FREE_STRETCH = 1.03
_LEAST_FREE_TOKENS = 16
_LEAST_CHUNK_STEPS = 2  # a pipeline's chunk of a prompt takes at least this many times the shortest step
_OLDEST_SHARE = 4  # the oldest prompt gets a quarter of each step, however many shorter ones arrive

Batch = dict[Sequence, int]  # how many of its tokens each sequence computes


class Features(NamedTuple):
    """Each changes the speed, and no token."""

    speculate: bool = True
    prefix_cache: bool = True
    continuous: bool = True
    decodes: bool = True  # False on a prefill worker, where a sequence leaves after its first token


class Batcher:
    """When it is called, at most one step is in flight; or in a pipeline, one fewer than it has stages.

    Every stage runs the steps in the same order. So a block may be given away while a step in flight still uses it.
    """

    def __init__(
        self,
        pool: BlockPool,
        capacity: Capacity,
        features: Features,
        counters: Counter[str],
        stages: int = 1,
        recurrence: Recurrence | None = None,
    ) -> None:
        self.features = features
        self._stages = stages
        # A pipeline's first stage cannot go on from a token that the last has yet to sample.
        self._continues = features.decodes and stages == 1
        self._pool = pool
        self._recurrence = recurrence
        self._state_blocks = capacity.saved_state_blocks + capacity.working_state_blocks  # that a hand-off needs
        self._step_tokens = capacity.step_tokens
        self._sampled_rows = capacity.sampled_rows
        self._free_slots = list(reversed(range(capacity.sequences)))
        self._counters = counters
        self.sequences: dict[str, Sequence] = {}  # by attempt, in order of arrival
        self._searching: set[Sequence] = set()  # those of them whose branches run in their place

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.request.attempt] = sequence

    def remove(self, sequence: Sequence) -> None:
        """Its KV stays cached."""
        del self.sequences[sequence.request.attempt]
        self._searching.discard(sequence)
        for each in (sequence, *sequence.branches):
            self._release(each)
        if sequence.search:  # it has left a block for each path, which would push other prompts out of the cache
            self._pool.drop_answers(sequence.scope, sequence.text[: sequence.prompt_length])
            if self._recurrence:
                self._recurrence.drop_answers(sequence)

    def set_aside(self, sequence: Sequence) -> None:
        """A sequence of a search has had its step. The next round's branches will find its KV in the cache."""
        self._release(sequence)
        sequence.state = State.SEARCHING
        self._searching.add(sequence.root)
        if sequence.root is not sequence:
            sequence.root.branches.remove(sequence)
            sequence.root.priority = min(sequence.root.priority, sequence.priority)  # it may have aged

    def take_table(self, sequence: Sequence) -> BlockTable:
        """Takes the sequence out of its slot. The caller now holds its blocks, and must release them."""
        table = sequence.table
        assert table
        self.publish_kv(sequence)
        if self._recurrence:
            self._recurrence.release(sequence)
        sequence.disown_step()
        self._free_slots.append(sequence.slot)
        sequence.table, sequence.computed, sequence.slot = None, 0, -1
        return table

    def publish_kv(self, sequence: Sequence) -> None:
        """Lets others reuse what it has computed, except for a trial stem, which may yet be replaced."""
        assert sequence.table
        length = min(sequence.computed, sequence.reusable) if sequence.healing else sequence.computed
        if length > sequence.table.length:
            self._pool.commit(sequence.table, sequence.text, length)
        if self._recurrence:
            self._recurrence.publish(sequence)

    def age(self, now: float, patience_s: float) -> None:
        """The oldest sequence of each lower class becomes urgent once it has stood still for too long."""
        lower = (each for each in reversed(self._runnable()) if each.request.priority and not each.background)
        oldest = {each.request.priority: each for each in lower}
        for sequence in oldest.values():
            if sequence.still_since is None:
                sequence.still_since = now
            elif now - sequence.still_since > patience_s:
                sequence.priority = Priority.INTERACTIVE

    def admit(self) -> list[Sequence]:
        """Gives slots and blocks to waiting sequences, most urgent first. Returns those that now await their KV."""
        if self._recurrence:  # such as after a hand-off, which brings only saved states
            for sequence in filter(self._recurrence.is_lost, self._ranked(State.RUNNING)):
                self._requeue(sequence)
        awaiting: list[Sequence] = []
        waiting = self._ranked(State.WAITING)
        if not waiting or (not self.features.continuous and self._ranked(State.RUNNING)):
            return awaiting
        prefilling = [each for each in self.sequences.values() if each.table and len(each.tokens) - each.computed > 1]
        for sequence in waiting:
            if self.features.prefix_cache and self._can_follow_another(sequence, prefilling):
                continue
            while not self._try_to_admit(sequence):
                running = self._ranked(State.RUNNING)
                if not running or _rank(running[-1]) <= _rank(sequence):
                    return awaiting  # stop here, so that later requests cannot overtake a long prompt for ever
                self._preempt(running[-1])
            if sequence.pending > 1:
                prefilling.append(sequence)
            if sequence.state is State.AWAITING_KV:
                awaiting.append(sequence)
        return awaiting

    def next_batch(self, step_timer: StepTimer, steps_in_flight: int) -> Batch:
        ready = self._ready_tokens()
        if not ready:
            return {}
        first = next(iter(ready))
        if first.suspect:  # it runs alone, so that a crash can be blamed on it
            return {} if steps_in_flight else _share({first: ready[first]}, self._step_tokens)
        if first.background:  # a keystroke that arrives meanwhile waits for at most this one short step
            tokens = max(int(step_timer.tokens_within(_BACKGROUND_STEPS * step_timer.step_s)), 1)
            return {} if steps_in_flight else _share(ready, min(tokens, self._step_tokens))
        urgent, *others = _by_rank(ready)
        background = others.pop() if others and next(iter(others[-1])).background else None
        if self._stages == 1:
            batch = _share(urgent, self._step_tokens)
        elif not (batch := self._urgent_microbatch(urgent, step_timer, steps_in_flight)):
            others.insert(0, urgent)
        used = sum(batch.values())
        # A small step's time goes into reading the weights, so it carries several more tokens almost for free.
        spare = int(step_timer.tokens_within(_LESS_URGENT_STRETCH * step_timer.seconds(used))) - used
        budget = min(max(spare, _LEAST_LESS_URGENT), self._step_tokens - used)
        for equals in others:
            if budget > 0:
                shares = _share(equals, budget)
                batch |= shares
                budget -= sum(shares.values())
        if background and batch:
            used = sum(batch.values())
            free = (
                min(int(step_timer.tokens_within(_FREE_STRETCH * step_timer.seconds(used))), self._step_tokens) - used
            )
            if free >= _LEAST_FREE_TOKENS:
                batch |= _share(background, free)
        return batch

    def _urgent_microbatch(self, ready: Batch, step_timer: StepTimer, steps_in_flight: int) -> Batch:
        """Empty if something more urgent is in flight, whose next step would have to follow this one."""
        running, rank = self._ranked(State.RUNNING), _rank(next(iter(ready)))
        if _rank(running[0]) < rank:
            return {}
        equals = [sequence for sequence in running if _rank(sequence) == rank]
        chosen, tokens = microbatch(ready, equals, self._stages, steps_in_flight)
        least = int(step_timer.tokens_within(_LEAST_CHUNK_STEPS * step_timer.step_s))
        return _share(chosen, min(max(tokens, least), self._step_tokens))

    def _runnable(self) -> Reversible[Sequence]:
        """In order of arrival, with a search's branches in its place."""
        sequences = self.sequences.values()
        if not self._searching:
            return sequences
        return [each for sequence in sequences for each in sequence.branches or (sequence,)]

    def _ranked(self, state: State) -> list[Sequence]:
        return sorted([sequence for sequence in self._runnable() if sequence.state is state], key=_rank)

    def _try_to_admit(self, sequence: Sequence) -> bool:
        if not self._free_slots:
            return False
        scope, reusable = sequence.scope, sequence.text[: sequence.reusable]
        is_handed_off = sequence.handoff_s is not None
        if not (self.features.prefix_cache or sequence.parent or is_handed_off):
            reusable = ""
        elif sequence.offered_tokens:  # a hand-off brings whole blocks
            reusable = reusable[: self._pool.cached_length(scope, reusable) // BLOCK_TOKENS * BLOCK_TOKENS]
        if self._recurrence and not sequence.offered_tokens:
            table = self._recurrence.admit(sequence, reusable)
        else:
            table = self._pool.acquire(
                scope, reusable, len(sequence.tokens), sequence.prompt_length, self._state_blocks
            )
        if table is None:
            return False
        sequence.table, sequence.computed = table, table.length
        sequence.slot, sequence.is_new_to_slot = self._free_slots.pop(), True
        sequence.state = State.AWAITING_KV if sequence.offered_tokens else State.RUNNING
        if self._recurrence and sequence.recurrent and not sequence.parent:
            self._recurrence.choose_places(sequence)
        if sequence.cached_tokens is None and not (sequence.offered_tokens or is_handed_off):
            sequence.cached_tokens = table.length
            self._counters["repeated_tokens" if sequence.request.repeat else "cached_tokens"] += table.length
        return True

    def _can_follow_another(self, sequence: Sequence, prefilling: list[Sequence]) -> bool:
        """Whether its next tokens are on their way into the cache, so that identical prompts share one prefill."""
        scope = sequence.scope
        leaders = [
            other for other in prefilling if other.table and other.scope == scope and _rank(other) <= _rank(sequence)
        ]
        if not leaders:
            return False
        text = sequence.text
        end = self._pool.cached_length(scope, text) + _WORTH_WAITING_FOR
        return end < len(text) and any(other.text.startswith(text[:end]) for other in leaders)

    def _ready_tokens(self) -> Batch:
        """What each running sequence could compute in the next step, the most urgent first."""
        ready: Batch = {}
        running = self._ranked(State.RUNNING)
        for sequence in running:
            if sequence.parts_in_flight:
                count = self._ready_beyond_step(sequence)
            else:
                # When blocks run out, the least urgent and youngest give theirs up, so the oldest always gets on.
                while sequence.table and not self._pool.grow(sequence.table, len(sequence.tokens)):
                    self._preempt(running.pop())
                count = sequence.pending if sequence.table else 0
            if count or (sequence.suspect and sequence.table):  # a suspect keeps the others out while it waits
                ready[sequence] = count
        # Any sequence may sample one row. Those that score known tokens sample every row, and share what is left.
        spare_rows = self._sampled_rows - len(ready)
        for sequence, count in ready.items():
            if sequence.scores is not None and count > 1:
                ready[sequence] = min(count, 1 + spare_rows)
                spare_rows -= ready[sequence] - 1
        return ready

    def _ready_beyond_step(self, sequence: Sequence) -> int:
        """For a sequence whose last step is still running. With 0 it waits for that step's result."""
        assert sequence.table
        part, transcript = sequence.parts_in_flight[-1], sequence.transcript
        if not part.reaches_end:
            return sequence.unplanned
        if not self._continues or transcript.left <= 1 or transcript.finish:
            return 0
        if sequence.search or sequence.scores is not None:
            return 0
        # The next token is one row, whose position depends on how much of the draft holds. Allow for all of it.
        furthest = len(sequence.tokens) + part.wanted
        return 1 if furthest < sequence.reach and self._pool.grow(sequence.table, furthest) else 0

    def _preempt(self, sequence: Sequence) -> None:
        self._requeue(sequence)
        self._counters["preemptions"] += 1

    def _requeue(self, sequence: Sequence) -> None:
        """It resumes from whatever the cache still has, and computes the rest again."""
        self._release(sequence)
        sequence.state = State.WAITING

    def _release(self, sequence: Sequence) -> None:
        if sequence.table:
            self._pool.release(self.take_table(sequence), sequence.prompt_length)


def _rank(sequence: Sequence) -> int:
    if sequence.suspect:
        return -1
    return _BACKGROUND_RANK if sequence.background else sequence.priority


def _by_rank(ready: Batch) -> list[Batch]:
    """It is in order of rank, and mostly has only one."""
    if _rank(next(iter(ready))) == _rank(next(reversed(ready))):
        return [ready]
    return [{each: ready[each] for each in equals} for _, equals in groupby(ready, _rank)]


def _share(ready: Batch, budget: int) -> Batch:
    """Shortest first, which puts decoding before prompts and short prompts before long ones."""
    if sum(ready.values()) <= budget:
        return ready
    batch: Batch = {}
    if oldest_prompt := next((sequence for sequence, count in ready.items() if count > 1), None):
        batch[oldest_prompt] = min(ready[oldest_prompt], max(budget // _OLDEST_SHARE, 1))
        budget -= batch[oldest_prompt]
    for sequence in sorted(ready, key=ready.__getitem__):
        if more := min(ready[sequence] - batch.get(sequence, 0), budget):
            batch[sequence] = batch.get(sequence, 0) + more
            budget -= more
    return batch
