"""Processes die, hang and drain in mid-stream, and the client's text is that of an undisturbed run."""

import asyncio
import itertools
import json
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import pytest

from foretype.client import Client, ForetypeError
from support import checkpoints
from support.cluster import Reply, eventually, running_cluster
from support.doctored_worker import POISON
from support.engines import generate, make_engine, make_request
from support.streams import Stream, busy, leader, slow_cluster


@pytest.fixture(scope="module")
def cluster(tiny):
    with slow_cluster(tiny, prefill=2, schedulers=2) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def engine(tiny):
    return make_engine(tiny)


@contextmanager
def disturbed(cluster, child, how):
    lost = cluster.metric("foretype_attempts_lost_total")
    child.signal(how)
    try:
        yield
    finally:
        child.signal(signal.SIGCONT)
        if how != signal.SIGSTOP:
            child.wait(60)
            status = child.process.returncode
            child.start()
        cluster.wait_until_ready()
    if how == signal.SIGTERM:
        assert status == 0
    else:
        assert cluster.metric("foretype_attempts_lost_total") > lost


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_decode_worker_is_lost(cluster, engine, how):
    stream = Stream(cluster.client, engine).read(5)
    with disturbed(cluster, busy(cluster, "decode"), how):
        stream.assert_undisturbed()


def test_a_prefill_worker_is_lost_in_mid_prompt(cluster, engine):
    prompt = random.Random(1).choices(range(3, 690), k=4000)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(cluster.client.complete, prompt, max_tokens=8, logprobs=0, ignore_eos=True)
        with disturbed(cluster, busy(cluster, "prefill"), signal.SIGKILL):
            assert (
                answer.result().logprobs
                == cluster.client.complete(prompt, max_tokens=8, logprobs=0, ignore_eos=True).logprobs
            )


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_standby_scheduler_takes_over(cluster, engine, how):
    old, running = leader(cluster), Stream(cluster.client, engine, max_tokens=200).read(5)
    with disturbed(cluster, old, how):
        Stream(cluster.client, engine).assert_undisturbed()
        running.assert_undisturbed()
    assert leader(cluster) is not old  # even one that was only paused comes back as a standby
    with cluster.redis() as client:
        assert [group["name"] for group in client.xinfo_groups("foretype:queue:tiny:interactive")] == [
            client.get("foretype:leader")
        ]


def test_running_streams_outlive_their_scheduler_without_being_sent_again(cluster, engine):
    old, computed = leader(cluster), cluster.counter("decode", "prompt_tokens_computed")
    streams = [Stream(cluster.client, engine, max_tokens=300) for _ in range(3)]
    for stream in streams:
        stream.read(2)
    abandoned = cluster.client.stream([5], max_tokens=2000, ignore_eos=True)
    next(abandoned)
    lost, generated = cluster.metric("foretype_attempts_lost_total"), cluster.statuses("decode")
    old.kill()
    abandoned.close()  # its cancellation goes to a scheduler that is dead
    eventually(lambda: leader(cluster) is not old)
    for stream in streams:
        stream.assert_undisturbed()
    assert cluster.metric("foretype_attempts_lost_total") == lost
    old.start()
    cluster.wait_until_ready()
    assert cluster.counter("decode", "prompt_tokens_computed") == computed + 1
    before = sum(status.counters.get("generated_tokens", 0) for status in generated)
    assert cluster.counter("decode", "generated_tokens") < before + 1500


def test_admitted_streams_are_not_refused_when_they_outnumber_the_queue(tiny, engine):
    with slow_cluster(tiny, prefill=0, max_running=6, max_queue=1) as cluster:
        streams = [Stream(cluster.client, engine, prompt_tokens=5, max_tokens=250) for _ in range(12)]
        for stream in streams:
            stream.read(1)
        cluster.stop(busy(cluster, "decode"))
        for stream in streams:
            stream.assert_undisturbed()
        assert cluster.metric("foretype_attempts_lost_total") > 1


def test_a_failed_hand_off_is_computed_by_its_receiver_and_released_at_once(tiny, engine):
    with slow_cluster(tiny, decode=1, mode="clumsy", handoff_lease_s=3600, lease_s=10) as cluster:
        for _ in range(3):
            Stream(cluster.client, engine, max_tokens=5).assert_undisturbed()
        assert cluster.counter("decode", "handoffs_failed") == 3  # which first waits until no block is in use


def test_an_offer_that_is_never_pulled_is_released(tiny):
    with slow_cluster(tiny, decode=1, mode="full", handoff_lease_s=3600, lease_s=10) as cluster:
        cluster.client.complete(list(range(100, 300)), max_tokens=1, deadline_ms=8000)  # it ends at prefill
        eventually(lambda: cluster.statuses("decode")[0].waiting)
        assert cluster.counter("decode", "handoffs") == 0  # which first waits until no block is in use


def test_requests_wait_for_the_only_worker_while_it_drains(tiny):
    with slow_cluster(tiny, decode=1, prefill=0, recovery_s=1, drain_s=300) as cluster, ThreadPoolExecutor() as pool:
        [old] = cluster.stack.children("decode-worker")
        running = cluster.client.stream([5], max_tokens=2000, ignore_eos=True)
        next(running)
        old.signal(signal.SIGTERM)
        eventually(lambda: cluster.request("/health").status == 503)
        time.sleep(1.5)
        waiting = pool.submit(cluster.client.complete, [6], max_tokens=2, ignore_eos=True)
        cluster.stack.spawn("decode-worker")
        assert waiting.result().usage.completion_tokens == 2


def test_an_answer_that_has_begun_does_not_go_on_with_other_weights(tiny, byte_tokenizer, tmp_path):
    other = checkpoints.build_model("qwen2", byte_tokenizer, seed=1, max_position_embeddings=4096)
    checkpoints.save(tmp_path, other, byte_tokenizer)
    with slow_cluster(tiny, decode=1, prefill=0, recovery_s=1, max_output_tokens=4000) as cluster:
        [old], stream = (
            cluster.stack.children("decode-worker"),
            cluster.client.stream([5], max_tokens=4000, ignore_eos=True),
        )
        next(stream)
        cluster.stack.spawn("decode-worker", model=f"tiny={tmp_path}")
        cluster.wait_until_ready()
        cluster.stop(old)
        with pytest.raises(ForetypeError, match="revision of tiny that began this answer"):
            list(stream)


def test_redis_restarts_empty(cluster, engine):
    streams = [Stream(cluster.client, engine, max_tokens=120).read(3) for _ in range(3)]
    [redis] = cluster.stack.children("redis")
    redis.kill()
    eventually(lambda: cluster.request("/health").status == 503)
    with ThreadPoolExecutor() as pool:
        arriving = pool.submit(Stream(cluster.client, engine).assert_undisturbed)
        redis.start()
        for stream in streams:
            stream.assert_undisturbed()
        arriving.result()
    cluster.wait_until_ready()


def test_a_new_gateway_holds_requests_until_it_has_found_the_cluster(cluster):
    expected, port = cluster.post("def f(", max_tokens=5).text, cluster.reserve_port()
    [redis] = cluster.stack.children("redis")
    redis.kill()  # which draws out the moment between listening and joining
    gateway = cluster.stack.spawn(
        "gateway", grpc_port=cluster.reserve_port(), http_port=port, lease_s=120, recovery_s=120
    )

    def listening():
        with suppress(ConnectionRefusedError):
            connection.connect()
            return True

    with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        eventually(listening)
        connection.request("POST", "/v1/completions", json.dumps({"prompt": "def f(", "max_tokens": 5}))
        time.sleep(0.2)
        redis.start()
        reply = Reply(connection.getresponse())
    gateway.signal(signal.SIGTERM)
    gateway.wait(60)
    cluster.stop(gateway)
    cluster.wait_until_ready()
    assert reply.status == 200, reply.raw
    assert reply.text == expected


def test_a_dead_gateways_work_is_cancelled_and_its_keys_go(cluster):
    port = cluster.reserve_port()
    gateway = cluster.stack.spawn("gateway", grpc_port=port, http_port=cluster.reserve_port())
    cluster.wait_until_ready()
    generated = cluster.counter("decode", "generated_tokens")
    with Client(f"127.0.0.1:{port}") as client:
        stream = client.stream([5], max_tokens=2000, ignore_eos=True)
        next(stream)
        cluster.stop(gateway)
        with pytest.raises(ForetypeError):
            list(stream)
    assert cluster.counter("decode", "generated_tokens") < generated + 1000
    with cluster.redis() as client:
        assert len(client.keys("foretype:inbox:gateway-*")) == 1
        assert all(client.pttl(key) > 0 for key in client.scan_iter())


@pytest.mark.parametrize("role", ["decode", "prefill", "scheduler", "gateway"])
def test_sigterm_drains(cluster, engine, role):
    stream = Stream(cluster.client, engine, prompt_tokens=400).read(1)
    child = {"decode": lambda: busy(cluster, role), "scheduler": lambda: leader(cluster)}.get(
        role, lambda: cluster.child(cluster.statuses(role)[0])
    )()
    lost = cluster.metric("foretype_attempts_lost_total")
    with disturbed(cluster, child, signal.SIGTERM):
        stream.assert_undisturbed()
        assert role in ("gateway", "scheduler") or cluster.metric("foretype_attempts_lost_total") == lost
    cluster.use_key(None)  # a new channel, which is not backing off


def test_work_stops_within_two_steps_of_an_unseen_disconnect(tiny, tmp_path):
    (tmp_path / "keys.toml").write_text('[[key]]\ntenant = "a"\nsecret = "k"\nmax_concurrent = 5')
    with (
        slow_cluster(tiny, decode=1, prefill=0, api_keys=tmp_path / "keys.toml", lease_s=20) as cluster,
        cluster.redis() as client,
    ):
        cluster.use_key("k")
        [worker], [gateway] = cluster.stack.children("decode-worker"), cluster.stack.children("gateway")
        [inbox] = client.keys("foretype:inbox:decode-*")
        with cluster.open_socket(prompt="x", max_tokens=2000, ignore_eos=True, temperature=1):
            busy(cluster, "decode")
            # Steps are counted from the moment at which the worker stands still, so no clock is involved.
            worker.signal(signal.SIGSTOP)
            time.sleep(0.2)
            [replies] = client.keys("foretype:inbox:gateway-*")
            steps = client.xinfo_stream(replies)["entries-added"]
        eventually(lambda: client.xlen(inbox))
        worker.signal(signal.SIGCONT)
        assert cluster.counter("decode", "cancelled") == 1 and gateway.is_running
        assert client.xinfo_stream(replies)["entries-added"] <= steps + 2
        assert cluster.metric('foretype_requests_total{outcome="cancelled"') == 1


def test_a_hung_worker_gives_up_its_requests(tiny, engine):
    with slow_cluster(tiny, decode=1, prefill=0, mode="hang", hang_s=1) as cluster:
        [hung] = cluster.stack.children("decode-worker")
        stream = Stream(cluster.client, engine, prompt_tokens=5).read(3)
        with cluster.open_socket(prompt=[POISON]):
            cluster.stack.spawn("decode-worker")
            stream.assert_undisturbed()
        assert not hung.is_running and "exiting" in cluster.log()


def test_a_request_that_kills_workers_is_retried_alone_and_then_refused(tiny, engine):
    with slow_cluster(tiny, decode=1, prefill=0, mode="poison", lease_s=1, recovery_s=120) as cluster:
        [worker], over, deaths = cluster.stack.children("decode-worker"), threading.Event(), []

        def supervise():
            while not over.wait(0.05):
                if not worker.is_running:
                    deaths.append(worker.process.returncode)
                    worker.start()

        with ThreadPoolExecutor() as pool:
            pool.submit(supervise)
            try:
                mates = [Stream(cluster.client, engine, prompt_tokens=5, max_tokens=100).read(1) for _ in range(3)]
                with pytest.raises(ForetypeError, match="running this request alone"):
                    cluster.client.complete([5, POISON])
                for mate in mates:
                    mate.assert_undisturbed()
            finally:
                over.set()
        assert len(deaths) == 4


def test_with_no_worker_left_a_request_ends_with_the_reason(tiny):
    with slow_cluster(tiny, decode=1, prefill=0, lease_s=1, recovery_s=1) as cluster:
        stream = cluster.client.stream([5], max_tokens=2000, ignore_eos=True)
        next(stream)
        cluster.stop(*cluster.stack.children("decode-worker"))
        with pytest.raises(ForetypeError, match="no decode worker") as failure:
            list(stream)
        assert failure.value.code.name == "UNAVAILABLE"
        assert [cluster.request("/health").status, cluster.post("x").status] == [503, 503]


async def test_urgent_work_preempts_bulk_and_bulk_does_not_starve(tiny):
    with slow_cluster(
        tiny, decode=1, prefill=0, max_running=2, max_queue=3, aging_s=1, lease_s=10, type_through_mb=0
    ) as cluster:
        async with cluster.async_client() as client:
            bulk = [client.stream([5 + n], max_tokens=2000, ignore_eos=True, priority="batch") for n in range(2)]
            for stream in bulk:
                await anext(stream)
            queued = [asyncio.create_task(client.complete([9], priority="batch")) for _ in range(4)]
            [shed], _ = await asyncio.wait(queued, return_when=asyncio.FIRST_COMPLETED)
            assert shed.exception().code.name == "RESOURCE_EXHAUSTED" and shed.exception().retry_after_s > 0
            await client.complete([7], max_tokens=3)  # and afterwards both of the bulk are still going
            await asyncio.to_thread(
                eventually, lambda: any(status.running == 2 for status in cluster.statuses("decode"))
            )
            for task in queued:
                task.cancel()
            for stream in bulk:
                await stream.aclose()

            async def keep_typing():
                while True:
                    await client.complete([8], max_tokens=5, ignore_eos=True)

            load = [asyncio.create_task(keep_typing()) for _ in range(4)]
            await asyncio.sleep(0.5)
            assert (
                await client.complete([9], max_tokens=5, ignore_eos=True, priority="batch")
            ).usage.completion_tokens == 5
            assert all(task.cancel() for task in load)
        assert await asyncio.to_thread(cluster.counter, "decode", "preemptions") >= 1


def test_other_weights_under_the_same_name_drop_no_request_and_share_no_kv(tiny, byte_tokenizer, tmp_path):
    checkpoints.save(tmp_path, checkpoints.build_model("qwen2", byte_tokenizer, seed=1), byte_tokenizer)
    prompts = [list(range(start, start + 150)) for start in range(100, 104)]
    answers = {
        model: generate(make_engine(model), *(make_request(prompt, 10) for prompt in prompts))
        for model in (tiny, tmp_path)
    }
    with running_cluster(model=f"tiny={tiny}") as cluster, ThreadPoolExecutor() as pool:
        over = threading.Event()

        def ask(prompt, **options):
            return cluster.client.complete(prompt, max_tokens=10, ignore_eos=True, **options)

        def keep_asking():
            for count in itertools.count():
                assert ask(prompts[count % 3], logprobs=0).token_ids in [each[count % 3] for each in answers.values()]
                if over.wait(0.02):
                    return count

        assert ask(prompts[3]).token_ids == answers[tiny][3]
        load = pool.submit(keep_asking)
        try:
            old = cluster.stack.children("prefill-worker") + cluster.stack.children("decode-worker")
            for service in ("prefill-worker", "decode-worker"):
                cluster.stack.spawn(service, model=f"tiny={tmp_path}")
            cluster.wait_until_ready()
            for child in old:
                child.signal(signal.SIGTERM)
                child.wait(60)
        finally:
            over.set()
        assert load.result() > 10
        answer = ask(prompts[3])
        assert (answer.token_ids, answer.usage.cached_tokens) == (answers[tmp_path][3], 0)


def test_queued_requests_move_to_weights_with_a_smaller_context_if_they_fit(tiny, byte_tokenizer, tmp_path):
    model = checkpoints.build_model("qwen2", byte_tokenizer, seed=1, max_position_embeddings=256)
    checkpoints.save(tmp_path, model, byte_tokenizer)
    fitting, too_long = list(range(100, 250)), list(range(100, 400))
    [expected] = generate(make_engine(tmp_path), make_request(fitting, 10))
    settings = {"model": f"tiny={tiny}", "prefill": 0, "lease_s": 60, "recovery_s": 2}
    with running_cluster(**settings) as cluster, ThreadPoolExecutor() as pool:
        [scheduler], [old] = cluster.stack.children("scheduler"), cluster.stack.children("decode-worker")
        scheduler.signal(signal.SIGSTOP)  # so that both stay in the queue of the old weights
        try:
            moved, stranded = (
                pool.submit(cluster.client.complete, prompt, max_tokens=10, ignore_eos=True)
                for prompt in (fitting, too_long)
            )
            eventually(lambda: cluster.statuses("gateway")[0].running == 2)
            cluster.stack.spawn("decode-worker", model=f"tiny={tmp_path}")
            cluster.wait_until_ready()
            old.signal(signal.SIGTERM)
            old.wait(60)
        finally:
            scheduler.signal(signal.SIGCONT)
        assert moved.result().token_ids == expected
        with pytest.raises(ForetypeError, match="context of 256, and this request needs 310"):
            stranded.result()
