"""Confidence, ranked lists and acceptance, with the default model through two gateways."""

import json

import grpc
import ollama
import pytest

from foretype.bench.results import load
from foretype.client import Client, ForetypeError
from support import checkpoints, tokenizing
from support.cluster import eventually, running_cluster
from support.programs import foretype

KEYS = """
[[key]]
tenant = "plain"
secret = "plain-key"
[[key]]
tenant = "careful"
secret = "careful-key"
min_confidence = 1
[[key]]
tenant = "talks"
secret = "talks-key"
[[key]]
tenant = "silent"
secret = "silent-key"
"""
IMPORTS = "import os\nimport sys\n\nimport numpy as np\nimport matplotlib.pyp"
COUNT = "items = [1, 2, 3]\nprint(len(items))\nnames = ['a', 'b']\nprint(len(na"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.toml"
    keys.write_text(KEYS)
    with running_cluster(api_keys=keys) as cluster:
        grpc_port, http_port = cluster.reserve_port(), cluster.reserve_port()
        cluster.stack.spawn("gateway", grpc_port=grpc_port, http_port=http_port)
        cluster.other_address = f"127.0.0.1:{grpc_port}"
        cluster.wait_until_ready()
        cluster.use_key("plain-key")
        yield cluster


def test_every_route_cuts_a_suggestion_alike_streamed_or_not(cluster):
    fields = {"min_confidence": 0.3, "max_tokens": 40}
    whole, cut = (cluster.client.complete(IMPORTS, **fields | {"min_confidence": each}) for each in (0, 0.3))
    assert cut.text.startswith("lot as plt") and whole.text.startswith(cut.text) and cut.finish_reason == "stop"
    assert cut.usage.completion_tokens < whole.usage.completion_tokens / 2
    assert cut.token_ids == whole.token_ids[: len(cut.token_ids)] and len(cut.token_ids) < cut.usage.completion_tokens

    with ollama.Client(cluster.url, headers={"Authorization": "Bearer plain-key"}) as client:
        options = {"min_confidence": 0.3, "cache_salt": "ollama"}
        texts = ["".join(part.response for part in client.generate("smollm2", IMPORTS, stream=True, options=options))]
    for salt, stream in (("a", False), ("b", True)):  # a salt of its own, so that the model runs each time
        texts.append(cluster.post(IMPORTS, stream=stream, cache_salt=salt, **fields).text)
    texts.append(cluster.request("/infill", {"input_prefix": IMPORTS, "cache_salt": "c", **fields}).json["content"])
    [scored] = cluster.post(IMPORTS, logprobs=0, **fields).json["choices"]
    assert [*texts, "".join(scored["logprobs"]["tokens"])] == [cut.text] * 5


def test_a_suggestion_does_not_repeat_what_follows_even_without_fill_in_the_middle(cluster):
    assert cluster.post(COUNT, suffix="))\n", stop="\n").text == "mes))"
    assert cluster.post(COUNT, suffix="))\n", min_confidence=0.3).text == "mes"
    assert cluster.post(COUNT.replace("\n", "\r\n") + "mes", suffix="))\r\n", min_confidence=0.3).text == ""


def test_a_long_prompt_is_cut_the_same_across_a_hand_off(cluster):
    prompt = tokenizing.source("textwrap")[:1500] + "\n" + IMPORTS
    first = cluster.client.complete(prompt, min_confidence=0.05)
    again = cluster.client.complete(prompt, min_confidence=0.05, logprobs=0)  # on the decode worker alone
    assert first.timings.handoff_ms and not again.timings.handoff_ms
    assert first.text == again.text and len(first.token_ids) > 1


def test_typing_through_needs_no_model_and_gives_the_fresh_answer(cluster):
    before = cluster.metric("foretype_typed_through_total")
    for typed in range(8):
        prompt = "# plots\n" + IMPORTS + "lot as plt"[:typed]
        fresh = cluster.post(prompt, min_confidence=0.3, cache_salt=f"fresh {typed}")
        assert cluster.post(prompt, min_confidence=0.3).text == fresh.text != ""
        assert fresh.json["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert cluster.metric("foretype_typed_through_total") >= before + 4


def test_a_keys_default_yields_to_the_request_and_spares_prompts_that_are_not_at_a_cursor(cluster):
    fields = {"key": "careful-key", "max_tokens": 4}
    assert cluster.post("Once upon a time", **fields).text == ""
    assert cluster.post("Once upon a time", min_confidence=0, **fields).text != ""
    for prompt in ("<|im_start|>user\nOnce upon a time", "<<<<<<< CURRENT\nOnce upon a time", [100, 200, 300]):
        assert cluster.post(prompt, ignore_eos=True, **fields).json["usage"]["completion_tokens"] == 4


@pytest.mark.parametrize("header", ["", tokenizing.source("textwrap")[2000:3000] + "\n"], ids=["direct", "handed off"])
def test_a_ranked_list(cluster, header):
    ranked = cluster.client.complete(header + "how to m", n=5, ranked=True, stop="\n")
    texts, probabilities = ([getattr(each, name) for each in ranked.choices] for name in ("text", "probability"))
    assert len(set(texts)) == 5 and bool(ranked.timings.handoff_ms) == bool(header)
    assert probabilities == sorted(probabilities, reverse=True) and 0 < sum(probabilities) < 1

    fields = {"n": 5, "ranked": True, "stop": "\n", "temperature": 0.7}
    choices = cluster.post(header + "how to m", **fields).json["choices"]
    assert [(each["text"], each["probability"]) for each in choices] == list(zip(texts, probabilities, strict=True))
    events = [each["choices"][0] for each in cluster.post(header + "how to m", stream=True, **fields).events]
    assert [each["text"] for each in events if each["text"]] == texts
    assert [each["probability"] for each in events if each["finish_reason"]] == probabilities


def test_a_ranked_list_with_a_confidence_shows_whole_words_with_their_own_probability(cluster):
    fields = {"n": 3, "ranked": True, "min_confidence": 0.3}
    entries = [(each.text, each.probability) for each in cluster.client.complete("import numpy as n", **fields).choices]
    assert [text for text, _ in entries] == ["p", "p\nimport", "p\nfrom"] and entries[0][1] > 0.99
    events = [each["choices"][0] for each in cluster.post("import numpy as n", stream=True, **fields).events]
    assert [each["text"] for each in events if each["text"]] == [text for text, _ in entries]
    choices = cluster.post("日本", n=5, ranked=True).json["choices"]
    assert len({each["text"] for each in choices if each["text"].strip()}) == 5


def test_a_ranked_list_may_be_empty_and_refuses_what_it_cannot_honour(cluster):
    nothing = cluster.request("/completion", {"prompt": "how to m", "n": 5, "ranked": True, "min_confidence": 1}).json
    assert nothing["content"] == "" and "probability" not in nothing
    assert len(cluster.client.complete([100], n=3, ranked=True).choices) == 3
    for name, value in (("logprobs", 1), ("presence_penalty", 1), ("min_confidence", 1.5), ("cache_salt", "x" * 999)):
        reply = cluster.post("a", ranked=True, **{name: value})
        assert reply.status == 400 and name.removeprefix("presence_") in reply.json["error"]["message"]


def acceptance(cluster, tenant):
    rows = [row for status in cluster.statuses("gateway") for row in status.acceptance if row.tenant == tenant]
    totals = [sum(getattr(row, name) for row in rows) for name in ("shown", "accepted", "dismissed", "characters")]
    return {row.source for row in rows}, *totals


def test_a_report_may_go_to_any_gateway_and_shows_in_metrics_and_status(cluster):
    with Client(cluster.address, "talks-key") as here, Client(cluster.other_address, "talks-key") as there:
        taken, refused = (here.complete(prompt, min_confidence=0.3) for prompt in (IMPORTS, COUNT))
        there.report(taken.request_id, "shown")
        there.report(taken.request_id, "accepted")
        cluster.client.report(refused.request_id, "accepted")  # of another tenant
        with pytest.raises(ForetypeError, match="not the id") as error:
            there.report("x", "shown")
        assert error.value.code is grpc.StatusCode.INVALID_ARGUMENT
    body = {"id": f"cmpl-{refused.request_id}", "outcome": "dismissed"}
    assert cluster.request("/v1/reports", body, "talks-key").status == 200
    assert cluster.request("/v1/reports", body, "wrong-key").status == 401
    assert "outcome" in cluster.request("/v1/reports", body | {"outcome": "liked"}).json["error"]["message"]

    def metric(name, outcome=""):
        labels = f'model="{taken.model}",{outcome}revision="{taken.revision}",source="reported",tenant="talks"'
        return cluster.metric(f"foretype_{name}_total{{{labels}}}")

    eventually(lambda: metric("accepted_characters") == len(taken.text))
    assert [metric("suggestions", f'outcome="{each}",') for each in ("shown", "accepted", "dismissed")] == [2, 1, 1]

    def status(*flags):
        return foretype("status", "--redis-url", cluster.settings.redis_url, *flags).stdout

    eventually(lambda: acceptance(cluster, "talks")[2])
    [row] = (row for row in json.loads(status("--json"))["acceptance"] if row["source"] == "reported")
    assert (row["revision"], row["accepted"]) == (taken.revision, 1) and "50%" in status()
    assert cluster.request("/v1/models").json["data"][0]["revisions"] == [taken.revision]
    assert taken.revision in cluster.log() and "matplotlib" not in cluster.log()


def test_acceptance_is_inferred_from_the_next_prompt_at_another_gateway(cluster):
    text = tokenizing.source("textwrap")[4000:4600] + "\n" + IMPORTS
    options = {"suffix": "", "min_confidence": 0.01, "stop": "\n"}
    with Client(cluster.address, "silent-key") as here, Client(cluster.other_address, "silent-key") as there:
        first = here.complete(text, **options).text
        text += first + "\nimport pand"
        assert there.complete(text, **options).text
        here.complete(text + "z", **options)
    eventually(lambda: acceptance(cluster, "silent") == ({"inferred"}, 2, 1, 1, len(first)))


def test_tabbys_protocol(cluster):
    health = cluster.request("/v1/health").json
    assert health["status"] == "ok" and health["cuda_devices"] == [] and health["version"]["git_describe"]
    assert cluster.request("/v1/health", key="wrong-key").status == 401
    assert cluster.request("/v1/health", headers={"Accept": "*/*"}).status == 200

    snippets = [{"filepath": "other.py", "body": "x = 1", "score": 1}]
    segments = {"prefix": IMPORTS, "suffix": None, "filepath": "a.py", "relevant_snippets_from_changed_files": snippets}
    reply = cluster.request("/v1/completions", {"language": "python", "segments": segments}, "talks-key").json
    [choice] = reply["choices"]
    assert (choice["index"], choice["text"]) == (0, cluster.post(IMPORTS, min_confidence=0.3).text)

    before = acceptance(cluster, "talks")[2]
    for kind in ("view", "select"):
        event = {"type": kind, "completion_id": reply["id"], "choice_index": 0, "view_id": "v", "elapsed": 5}
        assert cluster.request("/v1/events?select_kind=line", event, "talks-key").status == 200
    eventually(lambda: acceptance(cluster, "talks")[2] == before + 1)
    assert "prefix" in cluster.request("/v1/completions", {"segments": {}}).json["error"]["message"]


def test_the_ollama_package(cluster):
    with ollama.Client(cluster.url, headers={"Authorization": "Bearer plain-key"}) as client:
        [listed] = client.list().models
        shown = client.show("smollm2:135m-base-q8_0")
        assert listed.model == checkpoints.SMOL and ".Suffix" in shown.template and "insert" in shown.capabilities
        assert cluster.request("/api/version").json["version"]

        options = {"num_predict": 6, "temperature": 0.8, "seed": 3, "num_ctx": 2048}
        whole = client.generate(listed.model, "def add(a, b):", suffix="\n", options=options)
        assert whole.response == cluster.post("def add(a, b):", max_tokens=6, temperature=0.8, seed=3).text
        assert (whole.done, whole.done_reason, whole.eval_count) == (True, "length", 6)
        *parts, last = client.generate(listed.model, IMPORTS, raw=True, stream=True, options={"stop": ["\n"]})
        assert "".join(part.response for part in parts) == "lot as plt" and last.done_reason == "stop"
        assert client.generate(listed.model).done_reason == "load"

        for fields, status, cause in (({"model": "x:1b"}, 404, "not served"), ({"format": "json"}, 400, "format")):
            with pytest.raises(ollama.ResponseError, match=cause) as error:
                client.generate(**{"model": listed.model, "prompt": "a"} | fields)
            assert error.value.status_code == status and isinstance(error.value.error, str)
    assert cluster.request("/api/generate", {"prompt": IMPORTS}).headers["Content-Type"] == "application/x-ndjson"
    assert cluster.request("/api/tags", key="wrong-key").status == 401


def test_comparing_two_settings_on_a_repository(cluster, tmp_path):
    (tmp_path / "code.py").write_text(tokenizing.source("bisect"))
    targets = f"http={cluster.url},grpc=grpc://{cluster.address}"
    flags = "--corpus", tmp_path, "--editors", 1, "--edits", 12, "--plugin", "continue", "--layout", "suffix"
    flags += "--api-key", "plain-key", "--output", tmp_path / "out.json", "--plot", tmp_path / "out.svg"
    settings = "--setting", "{}", "--setting", '{"min_confidence": 0.9}'
    result = foretype("bench", "compare", "--target", targets, *settings, *flags)
    assert result.returncode == 0, result.stderr

    series = load(tmp_path / "out.json").series
    assert [each.target for each in series[:3]] == ["http: defaults", "http: min_confidence=0.9", "grpc: defaults"]
    assert series[1].against_first["shown"].high < 1 == series[2].against_first["shown"].value
    assert series[2].points[0].computed_tokens == series[0].points[0].computed_tokens  # nothing was left in its cache
    [served_by] = {name for each in series for name in each.points[0].served_by}
    assert served_by.startswith(f"{checkpoints.SMOL} at ") and served_by in result.stdout
    assert served_by in (tmp_path / "out.svg").read_text()
    assert "nothing to compare" in foretype("bench", "compare", *flags).stderr
