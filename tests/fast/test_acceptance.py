"""Acceptance as it is inferred from prompts, and as it is counted."""

from types import SimpleNamespace

import msgspec
import pytest

from foretype.keys.file import ApiKey
from foretype.protocol.messages import Report
from foretype.protocol.request import Outcome
from foretype_gateway import metrics
from foretype_gateway.acceptance import MOST_LABEL_SETS, MOST_REVISIONS, AcceptanceLedger, Served
from foretype_gateway.editors.uptake import remember, review
from foretype_gateway.peers import Peers
from foretype_gateway.usage import OTHERS, UsageMetrics

TOP = "import os\n" * 9 + "def main():\n    "


def verdicts(*exchanges, prefetches=False):
    """Each exchange is what follows TOP in a prompt, and its suggestion. They are numbered from 0."""
    pending, found = (), {}
    for number, (typed, suggestion) in enumerate(exchanges):
        judged, pending, is_prefetch = review(pending, (TOP + typed)[-90:], prefetches)  # a window that slides
        found |= {int(request_id): characters for request_id, characters in judged}
        pending = remember(pending, str(number), (TOP + typed)[-90:], suggestion, is_prefetch)
    assert not any(word in msgspec.msgpack.encode(pending) for word in (b"main", b"print"))
    return found


@pytest.mark.parametrize(
    ("next_prompt", "characters"),
    [("print(x)\n    go()", 15), ("print(x)", 6), ("print(x) # and", 6), ("pri", 0), ("p", 0), ("print(y)", 0)],
)
def test_the_next_prompt_tells_how_much_was_taken(next_prompt, characters):
    assert verdicts(("pr", "int(x)\n    go()"), (next_prompt, "")) == {0: characters}


def test_what_is_empty_asked_twice_or_one_character_long_is_never_accepted():
    assert verdicts(("pr", " \n"), ("pr \n", "")) == {}
    assert verdicts(("pr", "int"), ("pr", "int"), ("print", "")) == {0: 3}
    assert verdicts(("prin", "t"), ("print", "")) == {0: 0}


def test_a_prefetch_is_not_an_acceptance():
    shown_and_prefetched = ("pr", "int("), ("print(", "a_long_name, and_another_long_one)")
    assert verdicts(*shown_and_prefetched, prefetches=True) == {}
    assert verdicts(*shown_and_prefetched, ("pro", ""), prefetches=True) == {0: 0}
    assert verdicts(*shown_and_prefetched, ("print(z", ""), prefetches=True) == {0: 4, 1: 0}
    assert verdicts(*shown_and_prefetched, ("print(a_long_name, and_another_long_one)", ""), prefetches=True) == {0: 4}


@pytest.fixture
def ledger():
    return AcceptanceLedger(SimpleNamespace(name="gateway-0123456789"), Peers("gateway-0123456789"), UsageMetrics(1))


def counts(ledger):
    return {row.source: (row.shown, row.accepted, row.dismissed, row.characters) for row in ledger.status()}


def test_a_suggestion_counts_once_and_its_characters_add_up_to_its_length(ledger):
    ledger.remember("id", Served("model", ["revision"], ApiKey("red", "key"), "editor", [10, 20]))
    ledger.report(Report("id", "blue", Outcome.ACCEPTED))
    ledger.report(Report("id", "red", Outcome.ACCEPTED, index=2))
    ledger.report(Report("unknown", "red", Outcome.ACCEPTED))
    assert counts(ledger) == {}
    for characters in (4, 4, 7, 2):
        ledger.report(Report("id", "red", Outcome.ACCEPTED, 0, characters))
    ledger.report(Report("id", "red", Outcome.DISMISSED))
    assert counts(ledger) == {"reported": (1, 1, 0, 7)}
    ledger.report(Report("id", "red", Outcome.ACCEPTED, 0, 999))
    assert counts(ledger) == {"reported": (1, 1, 0, 10)}


def test_nothing_is_inferred_for_an_editor_that_reports(ledger):
    for request_id, editor in (("a", "talks"), ("b", "talks"), ("c", "silent")):
        ledger.remember(request_id, Served("model", ["revision"], ApiKey("red", "key"), editor, [10]))
    ledger.report(Report("a", "red", Outcome.SHOWN))
    for request_id in "abc":
        ledger.report(Report(request_id, "red", Outcome.DISMISSED, is_inferred=True))
    assert counts(ledger) == {"reported": (1, 0, 0, 0), "inferred": (1, 0, 1, 0)}


def test_labels_are_bounded_and_no_count_is_lost(ledger):
    for tenant in map(str, range(2 * MOST_LABEL_SETS)):
        ledger.remember(tenant, Served("model", ["revision"], ApiKey(tenant, "key"), tenant, [1]))
        ledger.report(Report(tenant, tenant, Outcome.SHOWN))
    rows = ledger.status()
    assert len(rows) < 10 and sum(row.shown for row in rows) == 2 * MOST_LABEL_SETS
    assert len(ledger._counts) == MOST_LABEL_SETS + 1 and rows[0].tenant == OTHERS


def test_only_a_models_latest_revisions_are_kept(ledger):
    for revision in map(str, range(100)):
        ledger.remember(revision, Served("retrained", [revision], ApiKey("red", "key"), "editor", [1]))
        ledger.report(Report(revision, "red", Outcome.ACCEPTED))
    latest = set(map(str, range(100 - MOST_REVISIONS, 100)))
    assert {row.revision for row in ledger.status()} == latest
    for counter in (metrics.SUGGESTIONS, metrics.ACCEPTED_CHARACTERS):
        series = [sample.labels for sample in counter.collect()[0].samples]
        assert {labels["revision"] for labels in series if labels["model"] == "retrained"} == latest
