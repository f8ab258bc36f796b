"""A base and its adapter in one cluster."""

from support import adapters, checkpoints, tokenizing
from support.cluster import running_cluster


def test_each_has_its_own_revision_and_its_own_text(tiny, tmp_path, byte_tokenizer):
    adapter = adapters.train(tiny, tmp_path)
    oracles = {"base": checkpoints.load_oracle(tiny), "tuned": adapters.load_oracle(tiny, adapter)}
    prompt = byte_tokenizer.encode(tokenizing.source("heapq")[:400]).ids
    settings = {"model": f"base={tiny},tuned={tiny}", "adapter": f"tuned={adapter}", "precision": "exact", "prefill": 0}
    with running_cluster(**settings) as cluster:
        answers = {
            name: cluster.client.complete(prompt, model=name, max_tokens=16, ignore_eos=True) for name in oracles
        }
        for name, oracle in oracles.items():
            checkpoints.assert_greedy(oracle, prompt, answers[name].token_ids)
        assert answers["base"].token_ids != answers["tuned"].token_ids
        assert len({status.revision for status in cluster.statuses("decode")}) == 2
        shown = cluster.command("status").stdout
        assert f"From {tiny}\n" in shown and f"From {tiny}, with the adapter {adapter}\n" in shown
        cluster.assert_clean()
