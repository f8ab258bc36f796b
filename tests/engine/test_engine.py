"""Batching, caching, preemption and drafts change no token."""

import gc

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from foretype.engine.sequence import Sequence
from foretype.protocol.request import Priority, SamplingParams, StopConditions
from support import checkpoints
from support.engines import add, generate, make_engine, make_request, outputs_of, step

either_way = pytest.mark.parametrize("overlap", [False, True], ids=["in series", "planned ahead"])
tokens = st.integers(3, 690)
samplings = st.just(SamplingParams()) | st.builds(
    SamplingParams,
    temperature=st.sampled_from([0.1, 0.8, 1.5]),
    top_p=st.sampled_from([1.0, 0.8]),
    top_k=st.sampled_from([0, 20]),
    seed=st.integers(0, 2**64 - 1),
    presence_penalty=st.sampled_from([0.0, 1.0]),
    repetition_penalty=st.sampled_from([1.0, 1.3]),
)


@pytest.fixture(scope="module")
def plain(tiny):
    """Runs one request at a time, each for a tenant of its own: no batch, cache or draft."""
    engine = make_engine(tiny, step_tokens=512, speculate=False)

    def run(prompt, max_tokens=12, **fields):
        request = make_request(prompt, max_tokens, **fields)
        request.tenant = request.attempt
        return generate(engine, request)[0]

    return run


def drafting_engine(tiny, **options):
    engine = make_engine(tiny, **options)
    engine.step_timer.step_s, engine.step_timer.token_s = 1.0, 1e-6  # rows are free, so every guess is drafted
    return engine


def test_exact_greedy_tokens_equal_transformers(tiny):
    prompt = list(range(100, 190))
    [answer] = generate(make_engine(tiny, precision="exact"), make_request(prompt, 40))
    checkpoints.assert_greedy(checkpoints.load_oracle(tiny), prompt, answer)


@either_way
def test_a_crowded_small_pool_changes_no_token(tiny, plain, overlap):
    engine = drafting_engine(tiny, overlap=overlap, blocks=9, max_running=5)

    @settings(max_examples=40)
    @example(
        shared=list(range(10, 50)), asks=[([own] * 20, 70, SamplingParams(), Priority.BATCH) for own in range(5, 10)]
    )
    @given(
        shared=st.lists(tokens, max_size=90),
        asks=st.lists(
            st.tuples(
                st.lists(tokens, min_size=1, max_size=60), st.integers(1, 70), samplings, st.sampled_from(Priority)
            ),
            min_size=2,
            max_size=8,
        ),
    )
    def check(shared, asks):
        requests = [
            make_request(shared + own, count, sampling=sampling, priority=priority)
            for own, count, sampling, priority in asks
        ]
        expected = [plain(shared + own, count, sampling=sampling) for own, count, sampling, _ in asks]
        assert generate(engine, *requests) == expected

    check()
    assert engine.counters["preemptions"] and engine.counters["cached_tokens"]


@either_way
def test_drafts_never_change_an_answer(tiny, plain, overlap):
    engine = drafting_engine(tiny, overlap=overlap)

    @given(
        st.lists(tokens, min_size=1, max_size=50),
        samplings,
        st.dictionaries(st.integers(0, 29), tokens, max_size=4),
        st.integers(0, 5),
    )
    def check(prompt, sampling, mistakes, skipped):
        expected = plain(prompt, 30, sampling=sampling)
        draft = [mistakes.get(index, token) for index, token in enumerate(expected)][skipped:]
        assert generate(engine, make_request(prompt, 30, sampling=sampling, draft=draft)) == [expected]

    check()
    assert 0 < engine.counters["accepted_tokens"] < engine.counters["drafted_tokens"]


def test_a_right_draft_saves_steps(tiny, plain):
    engine, prompt = drafting_engine(tiny), [5, 6, 7]
    generate(engine, make_request(prompt, 12, draft=plain(prompt, 12)))
    assert engine.counters["steps"] == 1


def healing(engine, prompt, tail, tenant="tenant"):
    """An answer of two new tokens, and the steps that it took."""
    before = engine.counters["steps"]
    [answer] = generate(engine, make_request(prompt, 2, tail=tail, tenant=tenant))
    return answer, engine.counters["steps"] - before


def test_a_word_that_departs_from_a_suggestion_is_guessed_from_the_models_ranking(tiny, plain):
    engine, prompt = drafting_engine(tiny), [5, 6, 7]
    pieces = engine.vocabulary.pieces
    [first] = outputs_of(make_engine(tiny), make_request(prompt, 1, logprobs=20))
    rival = next(token for token, _ in first.logprobs[0].alternatives[1:] if len(pieces[token]) > 2)
    tail = pieces[rival][:-1]
    expected = plain(prompt, 2, tail=tail)
    assert expected[0] == rival
    suggestion, _ = healing(engine, prompt, b"#")
    assert rival not in suggestion
    assert healing(engine, prompt, tail, tenant="another") == (expected, 2)
    assert healing(engine, prompt, tail) == (expected, 1)


def test_a_half_typed_word_is_guessed_from_the_prompt(tiny, byte_tokenizer, plain):
    [word] = byte_tokenizer.encode(" gamma").ids
    prompt = [5, word, 6, 7]
    expected = plain(prompt, 4, tail=b" gamm")
    engine = drafting_engine(tiny)
    sequence = add(engine, make_request(prompt, 4, tail=b" gamm"))
    assert step(engine).plan.spans[0].tokens[:7] == [*prompt, word, 6, 7]
    assert generate(engine) == [] and sequence.tokens[4:] == expected


def test_earlier_answers_are_drafts_for_their_tenant_only(tiny):
    engine = drafting_engine(tiny)

    def steps(tenant):
        before = engine.counters["steps"]
        generate(engine, make_request([5, 6, 7], 12, tenant=tenant))
        return engine.counters["steps"] - before

    first = steps("a")
    assert (steps("b"), steps("a")) == (first, 1) and first > 6


def test_drafting_backs_off_when_drafts_miss_and_returns_when_they_hit(tiny, plain):
    engine = make_engine(tiny)
    engine.step_timer.step_s, engine.step_timer.token_s = 1.0, 0.3

    def drafted(prompts, draft_for):
        before = engine.counters["drafted_tokens"]
        for first in prompts:
            generate(engine, make_request([first], 2, draft=draft_for([first])))
        return engine.counters["drafted_tokens"] - before

    assert drafted(range(10, 20), lambda _: [699]) == 10
    drafted(range(20, 200), lambda _: [699])
    assert drafted(range(200, 210), lambda _: [699]) == 0
    drafted(range(210, 240), plain)
    assert drafted(range(240, 250), plain) == 10


def test_a_compute_bound_step_takes_no_drafts(tiny):
    engine = make_engine(tiny)
    engine.step_timer.step_s, engine.step_timer.token_s = 0.01, 1.0
    generate(engine, *(make_request([first], 2, draft=[699]) for first in range(10, 26)))
    assert engine.counters["drafted_tokens"] == 0


def test_a_prefix_is_reused_down_to_the_token_within_one_tenant(tiny):
    engine, prompt = make_engine(tiny), list(range(100, 175))
    generate(engine, make_request(prompt, 1))
    same, other = (
        add(engine, make_request([*prompt[:45], 9, 9], 1)),
        add(engine, make_request(prompt, 1, tenant="other")),
    )
    generate(engine)
    assert (same.cached_tokens, other.cached_tokens) == (45, 0)


def test_identical_prompts_share_one_prefill(tiny):
    engine, prompt = make_engine(tiny), list(range(100, 300))
    generate(engine, *(make_request(prompt, 4) for _ in range(3)))
    assert engine.counters["prompt_tokens_computed"] == len(prompt) + 2


def test_a_long_prompt_does_not_hold_up_a_short_one(tiny):
    engine = make_engine(tiny)
    long = add(engine, make_request(range(100, 500)))
    step(engine)
    short = add(engine, make_request(range(20), 1))
    step(engine)
    assert short.transcript.finish and 48 < long.computed < 100


@pytest.mark.parametrize("limit", [{"max_running": 2}, {"blocks": 6}])
def test_urgent_work_preempts_and_the_preempted_resume(tiny, plain, limit):
    engine = make_engine(tiny, step_tokens=256, speculate=False, **limit)
    prompts = [list(range(start, start + 70)) for start in (100, 200, 300)]
    bulk = [add(engine, make_request(prompt, 20, priority=Priority.BATCH)) for prompt in prompts[:2]]
    step(engine)
    urgent = add(engine, make_request(prompts[2], 3))
    for _ in range(3):
        step(engine)
    assert urgent.transcript.finish and engine.counters["preemptions"] == 1
    generate(engine)
    assert [each.tokens[70:] for each in bulk] == [plain(prompt, 20) for prompt in prompts[:2]]


@pytest.mark.parametrize(("token_s", "least", "most"), [(0.001, 16, 16), (0.1, 7, 9), (1.0, 3, 3)])
def test_less_urgent_work_fills_what_a_step_can_carry_beside_a_keystroke(tiny, token_s, least, most):
    engine = make_engine(tiny, speculate=False)
    for first in range(15):
        add(engine, make_request([10 + first], priority=Priority.STANDARD))
    urgent = add(engine, make_request([5]))
    engine.step_timer.step_s, engine.step_timer.token_s = 1.0, token_s
    planned = step(engine)
    assert urgent in planned.sequences and least <= planned.tokens <= most


@pytest.mark.parametrize(("token_s", "alone", "beside"), [(0.1, 17, 0), (0.005, 48, 47)])
def test_background_work_takes_short_steps_and_joins_others_only_for_free(tiny, token_s, alone, beside):
    engine = make_engine(tiny, speculate=False)
    engine.step_timer.step_s, engine.step_timer.token_s = 1.0, token_s
    behind = add(engine, make_request(list(range(10, 400)), 0, priority=Priority.BATCH, background=True))
    assert step(engine).is_background and behind.computed == alone
    for now in range(3):
        add(engine, make_request([5], 1, priority=Priority.BATCH))
        engine.batcher.age(100 * now, patience_s=5)
        assert not step(engine).is_background
    assert behind.computed == alone + 3 * beside and behind.priority is Priority.BATCH


def test_preempted_work_ages_back_in(tiny):
    engine = make_engine(tiny, max_running=1, speculate=False)
    bulk = add(engine, make_request([5], 3, priority=Priority.BATCH))
    for now in range(20):
        add(engine, make_request([6 + now], 1))
        engine.batcher.age(now, patience_s=5)
        step(engine)
        assert now > 5 or not bulk.computed
    assert bulk.transcript.finish


@pytest.mark.parametrize("off", ["prefix_cache", "continuous"])
def test_the_ablations_switch_their_idea_off_and_change_no_token(tiny, off):
    def run(**features):
        engine, prompt = make_engine(tiny, **features), list(range(40))
        first = add(engine, make_request(prompt))
        step(engine)
        second = add(engine, make_request(prompt))
        generate(engine)
        assert first.tokens == second.tokens
        return first.tokens, {
            "prefix_cache": second.cached_tokens > 0,
            "continuous": engine.counters["largest_batch"] > 1,
        }

    (expected, seen), (tokens, seen_without) = run(), run(**{off: False})
    assert tokens == expected and all(seen.values()) and seen_without == seen | {off: False}


def test_a_suspect_runs_alone_until_its_first_token(tiny):
    engine = make_engine(tiny, speculate=False)
    add(engine, make_request([5, 6]))
    step(engine)
    suspect = add(engine, make_request(range(100, 160), suspect=True))
    assert [step(engine).sequences for _ in range(2)] == [[suspect]] * 2
    assert len(step(engine).sequences) == 2


@either_way
def test_an_answer_may_fill_the_context_and_the_pool_exactly(tiny, overlap):
    engine = drafting_engine(tiny, overlap=overlap, blocks=16)
    prompts = [[7] * 500, [7] * 490 + [8] * 10]
    answers = generate(engine, *(make_request(prompt, ending=StopConditions(99, room=12)) for prompt in prompts))
    assert [len(answer) for answer in answers] == [12, 12]


def test_a_finished_sequence_is_freed_without_the_garbage_collector(tiny):
    """A collection visits every token of every new prompt, and holds up a step for as long as several take."""
    engine, request = drafting_engine(tiny, overlap=True), make_request([5, 6, 7], tail=b" gamm")
    gc.disable()
    try:
        generate(engine, request)
        assert not [each for each in gc.get_objects() if type(each) is Sequence and each.request is request]
    finally:
        gc.enable()
