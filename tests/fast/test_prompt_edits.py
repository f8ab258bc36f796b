"""A prompt's way from a gateway, through the scheduler, to a worker."""

import random

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretype.protocol import messages
from foretype.protocol.messages import Request
from foretype.protocol.prompts import MissingPrompt, ReceivedPrompts, SentPrompts, decode_queued, for_scheduler
from support.messages import make_request

WINDOW = random.Random(0).choices(range(150_000), k=3500)
tokens = st.lists(st.sampled_from([1, 2, 200, 40_000, 150_000]), max_size=40)


def queued(prompt, **fields):
    return decode_queued(messages.encode(for_scheduler(make_request(prompt, **fields))))


@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from("xy"), st.integers(0, 300), st.integers(0, 60), tokens)),
    st.sampled_from([0, 700, 1 << 20]),
)
def test_a_worker_gets_exactly_the_prompt_whatever_was_edited_or_forgotten(edits, limit_bytes):
    sent, workers = SentPrompts(limit_bytes), {"x": ReceivedPrompts(), "y": ReceivedPrompts()}
    prompts = {"a": [1] * 200, "b": WINDOW[:200]}
    for editor, worker, at, removed, inserted in edits:
        prompts[editor][at : at + removed] = inserted
        request = queued(prompts[editor], editor=editor)
        assert workers[worker].apply(request.attempt, sent.edit_for(worker, request)) == prompts[editor]


def test_a_keystroke_between_a_prefix_and_a_suffix_sends_only_itself():
    sent = SentPrompts()
    assert len(sent.edit_for("worker", queued(WINDOW, editor="e")).new) > 3 * len(WINDOW)
    assert len(sent.edit_for("worker", queued([*WINDOW[:2800], 7, 8, *WINDOW[2801:]], editor="e")).new) < 80


def test_a_lost_edit_is_noticed_and_never_gives_another_prompt():
    sent, worker = SentPrompts(), ReceivedPrompts()
    first, lost, third = (queued([*WINDOW, token], editor="e") for token in range(3))
    edits = [sent.edit_for("worker", request) for request in (first, lost, third)]
    worker.apply(first.attempt, edits[0])
    with pytest.raises(MissingPrompt):
        worker.apply(third.attempt, edits[2])


@pytest.mark.parametrize("junk", ["text", ["a"], {"a": 1}, 5])
def test_an_entry_that_holds_no_token_ids_gives_an_empty_prompt(junk):
    request = msgspec.structs.replace(queued([1]), prompt=msgspec.Raw(msgspec.msgpack.encode(junk)))
    assert ReceivedPrompts().apply(request.attempt, SentPrompts().edit_for("worker", request)) == []


def test_a_queued_request_reads_as_a_plain_one():
    request = make_request(WINDOW)
    assert msgspec.msgpack.decode(messages.encode(for_scheduler(request)), type=Request) == request


def test_hashes_agree_as_far_as_the_blocks_do_and_only_within_a_tenant():
    hashes = queued(WINDOW).prefix_hashes
    edited = queued([*WINDOW[:100], 5, *WINDOW[101:]]).prefix_hashes
    assert len(hashes) == 3500 // 32 and [a == b for a, b in zip(hashes, edited, strict=True)].count(True) == 3
    assert not set(hashes) & {
        *queued(WINDOW, tenant="other").prefix_hashes,
        *queued(WINDOW, cache_salt="s").prefix_hashes,
    }
