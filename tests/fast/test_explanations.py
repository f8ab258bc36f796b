"""How a request's time is split, why its answer ended, what a gateway remembers, and how a log is read back."""

import json
import logging
from types import SimpleNamespace

import msgspec
import pytest

from foretype.cli.verdicts import judge
from foretype.protocol.ended_requests import EndedRequest, TimedStage
from foretype.protocol.messages import FindEnded, Output, Placed
from foretype.protocol.open_requests import Selection
from foretype.protocol.request import Logprob, StopConditions
from foretype.telemetry.logs import _Formatter
from foretype.text.transcript import Transcript
from foretype.text.trimmer import fit_at
from foretype_gateway.dispatch import stage_clock
from foretype_gateway.dispatch.retries import LossCause
from foretype_gateway.response.recent import RecentRequests
from support.programs import foretype


def line(request_id="a", key="laptop", ms=10.0, **more):
    return {"request_id": request_id, "tenant": "team", "key": key, "outcome": "ok", "ms": ms, **more}


@pytest.mark.parametrize(("failed", "handoff", "decode"), [(False, 1, 5), (True, 4, 2)])
def test_a_loss_costs_all_from_the_last_token_to_the_next(monkeypatch, failed, handoff, decode):
    monkeypatch.setattr(stage_clock, "time", SimpleNamespace(monotonic=iter([1, 6, 10, 30]).__next__))
    clock = stage_clock.StageClock(arrived=0)
    clock.on_submitted()
    clock.on_placed(Placed("a.0.1", "first", "prefill"), now=3)
    clock.on_output(Output("a.0.1", 0, [5]))
    clock.on_output(Output("a.0.1", 1, [5], handoff_s=1, handoff_failed=failed))
    clock.on_lost(LossCause.WORKER, ["first"], last_token_at=11)
    clock.on_submitted()
    clock.on_placed(Placed("a.0.2", "second"), now=20)
    clock.on_output(Output("a.0.2", 2, [5]))
    assert clock.read(31) == {"gateway": 1, "queue": 2, "prefill": 3, "handoff": handoff, "decode": decode, "lost": 19}
    assert clock.placed.decode_worker == "second"


@pytest.mark.parametrize(
    ("pieces", "text", "cause"),
    [
        (["one", " two", "\n"], "one two", "stop"),
        (["one", " two", "END"], "one two", "end_of_text"),
        (["one", " two", " three", " four", " five"], "one two three four", "max_tokens"),
        (["one", " unlikely"], "one", "min_confidence"),
        ([" unlikely"], "", "min_confidence"),
        (["return", " x", "\n"], "", "did_not_fit"),
    ],
)
def test_a_transcript_knows_what_ended_it(pieces, text, cause):
    vocabulary = SimpleNamespace(pieces=[b"END", *(piece.encode() for piece in pieces)])
    fit = fit_at("x = 1\n", "\nreturn x\n", 0.5)
    transcript = Transcript(vocabulary, StopConditions(5, 99, stops=(b"\n",), stop_tokens=(0,), fit=fit))
    for piece in pieces:
        transcript.push(vocabulary.pieces.index(piece.encode()), Logprob(-9 if "unlikely" in piece else 0, []))
    assert (transcript.text.decode().strip(), transcript.cause) == (text, cause)


def remembered(recent, since=0, **selection):
    return recent.answer(FindEnded("", Selection(**selection), since, 1000), "")


def test_a_slow_request_outlasts_its_keys_quick_ones_and_another_keys_flood():
    recent = RecentRequests(capacity=100)
    recent.add(line("slow", ms=900), ended_at=1)
    for number in range(5000):
        recent.add(line(f"quick {number}"), ended_at=2)
        recent.add(line(f"flood {number}", key="crawler", ms=5000), ended_at=2)
    assert remembered(recent, key="laptop").lines[0]["request_id"] == "slow"
    assert remembered(recent, ids=frozenset(["quick 4999", "flood 4999", "slow"]), since=2).matched == 2
    for number in range(5000):
        recent.add(line(key=str(number), ms=number % 400), ended_at=3)
        assert number % 7 or remembered(recent).matched <= 200


@pytest.mark.parametrize(
    ("fields", "why", "advice"),
    [
        ({"slowest_stage": "prefill", "computed_tokens": 900, "cached_tokens": 100}, "900 of 1,000", "cursor jumps"),
        ({"slowest_stage": "prefill", "computed_tokens": 2, "decode_worker": "d"}, "waiting for d", "Add decode"),
        ({"slowest_stage": "queue", "waited_for": "prefill"}, "no prefill worker had room", "Add prefill"),
        ({"slowest_stage": "lost", "lost_cause": "worker", "lost_workers": "d"}, "worker was lost (d)", "log"),
        ({"slowest_stage": "handoff", "handoff_failed": True}, "computing its prompt again", "status"),
        ({"ms": 5, "empty": "min_confidence"}, "not slow in the server. It was empty", "Lower min_confidence"),
        ({}, "no stage times", "Upgrade"),
        *(({"slowest_stage": stage, f"{stage}_ms": 800}, "800 of its 900 ms", "") for stage in TimedStage),
    ],
)
def test_a_verdict_names_the_cause_and_what_to_do(fields, why, advice):
    verdict = judge(msgspec.convert(line(time="", ms=900) | fields, EndedRequest))
    assert why in verdict.why and advice in verdict.advice


def formatted(message, values, as_text):
    record = logging.makeLogRecord({"msg": message, "levelname": "INFO", "fields": values})
    return _Formatter("gateway", as_text).format(record)


def test_a_log_is_read_in_either_format_behind_any_prefix(tmp_path):
    prefixes = [
        "",
        "gateway-1  | ",
        "\x1b[36mgateway-1  | \x1b[0m2027-01-04T09:30:00.123456789Z ",
        "Jan 04 09:30:00 host foretype[812]: ",
        "2027-01-04T09:30:00+0000 host foretype[812]: ",
        "[pod/gateway-6d5f7c9b8-x2x4z/gateway] ",
    ]
    values = line(ms=900.5, slowest_stage="queue", cause='a "quoted" \\ ms=1 \x1b[2J', handoff_failed=True)
    lines = [prefix + formatted("request", values, as_text) for prefix in prefixes for as_text in (False, True)]
    others = [
        formatted("opened a document", line(client_request_id=each), text)
        for each in lines[:2]
        for text in (False, True)
    ]
    others += [lines[0][:-20], lines[1][:90], "request_id " * 20_000, formatted("request", line(ms="slow"), False)]
    (tmp_path / "log").write_bytes("\n".join(others + lines).encode() + b"\n\xff request_id\n")

    report = json.loads(foretype("why", "--log", tmp_path / "log", "--json", "--limit", 99).stdout)
    assert report["matched"] == len(lines) and all(values.items() <= each.items() for each in report["requests"])
    shown = foretype("why", "--log", tmp_path / "log").stdout
    assert "The slowest 5 of 12" in shown and "\x1b" not in shown
    assert "No request in that log" in foretype("why", "--log", tmp_path / "log", "--since", "2999-01-01").stdout
    assert "--since: 'noon' is neither" in foretype("why", "--since", "noon").stderr
