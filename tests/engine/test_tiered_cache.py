"""An engine with a small pool and a host tier answers as one that computes everything."""

import random

import pytest
from msgspec.structs import replace

from foretype.engine.sequence import Sequence
from foretype.protocol.request import Priority
from support.engines import add, generate, make_engine, make_request, run_to_end, step
from support.pipelines import make_pipeline


def prompt(seed, length):
    return random.Random(seed).choices(range(3, 690), k=length)


@pytest.fixture(scope="module")
def plain(tiny):
    return make_engine(tiny, speculate=False, prefix_cache=False)


@pytest.mark.parametrize(
    "options", [{}, {"precision": "exact"}, {"kind": "reference"}, {"kind": "reference", "fp8_kv": True}], ids=str
)
def test_an_editor_that_comes_back_finds_its_prompt_and_another_tenant_does_not(tiny, options):
    engine = make_engine(tiny, blocks=6, host_blocks=24, **options)
    uncached = make_engine(tiny, prefix_cache=False, **options)
    typed_on = prompt(0, 150) + prompt(9, 3)
    for seed in range(3):
        generate(engine, make_request(prompt(seed, 150)))
    for tenant, cached, restored in (("stranger", 0, 0), ("tenant", 150, 5)):
        [sequence] = run_to_end(engine, make_request(typed_on, tenant=tenant))
        assert (sequence.cached_tokens, engine.counters["blocks_restored"]) == (cached, restored)
        assert list(sequence.path) == generate(uncached, sequence.request)[0]


@pytest.mark.parametrize("shape", ["one step at a time", "planning ahead", "pipeline"])
def test_no_token_changes_while_sequences_come_go_and_are_preempted(tiny, plain, shape):
    sizes = {"blocks": 8, "host_blocks": 10, "step_tokens": 40, "max_running": 3}
    if shape == "pipeline":
        engine = make_pipeline(tiny, 2, **sizes)
    else:
        engine = make_engine(tiny, overlap=shape == "planning ahead", **sizes)
    engine.step_timer.step_s, engine.step_timer.token_s = 1.0, 1e-6  # so that drafts are long
    chance, sequences = random.Random(0), []
    while len(sequences) < 80 or engine.batcher.sequences or engine.in_flight:
        if len(sequences) < 80 and len(engine.batcher.sequences) < 3:
            tokens = prompt(chance.randrange(5), chance.randrange(20, 110)) + prompt(len(sequences), 2)
            request = make_request(tokens, chance.randrange(1, 50), priority=chance.choice(list(Priority)))
            [expected] = generate(plain, request)
            sequences.append((add(engine, replace(request, draft=expected * chance.randrange(2))), expected))
        if chance.random() < 0.2:
            engine.batcher.admit()  # so that some leave between their restore and its plan
            if engine.batcher.sequences and chance.random() < 0.3:
                engine.batcher.remove(chance.choice(list(engine.batcher.sequences.values())))
        if engine.batcher.sequences or engine.in_flight:
            step(engine)
    for sequence, expected in sequences:
        assert list(sequence.path) == expected[: len(sequence.path)]
    counters = engine.counters
    assert counters["blocks_restored"] > 20 and counters["preemptions"] and counters["accepted_tokens"]
    assert engine.pool.in_use == 0


def test_a_block_that_a_draft_evicts_is_saved_before_the_step_writes_to_it(tiny, plain):
    engine = make_engine(tiny, blocks=3, host_blocks=4, context=96)
    engine.step_timer.step_s, engine.step_timer.token_s = 1.0, 1e-6
    paused, drafting = make_request(prompt(0, 63), 2), make_request(prompt(1, 31), 10)
    generate(engine, paused)
    add(engine, replace(drafting, draft=generate(plain, drafting)[0]))
    planned = step(engine)
    assert planned.tokens > 32 and planned.plan.block_copies == [(1, 3)]
    run_to_end(engine)
    again = make_request(paused.prompt)
    assert generate(engine, again) == generate(plain, again)


def test_an_abandoned_step_keeps_what_it_saved_and_restored(tiny, plain):
    engine = make_engine(tiny, blocks=5, host_blocks=12)
    requests = [make_request(prompt(seed % 2, 140), 6) for seed in range(4)]
    for request in requests[:2]:
        generate(engine, request)
    sequence = add(engine, requests[2])
    engine.batcher.admit()
    engine.runner.submit(engine.plan(engine.next_batch()).plan)
    engine.abandon_newest()
    run_to_end(engine)
    assert [list(sequence.path), *generate(engine, requests[3])] == generate(plain, *requests[2:])
    assert engine.counters["cached_tokens"] == 2 * 139


def test_a_hand_off_waits_until_the_blocks_that_it_evicts_are_saved(tiny):
    engine = make_engine(tiny, blocks=4, host_blocks=8, overlap=True)
    generate(engine, make_request(prompt(0, 120), 1))
    engine.batcher.add(Sequence(make_request(prompt(1, 100)), engine.vocabulary, offered_tokens=100))
    [sequence] = engine.batcher.admit()
    last_step = engine.last_step_to_touch(set(sequence.table.ids))
    planned = step(engine)
    assert {source for source, _ in planned.plan.block_copies} == set(sequence.table.ids)
    assert not engine.is_over(last_step)
    step(engine)
    assert engine.is_over(last_step)
