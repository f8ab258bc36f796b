"""A quantized GGUF file through the four services."""

from support import checkpoints, gguf_files, tokenizing
from support.cluster import running_cluster


def test_a_gguf_file_gives_transformers_text(tmp_path, byte_tokenizer):
    model = checkpoints.build_model("llama", byte_tokenizer, **gguf_files.BLOCK_SIZES)
    path = gguf_files.save(
        tmp_path / "m.gguf", model, byte_tokenizer, lambda name: "Q8_0" if "attn_v" in name else "Q4_0"
    )
    name, prompt = "owner/coder-GGUF:Q4_0", tokenizing.source("heapq")[:500]  # as a model from the hub is named
    with running_cluster(model=f"{name}={path}", precision="exact", disaggregation="always") as cluster:
        answer = cluster.client.complete(prompt, max_tokens=24, token_healing=False, ignore_eos=True)
        checkpoints.assert_greedy(model, byte_tokenizer.encode(prompt).ids, answer.token_ids)
        assert cluster.counter("decode", "handoffs") == 1

        for asked in (name, f"hf.co/{name.lower()}", "coder"):
            assert cluster.post("def f(", suffix="):", model=asked, max_tokens=2).status == 200
        chat = {"messages": [{"role": "user", "content": "alpha"}], "max_tokens": 2}
        expected = byte_tokenizer.encode("<|im_start|>user\nalpha<|im_end|>\n<|im_start|>assistant\n").ids
        assert cluster.request("/v1/chat/completions", chat).json["usage"]["prompt_tokens"] == len(expected)
        assert cluster.request(f"/v1/models/{name}").json["id"] == name
        assert f'model="{name}"' in cluster.request("/metrics").raw.decode()
        cluster.assert_clean()
