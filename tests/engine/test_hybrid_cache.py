"""A hybrid model's saved states: where they are, what they save, and that no answer depends on them."""

import random

import pytest
from msgspec.structs import replace

from foretype.kv import as_text
from foretype.model.checkpoint import Checkpoint
from foretype.protocol.request import Phrases, Priority, RankedList, SamplingParams, StopConditions
from foretype.text.tokenizer import Tokenizer
from support import hybrids, tokenizing
from support.engines import add, generate, make_engine, outputs_of, run_to_end, step, text_request
from support.messages import make_request

CONTEXT = 1024
SOURCE = tokenizing.source("heapq")[6000:]


@pytest.fixture(scope="module")
def model(tmp_path_factory, byte_tokenizer):
    return hybrids.save(tmp_path_factory.mktemp("hybrid"), "qwen3_5", byte_tokenizer, max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer(Checkpoint(str(model)))


@pytest.fixture(scope="module")
def fresh(model):
    """Answers with nothing cached, nothing drafted and nothing else running."""
    engine = make_engine(model, blocks=200, context=CONTEXT, step_tokens=256, speculate=False, prefix_cache=False)
    return lambda request: summary(outputs_of(engine, request))


def summary(outputs):
    ranked = [(entry.tokens, entry.probability) for output in outputs for entry in output.ranked or ()]
    return [token for output in outputs for token in output.tokens], ranked


def keystroke(tokenizer, above, line, below="", max_tokens=6, **fields):
    text = f"<|fim_prefix|>{above}<|fim_suffix|>{below}<|fim_middle|>{line}"
    return text_request(tokenizer, text, StopConditions(max_tokens, room=60), **{"session": "editor"} | fields)


def computed(engine, request):
    [sequence] = run_to_end(engine, request)
    return len(request.prompt) - sequence.cached_tokens


def random_edits(rng, tokenizer, editor):
    """An editor types, deletes, breaks lines and jumps. Some requests are sampled, drafted, ranked or not urgent."""
    text, cursor = SOURCE[400 * editor :][:1300], 600
    while True:
        action = rng.random()
        if action < 0.55:
            typed = rng.choice(["e", "t", " ", "heap", "(", "\n    ", " " * 30])
            text, cursor = text[:cursor] + typed + text[cursor:], cursor + len(typed)
        elif action < 0.85:
            count = min(rng.choice([1, 1, 4]), cursor)
            text, cursor = text[: cursor - count] + text[cursor:], cursor - count
        else:
            cursor = rng.randrange(min(len(text), 1000))
        above, newline, line = text[:cursor].rpartition("\n")
        options = rng.choice(
            [
                {},
                {},
                {"sampling": SamplingParams(0.9, seed=rng.randrange(99))},
                {"ranked": RankedList(3, 0), "max_tokens": 3},
                {"priority": Priority.BATCH, "max_tokens": 40},
                {"priority": Priority.BATCH, "background": True, "max_tokens": 0},
            ]
        )
        yield keystroke(tokenizer, above + newline, line, text[cursor:][:200], session=str(editor), **options)


@pytest.mark.parametrize(
    ("seed", "options"),
    [
        (0, {"blocks": 64}),
        (1, {"blocks": 90, "overlap": True}),
        (2, {"blocks": 64, "host_blocks": 70}),
        (3, {"blocks": 130, "host_blocks": 20, "overlap": True, "step_tokens": 17}),
    ],
)
def test_every_answer_to_random_edits_equals_a_fresh_servers(seed, options, model, tokenizer, fresh):
    rng, engine = random.Random(seed), make_engine(model, context=CONTEXT, **options)
    editors = [random_edits(rng, tokenizer, editor) for editor in range(3)]
    expected, outputs, cancelled = {}, [], set()
    for _ in range(120):
        request = next(rng.choice([editors[0], *editors]))
        tokens, _ = expected[request.attempt] = fresh(request)
        if not request.ranked and rng.random() < 0.5:  # a draft that is right for a while
            request = replace(request, draft=[*tokens[: rng.randrange(30)], 5, 6, 7])
        add(engine, request)
        for _ in range(rng.choice([0, 2, 10, 40, 40])):
            if engine.batcher.sequences or engine.in_flight:
                step(engine, outputs)
        if engine.batcher.sequences and rng.random() < 0.1:
            cancelled.add(attempt := rng.choice(list(engine.batcher.sequences)))
            engine.batcher.remove(engine.batcher.sequences[attempt])
    run_to_end(engine, outputs=outputs)

    for attempt in expected.keys() - cancelled:
        assert summary([each for each in outputs if each.attempt == attempt]) == expected[attempt], attempt
    counters = engine.counters
    assert counters["cached_tokens"] and counters["preemptions"]
    assert 0 < counters["accepted_tokens"] < counters["drafted_tokens"]
    assert bool(counters["blocks_restored"]) == ("host_blocks" in options)


def test_phrases_are_those_of_a_fresh_server(model, tokenizer, fresh):
    lines = [line.strip() for line in SOURCE.splitlines() if line.strip()][:20]
    given = tuple(dict.fromkeys(tuple(tokenizer.encode(line, markers=False).ids[:24]) for line in lines))
    engine, ranked = make_engine(model, blocks=64, context=CONTEXT), RankedList(16, phrases=Phrases(given=given))
    for end in (300, 310, 300):
        request = make_request(tokenizer.encode(SOURCE[:end], False).ids, ending=StopConditions(8, 24), ranked=ranked)
        outputs = []
        run_to_end(engine, request, outputs=outputs)
        assert summary(outputs) == fresh(request) and len(outputs[-1].ranked) > 10


@pytest.mark.parametrize("lines_after_split", ["", "    first = 1\n    second = 2\n"])
def test_typing_and_deleting_compute_at_most_the_line(lines_after_split, model, tokenizer):
    engine, line = make_engine(model, blocks=400, context=CONTEXT), "    while pos > startpos and heap[pos] < item:"
    above, below = SOURCE[:900].rpartition("\n")[0] + "\n", SOURCE[900:1300]
    computed(engine, keystroke(tokenizer, above, lines_after_split + "    ", below))
    held = []
    for length in [*range(5, len(line)), *range(len(line), 3, -1)]:
        request = keystroke(tokenizer, above, lines_after_split + line[:length], below)
        is_typing = len(held) < len(line) - 5
        most = line[line.rfind(" ", 0, length - 1) : length] if is_typing and length > 11 else line[:length]
        assert computed(engine, request) <= len(tokenizer.encode(most, markers=False).ids) + 2, line[:length]
        held.append(len(engine.recurrence.saved.along(request.cache_scope, as_text(request.prompt))))
    assert engine.recurrence.saved.cached_blocks() <= max(held) * engine.capacity.saved_state_blocks
    assert max(held) <= 8, "each keystroke's states replace those of the last"


def test_edits_at_the_split_and_after_the_context_files_resume_there(model, tokenizer):
    engine = make_engine(model, blocks=400, context=CONTEXT)

    def cached(above, files=SOURCE[2000:2500]):
        text = f"{files}<|fim_prefix|>{above}<|fim_suffix|>{SOURCE[900:1300]}<|fim_middle|>x"
        request = text_request(tokenizer, text, StopConditions(4, room=60), session="editor")
        return len(request.prompt) - computed(engine, request)

    def length(text):
        return len(tokenizer.encode(text, markers=True).ids)

    above, files = SOURCE[:700] + "\n", SOURCE[2000:2500]
    assert cached(above) == 0
    assert cached(above + "one more line\n") == length(f"{files}<|fim_prefix|>{above}") - 1
    assert length(files) - 1 <= cached(above[:550] + "!" + above[550:]) <= length(files + above[:550])
    assert cached("another file") == length(files) - 1


def test_states_are_shared_only_within_a_scope(model, tokenizer):
    engine, request = make_engine(model, blocks=400), keystroke(tokenizer, SOURCE[:300], "x = y")
    computed(engine, request)
    assert computed(engine, replace(request, session="another")) == 1
    assert computed(engine, replace(request, cache_salt="another")) == len(request.prompt)


def test_background_work_and_its_editors_excerpt_keep_each_others_states(model, tokenizer):
    engine = make_engine(model, blocks=400, context=CONTEXT)
    window = keystroke(tokenizer, SOURCE[:900], "x = y", max_tokens=0, background=True, priority=Priority.BATCH)
    excerpt = keystroke(tokenizer, SOURCE[:700], "x = y")
    for request in (window, excerpt):
        computed(engine, request)
    assert [computed(engine, request) for request in (window, excerpt, replace(window, background=False))] == [1, 1, 1]


def test_a_cancelled_prompt_keeps_its_progress(model, tokenizer, fresh):
    engine, request = make_engine(model, blocks=400, context=CONTEXT), keystroke(tokenizer, SOURCE[:900], "x")
    sequence = add(engine, request)
    step(engine), step(engine)
    engine.batcher.remove(sequence)
    outputs = outputs_of(engine, request)
    assert outputs[0].cached_tokens == 96 and summary(outputs) == fresh(request)


def test_a_step_that_fails_half_way_changes_no_answer(model, tokenizer, fresh):
    engine, request = make_engine(model, blocks=400), keystroke(tokenizer, SOURCE[:400], "x = ", max_tokens=12)
    for failing in (1, 8):
        request, outputs = replace(request, cache_salt=str(failing)), []
        add(engine, request)
        for _ in range(failing):
            step(engine, outputs)
        engine.runner.submit(engine.plan(engine.next_batch()).plan)
        engine.runner.collect()
        engine.abandon_newest()
        run_to_end(engine, outputs=outputs)
        assert summary(outputs) == fresh(request)


def test_a_trial_spelling_may_outgrow_the_journal(model, tokenizer, fresh):
    """The model is made to spell a long word letter by letter, and a draft or the usual spelling is taken back."""
    letters = [tokenizer.encode(letter, markers=False).ids[0] for letter in "heap"]
    sampling = SamplingParams(logit_bias=tuple((letter, 6.0) for letter in letters))
    prompt = tokenizer.encode(SOURCE[:200], markers=False).ids
    request = make_request(prompt, tail=b"heap" * 6, stem=(letters * 6)[:-1], sampling=sampling)
    engine, oracle = make_engine(model, blocks=400, overlap=True), make_engine(model, blocks=400, speculate=False)
    tokens, _ = summary(outputs_of(engine, request))
    assert (tokens, []) == fresh(request) and len(tokens) > 24
    plain = make_request(prompt + tokens[:-5], max_tokens=5, sampling=sampling)
    assert generate(oracle, plain) == [tokens[-5:]]


def test_idle_states_go_with_their_kv(model, tokenizer):
    engine = make_engine(model, blocks=400)
    computed(engine, keystroke(tokenizer, SOURCE[:400], "x = y"))
    assert engine.recurrence.saved.cached_blocks()
    for now in (100, 200):
        engine.give_back(now, idle_s=10, kept_blocks=0)
    assert (engine.pool.cached, engine.recurrence.saved.cached_blocks()) == (0, 0)


def test_the_longest_request_fits_the_smallest_pool(model, tokenizer, fresh):
    engine = make_engine(model, blocks=26)
    context = engine.capacity.context
    assert context < 26 * 32
    prompt = tokenizer.encode(SOURCE, markers=False).ids[: context - 10]
    for _ in range(2):
        request = make_request(prompt, ending=StopConditions(10, room=10))
        assert summary(outputs_of(engine, request)) == fresh(request)
