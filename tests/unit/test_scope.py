"""Caches that no count gives away, and only their timing would."""

import pytest

from foretype.engine import planner
from foretype.keys.file import ApiKey
from foretype.keys.scope import Scope
from foretype.model.spec import parse_model
from foretype.protocol.prompts import SentPrompts, for_scheduler
from foretype.text.infill import ContextFile, Infill
from foretype_gateway.models.served_model import ServedModel
from support.engines import generate, make_engine, make_request
from support.prompts import tokenized

ALICE, BOB = (ApiKey("team", "laptop", digest) for digest in (b"a", b"b"))
CAROL, DAVE = (ApiKey("open", "laptop", digest, shares_cache=True) for digest in (b"c", b"d"))
TEXT = "def area(width, height):\n    return width * height\n" * 30


@pytest.mark.parametrize(
    ("first", "second", "is_shared"),
    [
        ((ALICE, ""), (ALICE, ""), True),
        ((ALICE, ""), (BOB, ""), False),
        ((ALICE, "one"), (ALICE, "other"), False),
        ((CAROL, ""), (DAVE, ""), True),
        ((CAROL, "one"), (DAVE, "other"), False),
    ],
)
@pytest.mark.parametrize(
    "given", [TEXT, Infill("x", TEXT), Infill("x", files=[ContextFile("a.py", TEXT)])], ids=["prompt", "suffix", "file"]
)
def test_text_is_tokenized_again_for_each_scope(tiny, monkeypatch, given, first, second, is_shared):
    model = ServedModel(parse_model(str(tiny)), "auto")
    encode, work = model.tokenizer.encode, []
    monkeypatch.setattr(model.tokenizer, "encode", lambda text, *a, **k: work.append(text) or encode(text, *a, **k))
    characters = []
    for key, salt in (first, second):
        work.clear()
        tokenized(model, given, 8, 4096, Scope.of(key, salt))
        characters.append(sum(map(len, work)))
    assert characters[1] < characters[0] / 2 if is_shared else characters[1] == characters[0]


def test_a_word_is_healed_with_no_work_from_another_scope(tiny, monkeypatch):
    engine, find_masks, asked = make_engine(tiny), planner.find_masks, []
    monkeypatch.setattr(planner, "find_masks", lambda *given: asked.append(given[1]) or find_masks(*given))
    for salt in ("alice", "alice", "bob"):
        generate(engine, make_request([5, 6, 7], 1, tail=b"hunter", cache_salt=salt))
    assert asked.count(b"hunter") == 2


def test_a_prompt_is_not_sent_as_a_change_to_another_scopes():
    sent = SentPrompts()
    requests = [make_request(list(range(500)), 1, editor="e", cache_salt=salt) for salt in ("alice", "alice", "bob")]
    assert [bool(sent.edit_for("worker", for_scheduler(request)).base) for request in requests] == [False, True, False]
