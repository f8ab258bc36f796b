"""Real clusters for tests: separate processes, Redis, gRPC and HTTP."""

import json
import socket
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager

import redis

from foretype.broker.link import BEAT_S
from foretype.client import AsyncClient, Client
from foretype.keys.editing import create_key
from foretype.protocol.status import THIS_VERSION, WorkerStatus
from foretype.stack.processes import parent_of
from foretype.stack.stack import Stack
from foretype.startup.settings import StackSettings
from support.containers import redis_container, redis_image
from support.programs import foretype

HEALTHY = {"status": "ok", "version": THIS_VERSION.release}  # what /health gives
TENANTS_METRICS = ("foretype_usage_", "foretype_active_editors", "foretype_suggestions", "foretype_accepted_")


def eventually(condition, seconds=60):
    """The limit only keeps a broken test from hanging; nothing here measures speed."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"never came true: {condition}"
        time.sleep(0.03)
    return result


def fetch(url, body=None):
    with urllib.request.urlopen(url, body and json.dumps(body).encode(), timeout=120) as reply:
        return reply.read().decode()


class Reply:
    def __init__(self, response):
        with response:
            self.status, self.headers, self.raw = response.status, response.headers, response.read()

    @property
    def json(self):
        return json.loads(self.raw)

    @property
    def events(self):
        parts = self.raw.decode().split("\n\n")
        assert parts.pop() == ""
        assert all(part.startswith("data: ") and "\n" not in part for part in parts)
        return [json.loads(part[6:]) for part in parts if part != "data: [DONE]"]

    @property
    def text(self):
        bodies = self.events if self.raw.startswith(b"data:") else [self.json]
        return "".join(choice["text"] for body in bodies for choice in body["choices"])


class Cluster:
    def __init__(self, stack, log):
        self.stack, self.settings, self._log = stack, stack.settings, log
        self.address = f"127.0.0.1:{self.settings.grpc_port}"
        self.url = f"http://127.0.0.1:{self.settings.http_port}"
        self.client = Client(self.address)
        self.api_key = None

    def reserve_port(self):
        return self.stack.group.reserve_port()

    def use_key(self, key):
        self.client.close()
        self.api_key, self.client = key, Client(self.address, key)

    def new_key(self, name, tenant="team", **settings):
        """Returns its secret once the gateway knows it."""
        secret = create_key(self.settings.api_keys, tenant, name, settings)
        eventually(lambda: self.request("/v1/models", key=secret).status == 200)
        return secret

    @contextmanager
    def another_gateway(self, port=None, **settings):
        """Gives its process and its gRPC port."""
        port = port or self.reserve_port()
        child = self.stack.spawn("gateway", grpc_port=port, http_port=self.reserve_port(), lease_s=2, **settings)
        self.wait_until_ready()
        try:
            yield child, port
        finally:
            self.stop(child)

    def async_client(self):
        return AsyncClient(self.address, self.api_key)

    def redis(self):
        return redis.Redis.from_url(self.settings.redis_url, protocol=2)

    def log(self):
        with open(self._log.name, errors="replace") as file:
            return file.read()

    def logged(self, **wanted):
        """The log's lines that have these fields."""
        lines = (json.loads(line) for line in self.log().split("\n")[:-1] if line.startswith('{"time"'))
        return [line for line in lines if wanted.items() <= line.items()]

    def command(self, *arguments):
        return foretype(*arguments, "--redis-url", self.settings.redis_url)

    def request(self, path, body=None, key=None, headers=None):
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = headers or ({"Authorization": f"Bearer {key or self.api_key}"} if key or self.api_key else {})
        try:
            return Reply(urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers), timeout=120))
        except urllib.error.HTTPError as error:
            return Reply(error)

    def post(self, prompt, key=None, **fields):
        return self.request("/v1/completions", {"prompt": prompt, **fields}, key)

    def open_socket(self, **fields):
        """Sends a request, and leaves reading and hanging up to the caller."""
        body = json.dumps(fields).encode()
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {self.api_key}\r\n"
        head += f"Content-Length: {len(body)}"
        connection = socket.create_connection(("127.0.0.1", self.settings.http_port))
        connection.sendall(head.encode() + b"\r\n\r\n" + body)
        return connection

    def all_metrics(self):
        """The page on --metrics-port of the gateway at `self.url`. It takes Redis to find that port."""
        port = str(self.settings.http_port)
        pids = {
            each.process.pid for each in self.stack.children("gateway") if each.variables["FORETYPE_HTTP_PORT"] == port
        }
        ours = (each for each in self.statuses("gateway") if pids & {each.pid, parent_of(each.pid)})
        return fetch(f"http://{next(ours).metrics}/metrics")

    def metric(self, name):
        is_private = self.settings.api_keys and name.startswith(TENANTS_METRICS)
        lines = (self.all_metrics() if is_private else self.request("/metrics").raw.decode()).splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name))

    def statuses(self, *roles):
        return [status for status in self.stack.snapshot().cluster.members.values() if status.role in roles]

    def counter(self, role, name):
        """Once the cluster is idle, so that the heartbeats are up to date."""
        self.assert_clean()
        return sum(status.counters.get(name, 0) for status in self.statuses(role))

    def child(self, status):
        return next(child for child in self.stack.group.children if child.process.pid == status.pid)

    def stop(self, child):
        child.kill()
        self.stack.group.children.remove(child)

    def wait_until_ready(self):
        def all_joined():
            absent = self.stack.absent()
            assert all(child.is_running for child in absent), self.log()
            return all("FORETYPE_NODE_RANK" in child.variables for child in absent)  # a stage joins only its worker

        eventually(all_joined, 300)
        time.sleep(2 * BEAT_S)
        eventually(lambda: self.request("/health").status == 200)

    def assert_clean(self):
        """No block is in use and no entry is left, by heartbeats sent after this call."""
        with self.redis() as client:
            leases = self.stack.snapshot().leases

            def is_clean():
                snapshot = self.stack.snapshot()
                if leases.items() & snapshot.leases.items():
                    return False
                busy = [
                    status
                    for status in snapshot.cluster.members.values()
                    if status.open_requests or (isinstance(status, WorkerStatus) and status.kv_blocks_in_use)
                ]
                return not busy and not any(client.xlen(key) for key in client.scan_iter(_type="stream"))

            eventually(is_clean)
        assert "Traceback" not in self.log(), self.log()


@contextmanager
def running_cluster(own_redis=False, start=True, **settings):
    """`own_redis` is for tests that restart or configure it, and so need it as a local process."""
    with ExitStack() as cleanup:
        if not own_redis and "redis_url" not in settings and redis_image():
            _, settings["redis_url"] = cleanup.enter_context(redis_container())
        log = cleanup.enter_context(tempfile.NamedTemporaryFile("ab"))
        # A long lease, so that a busy test machine is not taken for a death. Failover tests set their own.
        defaults = {"lease_s": 10}
        defaults["answer_within_ms"] = 0  # nor is an editor's answer to depend on how busy it is
        defaults |= {} if "tensor_parallel" in settings else {"backend": "cpu"}  # also where there is a GPU
        stack = cleanup.enter_context(Stack(StackSettings(**defaults | settings), log))
        stack.settings.grpc_port, stack.settings.http_port = stack.group.reserve_port(), stack.group.reserve_port()
        stack.start_redis()
        cluster = Cluster(stack, log)
        try:
            if start:
                stack.start_services()
                cluster.wait_until_ready()
            yield cluster
        finally:
            cluster.client.close()
            print(cluster.log())  # pytest shows it on a failure
