import subprocess
import time

import pytest

from support.compose import compose_project
from support.containers import IMAGE_PREFIX, engine
from support.deployment import ROOT, copy_for_containers
from support.traffic import known_answers


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("containers"):
            item.add_marker(pytest.mark.timeout(1800))  # whichever runs first waits for the images


@pytest.fixture(scope="session")
def tools():
    """The variables that select Compose and the base images. The first use may have to build stand-ins for those."""
    if not engine():
        pytest.skip("no Docker engine answers")
    command = ["env", f"FORETYPE_IMAGE_PREFIX={IMAGE_PREFIX}", ROOT / "scripts/setup-containers"]
    return dict(line.split("=", 1) for line in subprocess.check_output(command, text=True).splitlines())


@pytest.fixture(scope="session")
def project(tools, tmp_path_factory):
    """One for all tests, so that the images are built and the kernels compiled once."""
    with compose_project(tmp_path_factory.mktemp("compose"), tools) as compose:
        yield compose


@pytest.fixture(scope="session")
def model(tiny, tmp_path_factory):
    return copy_for_containers(tiny, tmp_path_factory.mktemp("model") / "tiny")


@pytest.fixture(scope="session")
def answers(tiny):
    return known_answers(tiny)


@pytest.fixture
def compose(project, model):
    """With the tiny model. Each test brings up as many replicas as it needs."""
    project.configure({}, model)
    started = time.time()
    yield project
    lines = project.run("logs", f"--since={started}").splitlines()
    print(*(line for line in lines if '"outcome": "ok"' not in line), sep="\n")  # pytest shows it on a failure
    assert not [line for line in lines if "Traceback" in line]
