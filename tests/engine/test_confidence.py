"""Where `min_confidence` cuts an answer: against transformers, in any batch, and when typed through."""

import math
import re
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from foretype.kernels.prefixes import MOST_PREFIX_BYTES, PrefixIndex
from foretype.model.checkpoint import Checkpoint
from foretype.protocol.request import SamplingParams, StopConditions
from foretype.text.tokenizer import Tokenizer
from foretype.text.transcript import Transcript
from foretype.text.trimmer import fit_at
from foretype_gateway.editors.suggestions import Suggestions, SuggestionScope
from support import checkpoints, tokenizing
from support.devices import DEVICE, GPUS, TRITON
from support.engines import make_engine, make_request, run_to_end, text_request

CONFIDENCE = 0.1
TEXTS = [tokenizing.source("textwrap")[cursor - 40 : cursor] for cursor in range(500, 9000, 211)]


@pytest.fixture(scope="module")
def ask(opinionated):
    tokenizer = Tokenizer(Checkpoint(str(opinionated)))

    def request(text, **fields):
        return text_request(tokenizer, text, StopConditions(12, 400, fit=fit_at(text, "", CONFIDENCE)), **fields)

    return request


@given(st.lists(st.lists(st.sampled_from([b"\0", b"a", b"b", b"a" * 30]), max_size=4).map(b"".join), min_size=1))
def test_the_index_finds_the_tokens_that_begin_alike(pieces):
    index = PrefixIndex(pieces)
    for token, piece in enumerate(pieces):
        found = [sorted(index.order[low:high]) for low, high in index.bounds[slice(*index.first[token : token + 2])]]
        prefixes = [piece[: length + 1] for length in range(min(len(piece), MOST_PREFIX_BYTES))]
        assert found == [[other for other, its in enumerate(pieces) if its.startswith(each)] for each in prefixes]


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=TRITON)])
def test_decoding_stops_at_the_token_that_transformers_finds_too_unlikely(opinionated, ask, kind):
    device = DEVICE if kind == "cuda" else "cpu"
    engine = make_engine(opinionated, kind=kind, device=device, precision="exact", max_running=4, step_tokens=32)
    oracle, vocabulary, cut = checkpoints.load_oracle(opinionated), engine.vocabulary, 0
    texts = TEXTS if kind == "cpu" or GPUS else TEXTS[:2]
    for text, sequence in zip(texts, run_to_end(engine, *map(ask, texts)), strict=True):
        request, answer = sequence.request, list(sequence.path)
        rows = torch.from_numpy(checkpoints.oracle_logits(oracle, sequence.tokens)).softmax(-1)
        probabilities, rest = [], request.tail
        for row, token in zip(rows[len(request.prompt) - 1 :], answer, strict=False):
            piece = vocabulary.pieces[token]
            rivals = vocabulary.starting_with(rest) if rest else slice(None)
            probabilities.append(1 if len(piece) < len(rest) else float(row[token] / row[rivals].sum()))
            rest = rest[len(piece) :]
        assert list(map(math.exp, sequence.transcript.logprobs)) == pytest.approx(probabilities, abs=2e-3)
        assert math.prod(probabilities[:-1]) >= CONFIDENCE - 1e-3

        whole, shown = vocabulary.spell(answer)[len(request.tail) :], bytes(sequence.transcript.text)
        assert whole.startswith(shown) and not re.fullmatch(rb"\w\w", whole[len(shown) - 1 : len(shown) + 1]), text
        if math.prod(probabilities) < CONFIDENCE:
            assert len(shown) <= max(len(whole) - len(vocabulary.pieces[answer[-1]]), 0)
            cut += 1
    assert cut > len(texts) // 3


@pytest.mark.parametrize("overlap", [False, True])
def test_the_cut_is_the_same_in_any_batch_and_after_a_move(opinionated, ask, overlap):
    def outcome(sequence):
        return sequence.path, sequence.transcript.logprobs, sequence.transcript.text

    plain = make_engine(opinionated, speculate=False, prefix_cache=False)
    alone = [run_to_end(plain, ask(text))[0] for text in TEXTS]
    assert sum(bool(sequence.transcript.text) for sequence in alone) > 10

    busy = make_engine(opinionated, blocks=12, overlap=overlap)
    others = [make_request([5, 6, 7], sampling=SamplingParams(1.0), logprobs=2), make_request([8, 9])]
    drafted = [ask(text, draft=[*each.path, 5, 6]) for text, each in zip(TEXTS, alone, strict=True)]
    assert list(map(outcome, run_to_end(busy, *others, *drafted)[2:])) == list(map(outcome, alone))
    assert busy.counters["accepted_tokens"]

    for sequence in (each for each in alone if each.transcript.count > 1):
        moved = sequence.request.continued(list(sequence.path[:-1]), sequence.transcript.logprobs[:-1])
        assert outcome(run_to_end(plain, moved)[0]) == outcome(sequence)


def test_a_typed_through_answer_is_the_fresh_one(opinionated, ask):
    engine, scope, seen = make_engine(opinionated), SuggestionScope("scope", "revision", 0), Counter()
    for text in TEXTS:
        suggestions = Suggestions(1 << 20)
        for _ in range(8):
            request, outputs = ask(text), []
            [fresh] = run_to_end(engine, request, outputs=outputs)
            match = suggestions.recall(scope, engine.vocabulary, request.prompt, request.tail, request.sampling, False)
            typed = Transcript(engine.vocabulary, request.ending, request.tail)
            for token, logprob in zip(match.known, match.logprobs, strict=True):
                if not typed.finish:
                    typed.push(token, logprob)
            assert typed.logprobs == fresh.transcript.logprobs[: typed.total]
            if typed.finish:
                assert typed.text == fresh.transcript.text
            seen.update(whole=bool(typed.finish), part=bool(typed.total and not typed.finish))

            logprobs = [logprob for output in outputs for logprob in output.logprobs]
            kept = suggestions.remember(scope, request.prompt, request.tail, request.sampling, fresh.path, 12, logprobs)
            kept.forced = outputs[0].forced
            text += engine.vocabulary.spell(fresh.path)[len(request.tail) :].decode(errors="ignore")[:1]
    assert seen["whole"] > 10 and seen["part"] > 10
