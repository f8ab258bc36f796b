"""A draft model in a worker's loop. It may save steps, and must change no token."""

import random
import time
from types import SimpleNamespace

import pytest
import torch

from foretype.engine.drafter import Drafter
from foretype.engine.sequence import Sequence
from foretype.model.checkpoint import Checkpoint
from foretype.protocol.errors import StartupError
from foretype.protocol.names import Role
from foretype.protocol.request import SamplingParams, StopConditions
from foretype.startup.settings import WorkerSettings
from foretype.text.tokenizer import Tokenizer
from foretype.worker.draft_model import DraftModel
from foretype.worker.loading import load_model
from foretype.worker.loop import StepLoop
from support import checkpoints
from support.devices import DEVICE, TRITON
from support.engines import generate, make_engine, make_request, run_loop_until_idle, text_request
from support.pipelines import make_pipeline

ROWS_ARE_FREE, QUICK = (1.0, 1e-3), (1e-2, 1e-4)


def prompt(seed, length=20):
    return random.Random(seed).choices(range(3, 690), k=length)


def with_fixed_times(engine, times):
    """So that what is drafted does not depend on how busy the machine is."""
    timer = engine.step_timer
    timer.step_s, timer.token_s = times
    timer.observe = timer.scale = lambda *_: None
    return engine


async def serve(engine, draft, *requests, window=64, times=(ROWS_ARE_FREE, QUICK)):
    drafter = Drafter(with_fixed_times(engine, times[0]), with_fixed_times(draft, times[1]), window)
    link = SimpleNamespace(id_beside=str, now=time.monotonic, send=lambda *_: None)
    loop = StepLoop(engine, engine.runner, link, aging_s=60, draft_model=DraftModel(drafter, draft.runner))
    sequences = [Sequence(request, engine.vocabulary) for request in requests]
    for sequence in sequences:
        loop.add(sequence)
    await run_loop_until_idle(loop)
    assert engine.pool.in_use == draft.pool.in_use == 0
    return [list(sequence.path) for sequence in sequences]


@pytest.fixture(scope="module")
def stranger(tmp_path_factory, byte_tokenizer):
    """The same tokenizer, other weights, and a vocabulary that is padded further."""
    model = checkpoints.build_model("llama", byte_tokenizer, seed=1, vocab_size=1024)
    return checkpoints.save(tmp_path_factory.mktemp("stranger"), model, byte_tokenizer)


@pytest.mark.parametrize("shape", ["plain", "planning ahead", "pipeline"])
async def test_a_good_draft_model_saves_most_steps(opinionated, shape):
    overlap = shape == "planning ahead"
    engine = make_pipeline(opinionated, 2) if shape == "pipeline" else make_engine(opinionated, overlap=overlap)
    request = make_request(prompt(0), 40)
    answers = await serve(engine, make_engine(opinionated, overlap=overlap), request)
    assert answers == generate(make_engine(opinionated, speculate=False), request)
    assert engine.counters["steps"] <= 16 and engine.counters["accepted_tokens"] >= 24


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("good", [True, False], ids=["good", "bad"])
async def test_no_answer_changes_in_a_mixed_batch(opinionated, stranger, good, overlap):
    tokenizer = Tokenizer(Checkpoint(str(opinionated)))
    requests = [
        make_request(prompt(1, 200), 90),  # its window moves on in mid-answer
        make_request(prompt(2), 30, sampling=SamplingParams(temperature=0.7, seed=3, frequency_penalty=0.5)),
        make_request(prompt(3), 2),
        make_request(prompt(4), 20, logprobs=2),
        text_request(tokenizer, "def main(argu", StopConditions(20, 40, stops=(b"e",))),
    ]
    engine, draft = make_engine(opinionated, overlap=overlap), make_engine(opinionated if good else stranger, blocks=4)
    answers = await serve(engine, draft, *requests, window=24)
    assert answers == generate(make_engine(opinionated, speculate=False), *requests)
    assert engine.counters["draft_model_tokens"]


@pytest.mark.parametrize("kind", [pytest.param("cuda", marks=TRITON)])
async def test_both_models_on_the_cuda_runner(opinionated, kind):
    engine, draft = (make_engine(opinionated, 8, 16, 2, kind, DEVICE, context=64) for _ in range(2))
    [answer] = await serve(engine, draft, make_request(prompt(0, 6), 8), window=16)
    checkpoints.assert_greedy(checkpoints.load_oracle(opinionated), prompt(0, 6), answer)
    assert engine.counters["accepted_tokens"] and engine.counters["steps"] < 8


async def test_it_reads_only_the_end_of_a_long_prompt_and_keeps_that_within_its_scope(opinionated):
    engine, draft, text = make_engine(opinionated), make_engine(opinionated), prompt(0, 420)

    async def tokens_read(tokens, **fields):
        before = draft.counters["prompt_tokens_computed"]
        await serve(engine, draft, make_request(tokens, 4, **fields))
        return draft.counters["prompt_tokens_computed"] - before

    assert 64 <= await tokens_read(text) < 128
    assert await tokens_read([*text, 5]) < 12
    assert 64 <= await tokens_read(text, cache_salt="somebody else") < 128


@pytest.mark.parametrize("times", [(ROWS_ARE_FREE, ROWS_ARE_FREE), ((1.0, 1.0), QUICK)], ids=["slow", "rows are dear"])
async def test_it_does_not_run_where_it_cannot_pay(opinionated, times):
    engine, draft = make_engine(opinionated), make_engine(opinionated)
    await serve(engine, draft, make_request(prompt(0), 20), times=times)
    assert not draft.counters["steps"]


async def test_a_draft_model_that_is_always_wrong_is_mostly_left_alone(opinionated, stranger):
    engine, draft = make_engine(opinionated), make_engine(stranger)
    await serve(engine, draft, make_request(prompt(0), 400), times=(ROWS_ARE_FREE, (0.2, 1e-4)))
    assert 0 < draft.counters["steps"] < engine.counters["steps"] / 2


async def test_a_draft_step_without_memory_costs_only_its_draft(opinionated):
    engine, draft, request = make_engine(opinionated), make_engine(opinionated), make_request(prompt(0), 10)

    def fail(plan):
        raise MemoryError

    draft.runner.submit = fail
    assert await serve(engine, draft, request) == generate(make_engine(opinionated), request)


def test_only_a_decode_worker_loads_it_and_the_revision_stays(tiny, stranger, tmp_path):
    common = {"model": str(tiny), "backend": "cpu", "run_dir": tmp_path, "threads": 1, "kv_cache_tokens": 256}
    settings = WorkerSettings(**common, draft_model=str(stranger))
    decode, prefill = load_model(settings, Role.DECODE), load_model(settings, Role.PREFILL)
    assert decode.draft and not prefill.draft and decode.revision == prefill.revision


def test_another_tokenizer_is_refused_by_name(tiny, tmp_path):
    other = checkpoints.load_oracle_tokenizer("distilbert/distilgpt2").backend_tokenizer
    folder = checkpoints.save(tmp_path / "other", checkpoints.build_model("llama", other), other, torch.bfloat16)
    settings = WorkerSettings(model=str(tiny), draft_model=str(folder), backend="cpu", run_dir=tmp_path)
    with pytest.raises(StartupError, match=f"draft model {folder} has another tokenizer than {tiny}: its token 0"):
        load_model(settings, Role.DECODE)


def test_a_draft_model_that_was_replaced_is_read_afresh(tiny, byte_tokenizer, tmp_path):
    common = {"model": str(tiny), "backend": "cpu", "run_dir": tmp_path, "threads": 1, "kv_cache_tokens": 256}
    for size in (1024, 2048):
        model = checkpoints.build_model("llama", byte_tokenizer, vocab_size=size)
        folder = checkpoints.save(tmp_path / "draft", model, byte_tokenizer)
        loaded = load_model(WorkerSettings(**common, draft_model=str(folder)), Role.DECODE)
        assert len(loaded.draft.engine.vocabulary.pieces) == size
