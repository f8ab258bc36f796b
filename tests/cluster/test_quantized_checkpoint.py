"""A quantized checkpoint through four services, against transformers."""

from support import checkpoints, tokenizing
from support.cluster import running_cluster
from support.quantized_checkpoints import awq, save_floats, save_quantized


def test_greedy_text_of_an_awq_checkpoint_equals_transformers(tmp_path, byte_tokenizer):
    quantized, twin = save_quantized(save_floats(tmp_path / "floats", byte_tokenizer), tmp_path, awq())
    prompt = byte_tokenizer.encode(tokenizing.source("heapq")).ids[:200]
    with running_cluster(model=f"awq={quantized}", precision="exact", disaggregation="always") as cluster:
        answer = cluster.client.complete(prompt, max_tokens=16, ignore_eos=True)
    assert len(answer.token_ids) == 16 and answer.timings.handoff_ms > 0
    checkpoints.assert_greedy(checkpoints.load_oracle(twin), prompt, answer.token_ids)
