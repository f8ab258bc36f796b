"""Every family through all four services, with a hand-off for each prompt, against transformers' greedy text."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from foretype.protocol.names import Role
from support import checkpoints, tokenizing
from support.cluster import running_cluster
from support.families import CASES, OTHER_CASES

_NATIVE = list(CASES)


@pytest.mark.parametrize("cases", [_NATIVE[first : first + 6] for first in range(0, len(_NATIVE), 6)], ids="+".join)
def test_native_families(tmp_path, byte_tokenizer, cases):
    for case in cases:
        family, dtype, overrides = CASES[case]
        model = checkpoints.build_model(family, byte_tokenizer, **overrides)
        checkpoints.save(tmp_path / case, model, byte_tokenizer, dtype)
    with serving(tmp_path, cases, precision="exact") as cluster:
        assert_each_is_greedy(cluster, tmp_path, cases, byte_tokenizer)


def test_other_families_get_the_transformers_back_end_by_themselves(tmp_path, byte_tokenizer):
    families = ["gemma2", "phi3"]
    for family in families:
        model = checkpoints.build_model(family, byte_tokenizer, **OTHER_CASES[family])
        checkpoints.save(tmp_path / family, model, byte_tokenizer)
    with serving(tmp_path, families, backend="auto", dtype="float32") as cluster:
        assert {status.backend for status in cluster.statuses(Role.PREFILL, Role.DECODE)} == {"transformers"}
        assert cluster.log().count("gemma2 is not a native family") == 2  # once for each worker
        assert_each_is_greedy(cluster, tmp_path, families, byte_tokenizer)


def serving(folder, names, **settings):
    models = ",".join(f"{name}={folder / name}" for name in names)
    return running_cluster(model=models, disaggregation="always", kv_cache_tokens=2048, threads=1, **settings)


def assert_each_is_greedy(cluster, folder, names, tokenizer):
    """The prompts share a start and run together, so the cache is reused and batches are mixed."""
    tokens = tokenizer.encode(tokenizing.source("heapq")).ids
    prompts = [tokens[:290], tokens[:70] + tokens[400:450], tokens[500:507]]
    for name in names:
        with ThreadPoolExecutor() as threads:
            options = {"model": name, "max_tokens": 24, "ignore_eos": True}
            answers = [threads.submit(cluster.client.complete, prompt, **options) for prompt in prompts]
        oracle = checkpoints.load_oracle(folder / name)
        for prompt, answer in zip(prompts, answers, strict=True):
            checkpoints.assert_greedy(oracle, prompt, answer.result().token_ids)
            assert answer.result().timings.handoff_ms > 0
        assert cluster.client.complete(prompts[0], **options).usage.cached_tokens > 0
    assert cluster.counter(Role.DECODE, "handoffs_failed") == 0
