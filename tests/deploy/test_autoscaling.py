"""The scaling queries and alert rules, in a real Prometheus that scrapes two installations.

One is short of decode workers and the other of prefill workers, at the same time. So a query that counted the other
namespace's load would ask for the wrong kind.
"""

import itertools
import random
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import yaml

from foretype.protocol.names import Role
from foretype.telemetry.metrics import SECONDS
from support.cluster import eventually, running_cluster
from support.deployment import ROOT, kustomize
from support.doctored_worker import wrapper
from support.kubernetes import overlay
from support.programs import needs
from support.prometheus import replicas_wanted, running_prometheus, triggers_by_role

pytestmark = needs("kubectl", "prometheus")

ROLES = ("prefill", "decode")
SLOTS = 2
# A step takes at least 20 ms and holds two tokens. By the role that is short: a prompt's length and an answer's.
# All go through prefill. Slow prefill also fills decode's slots, which are taken before the prompt is computed.
BRIEF = {"prefill": (80, 2), "decode": (4, 60)}
ENDLESS = {"prefill": (4000, 2), "decode": (4, 4000)}

_seeds = itertools.count()


def namespace_of(short_role):
    return f"short-of-{short_role}"


def body(lengths, **fields):
    prompt = random.Random(next(_seeds)).choices(range(3, 690), k=lengths[0])
    return {"prompt": prompt, "max_tokens": lengths[1], "ignore_eos": True, **fields}


@pytest.fixture(scope="module")
def clusters(tiny):
    """By the role that they will be short of. Each has one worker of each role."""
    settings = {"max_running": SLOTS, "step_tokens": 2, "disaggregation": "always", "max_output_tokens": 4000}
    settings |= {"model": f"tiny={tiny}", "speculate": False, "threads": 1, "kv_cache_tokens": 32_768, "lease_s": 30}
    with ExitStack() as running:
        clusters = {role: running.enter_context(running_cluster(start=False, **settings)) for role in ROLES}
        for cluster in clusters.values():
            for service in ("gateway", "scheduler"):
                cluster.stack.spawn(service)
            for role in ROLES:
                cluster.stack.spawn(f"{role}-worker", wrapper("slow"))
        for cluster in clusters.values():
            cluster.wait_until_ready()
            assert cluster.post(**body((4, 2))).status == 200  # the first hand-off also tries out the transports
        yield clusters


@pytest.fixture(scope="module")
def triggers(tmp_path_factory):
    """By the role that the installation is short of, and then by the role that they scale."""
    folders = {
        role: overlay(tmp_path_factory.mktemp("overlay"), "autoscaled", namespace=namespace_of(role)) for role in ROLES
    }
    return {role: triggers_by_role(kustomize(folder)["ScaledObject"]) for role, folder in folders.items()}


@pytest.fixture
def prometheus(clusters):
    """A new one for each test, so that no window holds the load of the test before."""
    for cluster in clusters.values():
        cluster.assert_clean()
    with running_prometheus({namespace_of(role): cluster for role, cluster in clusters.items()}) as prometheus:
        yield prometheus


@contextmanager
def clients(clusters, count, ask):
    """`count` clients of each cluster keep calling `ask` with the cluster and the role that it is short of."""
    over = threading.Event()

    def keep_asking(role):
        while not over.wait(0.1):
            ask(clusters[role], role)

    with ThreadPoolExecutor(count * len(ROLES)) as pool:
        loads = [pool.submit(keep_asking, role) for role in ROLES for _ in range(count)]
        try:
            yield
        finally:
            over.set()
            for load in loads:
                load.result()


@contextmanager
def endless_requests(clusters, queued):
    """They fill the short role's worker, and `queued` more wait behind them. Their clients hang up at the end."""
    with ExitStack() as sockets:
        for role, cluster in clusters.items():
            for _ in range(SLOTS + queued):
                sockets.enter_context(cluster.open_socket(**body(ENDLESS[role])))
        for role, cluster in clusters.items():
            eventually(lambda role=role, cluster=cluster: holds(cluster, Role(role)) == SLOTS)
        yield


def holds(cluster, role):
    return sum(status.running + status.waiting for status in cluster.statuses(role))


def wanted(prometheus, triggers):
    """The replicas that each trigger asks for, where there is one."""
    return {each["name"]: replicas_wanted(each, prometheus.value(each["metadata"]["query"]), 1) for each in triggers}


def assert_only_the_short_role_grows(prometheus, triggers, names):
    """Waits until the named triggers ask for more of the short role. No trigger of the other role may then do so."""

    def have_acted(role):
        time.sleep(0.5)
        replicas = wanted(prometheus, triggers[role][role])
        return all(replicas[name] > 1 for name in names[role])

    def the_short_roles_grow():
        return all(map(have_acted, ROLES))

    eventually(the_short_roles_grow, 90)
    for short, other in itertools.permutations(ROLES):
        replicas = wanted(prometheus, triggers[short][other])
        assert max(replicas.values()) <= 1, f"short of {short}, and {other} grows: {replicas}"


def assert_alerts_name_only_the_short_role(prometheus, name):
    def roles_named():
        return {(each["alertname"], each["namespace"], each["role"]) for each in prometheus.alerts() if "role" in each}

    expected = {(name, namespace_of(role), role) for role in ROLES}
    eventually(lambda: roles_named() >= expected)
    assert {(namespace, role) for _, namespace, role in roles_named()} == {(namespace_of(role), role) for role in ROLES}


def total(prometheus, metric, short_role, role):
    return prometheus.value(f'sum(increase({metric}{{namespace="{namespace_of(short_role)}", role="{role}"}}[5m]))')


def test_a_queue_that_moves_slowly_adds_the_role_that_it_waits_for(clusters, prometheus, triggers):
    def ask(cluster, role):
        fields = body(BRIEF[role])
        if role == "prefill":  # text, which is cut to about as many tokens
            fields |= {"prompt": "\n".join(map(str, fields["prompt"] * 4)), "answer_within_ms": 1}
        assert cluster.post(**fields).status == 200

    with clients(clusters, 3 * SLOTS, ask):
        names = {"prefill": ["queue-wait", "busy", "windows-cut"], "decode": ["queue-wait", "batch-fill"]}
        assert_only_the_short_role_grows(prometheus, triggers, names)
        assert_alerts_name_only_the_short_role(prometheus, "ForetypeWorkersShort")
    for short, other in itertools.permutations(ROLES):
        waited = {role: total(prometheus, "foretype_queue_wait_seconds_sum", short, role) for role in ROLES}
        assert waited[short] > 2 * waited[other]


def test_a_queue_that_stands_still_adds_the_role_that_blocks_it(clusters, prometheus, triggers):
    with endless_requests(clusters, queued=2):
        assert_only_the_short_role_grows(prometheus, triggers, {role: ["queue-blocked"] for role in ROLES})
        for role in ROLES:  # no wait has ended, so the histogram knows nothing yet
            assert wanted(prometheus, triggers[role][role])["queue-wait"] <= 1


def test_refusals_on_arrival_add_the_role_that_causes_them(clusters, prometheus, triggers):
    outcomes = set()

    def ask(cluster, role):
        outcomes.add((role, cluster.post(**body(BRIEF[role], deadline_ms=10_000)).status))

    with endless_requests(clusters, queued=0), clients(clusters, 1, ask):
        assert_only_the_short_role_grows(prometheus, triggers, {role: ["refusals"] for role in ROLES})
        assert_alerts_name_only_the_short_role(prometheus, "ForetypeShedding")
    for short, other in itertools.permutations(ROLES):
        assert (short, 429) in outcomes
        assert total(prometheus, "foretype_refusals_total", short, other) == 0


@pytest.mark.parametrize("way", ["as it is", "edited", "overlay"])
def test_every_selector_names_the_namespace_that_it_is_installed_in(way, tmp_path):
    folder, namespace = ROOT / "deploy/kubernetes/autoscaled", "foretype" if way == "as it is" else "other"
    if way == "overlay":
        folder = overlay(tmp_path, "autoscaled", namespace=namespace)
    elif way == "edited":
        folder = shutil.copytree(folder.parent, tmp_path / "copy") / "autoscaled"
        file = folder / "kustomization.yaml"
        file.write_text(yaml.dump(yaml.safe_load(file.read_text()) | {"namespace": namespace}))
    scaled_objects = kustomize(folder)["ScaledObject"]
    assert [each["metadata"]["namespace"] for each in scaled_objects] == [namespace] * len(ROLES)
    for trigger in itertools.chain(*triggers_by_role(scaled_objects).values()):
        selectors = re.findall(r"foretype_\w+(\{.*?\})?", trigger["metadata"]["query"])
        assert selectors and all(f'namespace="{namespace}"' in selector for selector in selectors), trigger["name"]


def test_the_thresholds_on_waits_are_bounds_of_the_histogram(triggers):
    for role in ROLES:
        [metadata] = [each["metadata"] for each in triggers[role][role] if each["name"] == "queue-wait"]
        assert {float(metadata["threshold"]), 2 * float(metadata["threshold"])} <= set(SECONDS)
