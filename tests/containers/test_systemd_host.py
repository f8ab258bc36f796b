"""deploy/systemd under a real systemd, installed by the commands in the docs."""

import json
import re

import pytest

from support.cluster import eventually
from support.deployment import ROOT
from support.systemd import systemd_host

pytestmark = pytest.mark.containers

DECODER = "foretype-decode-worker@0"
UNITS = ["foretype-redis", "foretype-gateway", "foretype-scheduler", "foretype-prefill-worker@0", DECODER]
INSTALL, OPERATE = re.findall(
    r"```sh\n(.*?)```", (ROOT / "docs/deployment.md").read_text().partition("## systemd")[2], re.DOTALL
)[:2]
STATUS = OPERATE.splitlines()[-1]
_ASK = """python3 - <<'END'
import urllib.request
print(urllib.request.urlopen("http://127.0.0.1:8000/completion", {body!r}).read().decode())
END"""


@pytest.fixture(scope="module")
def host(project, model, tools):
    """The worker's image has Foretype installed already, which saves pip's minute. The model is the tiny one."""
    script, count = re.subn(r"python3 -m venv .*", "ln -s /usr/local /opt/foretype", INSTALL)
    assert count == 1
    with systemd_host(f"{project.name}-decode-worker", model, tools) as host:
        host.run("""sed -i 's|^model = .*|model = "tiny=/model"|' deploy/systemd/foretype.toml""")
        host.run(script)
        yield host
        print(journal(host))  # pytest shows it on a failure


def journal(host):
    return host.run("journalctl --sync; journalctl --output=cat --unit 'foretype-*'")


def members(host):
    status, output = host.attempt(f"{STATUS} --json 2>/dev/null")
    return json.loads(output) if status == 0 else {"workers": [], "gateways": []}


def wait_until_ready(host):
    eventually(lambda: [len(members(host)[kind]) for kind in ("workers", "gateways")] == [2, 2], 600)


def ask(prompt, length):
    body = {"prompt": prompt, "n_predict": length, "ignore_eos": True, "return_tokens": True, "temperature": 0}
    return _ASK.format(body=json.dumps(body).encode())


def test_the_units_serve_in_their_sandbox_survive_a_lost_worker_and_stop_cleanly(host, answers):
    def check_answer(prompt, expected):
        assert json.loads(host.run(ask(prompt, len(expected))))["tokens"] == expected

    wait_until_ready(host)
    check_answer(*answers[1])  # long enough to be handed off
    assert re.search(r"decode-\w+ .* shm\b", host.run(f"COLUMNS=200 {STATUS}"))
    assert not re.search(r'"level": "error"|Traceback|not a setting|Read-only|Permission denied', journal(host))

    mounts = host.run(f"findmnt --list --task {host.show(DECODER, 'MainPID')} --output TARGET,VFS-OPTIONS")
    modes = dict(re.findall(r"(\S+) +(r[ow]),", mounts))
    assert [modes[each] for each in ("/", "/home", "/var/cache/foretype", "/run/foretype")] == ["ro", "ro", "rw", "rw"]
    assert host.run("ls /var/cache/foretype/packed/weights")
    redis_cli = "redis-cli -e -s /run/foretype/redis.sock"
    assert host.run(f"{redis_cli} config get save") == "save"
    assert "Permission denied" in host.attempt(f"runuser -u nobody -- {redis_cli} ping")[1]

    host.run(f"systemctl kill --signal=KILL {DECODER}")
    eventually(lambda: host.show(DECODER, "NRestarts") == "1")
    eventually(lambda: not host.attempt(ask(answers[0][0], 1))[0], 600)
    check_answer(*answers[3])

    host.run("systemctl stop foretype.target")
    eventually(lambda: not host.run("systemctl list-jobs --no-legend"))
    for unit in UNITS:
        assert (host.show(unit, "ActiveState"), host.show(unit, "Result")) == ("inactive", "success")
    # Otherwise the requests that the gateway has queued would be left with nobody to answer them.
    gateway_gone = int(host.show("foretype-gateway", "InactiveEnterTimestampMonotonic"))
    others = set(UNITS) - {"foretype-gateway"}
    assert all(int(host.show(unit, "ActiveExitTimestampMonotonic")) >= gateway_gone for unit in others)
