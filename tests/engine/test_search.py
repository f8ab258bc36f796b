"""Ranked lists, against an exhaustive search with transformers."""

import math
import re
from codecs import utf_8_decode

import numpy as np
import pytest
import torch

from foretype.kv import as_text, blocks_for
from foretype.model.checkpoint import Checkpoint
from foretype.protocol.request import RankedList, StopConditions
from foretype.text.tokenizer import Tokenizer
from foretype.text.transcript import Transcript
from foretype.text.trimmer import fit_at
from foretype.text.words import gist, is_inside_word
from support import checkpoints, tokenizing
from support.devices import DEVICE, GPUS, TRITON
from support.engines import add, generate, make_engine, make_request, run_to_end, step, text_request

TEXTS = [tokenizing.source("textwrap")[cursor - 40 : cursor] for cursor in range(500, 9000, 331)]
# Healing does not let typed indentation grow without limit, and the exhaustive search has no such rule.
# A long run of dashes has more spellings of about equal probability than the beam is wide, so its list is not exact.
TEXTS = [text for text in TEXTS if not text[-2:].isspace() and not text.endswith("-" * 20)]


@pytest.fixture(scope="module")
def ask(opinionated):
    tokenizer = Tokenizer(Checkpoint(str(opinionated)))

    def request(text, max_tokens, count=5, least=0.0):
        stopping = StopConditions(max_tokens, 400, stops=(b"\n",))
        return text_request(tokenizer, text, stopping, ranked=RankedList(count, least, text))

    return request


def lists_of(engine, *requests):
    outputs = []
    run_to_end(engine, *requests, outputs=outputs)
    by_attempt = {output.attempt: output.ranked for output in outputs}
    return [by_attempt[request.attempt] for request in requests]


def text_of(vocabulary, request, tokens):
    """And whether that is all of it, with no unfinished character left out."""
    spelled = vocabulary.spell(tokens)[len(request.tail) :].partition(b"\n")[0]
    text, size = utf_8_decode(spelled, "replace", False)
    return text, size == len(spelled)


def exhaustive(oracle, vocabulary, request, least):
    """Each whole text that agrees with the tail and is this likely, with its likeliest spelling's probability."""
    tail = request.tail

    def following(path):
        logits = checkpoints.oracle_logits(oracle, [*request.prompt, *path])[-1]
        return torch.from_numpy(logits).double().softmax(-1).numpy()

    spellings, stems, total = [], [((), 1.0)], 0
    # A long tail has too many spellings to try, so stop once all that is left could not move a probability.
    while sum(probability for _, probability in stems) > total * min(least, 1e-3):
        stems.sort(key=lambda pair: pair[1])
        stem, probability = stems.pop()
        rest, row = tail[len(vocabulary.spell(stem)) :], following(stem)
        spellings += [((*stem, token), probability * row[token]) for token in vocabulary.starting_with(rest)]
        stems += [((*stem, token), probability * row[token]) for token in vocabulary.starts_of(rest)]
        total = sum(probability for _, probability in spellings)

    def goes_on(path, more):
        text, is_whole = text_of(vocabulary, request, path)
        return not is_whole or is_inside_word(request.ranked.before + text, more.decode(errors="surrogateescape"))

    found = {}
    paths = [(path, share / total, int(len(vocabulary.spell(path)) > len(tail))) for path, share in spellings]
    for path, probability, count in paths:
        if probability < least:
            continue
        text, is_whole = text_of(vocabulary, request, path)
        row = probability * following(path)
        tokens = np.flatnonzero(row >= least)
        if b"\n" in vocabulary.spell(path)[len(tail) :]:
            tokens = None if is_whole else []
        elif count >= request.ending.max_tokens:
            likeliest = np.argsort(-row)[:20]
            tokens = [token for token in likeliest if goes_on(path, vocabulary.pieces[token])]
            if not goes_on(path, b"0") or row[tokens].sum() < row[likeliest].sum() / 2:
                tokens = None
        if tokens is not None:
            paths += [((*path, token), row[token], count + 1) for token in tokens]
        elif text.strip():
            found[gist(text)] = max(found.get(gist(text), (0, "")), (probability, text))
    return [(text, share) for share, text in sorted(found.values(), reverse=True)]


@pytest.mark.parametrize(
    ("kind", "max_tokens"), [("cpu", 1), ("cpu", 2), ("cpu", 3), pytest.param("cuda", 2, marks=TRITON)]
)
def test_short_lists_are_those_of_an_exhaustive_search(opinionated, ask, kind, max_tokens):
    device = DEVICE if kind == "cuda" else "cpu"
    engine = make_engine(opinionated, kind=kind, device=device, precision="exact", max_running=8, step_tokens=32)
    oracle, vocabulary = checkpoints.load_oracle(opinionated), engine.vocabulary
    requests = [ask(text, max_tokens) for text in (TEXTS if kind == "cpu" or GPUS else TEXTS[:1])]
    for request, ranked in zip(requests, lists_of(engine, *requests), strict=True):
        assert len(ranked) == 5 and all(vocabulary.spell(each.tokens).startswith(request.tail) for each in ranked)
        texts = [text_of(vocabulary, request, each.tokens) for each in ranked]
        assert all(is_whole for _, is_whole in texts)
        entries = {text: each.probability for (text, _), each in zip(texts, ranked, strict=True)}
        expected = dict(exhaustive(oracle, vocabulary, request, ranked[-1].probability / 2)[:5])
        assert list(entries) == list(expected) and entries == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    "options", [{"overlap": True}, {"max_running": 1}, {"blocks": 5}, {"prefix_cache": False}, {"continuous": False}]
)
def test_a_list_does_not_depend_on_the_load_and_disturbs_no_neighbour(opinionated, ask, options):
    alone = make_engine(opinionated)
    expected = [lists_of(alone, ask(text, 6))[0] for text in TEXTS[:6]]
    [answer] = generate(alone, make_request([5, 6, 7], 30))

    engine = make_engine(opinionated, **options)
    neighbour = add(engine, make_request([5, 6, 7], 30))
    assert lists_of(engine, *(ask(text, 6) for text in TEXTS[:6])) == expected
    assert list(neighbour.path) == answer


def test_the_paths_share_the_prompt_and_run_together(opinionated, ask):
    engine = make_engine(opinionated, step_tokens=256)
    request = ask(tokenizing.source("textwrap")[500:900] + " alpha", 6)
    lists_of(engine, request)
    assert engine.counters["prompt_tokens_computed"] == len(request.prompt) > 100
    assert engine.counters["largest_batch"] >= 5 and engine.counters["steps"] <= 12
    assert engine.pool.cached <= blocks_for(len(request.prompt)) + 1  # the paths' blocks are free again
    assert engine.pool.cached_length(request.cache_scope, as_text(request.prompt)) == len(request.prompt)


def test_unlikely_entries_are_left_out(opinionated, ask):
    engine = make_engine(opinionated)
    [whole] = lists_of(engine, ask(TEXTS[0], 2))
    between = math.sqrt(whole[1].probability * whole[2].probability)
    assert [[each.tokens for each in ranked] for ranked in lists_of(engine, ask(TEXTS[0], 2, least=between))] == [
        [each.tokens for each in whole[:2]]
    ]
    assert lists_of(engine, ask(TEXTS[0], 8, least=1.0)) == [[]]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_search_that_is_cancelled_frees_its_branches(opinionated, ask, overlap):
    engine = make_engine(opinionated, overlap=overlap)
    sequence = add(engine, ask(TEXTS[0], 8))
    while not any(branch.table for branch in sequence.branches):
        step(engine)
        engine.batcher.admit()
    engine.batcher.remove(sequence)
    assert engine.pool.in_use == 0
    assert generate(engine, *(make_request([5, number]) for number in range(16)))


@pytest.fixture(scope="module")
def smol():
    """Gives the default model's list as the gateway shows it, and how many rows the model ran for it."""
    tokenizer = Tokenizer(Checkpoint(checkpoints.SMOL))
    engine = make_engine(checkpoints.SMOL, max_running=32)

    def ranked(text, count, max_tokens=4, least=0.0):
        stopping = StopConditions(max_tokens, 450, fit=fit_at(text, "", 0) if least else None)
        request = text_request(tokenizer, text, stopping, ranked=RankedList(count, least, text))
        add(engine, request)
        outputs, rows = [], 0
        while engine.batcher.sequences:
            planned = step(engine, outputs)
            rows += sum(part.count for part in planned.parts) if planned else 0
        entries = []
        for entry in outputs[-1].ranked:
            longer = StopConditions(max_tokens if least else 99, 450, fit=stopping.fit)  # it may finish a word
            transcript = Transcript(engine.vocabulary, longer, request.tail)
            for token in entry.tokens:
                transcript.push(token)
            entries.append((transcript.text[: transcript.settled()].decode(errors="ignore"), entry.probability))
        return entries, rows

    return ranked


@pytest.fixture(scope="module")
def chance_of():
    """By transformers: the probability that a text goes on in a certain way. It knows only the usual spelling."""
    oracle, tokenizer = checkpoints.load_oracle(checkpoints.SMOL), Tokenizer(Checkpoint(checkpoints.SMOL))

    def chance(text, more):
        request = text_request(tokenizer, text, StopConditions(1, 1))
        tokens, kept = tokenizer.encode(text + more, markers=False).ids, len(request.prompt) + len(request.stem)
        rows = torch.from_numpy(checkpoints.oracle_logits(oracle, tokens)).double().softmax(-1).numpy()
        rest = request.tail[len(tokenizer.vocabulary.spell(request.stem)) :]
        typed = rows[kept - 1, tokenizer.vocabulary.starting_with(rest)].sum()
        return math.prod(rows[index - 1, tokens[index]] for index in range(kept, len(tokens))) / typed

    return chance


@pytest.mark.parametrize(("text", "least"), [("import numpy as n", 0.3), ("import numpy as n", 1e-6), ("日本", 0)])
def test_an_entrys_probability_is_that_of_the_text_shown(smol, chance_of, text, least):
    entries, _ = smol(text, 3, least=least)
    assert len(entries) == 3 and (entries[0][0] == "p" or not least)
    assert dict(entries) == pytest.approx({shown: chance_of(text, shown) for shown, _ in entries}, rel=0.1)


def test_a_phrase_that_is_nearly_certain_is_one_entry(smol):
    entries, _ = smol("import numpy as np\nimport matplotlib.pyp", 3, max_tokens=8, least=0.01)
    assert entries[0][0] == "lot as plt" and all(text.startswith("lot as plt") for text, _ in entries)


@pytest.mark.parametrize("text", ["Thank you very", "Yours sincer", "See you tomor"])
def test_entries_differ_in_more_than_closing_punctuation_and_case(smol, text):
    entries, _ = smol(text, 5, max_tokens=2)
    assert len({shown.lower().rstrip(' \n.,!?:;"') for shown, _ in entries}) == 5


@pytest.mark.parametrize(
    ("text", "max_tokens", "least", "pattern"),
    [
        ("Man first walked on the moon in 19", 1, 0, r"\d\d\W?"),
        ("The value of pi is about", 3, 0, r" 3\.14\d*\W?"),
        ("The value of pi is about", 8, 0.01, r" 3\.14\d*\W?.*"),
        ("The capital of Burkina Faso is O", 1, 0, r"uagadougou"),
    ],
)
def test_an_entry_finishes_its_word_or_number(smol, text, max_tokens, least, pattern):
    entries, _ = smol(text, 3, max_tokens, least)
    assert re.fullmatch(pattern, entries[0][0])


@pytest.mark.parametrize("max_tokens", [1, 2, 4])
def test_entries_that_end_inside_a_character_are_distinct_and_not_blank(smol, max_tokens):
    entries, _ = smol("日本", 5, max_tokens)
    assert len({text for text, _ in entries if text.strip()}) == 5


@pytest.mark.parametrize(
    "text", ["x" + " " * 400, "x " + "-" * 600, "x" + "\t" * 100], ids=["spaces", "dashes", "tabs"]
)
def test_a_tail_with_countless_spellings_costs_few_rows(smol, text):
    entries, rows = smol(text, 16, max_tokens=1)
    assert len(entries) > 3 and rows < 100
