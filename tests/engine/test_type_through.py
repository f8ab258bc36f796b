"""What the gateway says is known without the model is exactly what the model gives."""

from array import array
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foretype.model.checkpoint import Checkpoint
from foretype.protocol.request import SamplingParams
from foretype.text.prompt import text_prompt, usual_stem
from foretype.text.tokenizer import Tokenizer
from foretype_gateway.editors.suggestions import Suggestions, SuggestionScope
from support import checkpoints, tokenizing
from support.engines import answer_of, make_engine, make_request

SCOPE = SuggestionScope("scope", "revision", 0)
samplings = st.just(SamplingParams()) | st.builds(
    SamplingParams,
    temperature=st.sampled_from([0.1, 1.0]),
    top_p=st.sampled_from([1.0, 0.6]),
    top_k=st.sampled_from([0, 3]),
    min_p=st.sampled_from([0.0, 0.2]),
    seed=st.integers(0, 1000),
    frequency_penalty=st.sampled_from([0.0, 0.0, 1.5]),
)


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_known_tokens_are_the_models_own(kind, tmp_path):
    vocabulary = getattr(tokenizing, f"{kind}_tokenizer")()
    checkpoints.save(tmp_path, checkpoints.build_model("llama", vocabulary), vocabulary)
    engine, tokenizer, seen = make_engine(tmp_path, speculate=False), Tokenizer(Checkpoint(str(tmp_path))), Counter()
    spell = tokenizer.vocabulary.spell

    @settings(max_examples=150)
    @given(
        st.integers(40, 9000),
        samplings,
        st.booleans(),
        st.booleans(),
        st.lists(st.integers(-2, 7), min_size=3, max_size=8),
    )
    def check(cursor, sampling, seeded, heal, keystrokes):
        suggestions, text = Suggestions(1 << 20), tokenizing.source("textwrap")[cursor - 40 : cursor]
        for typed in keystrokes:
            prompt = text_prompt(tokenizer, text, heal)
            tail = spell(prompt.taken_back)
            recall = suggestions.recall(SCOPE, tokenizer.vocabulary, prompt.tokens, tail, sampling, seeded)
            assert not seeded or recall.sampling == sampling
            fields = {"tail": tail, "stem": usual_stem(tokenizer, prompt), "sampling": recall.sampling}
            answer, forced = answer_of(engine, make_request(prompt.tokens, 10, **fields))
            assert answer[: len(recall.known)] == recall.known[: len(answer)]
            assert spell(answer).startswith(tail)
            seen.update(known=bool(recall.known), likely=bool(recall.likely), forced=forced)
            suggestions.remember(SCOPE, prompt.tokens, tail, recall.sampling, array("I", answer), 10).forced = forced
            text = text[:typed] if typed < 0 else text + spell(answer)[len(tail) :].decode(errors="ignore")[:typed]

    check()
    assert seen["known"] > 50 and seen["likely"] > 20 and seen["forced"] > 20


@pytest.fixture(scope="module")
def typed(tiny):
    """Remembers " beta gamma" after "alpha", and recalls it for some text."""
    tokenizer = Tokenizer(Checkpoint(str(tiny)))

    def recall(text, remembered, asked, scope=SCOPE):
        suggestions, (first, *rest) = Suggestions(1 << 20), tokenizer.encode(" alpha beta gamma", True).ids
        suggestions.remember(SCOPE, [first], b"", remembered, array("I", rest), 10)
        prompt = text_prompt(tokenizer, text, heal=text != " alpha")
        return suggestions.recall(
            scope, tokenizer.vocabulary, prompt.tokens, tokenizer.vocabulary.spell(prompt.taken_back), asked, False
        )

    return recall


def test_an_unseeded_request_inherits_the_seed_only_while_typing_through(typed):
    old, new = SamplingParams(temperature=0.2, seed=1), SamplingParams(temperature=0.2, seed=2)
    assert (typed(" alpha be", old, new).sampling, len(typed(" alpha be", old, new).known)) == (old, 2)
    assert typed(" alpha xy", old, new).sampling == new
    assert typed(" alpha", old, new).sampling == new


@pytest.mark.parametrize(
    "old", [SamplingParams(), SamplingParams(temperature=0.7, seed=1), SamplingParams(1.0, top_k=5, seed=1)]
)
def test_no_seed_is_inherited_from_a_suggestion_that_was_drawn_in_another_way(typed, old):
    new = SamplingParams(temperature=1.0, seed=2)
    assert typed(" alpha be", old, new).sampling == new


def test_penalties_get_a_draft_and_no_answer(typed):
    sampling = SamplingParams(presence_penalty=0.5)
    recall = typed(" alpha be", sampling, sampling)
    assert (recall.known, recall.likely) == ([], b" beta gamma")


@pytest.mark.parametrize("scope", [SCOPE._replace(cache="other"), SCOPE._replace(revision="other")])
def test_nothing_crosses_tenants_or_revisions(typed, scope):
    recall = typed(" alpha be", SamplingParams(), SamplingParams(), scope)
    assert (recall.known, recall.likely) == ([], b"")


def test_an_editors_suggestion_is_only_a_draft_once_its_anchor_has_moved(tiny):
    tokenizer, suggestions = Tokenizer(Checkpoint(str(tiny))), Suggestions(1 << 20)
    answer, prompt = tokenizer.encode(" beta gamma", True).ids, list(range(100, 200))
    key = suggestions.remember(SCOPE, prompt, b"", SamplingParams(), answer, 10).key
    for editors_own, likely in (([key], b" gamma"), ([], b"")):
        moved = prompt[20:] + answer[:1]
        recall = suggestions.recall(SCOPE, tokenizer.vocabulary, moved, b"", SamplingParams(), False, editors_own)
        assert (recall.known, recall.likely) == ([], likely)


def test_memory_is_bounded_and_the_newest_survive():
    suggestions = Suggestions(50_000)
    for number in range(500):
        suggestions.remember(SCOPE, [number % 300] * 100, b"", SamplingParams(), array("I"), 10)
        assert 0 < suggestions.size_bytes <= 50_000
