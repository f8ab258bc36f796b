from collections import Counter

from prometheus_client import REGISTRY

from foretype.keys.file import ApiKey
from foretype_gateway import usage
from foretype_gateway.usage import OTHERS, UsageMetrics


def refusals():
    [family] = (each for each in REGISTRY.collect() if each.name == "foretype_usage_requests")
    return Counter(
        {
            (sample.labels["tenant"], sample.labels["key"]): sample.value
            for sample in family.samples
            if sample.name.endswith("_total") and sample.labels["outcome"] == "refused"
        }
    )


def test_labels_are_bounded_and_nothing_goes_uncounted():
    keys = [ApiKey(f"bounded-{number // 3}", f"key-{number}") for number in range(30)]
    before = refusals()  # the registry belongs to the process, and other tests run gateways in it
    metrics = UsageMetrics(limit=2)
    metrics.start_at_zero(keys)
    for key in reversed(keys):
        metrics.of(key).count_request("rate_limited")
    assert refusals() - before == {
        ("bounded-0", "key-0"): 1,
        ("bounded-0", "key-1"): 1,
        ("bounded-0", OTHERS): 1,
        ("bounded-1", OTHERS): 3,
        (OTHERS, OTHERS): 24,
    }


def test_an_editor_counts_once_until_it_has_been_quiet_for_a_minute(monkeypatch):
    def active():
        return REGISTRY.get_sample_value("foretype_active_editors", {"tenant": "typists", "key": "key"})

    metrics = UsageMetrics(limit=2)
    for editor in ("a", "b", "a"):
        metrics.note_editor(editor, metrics.of(ApiKey("typists", "key")))
    metrics.expire_editors()
    assert active() == 2
    monkeypatch.setattr(usage, "ACTIVE_S", 0)
    metrics.expire_editors()
    assert active() == 0
