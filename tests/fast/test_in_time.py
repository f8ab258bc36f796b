"""Which prompt a request with a time to aim for gets, and what is computed behind it."""

import time
from types import SimpleNamespace

import pytest

from foretype.keys.editing import create_key
from foretype.protocol.messages import AskEstimate, Placed, Refused
from foretype.protocol.request import Priority
from foretype.startup.settings import GatewaySettings
from foretype.text.infill import ContextFile, Infill
from foretype_gateway.dispatch import background
from foretype_gateway.models.catalog import Catalog
from foretype_gateway.prompt import fitting
from foretype_gateway.request import PluginTraits
from support import tokenizing
from support.scheduling import Bench, prompt
from support.timed_cluster import TimedCluster

FILE = tokenizing.source("argparse")[3000:60_000]
AFFORDABLE = 266  # tokens that the slow worker has time for: 100 s, less the scheduler's margin
SLOW, FAST = 0.3, 1e-3  # seconds for a token
CHUNKS = [ContextFile(f"{name}.py", tokenizing.source(name)[1000:1900]) for name in ("bisect", "shlex", "heapq")]


@pytest.fixture(scope="module")
def new_cluster(tmp_path_factory, byte_tokenizer):
    folder = tokenizing.save_tokenizer_only(tmp_path_factory.mktemp("m"), byte_tokenizer)
    catalog = Catalog(GatewaySettings(model=f"tiny={folder}"))
    return lambda token_s=SLOW, **flags: TimedCluster(
        GatewaySettings(model=f"tiny={folder}", type_through_mb=0, **flags), catalog, token_s
    )


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """It stands still until a test moves it."""
    clock = SimpleNamespace(now=time.monotonic())
    for module in (fitting, background):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: clock.now, monotonic=lambda: clock.now))
    return clock


def at_line(line, typed="", files=(), above=60):
    """A window that slides by lines, with the cursor at the end of one."""
    lines = FILE.split("\n")
    return Infill(
        "\n".join(lines[line - above : line + 1]) + typed, "\n".join(["", *lines[line + 1 : line + 25]]), files
    )


def computed(completion):
    usage = completion.usage()
    return usage.prompt_tokens - usage.cached_tokens


def cut(completion):
    return completion.usage().cut_for_time_tokens


async def stay(cluster, line, files=(), **options):
    return [await cluster.ask(at_line(line, " ab"[:count], files), **options) for count in range(4)]


async def warm(cluster, clock, line, files=()):
    await stay(cluster, line, files)
    await cluster.compute_background()
    clock.now += 1
    assert not cut(await cluster.ask(at_line(line, " ab", files)))


async def test_a_jump_gets_an_excerpt_that_stands_still_until_the_whole_window_is_warm(new_cluster, clock):
    cluster = new_cluster()
    first = await cluster.ask(at_line(300))
    assert AFFORDABLE // 3 < computed(first) <= AFFORDABLE and not cluster.background
    before, after, line = (
        cluster.text_of(cluster.asked[0])
        .removeprefix("<|fim_prefix|>")
        .replace("middle|>", "suffix|>")
        .split("<|fim_suffix|>")
    )
    assert (
        at_line(300).prefix.endswith("\n" + before + line) and at_line(300).suffix.startswith(after) and after.strip()
    )

    for typed in (" a", " ab", " abc"):
        assert not cluster.background
        later = await cluster.ask(at_line(300, typed))
        assert cut(later) > 500 and computed(later) < 10
    assert len(cluster.background) == 1 and cluster.sent[AskEstimate] == 2
    await cluster.compute_background()
    clock.now += 1
    whole = await cluster.ask(at_line(300, " abc"))
    assert not cut(whole) and computed(whole) < 10 and not cluster.background
    assert whole.usage().prompt_tokens == later.usage().prompt_tokens + cut(later)
    await cluster.ask(at_line(300, " abc"), within_ms=0)
    assert cluster.asked[-1].prompt == cluster.asked[-2].prompt


async def test_nothing_is_cut_on_a_fast_worker_or_where_another_editor_has_left_it_cached(new_cluster):
    assert not any(map(cut, await stay(new_cluster(FAST), 300)))
    cluster = new_cluster()
    await cluster.ask(at_line(300), within_ms=0, session="one")
    assert not cut(await cluster.ask(at_line(300, " a"), session="other"))
    assert cut(await cluster.ask(at_line(300, " a"), cache_salt="stranger"))


async def test_with_no_time_at_all_it_gets_the_floor(new_cluster):
    cluster = new_cluster()
    assert cut(await cluster.ask(at_line(300), within_ms=1e-3))
    assert 160 + 60 < len(cluster.text_of(cluster.asked[0])) < 500


async def test_a_nearby_line_keeps_the_text_above_and_shortens_the_suffix(new_cluster, clock):
    cluster = new_cluster()
    await warm(cluster, clock, 300)
    moved = await cluster.ask(at_line(299, above=59))
    assert 0 < cut(moved) < 500 < moved.usage().cached_tokens and computed(moved) <= AFFORDABLE
    assert len(cluster.background) == 1  # at once, as the editor has stayed


async def test_tokens_far_into_a_prompt_count_for_more(new_cluster, clock):
    cluster = new_cluster()
    await warm(cluster, clock, 300)
    cluster.model.doubling_position = 500
    assert computed(await cluster.ask(at_line(299, above=59))) < AFFORDABLE // 2


async def test_the_warm_files_are_served_until_a_new_one_is_ready_and_a_removed_one_never(new_cluster, clock):
    cluster = new_cluster()
    await warm(cluster, clock, 300, CHUNKS[:2])
    added = await cluster.ask(at_line(300, " ab", CHUNKS))
    assert cluster.asked[-1].prompt == cluster.asked[-2].prompt and cut(added)
    await cluster.compute_background()
    clock.now += 1
    assert not cut(await cluster.ask(at_line(300, " ab", CHUNKS)))
    assert "heapq.py" in cluster.text_of(cluster.asked[-1])
    assert computed(await cluster.ask(at_line(300, " ab", CHUNKS[1:]))) <= AFFORDABLE
    assert "bisect.py" not in cluster.text_of(cluster.asked[-1])


async def test_a_moved_anchor_is_hidden_by_the_old_start_while_the_window_has_that(new_cluster, clock):
    cluster = new_cluster()
    await cluster.ask(at_line(299))
    await warm(cluster, clock, 300)
    start = cluster.asked[-1].prompt[:100]
    for line in range(299, 280, -1):
        assert computed(await cluster.ask(at_line(line))) <= AFFORDABLE and cluster.asked[-1].prompt[:100] == start
    [behind] = cluster.background.values()
    assert behind.prompt[:100] != start
    slid_out = await cluster.ask(at_line(325))
    assert cut(slid_out) and computed(slid_out) <= AFFORDABLE and cluster.asked[-1].prompt[:100] != start


async def test_a_lost_worker_is_hidden_at_the_next_keystroke(new_cluster, clock):
    cluster = new_cluster()
    await warm(cluster, clock, 300)
    cluster.replace_worker()
    after = await cluster.ask(at_line(300, " abc"))
    assert cut(after) and computed(after) <= AFFORDABLE and len(cluster.background) == 1


async def test_work_is_dropped_when_its_editor_jumps_or_falls_silent(new_cluster, clock):
    cluster = new_cluster()
    await stay(cluster, 300, session="editor")
    assert cluster.background
    await cluster.ask(at_line(900), session="editor")
    assert not cluster.background
    for seconds, running in ((2, 1), (background.GONE_AFTER_S, 0)):  # a pause is a stay too
        clock.now += seconds
        cluster.gateway.background.on_tick()
        await cluster.settle()
        assert len(cluster.background) == running
    assert not (cluster.gateway.dispatcher.running or cluster.scheduler.attempts)


async def test_keys_take_turns(new_cluster, tmp_path):
    busy, quiet = (create_key(tmp_path / "keys.toml", "team", name, {}) for name in ("busy", "quiet"))
    cluster, order = new_cluster(api_keys=tmp_path / "keys.toml"), []
    for line, key in ((100, busy), (300, quiet), (500, busy), (700, busy), (900, quiet), (1100, busy)):
        await stay(cluster, line, key=key, session=str(line))
    while cluster.background:
        order += [request.key_name for request in cluster.background.values()]
        await cluster.compute_background()
    assert len(order) == 6 and order[1] == "quiet" and order[:4].count("quiet") == 2


@pytest.mark.parametrize(
    ("own", "key", "flag", "plugin", "used"),
    [
        (None, None, None, 0, 0),
        (None, None, None, 4, 4),
        (None, None, 3, 4, 3),
        (None, 2, 3, 4, 2),
        (1, 2, 3, 4, 1),
        (0, 2, 3, 4, 0),
        (None, 0, 3, 4, 0),
        (None, None, 0, 4, 0),
    ],
)
async def test_a_request_outranks_its_key_the_flag_and_its_plug_in(new_cluster, tmp_path, own, key, flag, plugin, used):
    secret = create_key(tmp_path / "keys.toml", "team", "a", {} if key is None else {"answer_within_ms": key})
    cluster = new_cluster(api_keys=tmp_path / "keys.toml", answer_within_ms=flag)
    answer = await cluster.ask(at_line(300), own, secret, plugin=PluginTraits(default_answer_within_ms=plugin))
    assert answer.prepared.timing.within_s == used / 1000 and bool(cut(answer)) == bool(used)


async def test_only_text_at_a_cursor_is_cut_and_a_default_only_where_a_person_waits(new_cluster):
    cluster, text = new_cluster(answer_within_ms=1), at_line(300).prefix
    assert cut(await cluster.ask(text, None)) and text.endswith(cluster.text_of(cluster.asked[0]))
    for given, fields in ((text, {"priority": Priority.STANDARD}), (text, {"echo": True}), ([7] * 900, {})):
        assert not (await cluster.ask(given, None, cache_salt=str(fields), **fields)).prepared.timing.within_s
    chat = f"<|im_start|>{text}<|im_end|>"
    assert not cut(await cluster.ask(chat, 1)) and cluster.text_of(cluster.asked[-1]) == chat
    assert not cut(await cluster.ask(at_line(900), None, max_tokens=0))
    assert cluster.asked[-1].priority is Priority.BATCH


def estimate(bench, *prompts):
    fields = {"model": "model", "revision": "revision", "priority": Priority.INTERACTIVE, "max_tokens": 1}
    bench.tell(AskEstimate(question="", gateway="gateway", seconds=0.25, prompts=list(prompts), **fields))
    return bench.sent["gateway"].pop()


def test_an_estimate_falls_with_the_load_and_background_work_is_no_load_and_never_waits():
    bench = Bench(max_running=2)
    idle = estimate(bench).affordable_tokens
    behind = [bench.submit(prompt(900), priority=Priority.BATCH, background=True, session="s") for _ in range(3)]
    assert list(bench.told(Placed)) == behind[:2] and list(bench.told(Refused)) == behind[2:]
    assert not (bench.dispatcher.waiting or bench.seen.short_roles or bench.seen.waits)
    assert estimate(bench).affordable_tokens == idle > 100

    hashes = bench.dispatcher.attempts[behind[0]].prefix_hashes
    assert estimate(bench, hashes).cached_tokens == [0]
    bench.finish(behind[0])
    assert estimate(bench, hashes, hashes[:2], [1]).cached_tokens == [896, 64, 0]

    bench.wait(1)
    batch = [bench.submit(prompt(900), priority=Priority.BATCH, session="s"), bench.submit(prompt(5000))]
    bench.wait(1)
    assert set(batch) < set(bench.told(Placed)) and behind[1] in bench.dispatcher.attempts
    assert idle // 3 < estimate(bench).affordable_tokens <= idle // 2
