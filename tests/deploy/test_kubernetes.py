"""The Kubernetes files, applied to a real control plane. No container runs here."""

import base64
import tomllib
from collections import Counter

import pytest

from foretype.startup.settings import StackSettings
from foretype_gateway.http.paths import find_route
from foretype_gateway.http.server import _ADAPTERS, _METHODS
from support.deployment import SETTINGS, VERSION, kustomize
from support.kubernetes import API_KEY, MANIFESTS, PROGRAMS, app, condition, control_plane, overlay, patch
from support.kubernetes_crds import install_crds
from support.kubernetes_pool import SimulatedPool
from support.programs import needs

pytestmark = needs("kubectl")
needs_cluster = needs(*PROGRAMS)
VARIANTS = sorted(each.parent.name for each in MANIFESTS.glob("*/kustomization.yaml"))
NEW_IMAGE = [{"name": "foretype-worker", "newTag": "next"}]


@pytest.fixture(scope="module")
def shared_cluster():
    with control_plane() as cluster:
        install_crds(cluster)
        cluster.create_secret()
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster

    def is_empty():  # a controller may make one more object for an owner that has just gone
        kinds = "deployments,replicasets,pods,nodes"
        return "deleted" not in shared_cluster.kubectl("delete", kinds, "--all", "--force", "--wait=false")

    shared_cluster.wait(is_empty)


def start(cluster, folder, gpus, resource="nvidia.com/gpu"):
    """Everything running, on a pool that it fills."""
    pool = SimulatedPool(cluster, gpus, resource)
    cluster.apply(folder)
    pool.run_until(cluster.is_rolled_out)
    assert sum(map(gpus_of, cluster.pods())) == gpus
    pool.fewest_ready.clear()
    return pool


def main(pod):
    [container] = pod["spec"]["containers"]
    return container


def gpus_of(pod):
    """Cards and MIG slices."""
    limits = main(pod)["resources"].get("limits", {})
    return sum(int(count) for name, count in limits.items() if name.startswith("nvidia.com/"))


def names(objects):
    return {each["metadata"]["name"] for each in objects}


def worker_images(cluster):
    return {main(pod)["image"] for pod in cluster.pods("foretype/worker")}


def rule_for(route, path):
    """The rule of an HTTPRoute that takes this path, if any does."""
    for rule in route["spec"]["rules"]:
        for match in (each["path"] for each in rule["matches"]):
            is_below = match["type"] == "PathPrefix" and path.startswith(match["value"].rstrip("/") + "/")
            if path == match["value"] or is_below:
                return rule
    return None


@pytest.mark.parametrize("variant", VARIANTS)
def test_kustomize(variant):
    objects = kustomize(variant)
    deployments = {each["metadata"]["name"]: each["spec"]["template"] for each in objects["Deployment"]}
    ours = {"gateway", "scheduler", "decode-worker"} | ({"prefill-worker"} if variant != "one-pod" else set())
    assert deployments.keys() == ours | {"redis"}
    assert {each["spec"]["selector"]["matchLabels"]["app"] for each in objects["PodDisruptionBudget"]} == ours
    config, files = sorted(objects["ConfigMap"], key=lambda each: "foretype.toml" in each["data"])
    assert tomllib.loads(files["data"]["foretype.toml"]).keys() <= StackSettings.model_fields.keys()
    for name in ours:
        pod, container = deployments[name]["spec"], main(deployments[name])
        assert container["envFrom"] == [{"configMapRef": {"name": config["metadata"]["name"]}}]
        assert {each["name"] for each in container["env"]} | config["data"].keys() <= SETTINGS
        assert {each["name"] for each in container["volumeMounts"]} == {each["name"] for each in pod["volumes"]}
        [volume] = [each for each in pod["volumes"] if each.get("configMap") == {"name": files["metadata"]["name"]}]
        [folder] = [each["mountPath"] for each in container["volumeMounts"] if each["name"] == volume["name"]]
        assert config["data"]["FORETYPE_CONFIG"] == f"{folder}/foretype.toml"
        assert container["image"].endswith(f":{VERSION}") and container["readinessProbe"] and container["livenessProbe"]
        assert pod["terminationGracePeriodSeconds"] > StackSettings().drain_s and pod["securityContext"]["runAsNonRoot"]
        assert gpus_of(deployments[name]) == (name.endswith("worker") and variant != "cpu")
    scaled = {each["spec"]["scaleTargetRef"]["name"] for each in objects["ScaledObject"]}
    assert scaled == ({"prefill-worker", "decode-worker"} if variant == "autoscaled" else set())


def test_a_gateway_has_a_process_for_each_core_that_it_requests():
    [gateway] = [each for each in kustomize("base")["Deployment"] if each["metadata"]["name"] == "gateway"]
    container = main(gateway["spec"]["template"])
    [processes] = [each for each in container["env"] if each["name"] == "FORETYPE_PROCESSES"]
    assert processes["valueFrom"] == {"resourceFieldRef": {"resource": "requests.cpu"}}
    assert StackSettings(processes=container["resources"]["requests"]["cpu"]).processes > 1


def test_prometheus_is_led_to_each_services_metrics_port_and_not_to_the_api():
    """With keys, the API's port leaves out the series that name tenants."""
    objects = kustomize("base")
    [port] = filter(None, (each["data"].get("FORETYPE_METRICS_PORT") for each in objects["ConfigMap"]))
    pods = [each["spec"]["template"] for each in objects["Deployment"] if each["metadata"]["name"] != "redis"]
    assert {pod["metadata"]["annotations"]["prometheus.io/port"] for pod in pods} == {port}


def test_every_route_is_let_in_but_no_spelling_of_the_metrics():
    [route] = kustomize("base")["HTTPRoute"]
    assert {path for path in _METHODS if not rule_for(route, path)} == {"/metrics"}
    assert rule_for(route, "/v1/models/some/name")
    paths = [match["path"]["value"] for rule in route["spec"]["rules"] for match in rule["matches"]]
    assert {find_route(path).path for path in paths} <= _METHODS.keys() | {"/v1"}
    below = [f"{path}/metrics" for path in paths]
    assert [path for path in below if rule_for(route, path) and find_route(path).path == "/metrics"] == []


def test_a_completion_may_wait_out_the_queue_and_then_stream_slowly():
    [route] = kustomize("base")["HTTPRoute"]
    settings, tokens_a_second = StackSettings(), 5
    for path in _ADAPTERS:
        allowed_s = int(rule_for(route, path)["timeouts"]["request"].removesuffix("s"))
        assert allowed_s > settings.max_queue_wait_s + settings.max_output_tokens / tokens_a_second


def test_the_routes_name_listeners_and_ports_that_exist():
    objects = kustomize("base")
    [gateway] = objects["Gateway"]
    ports = {
        (each["metadata"]["name"], port["port"]): port["name"]
        for each in objects["Service"]
        for port in each["spec"]["ports"]
    }
    assert {each["name"] for each in gateway["spec"]["listeners"]} == {"http", "grpc"}
    for kind, name in (("HTTPRoute", "http"), ("GRPCRoute", "grpc")):
        [route] = objects[kind]
        assert route["spec"]["parentRefs"] == [{"name": gateway["metadata"]["name"], "sectionName": name}]
        backends = [each for rule in route["spec"]["rules"] for each in rule["backendRefs"]]
        assert {ports[each["name"], each["port"]] for each in backends} == {name}


@needs_cluster
def test_create_secret_makes_all_that_the_pods_ask_for(cluster):
    [secret] = cluster.get("secrets")
    values = {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
    pods = [each["spec"]["template"] for each in kustomize("base")["Deployment"]]
    variables = [each["valueFrom"] for pod in pods for each in main(pod)["env"] if "valueFrom" in each]
    volumes = [each["secret"] for pod in pods for each in pod["spec"]["volumes"] if "secret" in each]
    asked = {
        (each["secretKeyRef"]["name"], each["secretKeyRef"]["key"]) for each in variables if "secretKeyRef" in each
    }
    asked |= {(each["secretName"], item["key"]) for each in volumes for item in each["items"]}
    assert asked == {(secret["metadata"]["name"], key) for key in values}
    assert API_KEY in values["keys.toml"]
    assert len(values["redis-password"]) == 64 and values["redis-password"] != values["cluster-secret"]


@needs_cluster
@pytest.mark.parametrize("variant", VARIANTS)
def test_it_applies_strictly_and_its_pods_are_admitted_as_restricted(cluster, variant):
    cluster.apply(MANIFESTS / variant)
    [namespace] = cluster.get("namespaces", "--selector=pod-security.kubernetes.io/enforce=restricted")
    assert namespace["metadata"]["name"] == "foretype"
    wanted = {each["metadata"]["name"]: each["spec"].get("replicas", 1) for each in kustomize(variant)["Deployment"]}
    cluster.wait(lambda: Counter(map(app, cluster.pods())) == wanted)


@needs_cluster
@pytest.mark.parametrize(
    ("kind", "name", "field"),
    [
        ("Deployment", "gateway", "replicsa"),
        ("HTTPRoute", "http", "hostnmaes"),
        ("ScaledObject", "decode-worker", "maxReplicas"),
    ],
)
def test_a_misspelt_field_is_refused(cluster, tmp_path, kind, name, field):
    with pytest.raises(AssertionError, match=f'unknown field "spec.{field}"'):
        cluster.apply(overlay(tmp_path, "autoscaled", patches=[patch(kind, name, (f"/spec/{field}", 1))]))


@needs_cluster
@pytest.mark.parametrize(
    ("context", "reason"),
    [({"privileged": True}, "privileged"), ({"allowPrivilegeEscalation": False}, "unrestricted capabilities")],
    ids=["privileged", "only-baseline"],
)
def test_a_deployment_with_too_many_rights_gets_no_pods(cluster, tmp_path, context, reason):
    change = patch("Deployment", "gateway", ("/spec/template/spec/containers/0/securityContext", context))
    assert cluster.try_kubectl("apply", "--kustomize", overlay(tmp_path, "base", patches=[change])).returncode == 0
    failure = cluster.wait(lambda: condition(cluster.deployments()["gateway"], "ReplicaFailure"))
    assert 'violates PodSecurity "restricted' in failure["message"] and reason in failure["message"]
    assert cluster.pods("app=gateway") == []


@needs_cluster
@pytest.mark.parametrize(
    ("variant", "replicas", "gpus", "fewest"),
    [("base", 2, 4, 1), ("one-pod", 2, 2, 1), ("base", 1, 2, 0), ("cpu", 1, 0, 1)],
    ids=["base", "one-pod", "a-lone-worker-leaves-a-gap", "but-not-on-cpus"],
)
def test_workers_roll_out_with_no_gpu_to_spare(cluster, tmp_path, variant, replicas, gpus, fewest):
    patches = [patch("Deployment", ".*-worker", ("/spec/replicas", replicas))]
    pool = start(cluster, overlay(tmp_path, variant, patches=patches), gpus)
    cluster.apply(overlay(tmp_path, variant, patches=patches, images=NEW_IMAGE))
    pool.run_until(lambda: cluster.is_rolled_out() and worker_images(cluster) == {"foretype-worker:next"})
    assert {count for name, count in pool.fewest_ready.items() if name.endswith("worker")} == {fewest}


@needs_cluster
def test_the_mig_overlay_fills_a_card_that_is_cut_into_seven(cluster):
    start(cluster, MANIFESTS / "mig", gpus=7, resource="nvidia.com/mig-1g.10gb")
    assert len(cluster.pods("foretype/worker")) == 7


@needs_cluster
def test_starting_new_workers_first_stalls_and_our_strategy_frees_that_rollout(cluster, tmp_path):
    pool = start(cluster, MANIFESTS / "base", gpus=4)
    surge = ("/spec/strategy/rollingUpdate", {"maxUnavailable": 0, "maxSurge": 1})
    patches = [patch("Deployment", ".*-worker", surge, ("/spec/progressDeadlineSeconds", 2))]
    cluster.apply(overlay(tmp_path, "base", patches=patches, images=NEW_IMAGE))

    def has_stalled():
        reasons = Counter(condition(each, "Progressing").get("reason") for each in cluster.deployments().values())
        refusals = [condition(pod, "PodScheduled").get("message", "") for pod in cluster.pods()]
        return (
            reasons["ProgressDeadlineExceeded"] == sum("Insufficient nvidia.com/gpu" in each for each in refusals) == 2
        )

    pool.run_until(has_stalled)
    assert pool.fewest_ready["prefill-worker"] == pool.fewest_ready["decode-worker"] == 2
    cluster.apply(overlay(tmp_path, "base", images=NEW_IMAGE))
    pool.run_until(lambda: cluster.is_rolled_out() and worker_images(cluster) == {"foretype-worker:next"})


@needs_cluster
def test_without_gateway_api_all_but_the_routes_are_applied():
    with control_plane() as cluster:
        result = cluster.try_kubectl("apply", "--kustomize", MANIFESTS / "base")
        assert result.returncode == 1 and result.stderr.count("ensure CRDs are installed first") == 3
        objects = kustomize("base")
        for kind in objects.keys() - {"Gateway", "HTTPRoute", "GRPCRoute"}:
            assert names(cluster.get(kind)) >= names(objects[kind])
