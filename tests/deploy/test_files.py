"""The deployment files, read by the programs that will read them."""

import subprocess
from pathlib import Path

import pytest
import yaml

from foretype.startup.settings import StackSettings
from support.deployment import compose_config, kustomize
from support.programs import needs

ROOT = Path(__file__).parents[2]
SETTINGS = {f"FORETYPE_{name.upper()}" for name in StackSettings.model_fields}


@needs("docker-compose")
@pytest.mark.parametrize("files", [[], ["deploy/compose/gpu.yml"]], ids=["cpu", "gpu"])
def test_compose(files):
    services = compose_config(*files)["services"]
    stages = [line.split()[-1] for line in (ROOT / "Dockerfile").read_text().splitlines() if line.startswith("FROM")]
    for name in ("gateway", "scheduler", "prefill-worker", "decode-worker"):
        service = services[name]
        assert not {"ports", "container_name"} & service.keys()  # either would stop --scale
        assert service["build"]["target"] in stages and service["healthcheck"]["test"]
        assert {variable for variable in service["environment"] if variable.startswith("FORETYPE_")} <= SETTINGS
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert all(Path(each["source"]).exists() for each in service.get("volumes", []) if each["type"] == "bind")
    if files:
        assert {services[name][kind] for name in ("prefill-worker", "decode-worker") for kind in ("pid", "ipc")} == {
            "service:namespaces"
        }


@needs("kubectl")
@pytest.mark.parametrize("variant", ["base", "autoscaled", "one-pod"])
def test_kustomize(variant):
    objects = kustomize(variant)
    deployments = {each["metadata"]["name"]: each["spec"]["template"] for each in objects["Deployment"]}
    ours = {"gateway", "scheduler", "decode-worker"} | ({"prefill-worker"} if variant != "one-pod" else set())
    assert deployments.keys() == ours | {"redis"}
    assert {each["spec"]["selector"]["matchLabels"]["app"] for each in objects["PodDisruptionBudget"]} == ours
    [config] = objects["ConfigMap"]
    for name in ours:
        pod = deployments[name]["spec"]
        [container] = pod["containers"]
        assert container["envFrom"] == [{"configMapRef": {"name": config["metadata"]["name"]}}]
        assert {each["name"] for each in container["env"]} | config["data"].keys() <= SETTINGS
        assert {each["name"] for each in container["volumeMounts"]} == {each["name"] for each in pod["volumes"]}
        assert container["image"].endswith(":0.1.0") and container["readinessProbe"] and container["livenessProbe"]
        assert pod["terminationGracePeriodSeconds"] > StackSettings().drain_s and pod["securityContext"]["runAsNonRoot"]
        assert ("nvidia.com/gpu" in container["resources"].get("limits", {})) == name.endswith("worker")
    scaled = {each["spec"]["scaleTargetRef"]["name"] for each in objects["ScaledObject"]}
    assert scaled == ({"prefill-worker", "decode-worker"} if variant == "autoscaled" else set())


@needs("promtool")
def test_promtool_accepts_the_configuration_and_the_latency_alert_fires_when_it_should(tmp_path):
    subprocess.run(["promtool", "check", "config", ROOT / "deploy/monitoring/prometheus.yml"], check=True)
    series = [
        {
            "series": f'foretype_request_seconds_{kind}{{model="{model}", priority="interactive"{bound}}}',
            "values": f"0+{rate}x20",
        }
        for model, in_time in (("slow", 90), ("quick", 99))
        for kind, bound, rate in (("bucket", ', le="0.375"', in_time), ("count", "", 100))
    ]
    fired = {
        "exp_labels": {"model": "slow", "severity": "page"},
        "exp_annotations": {"summary": "Only 90% of slow's answers come within 375 ms."},
    }
    check = {"eval_time": "18m", "alertname": "ForetypeSlowAnswers", "exp_alerts": [fired]}
    test = {"interval": "1m", "input_series": series, "alert_rule_test": [check]}
    (tmp_path / "test.yml").write_text(
        yaml.dump({"rule_files": [str(ROOT / "deploy/monitoring/alerts.yml")], "tests": [test]})
    )
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], check=True)
