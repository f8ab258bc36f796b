"""`foretype lsp` as a process, between a scripted editor and a real cluster."""

import random
import signal
import time
from contextlib import contextmanager

import pytest

from foretype.keys.editing import create_key
from foretype.lsp.settings import LspSettings
from foretype.lsp.styles import Style, options_for
from support import checkpoints
from support.cluster import eventually, running_cluster
from support.language_client import ENCODINGS, INVOKED, language_server
from support.programs import self_signed
from support.relay import relay_to

CALL = '\tlog("😀 é", message_for_everybody)\r\n'
GREETING = "def greet(log):\r\n" + 3 * CALL + '\tlog("😀 é", mess▮)\r\n'
REST = "age_for_everybody"
BLOCKS = 3 * "with lock:\n    first = take()\n    give(first)\n\n" + "with lock:\n    ▮"
PADDING = "# a comment that makes the file much larger than all other traffic\n" * 300
PRIVATE_KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\n" + "b3BlbnNzaC1rZXktdjEAAAAABG5vbmUAAAAEbm9uZQAAAAAAAAAB\n" * 400


@pytest.fixture(scope="module")
def cluster(opinionated, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.toml"
    secret = create_key(keys, "team", "laptop", {})
    with running_cluster(model=f"{checkpoints.SMOL},random={opinionated}", api_keys=keys, prefill=0) as cluster:
        cluster.use_key(secret)
        yield cluster


@pytest.fixture
def start(cluster, tmp_path):
    def start(*flags, options=None, **arguments):
        variables = {"FORETYPE_ADDRESS": cluster.address, "FORETYPE_API_KEY": cluster.api_key}
        options = {"answer_within_ms": 0} | (options or {})  # so that no answer depends on how busy the machine is
        return language_server(tmp_path, *flags, options=options, variables=variables, **arguments)

    return start


@contextmanager
def frozen_gateway(cluster):
    [gateway] = map(cluster.child, cluster.statuses("gateway"))
    gateway.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        gateway.signal(signal.SIGCONT)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_after_random_edits_the_answers_are_those_for_the_editors_text(cluster, start, encoding):
    """Each of this model's tokens depends on all of the text, before the cursor and after it."""
    rng, pieces = random.Random(encoding), ["word", " ", "\t", "\n", "\r\n", "😀", "é", "漢", "\f", "\u2028"]
    options = options_for(Style.INVOKED, LspSettings(model="random", answer_within_ms=0, workspace=False))
    options |= {"language": "python"}
    answers = set()
    with (
        start("--model", "random", "--no-workspace", encoding=encoding) as editor,
        cluster.client.open_document("", path="src/a.py", **options) as mirror,
    ):
        assert editor.capabilities["positionEncoding"] == encoding
        file = editor.open("src/a.py", "")
        for _ in range(25):
            for _ in range(rng.randint(1, 3)):
                places = [at for at in range(len(file.text) + 1) if not file.text.endswith("\r", 0, at)]
                first = rng.randrange(len(places))
                end = places[min(first + rng.choice([0, 0, 1, 4]), len(places) - 1)]
                file.edit(places[first], end, "".join(rng.choices(pieces, k=rng.randrange(5))))
            if rng.random() < 0.1:
                file.set_text(file.text + "😀\n")
            mirror.set_text(file.text)
            expected = mirror.complete(file.cursor).text
            assert file.suggestion(INVOKED) == (expected if expected.strip() else "")
            answers.add(expected)
    assert len(answers) > 8


def test_a_suggestion_fits_its_line_and_a_keystroke_sends_no_text(cluster, start):
    with relay_to([cluster.settings.grpc_port]) as relay, start("--address", f"127.0.0.1:{relay.port}") as editor:
        assert "completionProvider" not in editor.capabilities
        file = editor.open("a.py", GREETING + PADDING)
        [item] = file.items()
        assert item["insertText"] == REST and item["range"] == dict.fromkeys(("start", "end"), file.here["position"])
        sent = relay.bytes_sent
        file.insert("a")
        assert file.suggestion() == REST[1:]
        assert sent > len(PADDING) and relay.bytes_sent - sent < 500
        assert "in a.py: suggested" in editor.status() and not editor.warnings


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_several_lines_come_at_the_start_of_a_block_or_when_asked_for(start, ending):
    with start() as editor:
        block = f"first = take(){ending}    give(first)"
        assert editor.open("block.py", BLOCKS.replace("\n", ending)).suggestion() == block
        file = editor.open("header.py", BLOCKS.replace("ck:\n    ▮", "▮").replace("\n", ending))
        assert file.suggestion() == "ck:"
        assert file.suggestion(INVOKED) == file.suggestion() == f"ck:{ending}    {block}"


def test_the_keys_confidence_counts_unless_the_user_gives_one(cluster, start):
    strict = {"api_key": cluster.new_key("strict", min_confidence=1.0)}
    with start(options=strict) as editor:
        assert not editor.open("a.py", GREETING).items() and "in a.py: held back" in editor.status()
    with start("--min-confidence", 0.3, options=strict) as editor:
        assert editor.open("a.py", GREETING).suggestion() == REST


def test_a_menu_has_ranked_entries_that_replace_the_half_typed_word(start):
    with start(inline=False) as editor:
        assert "." in editor.capabilities["completionProvider"]["triggerCharacters"]
        file = editor.open("a.py", GREETING)
        menu = file.ask_for_menu().result(60)
        span = {"start": {"line": 4, "character": 13}, "end": {"line": 4, "character": 17}}
        assert menu["isIncomplete"] and menu["items"][0]["textEdit"] == {"range": span, "newText": f"mess{REST}"}
        entries = editor.open("b.py", "x = np.a").ask_for_menu().result(60)["items"]
        assert len({entry["label"] for entry in entries}) == len(entries) > 1
        assert entries == sorted(entries, key=lambda entry: entry["sortText"])


def test_an_edit_or_a_newer_request_ends_the_older_without_waiting_for_the_gateway(cluster, start):
    with start("--menu") as editor:
        file = editor.open("a.py", GREETING.replace("mess▮", "▮"))
        file.items()
        with frozen_gateway(cluster):
            file.insert("m")
            edited = file.ask()
            file.insert("e")
            assert edited.result(60) == {"items": []}
            withdrawn = file.ask()
            editor.notify("$/cancelRequest", id=withdrawn.id)
            assert withdrawn.result(60)["code"] == -32800
            file.cursor -= 1
            moved = file.ask()
            file.cursor += 1
            menu = file.ask_for_menu()
            assert moved.result(60) == {"items": []}
            file.insert("s")
            file.insert("s")
            editor.execute("foretype.accept", ["unknown", 0])  # by its reply, all of the above has been handled
        # The entry is for the word as it is now, and its range is in the text that the request was made for.
        span = {"start": {"line": 4, "character": 13}, "end": {"line": 4, "character": 15}}
        assert menu.result(60)["items"][0]["textEdit"] == {"range": span, "newText": f"mess{REST}"}
        assert " late" in editor.status()


def test_opening_or_focusing_warms_and_a_hundred_buffers_hold_one_stream(cluster, start):
    def streams():
        return cluster.metric("foretype_open_documents")

    def computed_behind():
        return cluster.metric('foretype_tokens_total{kind="background"')

    eventually(lambda: streams() == 0)
    with start(options={"answer_within_ms": 250}) as editor:
        before = computed_behind()
        files = [editor.open(f"{n}.py", "".join(f"value_{n} = {line}\n" for line in range(20))) for n in range(100)]
        eventually(lambda: computed_behind() > before)
        cluster.assert_clean()
        before = computed_behind()
        editor.notify("textDocument/didFocus")
        editor.notify("textDocument/didFocus", **files[50].here)
        eventually(lambda: computed_behind() > before)
        for file in files[:10]:
            file.items()
        eventually(lambda: streams() == 1)
        for file in files:
            file.close()
        eventually(lambda: streams() == 0)


def test_acceptance_is_counted_once_however_the_editor_says_it(cluster, start):
    with start(options={"api_key": cluster.new_key("laptop", tenant="counted")}) as editor:
        by_command, by_edit, in_part, by_notification, typed = files = [
            editor.open(f"{number}.py", GREETING) for number in range(5)
        ]
        [item] = by_command.items()
        by_command.insert(REST)
        editor.execute(**item["command"])
        by_edit.insert(by_edit.suggestion())
        in_part.insert(in_part.suggestion()[:7])
        [item] = by_notification.items()
        editor.notify("textDocument/didShowCompletion", item=item)
        by_notification.insert(REST[0])
        editor.notify("textDocument/didPartiallyAcceptCompletion", item=item, acceptedLength=1)
        [item] = typed.items()
        editor.notify("textDocument/didShowCompletion", item=item)
        for character in REST:
            typed.insert(character)
        files[0].set_text(GREETING.replace("▮", ""))
        files[0].cursor = GREETING.index("▮")
        assert files[0].items()  # never shown, by an editor that is now known to say so

    def counts():
        rows = [row for each in cluster.statuses("gateway") for row in each.acceptance if row.tenant == "counted"]
        return [(row.source, row.shown, row.accepted, row.dismissed, row.characters) for row in rows]

    cluster.assert_clean()
    assert counts() == [("reported", 5, 4, 1, 2 * len(REST) + 7 + 1)]


def test_it_suggests_from_open_files_and_from_those_of_the_project_that_may_be_sent(cluster, start, tmp_path):
    def called(editor, typed):
        return editor.open("main.py", f"x = {typed}▮").suggestion(INVOKED)

    (tmp_path / ".gitignore").write_text("ignored.py\n")
    (tmp_path / "ignored.py").write_text(3 * "y = quuxify_gadget(1)\n")
    (tmp_path / "unopened.py").write_text(3 * "y = zorblate_sprocket(1)\n")
    with start() as editor:
        util = editor.open("util.py", 3 * "y = frobnicate_widget(1)\n")
        assert called(editor, "frob").startswith("nicate_widget")
        eventually(lambda: called(editor, "zorb").startswith("late_sprocket"))
        assert "gadget" not in called(editor, "quux")
        util.set_text(3 * "y = frobulate_gizmo(1)\n")
        assert called(editor, "frob").startswith("ulate_gizmo")
        (tmp_path / ".foretypeignore").write_text("util.py\nunopened.py\n")
        assert "gizmo" not in called(editor, "frob") and "sprocket" not in called(editor, "zorb")


@pytest.mark.parametrize("flag", ["--no-workspace", "--no-unopened-files"])
def test_unopened_files_can_be_kept_back(cluster, start, tmp_path, flag):
    (tmp_path / "unopened.py").write_text(PADDING)
    with relay_to([cluster.settings.grpc_port]) as relay, start("--address", f"127.0.0.1:{relay.port}", flag) as editor:
        file = editor.open("a.py", GREETING)
        for typed, character in enumerate(REST[:5]):
            assert file.suggestion() == REST[typed:]
            file.insert(character)
        assert relay.bytes_sent < len(PADDING)


def test_excluded_files_never_leave_the_machine(cluster, start, tmp_path):
    (tmp_path / ".foretypeignore").write_text("customers/\n")
    with relay_to([cluster.settings.grpc_port]) as relay, start("--address", f"127.0.0.1:{relay.port}") as editor:
        secrets = {".env": "holds secrets", "customers/list.py": ".foretypeignore", "deploy": "private key"}
        for name, reason in secrets.items():
            file = editor.open(name, PRIVATE_KEY if name == "deploy" else PADDING)
            time.sleep(0.3)  # in which it would be sent to warm the gateway
            assert not file.items() and "excluded" in editor.status() and reason in editor.status()
        assert relay.bytes_sent < 3000

        pasted_into, listed_later = editor.open("a.py", GREETING), editor.open("b.py", GREETING)
        assert pasted_into.items() and listed_later.items()
        sent = relay.bytes_sent
        pasted_into.ask(INVOKED)
        pasted_into.insert(PRIVATE_KEY)
        (tmp_path / ".foretypeignore").write_text("customers/\nb.py\n")
        listed_later.insert(PADDING)
        assert not pasted_into.items() and not listed_later.items()
        eventually(lambda: cluster.metric("foretype_open_documents") == 0)
        assert relay.bytes_sent - sent < 3000 and not editor.warnings


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"address": "127.0.0.1:{unused}"}, "no gateway answers at 127.0.0.1:"),
        ({"address": "127.0.0.1:{http}"}, "check its gRPC address"),
        ({"api_key": "not-a-key"}, "FORETYPE_API_KEY"),
        ({"model": "no-such-model"}, "no-such-model"),
        ({"tsl": "true"}, "'tsl' is not an option"),
        ({"minConfidence": "high"}, "min_confidence"),
        ({"tls_ca": "/absent.pem"}, "/absent.pem"),
    ],
)
def test_a_wrong_setting_gives_one_message(cluster, start, reserve_port, options, named):
    ports = {"unused": reserve_port(), "http": cluster.settings.http_port}
    with start(options={name: value.format(**ports) for name, value in options.items()}) as editor:
        eventually(lambda: editor.warnings)  # before anything is typed
        file = editor.open("a.py", GREETING)
        for character in REST:
            file.insert(character)
            assert not file.items()
        assert named in editor.status()
        [warning] = editor.warnings
        assert named in warning and "not-a-key" not in warning


def test_bad_messages_disturb_no_other_file(start):
    with start(encoding="utf-8") as editor:
        good, bad = editor.open("good.py", GREETING), editor.open("bad.py", "😀")
        inside = {"line": 0, "character": 1}
        change = {"range": {"start": inside, "end": inside}, "text": "x"}
        editor.notify("textDocument/didChange", textDocument=bad.identity, contentChanges=[change])
        for _ in range(2):
            editor.send(b'{"jsonrpc": "2.0", "method": "textDocument/didOpen", "params": "caf\xe9"}')
        assert not bad.items() and "open it again" in editor.status()
        assert not editor.open("long.py", "x" * 1_000_001).items() and "longer than 1,000,000" in editor.status()
        assert good.suggestion() == REST
        assert len(editor.warnings) == 2 and "bad.py" in editor.warnings[0]


def test_killing_the_gateway_in_mid_typing_loses_at_most_the_suggestion_under_way(cluster, start):
    with (
        cluster.another_gateway() as (doomed, port),
        relay_to(ports := [port]) as relay,
        start("--address", f"127.0.0.1:{relay.port}") as editor,
    ):
        file = editor.open("a.py", GREETING)
        for typed, character in enumerate(REST[:8], 1):
            file.insert(character)
            reply = file.ask()
            if typed == 4:
                ports[0] = cluster.settings.grpc_port
                doomed.process.kill()
            texts = [item["insertText"] for item in reply.result(60)["items"]]
            assert texts == [REST[typed:]] or (typed == 4 and not texts)


def test_it_finds_a_gateway_that_starts_later_and_speaks_tls(cluster, start, tmp_path):
    port, (certificate, key) = cluster.reserve_port(), self_signed(tmp_path / "gateway", "IP:127.0.0.1")
    with start("--address", f"127.0.0.1:{port}", "--tls-ca", certificate) as editor:
        file = editor.open("a.py", GREETING)
        assert not file.items() and "unreachable" in editor.status()
        with cluster.another_gateway(port, tls_cert=certificate, tls_key=key):
            assert eventually(file.suggestion) == REST
        assert len(editor.warnings) == 1


def test_it_needs_no_package_of_the_services_and_keeps_prints_out_of_the_protocol(start):
    absent = ["torch", "numba", "numpy", "tokenizers", "redis", "aiohttp", "huggingface_hub", "uvloop", "fcntl"]
    program = (
        f"import atexit, sys; sys.modules.update(dict.fromkeys({absent})); atexit.register(print, 'stray');"
        "import foretype.__main__"
    )
    with start(python=("-c", program)) as editor:
        assert editor.open("a.py", GREETING).suggestion() == REST
