"""What the scheduler lets a prefill worker overwrite after a hand-off, and how it routes afterwards."""

import pytest

from foretype.protocol.messages import Placed
from support.scheduling import Bench, prompt


def make_bench(recycles_kv=True, **settings):
    bench = Bench(**settings)
    bench.members["prefill0"].recycles_kv = recycles_kv
    bench.beat()
    return bench


def serve(bench, tokens):
    attempt = bench.submit(tokens)
    bench.finish(attempt)
    return attempt


def expendable(bench):
    return [each.expendable_from for batch in bench.sent["prefill0"] for each in batch.assignments]


def test_a_start_that_comes_back_is_kept():
    bench, header = make_bench(), prompt(128)
    for _ in range(3):
        serve(bench, header + prompt(500))
    assert expendable(bench) == [0, 4, 4]


@pytest.mark.parametrize("settings", [{"recycles_kv": False}, {"disaggregation": "always"}])
def test_everything_is_kept_where_that_is_free_or_needed(settings):
    bench = make_bench(**settings)
    serve(bench, prompt(500))
    assert expendable(bench) == [None]


@pytest.mark.parametrize(("recycles_kv", "prefill_worker"), [(True, None), (False, "prefill0")])
def test_no_prompt_is_sent_after_kv_that_may_have_been_overwritten(recycles_kv, prefill_worker):
    bench, start = make_bench(recycles_kv), prompt(1024)
    serve(bench, start)
    longer = serve(bench, start + prompt(200))
    assert bench.told(Placed)[longer].prefill_worker == prefill_worker


@pytest.mark.parametrize(("kv_idle_s", "prefill_worker"), [(60, "prefill0"), (0, None)])
def test_a_prompt_that_its_worker_has_dropped_as_idle_is_prefilled_again(kv_idle_s, prefill_worker):
    bench, idle, busy = make_bench(), prompt(1024), prompt(1024)
    bench.members["decode0"].kv_idle_s = kv_idle_s
    serve(bench, idle)
    for _ in range(5):
        bench.now += 20
        latest = serve(bench, busy)
        bench.beat()
    assert bench.told(Placed)[latest].prefill_worker is None
    again = serve(bench, idle)
    assert bench.told(Placed)[again].prefill_worker == prefill_worker
