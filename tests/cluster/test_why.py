"""What a request's log line says of its time and its ending, and what `foretype why` makes of that."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from foretype.client import Client, ForetypeError
from foretype.keys.editing import create_key
from foretype.protocol.ended_requests import TimedStage
from support.cluster import eventually
from support.programs import foretype
from support.streams import busy, slow_cluster

ENDLESS = {"max_tokens": 2000, "ignore_eos": True, "temperature": 1}
_prompts = count()


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.toml"
    secret = create_key(path, "team", "laptop", {})
    with slow_cluster(tiny, decode=1, api_keys=path, max_running=1, lease_s=30) as cluster:
        cluster.use_key(secret)
        yield cluster


def new_prompt():
    return f"{next(_prompts)} a private thought " * 40


def line_of(cluster, **wanted):
    [line] = eventually(lambda: cluster.logged(message="request", **wanted))
    stages = {stage: line[f"{stage}_ms"] for stage in TimedStage}
    assert sum(stages.values()) == pytest.approx(line["ms"]) and min(stages.values()) >= 0
    assert stages[line["slowest_stage"]] == max(stages.values())
    return line


def posted(cluster, prompt, **fields):
    return line_of(cluster, request_id=cluster.post(prompt, **fields).headers["X-Request-Id"])


def reached(line):
    return {stage.value for stage in TimedStage if line[f"{stage}_ms"]} - {"gateway", "client", "queue"}


def why(cluster, *arguments):
    result = cluster.command("why", "--json", *arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_a_line_has_the_stages_and_workers_of_a_cold_a_warm_and_a_typed_through_request(cluster):
    options = {"max_tokens": 8, "ignore_eos": True, "temperature": 0}
    for _ in range(20):  # a gateway that is held up gets several messages at once, and sees no time between them
        prompt = new_prompt()
        cold = posted(cluster, prompt, **options)
        warm = posted(cluster, prompt + "x", stream=True, **options)
        if stages_are_seen := (reached(cold), reached(warm)) == (
            {"prefill", "handoff", "decode"},
            {"prefill", "decode"},
        ):
            break
    assert stages_are_seen and cold["cut"] == "max_tokens" and "empty" not in cold
    assert cold["prefill_worker"].startswith("prefill-") and cold["decode_worker"].startswith("decode-")
    assert "prefill_worker" not in warm
    assert warm["decode_worker"] == cold["decode_worker"] and warm["cached_tokens"] > warm["computed_tokens"]
    again = posted(cluster, prompt, **options)
    assert not reached(again) and again["typed_through_tokens"] and "decode_worker" not in again
    assert "private" not in cluster.log() + str(why(cluster))


def test_a_line_says_why_an_answer_is_empty_or_cut(cluster):
    greedy = {"max_tokens": 30, "ignore_eos": True, "temperature": 0}
    prompt = "the same private thought " * 40
    text = cluster.post(prompt, **greedy).text
    assert posted(cluster, prompt, stop=text[0], **greedy)["empty"] == "stop"
    assert posted(cluster, prompt, min_confidence=0.99, **greedy)["empty"] == "min_confidence"
    assert posted(cluster, prompt, max_tokens=0)["empty"] == "warm_up"
    assert posted(cluster, prompt, temperature=-1)["empty"] == "error"
    assert posted(cluster, prompt * 20, suffix="x", **greedy)["cut"].startswith("trimmed_prompt")
    assert posted(cluster, prompt, answer_within_ms=300, **ENDLESS)["cut"].endswith("time_up")

    listed = posted(cluster, prompt, ranked=True, n=3)
    assert listed["ranked"] and listed["decode_worker"] and not {"empty", "cut"} & listed.keys()
    assert posted(cluster, prompt, ranked=True, min_confidence=0.99)["empty"] == "no_entry"

    late = posted(cluster, new_prompt(), answer_within_ms=1, **greedy)
    assert (late["late"], late["answer_within_ms"]) == ("answer_within_ms", 1)
    expired = posted(cluster, prompt, deadline_ms=1500, **ENDLESS)
    assert (expired["late"], expired["empty"], expired["deadline_ms"]) == ("deadline", "deadline", 1500)


def test_each_suggestion_of_an_editing_stream_has_its_line(cluster):
    text = new_prompt()
    with cluster.client.open_document(text, **ENDLESS) as document:
        first = next(document.stream(len(text)))
        document.edit(len(text), 0, "x")
        next(document.stream(len(text) + 1))
        line = line_of(cluster, request_id=first.request_id)
    assert line["outcome"] == "cancelled" and line["cut"].endswith("cancelled") and line["decode_worker"]


def test_why_blames_the_queue_and_names_the_role_that_was_short(cluster):
    secret = cluster.new_key("waiter")
    with ThreadPoolExecutor() as pool:
        with cluster.open_socket(prompt="hog", **ENDLESS):
            busy(cluster, "decode")
            waiting = pool.submit(cluster.post, "x", secret, max_tokens=1)
            eventually(lambda: sum(cluster.stack.snapshot().queues.values()))
            for _ in range(2):  # it is not listed while it is open. Asking makes its wait long, however slow this host.
                assert "No recent request matches" in cluster.command("why", "--key", "waiter").stdout
        slow_id = waiting.result().headers["X-Request-Id"]
    quick_id = posted(cluster, "x", key=secret, max_tokens=1)["request_id"]

    report = why(cluster, "--key", "waiter")
    assert [each["request_id"] for each in report["requests"]] == [slow_id, quick_id] and report["matched"] == 2
    assert "no decode worker had room" in report["requests"][0]["why"]
    assert why(cluster, "--key", "waiter", "--latest", "--limit", 1)["requests"][0]["request_id"] == quick_id
    assert why(cluster, "--id", f"cmpl-{slow_id}", "--since", "1h")["matched"] == 1

    asked = cluster.command("why", "--key", "waiter").stdout
    assert "Add decode workers" in asked and f"team/waiter  {slow_id}" in asked
    from_log = foretype("why", "--key", "waiter", "--log", "-", input=cluster.log()).stdout
    assert from_log.partition("Stages")[2].splitlines()[:3] == asked.partition("Stages")[2].splitlines()[:3]


def test_why_covers_every_gateway_even_one_that_logs_no_requests(cluster):
    secret = cluster.new_key("roamer")
    posted(cluster, "x", key=secret, max_tokens=1)
    with cluster.another_gateway(log_level="error") as (gateway, port), Client(f"127.0.0.1:{port}", secret) as client:
        quiet_id = client.complete("y", max_tokens=1).request_id
        assert why(cluster, "--key", "roamer")["matched"] == 2 and not cluster.logged(request_id=quiet_id)
        gateway.signal(signal.SIGTERM)
        gateway.wait(60)


def test_why_lists_an_editor_that_was_refused_when_it_connected(cluster, tmp_path):
    with Client(cluster.address, "a wrong key") as client, pytest.raises(ForetypeError):
        client.open_document("x").complete(1)
    (tmp_path / "log").write_text(cluster.log())
    for source in ((), ("--log", tmp_path / "log")):
        [latest] = why(cluster, "--latest", "--limit", 1, *source)["requests"]
        assert (latest["method"], latest["why"]) == ("Edit", "It failed: this API key is not valid.")


def test_why_names_a_lost_worker_and_a_failed_hand_off(tiny):
    with slow_cluster(tiny, mode="clumsy") as cluster:
        assert posted(cluster, new_prompt(), max_tokens=2, ignore_eos=True)["handoff_failed"]
        cluster.assert_clean()

        stream = cluster.client.stream("x", **ENDLESS | {"max_tokens": 250})
        request_id = next(stream).request_id
        busy(cluster, "decode").kill()
        list(stream)
        line = line_of(cluster, request_id=request_id)
        assert line["lost_attempts"] and line["lost_ms"] and line["decode_worker"] != line["lost_workers"]
        [listed] = why(cluster, "--id", request_id)["requests"]
        assert listed["lost_workers"].startswith("decode-") and listed["lost_cause"] == "worker"
