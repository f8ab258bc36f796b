"""`foretype up`, `complete` and `status`, run as a user would."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from foretype.errors import StartupError
from support.cluster import eventually, running_cluster
from support.programs import foretype


@contextmanager
def up(tiny, folder, reserve_port):
    port = reserve_port()
    command = [sys.executable, "-m", "foretype", "up", "--model", str(tiny), "--grpc-port", str(port)]
    variables = os.environ | {"FORETYPE_HTTP_PORT": str(reserve_port()), "TMPDIR": str(folder)}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=variables
    ) as process:
        try:
            said = ""
            while "Ctrl-C" not in said:
                line = process.stdout.readline()
                assert line, said
                said += line
            yield process, f"127.0.0.1:{port}", said, variables
        finally:
            process.kill()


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
        assert f"--address {address}" in said
        answer = foretype("complete", "def f", "--address", address, "--max-tokens", 9)
        assert answer.returncode == 0 and answer.stdout.strip()
        assert foretype("complete", "-", "--address", address, "--max-tokens", 9, input="def f").stdout == answer.stdout
        assert "decode-" in foretype("status", env=variables).stdout

        def workers():
            report = json.loads(foretype("status", "--json", "--redis-url", re.search(r"redis://\S+", said)[0]).stdout)
            assert [queue["length"] for queue in report["queues"]] == [0, 0, 0]
            return {worker["role"]: worker for worker in report["workers"]}

        decode = workers()["decode"]
        assert (decode["running"], decode["kv_blocks_in_use"]) == (0, 0) and set(workers()) == {"prefill", "decode"}
        os.kill(decode["pid"], signal.SIGKILL)
        assert foretype("complete", "def g", "--address", address).returncode == 0
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0 and "Traceback" not in process.stdout.read()
    assert_all_gone(children, folder, shared_memory)


def test_the_children_exit_when_up_is_killed(tiny, folder, reserve_port):
    shared_memory = set(Path("/dev/shm").glob("*"))
    with up(tiny, folder, reserve_port) as (process, *_):
        children = psutil.Process(process.pid).children(recursive=True)
        assert len(children) >= 5
    assert_all_gone(children, folder, shared_memory)


def test_up_can_add_only_workers_to_a_cluster(tiny):
    with running_cluster(model=str(tiny), start=False) as cluster:
        cluster.stack.spawn("gateway"), cluster.stack.spawn("scheduler")
        workers = cluster.stack.spawn("up", workers_only=True)
        eventually(lambda: len(cluster.cards("prefill", "decode")) == 2 and "have joined" in cluster.log(), 300)
        assert cluster.post("x", max_tokens=2).status == 200 and len(cluster.cards("gateway", "scheduler")) == 2
        workers.signal(signal.SIGTERM)
        assert workers.process.wait(60) == 0 and not cluster.cards("prefill", "decode")


def test_a_start_outlasts_a_silent_redis_but_not_a_lost_one():
    with running_cluster(own_redis=True, start=False, recovery_s=120) as cluster, ThreadPoolExecutor() as pool:
        [redis] = cluster.stack.children("redis")
        redis.signal(signal.SIGSTOP)
        start = pool.submit(cluster.stack.wait_until_joined)
        with pytest.raises(TimeoutError):
            start.result(4)  # longer than one look at Redis may take
        redis.signal(signal.SIGCONT)
        start.result()
        redis.kill()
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
