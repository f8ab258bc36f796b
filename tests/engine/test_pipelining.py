"""The engine with a step in flight at each stage of a pipeline. On the CPU kernels, that must change no bit."""

import itertools
import threading
import time
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from foretype.engine.sequence import Sequence
from foretype.model.checkpoint import Checkpoint
from foretype.protocol.request import Phrases, Priority, RankedList, SamplingParams, StopConditions
from foretype.text.tokenizer import Tokenizer
from foretype.worker.loop import StepLoop
from support import checkpoints, tokenizing
from support.engines import (
    add,
    generate,
    make_engine,
    make_request,
    run_loop_until_idle,
    run_to_end,
    step,
    text_request,
)
from support.pipelines import make_pipeline


@pytest.fixture(scope="module")
def deep(tmp_path_factory, byte_tokenizer):
    """Three stages get 2, 1 and 1 layers."""
    model = checkpoints.build_model("qwen2", byte_tokenizer, num_hidden_layers=4, tie_word_embeddings=True)
    return checkpoints.save(tmp_path_factory.mktemp("deep"), model, byte_tokenizer)


def planned_steps(engine, *requests):
    """Each step's spans as (start, rows), and how many steps were in flight once it had been planned."""
    steps, submit = [], engine.runner.submit

    def note(plan):
        steps.append(([(span.start, len(span.tokens)) for span in plan.spans], len(engine.in_flight)))
        submit(plan)

    engine.runner.submit = note
    run_to_end(engine, *requests)
    return steps


@pytest.mark.parametrize("prompts", [[range(100, 300)], [[5], [6], [7]]], ids=["one prompt", "three answers"])
async def test_all_stages_compute_at_once_in_a_workers_loop(deep, prompts):
    """No stage can get past the barrier until each of them is inside another step."""
    engine, barrier = make_pipeline(deep, 3), threading.Barrier(3)
    met = []

    def meet(forward, stage, calls):
        def meeting(*arguments):
            if next(calls) == 2 - stage:
                met.append(barrier.wait(30))
            return forward(*arguments)

        return meeting

    for stage, backend in enumerate(engine.backends):
        backend.forward = meet(backend.forward, stage, itertools.count())
    link = SimpleNamespace(id_beside=str, now=time.monotonic, send=lambda *_: None)
    loop = StepLoop(engine, engine.runner, link, aging_s=60)
    sequences = [Sequence(make_request(prompt, 5), engine.vocabulary) for prompt in prompts]
    for sequence in sequences:
        loop.add(sequence)
    await run_loop_until_idle(loop)
    assert sorted(met) == [0, 1, 2]
    assert [list(each.path) for each in sequences] == generate(make_engine(deep), *(each.request for each in sequences))


def test_a_prompts_chunks_follow_each_other_and_a_short_prompt_stays_whole(deep):
    engine = make_pipeline(deep, 3, speculate=False)
    steps = planned_steps(engine, make_request(range(100, 340), 1))
    assert steps[:3] == [([(0, 48)], 1), ([(48, 48)], 2), ([(96, 48)], 3)]
    assert {in_flight for _, in_flight in steps[2:]} == {3}
    # This one would fit in a step, which would keep only one stage busy at a time.
    assert [spans for spans, _ in planned_steps(engine, make_request(range(400, 445), 1))] == [
        [(0, 17)],
        [(17, 17)],
        [(34, 11)],
    ]
    assert planned_steps(engine, make_request(range(500, 510), 1)) == [([(0, 10)], 1)]


def test_running_sequences_are_shared_evenly_among_the_steps_as_others_end(deep):
    lengths = [3] * 4 + [30] * 8  # the first step's four end together
    requests = [make_request([10 + number], length) for number, length in enumerate(lengths)]
    steps = planned_steps(make_pipeline(deep, 3, speculate=False), *requests)
    assert [(len(spans), in_flight) for spans, in_flight in steps[:5]] == [(4, 1), (4, 2), (4, 3), (4, 3), (4, 3)]
    assert {(len(spans), in_flight) for spans, in_flight in steps[15:70]} == {(3, 3), (2, 3)}


def test_less_urgent_work_does_not_fill_the_stages_ahead_of_an_editor(deep):
    engine = make_pipeline(deep, 2, speculate=False)
    steps = planned_steps(engine, make_request([5], 4), make_request(range(100, 400), 1, priority=Priority.BATCH))
    rows = [sum(count for _, count in spans) for spans, _ in steps]
    assert max(rows[:8]) < 10 and max(rows) == 48


def test_cancellation_preemption_and_drafts_change_no_token(deep):
    plain = make_engine(deep, speculate=False, prefix_cache=False)
    engine = make_pipeline(deep, 3, blocks=7, step_tokens=16, max_running=4)
    # The length of a shared prompt, of the answer, the priority, and the turns at which it comes and is cancelled.
    asks = st.tuples(
        st.integers(1, 90), st.integers(1, 40), st.sampled_from(Priority), st.integers(0, 20), st.integers(1, 150)
    )
    samplings = [SamplingParams(), SamplingParams(0.7, seed=3, frequency_penalty=1)]

    @settings(max_examples=30)
    @example([(29 + number, 40, Priority(2 - number // 2), 2 * number, 150) for number in range(6)], samplings[0])
    @example([(90, 5, Priority(0), 0, 3), (80, 9, Priority(0), 3, 99)], samplings[1])  # three chunks are disowned
    @given(st.lists(asks, min_size=2, max_size=7), st.sampled_from(samplings))
    def check(asks, sampling):
        sequences, expected, turn = {}, {}, 0
        while turn <= 20 or engine.batcher.sequences or engine.in_flight:
            for number, (length, count, priority, comes, stays) in enumerate(asks):
                if turn == comes:
                    request = make_request(range(100, 100 + length), count, priority=priority, sampling=sampling)
                    [expected[number]] = generate(plain, request)
                    sequences[number] = add(engine, replace(request, draft=[*expected[number][:9], 5]))
                elif turn == comes + stays and not sequences[number].transcript.finish:
                    engine.batcher.remove(sequences[number])
            if engine.batcher.sequences or engine.in_flight:
                step(engine)
            turn += 1
        for number, sequence in sequences.items():
            whole = expected[number]
            assert list(sequence.path) == (whole if sequence.transcript.finish else whole[: len(sequence.path)])
        assert engine.pool.in_use == 0

    check()
    assert engine.counters["preemptions"] and engine.counters["accepted_tokens"] and engine.counters["cached_tokens"]
    assert engine.counters["most_steps_in_flight"] == 3


def test_healing_ranked_lists_and_log_probabilities_are_those_of_one_stage(deep):
    tokenizer, text = Tokenizer(Checkpoint(str(deep))), tokenizing.source("textwrap")
    stopping = StopConditions(6, room=100)
    requests = [
        text_request(tokenizer, text[start : start + 150], stopping, logprobs=2) for start in range(0, 900, 150)
    ]
    requests += [text_request(tokenizer, each, stopping, ranked=RankedList(3)) for each in ("alpha be", text[:120])]
    phrases = Phrases(given=((5, 6, 7, 8, 9), (5, 6, 10), (11,), (11, 12, 13, 14)))
    requests.append(make_request(range(50, 90), ranked=RankedList(4, phrases=phrases)))
    requests.append(make_request(range(100, 230), 2, logprobs=1, score_prompt=True))
    assert sum(bool(request.tail) for request in requests) > 4

    def answers(engine):
        outputs = []
        run_to_end(engine, *requests, outputs=outputs)
        found = {request.attempt: [] for request in requests}
        for output in outputs:
            found[output.attempt] += [*(output.prompt_logprobs or ()), *(output.ranked or ())]
            found[output.attempt] += itertools.zip_longest(output.tokens, output.logprobs or ())
        return list(found.values())

    expected = answers(make_engine(deep))
    assert len(expected[-1]) == 129 + 2 and all(expected)
    assert answers(make_pipeline(deep, 3, step_tokens=16)) == expected
