"""Editors that come back to a decode worker whose pool has long since evicted their prompts."""

import random

from support.cluster import fetch, running_cluster
from support.engines import generate, make_engine, make_request

KEYS = "".join(f'[[key]]\ntenant = "{tenant}"\nsecret = "{tenant}-key"\n' for tenant in ("red", "blue"))


def test_a_prompt_comes_back_from_the_host_tier_for_its_own_tenant_only(tiny, tmp_path):
    (tmp_path / "keys.toml").write_text(KEYS)
    prompts = [random.Random(seed).choices(range(3, 690), k=200) for seed in range(3)]
    engine = make_engine(tiny, speculate=False, prefix_cache=False)
    block_bytes = engine.runner.memory.block_bytes
    settings = {"kv_cache_tokens": 256, "kv_host_mb": 1, "disaggregation": "always", "type_through_mb": 0}
    # With two stages, a second process saves, restores and pulls its own part of each block.
    with running_cluster(
        model=f"tiny={tiny}", api_keys=tmp_path / "keys.toml", pipeline_parallel=2, **settings
    ) as cluster:

        def ask(tenant, prompt):
            cluster.use_key(f"{tenant}-key")
            answer = cluster.client.complete(prompt, max_tokens=12, ignore_eos=True)
            assert answer.token_ids == generate(engine, make_request(prompt))[0]

        def pulled_and_restored():
            cluster.assert_clean()
            [counters] = (status.counters for status in cluster.statuses("decode"))
            return counters["handoff_bytes_shm"] // block_bytes, counters.get("blocks_restored", 0)

        for prompt in prompts:  # each pull overwrites the blocks of the prompt before
            ask("red", prompt)
        ask("blue", prompts[0])
        assert pulled_and_restored() == (4 * 7, 0)
        ask("red", [*prompts[0], 5, 6])
        assert pulled_and_restored() == (4 * 7 + 1, 6)

        [decode], [prefill] = cluster.statuses("decode"), cluster.statuses("prefill")
        assert (decode.kv_host_blocks, prefill.kv_host_blocks) == ((1 << 20) // block_bytes, 0)
        assert decode.kv_host_blocks_cached == decode.counters["blocks_saved"] - 6
        metrics = fetch(f"http://{decode.metrics}/metrics")
        assert 'foretype_kv_host_moves_total{direction="restored",model="tiny",role="decode"} 6.0' in metrics
