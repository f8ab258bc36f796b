"""Lists of phrases, against scoring every one with transformers."""

import math
import os
import random
import re

import pytest
import torch

from foretype.model.checkpoint import Checkpoint
from foretype.phrases.build import MAX_FILE_BYTES
from foretype.phrases.lists import load_index, parse_phrases
from foretype.protocol.errors import StartupError
from foretype.protocol.request import Phrases, RankedList, StopConditions
from foretype.text.tokenizer import Tokenizer
from foretype.text.words import without_accents_or_case
from support import checkpoints, tokenizing
from support.devices import DEVICE, TRITON
from support.engines import add, make_engine, make_request, step

CONTEXT = "Recent searches:\nred shoes\n"


def made_up_list(size, seed=0):
    """With counts. Some phrases are the beginnings of others, and one is longer than a step scores at once."""
    chance, phrases = random.Random(seed), {"the " + "very " * 3 + "long end": 10**17}
    words = sorted(set(re.findall(r"\b[a-z]{2,9}\b", tokenizing.source("textwrap"))))
    while len(phrases) < size:
        start = chance.choice([*list(phrases)[-3:], "", "", ""])
        phrases[" ".join([start[:30], *chance.choices(words, k=chance.randint(1, 2))]).strip()] = chance.randint(1, 999)
    return {" ".join(phrase.split()): count for phrase, count in phrases.items()}


@pytest.fixture(scope="module")
def tokenizer(opinionated):
    return Tokenizer(Checkpoint(str(opinionated)))


@pytest.fixture
def index_of(tokenizer, tmp_path):
    def load(phrases):
        rows = phrases.items() if isinstance(phrases, dict) else phrases
        (tmp_path / "list.tsv").write_text("".join(f"{phrase}\t{count}\n" for phrase, count in rows))
        return load_index(tokenizer.literal_json().encode(), tmp_path, tmp_path / "list.tsv")

    return load


def search(engine, tokenizer, index, questions, count=5, blocked=()):
    """Each question is what was typed, and whether that follows a space."""
    sequences, outputs = [], []
    for typed, after_space in questions:
        ranked = RankedList(count, blocked=blocked, phrases=Phrases("list", typed, after_space))
        request = make_request(tokenizer.encode(CONTEXT, True).ids, ending=StopConditions(8, 200), ranked=ranked)
        sequences.append(add(engine, request))
        sequences[-1].phrases = index
    while engine.batcher.sequences or engine.in_flight:
        step(engine, outputs)
    assert engine.pool.in_use == 0
    lists = {output.attempt: output.ranked for output in outputs}
    spell = engine.vocabulary.spell
    return [[(spell(each.tokens).decode(), each.probability) for each in lists[s.request.attempt]] for s in sequences]


def exhaustive(oracle, tokenizer, phrases, typed, after_space):
    """Every phrase that begins so, the best first, with its score."""
    prompt, chances = tokenizer.encode(CONTEXT, True).ids, {}
    spellings = {
        " " * after_space + phrase: (tuple(tokenizer.encode(" " * after_space + phrase, False).ids), count)
        for phrase, count in phrases.items()
        if phrase.startswith(typed)
    }
    for tokens, _ in spellings.values():
        rows = torch.from_numpy(checkpoints.oracle_logits(oracle, [*prompt, *tokens])).double().softmax(-1)
        for end, token in enumerate(tokens):
            chances[tokens[: end + 1]] = float(rows[len(prompt) + end - 1, token])

    def score(tokens, count):
        going_on = sum(chance for path, chance in chances.items() if path[:-1] == tokens)
        return count * max(1 - going_on, 1e-6) * math.prod(chances[tokens[: end + 1]] for end in range(len(tokens)))

    return sorted(((text, score(*each)) for text, each in spellings.items()), key=lambda pair: -pair[1])


def assert_same(found, expected):
    total = sum(score for _, score in expected)
    assert [text for text, _ in found] == [text for text, _ in expected]
    assert dict(found) == pytest.approx({text: score / total for text, score in expected}, rel=0.02)


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=TRITON)])
def test_a_short_list_gives_what_scoring_every_phrase_does(opinionated, tokenizer, index_of, kind):
    phrases, oracle = made_up_list(250 if kind == "cpu" else 6), checkpoints.load_oracle(opinionated)
    device = DEVICE if kind == "cuda" else "cpu"
    engine = make_engine(opinionated, kind=kind, device=device, precision="exact", max_running=8, step_tokens=32)
    questions = [("", False), ("", True), ("t", False), ("the v", True), ("s", True), ("in", False), ("qq", False)]
    questions = questions if kind == "cpu" else questions[:1]
    for question, found in zip(questions, search(engine, tokenizer, index_of(phrases), questions, 16), strict=True):
        assert_same(found, exhaustive(oracle, tokenizer, phrases, *question)[:16])
        assert found or question[0] == "qq"


def test_a_long_list_nearly_always_gives_the_best_first(opinionated, tokenizer, index_of):
    phrases, oracle = made_up_list(1500), checkpoints.load_oracle(opinionated)
    questions = [(letter, False) for letter in "abcdefilmnoprsuw"]
    lists = search(make_engine(opinionated, precision="exact"), tokenizer, index_of(phrases), questions)
    best = [exhaustive(oracle, tokenizer, phrases, *question)[0][0] for question in questions]
    assert sum(found[0][0] == text for found, text in zip(lists, best, strict=True)) >= 15
    assert all(len(found) == 5 and all(text in phrases for text, _ in found) for found in lists)


@pytest.mark.parametrize(
    "options",
    [{"overlap": True}, {"max_running": 1}, {"blocks": 6}, {"step_tokens": 3, "max_running": 3}, {"sampled_limit": 17}],
)
def test_a_list_does_not_depend_on_the_load(opinionated, tokenizer, index_of, options):
    index, questions = index_of(made_up_list(400)), [("t", False), ("s", True), ("", False)]
    alone = make_engine(opinionated)
    expected = [search(alone, tokenizer, index, [question])[0] for question in questions]
    assert search(make_engine(opinionated, **options), tokenizer, index, questions) == expected


def test_the_next_best_phrase_takes_a_blocked_ones_place(opinionated, tokenizer, index_of):
    engine, index = make_engine(opinionated), index_of(made_up_list(200))
    [whole] = search(engine, tokenizer, index, [("", False)], 16)
    word = whole[0][0].split()[-1]
    [rest] = search(engine, tokenizer, index, [("", False)], 3, blocked=(word.upper(),))
    assert [text for text, _ in rest] == [text for text, _ in whole if word not in text.split()][:3]


def test_the_index_finds_what_begins_so_and_spells_it_as_the_tokenizer_does(tokenizer, index_of):
    phrases = ["Café noir", "cafe", "CAFÉ au lait", "caffè", "日本 茶", "日本", "a <|endoftext|> b", "zz", "ca fe", "é"]
    index = index_of([*((phrase, 1) for phrase in phrases), ("cafe", 6)])
    for typed in ("", "cafe", "CAFE ", "caf", "日", "a <", "zz", "zzz", "e", "0"):
        for after_space in (False, True):
            found = index.beginning_with(typed, after_space)
            rows = zip(found.starts, found.lengths, found.weights, strict=True)
            counts = {tuple(found.tokens[start:][:length]): round(math.exp(weight)) for start, length, weight in rows}
            assert counts == {
                tuple(tokenizer.encode(" " * after_space + phrase, False).ids): 7 if phrase == "cafe" else 1
                for phrase in phrases
                if without_accents_or_case(phrase).startswith(without_accents_or_case(typed))
            }


def test_a_bad_list_is_refused_with_its_cause(index_of, tmp_path):
    for phrases, problem in (({}, "has no phrases"), ({"a": 1, "é" * 300: 1}, "line 2 .* limit is 512")):
        with pytest.raises(StartupError, match=problem):
            index_of(phrases)
    file = tmp_path / "list.tsv"
    for setting, problem in ((file, "NAME=FILE"), (f"a={file},A={file}", "twice"), (f"a={file}x", "cannot be read")):
        with pytest.raises(StartupError, match=problem):
            parse_phrases(str(setting))
    os.truncate(file, MAX_FILE_BYTES + 1)
    with pytest.raises(StartupError, match="the limit is 134,217,728"):
        parse_phrases(f"a={file}")
