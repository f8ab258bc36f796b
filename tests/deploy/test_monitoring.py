"""The dashboard, the alert rules and the scaling queries, against real services and against made-up histories."""

import itertools
import json
import random
import re
import subprocess

import pytest
import yaml

from support.cluster import eventually, fetch, running_cluster
from support.deployment import ROOT, kustomize
from support.programs import needs
from support.prometheus import MONITORING, running_prometheus, targets_of, triggers_by_role

INTERACTIVE = {"model": "m", "priority": "interactive"}
DASHBOARDS = [json.loads((MONITORING / f"grafana/{name}.json").read_text()) for name in ("dashboard", "usage")]
both_ways = pytest.mark.parametrize(("short", "other"), list(itertools.permutations(["prefill", "decode"])))
with_and_without_a_namespace = pytest.mark.parametrize("home", [{"namespace": "a"}, {}], ids=["kubernetes", "compose"])


@pytest.fixture(scope="module")
def cluster(tiny):
    with running_cluster(model=f"tiny={tiny}") as cluster:
        yield cluster


def declared_metrics(cluster):
    pages = "".join(fetch(f"http://{target}/metrics") for target in targets_of(cluster))
    return set(re.findall(r"# TYPE (foretype_\w+)", pages))


def panel_queries(namespace):
    variables = {"__rate_interval": "1m", "__range": "1h", "namespace": namespace}
    variables |= dict.fromkeys(("model", "tenant", "key"), ".*")
    targets = [target for page in DASHBOARDS for panel in page["panels"] for target in panel["targets"]]
    return [re.sub(r"\$(\w+)", lambda found: variables[found[1]], target["expr"]) for target in targets]


def scaler_queries():
    """By role and by the trigger's name."""
    triggers = triggers_by_role(kustomize("autoscaled")["ScaledObject"])
    return {(role, each["name"]): each["metadata"]["query"] for role in triggers for each in triggers[role]}


@needs("prometheus", "kubectl")
@pytest.mark.parametrize("namespace", ["foretype", ""], ids=["kubernetes", "compose"])
def test_prometheus_scrapes_every_service_and_every_query_finds_its_metrics(cluster, namespace):
    panels = panel_queries(namespace or ".*")
    scalers = list(scaler_queries().values())
    seeds = itertools.count()

    def every_panel_has_data():
        prompt = random.Random(f"{namespace}{next(seeds)}").choices(range(3, 690), k=150)
        for _ in range(2):  # the second is typed through
            answer = cluster.client.complete(prompt, max_tokens=20, ignore_eos=True, answer_within_ms=60_000)
        cluster.client.report(answer.request_id, "accepted")
        return all(prometheus.query(text) for text in panels if not re.search("gpu|refusals|attempts_lost", text))

    with running_prometheus({namespace: cluster}) as prometheus:
        eventually(every_panel_has_data)
        eventually(lambda: all(rule["health"] == "ok" for rule in prometheus.rules()))
        declared = declared_metrics(cluster)
        for text in panels + [rule["query"] for rule in prometheus.rules()] + scalers:
            prometheus.query(text)
            names = {re.sub("_(bucket|sum|count)$", "", name) for name in re.findall(r"foretype_\w+", text)}
            assert names and names <= declared, text
            for bucket in re.findall(r'(\w+)\{[^}]*\b(le="[^"]+")', text):
                assert prometheus.query("{}{{{}}}".format(*bucket)), text
        assert prometheus.query('foretype_handoff_bytes_total{transport="shm"} > 0')
        assert not any(prometheus.query(text) for text in panel_queries("elsewhere"))
        if namespace:
            assert all(prometheus.value(text) >= 0 for text in scalers)
        else:  # KEDA must get an error, and not a zero that it would take for idleness
            assert not any(prometheus.query(text) for text in scalers)


@pytest.mark.parametrize("page", DASHBOARDS, ids=lambda page: page["uid"])
def test_panels_do_not_overlap_and_their_legends_tell_all_series_apart(page):
    cells = []
    for panel in page["panels"]:
        x, y, width, height = (panel["gridPos"][each] for each in "xywh")
        cells += itertools.product(range(x, x + width), range(y, y + height))
        for target in panel["targets"] if panel["type"] == "timeseries" else []:
            grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", target["expr"])))) - {"le"}
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) == grouped, panel["title"]
    assert len(cells) == len(set(cells)) and max(cells)[0] < 24
    assert len({panel["id"] for panel in page["panels"]}) == len(page["panels"])


@needs("prometheus")
def test_the_alert_for_a_model_with_no_worker_is_raised_for_one_that_never_had_any(tiny):
    with running_cluster(start=False, model=f"unstaffed={tiny}") as cluster:
        cluster.stack.spawn("gateway")
        cluster.stack.spawn("scheduler")
        eventually(lambda: cluster.statuses("gateway") and cluster.statuses("scheduler"))
        with running_prometheus({"": cluster}) as prometheus:
            wanted = {"alertname": "ForetypeNoDecodeWorker", "model": "unstaffed"}
            eventually(lambda: any(wanted.items() <= alert.items() for alert in prometheus.alerts()))


def test_every_metric_is_documented(cluster):
    documented = set(re.findall(r"`(foretype_\w+)`", (ROOT / "docs/monitoring.md").read_text()))
    assert declared_metrics(cluster) == documented


@needs("promtool")
def test_promtool_accepts_the_configuration():
    subprocess.run(["promtool", "check", "config", MONITORING / "prometheus.yml"], check=True)


def series(name, values, **labels):
    selector = ", ".join(f'{label}="{value}"' for label, value in labels.items())
    return {"series": f"foretype_{name}{{{selector}}}", "values": values}


def counter(name, per_second, **labels):
    return series(name, f"0+{10 * per_second}x120", **labels)


def waits(role, blocked_share, slow_share, per_second=100, **home):
    """The slow requests wait for `role` between 0.05 s and a second, and the rest not at all."""
    labels = INTERACTIVE | home | {"role": role}
    shares = {"0.001": 1 - slow_share, "0.025": 1 - slow_share, "0.05": 1 - slow_share, "1.0": 1, "+Inf": 1}
    return [
        counter("queue_blocked_seconds_total", blocked_share, **labels),
        counter("queue_wait_seconds_count", per_second, **labels),
        *(counter("queue_wait_seconds_bucket", per_second * share, le=le, **labels) for le, share in shares.items()),
    ]


@pytest.fixture
def promtool(tmp_path):
    """Runs one test of promtool's, over twenty minutes of samples that are ten seconds apart."""

    def run(history, **checks):
        test = {"interval": "10s", "input_series": history, **checks}
        (tmp_path / "test.yml").write_text(yaml.dump({"rule_files": [str(MONITORING / "alerts.yml")], "tests": [test]}))
        subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], check=True)

    return run


def fires(name, *alerts):
    """Each alert is its labels and its summary. No other of that name may fire."""
    expected = [{"exp_labels": labels, "exp_annotations": {"summary": summary}} for labels, summary in alerts]
    return [{"eval_time": "18m", "alertname": name, "exp_alerts": expected}]


def gives(query, value, at="18m"):
    sample = {"labels": "{}", "value": value}
    return {"expr": f"round(1000 * ({query})) / 1000", "eval_time": at, "exp_samples": [sample]}


@needs("promtool")
@with_and_without_a_namespace
def test_the_latency_alert_fires_for_the_model_and_the_installation_that_are_slow(promtool, home):
    history = []
    for labels, in_time, count in (
        (home | {"model": "slow"}, 90, 100),
        (home | {"model": "quick"}, 99, 100),
        ({"namespace": "b", "model": "slow"}, 10_000, 10_000),
    ):
        history.append(counter("request_seconds_bucket", in_time, le="0.2", priority="interactive", **labels))
        history.append(counter("request_seconds_count", count, priority="interactive", **labels))
    alert = home | {"model": "slow", "severity": "page"}, "Only 90% of slow's answers come within 200 ms."
    promtool(history, alert_rule_test=fires("ForetypeSlowAnswers", alert))


@needs("promtool")
@with_and_without_a_namespace
def test_an_installation_that_fails_is_not_hidden_by_a_larger_one(promtool, home):
    history = [
        counter("requests_total", 90, outcome="ok", **home),
        counter("requests_total", 10, outcome="unavailable", **home),
        counter("requests_total", 10_000, outcome="ok", namespace="b"),
    ]
    alert = home | {"severity": "page"}, "10% of requests fail. The gateways' logs give the cause."
    promtool(history, alert_rule_test=fires("ForetypeFailingRequests", alert))


@needs("promtool")
@with_and_without_a_namespace
@both_ways
@pytest.mark.parametrize("queue", ["moving", "still"])
def test_the_shortage_alert_names_the_role_that_causes_most_of_the_waiting(promtool, home, short, other, queue):
    if queue == "moving":  # in a long queue, even the lesser part of a wait is long
        history = waits(short, 0.3, 0.5, **home) + waits(other, 0.02, 0.5, **home)
    else:
        history = waits(short, 1, 0, per_second=0, **home) + waits(other, 0, 0, per_second=0, **home)
    history += waits(short, 0.01, 0.01, 10_000, namespace="b") + waits(other, 0.4, 0.01, 10_000, namespace="b")
    labels = home | {"model": "m", "role": short, "severity": "ticket"}
    summary = f"Requests for m are waiting for room. Add {short} workers."
    promtool(history, alert_rule_test=fires("ForetypeWorkersShort", (labels, summary)))


@needs("promtool")
@with_and_without_a_namespace
@pytest.mark.parametrize(
    ("short", "other", "advice"),
    [
        ("prefill", "decode", "Add prefill workers."),
        ("decode", "prefill", "Add decode workers."),
        ("none", "decode", "Idle workers would miss their deadlines too."),
    ],
)
def test_the_shedding_alert_names_the_role_that_causes_most_of_the_refusals(promtool, home, short, other, advice):
    history = [
        counter("requests_total", 100, **home),
        counter("refusals_total", 40, role=short, **INTERACTIVE | home),
        counter("refusals_total", 5, role=other, **INTERACTIVE | home),
        counter("requests_total", 10_000, namespace="b"),
        counter("refusals_total", 100, role=other, namespace="b", **INTERACTIVE),
    ]
    alert = home | {"role": short, "severity": "page"}, f"Interactive requests are being shed. {advice}"
    promtool(history, alert_rule_test=fires("ForetypeShedding", alert))


@needs("promtool")
@pytest.mark.parametrize(
    ("history", "labels"),
    [
        ([series("scheduler_leader", "0x120", namespace="a")], {"namespace": "a"}),
        ([series("scheduler_leader", "1x10 stale", namespace="a")], {"namespace": "a"}),
        ([series("open_requests", "3x120", namespace="a")], {"namespace": "a"}),
        ([series("scheduler_leader", "0x120")], {}),
        ([], {}),
    ],
    ids=["standby only", "vanished", "never started", "compose", "nothing at all"],
)
def test_a_leader_in_another_namespace_does_not_stand_in_for_a_missing_one(promtool, history, labels):
    elsewhere = [series("scheduler_leader", "1x120", namespace="b")] if history else []
    alert = labels | {"severity": "page"}, "No scheduler leads. Check the schedulers and Redis."
    promtool(history + elsewhere, alert_rule_test=fires("ForetypeNoScheduler", alert))


@needs("promtool", "kubectl")
@both_ways
def test_a_long_queue_at_most_doubles_the_role_that_is_short_until_the_new_workers_have_served(promtool, short, other):
    home, queries = {"namespace": "foretype"}, scaler_queries()
    history = waits(short, 0.9, 1, **home) + waits(other, 0.1, 1, **home)
    history += [
        counter("refusals_total", 45, role=short, **INTERACTIVE | home),
        counter("refusals_total", 5, role=other, **INTERACTIVE | home),
        series("workers", "2x59 4x60", role=short, model="m", **home),  # two more join after ten minutes
        series("workers", "2x120", role=other, model="m", **home),
    ]
    checks = [gives(queries[other, "queue-wait"], 0), gives(queries[other, "refusals"], 0)]
    for at, workers in (("9m", 2), ("10m30s", 2), ("12m", 4)):
        for name, each in (("queue-wait", 0.05), ("queue-blocked", 0.9), ("refusals", 0.02)):
            checks.append(gives(queries[short, name], each * workers, at))
    promtool(history, promql_expr_test=checks)
