"""The Compose files as Compose reads them, with no engine. The GPU file has no other test."""

from pathlib import Path

import pytest

from support.deployment import ROOT, SETTINGS, compose_config
from support.programs import needs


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
        assert service["environment"]["FORETYPE_CONFIG"] in {each["target"] for each in service["volumes"]}
        assert not service["environment"]["FORETYPE_MODEL"]  # it would override the config file's
    assert services["gateway"]["depends_on"].keys() == {"redis", "scheduler", "prefill-worker", "decode-worker"}
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert all(Path(each["source"]).exists() for each in service.get("volumes", []) if each["type"] == "bind")
    if files:
        assert services["decode-worker"]["build"]["args"] == {"EXTRA": "worker", "IMAGE_PREFIX": ""}
        assert {services[name][kind] for name in ("prefill-worker", "decode-worker") for kind in ("pid", "ipc")} == {
            "service:namespaces"
        }
