"""The config file, the variables, `foretype config`, --help, --version and the reference of settings."""

import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from typer.testing import CliRunner

from foretype.cli.main import app
from foretype.model.location import Location
from foretype.protocol.errors import StartupError
from foretype.startup.catalog import GROUPS, SERVING_COMMANDS
from foretype.startup.settings import StackSettings

ROOT = Path(__file__).parents[2]


def run(*arguments, **variables):
    return CliRunner().invoke(app, list(map(str, arguments)), env=variables, catch_exceptions=False)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "foretype.toml"


@pytest.fixture
def in_force(file):
    """The value and the source of each setting that is not at its default, with this text as the config file."""

    def read(text, *arguments, **variables):
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        report = json.loads(run("config", *arguments, "--config", file, "--json", **variables).stdout)
        rows = report["settings"].items()
        given = {name: (row["value"], row["source"]) for name, row in rows if row["source"] != "default"}
        given.pop("cache_dir", None)  # conftest.py sets it
        return given

    return read


def test_flags_come_before_variables_and_those_before_the_file(in_force):
    text = "decode = 2\nprefill = 2\nthreads = 2\nspeculate = true\n"
    variables = {"FORETYPE_DECODE": "3", "FORETYPE_PREFILL": "3", "FORETYPE_THREADS": ""}
    assert in_force(text, "--decode", 4, "--no-speculate", **variables) == {
        "decode": (4, "flag"),
        "speculate": (False, "flag"),
        "prefill": (3, "variable"),
        "threads": (2, "file"),
    }


def test_a_flag_replaces_the_files_other_way_to_say_it(in_force, tmp_path):
    (tmp_path / "secret").write_text("new")
    text = 'redis_url = "redis://elsewhere"\nredis_password = "old"'
    given = in_force(text, "--redis-port", 7000, "--redis-password-file", tmp_path / "secret")
    assert "redis_url" not in given and given["redis_password"][1] == "flag"


def test_one_file_serves_every_service(in_force):
    text = "http_port = 81\nmax_queue = 5\nthreads = 3\ndecode = 2"
    assert [set(in_force(text, service)) for service in SERVING_COMMANDS] == [
        {"http_port", "max_queue", "threads", "decode"},
        {"http_port"},
        {"max_queue"},
        {"threads"},
        {"threads"},
    ]
    with pytest.raises(StartupError, match="`foretype scheduler` does not take --threads"):
        in_force(text, "scheduler", "--threads", 1)
    with pytest.raises(StartupError, match="the nearest name is decode-worker"):
        in_force(text, "decode")


def test_a_worker_must_be_told_which_of_the_files_models_it_serves(file):
    file.write_text('model = ["a=./one", "b=./two"]')
    with pytest.raises(StartupError, match="a worker serves one model"):
        run("decode-worker", "--config", file)


@pytest.mark.parametrize(
    "text",
    [
        'http_port = 81\nalias = "a,b"',
        'HTTP-Port = "81"\nalias = ["a", "b"]\napi_keys = ""\nphrases = []',
        '[foretype]\nhttp_port = 81\n[gateway]\nalias = "a,b"',
        'http_port = 81\r\nalias = "a,b"\r\n'.encode("utf-8-sig"),
        'http_port = 81\r\nalias = "a,b"\r\n'.encode("utf-16"),
    ],
)
def test_ways_to_write_a_file(in_force, text):
    assert in_force(text) == {"http_port": (81, "file"), "alias": ("a,b", "file")}


def test_paths_are_relative_to_the_file(in_force, tmp_path):
    (tmp_path / "models/coder").mkdir(parents=True)
    text = """
        api_keys = "keys.toml"
        blocked = "/etc/words.txt"
        tls_key = "~/key.pem"
        model = ["a=models/coder", "./b=c.gguf", "d=owner/name@main"]
        adapter = "a=../lora"
        phrases = "shop=shop.txt"
    """
    assert {name: value for name, (value, _) in in_force(text, HOME="/home/user").items()} == {
        "api_keys": f"{tmp_path}/keys.toml",
        "blocked": "/etc/words.txt",
        "tls_key": "/home/user/key.pem",
        "model": f"a={tmp_path}/models/coder,{tmp_path}/b=c.gguf,d=owner/name@main",
        "adapter": f"a={tmp_path}/../lora",
        "phrases": f"shop={tmp_path}/shop.txt",
    }


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("modle = 'hunter2'", "'modle' is not a setting; the nearest name is model"),
        ("keys_file = 'x'", "the nearest name is api_keys"),
        ("http_port = 'hunter2'", "http_port: Input should be a valid integer"),
        ("http_port = 70000", "http_port: Input should be less than or equal to 65535"),
        ("decode = true", "decode: give a number"),
        ("drain_s = inf", "drain_s: Input should be a finite number"),
        ("device = 'hunter2'", "device: Value error, give a number from 0"),
        ("order = 'random'", "order: Input should be 'deadline', 'fifo' or 'sjf'"),
        ("cluster_secret = ['hunter2']", "cluster_secret: give one string"),
        ("api_keys = ['hunter2']", "api_keys: give one string"),
        ('api_keys = "\\u0000"', "api_keys has a NUL"),
        ("model = [1]", "model must be a string or an array of strings"),
        ("redis_password = hunter2", "not valid TOML: Invalid value (at line 1"),
        ("http-port = 1\nhttp_port = 2", "http_port is set twice"),
        ("[redis]\npassword = 'hunter2'", "'redis' is a table"),
        ("[decode-worker]\nthreads = 2", "threads is under [decode-worker], but would apply to prefill-worker too"),
        ("#" * 2**20 + "\n", "larger than"),
    ],
    ids=lambda text: text[:30],
)
def test_any_service_refuses_a_mistake_and_shows_no_value(in_force, file, text, said):
    with pytest.raises(StartupError) as refusal:
        in_force(text, "scheduler")
    assert said in str(refusal.value) and str(file) in str(refusal.value) and "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("command", [*SERVING_COMMANDS, "status"])
def test_a_missing_file_stops_the_command(file, command):
    with pytest.raises(StartupError, match=r"foretype\.toml: No such file"):
        run(command, "--config", file)
    with pytest.raises(StartupError, match="is a folder"):
        run(command, FORETYPE_CONFIG=str(file.parent))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://host:1/0", "redis://host:1/0"),
        ("redis://user:hunter2@host:1", "redis://*@host:1"),
        (":hunter2@host", "redis://*@host"),
        ("redis+sentinel://:hunter2@/hunter2#@a:1,b:2/main", "redis+sentinel://*@a:1,b:2/main"),
        ("unix:///socket?db=1&password=hunter2", "unix:///socket?db=*"),
        ("redis://host?password=a@hunter2", "redis://*"),
    ],
)
def test_secrets_are_hidden(in_force, file, url, shown):
    text = f'redis_url = "{url}"\ncluster_secret = "hunter2"\notlp_endpoint = "https://me:hunter2@collector"'
    given = in_force(text, FORETYPE_REDIS_PASSWORD="hunter2")
    assert re.sub(r"\*+", "*", given["redis_url"][0]) == shown
    table = run("config", "--config", file, "--redis-password", "hunter2").stdout
    assert re.search(r"redis_password +flag +\*", table) and "hunter2" not in table + str(given)


def test_an_unknown_variable_is_warned_of():
    result = run("config", FORETYPE_MODLE="hunter2")
    assert result.stderr == "foretype: warning: FORETYPE_MODLE is not a setting; the nearest name is FORETYPE_MODEL\n"
    assert result.exit_code == 0


def test_what_kubernetes_injects_is_neither_warned_of_nor_read(in_force):
    variables = {}
    for service in ("FORETYPE", "FORETYPE_GATEWAY", "FORETYPE_REDIS", "FORETYPE_HTTP"):
        variables |= {f"{service}_{name}": "tcp://127.0.0.1:80" for name in ("PORT", "PORT_80_TCP")}
        names = ("SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_GRPC", "PORT_80_TCP_ADDR", "PORT_80_TCP_PROTO")
        variables |= {f"{service}_{name}": "80" for name in (*names, "PORT_80_TCP_PORT")}
    assert run("config", **variables).stderr == ""
    assert in_force("http_port = 81", **variables) == {"http_port": (81, "file")}


def test_the_projects_own_variables_are_known():
    folders = ("deploy", "scripts", "examples", "editors/vscode/package.json", "src/foretype/startup/slices.py")
    paths = [path for name in (*folders, "docker-compose.yml") for path in (ROOT / name, *(ROOT / name).rglob("*"))]
    texts = [path.read_text(errors="replace") for path in paths if path.is_file() and path.suffix != ".pyc"]
    names = set(re.findall(r"FORETYPE_[A-Z][A-Z_]+", "\n".join(texts)))
    assert len(names) > 20 and run("keys", "list", "--help", **dict.fromkeys(names, "1")).stderr == ""


@pytest.mark.parametrize("command", SERVING_COMMANDS)
def test_help_shows_a_few_flags_first_and_the_rest_in_groups(command):
    first, *groups = re.split(r"^[╭┌]", run(command, "--help").stdout, flags=re.MULTILINE)[1:]

    def flags(panel):
        return {flag.replace("-", "_") for flag in re.findall(r"^│ --([a-z-]+)", panel, re.MULTILINE)}

    assert "config" in flags(first) and len(flags(first)) <= 9
    assert flags("".join([first, *groups])) == {"config", "help", *SERVING_COMMANDS[command].model_fields}


def test_the_reference_has_every_setting_and_is_up_to_date():
    assert sorted(name for names in GROUPS.values() for name in names) == sorted(StackSettings.model_fields)
    subprocess.run([sys.executable, ROOT / "scripts/generate-settings", "--check"], check=True)


def test_the_documented_file_is_accepted(in_force):
    [example] = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/configuration.md").read_text(), re.DOTALL)
    assert in_force(example).keys() == tomllib.loads(example).keys()


def test_there_is_one_version():
    assert run("--version").stdout == f"foretype {version('foretype')}\n"
    extension = json.loads((ROOT / "editors/vscode/package.json").read_text())
    assert extension["version"] == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def test_a_source_names_the_very_files():
    snapshot = Path("/cache/snapshots/0a1b2c")
    assert Location(snapshot, "owner/name").source == "owner/name@0a1b2c"
    assert Location(snapshot, "owner/name", ("q4.gguf",)).source == "owner/name:q4.gguf@0a1b2c"
    assert Location(Path("models"), gguf_files=("q4.gguf",)).source == f"{os.getcwd()}/models/q4.gguf"
