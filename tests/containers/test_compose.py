"""docker-compose.yml as the docs use it."""

import json
import random
import re
import shlex
import urllib.parse
from contextlib import suppress

import pytest
import redis

from foretype.client import Client
from support.cluster import eventually, fetch
from support.compose import SERVICES, WORKERS, address_of
from support.deployment import ROOT
from support.traffic import steady_traffic

pytestmark = pytest.mark.containers


def test_it_serves_the_default_model_and_the_docs_commands_work(project):
    project.configure({})
    project.up()
    project.run("up", "--wait")  # by the file's own health checks
    with Client(project.address) as client:
        assert client.complete("Five, Four, Thre", max_tokens=3).text == "e, Two"
    reply = json.loads(fetch(f"{project.url}/v1/completions", {"prompt": "import numpy as n", "stop": "\n"}))
    assert reply["choices"][0]["text"] == "p"
    assert not re.search(r"FORETYPE_\w+", project.run("logs"))  # as a warning of an unknown variable would have

    manual = (ROOT / "docs/queues.md").read_text()
    [queue] = re.findall(r"^QUEUE=(\S+)", manual, re.MULTILINE)
    commands = re.findall(r"^redis-cli -p 6380 (.*)", manual, re.MULTILINE)
    scanned, length, groups, members = (
        project.run("exec", "redis", "redis-cli", "-e", *shlex.split(each.replace("$QUEUE", queue)))
        for each in commands
    )
    assert queue in scanned.split() and length.strip() == "0" and "scheduler-" in groups
    assert len(members.splitlines()) == len(SERVICES)
    assert "No request is open" in project.run("exec", "gateway", "foretype", "requests")
    with (
        Client(project.address) as client,
        client.open_document("import numpy as ", stop="\n", answer_within_ms=60_000) as document,
    ):
        document.edit(16, 0, "n")
        assert document.complete(17).text == "p"


def test_redis_has_a_password_that_is_shown_nowhere(compose):
    compose.up()
    [container] = compose.containers("redis")
    password = container.exec_run("cat /data/password").output.decode().strip()
    with redis.Redis(address_of(container), protocol=2) as stranger, pytest.raises(redis.AuthenticationError):
        stranger.scan()
    with redis.Redis(address_of(container), password=password) as owner:
        assert owner.config_get("save", "appendonly") == {"save": "", "appendonly": "no"}
    shown = [compose.run("config"), compose.run("logs"), compose.run("top"), json.dumps(container.attrs)]
    assert len(password) == 64 and not any(password in each for each in shown)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_the_hand_off_works_between_containers_and_status_shows_how(compose, model, answers, transport):
    if transport != "auto":
        compose.configure({name: {"environment": {"FORETYPE_TRANSPORT": transport}} for name in WORKERS}, model)
    compose.up()
    [decoder] = compose.containers("decode-worker")
    before = {name: compose.metric(decoder, f"foretype_handoff_{name}_total") for name in ("bytes", "failures")}
    with steady_traffic(compose.address, compose.url, answers) as traffic:
        pass
    assert not traffic.errors
    assert compose.metric(decoder, "foretype_handoff_bytes_total") > before["bytes"]
    assert compose.metric(decoder, "foretype_handoff_failures_total") == before["failures"]
    shown = compose.run("exec", "--env=COLUMNS=120", "gateway", "foretype", "status")
    assert re.search(rf"decode-\w+ +{decoder.id[:12]} .* \d+ {'shm' if transport == 'auto' else transport}\b", shown)


def test_workers_keep_to_their_containers_limits_and_need_no_shared_memory_folder(project):
    """The default model's pools would be 0.2 and 2.2 GB. Here they are filled, with more KV than /dev/shm holds."""
    project.configure({name: {"cpus": 1, "mem_limit": "900m", "memswap_limit": "900m"} for name in WORKERS})
    project.up()
    workers = [each for name in WORKERS for each in project.containers(name)]
    pools = [each["kv_blocks"] for each in project.status()["workers"]]
    # A fifth of the limit would be 4,096 tokens in float32. The whole context, at 23,760 bytes a token, fits a third.
    assert pools == [8192 // 32 + 1] * 2
    with Client(project.address) as client:
        for seed in range(max(pools) * 32 // 800 + 2):
            client.complete(random.Random(seed).choices(range(100, 9000), k=800), max_tokens=2)
    assert project.metric(workers[1], "foretype_handoff_bytes_total", transport="shm") > max(pools) * 32 * 23_760
    for worker in workers:
        worker.reload()
        assert worker.attrs["HostConfig"]["ShmSize"] == 64 << 20 and worker.attrs["RestartCount"] == 0
        assert b"up to 1 thread" in worker.logs() and b"give it more memory" not in worker.logs()
    # Each has a quota of its own, so neither waits for the other's cores.
    boards = {
        worker.exec_run(["sh", "-c", "ls -l /proc/1/fd | grep -o 'cores-.*' | sort -u"]).output for worker in workers
    }
    assert len(boards) == 2 and all(boards)


def test_scaling_up_and_down_under_traffic_loses_nothing_and_prometheus_finds_every_replica(compose, answers):
    def scraped():
        [prometheus] = compose.containers("prometheus")
        with suppress(OSError):
            reply = fetch(f"http://{address_of(prometheus)}:9090/api/v1/query?query={urllib.parse.quote('up == 1')}")
            return {each["metric"]["instance"].partition(":")[0] for each in json.loads(reply)["data"]["result"]}

    def replicas():
        return [each for name in SERVICES for each in compose.containers(name)]

    compose.up()
    compose.run("--profile=monitoring", "up", "--detach", "prometheus")
    with steady_traffic(compose.address, compose.url, answers) as traffic:
        first = replicas()
        compose.up(replicas=2)
        added = [each for each in replicas() if each not in first]
        assert len(added) == len(SERVICES)
        eventually(lambda: scraped() == set(map(address_of, replicas())))
        decoder = next(each for each in added if "decode" in each.name)
        eventually(lambda: compose.metric(decoder, "foretype_worker_tokens_total", kind="generated"))

        for container in first:  # so that the leader goes too, whichever replicas Compose would choose
            container.restart(timeout=35)
        compose.wait_until_ready()
        compose.up(replicas=1)
        assert len(replicas()) == len(SERVICES)
    assert not traffic.errors
    compose.run("--profile=monitoring", "rm", "--stop", "--force", "--volumes", "prometheus")
