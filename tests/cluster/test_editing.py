"""Sliding windows through real gateways: the cache, type-through, usage and sessions."""

import itertools
import signal

import pytest

from foretype.client import Client
from foretype.protocol.request import StopConditions
from foretype.v1 import completion_pb2 as pb
from support import checkpoints, tokenizing
from support.cluster import eventually, running_cluster
from support.engines import generate, make_engine, make_request

FILE = tokenizing.source("argparse")
KEYS = """
[[key]]
tenant = "team"
secret = "team-key"
[[key]]
tenant = "team"
secret = "narrow-key"
max_concurrent = 1
"""
ENDLESS = {"max_tokens": 4000, "ignore_eos": True, "temperature": 1.0}
places = itertools.count(4000, 3000)  # no two tests edit the same part of the file


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.toml"
    keys.write_text(KEYS)
    with running_cluster(model=f"tiny={tiny}", api_keys=keys, max_output_tokens=4000, speculate=False) as cluster:
        grpc_port, http_port = cluster.reserve_port(), cluster.reserve_port()
        cluster.stack.spawn("gateway", grpc_port=grpc_port, http_port=http_port)
        cluster.other_address, cluster.other_url = f"127.0.0.1:{grpc_port}", f"http://127.0.0.1:{http_port}"
        cluster.wait_until_ready()
        cluster.use_key("team-key")
        yield cluster


class Document:
    def __init__(self):
        cursor = FILE.index("\n", next(places))
        self.before, self.after = FILE[:cursor], FILE[cursor:]

    def type(self, text):
        self.before += text
        return self.before[-1200:], self.after[:400]


def raw_fim(prefix, suffix):
    return f"<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>"


def usage_of(reply):
    usage = reply.json["usage"]
    details = usage["prompt_tokens_details"]
    return usage["prompt_tokens"], details["cached_tokens"], details["omitted_tokens"]


def over_grpc(cluster, prefix, suffix, **fields):
    usage = cluster.client.complete(prefix, suffix=suffix, max_tokens=2, **fields).usage
    return usage.prompt_tokens, usage.cached_tokens, usage.omitted_tokens


def with_suffix(cluster, prefix, suffix, **fields):
    return usage_of(cluster.post(prefix, suffix=suffix, max_tokens=2, **fields))


def with_markers(cluster, prefix, suffix, **fields):
    return usage_of(cluster.post(raw_fim(prefix, suffix), max_tokens=2, **fields))


def over_infill(cluster, prefix, suffix, **fields):
    body = cluster.request("/infill", {"input_prefix": prefix, "input_suffix": suffix, "n_predict": 2, **fields}).json
    return body["tokens_evaluated"], body["tokens_cached"], body["tokens_omitted"]


@pytest.mark.parametrize("send", [over_grpc, with_suffix, with_markers, over_infill])
def test_a_sliding_window_stays_cached_through_keys_and_new_lines(cluster, send):
    document = Document()
    assert send(cluster, *document.type(""))[2] == 0
    send(cluster, *document.type(" "))
    for keys in ("#", " a", "\n    ", "b", " = 1", "\n    ", "c"):
        window = document.type(keys)
        seen, cached, omitted = send(cluster, *window)
        assert seen - cached < 12 and 0 < omitted < (seen + omitted) / 3
    whole, _, none = send(cluster, *window, anchoring=False)
    assert none == 0 and abs(whole - seen - omitted) <= 2


def test_the_answer_is_the_models_own_for_the_text_that_was_kept(cluster, tiny, byte_tokenizer):
    document = Document()
    options = {"max_tokens": 8, "ignore_eos": True, "token_healing": False}
    for keys in ("", "x"):
        prefix, suffix = document.type(keys)
        answer = cluster.client.complete(prefix, suffix=suffix, **options)
    above, _, line = prefix.rpartition("\n")
    starts = [at + 1 for at in range(len(prefix) // 4) if prefix[at] == "\n"]
    prompts = [byte_tokenizer.encode(raw_fim(above[at:] + "\n", suffix) + line).ids for at in starts]
    [prompt] = [each for each in prompts if len(each) == answer.usage.prompt_tokens]
    request = make_request(prompt, ending=StopConditions(8, room=8))
    assert [answer.token_ids] == generate(make_engine(tiny, blocks=128, context=4096), request)


def test_plain_prompts_token_ids_and_echo_stay_untouched(cluster, byte_tokenizer):
    document = Document()
    for keys in "abc":
        prefix, suffix = document.type(keys)
        ids = byte_tokenizer.encode(raw_fim(prefix, suffix)).ids
        assert usage_of(cluster.post(prefix, max_tokens=1))[::2] == (len(byte_tokenizer.encode(prefix).ids), 0)
        assert usage_of(cluster.post(prefix, suffix=suffix, echo=True, max_tokens=1))[2] == 0
        exact = cluster.post(ids, max_tokens=6)
        echoed = cluster.post(raw_fim(prefix, suffix), echo=True, max_tokens=6, token_healing=False)
        assert echoed.text == raw_fim(prefix, suffix) + exact.text and usage_of(exact)[::2] == (len(ids), 0)


def test_the_same_files_in_another_order_are_cached(cluster):
    files = [(f"{name}.py", tokenizing.source(name)[:300]) for name in ("bisect", "heapq", "shlex")]
    over_grpc(cluster, "a = ", "", context_files=files)
    seen, cached, _ = over_grpc(cluster, "b = ", "", context_files=files[::-1])
    assert seen > 300 and seen - cached < 6


def test_the_only_model_answers_to_any_name_on_llama_servers_routes(cluster):
    body = {"input_prefix": "x", "prompt": "y", "max_tokens": 1, "model": "google/gemini-2.5-flash"}
    assert [cluster.request(path, body).status for path in ("/infill", "/v1/completions")] == [200, 404]


def test_copies_of_a_keystroke_are_not_counted_as_reuse(cluster):
    def counts():
        names = [f'foretype_tokens_total{{kind="{kind}"' for kind in ("prompt", "cached", "repeated")]
        gateway = [cluster.metric(name) for name in (*names, "foretype_typed_through_total")]
        return [*gateway, cluster.counter("prefill", "cached_tokens") + cluster.counter("decode", "cached_tokens")]

    window = Document().type("")
    seen, *_ = with_suffix(cluster, *window)
    before = counts()
    assert with_suffix(cluster, *window)[1] == seen  # the client is told the truth
    assert with_suffix(cluster, *window, temperature=1)[1] > seen - 12
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [0, 0, 2 * seen, 0, 0]


@pytest.mark.parametrize("session", ["", "roamer"])
def test_anchor_and_type_through_follow_an_editor_from_gateway_to_gateway(cluster, session):
    document, options = Document(), {"max_tokens": 3, "ignore_eos": True, "token_healing": False, "session": session}
    with Client(cluster.other_address, "team-key") as other:
        turns = itertools.cycle([cluster.client, other])

        def ask(keys):
            prefix, suffix = document.type(keys)
            return next(turns).complete(prefix, suffix=suffix, **options)

        ask("")
        assert ask(" ").usage.omitted_tokens
        for keys in ("a", " b", "\n", "c"):
            first, again = ask(keys), ask("")
            assert first.usage.prompt_tokens - first.usage.cached_tokens < 12
            # A worker always computes a prompt's last token, so this was answered by the gateway.
            assert again.usage.cached_tokens == again.usage.prompt_tokens and again.token_ids == first.token_ids
    cluster.assert_clean()
    with cluster.redis() as client:
        assert all(
            slot.isdigit() and name.startswith(b"gateway-") for slot, name in client.hgetall("foretype:editors").items()
        )


def test_an_inferred_editor_cancels_nothing(cluster):
    document = Document()
    prefix, suffix = document.type("")
    running = cluster.client.stream(prefix, suffix=suffix, **ENDLESS | {"max_tokens": 1500})
    next(running)
    over_grpc(cluster, *document.type("x"))
    assert list(running)[-1].usage.completion_tokens == 1500


@pytest.mark.parametrize("gateway", ["url", "other_url"])
def test_a_sessions_keystroke_at_the_keys_limit_supersedes_the_older_one(cluster, gateway, monkeypatch):
    monkeypatch.setattr(cluster, "url", getattr(cluster, gateway))

    def status(prompt, **fields):
        return cluster.post(prompt, "narrow-key", max_tokens=1, **fields).status

    with Client(cluster.address, "narrow-key") as client:
        running = client.stream("x", session="s", **ENDLESS)
        next(running)
        assert [status("y"), status("y", session="other"), status("y" * 9000, session="s")] == [429, 429, 400]
        assert status("y") == 429  # the refused one took nothing with it
        assert status("y", session="s") == 200
        assert list(running)[-1].finish_reason == pb.FINISH_REASON_CANCELLED
    eventually(lambda: status("y") == 200)
    with cluster.redis() as client:
        eventually(lambda: not list(client.scan_iter("foretype:usage:*:*")))


def test_a_retry_uses_the_same_tokens_though_the_editor_has_moved_on(tiny):
    options = {"max_tokens": 1500, "ignore_eos": True, "temperature": 1.0, "seed": 7}
    with running_cluster(model=f"tiny={tiny}", prefill=0, lease_s=2, type_through_mb=0, speculate=False) as cluster:
        document = Document()
        over_grpc(cluster, *document.type(""))
        prefix, suffix = document.type("x")
        undisturbed = cluster.client.complete(prefix, suffix=suffix, **options)
        stream = cluster.client.stream(prefix, suffix=suffix, **options)
        responses = [next(stream)]
        cluster.stop(cluster.stack.children("decode-worker")[0])
        cluster.stack.spawn("decode-worker")
        over_grpc(cluster, *document.type("y" * 400))  # which moves the anchor
        responses += stream
        assert cluster.metric('foretype_attempts_lost_total{cause="worker"}') >= 1
    assert [token for response in responses for token in response.token_ids] == undisturbed.token_ids
    assert responses[-1].usage.omitted_tokens == undisturbed.usage.omitted_tokens > 0


def test_editors_stay_with_their_weights_and_a_flag_turns_anchoring_off(tiny, byte_tokenizer, tmp_path):
    other = checkpoints.build_model("qwen2", byte_tokenizer, seed=1, max_position_embeddings=2048)
    checkpoints.save(tmp_path, other, byte_tokenizer)
    with running_cluster(model=f"tiny={tiny}", prefill=0, anchoring=False) as cluster:
        cluster.stack.spawn("decode-worker", model=f"tiny={tmp_path}")
        cluster.wait_until_ready()
        seen = []
        for cursor in range(3000, 51_000, 3000):
            bodies = (
                {"input_prefix": FILE[at - 600 : at], "input_suffix": "\n", "n_predict": 1}
                for at in range(cursor, cursor + 100, 20)
            )
            replies = [cluster.request("/infill", body).json for body in bodies]
            assert not any(reply["tokens_omitted"] for reply in replies)
            seen.append({reply["generation_settings"]["n_ctx"] for reply in replies})  # the context tells the weights
    assert all(len(contexts) == 1 for contexts in seen) and set.union(*seen) == {2048, 4096}


def test_an_editor_whose_last_gateway_is_frozen_is_served_as_a_new_one(cluster):
    document, frozen = Document(), cluster.stack.children("gateway")[1]
    with Client(cluster.other_address, "team-key") as other:
        for keys in "ab":
            prefix, suffix = document.type(keys)
            omitted = other.complete(prefix, suffix=suffix, max_tokens=1).usage.omitted_tokens
    frozen.signal(signal.SIGSTOP)
    try:
        assert omitted and [over_grpc(cluster, *document.type(keys))[2] > 0 for keys in "cd"] == [False, True]
    finally:
        frozen.signal(signal.SIGCONT)
