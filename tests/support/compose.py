"""docker-compose.yml on a real engine, as a project with a name and ports of its own."""

import json
import os
import subprocess
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress

import yaml
from prometheus_client.parser import text_string_to_metric_families

from foretype.startup.network import reserved_port
from support.cluster import eventually, fetch
from support.containers import engine
from support.deployment import ROOT

SERVICES = ("gateway", "scheduler", "prefill-worker", "decode-worker")
WORKERS = SERVICES[2:]
# The pool is small, so that a prompt which comes round again has been evicted, and needs a prefill worker again.
_TINY_MODEL = {"FORETYPE_MODEL": "tiny=/model", "FORETYPE_KV_CACHE_TOKENS": "8192"}


def address_of(container):
    container.reload()
    [network] = container.attrs["NetworkSettings"]["Networks"].values()
    return network["IPAddress"]


def is_serving(gateway):
    with suppress(OSError):
        return fetch(f"http://{address_of(gateway)}:8000/health")


class Compose:
    def __init__(self, name, folder, variables, http_port, grpc_port):
        self.name, self.url, self.address = name, f"http://127.0.0.1:{http_port}", f"127.0.0.1:{grpc_port}"
        self._variables = variables | {"FORETYPE_HTTP_PORT": str(http_port), "FORETYPE_GRPC_PORT": str(grpc_port)}
        self._override = folder / "override.yml"
        self._files = [ROOT / "docker-compose.yml", self._override]
        if bundle := os.environ.get("SSL_CERT_FILE"):
            self._variables["FORETYPE_CA_BUNDLE"] = bundle
            self._files.append(ROOT / "deploy/compose/private-ca.yml")
        self.configure({})

    def configure(self, services, model=None):
        """Sets what differs from the file, by service. `model` is a folder, to serve instead of the default model.

        With one, no name that Docker cannot resolve is passed on to the machine's DNS server.
        """
        merged = {name: dict(services.get(name, {})) for name in (*SERVICES, "redis", "proxy", "prometheus")}
        hub = {key: value for key, value in os.environ.items() if key.startswith(("HF_HUB_", "HF_ENDPOINT"))}
        hub.pop("HF_HUB_CACHE", None)
        for name, service in merged.items():
            if model or name not in ("gateway", *WORKERS):
                service["dns"] = ["127.0.0.1"]
            if name in SERVICES:
                variables = _TINY_MODEL if model else hub
                service["environment"] = variables | service.get("environment", {})
                service["volumes"] = [f"{model}:/model:ro"] if model else []
        text = yaml.dump({"services": merged})
        # Prometheus is asked at its own address. A plain list would be added to the file's, and not replace it.
        self._override.write_text(text.replace("  prometheus:\n", "  prometheus:\n    ports: !reset []\n"))

    def run(self, *arguments):
        files = [part for file in self._files for part in ("--file", str(file))]
        command = ["docker", "compose", "--project-name", self.name, "--env-file", os.devnull, *files, *arguments]
        result = subprocess.run(
            command, env=os.environ | self._variables, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def up(self, replicas=1):
        """Returns when exactly that many of each service have joined, and the proxy has found every gateway."""
        # Compose gives up on an unhealthy Redis, which it is for some seconds after a pause.
        eventually(lambda: all(each.health != "unhealthy" for each in self.containers("redis")))
        self.run("up", "--detach", *(f"--scale={name}={replicas}" for name in SERVICES))
        self.wait_until_ready()

    def wait_until_ready(self):
        hosts = {each.id[:12] for name in SERVICES for each in self.containers(name)}
        eventually(lambda: Counter(each["host"] for each in self.members()) == Counter(hosts), 600)
        gateways = self.containers("gateway")
        eventually(lambda: self.gateways_in_use() == len(gateways))
        eventually(lambda: all(is_serving(each) for each in gateways))

    def gateways_in_use(self):
        """By the proxy, for both protocols; None while those differ."""
        result = self.containers("proxy")[0].exec_run(["wget", "-qO-", "http://127.0.0.1:8404/;csv"])
        rows = [line.split(",") for line in result.output.decode().splitlines()]
        counts = {int(row[19]) for row in rows if row[0] in ("http", "grpc") and row[1] == "BACKEND"}  # 19 is `act`
        return counts.pop() if len(counts) == 1 else None

    def containers(self, service):
        labels = [f"com.docker.compose.project={self.name}", f"com.docker.compose.service={service}"]
        return sorted(engine().containers.list(filters={"label": labels}), key=lambda each: each.name)

    def redis_cli(self, *arguments):
        return self.containers("redis")[0].exec_run(["redis-cli", *arguments]).output.decode()

    def members(self):
        """The heartbeats of those whose leases last."""
        lines = self.redis_cli("EVAL", _LIVE_MEMBERS, "0").splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]

    def status(self):
        return json.loads(self.run("exec", "gateway", "foretype", "status", "--json"))

    def metric(self, container, name, **labels):
        families = text_string_to_metric_families(fetch(f"http://{address_of(container)}:9100/metrics"))
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


_LIVE_MEMBERS = """
local statuses = {}
for _, id in ipairs(redis.call('ZRANGEBYSCORE', 'foretype:leases', redis.call('TIME')[1] * 1000, '+inf')) do
    table.insert(statuses, redis.call('HGET', 'foretype:members', id))
end
return statuses
"""


@contextmanager
def compose_project(folder, variables):
    with ExitStack() as stack:
        ports = [stack.enter_context(reserved_port()) for _ in range(2)]
        compose = Compose(f"foretype-test-{os.getpid()}", folder, variables, *ports)
        stack.callback(compose.run, "--profile=monitoring", "down", "--volumes", "--rmi=local", "--timeout=1")
        compose.run("build")
        yield compose
