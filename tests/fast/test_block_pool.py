from os.path import commonprefix

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from foretype.kv import BLOCK_TOKENS, as_text, text_as_words
from foretype.kv.pool import BlockPool

runs = st.lists(st.tuples(st.integers(0, 2), st.sampled_from([1, 5, 31, 32, 40])), min_size=1, max_size=4)
texts = runs.map(lambda runs: [token for token, count in runs for _ in range(count)])


@given(st.lists(st.integers(0, 300_000) | st.sampled_from([0, 0xD800, 0xDC00, 0xFEFF])))
def test_every_token_is_one_character_even_where_unicode_has_none(tokens):
    text = as_text(tokens)
    assert list(map(ord, text)) == tokens == np.frombuffer(text_as_words(text), np.int32).tolist()


class PoolMachine(RuleBasedStateMachine):
    """A slot's "KV" is the tenant and the whole text up to it, so any wrong reuse shows."""

    def __init__(self):
        super().__init__()
        self.memory = [[None] * BLOCK_TOKENS for _ in range(10)]
        self.pool = BlockPool(10, self.copy)
        self.pool.working_set = 3
        self.holders = []
        self.now = 0

    def copy(self, source, target):
        self.memory[target] = list(self.memory[source])

    @rule(tenant=st.sampled_from("ab"), tokens=texts)
    def acquire(self, tenant, tokens):
        available = self.pool.available
        table = self.pool.acquire(tenant, as_text(tokens[:-1]), len(tokens))
        if table is None:
            assert self.pool.available == available and self.holders
            return
        held = [
            len(commonprefix([tokens[:-1], theirs[: other.length]]))  # noqa: RUF071
            for other, theirs in self.holders
            if other.scope == tenant
        ]
        assert table.length >= max(held, default=0) // BLOCK_TOKENS * BLOCK_TOKENS
        self.holders.append((table, tokens))

    @precondition(lambda self: self.holders)
    @rule(data=st.data(), count=st.integers(1, 70), more=texts)
    def compute(self, data, count, more):
        table, tokens = data.draw(st.sampled_from(self.holders))
        if table.length == len(tokens):
            tokens += more
        end = min(table.length + count, len(tokens))
        if self.pool.grow(table, end):
            for position in range(table.length, end):
                self.memory[table.ids[position // BLOCK_TOKENS]][position % BLOCK_TOKENS] = (
                    table.scope,
                    *tokens[: position + 1],
                )
            self.pool.commit(table, as_text(tokens), end)

    @precondition(lambda self: self.holders)
    @rule(data=st.data(), answered=st.sampled_from([0, 3, 40]), expendable_from=st.sampled_from([None, 0, 1]))
    def release(self, data, answered, expendable_from):
        table, tokens = self.holders.pop(data.draw(st.integers(0, len(self.holders) - 1)))
        computed = tokens[: table.length]
        self.pool.release(table, max(table.length - answered, 0), expendable_from)
        assert self.pool.cached_length(table.scope, as_text(computed)) == len(computed)

    @rule(tenant=st.sampled_from("ab"), prompt=texts)
    def drop_answers(self, tenant, prompt):
        cached, in_use = self.pool.cached_length(tenant, as_text(prompt)), self.pool.in_use
        self.pool.drop_answers(tenant, as_text(prompt))
        assert (self.pool.cached_length(tenant, as_text(prompt)), self.pool.in_use) == (cached, in_use)

    @rule(seconds=st.sampled_from([1, 10]), kept=st.sampled_from([0, 2]))
    def give_back(self, seconds, kept):
        self.now += seconds
        self.pool.give_back(self.now, 5, kept)
        for block in self.pool.unbacked():
            self.memory[block] = [None] * BLOCK_TOKENS

    @invariant()
    def every_holder_reads_its_own_kv(self):
        for table, tokens in self.holders:
            ids = table.ids
            for position in range(table.length):
                assert self.memory[ids[position // BLOCK_TOKENS]][position % BLOCK_TOKENS] == (
                    table.scope,
                    *tokens[: position + 1],
                )

    @invariant()
    def eviction_orphans_no_block(self):
        def count(blocks):
            return sum((not block.holders) + count(block.children) for block in blocks)

        assert sum(map(count, self.pool._roots.values())) == self.pool.cached

    @invariant()
    def only_held_blocks_are_in_use(self):
        assert self.pool.in_use == len({block for table, _ in self.holders for block in table.ids})


TestPool = PoolMachine.TestCase


def cache(pool, tokens, prompt_length=None, expendable_from=None):
    table = pool.acquire("t", as_text(tokens), len(tokens))
    pool.commit(table, as_text(tokens), len(tokens))
    ids = table.ids
    pool.release(table, prompt_length, expendable_from)
    return ids


def test_expendable_blocks_are_overwritten_before_more_memory_is_taken():
    pool = BlockPool(100, lambda *_: None)
    pool.working_set = 8
    cancelled, header = [1] * 64, [2] * 32
    used = cache(pool, cancelled)
    for token in range(3, 30):
        used += cache(pool, header + [token] * 64, expendable_from=1)
    assert set(used) == set(range(8))
    prompts = cancelled, header + [3] * 64, header + [28] * 64
    assert [pool.cached_length("t", as_text(tokens)) for tokens in prompts] == [64, 32, 96]
    assert len(set(cache(pool, [0] * 3200))) == 100


def test_only_what_has_been_idle_is_dropped_and_its_memory_goes_a_round_later():
    pool = BlockPool(10, lambda *_: None)
    idle, busy = [1] * 96, [2] * 64
    pool.give_back(100, 30, kept=3)
    cache(pool, idle)
    found = {}
    for now in range(110, 170, 10):
        cache(pool, busy)
        has_more = pool.give_back(now, 30, kept=3)
        found[now] = pool.cached_length("t", as_text(idle)), has_more, 10 - len(pool.unbacked())
    assert [found[now] for now in (140, 150, 160)] == [(96, False, 5), (0, False, 5), (0, True, 3)]
    assert pool.cached_length("t", as_text(busy)) == 64


def test_the_second_copy_of_a_long_prompt_shrinks_to_the_working_set():
    pool = BlockPool(100, lambda *_: None)
    pool.working_set = 4
    cache(pool, [1] * 3200, expendable_from=0)
    for now in (1, 2):
        pool.give_back(now, 600, kept=0)
    assert (pool.cached, len(pool.unbacked())) == (4, 96)


def test_the_least_recently_used_prompt_loses_its_end_first():
    pool = BlockPool(4, lambda *_: None)
    for tokens in ([1] * 64, [2] * 64, [1] * 64, [3] * 32):
        cache(pool, tokens)
    assert [pool.cached_length("t", as_text([token] * 64)) for token in (1, 2, 3)] == [64, 32, 32]


def test_typing_does_not_fill_the_pool_with_near_copies():
    pool = BlockPool(40, lambda *_: None)
    for length in range(1, 60):
        cache(pool, list(range(length)))
    assert pool.cached == 2


def test_a_keystroke_overwrites_the_rest_of_an_answer_but_not_of_a_prompt():
    copies = []
    pool = BlockPool(40, lambda *blocks: copies.append(blocks))
    cache(pool, [1] * 40 + [2] * 8, prompt_length=40)
    cache(pool, [1] * 40 + [2, 3] + [4] * 8, prompt_length=42)
    assert (copies, pool.cached) == ([], 2)
    cache(pool, [1] * 36 + [5] * 4)
    assert len(copies) == 1 and pool.cached_length("t", as_text([1] * 40 + [2, 3, 4])) == 43
