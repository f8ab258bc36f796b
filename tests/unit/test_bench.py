"""Traces and source files as people save them, and the sweep's search."""

import pytest

from foretype.bench.corpus import read_corpus
from foretype.bench.results import load, summarize
from foretype.bench.runner import Outcome
from foretype.bench.sweep import sweep
from foretype.bench.trace_file import Arrival, read_trace
from foretype.bench.trace_times import DateOrder, TimeUnit
from foretype.bench.workloads import Ask, Workloads
from foretype.model.checkpoint import Checkpoint
from foretype.protocol.errors import StartupError
from foretype.text.tokenizer import Tokenizer

HEAD = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
CLEAN = HEAD + "2023-11-01 23:59:59.2500000,4808,10\n2023-11-02 00:00:00.7500000,30,8\n"


def dated(first, second, separator=","):
    return f"{HEAD}{{}},4808,10\n{{}},30,8\n".replace(",", separator).format(first, second)


SAVED = {
    "CRLF and a BOM": ("\ufeff" + CLEAN.replace("\n", "\r\n")).encode(),
    "UTF-16 and tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "letter case": CLEAN.replace(HEAD, " Timestamp , context_tokens , GENERATED TOKENS\n"),
    "a title": "Requests; November\n" + CLEAN,
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "quotes and thousands": CLEAN.replace("4808", '"4,808"').replace(",30,", ",30.0,"),
    "an exponent": CLEAN.replace("4808", "4.808E+03"),
    "other columns, other order": "id,output_tokens,time,prompt_tokens\n2,8,11.5,30\n1,10,10,4808\n",
    "ISO with zones": dated("2023-11-01T23:59:59.25Z", "2023-11-02T01:00:00.75+01:00"),
    "American": dated("11/13/2023 11:59:59.25 PM", "11/14/2023 12:00:00.75 AM"),
    "day first": dated("12/11/23 23:59:59.25", "13/11/23 00:00:00.75"),
    "German": "sep=;\n" + dated("30.11.2023 23:59:59,25", "01.12.2023 00:00:00,75", ";"),
    "either order, on one day": dated("03/04/2023 10:00:00", "03/04/2023 10:00:01.5"),
    "a month's name": dated("16 Nov 2023 18:17:03", '"Nov 16, 2023 6:17:04.5 PM"'),
    "a decimal comma": dated("999", "1000,5", ";"),
    "thousands and decimals": dated("999", '"1,000.5"'),
    "notes": 'time,prompt_tokens,output_tokens,note\n# x\n0,4808,10,"a\nb"\n1.5,30,8,5" disk',
    "epoch microseconds": dated("1698883199250000", "1698883200750000"),
    "epoch nanoseconds": dated("1698883199250000001", "1698883200750000001"),
    "epoch milliseconds": dated("1698883199250", "1698883200750"),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_trace_means_the_same_however_it_was_saved(tmp_path, how):
    (tmp_path / "trace").write_bytes(SAVED[how] if isinstance(SAVED[how], bytes) else SAVED[how].encode())
    assert read_trace(tmp_path / "trace") == [Arrival(0, 4808, 10), Arrival(1.5, 30, 8)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEAD, "at least one request"),
        (CLEAN.replace("ContextTokens", "Size"), "ContextTokens column"),
        (CLEAN.replace(",30,", ",-30,"), "line 3: '-30'"),
        (CLEAN.replace(",30,", ",,"), "line 3: ''"),
        (CLEAN.replace("4808", "4,808"), "line 2 has 4 cells"),
        (dated("noon", "nan"), "line 2: 'noon'"),
        (HEAD.replace("\n", ",Note\n") + '0,100,10,"5 inch\n1,100,10,\n', "line 2 has a quote"),
        (HEAD.replace("\n", ",Note\n") + '0,100,10,"5 inch\n1,100,10,7"\n2,1,1,\n', "line 2 has a quote"),
        (dated("0", "#N/A"), "line 3: '#N/A'"),
        (dated("#VALUE!", "0"), "line 2: '#VALUE!'"),
        (dated("45246.761851", "45246.762545"), "line 2.*--time-unit"),
        (dated("999", '"1,000"'), "line 3: '1,000'.*thousands"),
        (dated("999", "1.000", ";"), "line 3: '1.000'.*thousands"),
        (dated("1.69888E+12", "1.69888E+12"), "line 2.*rounded"),
        (dated("11/1/2023 23:59", "11/2/2023 00:01"), "line 2.*--dates"),
        (dated("13/11/2023 23:59", "11/14/2023 00:01"), "line 3.*not day-first"),
        (dated("18:17:03", "18:17:04"), "line 2: '18:17:03'"),
        (dated("2023-11-05 01:59 CST", "2023-11-05 02:00 CST"), "line 2"),
    ],
)
def test_a_traces_mistake_is_named(tmp_path, text, cause):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(StartupError, match=cause):
        read_trace(tmp_path / "trace")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (dated("45246.5", "45247.5"), {"unit": TimeUnit.DAYS}),
        (dated("0", "86400000"), {"unit": TimeUnit.MS}),
        (dated("11/1/2023 10:00", "11/2/2023 10:00"), {"order": DateOrder.MONTH_FIRST}),
        (dated("01.11.2023 10:00", "02.11.2023 10:00"), {"order": DateOrder.DAY_FIRST}),
        (dated("2023-11-01 10:00", "2023-11-02 10:00"), {"order": DateOrder.DAY_FIRST}),
    ],
)
def test_an_option_settles_what_a_trace_leaves_open(tmp_path, text, options):
    (tmp_path / "trace").write_text(text)
    assert read_trace(tmp_path / "trace", **options)[1].at == 86_400


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_source_means_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    (tmp_path / "MAIN.GO").write_bytes(f"// café{line_end}package main".encode(encoding))
    (tmp_path / "logo.go").write_bytes(b"\x89PNG\0\0")
    (tmp_path / ".secret.go").write_text("never sent")
    assert read_corpus(tmp_path, "*.go") == ["// café\npackage main\n"]


def test_a_folder_with_nothing_usable_says_why(tmp_path):
    (tmp_path / "app.js").write_text("x" * 5000)
    with pytest.raises(StartupError, match="1 skipped as minified"):
        read_corpus(tmp_path, "*")


def test_results_of_format_1_open_and_later_ones_are_refused_by_name(tmp_path):
    point = dict.fromkeys(
        ("answered", "cancelled", "refused", "failed", "requests_per_s", "in_time_per_s", "in_time_share"), 1
    )
    rest = "first_p50_ms first_p95_ms total_p50_ms total_p95_ms total_p99_ms line_exact first_failure"
    fields = [f'"{name}": {value}' for name, value in point.items()] + [f'"{name}": null' for name in rest.split()]
    text = '{"format": 1, "workload": "w", "options": {}, "series": [{"target": "t", "points": [{FIELDS}]}]}'
    (tmp_path / "results").write_text(text.replace("FIELDS", ", ".join(fields)), encoding="utf-8-sig")
    assert load(tmp_path / "results").series[0].points[0].answered == 1
    (tmp_path / "results").write_text('{"format": 2}')
    with pytest.raises(StartupError, match="format is 2"):
        load(tmp_path / "results")


async def test_a_sweep_finds_the_limit_of_a_server_that_takes_50_ms_a_request():
    async def measure(rate):
        outcomes, free = [], 0
        for number in range(round(rate * 10)):
            free = max(free, number / rate) + 0.05
            outcomes.append(Outcome(Ask("", 1), number / rate, free, free))
        return summarize(outcomes, 0.2, rate)

    series = await sweep("queue", measure, 1)
    assert series.saturation_per_s == pytest.approx(20, rel=0.01) and 17 < series.within_slo_per_s < 20.5


def test_a_sweeps_editors_take_turns_and_cancel_nothing(tiny):
    workloads = Workloads(read_corpus(None, "*"), Tokenizer(Checkpoint(str(tiny))), "seed")
    plan = workloads.typing_at([0.1, 0.2, 0.3, 0.4, 0.5], editors=2, context_tokens=50)
    assert [[ask.at for ask in asks] for asks in plan.clients] == [[0.1], [0.2], [0.3], [0.4], [0.5]]
    prompts = [ask.prompt for ask in plan.warm_up] + [ask.prompt for [ask] in plan.clients]
    assert all(
        later.startswith(earlier) and later != earlier for earlier, later in zip(prompts, prompts[2:], strict=False)
    )
