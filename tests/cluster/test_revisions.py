"""Workers of one model that differ in arithmetic or in transports, in one cluster."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from foretype.client import ForetypeError
from support.cluster import eventually, running_cluster
from support.engines import make_engine, make_request, outputs_of
from support.programs import foretype
from support.streams import Stream, slow_cluster

PRECISIONS = ("fast", "exact")


def prompt(seed):
    return random.Random(seed).choices(range(3, 690), k=200)


def shown_status(cluster):
    return " ".join(foretype("status", "--redis-url", cluster.settings.redis_url).stdout.split())


def test_each_precision_hands_off_to_its_own_kind(tiny):
    engines = [make_engine(tiny, precision=precision) for precision in PRECISIONS]

    def expected(seed):
        for engine in engines:
            outputs = outputs_of(engine, make_request(prompt(seed), 6, logprobs=0))
            yield pytest.approx([each.value for output in outputs for each in output.logprobs], abs=1e-6)

    def ask(seed):
        answer = cluster.client.complete(prompt(seed), max_tokens=6, logprobs=0, ignore_eos=True, session=str(seed))
        return [each.logprob for each in answer.logprobs]

    with running_cluster(model=f"tiny={tiny}", start=False) as cluster:
        for service in ("gateway", "scheduler", "decode-worker"):
            cluster.stack.spawn(service)
        cluster.stack.spawn("prefill-worker", precision="exact")
        cluster.stack.spawn("prefill-worker", transport="gloo")
        cluster.wait_until_ready()
        assert ask(0) == next(expected(0))
        assert (cluster.counter("prefill", "prefilled"), cluster.counter("decode", "handoffs_failed")) == (0, 0)
        assert shown_status(cluster).count("gets no work") == 2
        assert "--transport allows gloo" in shown_status(cluster)

        cluster.stack.spawn("prefill-worker")
        cluster.stack.spawn("decode-worker", precision="exact")
        cluster.wait_until_ready()
        assert all(ask(seed) in list(expected(seed)) for seed in range(1, 25))
        counts = [cluster.counter("decode", name) for name in ("handoffs", "handoffs_failed")]
        assert counts == [24, 0] and all(status.counters.get("handoffs") for status in cluster.statuses("decode"))
        shown = shown_status(cluster)
        assert shown.count("gets no work") == 1
        assert all(f"tiny at {status.revision} From" in shown for status in cluster.statuses("decode"))


def test_an_answer_that_has_begun_does_not_go_on_in_another_precision(tiny):
    with slow_cluster(tiny, decode=1, prefill=0, recovery_s=1, max_output_tokens=4000) as cluster:
        [fast] = cluster.stack.children("decode-worker")
        stream = cluster.client.stream([5], max_tokens=4000, ignore_eos=True)  # 80 s of slow steps
        next(stream)
        cluster.stack.spawn("decode-worker", precision="exact")
        cluster.wait_until_ready()
        cluster.stop(fast)
        with pytest.raises(ForetypeError, match="began this answer") as failure:
            list(stream)
        assert failure.value.code.name == "UNAVAILABLE"
        assert cluster.counter("decode", "generated_tokens") == 0
        Stream(cluster.client, make_engine(tiny, precision="exact"), max_tokens=8).assert_undisturbed()


def test_a_queued_request_that_moves_to_other_weights_names_those_everywhere(tiny):
    with (
        slow_cluster(tiny, decode=1, prefill=0, max_running=1, recovery_s=120) as cluster,
        ThreadPoolExecutor() as pool,
    ):
        [old] = cluster.stack.children("decode-worker")
        blocking = cluster.client.stream([5], max_tokens=2000, ignore_eos=True)  # 40 s of slow steps
        next(blocking)
        over_grpc = pool.submit(cluster.client.complete, "x", max_tokens=2, ignore_eos=True)
        over_http = pool.submit(cluster.post, "y", max_tokens=2, ignore_eos=True)
        eventually(lambda: sum(cluster.stack.snapshot().queues.values()) == 2)
        cluster.stack.spawn("decode-worker", precision="exact")
        cluster.stop(old)
        answer, reply = over_grpc.result(), over_http.result().json
        blocking.close()
        [new] = [status.revision for status in cluster.statuses("decode")]
        assert answer.revision == reply["system_fingerprint"] == new
        assert eventually(lambda: cluster.logged(request_id=answer.request_id, message="request"))[0]["revision"] == new
        cluster.client.report(answer.request_id, "shown")
        assert [row.revision for row in eventually(lambda: cluster.statuses("gateway")[0].acceptance)] == [new]
