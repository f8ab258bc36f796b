"""What the images hold, and what they must not."""

import pytest

from support.cluster import eventually
from support.containers import engine

pytestmark = pytest.mark.containers


def run(image, script, user=None):
    options = {"entrypoint": ["sh", "-c"], "user": user, "network_mode": "none", "remove": True}
    return engine().containers.run(image, [script], **options).decode()


@pytest.mark.parametrize(("service", "has_numba"), [("gateway", False), ("decode-worker", True)])
def test_an_image_has_no_torch_and_runs_as_no_root(project, service, has_numba):
    user, *packages = run(f"{project.name}-{service}", "id -u; pip list --format=freeze; pip check").lower().split()
    names = {each.partition("==")[0] for each in packages}
    assert user == "10001" and "foretype" in names and "torch" not in names
    assert ("numba" in names) == has_numba


def test_the_certificates_that_a_build_is_given_stay_out_of_the_image(project, tools):
    """Where SSL_CERT_FILE is set, as behind a private package index, the project is built with that bundle."""
    script = "find /etc/ssl /etc/pip.conf /run/secrets /usr/local/share -type f -exec sha256sum {} + 2>/dev/null | sort"
    base = run(f"{tools['FORETYPE_IMAGE_PREFIX']}library/python:3.12-slim", script, "root")
    assert "ca-certificates.crt" in base and run(f"{project.name}-decode-worker", script, "root") == base


def test_a_service_that_is_still_loading_stops_on_sigterm(project, model):
    """With an empty cache, it has its kernels to compile."""
    command = ["decode-worker", "--model=/model"]
    options = {"volumes": [f"{model}:/model:ro"], "network_mode": "none", "detach": True}
    worker = engine().containers.run(f"{project.name}-decode-worker", command, **options)
    try:
        eventually(lambda: b"loading" in worker.logs(), 120)
        worker.kill("SIGTERM")
        assert worker.wait(timeout=60)["StatusCode"] == 143
    finally:
        worker.remove(force=True)
