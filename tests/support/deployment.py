"""The deployment files, as the programs that read them render them."""

import json
import os
import shutil
import subprocess
import tomllib
from collections import defaultdict
from pathlib import Path

import yaml

from foretype.startup.settings import StackSettings

ROOT = Path(__file__).parents[2]
SETTINGS = {f"FORETYPE_{name.upper()}" for name in StackSettings.model_fields} | {"FORETYPE_CONFIG"}
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def copy_for_containers(model, destination):
    """A copy that the containers' user may read."""
    shutil.copytree(model, destination)
    for path in (destination, *destination.iterdir()):
        path.chmod(0o755)
    return destination


def compose_config(*overrides, **variables):
    files = [part for name in ("docker-compose.yml", *overrides) for part in ("-f", name)]
    command = ["docker-compose", *files, "--profile", "monitoring", "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | variables))


def kustomize(variant):
    """Its objects by kind."""
    objects = defaultdict(list)
    for each in yaml.safe_load_all(
        subprocess.check_output(["kubectl", "kustomize", ROOT / "deploy/kubernetes" / variant])
    ):
        objects[each["kind"]].append(each)
    return objects
