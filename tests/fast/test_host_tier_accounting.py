"""The pool's bookkeeping with a host tier, and the tier's budget. No tensor."""

import random
from collections import Counter

import pytest

from foretype.kv import BLOCK_TOKENS, as_text, blocks_for
from foretype.kv.pool import BlockPool
from foretype.protocol.errors import StartupError
from foretype.protocol.names import Role
from foretype.runner.host_tier import host_tier_bytes
from foretype.startup.resources import available_memory
from foretype.startup.settings import WorkerSettings

GIB = 1 << 30


class Model:
    """A position's "KV" stands for the scope and the whole text up to it, so any wrong reuse shows."""

    def __init__(self, blocks, host_blocks):
        self.memory = {block: [None] * BLOCK_TOKENS for block in range(blocks + host_blocks)}
        self.pool = BlockPool(blocks, self.copy, host_blocks)
        self.moves = Counter()

    def copy(self, source, target):
        self.memory[target][:] = self.memory[source]  # a block beyond the budget is a KeyError
        self.moves["saved"] += target >= self.pool.size
        self.moves["restored"] += source >= self.pool.size

    def compute(self, table, tokens, end):
        ids, values = table.ids, kv_of(table.scope, tokens)
        for position in range(table.length, end):
            self.memory[ids[position // BLOCK_TOKENS]][position % BLOCK_TOKENS] = values[position]
        self.pool.commit(table, as_text(tokens), end)

    def cache(self, tokens, scope="t"):
        """Returns how much of it was cached already."""
        table = self.pool.acquire(scope, as_text(tokens), len(tokens))
        cached = table.length
        self.compute(table, tokens, len(tokens))
        self.pool.release(table)
        return cached

    def audit(self, holders):
        pool, indexed = self.pool, []

        def visit(scope, blocks, before, is_below_saved):
            for block in blocks:
                tokens, is_saved = [*before, *map(ord, block.tokens)], block.id >= pool.size
                assert self.memory[block.id][: len(block.tokens)] == kv_of(scope, tokens)[len(before) :]
                assert is_saved or not is_below_saved
                indexed.append(block.id)
                visit(scope, block.children, tokens, is_saved)

        for scope, blocks in pool._roots.items():
            visit(scope, blocks, [], False)
        held = {block for table, _ in holders for block in table.ids}
        assert all(block < pool.size for block in held) and len(held) == pool.in_use
        # Every block is exactly one of free, held, and cached where a prompt can reach it.
        cached = [block for block in indexed if block not in held]
        assert sorted([*pool._free, *pool._host_free, *held, *cached]) == list(self.memory)
        assert pool.host_cached == sum(block >= pool.size for block in cached) == len(pool._saved)
        for table, tokens in holders:
            stored = [value for block in table.ids for value in self.memory[block]]
            assert stored[: table.length] == kv_of(table.scope, tokens[: table.length])


def kv_of(scope, tokens):
    value = scope
    return [value := hash((value, token)) for token in tokens]


@pytest.mark.parametrize("host_blocks", [1, 3, 12, 40])
def test_whatever_happens_every_block_has_its_own_kv_and_none_leaks(host_blocks):
    chance, model, holders = random.Random(host_blocks), Model(8, host_blocks), []
    pool, texts = model.pool, [[0]]
    pool.working_set = 4
    for _ in range(1500):
        action = chance.choice(["acquire", "acquire", "compute", "compute", "release", "release", "drop"])
        scope, text = chance.choice("ab"), chance.choice(texts[-6:])
        if action == "acquire":
            start = text[: chance.choice([0, 20, 32, 64, 70, 130, 130, 130])]
            tokens = start + [chance.randrange(3)] * chance.choice([1, 5, 31, 32, 40])
            texts.append(tokens)
            reusable = tokens[: chance.choice([0, -1, -1, -1, -1])]  # with none, it computes what the tier has
            cached, before = (
                pool.cached_length(scope, as_text(reusable)),
                (pool.available, pool.host_cached, +model.moves),
            )
            if table := pool.acquire(scope, as_text(reusable), len(tokens)):
                assert cached // BLOCK_TOKENS * BLOCK_TOKENS <= table.length <= cached
                holders.append((table, tokens))
            else:
                assert (pool.available, pool.host_cached, +model.moves) == before
                assert blocks_for(len(tokens)) > pool.available
        elif action == "drop":
            pool.drop_answers(scope, as_text(text[: chance.choice([20, 32, 70])]))
        elif holders and action == "compute":
            table, tokens = chance.choice(holders)
            model.compute(table, tokens, min(table.length + chance.choice([7, 200, 200]), len(tokens)))
        elif holders:
            table, _ = holders.pop(chance.randrange(len(holders)))
            pool.release(table, max(table.length - chance.choice([0, 3, 40]), 0), chance.choice([None, None, 1]))
        model.audit(holders)
    assert model.moves["saved"] > 100 and model.moves["restored"] > 10


def test_the_tiers_add_up_and_the_least_recently_used_prompt_loses_its_end_first():
    model = Model(4, 4)
    for token in (1, 2, 3, 4, 1):
        model.cache([token] * 64)
    # The oldest was restored from a full tier, whose next oldest block made room for the first to be saved.
    assert [model.pool.cached_length("t", as_text([token] * 64)) for token in (1, 2, 3, 4)] == [64, 32, 64, 64]
    model.cache([5] * 96)
    assert [model.pool.cached_length("t", as_text([token] * 64)) for token in (1, 2, 3, 4, 5)] == [64, 0, 32, 64, 64]


def test_a_saved_prompt_is_reused_down_to_the_token_and_only_in_its_own_scope():
    model = Model(4, 16)
    model.cache([1] * 75)
    model.cache([2] * 128)
    assert model.cache([1] * 75, scope="other") == 0 == model.moves["restored"]
    assert model.cache([1] * 70 + [3] * 9) == 70 and model.moves["restored"] == 3


def budget(role=Role.DECODE, on_gpu=True, usable=32 * GIB, available=None, **settings):
    return host_tier_bytes(WorkerSettings(**settings), role, on_gpu, usable, available or usable)


def test_the_default_is_for_decode_workers_on_gpus_and_leaves_room_for_their_neighbours():
    assert [budget(usable=size * GIB) for size in (8, 32, 2048)] == [GIB // 2, 2 * GIB, 4 * GIB]
    assert 0 < budget(available=GIB) < GIB // 2
    assert budget(on_gpu=False) == budget(Role.PREFILL) == budget(kv_host_mb=0) == 0
    assert budget(on_gpu=False, kv_host_mb=9000) == 9000 << 20
    assert budget(Role.PREFILL, kv_host_mb=9) == budget(prefix_cache=False, kv_host_mb=9) == 0


def test_a_budget_beyond_the_memory_is_refused():
    with pytest.raises(StartupError, match=r"^--kv-host-mb 2048 exceeds the 1792 MiB .*spare$"):
        budget(available=2 * GIB, kv_host_mb=2048)


@pytest.mark.parametrize(
    ("line", "folder", "limit", "usage", "prefix"),
    [
        ("0::/pod", "pod", "memory.max", "memory.current", ""),
        ("4:memory:/pod", "memory/pod", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
    ids=["v2", "v1"],
)
def test_available_memory_is_the_least_that_the_host_and_the_container_have_left(
    tmp_path, line, folder, limit, usage, prefix
):
    group = tmp_path / "sys/fs/cgroup" / folder
    for path in (group, tmp_path / "proc/self"):
        path.mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(line)
    (tmp_path / "proc/meminfo").write_text("MemTotal: 900 kB\nMemAvailable: 100 kB\n")
    assert available_memory(tmp_path) == 100 << 10
    (group / limit).write_text("9000\n")
    (group / usage).write_text("8000\n")
    (group / "memory.stat").write_text(f"{prefix}active_file 300\n{prefix}inactive_file 200\n")
    assert available_memory(tmp_path) == 1500
