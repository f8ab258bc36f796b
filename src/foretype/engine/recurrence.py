"""A hybrid model's states, from a sequence's admission to its release. kv/state_layout.py explains what is settled."""

from collections.abc import Callable

from foretype.engine.sequence import Sequence, WorkingState
from foretype.kv import blocks_for
from foretype.kv.pool import BlockPool, BlockTable
from foretype.kv.saved_states import SavedState, SavedStates
from foretype.kv.state_layout import JOURNAL_TOKENS, StateStep
from foretype.kv.state_places import StatePlaces
from foretype.runner.base import Capacity
from foretype.text.vocabulary import Vocabulary

_WORTH_A_STATE = 8  # tokens that an unfinished sequence would otherwise compute again

PlacedStates = dict[int, BlockTable]  # held, by position


class Recurrence:
    def __init__(
        self, pool: BlockPool, capacity: Capacity, vocabulary: Vocabulary, copy_block: Callable[[int, int], None]
    ) -> None:
        self.saved = SavedStates(pool, capacity.saved_state_blocks)
        self._pool = pool
        self._working_blocks = capacity.working_state_blocks
        self._copy_block = copy_block
        self._places = StatePlaces(vocabulary.line_ends, vocabulary.control.values())

    def admit(self, sequence: Sequence, reusable: str) -> BlockTable | None:
        """As the pool's `acquire`, but only up to the last saved state, of which the sequence gets a working copy."""
        pool, scope = self._pool, sequence.scope
        along = self.saved.along(scope, reusable[: pool.cached_length(scope, reusable)])
        position, source = max(along, default=0), None
        if position and not (source := self.saved.hold(along[position])):
            return None
        if pool.cached_length(scope, reusable) < position:  # restoring the state has pushed its KV out of the tier
            position = 0
        length = len(sequence.tokens)
        table = pool.acquire(scope, reusable[:position], length, sequence.prompt_length, self._working_blocks)
        if table:
            working = self.saved.allocate(self._working_blocks)
            assert working and table.length == position
            for pair in zip(source.ids if source else (), working.ids, strict=False):
                self._copy_block(*pair)
            sequence.recurrent = WorkingState(working, settled=position, last_saved=position)
        if source:
            self.saved.release(source)
        return table

    def choose_places(self, sequence: Sequence) -> None:
        """For one that has just been admitted. Its places replace those of its editor's earlier keystrokes."""
        assert sequence.recurrent
        scope, prompt, editor = sequence.scope, sequence.text[: sequence.prompt_length], _editor_of(sequence)
        along = self.saved.along(scope, prompt)
        chosen = self._places.choose(prompt, along, sequence.computed)
        sequence.recurrent.places = [position for position in chosen if position not in along]
        kept = [along[position] for position in chosen if position in along]
        self.saved.drop(
            scope, lambda state: state.editor == editor and state not in kept and _is_version(state, prompt)
        )
        for state in reversed(kept):
            self.saved.refresh(state, editor)

    def step(self, sequence: Sequence, end: int) -> StateStep:
        """For its next span, which reaches at least that far. A state is not saved if the pool has no room."""
        working = sequence.recurrent
        assert working
        settled, saves = working.settled, {}
        # Only a very long trial spelling outgrows the journal. If that is taken back, `is_lost` says so.
        working.settled = max(settled, min(end, sequence.final), end - JOURNAL_TOKENS)
        while working.places and working.places[-1] <= end:
            position = working.places.pop()
            if table := self.saved.allocate():
                working.saving[position], saves[position] = table, table.ids
        return StateStep(settled, working.settled, saves)

    def publish(self, sequence: Sequence) -> None:
        """Lets others resume from the states that its steps have saved."""
        if working := sequence.recurrent:
            for position in [each for each in working.saving if each <= sequence.computed]:
                self._keep(sequence, position, working.saving.pop(position))
                working.last_saved = position

    def release(self, sequence: Sequence) -> None:
        """The working state of one that will go on, here or elsewhere, becomes a saved state."""
        if not (working := sequence.recurrent):
            return
        for table in working.saving.values():
            self.saved.release(table)
        is_sound = not sequence.parts_in_flight and working.settled <= min(sequence.computed, sequence.final)
        is_worth_it = working.settled - working.last_saved >= (1 if sequence.search else _WORTH_A_STATE)
        if is_sound and is_worth_it and not sequence.transcript.finish:
            self._keep(sequence, working.settled, working.table)
        else:
            self.saved.release(working.table)
        sequence.recurrent = None

    @staticmethod
    def is_lost(sequence: Sequence) -> bool:
        """Whether a running sequence has no state from which its next span could start."""
        return not sequence.recurrent or sequence.recurrent.settled > len(sequence.tokens) - sequence.unplanned

    def drop_answers(self, sequence: Sequence) -> None:
        prompt = sequence.text[: sequence.prompt_length]
        self.saved.drop(sequence.scope, lambda state: state.text.startswith(prompt))

    def offer(self, sequence: Sequence, tokens: int) -> PlacedStates:
        """For the hand-off of so many tokens, the latest first. `withdraw` must follow."""
        along = self.saved.along(sequence.scope, sequence.text[:tokens])
        chosen = self._places.choose(sequence.text[: sequence.prompt_length], along, sequence.prompt_length)
        positions = sorted({*chosen, max(along)}, reverse=True) if along else []
        return {position: table for position in positions if (table := self.saved.hold(along[position]))}

    def withdraw(self, offered: PlacedStates, expendable_from: int | None) -> None:
        """`expendable_from` is as in the pool's `release`, for the KV that they were offered with."""
        for position, table in offered.items():
            self.saved.release(table, expendable_from is not None and blocks_for(position) > expendable_from)

    def make_room(self, sequence: Sequence, offered: list[int]) -> PlacedStates:
        """For the first of the offered states, as far as they are new here and there is room. `land` must follow."""
        along = self.saved.along(sequence.scope, sequence.text)
        targets: PlacedStates = {}
        for position in offered:
            if position in along or not (table := self.saved.allocate()):
                break
            targets[position] = table
        return targets

    def land(self, sequence: Sequence, targets: PlacedStates, have_arrived: bool) -> None:
        for position, table in reversed(targets.items()):
            if have_arrived:
                self._keep(sequence, position, table)
            else:
                self.saved.release(table)

    def _keep(self, sequence: Sequence, position: int, table: BlockTable) -> None:
        self.saved.keep(table, sequence.scope, sequence.text[:position], _editor_of(sequence))


def _editor_of(sequence: Sequence) -> str:
    """An excerpt and the window that is computed behind it must not replace each other's states."""
    request = sequence.request
    return repr((request.session or request.editor, request.background))


def _is_version(state: SavedState, prompt: str) -> bool:
    """Whether it is of this prompt, or of one that was mostly the same. Another file's are left to the pool."""
    half = max(state.position, len(prompt)) // 2
    return prompt.startswith(state.text) or state.text[:half] == prompt[:half]
