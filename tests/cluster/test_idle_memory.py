"""Workers drop the KV of idle editors."""

import random

from foretype.protocol.request import StopConditions
from support.cluster import eventually, running_cluster
from support.engines import generate, make_engine, make_request


def test_a_prompt_is_dropped_once_idle_and_answered_the_same_afterwards(tiny):
    """With a draft model and two stages, whose pools shrink too. The prompt is longer than what a pool keeps ready."""
    prompt = random.Random(0).choices(range(3, 690), k=1500)
    request = make_request(prompt, ending=StopConditions(12, room=12))
    [expected] = generate(make_engine(tiny, context=2048, speculate=False), request)
    settings = {"kv_idle_s": 1, "type_through_mb": 0, "pipeline_parallel": 2, "draft_model": str(tiny)}
    with running_cluster(model=f"tiny={tiny}", **settings) as cluster:
        for _ in range(2):
            answer = cluster.client.complete(prompt, max_tokens=12, ignore_eos=True)
            assert (answer.token_ids, answer.usage.cached_tokens) == (expected, 0)
            cluster.assert_clean()
            eventually(lambda: not any(each.kv_blocks_cached for each in cluster.statuses("prefill", "decode")))
        assert cluster.counter("prefill", "prefilled") == 2
