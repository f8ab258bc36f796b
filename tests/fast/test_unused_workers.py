"""Workers that have joined, and that no request can reach."""

import os
import socket
from types import SimpleNamespace

import pytest
from prometheus_client import REGISTRY

from foretype.broker import diagnosis
from foretype.broker.cluster import Cluster
from foretype.protocol.names import Role
from foretype.protocol.status import WORKER_STATUS_TYPES, GatewayStatus, SchedulerStatus
from foretype.stack.supervisor import _was_replaced
from foretype_scheduler.telemetry import Telemetry


def gateway(*tokenizers, **fields):
    return GatewayStatus(models=("m",), tokenizers={"m": tokenizers} if tokenizers else {}, **fields)


def worker(role, **fields):
    return WORKER_STATUS_TYPES[role](**{"model": "m", "revision": "new", "tokenizer": "new"} | fields)


def cluster_of(needs_prefill=False, **members):
    scheduler = SchedulerStatus(needs_prefill=needs_prefill)
    return Cluster("scheduler", {"scheduler": scheduler, **members})


def counted(cluster):
    telemetry = Telemetry()
    telemetry.on_cluster([cluster], [])
    labels = ({"model": "m", "role": role} for role in ("prefill", "decode"))
    counts = tuple(REGISTRY.get_sample_value("foretype_workers", each) for each in labels)
    telemetry.on_cluster([Cluster(as_of=100)], [])  # which removes the series
    return counts


def stands_down(cluster, service):
    """Whether `foretype up` would leave its own worker stopped."""
    process = SimpleNamespace(returncode=0, pid=os.getpid() + 1)
    child = SimpleNamespace(name=service, process=process, variables={"FORETYPE_MODEL": "m=source"})
    snapshot = SimpleNamespace(cluster=cluster)
    return _was_replaced(SimpleNamespace(group=SimpleNamespace(children=[child]), snapshot=lambda **_: snapshot), child)


PAIR = {"p": worker(Role.PREFILL), "d": worker(Role.DECODE)}
OLD_AND_LOCAL = {"revision": "old", "tokenizer": "old", "host": socket.gethostname(), "pid": os.getpid() + 1}
OWN = worker(Role.DECODE, **OLD_AND_LOCAL)
OWN_PAIR = {"own decode": OWN, "own prefill": worker(Role.PREFILL, **OLD_AND_LOCAL)}


@pytest.mark.parametrize(
    ("cluster", "counts", "warning"),
    [
        (cluster_of(g=gateway("old"), **PAIR), (0, 0), "each of d, p gets no work, as no gateway has the tokenizer"),
        (cluster_of(g=gateway("old"), h=gateway("new", draining=True), **PAIR), (0, 0), "no gateway has the tokenizer"),
        (cluster_of(g=gateway("old"), h=gateway("new"), **PAIR), (1, 1), "tokenizer of m at new is unknown to g;"),
        (cluster_of(g=gateway("old", "new"), p=PAIR["p"], d=OWN), (0, 1), "p gets no work, as it cannot hand off"),
        (cluster_of(True, g=gateway("old", "new"), d=PAIR["d"], **OWN_PAIR), (1, 1), "d gets no work, as --disagg"),
    ],
)
def test_they_are_named_and_neither_counted_nor_taken_for_a_replacement(cluster, counts, warning):
    [problem] = diagnosis.find_problems(cluster, cluster.models)
    assert warning in problem and counted(cluster) == counts
    assert not stands_down(cluster, "prefill-worker") and not stands_down(cluster, "decode-worker")


@pytest.mark.parametrize("gateways", [[gateway("old", "new")], [gateway("same")], [gateway()], []])
def test_workers_serve_if_a_fingerprint_fits_or_no_gateway_says_otherwise(gateways):
    pair = {role.value: worker(role, canonical_tokenizer="same") for role in (Role.PREFILL, Role.DECODE)}
    cluster = cluster_of(**dict(zip("g", gateways, strict=False)), **pair)
    assert not list(diagnosis.find_problems(cluster, cluster.models)) and counted(cluster) == (1, 1)
    assert stands_down(cluster, "prefill-worker") and stands_down(cluster, "decode-worker")
