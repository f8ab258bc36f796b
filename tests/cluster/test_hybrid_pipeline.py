"""Hybrid models through the whole pipeline."""

import signal

import pytest

from support import checkpoints, hybrids, tokenizing
from support.cluster import running_cluster
from support.engines import make_engine
from support.streams import Stream, busy, slow_cluster

SOURCE = tokenizing.source("heapq")[6000:]
SETTINGS = {
    "qwen3_next": {"precision": "exact", "disaggregation": "always", "transport": "tcp", "kv_host_mb": 1},
    "qwen3_5": {"precision": "exact", "prefix_cache": False},
    "qwen3_5_moe": {"tensor_parallel": 2, "backend": "reference", "dtype": "float32"},
}


@pytest.mark.parametrize("family", hybrids.FAMILIES)
def test_each_family_gives_transformers_greedy_text(family, tmp_path, byte_tokenizer):
    oracle, tokens = hybrids.build(family, byte_tokenizer), byte_tokenizer.encode(SOURCE).ids
    hybrids.save(tmp_path, family, byte_tokenizer)
    with running_cluster(model=f"m={tmp_path}", type_through_mb=0, **SETTINGS[family]) as cluster:

        def check(*prompts):
            for prompt in prompts:
                answer = cluster.client.complete(prompt, max_tokens=10, ignore_eos=True)
                checkpoints.assert_greedy(oracle, prompt, answer.token_ids)

        check(tokens[:300], tokens[:310], tokens[400:401], tokens[500:700])
        assert cluster.counter("decode", "handoffs") >= 2 and not cluster.counter("decode", "handoffs_failed")
        if family != "qwen3_5":  # which has no cache, and so sends its short tails to decode whole
            assert cluster.counter("decode", "prompt_tokens_computed") < 50, "the states came with the KV"
        check(tokens[:290])  # its KV is cached, but no state on its way


def test_an_editor_resumes_from_the_states_that_were_handed_off(tmp_path, byte_tokenizer):
    hybrids.save(tmp_path, "qwen3_5", byte_tokenizer, max_position_embeddings=2048)
    above, below, line = SOURCE[:1200].rpartition("\n")[0] + "\n", "\n" + SOURCE[1200:1500], "    return heap[0] + item"
    prefixes = [above + line[:length] for length in (*range(16, len(line)), *range(len(line), 5, -3))]
    with running_cluster(model=f"m={tmp_path}", type_through_mb=0) as cluster:

        def ask(prefix, **options):
            return cluster.client.complete(prefix, suffix=below, max_tokens=8, ignore_eos=True, **options)

        first, *later = answers = [ask(prefix, session="editor") for prefix in prefixes]
        assert first.usage.cached_tokens == 0 and cluster.counter("decode", "handoffs") == 1
        most = len(byte_tokenizer.encode(line).ids) + 2
        assert all(answer.usage.prompt_tokens - answer.usage.cached_tokens <= most for answer in later)
        for number, (prefix, answer) in enumerate(zip(prefixes, answers, strict=True)):
            assert ask(prefix, cache_salt=str(number)).token_ids == answer.token_ids
        cluster.assert_clean()


def test_a_stream_outlives_its_decode_worker(tmp_path, byte_tokenizer):
    hybrids.save(tmp_path, "qwen3_5", byte_tokenizer)
    with slow_cluster(tmp_path) as cluster:
        stream = Stream(cluster.client, make_engine(tmp_path, blocks=200)).read(5)
        busy(cluster, "decode").signal(signal.SIGKILL)
        stream.assert_undisturbed()
        assert cluster.metric("foretype_attempts_lost_total")
