"""The deployment files, as the programs that read them render them."""

import json
import os
import subprocess
from collections import defaultdict
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]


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
