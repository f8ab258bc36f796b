"""The images on a real kubelet, behind a real Gateway API controller. Only scripts/check-kubernetes runs these."""

import itertools
import json
import os
import ssl
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPSConnection
from pathlib import Path

import grpc
import psutil
import pytest
import yaml

from foretype.startup.settings import StackSettings
from foretype.v1 import completion_pb2 as pb
from foretype.v1.completion_pb2_grpc import CompletionStub
from support.deployment import copy_for_containers, kustomize
from support.kubernetes import API_KEY, MANIFESTS, app, control_plane, overlay, patch
from support.kubernetes_crds import install_crds
from support.kubernetes_node import start_node, start_traefik
from support.programs import self_signed

pytestmark = [
    pytest.mark.skipif("NODE_FOLDER" not in os.environ, reason="scripts/check-kubernetes runs this"),
    pytest.mark.timeout(1800),
]
HTTP_HOST, GRPC_HOST = "foretype.example.com", "grpc.foretype.example.com"
KEY = {"authorization": f"Bearer {API_KEY}"}
PROMPTS = [[first, *range(5, 205)] for first in range(5, 13)]
POD = "/spec/template/spec"


class Installation:
    """The manifests with a user's changes: images, a class of gateway, a model on a volume, and smaller requests."""

    def __init__(self, cluster, model):
        self.cluster, self._folder = cluster, Path(os.environ["NODE_FOLDER"])
        self._gateway_class = start_traefik(cluster)
        cluster.create_secret()
        self._certificate, key = self_signed(self._folder / "routes", f"DNS:{HTTP_HOST},DNS:{GRPC_HOST}")
        cluster.kubectl("create", "secret", "tls", "foretype-tls", "--cert", self._certificate, "--key", key)
        self._offer_model(model)

    def apply(self, variant, *patches):
        ours = "gateway|scheduler|.*-worker"
        volume = {"name": "model", "persistentVolumeClaim": {"claimName": "model", "readOnly": True}}
        mount = {"name": "model", "mountPath": "/model"}
        patches = [
            *patches,
            patch("Gateway", "foretype", ("/spec/gatewayClassName", self._gateway_class)),
            patch("Deployment", ".*", (f"{POD}/containers/0/resources/requests", {"cpu": "100m"})),
            patch("Deployment", ours, (f"{POD}/volumes/-", volume), (f"{POD}/containers/0/volumeMounts/-", mount)),
        ]
        images = [
            {"name": name, "newName": given.rpartition(":")[0], "newTag": given.rpartition(":")[2]}
            for name, given in zip(
                ("foretype-slim", "foretype-worker", "redis"), os.environ["NODE_IMAGES"].split(), strict=True
            )
        ]
        # Without these two, short prompts and repeated ones would need no hand-off, or no worker at all.
        settings = ["FORETYPE_MODEL=tiny=/model", "FORETYPE_DISAGGREGATION=always", "FORETYPE_TYPE_THROUGH_MB=0"]
        config = [{"name": "foretype", "namespace": "foretype", "behavior": "merge", "literals": settings}]
        self.cluster.apply(overlay(self._folder, variant, patches=patches, images=images, configMapGenerator=config))
        self.settle()

    def settle(self):
        def has_settled():
            pods = self.cluster.pods()
            restarts = [
                each for pod in pods for each in pod["status"].get("containerStatuses", []) if each["restartCount"]
            ]
            assert not restarts
            return self.cluster.is_rolled_out() and not any("deletionTimestamp" in pod["metadata"] for pod in pods)

        try:
            self.cluster.wait(has_settled, 900)
        except AssertionError:
            print(self.cluster.kubectl("get", "events"))
            print(self.cluster.try_kubectl("logs", "--selector=app", "--prefix", "--ignore-errors").stdout)
            raise
        self.cluster.wait(lambda: self.http("/health")[0] == 200)

    def http(self, path, body=None, headers=KEY):
        with closing(HTTPSConnection(HTTP_HOST, context=ssl.create_default_context(cafile=self._certificate))) as link:
            link.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            reply = link.getresponse()
            return reply.status, reply.read().decode()

    def over_http(self, prompt):
        body = {"prompt": prompt, "max_tokens": 48, "ignore_eos": True, "stream": True}
        status, text = self.http("/v1/completions", body)
        assert status == 200 and text.endswith("data: [DONE]\n\n") and '"error"' not in text, text
        events = [json.loads(each.removeprefix("data: ")) for each in text.split("\n\n")[:-2]]
        return "".join(choice["text"] for event in events for choice in event["choices"])

    def over_grpc(self, prompt):
        """Unlike the Python client, this sends nothing again."""
        request = pb.CompleteRequest(token_ids=prompt, max_tokens=48, ignore_eos=True)
        with grpc.secure_channel(GRPC_HOST, grpc.ssl_channel_credentials(self._certificate.read_bytes())) as channel:
            return "".join(each.text for each in CompletionStub(channel).Complete(request, metadata=tuple(KEY.items())))

    def transports(self):
        status = json.loads(self.cluster.kubectl("exec", "deployment/gateway", "--", "foretype", "status", "--json"))
        return {name for worker in status["workers"] for name in worker["transports"].values()}

    def _offer_model(self, model):
        copy = copy_for_containers(model, self._folder / "model")
        size, shared = {"storage": "1Gi"}, {"accessModes": ["ReadOnlyMany"]}
        specs = {
            "PersistentVolume": {"capacity": size, "hostPath": {"path": str(copy)}},
            "PersistentVolumeClaim": {"resources": {"requests": size}, "volumeName": "model"},
        }
        objects = [
            {"apiVersion": "v1", "kind": kind, "metadata": {"name": "model"}, "spec": spec | shared}
            for kind, spec in specs.items()
        ]
        self.cluster.kubectl("create", "--filename=-", objects=objects)


@pytest.fixture(scope="module")
def site(tiny):
    with control_plane() as cluster:
        install_crds(cluster)
        start_node(cluster)
        site = Installation(cluster, tiny)
        # The strategy for GPUs is the harder one on requests, as it stops a worker before it starts another.
        [worker] = [each for each in kustomize("base")["Deployment"] if each["metadata"]["name"] == "decode-worker"]
        site.apply("cpu", patch("Deployment", ".*-worker", ("/spec/strategy", worker["spec"]["strategy"])))
        yield site


@contextmanager
def nothing_is_lost(site):
    """Keeps two clients of each protocol asking, and holds every answer to that of the undisturbed cluster."""
    expected, stop = [site.over_grpc(prompt) for prompt in PROMPTS], threading.Event()

    def keep_asking(ask):
        outcomes = Counter()
        for prompt, answer in itertools.cycle(zip(PROMPTS, expected, strict=True)):
            try:
                outcomes["exact" if ask(prompt) == answer else "wrong"] += 1
            except Exception as error:
                outcomes[repr(error)] += 1
            if stop.wait(0.1):
                break
        return outcomes

    with ThreadPoolExecutor(4) as clients:
        running = [clients.submit(keep_asking, ask) for ask in (site.over_http, site.over_grpc) * 2]
        try:
            yield
        finally:
            stop.set()
    outcomes = sum((each.result() for each in running), Counter())
    print(dict(outcomes))
    assert outcomes.keys() == {"exact"}


def test_every_container_is_confined(site):
    for name in site.cluster.deployments():
        text = site.cluster.kubectl("exec", f"deployment/{name}", "--", "cat", "/proc/1/status", "/proc/1/mounts")
        lines = [line.split() for line in text.splitlines()]
        status = {line[0]: line[1] for line in lines if len(line) > 1}
        assert [status[each] for each in ("Uid:", "NoNewPrivs:", "Seccomp:")] == ["10001", "1", "2"]
        assert int(status["CapBnd:"], 16) == 0
        assert [line[3].split(",")[0] for line in lines if line[1:2] == ["/"]] == ["ro"]


def test_both_protocols_answer_through_the_routes_and_pods_hand_off_over_tcp(site):
    assert site.over_http(PROMPTS[0]) == site.over_grpc(PROMPTS[0]) != ""
    assert site.cluster.wait(site.transports) == {"tcp"}
    assert {site.http(path)[0] for path in ("/", "/props", "/v1/models", "/v1/models/tiny")} == {200}
    assert site.http("/tokenize", {"content": "def"})[0] == 200
    assert site.http("/infill", {"input_prefix": "def ", "input_suffix": "\n"})[0] == 200
    assert site.http("/v1/completions", {"prompt": "def"}, headers={})[0] == 401


def test_the_metrics_stay_private(site):
    for path in ("/metrics", "//metrics", "/v1/metrics", "/v1/completions/metrics", "/v1/models/../metrics"):
        assert site.http(path)[0] == 404


def test_the_proxy_reuses_its_connections_and_closes_idle_ones_before_the_gateway_does(site):
    def states():  # only the proxy connects to this port
        return {each.laddr: each.status for each in psutil.net_connections() if each.raddr and each.raddr.port == 8000}

    for _ in range(20):
        site.over_http(PROMPTS[0])
    kept = {address for address, state in states().items() if state == "ESTABLISHED"}
    assert 0 < len(kept) <= len(states()) < 10
    site.cluster.wait(lambda: all(states().get(each) in (None, "TIME_WAIT") for each in kept), 180)
    assert {states().get(each) for each in kept} == {"TIME_WAIT"}  # the state of the side that closed first


def test_a_rolling_restart_loses_nothing(site):
    with nothing_is_lost(site):
        site.cluster.kubectl("rollout", "restart", "deployment", *site.cluster.deployments().keys() - {"redis"})
        site.settle()


def test_deleting_a_pod_of_each_service_loses_nothing(site):
    victims = {app(pod): pod["metadata"]["name"] for pod in site.cluster.pods("app!=redis")}
    with nothing_is_lost(site):
        site.cluster.kubectl("delete", "pods", *victims.values())
        site.settle()


def test_deleting_redis_loses_nothing(site):
    with nothing_is_lost(site):
        site.cluster.kubectl("delete", "pods", "--selector=app=redis")
        site.settle()


def test_the_proxy_lets_a_request_wait_for_longer_than_the_queue_does(site):
    cluster, expected = site.cluster, site.over_grpc(PROMPTS[0])
    patience = ("FORETYPE_RECOVERY_S=600", "FORETYPE_MAX_QUEUE_WAIT_S=600")
    cluster.kubectl("set", "env", "deployment/gateway", "deployment/scheduler", *patience)
    site.settle()
    cluster.kubectl("scale", "deployment", "scheduler", "--replicas=0")
    cluster.wait(lambda: not cluster.pods("app=scheduler"))
    with ThreadPoolExecutor() as clients:
        waiting = [clients.submit(ask, PROMPTS[0]) for ask in (site.over_http, site.over_grpc)]
        time.sleep(StackSettings().max_queue_wait_s + 5)
        early = [each.exception() or each.result() for each in waiting if each.done()]
        cluster.kubectl("scale", "deployment", "scheduler", "--replicas=2")
        site.settle()
    assert not early and [each.result() for each in waiting] == [expected] * 2


def test_the_workers_of_one_pod_hand_off_through_memory(site):
    site.cluster.kubectl("scale", "deployment", "prefill-worker", "--replicas=0")  # an apply deletes nothing
    [on_cpus] = yaml.safe_load((MANIFESTS / "cpu/kustomization.yaml").read_text())["patches"]
    on_cpus["patch"] = (MANIFESTS / "cpu" / on_cpus.pop("path")).read_text()
    site.apply("one-pod", on_cpus, patch("Deployment", "decode-worker", ("/spec/replicas", 1)))
    assert site.over_grpc(PROMPTS[0])
    assert site.cluster.wait(site.transports) == {"shm"}
