"""`foretype up`, `complete` and `status`, run as a user would."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

import psutil
import pytest
import redis

from foretype.client import Client
from foretype.protocol.errors import StartupError
from foretype.protocol.status import THIS_VERSION
from foretype.stack.processes import ProcessGroup
from foretype.stack.redis_server import find_program
from foretype.stack.stack import Stack
from foretype.startup.settings import StackSettings
from support import checkpoints
from support.cluster import HEALTHY, eventually, fetch, running_cluster
from support.programs import foretype


@contextmanager
def up(tiny, folder, reserve_port, *flags, until="Ctrl-C"):
    """Gives the process, its gRPC address, a function for what it has said so far, and its variables."""
    port, log = reserve_port(), folder / "output"
    command = [sys.executable, "-m", "foretype", "up", "--model", f"tiny={tiny}", "--grpc-port", str(port)]
    variables = os.environ | {"FORETYPE_HTTP_PORT": str(reserve_port()), "TMPDIR": str(folder)}
    variables["FORETYPE_RECOVERY_S"] = "300"  # a busy machine is slow to start a worker again
    with (
        log.open("ab") as output,
        subprocess.Popen([*command, *map(str, flags)], stdout=output, stderr=output, env=variables) as process,
    ):
        try:
            eventually(lambda: until in log.read_text() or process.poll() is not None, 300)
            assert process.poll() is None, log.read_text()
            yield process, f"127.0.0.1:{port}", log.read_text, variables
        finally:
            process.kill()
            print(log.read_text())


def announced_redis_url(output):
    return re.search(r"Redis +(redis://\S+)\n", output)[1]


def workers_of(variables):
    return json.loads(foretype("status", "--json", env=variables).stdout or '{"workers": []}')["workers"]


def decode_processes(process):
    return [each for each in psutil.Process(process.pid).children() if "decode-worker" in " ".join(each.cmdline())]


def assert_all_gone(processes, folder, shared_memory):
    eventually(lambda: not [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE])
    assert not [path for path in folder.rglob("*") if path.is_socket() or path.name.startswith(("redis", "cores"))]
    eventually(lambda: set(Path("/dev/shm").glob("*")) <= shared_memory)  # a test that runs beside this may hold some


@pytest.fixture
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("t")


def test_up_serves_restarts_a_child_and_leaves_nothing(tiny, folder, reserve_port):
    shared_memory = set(Path("/dev/shm").glob("*"))
    with up(tiny, folder, reserve_port) as (process, address, said, variables):
        assert f"--address {address}" in said()
        answer = foretype("complete", "def f", "--address", address, "--max-tokens", 9)
        assert answer.returncode == 0 and answer.stdout.strip()
        assert foretype("complete", "-", "--address", address, "--max-tokens", 9, input="def f").stdout == answer.stdout
        assert "decode-" in foretype("status", env=variables).stdout

        def workers():
            report = json.loads(foretype("status", "--json", "--redis-url", announced_redis_url(said())).stdout)
            assert [queue["length"] for queue in report["queues"]] == [0, 0, 0]
            return {worker["role"]: worker for worker in report["workers"]}

        decode = workers()["decode"]
        assert (decode["running"], decode["kv_blocks_in_use"]) == (0, 0) and set(workers()) == {"prefill", "decode"}
        os.kill(decode["pid"], signal.SIGKILL)
        assert foretype("complete", "def g", "--address", address).returncode == 0
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0 and "Traceback" not in said()
        assert "killed by SIGKILL" in said() and said().count('"message": "request"') == 3
    assert_all_gone(children, folder, shared_memory)


def test_up_hands_on_a_config_file_and_everything_names_the_version(tiny, folder, reserve_port, monkeypatch):
    (folder / "weights").symlink_to(tiny)
    config = folder / "foretype.toml"
    config.write_text('model = "unused"\nmax_context = 96\nprocesses = 2\nalias = ["short"]\ngrpc_port = 1\n')
    monkeypatch.setenv("FORETYPE_CONFIG", str(config))
    monkeypatch.setenv("FORETYPE_MAX_CONTXT", "64")
    monkeypatch.setenv("FORETYPE_REDIS_PORT", "tcp://127.0.0.1:6379")  # as for a Kubernetes Service
    monkeypatch.chdir(folder)
    version = THIS_VERSION.release
    with up("./weights", folder, reserve_port) as (_, address, said, variables):
        assert f"Version     {version}" in said() and said().count("FORETYPE_MAX_CONTXT") == 1
        assert foretype("complete", "def f", "--address", address, "--model", "short").returncode == 0
        report = json.loads(foretype("status", "--json", env=variables).stdout)
        assert [worker["context"] for worker in report["workers"]] == [96, 96] and len(report["gateways"]) == 2

        [revision] = report["revisions"]
        assert revision["sources"] == [{"source": str(folder / "weights"), "adapter": ""}]
        shown = foretype("status", env=variables).stdout
        assert f"From {folder / 'weights'}\n" in shown and shown.count(version) == 5

        for member in report["gateways"] + report["schedulers"] + report["workers"]:
            assert json.loads(fetch(f"http://{member['metrics']}/health")) == HEALTHY
            metric = f'foretype_build_info{{protocol="{THIS_VERSION.protocol}",version="{version}"}} 1.0'
            assert metric in fetch(f"http://{member['metrics']}/metrics")
        ollama = json.loads(fetch(f"http://127.0.0.1:{variables['FORETYPE_HTTP_PORT']}/api/version"))
        assert ollama == {"version": "0.5.0", "foretype": version}
        lines = [json.loads(line) for line in said().splitlines() if line.startswith('{"time"')]
        firsts = {line["service"]: line.get("version") for line in reversed(lines)}
        assert firsts == dict.fromkeys(("gateway", "scheduler", "prefill", "decode"), version)

        config.write_text("half an edit")  # a service that is started again keeps the settings of its stack
        [decode] = [worker["pid"] for worker in report["workers"] if worker["role"] == "decode"]
        os.kill(decode, signal.SIGKILL)
        assert foretype("complete", "def g", "--address", address).returncode == 0


def test_up_numbers_the_metrics_ports_with_the_gateways_last(monkeypatch):
    with Stack(StackSettings(metrics_port=9100, backend="cpu")) as stack:
        ports = {}
        monkeypatch.setattr(stack.group, "spawn", lambda name, _, given, fork: ports.update({name: given}))
        stack.start_services()
    assert {name: int(given["FORETYPE_METRICS_PORT"]) for name, given in ports.items()} == {
        "scheduler": 9100,
        "decode-worker": 9101,
        "prefill-worker": 9102,
        "gateway": 9103,
    }


def test_the_children_exit_when_up_is_killed(tiny, folder, reserve_port):
    shared_memory = set(Path("/dev/shm").glob("*"))
    with up(tiny, folder, reserve_port) as (process, *_):
        children = psutil.Process(process.pid).children(recursive=True)
        assert len(children) >= 5
    assert_all_gone(children, folder, shared_memory)


@pytest.mark.parametrize("password", [None, "p@ss word"])
def test_only_its_owner_can_read_or_write_the_private_redis(tiny, folder, reserve_port, password):
    port, queue = reserve_port(), "foretype:queue:tiny:interactive"
    flags = ["--redis-port", port, "--prefill", 0, *(["--redis-password", password] if password else [])]
    with up(tiny, folder, reserve_port, *flags) as (process, _, said, variables):

        def stranger(command):
            call = [find_program("cli"), "-p", str(port), *command.split()]
            return subprocess.run(call, capture_output=True, text=True, timeout=60).stdout

        with redis.Redis("127.0.0.1", port, protocol=2) as anybody:
            readers = [
                "MONITOR",
                f"XRANGE {queue} - +",
                f"XINFO STREAM {queue}",
                f"DUMP {queue}",
                "SYNC",
                "SLOWLOG GET",
            ]
            for command in (*readers, f"DEL {queue}", "CONFIG GET *", "ACL LIST", "EVAL return 0"):
                with pytest.raises((redis.exceptions.NoPermissionError, redis.AuthenticationError)):
                    anybody.execute_command(*command.split())
        if not password:
            assert queue in stranger("--scan --pattern foretype:*") and stranger(f"XLEN {queue}") == "0\n"
            assert "scheduler-" in stranger(f"XINFO GROUPS {queue}") and '"decode"' in stranger(
                "HVALS foretype:members"
            )
        assert "entries-added" in foretype("redis-cli", "--raw", "XINFO", "STREAM", queue, env=variables).stdout
        assert len(workers_of(variables)) == 1
        [note] = folder.glob("foretype-*/stack-*")
        secret = unquote(urlsplit(note.read_text()).password)
        assert not note.stat().st_mode & 0o077 and secret not in said()
        assert not any(secret in " ".join(child.cmdline()) for child in psutil.Process(process.pid).children())


def test_the_documented_change_of_weights_ends_with_the_new_ones_alone(tiny, byte_tokenizer, folder, reserve_port):
    new = checkpoints.save(folder / "new", checkpoints.build_model("qwen2", byte_tokenizer, seed=1), byte_tokenizer)
    with up(tiny, folder, reserve_port, "--lease-s", 10) as (_, _, said, variables), ProcessGroup() as group:
        old, url = workers_of(variables), announced_redis_url(said())
        command = [sys.executable, "-m", "foretype", "up", "--workers-only", "--model", f"tiny={new}"]
        newcomer = group.spawn("up", [*command, "--redis-url", url], {"TMPDIR": str(folder)})
        eventually(lambda: len(workers_of(variables)) == 4, 300)
        for worker in old:
            os.kill(worker["pid"], signal.SIGTERM)
        eventually(lambda: said().count("not starting it again") == 2)
        assert [worker["revision"] != old[0]["revision"] for worker in workers_of(variables)] == [True, True]
        newcomer.signal(signal.SIGTERM)
        newcomer.wait(60)


def test_a_worker_that_dies_while_another_is_starting_is_started_again(tiny, folder, reserve_port):
    flags = ["--decode", 2, "--prefill", 0]
    with up(tiny, folder, reserve_port, *flags, until="Starting") as (process, address, said, variables):

        def decode_workers():
            found = decode_processes(process)
            return found if len(found) == 2 else None

        serving, late = eventually(decode_workers)
        late.suspend()
        eventually(lambda: workers_of(variables), 300)
        with Client(address) as client:
            stream = client.stream([5], max_tokens=2000, ignore_eos=True)
            next(stream)
            serving.kill()
            eventually(lambda: "starting it again" in said())
            late.resume()
            assert list(stream)[-1].usage.completion_tokens == 2000
        eventually(lambda: "is ready" in said())


def test_up_names_the_signal_that_ended_a_start(tiny, folder, reserve_port):
    with up(tiny, folder, reserve_port, until="Starting") as (process, _, said, _):
        eventually(lambda: decode_processes(process))[0].send_signal(signal.SIGBUS)
        assert process.wait(120) == 1 and "could not start; it was killed by SIGBUS" in said()


def has_ipv6():
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True


@pytest.mark.skipif(not has_ipv6(), reason="needs IPv6")
@pytest.mark.parametrize("processes", [1, 2])
def test_the_wildcard_address_serves_both_families(tiny, folder, reserve_port, processes):
    (folder / "keys.toml").write_text('[[key]]\ntenant = "a"\nsecret = "k"')
    flags = ["--host", "[::]", "--api-keys", folder / "keys.toml", "--prefill", 0, "--processes", processes]
    with up(tiny, folder, reserve_port, *flags) as (_, address, said, _):
        url = re.search(r"Playground +(\S+)", said())[1]
        for host in ("127.0.0.1", "[::1]"):
            with urllib.request.urlopen(url.replace("127.0.0.1", host)) as page:
                assert page.status == 200
            with Client(address.replace("127.0.0.1", host), "k") as client:
                assert client.complete([5], max_tokens=1).finish_reason


def test_up_can_add_only_workers_to_a_cluster(tiny):
    with running_cluster(model=str(tiny), start=False) as cluster:
        cluster.stack.spawn("gateway"), cluster.stack.spawn("scheduler")
        workers = cluster.stack.spawn("up", workers_only=True)
        eventually(lambda: len(cluster.statuses("prefill", "decode")) == 2 and "have joined" in cluster.log(), 300)
        eventually(lambda: cluster.statuses("gateway"))  # the workers may well start sooner
        eventually(lambda: cluster.request("/health").status == 200)
        assert cluster.post("x", max_tokens=2).status == 200 and len(cluster.statuses("gateway", "scheduler")) == 2
        workers.signal(signal.SIGTERM)
        assert workers.process.wait(60) == 0 and not cluster.statuses("prefill", "decode")


def test_a_start_outlasts_a_silent_redis_but_not_a_lost_one():
    with running_cluster(own_redis=True, start=False, recovery_s=120) as cluster, ThreadPoolExecutor() as pool:
        [server] = cluster.stack.children("redis")
        server.signal(signal.SIGSTOP)
        start = pool.submit(cluster.stack.wait_until_joined)
        with pytest.raises(TimeoutError):
            start.result(4)  # longer than one look at Redis may take
        server.signal(signal.SIGCONT)
        start.result()
        server.kill()
        cluster.settings.recovery_s = 0.3
        with pytest.raises(StartupError, match="cannot use Redis"):
            cluster.stack.wait_until_joined()


def assert_one_line(result, *words):
    assert result.returncode == 1 and result.stderr.count("\n") == 1, result.stderr
    assert all(str(word) in result.stderr for word in words), result.stderr


@pytest.fixture
def ports(reserve_port):
    return "--grpc-port", reserve_port(), "--http-port", reserve_port()


@pytest.mark.parametrize(
    ("command", "flag"),
    [("up", "--grpc-port"), ("up", "--http-port"), ("up", "--redis-port"), ("gateway", "--grpc-port")],
)
def test_a_taken_port(tiny, ports, command, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_one_line(foretype(command, "--model", tiny, *ports, flag, port), port, flag)


def test_a_missing_redis(tiny, tmp_path, ports, reserve_port):
    hide = "import sys, foretype.cli.main as cli; sys.executable = '/absent/python'; cli.main()"
    command = [sys.executable, "-c", hide, "up", "--model", str(tiny), *map(str, ports)]
    assert_one_line(
        subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": str(tmp_path)}),
        "install",
        "--redis-url",
    )
    nowhere = f"redis://:hunter2@127.0.0.1:{reserve_port()}"
    for result in (foretype("up", "--redis-url", nowhere, *ports), foretype("status", "--redis-url", nowhere)):
        assert_one_line(result, "--redis-url")
        assert "hunter2" not in result.stderr


def test_a_missing_extra():
    hide = "import sys, foretype.cli.main as cli; sys.modules['numba'] = None; cli.main()"
    assert_one_line(subprocess.run([sys.executable, "-c", hide, "up"], capture_output=True, text=True), "[worker]")


def test_other_mistakes(tiny, tmp_path, ports, reserve_port):
    (tmp_path / "config.json").write_text('{"model_type": "t5", "architectures": ["T5Model"]}')
    assert_one_line(foretype("up", "--model", tmp_path, *ports), "T5Model", "llama")
    assert_one_line(foretype("up", "--model", tmp_path / "absent", *ports), "does not exist")
    assert_one_line(foretype("scheduler", env=os.environ | {"FORETYPE_ORDER": "random"}), "FORETYPE_ORDER", "fifo")
    assert_one_line(foretype("gateway", "--model", tiny, "--api-keys", tmp_path / "config.json"), "TOML")
    assert_one_line(foretype("complete", "x", "--address", f"127.0.0.1:{reserve_port()}"), "foretype up")
