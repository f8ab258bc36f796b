"""The way of a request: queues, hand-off, the running batch, cancellation."""

import asyncio
import random
import signal

import pytest

from foretype.client import ForetypeError
from foretype.protocol.request import SamplingParams
from foretype.v1.completion_pb2 import FINISH_REASON_CANCELLED
from support import checkpoints
from support.cluster import eventually, running_cluster
from support.doctored_worker import wrapper
from support.engines import generate, make_engine, make_request

ENDLESS = {"max_tokens": 2000, "ignore_eos": True, "temperature": 1.0}
_random = random.Random(0)


def fresh_prompt(length):
    return _random.choices(range(3, 690), k=length)


@pytest.fixture(scope="module")
def cluster(tiny):
    with running_cluster(model=f"tiny={tiny}", type_through_mb=0, kv_cache_tokens=4096) as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("settings", "transport"),
    [
        ({}, "shm"),
        ({"transport": "tcp", "disaggregation": "always", "prefill": 2, "decode": 2}, "tcp"),
        ({"disaggregation": "always", "kv_cache_tokens": 512, "step_tokens": 33}, "shm"),
    ],
    ids=["auto", "always over tcp", "a full pool"],
)
async def test_every_way_gives_the_same_tokens(tiny, settings, transport):
    prompts = [fresh_prompt(length) for length in (3, 31, 32, 33, 64, 130, 200, 290)]
    asks = [(prompt, temperature) for prompt in prompts for temperature in (0.0, 1.0)]
    engine = make_engine(tiny, speculate=False)
    expected = [
        generate(engine, make_request(prompt, 40, sampling=SamplingParams(heat, seed=5)))[0] for prompt, heat in asks
    ]
    with running_cluster(model=f"tiny={tiny}", type_through_mb=0, **settings) as cluster:
        async with cluster.async_client() as client:

            async def ask(prompt, temperature):
                return (
                    await client.complete(prompt, max_tokens=40, temperature=temperature, seed=5, ignore_eos=True)
                ).token_ids

            assert await asyncio.gather(*(ask(*each) for each in asks)) == expected  # cold, among 16
            assert [await ask(*each) for each in asks] == expected  # alone, and cached where there was room
        assert cluster.counter("decode", "handoffs") >= (32 if "disaggregation" in settings else 3)
        assert cluster.counter("decode", "handoffs_failed") == 0
        assert {name for status in cluster.statuses("decode") for name in status.transports.values()} == {transport}


async def test_workers_that_plan_ahead_give_the_same_tokens_while_blocks_change_hands(tiny):
    shared = fresh_prompt(50)
    asks = [(shared[: 7 * number] + fresh_prompt(5 + 9 * number), 3 + number % 5 * 4) for number in range(14)]
    engine = make_engine(tiny, speculate=False)
    expected = [generate(engine, make_request(prompt, count))[0] for prompt, count in asks]
    options = {"type_through_mb": 0, "kv_cache_tokens": 512, "direct_tail_tokens": 40, "start": False}
    with running_cluster(model=f"tiny={tiny}", **options) as cluster:
        for service in ("gateway", "scheduler"):
            cluster.stack.spawn(service)
        for service in ("prefill-worker", "decode-worker"):
            cluster.stack.spawn(service, wrapper("ahead"))
        cluster.wait_until_ready()
        async with cluster.async_client() as client:
            for _ in range(2):
                calls = (client.complete(prompt, max_tokens=count, ignore_eos=True) for prompt, count in asks)
                assert [answer.token_ids for answer in await asyncio.gather(*calls)] == expected
        assert cluster.counter("decode", "handoffs") >= 5 and cluster.counter("decode", "handoffs_failed") == 0


def test_the_reference_back_end_serves_too(tiny):
    prompt = fresh_prompt(200)
    with running_cluster(model=f"tiny={tiny}", backend="reference") as cluster:
        answer = cluster.client.complete(prompt, max_tokens=20, ignore_eos=True)
        assert (cluster.counter("decode", "handoffs"), cluster.counter("decode", "prompt_tokens_computed")) == (1, 0)
    checkpoints.assert_greedy(checkpoints.load_oracle(tiny), prompt, answer.token_ids)


def changes(cluster, action, *counters):
    before = [cluster.counter(*counter.split()) for counter in counters]
    action()
    return [cluster.counter(*counter.split()) - old for counter, old in zip(counters, before, strict=True)]


COMPUTED = ("prefill prompt_tokens_computed", "decode prompt_tokens_computed")


def test_decode_answers_from_handed_off_kv(cluster, tiny):
    prompt, answers = fresh_prompt(300), []

    def ask():
        answers.append(cluster.client.complete(prompt, max_tokens=20, ignore_eos=True))

    assert changes(cluster, ask, *COMPUTED, "decode handoffs", "decode generated_tokens") == [300, 0, 1, 19]
    assert [answers[0].token_ids] == generate(make_engine(tiny), make_request(prompt, 20))


def test_a_warm_up_is_handed_off_and_the_next_keystroke_goes_straight_to_decode(cluster):
    prompt = fresh_prompt(300)
    assert cluster.client.complete(prompt, max_tokens=0).finish_reason == "length"

    def type_on():
        assert cluster.client.complete([*prompt[:290], 1, 1], max_tokens=2).usage.cached_tokens == 290

    assert changes(cluster, type_on, *COMPUTED) == [0, 2]


def test_only_the_blocks_that_decode_lacks_are_handed_off(cluster):
    start = fresh_prompt(320)
    [whole] = changes(cluster, lambda: cluster.client.complete(start, max_tokens=1), "decode handoff_bytes_shm")
    longer = start + fresh_prompt(160)
    assert changes(cluster, lambda: cluster.client.complete(longer, max_tokens=1), "decode handoff_bytes_shm") == [
        whole // 2
    ]


def test_choices_share_one_prefill_and_differ(cluster):
    prompt, answers = fresh_prompt(400), []
    computed = changes(
        cluster, lambda: answers.extend(cluster.client.complete(prompt, n=3, temperature=1.0).choices), *COMPUTED
    )
    assert sum(computed) == 402 and len({choice.text for choice in answers}) == 3


def test_the_first_token_leaves_without_the_hand_off(cluster):
    [decode] = cluster.stack.children("decode-worker")
    decode.signal(signal.SIGSTOP)
    try:
        stream = cluster.client.stream(fresh_prompt(300), max_tokens=5, ignore_eos=True)
        assert len(next(stream).token_ids) == 1
    finally:
        decode.signal(signal.SIGCONT)
    assert list(stream)[-1].usage.completion_tokens == 5


def test_a_request_joins_a_running_batch(tiny):
    with running_cluster(model=f"tiny={tiny}", prefill=0, max_output_tokens=4000) as cluster:
        running = cluster.client.stream([5], max_tokens=4000, ignore_eos=True, temperature=1.0)
        next(running)
        assert cluster.client.complete([6], max_tokens=3, ignore_eos=True).usage.completion_tokens == 3
        running.close()
        assert cluster.counter("decode", "largest_batch") == 2


def test_entries_have_readable_fields_and_are_gone_afterwards(cluster):
    [scheduler], key = cluster.stack.children("scheduler"), "foretype:queue:tiny:batch"
    scheduler.signal(signal.SIGSTOP)
    try:
        with cluster.open_socket(prompt=[5, 6, 7], max_tokens=9, priority="batch"), cluster.redis() as client:
            [(_, fields)] = eventually(lambda: client.xrange(key))
            assert len(client.xinfo_groups(key)) == 1
    finally:
        scheduler.signal(signal.SIGCONT)
    assert (fields[b"tenant"], fields[b"prompt_tokens"], fields[b"max_tokens"]) == (b"anonymous", b"3", b"9")


def test_a_foreign_entry_is_dropped(cluster):
    with cluster.redis() as client:
        for key in client.scan_iter(_type="stream"):
            client.xadd(key, {"hello": "world"})
            client.xadd(key, {"body.v1": b"\xc1junk"})
    assert cluster.client.complete([5], max_tokens=2, ignore_eos=True).usage.completion_tokens == 2


def test_a_deadline_stops_the_work(cluster):
    def ask():
        with pytest.raises(ForetypeError, match="deadline") as failure:
            cluster.client.complete([5], deadline_ms=30, **ENDLESS)
        assert failure.value.code.name == "DEADLINE_EXCEEDED"
        cluster.assert_clean()  # a worker that is still busy would have the next one refused early
        assert cluster.post([5], deadline_ms=30, **ENDLESS).status == 504

    assert changes(cluster, ask, "decode generated_tokens")[0] < 2000


def test_a_newer_request_in_a_session_cancels_the_older_and_reuses_its_kv(cluster):
    prompt = fresh_prompt(80)
    older, unrelated = (
        cluster.client.stream(prompt, session="a", **ENDLESS),
        cluster.client.stream([5], session="b", **ENDLESS),
    )
    next(older), next(unrelated)
    assert cluster.client.complete([*prompt, 1], session="a", max_tokens=1).usage.cached_tokens >= 80
    *_, last = older
    assert last.finish_reason == FINISH_REASON_CANCELLED
    assert list(unrelated)[-1].usage.completion_tokens == 2000


async def test_a_thousand_cancellations_leave_nothing_behind(cluster):
    witness = fresh_prompt(150)
    expected = cluster.client.complete(witness, max_tokens=10).text
    async with cluster.async_client() as client:

        async def abandon(count):
            for _ in range(count):
                call = asyncio.create_task(client.complete(fresh_prompt(_random.choice([5, 150, 400])), **ENDLESS))
                await asyncio.sleep(_random.expovariate(1 / 0.06))
                call.cancel()

        await asyncio.gather(*(abandon(100) for _ in range(10)))
    assert cluster.client.complete(witness, max_tokens=10).text == expected
    assert all(cluster.counter(role, "cancelled") for role in ("prefill", "decode"))
    assert cluster.metric("foretype_attempts_lost_total") == 0


def test_an_expired_hand_off_is_computed_again(tiny):
    prompts = [fresh_prompt(400) for _ in range(2)]
    expected = [generate(make_engine(tiny), make_request(prompt, 10))[0] for prompt in prompts]
    with running_cluster(model=f"tiny={tiny}", handoff_lease_s=0.3, start=False) as cluster:
        for service in ("gateway", "scheduler", "decode-worker"):
            cluster.stack.spawn(service)
        cluster.stack.spawn("prefill-worker", kv_cache_tokens=512)
        cluster.wait_until_ready()
        cluster.client.complete(fresh_prompt(200), max_tokens=1)
        cluster.assert_clean()
        [decode] = cluster.stack.children("decode-worker")
        decode.signal(signal.SIGSTOP)
        # The second prompt only fits once the first one's lease has run out, and then it takes the same blocks.
        streams = [cluster.client.stream(prompt, max_tokens=10, ignore_eos=True) for prompt in prompts]
        firsts = [next(stream) for stream in streams]
        decode.signal(signal.SIGCONT)
        answers = [
            [token for each in (first, *stream) for token in each.token_ids]
            for first, stream in zip(firsts, streams, strict=True)
        ]
        assert answers == expected and cluster.counter("decode", "handoffs_failed") >= 1
