"""A hybrid model's saved states. Tokens are given as by `as_text`.

The pool sees a state as one more cached prompt, in a scope of its own. So states and KV have one budget, one order of
eviction and one host tier, and the pool needs no rule for them. This module only knows which tokens each state follows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from foretype.kv import BLOCK_TOKENS
from foretype.kv.pool import Block, BlockPool, BlockTable


@dataclass(eq=False, slots=True)
class SavedState:
    text: str  # the tokens that it has taken in
    editor: str  # that wanted it last
    name: str  # of its scope in the pool
    last_block: Block  # which is the first to be evicted

    @property
    def position(self) -> int:
        return len(self.text)


class SavedStates:
    def __init__(self, pool: BlockPool, blocks: int) -> None:
        """Each state takes so many `blocks`."""
        self._blocks = blocks
        self._pool = pool
        self._filler = "\0" * (blocks * BLOCK_TOKENS)
        self._numbers = count()
        self._by_scope: dict[str, dict[str, SavedState]] = {}  # and then by text

    def cached_blocks(self) -> int:
        """It also forgets the states that the pool has evicted."""
        for scope in list(self._by_scope):
            self.drop(scope, lambda state: not state.last_block.is_cached)
        return self._blocks * sum(map(len, self._by_scope.values()))

    def along(self, scope: str, tokens: str) -> dict[int, SavedState]:
        """Those that `tokens` goes through, by position."""
        self.drop(scope, lambda state: not state.last_block.is_cached)
        return {len(text): state for text, state in self._by_scope.get(scope, {}).items() if tokens.startswith(text)}

    def allocate(self, blocks: int = 0) -> BlockTable | None:
        """Room for a state, or for a working state of so many `blocks`. The caller must `keep` or `release` it."""
        return self._pool.acquire(f"state {next(self._numbers)}", "", (blocks or self._blocks) * BLOCK_TOKENS)

    def keep(self, table: BlockTable, scope: str, text: str, editor: str) -> None:
        """The table's first blocks have the state after `text`. It is released."""
        states = self._by_scope.setdefault(scope, {})
        if not (text in states and states[text].last_block.is_cached):
            self._pool.commit(table, self._filler, len(self._filler))
            states[text] = SavedState(text, editor, table.scope, table.held[self._blocks - 1])
        self.release(table)

    def hold(self, state: SavedState) -> BlockTable | None:
        """It must be cached. None if it is in the host tier, and the pool lacks the room."""
        return self._pool.acquire(state.name, self._filler, len(self._filler))

    def release(self, table: BlockTable, is_expendable: bool = False) -> None:
        self._pool.release(table, 0, 0 if is_expendable else None)

    def refresh(self, state: SavedState, editor: str) -> None:
        """It is wanted again. One in the host tier stays there until it is needed."""
        state.editor = editor
        if state.last_block.is_cached and not self._pool.is_in_tier(state.last_block) and (table := self.hold(state)):
            self.release(table)

    def drop(self, scope: str, condition: Callable[[SavedState], bool]) -> None:
        """Frees their blocks, unless those are held. The pool then evicts them in their turn."""
        states = self._by_scope.get(scope, {})
        for state in list(filter(condition, states.values())):
            del states[state.text]
            self._pool.drop_answers(state.name, "")  # it was released as all answer, and no prompt
        if not states:
            self._by_scope.pop(scope, None)
