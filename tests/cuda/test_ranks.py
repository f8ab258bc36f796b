"""The CUDA runner on two ranks, which go on from each step's tokens without the host."""

from support.cluster import running_cluster
from support.devices import GPUS, TRITON, needs_gpus
from support.engines import generate, make_engine, make_request

pytestmark = TRITON + (needs_gpus(2) if GPUS else [])


def test_two_ranks_continue_from_the_first_ones_samples(tiny, byte_tokenizer):
    """The other rank is not sent healing's masks, so it samples another token."""
    prompt = byte_tokenizer.encode("alpha beta").ids
    [expected] = generate(make_engine(tiny, precision="exact"), make_request(prompt, 3, tail=b" gam"))
    options = {"backend": "cuda", "dtype": "float32", "step_tokens": 8, "max_running": 2, "kv_cache_tokens": 64}
    with running_cluster(model=f"tiny={tiny}", tensor_parallel=2, prefill=0, lease_s=10, **options) as cluster:
        answer = cluster.client.complete("alpha beta gam", max_tokens=3, ignore_eos=True)
        assert {status.backend for status in cluster.statuses("decode")} == {"cuda"}
    assert answer.token_ids[-2:] == expected[-2:]
