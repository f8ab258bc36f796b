"""Suggestions from a workspace, on the real model."""

import asyncio
import random
import signal

import pytest

from foretype.bench.recordings import Event, Session, save_session
from foretype.bench.results import load
from foretype.client import AsyncClient, Client, ForetypeError
from foretype.keys.editing import create_key
from support import checkpoints
from support.cluster import eventually, running_cluster
from support.programs import foretype

UTIL = "def frobnicate_widget(size, count):\n    return size * count\n\n\nx = frobnicate_widget(1, 1)\n"
LINE = {"stop": "\n", "min_confidence": 0.3, "answer_within_ms": 0}
SECRET = "Zq8k3Vn7Rb2Xw9Lm4Tc6Yh1Jd5Fs0GpA"
CODE = """class Ledger:
    def réconcile_accounts(self, entries):
        balance = self.opening_balance + sum(entry.amount for entry in entries)
        self.audit_trail.append(("réconcile", balance))
        return balance
"""


@pytest.fixture(scope="module")
def cluster(opinionated, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.toml"
    secret = create_key(keys, "team", "laptop", {})
    keys.write_text(keys.read_text() + '\n[[tenant]]\nname = "team"\nshare_cache = true\n')
    models = f"{checkpoints.SMOL},random={opinionated}"
    with running_cluster(model=models, api_keys=keys, prefill=0) as cluster:
        cluster.use_key(secret)
        yield cluster


def suggestion(client, text, files, **options):
    with client.open_document(text, path="main.py", **LINE | options) as document:
        document.set_files(files)
        return document.complete(len(text))


def test_a_name_comes_from_another_file_or_from_the_document_before(cluster):
    assert suggestion(cluster.client, "x = frob", {"util.py": UTIL}).text.startswith("nicate_widget")
    assert "widget" not in suggestion(cluster.client, "x = frob", {"util.py": UTIL}, workspace=False).text
    with cluster.client.open_document(UTIL, path="util.py", **LINE) as document:
        document.switch_to("x = frob", path="main.py")
        assert document.complete(8).text.startswith("nicate_widget")
        document.set_files({"util.py": None})
        assert "widget" not in document.complete(8).text


def test_a_line_that_was_deleted_is_suggested_again(cluster):
    line = "total = zorblate_sprocket(quux_ratio)"
    with cluster.client.open_document(f"import os\n{line}\n", path="main.py", **LINE) as document:
        document.edit(10, len(line), "")
        document.edit(10, 0, "total = zor")
        assert document.complete(21).text.startswith("blate_sprocket")


def test_without_a_confidence_the_model_goes_on_after_the_counts(cluster):
    answer = suggestion(cluster.client, "x = frob", {"util.py": UTIL}, min_confidence=0, stop=[], max_tokens=40)
    assert answer.text.startswith("nicate_widget(") and answer.text.count("\n") > 1
    assert (answer.finish_reason, answer.usage.completion_tokens) == ("length", 40)


def test_definitions_from_elsewhere_are_in_the_prompt(cluster):
    text = "frobnicate_widget(1, 2)\ny = "
    plain, defined = (suggestion(cluster.client, text, files).usage.prompt_tokens for files in ({}, {"util.py": UTIL}))
    [expected] = cluster.client.count_tokens("# def frobnicate_widget(size, count):\n\n" + text)
    assert plain < defined == expected


def test_new_definitions_are_computed_behind_the_keystrokes(cluster):
    """The window is too long to be computed again in a millisecond."""
    text = "".join(f"value_{number} = {number}\n" for number in range(100))
    with cluster.client.open_document(text, path="main.py", **LINE | {"answer_within_ms": 1}) as document:
        document.set_files({"util.py": UTIL})
        eventually(lambda: not document.complete(len(text)).usage.cut_for_time_tokens)
        document.edit(len(text), 0, "frobnicate_widget(")
        usages = [document.complete(len(document.text)).usage]

        def has_new_prompt():
            usages.append(document.complete(len(document.text)).usage)
            return usages[-1].prompt_tokens > usages[0].prompt_tokens

        eventually(has_new_prompt)
    assert len(usages) > 90 and min(usage.prompt_tokens for usage in usages) == usages[0].prompt_tokens
    assert max(usage.prompt_tokens - usage.cached_tokens for usage in usages) < 30


def test_over_http_the_requests_own_text_serves_if_a_field_a_key_or_the_gateway_says_so(cluster):
    def text(key=None, **fields):
        return cluster.post("x = frob", key, **LINE | fields).json["choices"][0]["text"]

    files = [{"path": "util.py", "text": UTIL}]
    assert "widget" not in text(context_files=files)
    assert text(context_files=files, workspace=True).startswith("nicate_widget")
    assert text(suffix="\n" + UTIL, workspace=True).startswith("nicate_widget")
    key = cluster.new_key("counting", workspace=True)
    assert text(key, context_files=files).startswith("nicate_widget")
    assert "widget" not in text(key, context_files=files, workspace=False) + text(key, context_files=files, logprobs=1)
    assert "workspace cannot be combined with logprobs" in cluster.post("a", workspace=True, logprobs=1).raw.decode()
    with cluster.another_gateway(workspace=True) as (_, port), Client(f"127.0.0.1:{port}", cluster.api_key) as client:
        left_out = UTIL + 400 * "# filler\n"
        answer = client.complete(left_out + "x = frob", suffix="", **LINE | {"answer_within_ms": 1})
        assert answer.usage.cut_for_time_tokens > 1000 and answer.text.startswith("nicate_widget")


@pytest.mark.parametrize(("path", "line"), [(".env", f"API_KEY={SECRET}"), ("settings.py", f'API_KEY="{SECRET}"')])
def test_a_secret_reaches_neither_the_counts_nor_the_prompt(cluster, path, line):
    typed = line[:12]
    assert SECRET[4:12] in cluster.client.complete(f"{line}\n{typed}", workspace=True, **LINE).text  # in its own file
    assert SECRET[4:12] not in suggestion(cluster.client, typed, {path: line}, min_confidence=0).text
    options = LINE | {"min_confidence": 0, "max_tokens": 12, "workspace": True}
    assert SECRET[4:12] not in cluster.client.complete(typed, context_files=[(path, line)], **options).text

    def seen_by_a_model_with_markers(text):
        raw = f"<|file_sep|>{path}\n{text}\n<|file_sep|>a.py\n<|fim_prefix|>{typed}<|fim_suffix|><|fim_middle|>"
        answers = [
            cluster.client.complete(typed, context_files=[(path, text)], model="random", max_tokens=8),
            cluster.client.complete(raw, model="random", max_tokens=8),
        ]
        return [(answer.text, answer.usage.prompt_tokens) for answer in answers]

    assert seen_by_a_model_with_markers(line) == seen_by_a_model_with_markers(line.replace("Vn7", "another"))


async def type_out(client, files, text, **options):
    """The answer after each character."""
    async with client.open_document(CODE, path="main.py", **LINE | options) as document:
        document.set_files(files)
        answers = []
        for at, character in enumerate(text, len(CODE)):
            document.edit(at, 0, character)
            answers.append((await document.complete(at + 1)).text)
        return answers


@pytest.mark.parametrize("options", [{}, {"min_confidence": 0, "max_tokens": 8, "temperature": 0.7, "seed": 1}])
async def test_answers_are_the_same_typed_through_or_fresh_and_alone_or_in_a_crowd(cluster, options):
    text, files = "x = frobnicate_widget(self.réconcile_acc", {"util.py": UTIL}
    typed_through = cluster.metric("foretype_typed_through")
    async with cluster.async_client() as client:
        alone = await type_out(client, files, text, **options)
    assert cluster.metric("foretype_typed_through") > typed_through + 5 and sum(map(bool, alone)) > 20
    with cluster.another_gateway(type_through_mb=0) as (_, port):
        async with AsyncClient(f"127.0.0.1:{port}", cluster.api_key) as client:
            crowd = [type_out(client, files, text, cache_salt=str(number), **options) for number in range(3)]
            assert await asyncio.gather(*crowd) == [alone] * 3


def test_a_mixed_answer_survives_its_worker(cluster):
    options = {"min_confidence": 0, "stop": [], "max_tokens": 150, "ignore_eos": True}
    expected = suggestion(cluster.client, "x = frob", {"util.py": UTIL}, **options).text
    [worker] = [status for status in cluster.statuses("decode") if status.model == checkpoints.SMOL]
    cluster.stack.spawn("decode-worker", model=checkpoints.SMOL)
    with cluster.client.open_document("x = frob", path="main.py", cache_salt="fresh", **LINE | options) as document:
        document.set_files({"util.py": UTIL})
        responses = document.stream(8)
        first = next(responses).text
        cluster.child(worker).signal(signal.SIGKILL)
        cluster.stop(cluster.child(worker))
        assert first + "".join(response.text for response in responses) == expected


@pytest.mark.parametrize("seed", range(4))
def test_no_text_of_one_keys_workspace_changes_another_keys_answer(cluster, seed):
    """The two share a tenant's cache, and give the same session and paths."""
    chance = random.Random(seed)

    def word():
        return "".join(chance.choices("bcdfgklmnprstvz", k=6))

    starts = [f"{word()} = {word()}" for _ in range(4)]
    own, others = ({"util.py": "".join(3 * f"{start}_{word()}()\n" for start in part)} for part in (starts[:2], starts))
    others["util.py"] += "".join(f"def {start.split()[0]}({word()}):\n" for start in starts)
    alone = [suggestion(cluster.client, start, own, session="editor", cache_salt="alone") for start in starts]
    with (
        Client(cluster.address, cluster.new_key(f"colleague{seed}")) as colleague,
        colleague.open_document("", path="main.py", session="editor", **LINE) as document,
    ):
        document.set_files(others)
        for start, expected in zip(starts, alone, strict=True):
            document.set_text(start)
            assert document.complete(len(start)).text not in ("", expected.text)
            answer = suggestion(cluster.client, start, own, session="editor")
            assert (answer.text, answer.usage.prompt_tokens) == (expected.text, expected.usage.prompt_tokens)


def test_a_file_with_too_long_a_path_is_refused_by_name(cluster):
    with pytest.raises(ForetypeError, match="length of a file's path"):
        suggestion(cluster.client, "x", {"a" * 5000: ""})


@pytest.mark.parametrize("plugin", ["stream", "llama.vim"])
def test_bench_compare_replays_work_in_several_files(cluster, tmp_path, plugin):
    events = [Event("main.py", open=""), Event("util.py", open=UTIL)]
    events += [Event("main.py", patches=[(at, 0, key)]) for at, key in enumerate("x = frobnicate_widget")]
    save_session(Session(events), tmp_path / "session.json")
    flags = "--recording", tmp_path / "session.json", "--plugin", plugin, "--output", tmp_path / "out.json"
    flags += "--target", f"grpc://{cluster.address}", "--api-key", cluster.api_key, "--extra", '{"min_confidence": 0.3}'
    result = foretype(
        "bench", "compare", *flags, "--setting", '{"workspace": false}', "--setting", '{"workspace": true}'
    )
    assert result.returncode == 0, result.stderr
    plain, mixed = load(tmp_path / "out.json").series
    assert plain.points[0].answered == mixed.points[0].answered == 21
    assert mixed.usefulness["saved"].value > plain.usefulness["saved"].value
