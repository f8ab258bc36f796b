"""The spelling of a healed tail, and the scoring of a prompt, against transformers."""

import random

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from foretype.model.checkpoint import Checkpoint
from foretype.protocol.request import Priority, SamplingParams, StopConditions
from foretype.text.tokenizer import Tokenizer
from foretype.text.vocabulary import is_indentation
from support import checkpoints, tokenizing
from support.engines import add, answer_of, generate, make_engine, make_request, outputs_of, step, text_request

cursors = st.integers(60, 9000)


@pytest.fixture(scope="module")
def healed(tiny):
    """A request for the text before a cursor in a real file."""
    tokenizer = Tokenizer(Checkpoint(str(tiny)))

    def request(cursor, **fields):
        text = tokenizing.source("textwrap")[cursor - 60 : cursor]
        return text_request(tokenizer, text, **{"ending": StopConditions(4, room=400)} | fields)

    return request


def log_probabilities(oracle, tokens):
    return torch.from_numpy(checkpoints.oracle_logits(oracle, tokens)).log_softmax(-1).numpy()


def test_a_forced_spelling_is_at_least_as_likely_as_any_that_follows_the_tokenizers(tiny, healed):
    engine, oracle, forced_ones = make_engine(tiny, precision="exact"), checkpoints.load_oracle(tiny), []
    vocabulary = engine.vocabulary

    @settings(max_examples=60)
    @example(589)
    @given(cursors)
    def check(cursor):
        request = healed(cursor)
        answer, forced = answer_of(engine, request)
        assert vocabulary.spell(answer).startswith(request.tail)
        length = next(n for n in range(len(answer) + 1) if len(vocabulary.spell(answer[:n])) >= len(request.tail))
        if not forced:
            return checkpoints.assert_greedy(oracle, request.prompt + answer[:1], answer[1:])
        forced_ones.append(cursor)
        rows = log_probabilities(oracle, request.prompt + answer[:length])[len(request.prompt) - 1 :]
        chosen, of_the_stem = sum(rows[index, token] for index, token in enumerate(answer[:length])), 0
        rows = log_probabilities(oracle, request.prompt + request.stem)[len(request.prompt) - 1 :]
        for index, row in enumerate(rows):
            rest = request.tail[len(vocabulary.spell(request.stem[:index])) :]
            covering = vocabulary.starting_with(rest)
            if is_indentation(request.tail):  # which is deepened by 8 at most
                covering = [
                    token for token in covering if not vocabulary.pieces[token].startswith(rest + rest[-1:] * 9)
                ]
            assert chosen >= of_the_stem + max(row[covering], default=-np.inf) - 1e-3
            of_the_stem += row[request.stem[index]] if index < len(request.stem) else 0

    check()
    assert len(forced_ones) > 15


@pytest.mark.parametrize(("kind", "overlap"), [("cpu", False), ("cpu", True), ("reference", False)])
def test_a_spelling_does_not_depend_on_drafts_the_batch_or_preemption(tiny, healed, kind, overlap):
    alone = make_engine(tiny, kind=kind, speculate=False, prefix_cache=False)
    crowded = make_engine(tiny, kind=kind, overlap=overlap, blocks=5, step_tokens=9, max_running=4)
    crowded.step_timer.step_s, crowded.step_timer.token_s = 1.0, 1e-6
    samplings = st.just(SamplingParams()) | st.builds(
        SamplingParams, temperature=st.sampled_from([0.1, 1.0]), seed=st.integers(0, 9)
    )

    @settings(max_examples=40 if kind == "cpu" else 6)
    @given(st.lists(st.tuples(cursors, samplings, st.sampled_from(Priority)), min_size=3, max_size=6))
    def check(asks):
        expected = [generate(alone, healed(cursor, sampling=sampling))[0] for cursor, sampling, _ in asks]
        requests = [healed(cursor, sampling=sampling, priority=priority) for cursor, sampling, priority in asks]
        assert generate(crowded, *requests) == expected

    check()
    assert crowded.counters["accepted_tokens"]


def scored_tokens(outputs):
    return [pair for output in outputs for pair in zip(output.tokens, output.logprobs, strict=True)]


def test_a_step_that_went_on_from_the_wrong_spelling_is_ignored_and_its_kv_computed_again(tiny):
    alone, ahead = make_engine(tiny, speculate=False), make_engine(tiny, overlap=True)
    ahead.step_timer.step_s, ahead.step_timer.token_s = 1.0, 1e-6
    words = [token for token, piece in enumerate(alone.vocabulary.pieces) if len(piece) > 2 and piece[1:].isalpha()]
    chance, ignored = random.Random(0), 0
    for seed in range(200):
        # Tails of several long tokens, where the model's own way and the tokenizer's spelling part.
        spelling = chance.choices(words, k=chance.choice([1, 2, 3, 3, 3]))
        fields = {"tail": alone.vocabulary.spell(spelling), "stem": spelling[:-1]}
        # When hot, the model may take this unlikely letter, and lose to the drafted spelling at once.
        letter = alone.vocabulary.pieces.index(alone.vocabulary.pieces[spelling[len(spelling) // 2]][:1])
        sampling = SamplingParams(
            chance.choice([0, 100]), seed=seed, repetition_penalty=1.3, logit_bias=((letter, -50),)
        )
        request = make_request(chance.choices(words, k=3), 6, sampling=sampling, logprobs=0, **fields)
        add(ahead, request)
        steps, outputs = [], []
        while ahead.batcher.sequences or ahead.in_flight:
            steps.append(step(ahead, outputs))
        parts = [each.parts[0] for each in steps if each and each.parts]
        ignored += any(part.is_void for part in parts[:-1])
        assert scored_tokens(outputs) == scored_tokens(outputs_of(alone, request))
    assert 10 < ignored < 200


def test_a_tail_is_spelled_where_only_the_tokenizers_spelling_fits(tiny, healed):
    engine = make_engine(tiny)
    for cursor in range(1000, 1060):
        request = healed(cursor)
        request.ending = StopConditions(4, room=len(request.stem) + 1)
        assert engine.vocabulary.spell(answer_of(engine, request)[0]).startswith(request.tail)


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("length", [1, 2, 48, 49, 130])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_prompt_is_scored_as_transformers_scores_it_even_if_it_is_cached(tiny, max_tokens, length, overlap):
    engine, prompt = make_engine(tiny, overlap=overlap, precision="exact"), list(range(100, 100 + length))
    [plain] = generate(engine, make_request(prompt, max_tokens))
    outputs = outputs_of(engine, make_request(prompt, max_tokens, logprobs=2, score_prompt=True))
    rows = log_probabilities(checkpoints.load_oracle(tiny), prompt)[:-1]
    scores = outputs[0].prompt_logprobs
    np.testing.assert_allclose([each.value for each in scores], rows[range(length - 1), prompt[1:]], atol=1e-3)
    assert [each.alternatives[0][0] for each in scores] == rows.argmax(1).tolist()
    assert [token for output in outputs for token in output.tokens] == plain


def test_a_bias_cannot_have_a_long_tail_spelled_letter_by_letter(tiny):
    engine = make_engine(tiny)
    pieces = engine.vocabulary.pieces
    dashes = max(
        (token for token, piece in enumerate(pieces) if set(piece) == {ord("-")}), key=lambda t: len(pieces[t])
    )
    tail, sampling = pieces[dashes] * 8, SamplingParams(logit_bias=((pieces.index(b"-"), 100),))
    answer, _ = answer_of(engine, make_request([5], 1, tail=tail, stem=[dashes] * 7, sampling=sampling))
    assert engine.vocabulary.spell(answer).startswith(tail) and engine.counters["steps"] < 30 < len(tail) / 2
