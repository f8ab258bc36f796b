"""The default model through four services with --precision exact, against transformers."""

import numpy as np
import pytest
import torch

from support import checkpoints, tokenizing
from support.cluster import running_cluster

FILES = ["argparse", "dataclasses", "heapq", "shutil"]


@pytest.fixture(scope="module")
def cluster():
    with running_cluster(precision="exact") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def oracle():
    return checkpoints.load_oracle(checkpoints.SMOL), checkpoints.load_oracle_tokenizer(checkpoints.SMOL)


@pytest.mark.parametrize("module", FILES)
def test_greedy_text_equals_transformers(cluster, oracle, module):
    model, tokenizer = oracle
    prompt = tokenizing.source(module)[9000:9700]
    answer = cluster.client.complete(prompt, max_tokens=24, token_healing=False)
    checkpoints.assert_greedy(model, tokenizer(prompt).input_ids, answer.token_ids)
    assert answer.text == tokenizer.decode(answer.token_ids, skip_special_tokens=True)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(tokenizer(prompt).input_ids), 24)
    timings = answer.timings
    assert min(timings.tokenize_ms, timings.queue_ms, timings.prefill_ms, timings.handoff_ms, timings.decode_ms) > 0


def test_logprobs_equal_transformers(cluster, oracle):
    model, tokenizer = oracle
    prompt = tokenizer("import numpy as").input_ids
    answer = cluster.client.complete(prompt, max_tokens=4, logprobs=3)
    expected = torch.from_numpy(checkpoints.oracle_logits(model, prompt + answer.token_ids))[
        len(prompt) - 1 : -1
    ].log_softmax(-1)
    np.testing.assert_allclose([each.logprob for each in answer.logprobs], expected.max(-1).values, atol=1e-3)
    assert [[other.token_id for other in each.alternatives] for each in answer.logprobs] == expected.topk(
        3
    ).indices.tolist()
