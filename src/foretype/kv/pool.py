"""Which blocks are free, held or cached, and which tokens each one holds. Tokens are given as by `as_text`.

Cached blocks form a tree for each scope (by default a key and its salt), in which a block's parent holds the tokens
just before it. Invariants:
- Whoever holds a block holds all its ancestors, and releases from the leaf up. So the least recently used block
  is always a leaf, and evicting it orphans nothing.
- Only full blocks are shared, so nobody writes where somebody else reads. A partly matching one is copied, or
  taken over if nobody holds it and all that would be lost is the rest of an answer.
- An expendable block has only expendable children, so the oldest of those is a leaf too.

With a host tier, an evicted block stays in its tree and moves to host memory, whose ids follow the pool's own.
- A block is in the pool or in the tier, never in both. A table has only blocks of the pool.
- A block in the tier has all its children there. They went first, so the tier's oldest block is a leaf.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice, takewhile
from operator import attrgetter

from foretype.kv import BLOCK_TOKENS, blocks_for, common_length


@dataclass(eq=False, slots=True)
class Block:
    id: int
    holders: int = 1
    tokens: str = ""
    asked: int = 0  # how many of those have been part of a prompt
    unheld_since: float = 0.0  # by the time that `give_back` was last told
    siblings: list["Block"] | None = None  # the list that it is indexed in, if it is
    children: list["Block"] = field(default_factory=list)  # sorted by tokens, so the best match is a neighbour

    @property
    def is_cached(self) -> bool:
        return self.siblings is not None


@dataclass(eq=False, slots=True)
class BlockTable:
    """One holder's blocks, in order. The first `length` tokens have their KV."""

    scope: str
    held: list[Block]
    length: int
    unchanged: int = 0  # how many of the first blocks are the same as at the last call of `take_changes`

    @property
    def ids(self) -> list[int]:
        return [block.id for block in self.held]

    def take_changes(self) -> tuple[int, list[int]]:
        """The index from which the table has changed since the last call, and the ids from there on."""
        first, self.unchanged = self.unchanged, len(self.held)
        return first, [block.id for block in self.held[first:]]


class BlockPool:
    def __init__(self, blocks: int, copy_block: Callable[[int, int], None], host_blocks: int = 0) -> None:
        """The copies must be made in the order of the calls, and before anything else writes to their blocks."""
        self.size, self.host_size = blocks, host_blocks
        self._copy_block = copy_block
        self.working_set = blocks  # once this many take memory, expendable blocks go before unused ones are taken
        self._free = list(reversed(range(blocks)))  # a stack, so memory that was never needed is never touched
        self._unbacked = blocks  # so many at the bottom of that stack take no memory
        self._untouched = blocks  # and so many have lain there since the last call of `give_back`
        self._now = 0.0
        self._unheld: OrderedDict[int, Block] = OrderedDict()  # cached, least recently used first
        self._expendable: OrderedDict[int, Block] = OrderedDict()  # those of them that another worker has too
        self._host_free = list(reversed(range(blocks, blocks + host_blocks)))
        self._saved: OrderedDict[int, Block] = OrderedDict()  # in the tier, least recently used first
        self._roots: dict[str, list[Block]] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._unheld)

    @property
    def cached(self) -> int:
        return len(self._unheld)

    @property
    def host_cached(self) -> int:
        return self.host_size - len(self._host_free)

    @property
    def in_use(self) -> int:
        return self.size - self.available

    def cached_length(self, scope: str, tokens: str) -> int:
        full, _, extra = self._match(scope, tokens)
        return len(full) * BLOCK_TOKENS + extra

    def is_in_tier(self, block: Block) -> bool:
        return block.id >= self.size

    def acquire(
        self, scope: str, reusable: str, capacity: int, prompt_length: int | None = None, leaving: int = 0
    ) -> BlockTable | None:
        """A table with room for `capacity` tokens, which starts with as much of `reusable` as is cached.

        None, with nothing changed, if that would not be `leaving` so many blocks. `prompt_length` is as in `release`.
        """
        if len(self._roots) > 2 * (self.size + self.host_size):  # clients choose salts, so scopes have no end
            self._roots = {name: blocks for name, blocks in self._roots.items() if blocks}
        full, partial, extra = self._match(scope, reusable)
        held = bisect_left(full, True, key=lambda block: not block.holders)  # whoever holds one holds those before it
        spare = self.available - (blocks_for(capacity) - held)
        if spare < leaving:
            return None
        self._hold_in_pool(full, partial)
        table = BlockTable(scope, full, len(full) * BLOCK_TOKENS)
        # A prompt that is sent again computes its last token again, so that one need not match.
        if partial and not (partial.holders or partial.children) and extra >= partial.asked - 1:
            self._hold(partial)
            table.held.append(partial)
            partial.asked = extra if prompt_length is None else min(extra, max(prompt_length - table.length, 0))
            self.commit(table, reusable, table.length + extra)
        elif partial and (spare or partial.holders):
            self._hold(partial)
            table.held.append(self._allocate())
            self._copy_block(partial.id, table.held[-1].id)
            self._let_go(partial)
            self.commit(table, reusable, table.length + extra)
        self.grow(table, capacity)
        return table

    def grow(self, table: BlockTable, capacity: int) -> bool:
        if capacity <= len(table.held) * BLOCK_TOKENS:
            return True
        missing = blocks_for(capacity) - len(table.held)
        if missing > self.available:
            return False
        table.held += [self._allocate() for _ in range(missing)]
        return True

    def commit(self, table: BlockTable, tokens: str, length: int) -> None:
        """The table now has the KV of tokens[:length], which others may reuse at once."""
        for index in range(table.length // BLOCK_TOKENS, blocks_for(length)):
            block = table.held[index]
            self._unindex(block)
            block.tokens = tokens[index * BLOCK_TOKENS : min((index + 1) * BLOCK_TOKENS, length)]
            siblings = table.held[index - 1].children if index else self._roots.setdefault(table.scope, [])
            at = bisect_left(siblings, (block.tokens, -1), key=_order)
            twin = siblings[at] if at < len(siblings) and len(block.tokens) == BLOCK_TOKENS else None
            if twin and twin.tokens == block.tokens:  # computed twice; keep the one that others know
                self._hold(twin)
                if self.is_in_tier(twin):  # its KV is in this block already, so nothing is copied
                    self._renumber(twin, block.id)
                else:
                    self._let_go(block)
                table.held[index] = twin
                table.unchanged = min(table.unchanged, index)
            else:
                insort(siblings, block, key=_order)
                block.siblings = siblings
        table.length = length

    def release(self, table: BlockTable, prompt_length: int | None = None, expendable_from: int | None = None) -> None:
        """What lies beyond `prompt_length` is an answer, which the next keystroke may overwrite.

        The blocks from the index `expendable_from` on stay cached only while that takes no further memory.
        """
        asked = table.length if prompt_length is None else prompt_length
        blocks, table.held, table.length = table.held, [], 0
        for index in reversed(range(len(blocks))):
            block = blocks[index]
            if block.asked == BLOCK_TOKENS:  # an earlier release has seen to this block and to those before it
                break
            block.asked = max(block.asked, min(asked - index * BLOCK_TOKENS, len(block.tokens)))
            if block.holders == 1:
                self._drop_redundant(block)
        self._let_go(*reversed(blocks))
        if expendable_from is not None:
            for block in reversed(blocks[expendable_from:]):
                self._mark_expendable(block)

    def drop_answers(self, scope: str, prompt: str) -> None:
        """Frees the blocks that nobody holds and that only add answers to this prompt. The prompt stays cached."""
        full, _, _ = self._match(scope, prompt)
        rest = prompt[len(full) * BLOCK_TOKENS :]
        siblings = full[-1].children if full else self._roots.get(scope, [])
        from_rest = islice(siblings, bisect_left(siblings, (rest, -1), key=_order), None)
        continuing = takewhile(lambda block: block.tokens.startswith(rest), from_rest)
        answers = [block for block in continuing if not block.holders and block.asked <= len(rest)]
        dropped = answers[1:] if rest else answers
        for block in dropped:
            dropped += block.children
        for block in reversed(dropped):  # children before their parents
            self._evict(block)

    def give_back(self, now: float, idle_s: float, kept: int) -> bool:
        """Evicts what nobody has held for `idle_s`, and what is expendable beyond the working set.

        Blocks that have been free since the last call become `unbacked`, while more than `kept` take memory.
        Returns whether any did.
        """
        while len(self._expendable) > self.working_set:
            self._save_or_evict(next(iter(self._expendable.values())))
        while self._unheld and (oldest := next(iter(self._unheld.values()))).unheld_since + idle_s < self._now:
            self._save_or_evict(oldest)
        before, self._unbacked = self._unbacked, max(self._unbacked, min(self._untouched, self.size - kept))
        self._now, self._untouched = now, len(self._free)
        return self._unbacked > before

    def unbacked(self) -> list[int]:
        """The free blocks whose memory the system may have, in order."""
        return sorted(self._free[: self._unbacked])

    def _mark_expendable(self, block: Block) -> None:
        if block.id in self._unheld and all(child.id in self._expendable for child in block.children):
            self._expendable[block.id] = block

    def _drop_redundant(self, block: Block) -> None:
        """Every keystroke leaves a last block that begins like the one before. Only the longer is worth keeping."""
        siblings = block.siblings
        if siblings is None or len(siblings) == 1:
            return
        index = bisect_left(siblings, _order(block), key=_order)
        after = siblings[index + 1] if index + 1 < len(siblings) else None
        if after and after.tokens.startswith(block.tokens) and not self.is_in_tier(after):
            self._unindex(block)
        elif index and not siblings[index - 1].holders and block.tokens.startswith(siblings[index - 1].tokens):
            self._evict(siblings[index - 1])

    def _match(self, scope: str, tokens: str) -> tuple[list[Block], Block | None, int]:
        """The whole blocks that match, then the block that matches the most tokens after them, and how many."""
        full: list[Block] = []
        siblings, start = self._roots.get(scope, []), 0
        while True:
            # Nearly all the way along a cached prompt there is one block to try, and as it has children it is full.
            while len(siblings) == 1 and (only := siblings[0]).children and tokens.startswith(only.tokens, start):
                full.append(only)
                siblings, start = only.children, start + BLOCK_TOKENS
            block, common = _closest(siblings, tokens[start : start + BLOCK_TOKENS])
            if block is None or common < BLOCK_TOKENS:
                return full, block, common
            full.append(block)
            siblings, start = block.children, start + BLOCK_TOKENS

    def _hold_in_pool(self, full: list[Block], partial: Block | None) -> None:
        """Holds the full blocks. Those in the tier are restored, and so is the partly matching one."""
        # All are held first, or making room for one could push the next out of the tier.
        saved_partial = [partial] if partial and self.is_in_tier(partial) else []
        blocks = full + saved_partial
        self._hold(*blocks)
        if blocks and self.is_in_tier(blocks[-1]):
            for block in filter(self.is_in_tier, blocks):
                target = self._allocate().id
                self._copy_block(block.id, target)
                self._renumber(block, target)
        self._let_go(*saved_partial)

    def _allocate(self) -> Block:
        would_take_memory = len(self._free) == self._unbacked
        if self._expendable and would_take_memory and self.size - self._unbacked >= self.working_set:
            self._save_or_evict(next(iter(self._expendable.values())))
        elif not self._free:
            self._save_or_evict(next(iter(self._unheld.values())))
        block = Block(self._free.pop())
        self._unbacked, self._untouched = min(self._unbacked, len(self._free)), min(self._untouched, len(self._free))
        return block

    def _save_or_evict(self, block: Block) -> None:
        if self._saved and not self._host_free:
            self._evict(next(iter(self._saved.values())))
        if not self._host_free:  # there is no tier, or all of it is about to be restored
            self._evict(block)
            return
        del self._unheld[block.id]
        self._expendable.pop(block.id, None)
        target = self._host_free.pop()
        self._copy_block(block.id, target)
        self._renumber(block, target)
        self._saved[target] = block

    def _evict(self, block: Block) -> None:
        del (self._saved if self.is_in_tier(block) else self._unheld)[block.id]
        self._expendable.pop(block.id, None)
        self._unindex(block)
        self._free_id(block)

    def _renumber(self, block: Block, new_id: int) -> None:
        """Frees its old id. It keeps its place in the tree."""
        siblings = block.siblings
        assert siblings is not None
        self._unindex(block)  # siblings with the same tokens are sorted by id
        self._free_id(block)
        block.id, block.siblings = new_id, siblings
        insort(siblings, block, key=_order)

    def _free_id(self, block: Block) -> None:
        (self._host_free if self.is_in_tier(block) else self._free).append(block.id)

    def _hold(self, *blocks: Block) -> None:
        for block in blocks:
            if not block.holders and self._unheld.pop(block.id, None) is None:
                del self._saved[block.id]
            block.holders += 1
        if self._expendable:
            for block in blocks:
                self._expendable.pop(block.id, None)

    def _let_go(self, *blocks: Block) -> None:
        for block in blocks:
            block.holders -= 1
            if block.holders:
                continue
            if block.siblings is None:
                self._free.append(block.id)
            else:
                self._unheld[block.id], block.unheld_since = block, self._now

    @staticmethod
    def _unindex(block: Block) -> None:
        if block.siblings is not None:
            del block.siblings[bisect_left(block.siblings, _order(block), key=_order)]
            block.siblings = None


_order = attrgetter("tokens", "id")


def _closest(siblings: list[Block], tokens: str) -> tuple[Block | None, int]:
    index = bisect_left(siblings, (tokens, -1), key=_order)
    if index < len(siblings) and tokens and siblings[index].tokens.startswith(tokens):
        return siblings[index], len(tokens)
    best, most = None, 0
    for block in siblings[max(index - 1, 0) : index + 1]:
        common = len(block.tokens) if tokens.startswith(block.tokens) else common_length(block.tokens, tokens)
        if common > most:
            best, most = block, common
    return best, most
