"""A time to aim for, on a real cluster whose steps take 20 ms. A millisecond holds no step; a minute is enough."""

import itertools
import os
import signal
from contextlib import contextmanager

import pytest

from foretype.protocol.names import Role
from support.cluster import eventually
from support.deployment import ROOT
from support.streams import slow_cluster

SOURCE = (ROOT / "LICENSE").read_text()
SHORT = {"max_tokens": 3, "ignore_eos": True}
_salts = map(str, itertools.count())


@pytest.fixture(scope="module")
def cluster(tiny):
    with slow_cluster(tiny, decode=1, lease_s=10, answer_within_ms=None) as cluster:
        yield cluster


@contextmanager
def paused(child):
    os.kill(child.process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(child.process.pid, signal.SIGCONT)


def background_tokens(cluster):
    return cluster.metric('foretype_usage_tokens_total{key="anonymous",kind="background"')


def test_a_cut_is_reported_and_the_whole_window_follows_with_its_usual_answer(cluster):
    fields = {"suffix": SOURCE[3000:3600], "cache_salt": next(_salts), **SHORT}
    counted, replies = background_tokens(cluster), []

    def is_whole():
        replies.append(cluster.post(SOURCE[:3000], answer_within_ms=1, **fields))
        return not replies[-1].json["usage"]["prompt_tokens_details"]["cut_for_time_tokens"]

    eventually(is_whole)
    first, last = replies[0].json["usage"], replies[-1].json["usage"]
    cut = first["prompt_tokens_details"]["cut_for_time_tokens"]
    assert cut == first["prompt_tokens_details"]["omitted_tokens"] == last["prompt_tokens"] - first["prompt_tokens"]
    assert last["prompt_tokens_details"]["cached_tokens"] > last["prompt_tokens"] - 10
    assert cluster.post(SOURCE[:3000], **fields | {"cache_salt": next(_salts)}).text.startswith(replies[-1].text)

    assert cluster.logged(request_id=replies[0].headers["X-Request-Id"], cut_for_time_tokens=cut, answer="late")
    late, in_time = (
        cluster.metric(f'foretype_timed_requests_total{{answer="{answer}",model="tiny",window="cut"')
        for answer in ("late", "in_time")
    )
    assert late and late + in_time >= len(replies) - 1  # the gateway repeats an answer in about a millisecond
    assert cluster.metric('foretype_tokens_total{kind="cut_for_time"') >= cut
    assert cut < background_tokens(cluster) - counted <= last["prompt_tokens"]


def test_an_answer_ends_at_a_word_when_its_time_is_up(cluster):
    fields = {"max_tokens": 2000, "ignore_eos": True}
    early = cluster.client.complete("def ", answer_within_ms=100, **fields)
    assert early.text and early.finish_reason == "length" and early.usage.completion_tokens < 2000
    longer = cluster.client.complete("def ", **fields | {"max_tokens": early.usage.completion_tokens + 1})
    assert longer.text.startswith(early.text) and longer.token_ids[: len(early.token_ids)] == early.token_ids


def test_it_is_on_where_the_client_is_plainly_an_editor(cluster):
    def aim(reply_id):
        return eventually(lambda: cluster.logged(request_id=reply_id))[0].get("answer_within_ms")

    with cluster.client.open_document("def ", **SHORT) as document:
        assert aim(document.complete(4).request_id) == 250
        document.set_options(ranked=True, n=2)
        assert aim(document.complete(4).request_id) == 250
    for path, fields, expected in (
        ("/v1/completions", {"segments": {"prefix": "def "}}, 250),
        ("/infill", {"input_prefix": "def ", "t_max_prompt_ms": 500}, 500),
        ("/infill", {"input_prefix": "def "}, None),
        ("/v1/completions", {"prompt": "def ", "suffix": ""}, None),
    ):
        assert aim(cluster.request(path, fields | SHORT).headers["X-Request-Id"]) == expected


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
def test_a_streams_window_is_the_excerpt_that_was_served(cluster, line_ending):
    text = ("é🌶\n" + SOURCE).replace("\n", line_ending)
    cursor = text.index("Redistribution. You") + 5
    options = {"answer_within_ms": 1, "workspace": False, "cache_salt": next(_salts)}
    with cluster.client.open_document(text, **options, **SHORT) as document:
        answer = document.complete(cursor)
    window = answer.window
    assert answer.usage.cut_for_time_tokens and 160 <= cursor - window.start < 400 and window.end - cursor >= 60
    fields = {"suffix": text[cursor : window.end], "middle_lines": window.middle_lines, "anchoring": False}
    again = cluster.client.complete(text[window.start : cursor], **fields, **SHORT)
    assert again.usage.prompt_tokens == answer.usage.prompt_tokens and again.text.startswith(answer.text)


@pytest.mark.parametrize("cursor", [None, 9000])
def test_opening_a_document_or_arriving_somewhere_starts_the_work(cluster, cursor):
    counted = background_tokens(cluster)
    with cluster.client.open_document(SOURCE, answer_within_ms=60_000, cache_salt=next(_salts), **SHORT) as document:
        if cursor:
            document.move_to(cursor)
        eventually(lambda: background_tokens(cluster) > counted)
        cluster.assert_clean()
        assert document.complete(cursor or 2000).usage.cached_tokens > 500


def test_closing_a_document_drops_its_work(cluster):
    options = {"characters_before": 9000, "cache_salt": next(_salts), "answer_within_ms": 60_000}
    counted = background_tokens(cluster)
    [prefill] = map(cluster.child, cluster.statuses(Role.PREFILL))
    with paused(prefill), cluster.client.open_document(SOURCE, **options) as document:
        document.move_to(9000)
        eventually(lambda: cluster.statuses(Role.GATEWAY)[0].running)
        document.close()
        eventually(lambda: not cluster.statuses(Role.GATEWAY)[0].running)
    cluster.assert_clean()
    assert background_tokens(cluster) == counted
